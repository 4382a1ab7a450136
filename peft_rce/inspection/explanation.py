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
from ..evaluation.routes import route_sequences, set_missing_tokenizer
from ..routing.features import Requests
from ..routing.keys import Trigger
from ..routing.pooling import normalize_states
from ..routing.router import Router
from ..routing.space import Pooled
from ..routing.table import KeyMatch
from ..routing.view_gates import pool_views
from ..tuner.model import concepts_of
from ..utils.json_types import JSONObject

RouteStatus = Literal[
    "selected",
    "outranked",
    "below threshold",
    "needs chat template",
    "different ending",
    "different context",
    "not confirmed",
]


@dataclass(frozen=True)
class RouteCandidate:
    """A concept or a fact, as the router scores it.

    Attributes:
        kind: Whether it is a concept or a fact.
        id: Its id.
        name: The name of a concept.
        label_count: The number of labels of a concept's classifier, or 0 if it has none.
        edits_prompt: Whether a concept also edits the turn that it accepts.
        status: Whether it applies, or else why not.
        score: The cosine with its key, the score of a format-1 probe, or the probability under a learned gate.
        threshold: The least `score` that it accepts. A learned gate has none.
        position: The index of the token that was scored. Before the last token, the route is held from there.
        weight: The multiplier of its edit at the last token.
        encoder_score: What the sentence encoder gives the request, or None if the key needs no confirmation.
        encoder_threshold: The least `encoder_score` that the key accepts at the current strictness.
    """

    kind: Literal["concept", "fact"]
    id: str
    name: str | None
    label_count: int
    edits_prompt: bool
    status: RouteStatus
    score: float
    threshold: float | None
    position: int
    weight: float = 0.0
    encoder_score: float | None = None
    encoder_threshold: float | None = None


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
    """Return the route of the token that predicts the first completion token, and the runner-up.

    Args:
        model: A model with an active RCE adapter. It is unchanged.
        tokenizer: The model's tokenizer.
        prompt: Text, or the messages of a conversation.
        chat: Whether to render text as a user turn with the chat template.

    Raises:
        DataError: If `prompt` is empty or exceeds the model's context.
    """
    concepts = concepts_of(model)
    input_ids = encode_user_prompt(prompt, tokenizer, chat=chat)
    if len(input_ids) > (context_length := concepts.runner.context_length):
        raise DataError(f"`prompt` has {len(input_ids)} tokens, but the model's context is {context_length}")
    set_missing_tokenizer(concepts, tokenizer)
    forward = route_sequences(concepts, [input_ids])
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


def _identify_target(library: Library, target: int) -> tuple[Literal["concept", "fact"], str, str | None, int, bool]:
    """Return the first fields of the `RouteCandidate` for an entry of `Router.targets`."""
    if target < len(library):
        concept = library.concepts[target]
        return "concept", concept.id, concept.name, concept.label_count, concept.edits_prompt
    assert library.facts is not None
    return "fact", library.facts.ids[target - len(library)], None, 0, False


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
        forward, confirmation, space = self.forward, self.forward.confirmation, self.forward.library.space
        assert forward.targets is not None and forward.match is not None and space is not None
        target, candidates = int(forward.targets[0, -1]), []
        if target >= 0:
            candidates.append(replace(self._describe_route(forward.match, target), status="selected", weight=1.0))
        is_excluded, embed = self.router.targets == target, confirmation.create_embedder(space, forward.batch)
        targets, _, match = self.router.disable_keys(is_excluded).route_tokens(
            *self.pooled[:2], forward.batch, self.view_weights, None, embed, confirmation.strictness
        )
        if (next_target := int(targets[0, -1])) >= 0:
            candidates.append(self._describe_route(match, next_target))
        elif not is_excluded.all():
            position = targets.shape[1] - 1
            scores = self._score_keys(position)
            margins = (scores["score"] - scores["threshold"]).fmin(
                scores["encoder_score"] - scores["encoder_threshold"]
            )
            candidates.append(self._describe_key(int(margins.masked_fill(is_excluded, -math.inf).argmax()), position))
        return candidates

    def _describe_route(self, match: KeyMatch, target: int) -> RouteCandidate:
        """Describe the latest match of `target` whose hold reaches the last token."""
        router, key_indices = self.router, match.key_index[0]
        remaining = torch.arange(len(key_indices), 0, -1, device=key_indices.device)
        is_held = (
            (key_indices >= 0) & (router.targets[key_indices] == target) & (router.holds[key_indices] >= remaining)
        )
        position = int(is_held.nonzero()[-1])
        return replace(self._describe_key(int(key_indices[position]), position), status="outranked")

    def _score_keys(self, position: int) -> dict[str, Tensor]:
        """Return tensors (m,) for every key at one token. Those of the encoder are NaN where a key does not need it."""
        requests = Requests(
            self.pooled.features.select_rows((slice(None), position)), self.pooled.turns.reply_start[:, position]
        )
        names = "score", "threshold", "has_ending", "has_context", "encoder_score", "encoder_threshold"
        result = {name: torch.full_like(self.router.targets, math.nan, dtype=torch.float32) for name in names}
        confirmation, space = self.forward.confirmation, self.forward.library.space
        input_ids = self.forward.batch.input_ids[:1, : position + 1].tolist()
        for table in self.router.tables:
            scores = table.score_keys(requests)
            values = [scores.similarity[0], table.columns["threshold"], scores.has_ending[0], scores.has_context[0]]
            if table.is_confirmed and confirmation.encode_prompts is not None and space is not None:
                embeddings = confirmation.encode_prompts(space, input_ids)
                _, score, floor_score = table.score_embeddings(embeddings.to(table.indices.device), scores)
                floor = table.columns["embedding_floor"] + (score - floor_score)[0]
                values += [score[0], table.get_embedding_thresholds(confirmation.strictness).maximum(floor)]
            for name, value in zip(names, values, strict=False):
                result[name][table.indices] = value.float()
        return result

    def _describe_key(self, key_index: int, position: int) -> RouteCandidate:
        values = {name: tensor[key_index].item() for name, tensor in self._score_keys(position).items()}
        needs_reply = self.router.triggers[key_index] == Trigger.REPLY
        reasons: list[tuple[bool, RouteStatus]] = [
            (values["score"] < values["threshold"], "below threshold"),
            (not values["has_ending"], "needs chat template" if needs_reply else "different ending"),
            (not values["has_context"], "different context"),
            (values["encoder_score"] < values["encoder_threshold"], "not confirmed"),
            (True, "outranked"),
        ]
        _, status = next(reason for reason in reasons if reason[0])
        encoder = [] if math.isnan(values["encoder_score"]) else [values["encoder_score"], values["encoder_threshold"]]
        identity = _identify_target(self.forward.library, int(self.router.targets[key_index]))
        return RouteCandidate(*identity, status, values["score"], values["threshold"], position, 0.0, *encoder)
