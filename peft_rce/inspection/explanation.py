"""Why a prompt gets its completion: the route of the token that predicts the first completion token."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Literal

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..concepts.device import get_router, get_view_indices
from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..data import DataError, Message
from ..evaluation.generation import encode_user_prompt
from ..routing.keys import KeyTable, Trigger
from ..routing.pooling import normalize_states
from ..routing.router import Router
from ..routing.space import Pooled, PooledFeatures
from ..routing.view_gates import pool_views
from ..tuner.model import concepts_of
from ..utils.json_types import JSONObject
from .routes import route_sequence

RouteStatus = Literal["selected", "outranked", "below threshold", "needs chat template", "different ending"]


@dataclass(frozen=True)
class RouteCandidate:
    """A concept or a fact, as the router scores it.

    Attributes:
        kind: Whether it is a concept or a fact.
        id: Its id.
        name: The name of a concept.
        status: Whether it applies, or else why not.
        score: The cosine with its key, the score of a format-1 probe, or the probability under a learned gate.
        threshold: The least `score` that it accepts. A learned gate has none.
        position: The index of the token that was scored. Before the last token, the route is held from there.
        weight: The multiplier of its edit at the last token.
    """

    kind: Literal["concept", "fact"]
    id: str
    name: str | None
    status: RouteStatus
    score: float
    threshold: float | None
    position: int
    weight: float = 0.0


@dataclass(frozen=True)
class Explanation:
    """The route at the last token of a prompt.

    Attributes:
        selected: The concept or fact with the largest weight, or None if none applies.
        runner_up: Another that accepts the prompt, or else the one closest to its threshold. None if there is no other.
        token_count: The length of the prompt.
        edited_token_count: The number of its tokens to which anything applies.
    """

    selected: RouteCandidate | None
    runner_up: RouteCandidate | None
    token_count: int
    edited_token_count: int

    def to_dict(self) -> JSONObject:
        """Return the explanation as `peft-rce explain --json` prints it."""
        return asdict(self)


@torch.no_grad()
def explain_prompt(
    model: PeftModel | PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | list[Message],
    *,
    chat: bool = False,
) -> Explanation:
    """Return the concept or fact to which a prompt is routed, and the runner-up. The model is unchanged.

    Args:
        model: A model with an active RCE adapter.
        tokenizer: The model's tokenizer.
        prompt: Text, or the messages of a conversation.
        chat: Whether to render text as a user turn with the chat template.

    Returns:
        The route of the token that predicts the first token of the completion.

    Raises:
        DataError: If `prompt` is empty or exceeds the model's context.
    """
    concepts = concepts_of(model)
    input_ids = encode_user_prompt(prompt, tokenizer, chat=chat)
    if len(input_ids) > (context_length := concepts.runner.context_length):
        raise DataError(f"`prompt` has {len(input_ids)} tokens, but the model's context is {context_length}")
    forward = route_sequence(concepts, input_ids)
    view_weights, candidates = _score_view_gate(forward)
    if forward.pooled is not None and (router := get_router(forward.library, forward.batch.input_ids.device)):
        candidates = _KeyScorer(forward, forward.pooled, router, view_weights).find_candidates() + candidates
    is_edited = (forward.get_gates()[0] != 0).any(-1)
    if forward.targets is not None:
        is_edited |= forward.targets[0] >= 0
    ranked = sorted(candidates, key=_rank_candidate, reverse=True)
    selected = ranked.pop(0) if ranked and ranked[0].status == "selected" else None
    return Explanation(selected, next(iter(ranked), None), len(input_ids), int(is_edited.sum()))


def _rank_candidate(candidate: RouteCandidate) -> tuple[float, bool, float]:
    return candidate.weight, candidate.status == "outranked", candidate.score - (candidate.threshold or 0.0)


def _identify_target(library: Library, target: int) -> tuple[Literal["concept", "fact"], str, str | None]:
    """Return the kind, the id and the name of an entry of `Router.targets`."""
    if target < len(library):
        return "concept", library.concepts[target].id, library.concepts[target].name
    assert library.facts is not None
    return "fact", library.facts.ids[target - len(library)], None


def _score_view_gate(forward: LibraryForward) -> tuple[Tensor | None, list[RouteCandidate]]:
    """Return the weights (1, t, n) of a learned gate or of format-1 probes, and a candidate for each concept."""
    gate, library, batch = forward.view_gate, forward.library, forward.batch
    if gate is None or not batch.content_mask.any():
        return None, []
    views, position = library.layout.views, batch.input_ids.shape[1] - 1
    view_weights, _ = gate.route_tokens(forward.states, views, batch, None)
    states = [normalize_states(forward.states[view.layer].to(view_weights.device)) for view in views]
    scores, thresholds = gate.score_concepts(
        gate.project_features(pool_views(states, views, batch)[0][0, -1].flatten())
    )
    weights, candidates = forward.get_gates()[0, -1].tolist(), []
    for column, target in enumerate(get_view_indices(library, view_weights.device).tolist()):
        score, threshold = float(scores[column]), None if thresholds is None else float(thresholds[column])
        status: RouteStatus = "outranked" if threshold is None or score > threshold else "below threshold"
        status = "selected" if weights[target] else status
        identity = _identify_target(library, target)
        candidates.append(RouteCandidate(*identity, status, score, threshold, position, weights[target]))
    return view_weights, candidates


@dataclass(frozen=True)
class _KeyScorer:
    """Scores the keys of `router` for one routed sequence. Every choice among keys is made by the router itself."""

    forward: LibraryForward
    pooled: Pooled
    router: Router
    view_weights: Tensor | None

    def find_candidates(self) -> list[RouteCandidate]:
        """Return the selected route if there is one, and the best of the others."""
        assert self.forward.targets is not None
        target, candidates = int(self.forward.targets[0, -1]), []
        if target >= 0:
            candidates.append(replace(self._describe_route(self.router, target), status="selected", weight=1.0))
        is_excluded = self.router.targets == target
        others = self._disable_keys(is_excluded)
        targets, _ = others.route_tokens(self.pooled.features, self.pooled.turns, self.forward.batch, self.view_weights)
        if (next_target := int(targets[0, -1])) >= 0:
            candidates.append(self._describe_route(others, next_target))
        elif not is_excluded.all():
            position = targets.shape[1] - 1
            scores, thresholds, _ = self._score_keys(position)
            key_index = int((scores - thresholds).masked_fill(is_excluded, -math.inf).argmax())
            candidates.append(self._describe_key(key_index, position))
        return candidates

    def _disable_keys(self, is_disabled: Tensor) -> Router:
        def disable_rows(table: KeyTable | None, mask: Tensor) -> KeyTable | None:
            return table and replace(table, threshold=table.threshold.masked_fill(mask, math.inf))

        router, boundary = self.router, self.router.concept_key_count
        return replace(
            router,
            concept_table=disable_rows(router.concept_table, is_disabled[:boundary]),
            fact_table=disable_rows(router.fact_table, is_disabled[boundary:]),
        )

    def _describe_route(self, router: Router, target: int) -> RouteCandidate:
        """Describe the latest match of `target` whose hold reaches the last token."""
        view_weights = None if self.view_weights is None else self.view_weights[0]
        features = PooledFeatures._make(tensor[0] for tensor in self.pooled.features)
        key_indices = router.match_tokens(features, self.pooled.turns.reply_start[0], view_weights).key_index
        remaining = torch.arange(len(key_indices), 0, -1, device=key_indices.device)
        is_held = (
            (key_indices >= 0) & (router.targets[key_indices] == target) & (router.holds[key_indices] >= remaining)
        )
        position = int(is_held.nonzero()[-1])
        return replace(self._describe_key(int(key_indices[position]), position), status="outranked")

    def _score_keys(self, position: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the score, the threshold and the eligibility (m,) of every key at one token."""
        features = PooledFeatures._make(tensor[:, position] for tensor in self.pooled.features)
        reply_mask, parts = self.pooled.turns.reply_start[:, position], []
        for table, content in ((self.router.concept_table, features.content), (self.router.fact_table, features.rare)):
            if table is not None:
                scores, is_eligible = table.score_keys(content, features.suffix, reply_mask)
                parts.append((scores[0], table.threshold, is_eligible[0]))
        scores, thresholds, is_eligible = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        return scores, thresholds, is_eligible

    def _describe_key(self, key_index: int, position: int) -> RouteCandidate:
        score, threshold, is_eligible = (tensor[key_index].item() for tensor in self._score_keys(position))
        status: RouteStatus = "below threshold" if score < threshold else "outranked"
        if score >= threshold and not is_eligible:
            needs_reply = self.router.triggers[key_index] == Trigger.REPLY
            status = "needs chat template" if needs_reply else "different ending"
        identity = _identify_target(self.forward.library, int(self.router.targets[key_index]))
        return RouteCandidate(*identity, status, score, threshold, position)
