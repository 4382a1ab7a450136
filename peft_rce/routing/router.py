"""The router: the nearest accepting key selects a concept or a fact, which then stays selected through the reply."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .features import PooledFeatures, Requests
from .format_1 import Prototypes
from .holding import hold_routes, select_held_route
from .keys import Trigger
from .table import DEFAULT_STRICTNESS, KeyMatch, KeyTable
from .tokens import TokenBatch, TurnMasks
from .tournament import Tournament

_FACT_BONUS = 0.1
"""A fact wins over a task unless the task's key is nearer by this much."""
_TYPICAL_CLOSENESS, _CONTEXT_MARGIN = 0.75, 0.03
"""A request that is this close to a task's key may be one of its training prompts."""
_PARAPHRASE_SIMILARITY, _PARAPHRASE_LEAD = 0.9, 0.1
_SAME_SYSTEM_SIMILARITY, _FOREIGN_SYSTEM_SIMILARITY = 0.998, 0.32
_EXACT_SIMILARITY = 0.98


Embedder = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]
"""Receives two masks (p,): the requests that need the sentence encoder, and those that would if they ended a prompt.

It returns the indices (q,) of the first and their embeddings (q, v, e), or None if there are none.
"""


def create_known_embedder(requests: Requests) -> Embedder:
    """Return the embedder that looks up the embeddings of `requests`, which were computed earlier."""

    def select_embeddings(is_nominated: Tensor, _: Tensor) -> tuple[Tensor, Tensor] | None:
        rows = is_nominated.nonzero()[:, 0]
        return None if requests.embeddings is None or not len(rows) else (rows, requests.embeddings[rows])

    return select_embeddings


@dataclass(frozen=True)
class Router:
    """The keys of a library on a device. The keys of concepts come first, followed by those of facts.

    Attributes:
        tasks: The keys that accept widely, or None if there are none.
        narrow_tables: The keys of facts and of memorized prompts. Those that need the sentence encoder come last.
        concept_key_count: The number of keys of concepts.
        systems: (m, g), the direction of each key's system prompt, which is zero if it has none.
        has_outline: (m,), False for the keys that were saved in format 2.
        targets: (m,), the index of each key's concept, or the number of concepts plus the index of its fact.
        triggers: (m,).
        holds: (m,).
        is_text: (m,), True for the keys of unlabeled text, which alone accept generated tokens. None if there are none.
        prototypes: None without format-1 concepts.
    """

    tasks: Tournament | None
    narrow_tables: tuple[KeyTable, ...]
    concept_key_count: int
    systems: Tensor
    has_outline: Tensor
    targets: Tensor
    triggers: Tensor
    holds: Tensor
    is_text: Tensor | None
    prototypes: Prototypes | None

    @property
    def needs_encoder(self) -> bool:
        return any(table.is_confirmed for table in self.narrow_tables)

    @property
    def tables(self) -> list[KeyTable]:
        return [*([] if self.tasks is None else [self.tasks.table]), *self.narrow_tables]

    def disable_keys(self, is_disabled: Tensor) -> "Router":
        """Return the router in which the keys for which `is_disabled` (m,) accept nothing."""
        tables = tuple(table.disable_keys(is_disabled) for table in self.narrow_tables)
        return replace(self, tasks=self.tasks and self.tasks.disable_keys(is_disabled), narrow_tables=tables)

    def match_requests(
        self,
        requests: Requests,
        view_weights: Tensor | None = None,
        embed: Embedder | None = None,
        strictness: float = DEFAULT_STRICTNESS,
    ) -> KeyMatch:
        """Return the winning key of p requests.

        Args:
            requests: Their embeddings are ignored.
            view_weights: (p, n), the weights of format-1 concepts.
            embed: With None, the keys that need the sentence encoder accept nothing.
            strictness: As in `RCEConfig`.
        """
        task = narrow = KeyMatch.create_empty(requests.reply_mask)
        if self.tasks is not None:
            task = self._defer_to_format_1(self.tasks.match_keys(requests), requests, view_weights)
        if not self.narrow_tables:
            return task
        embedded = self._embed_nominees(requests, embed) if embed is not None and self.needs_encoder else None
        for table in self.narrow_tables:
            match_keys = partial(table.match_narrow_keys, strictness=strictness)
            if not table.is_confirmed:
                match = KeyMatch(*table.map_chunks(match_keys, requests))
            elif embedded is not None:
                rows, embeddings = embedded
                found = table.map_chunks(match_keys, requests.select_rows(rows)._replace(embeddings=embeddings))
                match = KeyMatch._make(old.index_copy(0, rows, new) for old, new in zip(narrow, found, strict=True))
            else:
                continue
            match = match if table.is_fact else self._defer_to_format_1(match, requests, view_weights)
            narrow = narrow.replace_where(match.rank > narrow.rank, match)
        if self.tasks is None:
            return narrow
        return task.replace_where(self._prefer_narrow(task, narrow, requests), narrow)

    def estimate_concepts(self, requests: Requests, view_weights: Tensor | None) -> Tensor:
        """Return the concept key (p,) of each request, or -1, with a high closeness in place of the encoder."""
        tables = [table for table in self.narrow_tables if not table.is_fact]
        tables = [table.drop_embeddings(_TYPICAL_CLOSENESS) if table.is_confirmed else table for table in tables]
        return replace(self, narrow_tables=tuple(tables)).match_requests(requests, view_weights).key_index

    @torch.compiler.disable
    def _embed_nominees(self, requests: Requests, embed: Embedder) -> tuple[Tensor, Tensor] | None:
        def find_nominated(table: KeyTable, chunk: Requests) -> tuple[Tensor, Tensor]:
            scores = table.score_keys(chunk)
            is_near = scores.similarity >= table.columns["threshold"].clamp(min=_TYPICAL_CLOSENESS / 2)
            has_ended = (is_near & scores.has_ending).any(1) | chunk.reply_mask
            return table.find_nominees(scores).any(1), is_near.any(1) & ~has_ended

        tables = [table for table in self.narrow_tables if table.is_confirmed]
        masks = torch.stack([torch.stack(t.map_chunks(partial(find_nominated, t), requests)) for t in tables])
        return embed(*masks.any(0))

    def _prefer_narrow(self, task: KeyMatch, narrow: KeyMatch, requests: Requests) -> Tensor:
        """Return (p,), True where the key of a fact or of a memorized prompt wins over that of a task."""
        assert self.tasks is not None
        has_task, is_fact = task.key_index >= 0, narrow.key_index >= self.concept_key_count
        bonus = torch.where(is_fact, _FACT_BONUS, -_PARAPHRASE_LEAD)
        is_nearer = narrow.similarity + bonus - narrow.penalty >= task.similarity - task.penalty
        # A request that may be one of the task's training prompts, or that has its context, needs stronger evidence.
        context_lead = narrow.penalty - task.penalty
        is_protected = (task.closeness >= _TYPICAL_CLOSENESS) & (context_lead >= -_CONTEXT_MARGIN)
        is_protected = (is_protected | (context_lead > _CONTEXT_MARGIN)) & self.has_outline[narrow.key_index]
        is_paraphrase = narrow.confirmation >= _PARAPHRASE_SIMILARITY
        is_paraphrase = is_paraphrase & (narrow.similarity >= task.similarity + _PARAPHRASE_LEAD)
        wins = torch.where(is_protected, is_paraphrase, is_nearer) | ~has_task
        if "system" in self.tasks.table.directions:
            system, own = requests.features.system, self.systems[narrow.key_index]
            is_claimed = (system @ self.systems[self.tasks.table.indices].T).amax(1) >= _SAME_SYSTEM_SIMILARITY
            wins = wins & ~(is_claimed & own.any(1) & ((system * own).sum(1) < _FOREIGN_SYSTEM_SIMILARITY))
        return (wins | narrow.is_exact) & (narrow.key_index >= 0)

    def _defer_to_format_1(self, match: KeyMatch, requests: Requests, view_weights: Tensor | None) -> KeyMatch:
        if self.prototypes is None or view_weights is None:
            return match
        return self.prototypes.remove_losers(
            match, self.targets[match.key_index], requests.features.content, view_weights
        )

    def route_tokens(
        self,
        features: PooledFeatures,
        turns: TurnMasks,
        batch: TokenBatch,
        view_weights: Tensor | None = None,
        previous: Tensor | None = None,
        embed: Embedder | None = None,
        strictness: float = DEFAULT_STRICTNESS,
        prompt_mask: Tensor | bool = True,
    ) -> tuple[Tensor, Tensor, KeyMatch]:
        """Return the entry of `targets` that applies to each token, or -1, the state after it, and its best key.

        Args:
            features: Tensors of shape (b, t, ...).
            turns: The delimiters in `batch`.
            batch: The tokens.
            view_weights: (b, t, format-1 concept count).
            previous: (b, HOLD_STATE_SIZE), the state before the first token.
            embed: As in `match_requests`, for the flattened tokens.
            strictness: As in `RCEConfig`.
            prompt_mask: (b, t) or one value, False for the tokens that are known to be generated.

        Returns:
            Tensors of shape (b, t), (b, t, HOLD_STATE_SIZE) and (b, t).
        """
        match = no_match = KeyMatch.create_empty(turns.reply_start)
        if prompt_mask is not False or self.is_text is not None:
            requests = Requests(PooledFeatures._make(t.flatten(0, 1) for t in features), turns.reply_start.flatten())
            view_weights = None if view_weights is None else view_weights.flatten(0, 1)
            found = self.match_requests(requests, view_weights, embed, strictness)
            match = KeyMatch._make(tensor.view(batch.attention_mask.shape) for tensor in found)
            if prompt_mask is not True:
                is_text = torch.zeros_like(turns.stop) if self.is_text is None else self.is_text[match.key_index]
                match = no_match.replace_where(is_text | prompt_mask, match)
        # The cosine of a prompt with a mean of two is well below 1, yet no other key is nearer.
        index, similarity = match.key_index, torch.where(match.is_exact, match.closeness, match.similarity)
        trigger = self.triggers[index]
        if self.concept_key_count < len(self.targets):
            is_exact_fact = (index >= self.concept_key_count) & (similarity >= _EXACT_SIMILARITY)
            trigger = torch.where(is_exact_fact, trigger.clamp(max=int(Trigger.SUFFIX)), trigger)
        channels = torch.arange(len(Trigger), device=index.device)
        accepts = ((index >= 0) & batch.attention_mask)[..., None] & (trigger[..., None] == channels)
        releases = batch.start_mask | turns.release
        state = hold_routes(
            self.targets[index], self.holds[index], similarity, accepts, releases, batch.attention_mask, previous
        )
        return torch.where(batch.attention_mask, select_held_route(state)[0], -1), state, match
