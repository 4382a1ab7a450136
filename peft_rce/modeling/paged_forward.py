"""Libraries in one step of continuous batching, whose sequences are concatenated in one row of shape (1, tokens).

Routing continues each sequence's state, so it runs on padded batches. The edits then apply once, to the flat batch.
The host holds the route with which a prompt ends, so the tokens of its reply skip the router.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..concepts.confirmation import REQUEST_WINDOW, PromptEncoder
from ..concepts.forward import LibraryForward
from ..concepts.reply import can_hold_route, compute_label_deltas, read_routes
from ..evolution.runner import Runner
from ..routing.holding import HOLD_STATE_SIZE
from ..routing.keys import MAX_HOLD
from ..routing.tokens import UNKNOWN_ID, TokenBatch
from ..utils.transfer import upload_tensor
from .held_routes import HeldEdits, HeldRoute
from .paged_state import ScheduledSequence
from .whole_prompts import RoutingForward, prepare_prompt

_MIN_BUCKET_LENGTH = 32


class _Bucket:
    """Sequences with the same libraries and similar lengths, as one batch (b, t) that is padded on the right."""

    def __init__(
        self, sequences: Sequence[ScheduledSequence], input_ids: Tensor, encode_prompts: PromptEncoder | None
    ) -> None:
        self.sequences, self._encode_prompts = sequences, encode_prompts
        offsets, positions, lengths = torch.tensor([sequence[1:4] for sequence in sequences]).T[..., None]
        columns = torch.arange(max(sequence.length for sequence in sequences))
        mask, indices = columns < lengths, offsets + columns.minimum(lengths - 1)
        host_tensors = mask, mask & (positions + columns == 0), indices, indices[mask], mask.flatten().nonzero()[:, 0]
        tensors = (upload_tensor(tensor, input_ids.device) for tensor in host_tensors)
        mask, start_mask, self.indices, self.destinations, self.sources = tensors
        self._batch = TokenBatch(mask, start_mask, input_ids.flatten()[self.indices].long())
        self._forwards: list[LibraryForward] = []
        prompt_lengths = torch.tensor([[sequence.routing.prompt_length or MAX_HOLD] for sequence in sequences])
        is_prompt = (positions + columns < prompt_lengths) | ~(columns < lengths)
        is_mixed = is_prompt.any() and not is_prompt.all()
        self._prompt_mask = upload_tensor(is_prompt, input_ids.device) if is_mixed else bool(is_prompt.any())

    def add_library(self, forward: LibraryForward) -> LibraryForward:
        """Return a forward that routes these sequences for the library of `forward`, from their stored states."""
        states = [sequence.routing.state for sequence in self.sequences]
        rows = [None if state is None else state[len(self._forwards)] for state in states]
        previous = next((row for row in rows if row is not None), None)
        if previous is not None:
            initial = torch.zeros_like(previous)
            previous = torch.stack([initial if row is None else row for row in rows])
        confirmation = replace(
            forward.confirmation, encode_prompts=self._encode_prompts, get_previous_ids=self._get_previous_ids
        )
        part = RoutingForward(
            forward.library, self._batch, forward.view_gate, previous_state=previous, confirmation=confirmation
        )
        part.prompt_mask = self._prompt_mask
        self._forwards.append(part)
        return part

    def apply_prompt_targets(self, part: LibraryForward) -> None:
        """Replace the targets of `part` for the prompts that were routed as a whole."""
        number = [forward is part for forward in self._forwards].index(True)
        for row, (routing, _, position, length, *_) in enumerate(self.sequences):
            if routing.prompt_targets and (targets := routing.prompt_targets[number]) is not None:
                assert part.targets is not None
                targets = targets[position : position + length]
                part.targets[row, : len(targets)] = targets

    def _get_previous_ids(self) -> Tensor:
        rows = [sequence.prompt_ids[: sequence.position][-REQUEST_WINDOW:] for sequence in self.sequences]
        return torch.tensor([[UNKNOWN_ID] * (REQUEST_WINDOW - len(row)) + row for row in rows])

    def save_states(self, page_size: int | None, targets: Tensor | None) -> None:
        states = [forward.get_state() for forward in self._forwards]

        def copy_state(row: int, column: int) -> list[Tensor | None]:
            return [None if state is None else state[row, column].clone() for state in states]

        for row, (routing, offset, position, length, is_generating, *_) in enumerate(self.sequences):
            routing.state = copy_state(row, length - 1)
            if page_size is not None:
                block_ends = range(page_size - 1 - position % page_size, length, page_size)
                routing.block_states += [copy_state(row, column) for column in block_ends]
            if is_generating and targets is not None:
                if not routing.targets and (match := self._forwards[0].match) is not None:
                    routing.scores = torch.stack(
                        [match.similarity[row, length - 1], match.confirmation[row, length - 1]]
                    )
                routing.targets.append(targets[offset + length - 1])


class _FlatForward(LibraryForward):
    """Edits the flat batch with the routes of its buckets. The tokens of other libraries count as padding."""

    def __init__(self, forward: LibraryForward, buckets: Sequence[_Bucket]) -> None:
        super().__init__(forward.library, forward.batch, forward.view_gate, concept_scaling=forward.concept_scaling)
        self._parts = {bucket: bucket.add_library(forward) for bucket in buckets}

    def _route_tokens(self, layer: int, device: torch.device) -> None:
        self.batch = self.batch.to(device)
        for bucket, part in self._parts.items():
            part.states = {
                i: states.flatten(0, 1)[bucket.indices.to(states.device)] for i, states in self.states.items()
            }
            part._route_tokens(layer, device)
            if layer == self.routing_layer:
                bucket.apply_prompt_targets(part)
        self.targets = self._scatter_values([part.targets for part in self._parts.values()], -1)
        self.held_targets = self._scatter_values([part.held_targets for part in self._parts.values()], -1)
        self.label_state = self._scatter_values([part.label_state for part in self._parts.values()], 0)
        self._view_weights = self._scatter_values([part._view_weights for part in self._parts.values()], 0)
        self._prepare_library(device)

    def _scatter_values(self, values: Sequence[Tensor | None], fill_value: int) -> Tensor | None:
        """Return one tensor in the shape of the flat batch for a tensor (b, t, ...) of each bucket."""
        result = None
        for bucket, value in zip(self._parts, values, strict=True):
            if value is not None:
                shape = *self.batch.attention_mask.shape, *value.shape[2:]
                result = value.new_full(shape, fill_value) if result is None else result
                destinations, sources = bucket.destinations.to(value.device), bucket.sources.to(value.device)
                result.flatten(0, 1)[destinations] = value.flatten(0, 1)[sources]
        return result

    def get_applied_targets(self) -> Tensor | None:
        """Return the flattened `targets`, with the concept of the largest weight where a view gate routes instead."""
        targets = self.targets
        if self.routing is not None and self.view_gate is not None:
            weight, order = self.routing.weights.max(-1, keepdim=True)
            concepts = torch.where(weight > 0, self.routing.indices.gather(-1, order), -1)[..., 0]
            targets = concepts if targets is None else torch.where(targets >= 0, targets, concepts)
        return None if targets is None else targets.flatten()


class PagedForward:
    """The counterpart of `LibraryForward` for a flat batch. A batch of decoded tokens reads nothing from the device.

    `input_ids` is (1, tokens), and `page_size` is that of `BatchProcessor`.
    """

    def __init__(
        self, sequences: Sequence[ScheduledSequence], input_ids: Tensor, page_size: int | None, runner: Runner
    ) -> None:
        groups: dict[str, dict[int, list[ScheduledSequence]]] = defaultdict(lambda: defaultdict(list))
        self._held: list[tuple[ScheduledSequence, HeldRoute]] = []
        for sequence in sequences:
            prepare_prompt(sequence, runner)
            if (route := sequence.routing.held) is not None:
                if not route.is_pinned and route.is_released(sequence.prompt_ids, sequence.generated_ids):
                    route.end = min(route.end, sequence.position)
                self._held.append((sequence, route))
            if sequence.routing.held is None or not sequence.is_decoded:
                size = 0 if sequence.is_decoded else (max(sequence.length, _MIN_BUCKET_LENGTH) - 1).bit_length()
                groups[sequence.routing.snapshot.version][size].append(sequence)
        held_tokens = [
            (
                sequence.offset + column,
                route.library,
                route.get_target(sequence.position + column),
                route.get_weight(sequence.position + column),
            )
            for sequence, route in self._held
            for column in range(sequence.length)
        ]
        self._held_edits = HeldEdits(held_tokens, input_ids.device)
        self._label_deltas = {
            sequence.offset + position - sequence.position: delta
            for sequence, route in self._held
            for position, delta in (route.label_deltas or {}).items()
            if sequence.position <= position < min(sequence.position + sequence.length, route.end)
        }
        # Rows of one token take the fixed-shape path of `LibraryForward`.
        input_ids = input_ids.T if all(sequence.length == 1 for sequence in sequences) else input_ids
        self._shape, self._page_size = input_ids.shape, page_size
        self._groups: list[tuple[list[_Bucket], list[_FlatForward]]] = []
        for by_size in groups.values():
            buckets = [
                _Bucket(group, input_ids, runner.encode_prompts if size else None) for size, group in by_size.items()
            ]
            indices = torch.cat([bucket.destinations for bucket in buckets])
            mask = (
                torch.zeros_like(input_ids.flatten(), dtype=torch.bool).index_fill(0, indices, True).view(self._shape)
            )
            batch = TokenBatch(mask, torch.zeros_like(mask), input_ids)
            factories = buckets[0].sequences[0].routing.snapshot.factories
            self._groups.append((buckets, [_FlatForward(create(batch), buckets) for create in factories]))

    def edit_layer_input(self, layer: int, hidden_states: Tensor) -> Tensor:
        """Return `hidden_states` (1, tokens, d), the input of decoder layer `layer`, with the edits that apply."""
        edited = self._held_edits.edit_layer_input(layer, hidden_states[0]).reshape(*self._shape, -1)
        for _, forwards in self._groups:
            for forward in forwards:
                edited = forward.edit_layer_input(layer, edited)
        return edited.reshape(hidden_states.shape)

    def edit_output(self, hidden_states: Tensor) -> Tensor:
        """Return the last hidden state (1, tokens, d), with the posteriors of classifiers."""
        edited = hidden_states[0]
        if deltas := self._label_deltas:
            indices = upload_tensor(list(deltas), edited.device)
            edited = edited.index_add(0, indices, torch.stack(list(deltas.values())).to(edited))
        for _, forwards in self._groups:
            for forward in forwards:
                edited = forward.edit_output(edited.reshape(*self._shape, -1))
        return edited.reshape(hidden_states.shape)

    def get_fact_mask(self) -> Tensor | None:
        """Return (1, tokens), True where a fact applies, or None if that is nowhere."""
        masks = [mask for _, forwards in self._groups for f in forwards if (mask := f.get_fact_mask()) is not None]
        if indices := self._held_edits.fact_indices:
            masks.append(torch.zeros(self._shape.numel(), dtype=torch.bool).index_fill(0, torch.tensor(indices), True))
        return torch.stack([mask.to(masks[0].device).view(1, -1) for mask in masks]).any(0) if masks else None

    def save_states(self) -> None:
        """Store each sequence's state in its `RequestRouting`, after the last layer has run."""
        for buckets, forwards in self._groups:
            targets = forwards[0].get_applied_targets() if forwards else None
            for bucket in buckets:
                bucket.save_states(self._page_size, targets)
        for sequence, route in self._held:
            if sequence.is_generating:
                sequence.routing.targets.append(route.get_target(sequence.position + sequence.length - 1))
        _hold_routes(
            [
                (sequence, forwards[0])
                for buckets, forwards in self._groups
                if len(forwards) == 1 and forwards[0].concept_scaling is None and can_hold_route(forwards[0])
                for bucket in buckets
                for sequence in bucket.sequences
                if sequence.is_generating and not sequence.is_decoded
            ]
        )


def _hold_routes(prompts: Sequence[tuple[ScheduledSequence, LibraryForward]]) -> None:
    """Read the routes with which `prompts` end, in one transfer."""
    if not prompts:
        return
    # Each has one library, and that has keys.
    states = [state for sequence, _ in prompts for state in sequence.routing.state or () if state is not None]
    routes = read_routes(torch.stack([state[-HOLD_STATE_SIZE:] for state in states]))
    for (sequence, forward), (target, remaining) in zip(prompts, routes, strict=True):
        routing, library, start = sequence.routing, forward.library, len(sequence.prompt_ids)
        routing.shared_length = start if routing.shared_length is None else routing.shared_length
        routing.held = HeldRoute(library, target, start, start + remaining - 1)
        if 0 <= target < len(library) and forward.label_state is not None and forward.targets is not None:
            last = slice(sequence.offset + sequence.length - 1, sequence.offset + sequence.length)
            state = forward.label_state.flatten(0, 1)[last]
            deltas = compute_label_deltas(library, forward.targets.flatten()[last], state)[0]
            routing.held.label_deltas = dict(enumerate(deltas, start - 1))
