"""GRACE (Hartvigsen et al., 2023), written from the paper for Llama-style models, as a peer of facts.

A codebook wraps the output projection of one MLP. Its query is that projection's input at the last prompt token. If
the nearest key is within its radius, the key's value replaces the projection's output, here from that token on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peft_rce.evolution.runner import pad_sequences

_LEARNING_RATE, _MAX_STEPS, _TARGET_LOSS, _BATCH_SIZE = 3.0, 100, 0.1, 25
_SPLIT_GAP = 1e-4


class Grace:
    """The codebook of one model. It is told where each prompt ends, which facts have to detect themselves."""

    def __init__(self, model: Any, layer: int) -> None:
        self.model, self.layer = model.eval().requires_grad_(False), layer
        self.projection = model.model.layers[layer].mlp.down_proj
        self.keys, self.values = torch.empty(0, self.projection.in_features), torch.empty(0, model.config.hidden_size)
        self.radii = torch.empty(0)
        self.answers: list[list[int]] = []

    @property
    def byte_count(self) -> int:
        return self.keys.nbytes + self.values.nbytes + self.radii.nbytes

    @contextmanager
    def _select_layers(self, span: slice) -> Iterator[None]:
        layers = self.model.model.layers
        self.model.model.layers = nn.ModuleList(layers[span])
        try:
            yield
        finally:
            self.model.model.layers = layers

    @torch.no_grad()
    def _read_layer(self, sequences: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Return the inputs (b, t, ...) of the edited layer and of its output projection."""
        inputs: list[Tensor] = []
        with (
            self.model.model.layers[self.layer].register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
            self.projection.register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
            self._select_layers(slice(self.layer + 1)),
        ):
            self.model.model(pad_sequences(sequences)["input_ids"], use_cache=False)
        return inputs[0], inputs[1]

    def _compute_losses(
        self, states: Tensor, pairs: Sequence[tuple[list[int], list[int]]], values: Tensor, is_applied: Tensor
    ) -> tuple[Tensor, list[bool]]:
        """Return the summed loss (b,) of each continuation, and whether greedy decoding gives it."""
        starts, lengths = torch.tensor([[len(prompt) - 1, len(answer)] for prompt, answer in pairs]).T[..., None]
        positions = torch.arange(states.shape[1])
        edit_mask = ((positions >= starts) & is_applied[:, None])[..., None]
        with (
            self.projection.register_forward_hook(lambda _, args, output: values[:, None].where(edit_mask, output)),
            self._select_layers(slice(self.layer, None)),
        ):
            hidden_states = self.model.model(inputs_embeds=states, use_cache=False)[0]
        logits = self.model.lm_head(hidden_states[(positions >= starts) & (positions < starts + lengths)])
        labels, sizes = torch.tensor([id for _, answer in pairs for id in answer]), lengths[:, 0].tolist()
        losses = nn.functional.cross_entropy(logits, labels, reduction="none").split(sizes)
        matches = (logits.argmax(1) == labels).split(sizes)
        return torch.stack([loss.sum() for loss in losses]), [bool(match.all()) for match in matches]

    def _train_values(self, states: Tensor, pairs: Sequence[tuple[list[int], list[int]]], initial: Tensor) -> Tensor:
        """Values do not depend on each other, so a batch trains as its edits would one after another."""
        values, active = [value.clone().requires_grad_() for value in initial], list(range(len(pairs)))
        optimizer = torch.optim.Adam(values, _LEARNING_RATE)
        for _ in range(_MAX_STEPS):
            stacked, is_applied = torch.stack([values[i] for i in active]), torch.ones(len(active), dtype=torch.bool)
            losses, _ = self._compute_losses(states[active], [pairs[i] for i in active], stacked, is_applied)
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            limits = [_TARGET_LOSS * len(pairs[i][1]) for i in active]
            if not (active := [i for i, loss, limit in zip(active, losses, limits, strict=True) if loss > limit]):
                break
        return torch.stack(values).detach()

    def _insert_edit(self, query: Tensor, value: Tensor, answer: list[int], radius: float) -> None:
        """Add a key, expand the nearest one if it has the same answer, or split the space between the two."""
        if self.answers:
            distance, nearest = (self.keys - query).norm(dim=1).min(0)
            if distance <= self.radii[nearest] + radius:
                if self.answers[nearest] == answer:
                    self.radii[nearest] = self.radii[nearest].maximum(distance + _SPLIT_GAP)
                    return
                radius = distance.item() / 2
                self.radii[nearest] = radius - _SPLIT_GAP
        self.keys, self.values = torch.cat([self.keys, query[None]]), torch.cat([self.values, value[None]])
        self.radii = torch.cat([self.radii, torch.tensor([radius])])
        self.answers.append(answer)

    def _read_batches(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Yield batches of pairs with the inputs (b, t, d) of the edited layer and with their queries."""
        for start in range(0, len(pairs), _BATCH_SIZE):
            batch = pairs[start : start + _BATCH_SIZE]
            states, queries = self._read_layer([prompt + answer[:-1] for prompt, answer in batch])
            yield batch, states, queries[torch.arange(len(batch)), [len(prompt) - 1 for prompt, _ in batch]]

    def add_edits(self, pairs: Sequence[tuple[list[int], list[int]]], radius_fraction: float) -> None:
        """Learn pairs of prompt and answer ids. The initial radius is a fraction of the distance between queries."""
        for batch, states, queries in self._read_batches(pairs):
            values = self._train_values(states, batch, self.projection(queries))
            radius = radius_fraction * torch.pdist(queries).median().item()
            for (_, answer), query, value in zip(batch, queries, values, strict=True):
                self._insert_edit(query, value, answer, radius)

    @torch.no_grad()
    def match_continuations(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[bool]:
        """Return, for each pair of prompt and continuation ids, whether greedy decoding gives the continuation."""
        matches = []
        for batch, states, queries in self._read_batches(pairs):
            distances, nearest = torch.cdist(queries, self.keys, compute_mode="donot_use_mm_for_euclid_dist").min(1)
            matches += self._compute_losses(states, batch, self.values[nearest], distances <= self.radii[nearest])[1]
        return matches
