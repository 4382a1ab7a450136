"""Libraries in one step of continuous batching, whose sequences are concatenated in one row of shape (1, tokens).

Routing continues each sequence's state, so it runs on padded batches. The edits then apply once, to the flat batch.
Once a reply's route cannot change until the next delimiter, the host holds it, and its tokens skip the router.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..concepts.confirmation import REQUEST_WINDOW, PromptEncoder
from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..routing.keys import Trigger
from ..routing.router import HOLD_STATE_SIZE
from ..routing.tokens import UNKNOWN_ID, TokenBatch
from ..utils.transfer import upload_tensor
from .held_routes import HeldEdits, HeldRoute, has_only_reply_keys
from .paged_state import ScheduledSequence

_MIN_BUCKET_LENGTH = 32


class _RoutingForward(LibraryForward):
    """Routes its tokens, and prepares no edits."""

    def _prepare_library(self, device: torch.device) -> None:
        pass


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
        part = _RoutingForward(
            forward.library, self._batch, forward.view_gate, previous_state=previous, confirmation=confirmation
        )
        self._forwards.append(part)
        return part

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
        self.targets = self._scatter_values([part.targets for part in self._parts.values()], -1)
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

    def can_hold_routes(self) -> bool:
        is_plain = self.view_gate is None and self.concept_scaling is None
        return is_plain and self.targets is not None and has_only_reply_keys(self.library)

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

    Args:
        sequences: The requests in the batch, in order.
        input_ids: (1, tokens).
        page_size: The number of tokens in a shareable block of the KV cache, or None if blocks are not shared.
        encode_prompts: The sentence encoder, which only the tokens of prompts use.
    """

    def __init__(
        self,
        sequences: Sequence[ScheduledSequence],
        input_ids: Tensor,
        page_size: int | None,
        encode_prompts: PromptEncoder,
    ) -> None:
        groups: dict[str, dict[int, list[ScheduledSequence]]] = defaultdict(lambda: defaultdict(list))
        self._held: list[tuple[ScheduledSequence, HeldRoute]] = []
        for sequence in sequences:
            if (route := sequence.routing.held) is not None:
                if route.is_pinned or not route.is_released(sequence.prompt_ids, sequence.generated_ids):
                    self._held.append((sequence, route))
                else:
                    _resume_routing(sequence, route)
            if sequence.routing.held is None or not sequence.is_decoded:
                size = 0 if sequence.is_decoded else (max(sequence.length, _MIN_BUCKET_LENGTH) - 1).bit_length()
                groups[sequence.routing.snapshot.version][size].append(sequence)
        held_tokens = [
            (sequence.offset + column, route.library, route.get_target(sequence.position + column))
            for sequence, route in self._held
            for column in range(sequence.length)
        ]
        self._held_edits = HeldEdits(held_tokens, input_ids.device)
        self._recorded: dict[int, list[tuple[int, HeldRoute]]] = defaultdict(list)
        for sequence, route in self._held:
            if not route.is_pinned and route.library.space is not None:
                self._recorded[route.library.space.layer].append((sequence.offset, route))
        # Rows of one token take the fixed-shape path of `LibraryForward`.
        input_ids = input_ids.T if all(sequence.length == 1 for sequence in sequences) else input_ids
        self._shape, self._page_size = input_ids.shape, page_size
        self._groups: list[tuple[list[_Bucket], list[_FlatForward]]] = []
        for by_size in groups.values():
            buckets = [_Bucket(group, input_ids, encode_prompts if size else None) for size, group in by_size.items()]
            indices = torch.cat([bucket.destinations for bucket in buckets])
            mask = (
                torch.zeros_like(input_ids.flatten(), dtype=torch.bool).index_fill(0, indices, True).view(self._shape)
            )
            batch = TokenBatch(mask, torch.zeros_like(mask), input_ids)
            factories = buckets[0].sequences[0].routing.snapshot.factories
            self._groups.append((buckets, [_FlatForward(create(batch), buckets) for create in factories]))

    def edit_layer_input(self, layer: int, hidden_states: Tensor) -> Tensor:
        """Return `hidden_states` (1, tokens, d), the input of decoder layer `layer`, with the edits that apply."""
        for offset, route in self._recorded.get(layer, ()):
            route.key_states.append(hidden_states[0, offset].clone())
        edited = self._held_edits.edit_layer_input(layer, hidden_states[0]).reshape(*self._shape, -1)
        for _, forwards in self._groups:
            for forward in forwards:
                edited = forward.edit_layer_input(layer, edited)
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
                (sequence, forwards[0].library)
                for buckets, forwards in self._groups
                if len(forwards) == 1 and forwards[0].can_hold_routes()
                for bucket in buckets
                for sequence in bucket.sequences
                if sequence.is_generating and not sequence.is_decoded
            ]
        )


def _hold_routes(prompts: Sequence[tuple[ScheduledSequence, Library]]) -> None:
    """Read the routes with which `prompts` end, in one transfer."""
    if not prompts:
        return
    states = torch.stack([_get_state(sequence)[-HOLD_STATE_SIZE:] for sequence, _ in prompts])
    routes = states.view(len(prompts), -1, len(Trigger))[:, :2, Trigger.REPLY].long().tolist()
    for (sequence, library), (target, remaining) in zip(prompts, routes, strict=True):
        start = sequence.routing.shared_length = len(sequence.prompt_ids)
        sequence.routing.held = HeldRoute(library, target, start, start + remaining - 1)


def _resume_routing(sequence: ScheduledSequence, route: HeldRoute) -> None:
    """Advance the router's state over the tokens that skipped it."""
    routing = sequence.routing
    routing.held = None
    if route.key_states:
        states = torch.stack(route.key_states)[None]
        input_ids = upload_tensor([sequence.generated_ids[:-1]], states.device)
        forward = routing.snapshot.factories[0](TokenBatch(input_ids >= 0, input_ids < 0, input_ids))
        forward.match_keys(states, _get_state(sequence)[None].to(states.device))
        routing.state = [None if (state := forward.get_state()) is None else state[0, -1].clone()]


def _get_state(sequence: ScheduledSequence) -> Tensor:
    """Return the state (c,) of the only library of `sequence`, which has keys."""
    [state] = sequence.routing.state or [None]
    assert state is not None
    return state
