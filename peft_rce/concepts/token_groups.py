"""The edits of a pass, arranged so that each target layer needs few matrix products."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .edit import Edit, LayerEdit, add_row_edits, compute_delta

_MAX_GATHERED_TOKENS = 16
"""With more tokens than this, grouping them by concept is faster than copying an edit for each."""


class Routing(NamedTuple):
    """The concepts of each token and their weights, both (b, t, k). An unused entry has a weight of 0."""

    indices: Tensor
    weights: Tensor


class TokenGroup(NamedTuple):
    """Edits for some tokens. With `tokens` None, they have a leading axis p, and `weights` are (p, tokens, any)."""

    edits: list[LayerEdit]
    weights: Tensor
    tokens: Tensor | None


def apply_groups(groups: Sequence[TokenGroup], hidden_states: Tensor, index: int) -> Tensor:
    """Return `hidden_states` (b, t, d) with the edits of target layer `index`."""
    edited = hidden_states
    for edits, weights, tokens in groups:
        if tokens is None and len(groups) == 1 and hidden_states.shape[:2] == weights.shape[:2]:
            edited = add_row_edits(hidden_states, edits[index], weights)
        elif tokens is None:
            rows = hidden_states.reshape(*weights.shape[:2], -1)
            edited = edited + compute_delta(rows, edits[index], weights).view_as(edited)
        else:
            flat, tokens = hidden_states.flatten(0, 1), tokens.to(hidden_states.device)
            # The first group makes the copy that the later groups modify in place.
            edited = edited.clone(memory_format=torch.contiguous_format) if edited is hidden_states else edited
            edited.view(flat.shape).index_add_(0, tokens, compute_delta(flat[tokens], edits[index], weights))
    return edited


def group_tokens(edits: Edit, routing: Routing) -> list[TokenGroup]:
    """Decoding and compiled graphs use fixed shapes and read nothing back. Other passes read one list of counts."""
    concept_count, (batch_size, length, _) = len(edits.read), routing.indices.shape
    indices, weights = routing.indices.flatten(0, 1), routing.weights.flatten(0, 1)
    if length == 1 or batch_size * length <= _MAX_GATHERED_TOKENS or torch.compiler.is_compiling():
        if concept_count < indices.numel():
            return [_concatenate_concepts(edits, indices, weights)]
        groups = []
        for index, weight in zip(indices.unbind(1), weights.unbind(1), strict=True):
            tensors = edits.read.mT, edits.bias, edits.write
            read, bias, write = (tensor.transpose(0, 1).index_select(1, index).float() for tensor in tensors)
            edit = Edit(read.mT, bias[:, :, None], write)
            groups.append(TokenGroup(edit.split_layers(), weight[:, None, None], None))
        return groups
    concepts = torch.where(weights != 0, indices, concept_count).flatten()
    counts = concepts.new_zeros(concept_count + 1).scatter_add(0, concepts, torch.ones_like(concepts)).tolist()
    return [
        TokenGroup(
            Edit(*(tensor[index].float() for tensor in edits.tensors)).split_layers(),
            weights.flatten()[entries, None],
            entries // indices.shape[1],
        )
        for index, entries in enumerate(concepts.argsort(stable=True).split(counts)[:-1])
        if len(entries)
    ]


def _concatenate_concepts(edits: Edit, indices: Tensor, weights: Tensor) -> TokenGroup:
    """Run every concept on every token, which copies less than an edit for each token when concepts are few."""
    concept_count, rank = len(edits.read), edits.bias.shape[-1]
    gates = weights.new_zeros(len(weights), concept_count).scatter_add(1, indices, weights)
    edit = Edit(
        edits.read.permute(1, 2, 0, 3).flatten(2).float()[:, None],
        edits.bias.transpose(0, 1).flatten(1).float()[:, None, None],
        edits.write.transpose(0, 1).flatten(1, 2).float()[:, None],
    )
    return TokenGroup(edit.split_layers(), gates.repeat_interleave(rank, dim=1)[None], None)
