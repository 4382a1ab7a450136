"""Sequence packing: the sequences of a batch are concatenated to reduce padding. The gradient is unchanged."""

import heapq
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..data import IGNORE_INDEX

_BREAK_EVEN_LENGTH = 1700
"""The length of a row at which attention costs as much as the rest of a small model's layer."""
_MAX_ROW_COUNT = 64


class ArrangedBatch(NamedTuple):
    """The model's `inputs`, the tokens of each sequence in their order, and a mask (b, t) on the CPU."""

    inputs: dict[str, Tensor]
    sequences: list[list[int]]
    attention_mask: Tensor


def _create_mask(lengths: list[int], length: int) -> Tensor:
    return torch.arange(length) < torch.tensor(lengths)[:, None]


def describe_padded(batch: dict[str, Tensor]) -> ArrangedBatch:
    """Return `batch`, which is padded on the right, without rearranging it."""
    rows = torch.where(batch["attention_mask"].bool(), batch["input_ids"], -1).tolist()
    sequences = [[id for id in row if id >= 0] for row in rows]
    return ArrangedBatch(batch, sequences, _create_mask(list(map(len, sequences)), len(rows[0])))


def pack_sequences(batch: dict[str, Tensor]) -> ArrangedBatch:
    """Return `batch`, which is padded on the right, with position ids that restart at each sequence and at padding."""
    padded = describe_padded(batch)
    lengths = list(map(len, padded.sequences))
    row_counts = {*range(1, min(len(lengths), _MAX_ROW_COUNT) + 1), len(lengths)}
    _, rows = min(_assign_rows(lengths, row_count) for row_count in row_counts)
    if len(rows) == len(lengths):
        return padded

    def arrange_values(values: Tensor, padding: int) -> Tensor:
        parts = [torch.cat([values[index, : lengths[index]] for index in sorted(row)]) for row in rows]
        return pad_sequence(parts, batch_first=True, padding_value=padding)

    input_ids, mask = batch["input_ids"], arrange_values(batch["attention_mask"], 0).bool()
    positions = arrange_values(torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids), 0)
    inputs = {
        "input_ids": arrange_values(input_ids, 0),
        "position_ids": torch.where(mask, positions, (~mask).cumsum(1) - 1),
        "labels": arrange_values(batch["labels"], IGNORE_INDEX).masked_fill(positions == 0, IGNORE_INDEX),
    }
    sequences = [padded.sequences[index] for row in rows for index in sorted(row)]
    return ArrangedBatch(inputs, sequences, _create_mask([sum(lengths[i] for i in row) for row in rows], mask.shape[1]))


def _assign_rows(lengths: list[int], row_count: int) -> tuple[float, list[list[int]]]:
    """Return the cost of `row_count` rows, and their sequences. More rows have more padding and less attention."""
    rows: list[tuple[int, list[int]]] = [(0, [])] * row_count
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length, indices = rows[0]
        heapq.heapreplace(rows, (length + lengths[index], [*indices, index]))
    row_length = max(rows)[0]
    return row_count * row_length * (1 + row_length / _BREAK_EVEN_LENGTH), [indices for _, indices in rows]


def isolates_sequences(model: PreTrainedModel) -> bool:
    """Return whether no token depends on one before a restart of the position ids.

    Recurrent and convolutional layers ignore the restart, and FlashAttention respects it only in a batch of one row.
    """
    input_ids = torch.arange(6, device=model.device).repeat(2, 1)
    embeddings = model.get_input_embeddings()(input_ids).detach().requires_grad_()
    hidden = model.get_decoder()(inputs_embeds=embeddings, position_ids=input_ids % 3, use_cache=False)[0]
    (gradient,) = torch.autograd.grad(hidden[0, 3:].float().abs().sum(), embeddings)
    return not gradient[0, :3].any() and bool(gradient[0, 3:].any())
