"""Routes that the host knows, whose tokens match no keys and are edited together with those of other libraries."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ..concepts.device import get_fact_vectors, get_stacked_edits
from ..concepts.edit import Edit, LayerEdit, compute_delta, compute_fact_delta
from ..concepts.library import Library
from ..routing.holding import PROMPT_WEIGHT
from ..routing.keys import MAX_HOLD
from ..routing.tokens import MAX_DELIMITER_LENGTH
from ..utils.transfer import upload_tensor


@dataclass
class HeldRoute:
    """The route of one request's reply.

    Attributes:
        library: The library.
        target: An entry of `Router.targets`, or -1.
        start: The position of the first token that it applies to.
        end: The position from which nothing applies.
        is_pinned: Whether the request selected it, so that no delimiter ends it.
        prompt_end: The position before which the route has the weight of a prompt.
        label_deltas: By position, what the concept's classifier adds to the last hidden state (d,).
    """

    library: Library
    target: int
    start: int
    end: int = MAX_HOLD
    is_pinned: bool = False
    prompt_end: int = 0
    label_deltas: dict[int, Tensor] | None = None

    def get_target(self, position: int) -> int:
        return self.target if self.start <= position < self.end else -1

    def get_weight(self, position: int) -> float:
        return PROMPT_WEIGHT if position < self.prompt_end else 1.0

    def is_released(self, prompt_ids: Sequence[int], generated_ids: Sequence[int]) -> bool:
        """Return whether the last token completes a delimiter, where the router would release the route."""
        space = self.library.space
        recent = *prompt_ids[-MAX_DELIMITER_LENGTH:], *generated_ids[-MAX_DELIMITER_LENGTH:]
        assert space is not None
        delimiters = [ids for format in space.formats for ids in (format.user_start, format.reply_start) if ids]
        return recent[-1] in space.stop_ids or any(recent[-len(ids) :] == tuple(ids) for ids in delimiters)


def _get_layer_edits(library: Library, target: int, device: torch.device) -> list[LayerEdit]:
    """Return views of one concept's edit, with `read` transposed to the order that it has in memory."""
    if (key := ("layer edits", target, device)) not in library.cache:
        read, bias, write = (tensor[target] for tensor in get_stacked_edits(library, device).tensors)
        library.cache[key] = Edit(read.mT, bias, write).split_layers()
    return cast(list[LayerEdit], library.cache[key])


class HeldEdits:
    """The edits of some tokens of a flat batch. The number of operations does not grow with that of the libraries.

    Each of `tokens` is an index in the batch, a library, a target and the weight of a concept. `fact_indices` are
    those to which a fact applies.
    """

    def __init__(self, tokens: Iterable[tuple[int, Library, int, float]], device: torch.device) -> None:
        concepts: dict[tuple[Library, int], dict[int, float]] = defaultdict(dict)
        facts: dict[tuple[int, ...], dict[int, Tensor]] = defaultdict(dict)
        for index, library, target, weight in tokens:
            if library.facts is not None and target >= len(library):
                facts[library.facts.layers][index] = get_fact_vectors(library, device)[target - len(library)]
            elif target >= 0:
                concepts[library, target][index] = weight
        self.fact_indices = [index for vectors in facts.values() for index in vectors]
        self._facts = [
            (layers, upload_tensor(list(vectors), device), torch.stack(list(vectors.values())).float())
            for layers, vectors in facts.items()
        ]
        by_shape: dict[tuple[tuple[int, ...], int], list[tuple[list[LayerEdit], dict[int, float]]]] = defaultdict(list)
        for (library, target), indices in concepts.items():
            edits = _get_layer_edits(library, target, device)
            by_shape[library.layout.target_layers, len(edits[0].bias)].append((edits, indices))
        self._concepts = []
        for (layers, _), entries in by_shape.items():
            # Each concept has one row of tokens, padded with weights of 0.
            width = max(len(own) for _, own in entries)
            rows = upload_tensor([[*own, *[0] * (width - len(own))] for _, own in entries], device)
            weights = upload_tensor([[*own.values(), *[0.0] * (width - len(own))] for _, own in entries], device)
            self._concepts.append((layers, [edits for edits, _ in entries], rows, weights[..., None]))

    def edit_layer_input(self, layer: int, hidden_states: Tensor) -> Tensor:
        """Return `hidden_states` (tokens, d), the input of decoder layer `layer`, with the edits that apply."""
        edited, device = hidden_states, hidden_states.device
        for layers, edits, rows, weights in self._concepts:
            if layer in layers:
                read, bias, write = map(torch.stack, zip(*(edit[layers.index(layer)] for edit in edits), strict=True))
                edit, rows = LayerEdit(read.mT.float(), bias[:, None].float(), write.float()), rows.to(device)
                edited = edited.index_add(
                    0, rows.flatten(), compute_delta(hidden_states[rows], edit, weights).flatten(0, 1)
                )
        for layers, indices, vectors in self._facts:
            if layer in layers:
                indices = indices.to(device)
                delta = compute_fact_delta(hidden_states[indices], vectors[:, layers.index(layer)])
                edited = edited.index_add(0, indices, delta)
        return edited
