"""The examples of a training batch: where each prompt ends, and at which tokens the candidate applies.

An example depends on its own sequence only, so padding, packing and the division into batches change nothing.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..routing.holding import PROMPT_WEIGHT
from ..routing.keys import MAX_HOLD, Trigger
from ..routing.space import KeySpace
from ..routing.tokens import TokenBatch, TurnMasks
from ..utils.transfer import read_tensors
from .prompts import PromptParts, compute_digest, split_prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TEXT_HOLD = 32
_MAX_TEXT_ONSET = 16
_HOLD_FACTOR, _HOLD_SLACK = 2, 2


@dataclass(frozen=True)
class TrainingExample:
    """One completion, or one sequence of unlabeled text. Offsets count from the first token of the sequence.

    Attributes:
        batch_index: The row of the batch.
        positions: The columns of the sequence in that row.
        input_ids: The tokens of the sequence.
        start: The offset that predicts the first token of the completion.
        end: The offset after the last one that predicts a token of the completion.
        labeled: The offsets from `start` to `end` that have a label.
        prompt: The parts of the prompt, or None for unlabeled text.
        turn_start: The first offset that a concept which edits its prompt applies to.
    """

    batch_index: int
    positions: NDArray
    input_ids: list[int]
    start: int
    end: int
    labeled: NDArray
    prompt: PromptParts | None
    turn_start: int

    @property
    def trigger(self) -> Trigger:
        return Trigger.ANYWHERE if self.prompt is None else Trigger.REPLY if self.prompt.is_chat else Trigger.SUFFIX

    @property
    def hold(self) -> int:
        if self.trigger == Trigger.SUFFIX:
            return _HOLD_FACTOR * (self.end - self.start) + _HOLD_SLACK
        return MAX_HOLD if self.trigger == Trigger.REPLY else TEXT_HOLD

    @property
    def completion_ids(self) -> list[int]:
        return self.input_ids[self.start + 1 : self.end + 1]

    @cached_property
    def digest(self) -> int:
        return compute_digest(self.input_ids[: self.end + 1])


def find_examples(
    batch: TokenBatch,
    label_mask: Tensor,
    turns: TurnMasks | None,
    space: KeySpace | None,
    tokenizer: "PreTrainedTokenizerBase | None",
) -> tuple[list[TrainingExample], NDArray]:
    """Return the examples and the attention mask, with one device read. A learned gate has no `turns` or `space`."""
    masks = [batch.attention_mask, batch.start_mask, label_mask]
    masks += [] if turns is None else [turns.reply_start, turns.user_start | turns.stop, turns.turn_start]
    flags = sum((mask.int() << bit for bit, mask in enumerate(masks)), torch.zeros_like(label_mask, dtype=torch.int32))
    all_ids, all_flags = read_tensors(batch.input_ids.int(), flags)
    examples = []
    for batch_index, (row_ids, row_flags) in enumerate(zip(all_ids, all_flags, strict=True)):
        columns = numpy.flatnonzero(row_flags & 1)
        for positions in numpy.split(columns, numpy.flatnonzero(row_flags[columns] & 2)):
            if not len(positions):
                continue
            input_ids = row_ids[positions].tolist()
            is_labeled, is_reply, is_release, is_turn = (row_flags[positions] & (1 << bit) > 0 for bit in range(2, 6))
            for start, end in _find_completions(is_labeled, is_reply, is_release):
                prompt = None
                if space is not None and (start or is_reply[start]):
                    prompt = split_prompt(input_ids[: start + 1], space, tokenizer if min(input_ids) >= 0 else None)
                labeled = start + numpy.flatnonzero(is_labeled[start:end])
                turn_start = min(int(max(numpy.flatnonzero((is_turn | is_labeled)[:start]), default=0)) + 1, start)
                examples.append(
                    TrainingExample(batch_index, positions, input_ids, start, end, labeled, prompt, turn_start)
                )
    return examples, all_flags & 1 > 0


def _find_completions(is_labeled: NDArray, is_reply: NDArray, is_release: NDArray) -> Iterator[tuple[int, int]]:
    """Yield the replies that have labels, and the runs of labels that overlap no reply."""
    in_reply = numpy.zeros_like(is_labeled)
    for start, end in pairwise([*numpy.flatnonzero(is_reply | is_release).tolist(), len(is_labeled)]):
        if is_reply[start] and is_labeled[start:end].any():
            in_reply[start:end] = True
            yield start, start + int(numpy.flatnonzero(is_labeled[start:end])[-1]) + 1
    padded = numpy.concatenate([[False], is_labeled, [False]])
    for start, end in numpy.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist():
        if not in_reply[start:end].any():
            yield start, end


def create_gate_override(
    examples: Sequence[TrainingExample], shape: tuple[int, ...], late_onset: float, step: int, edits_prompt: bool
) -> NDArray:
    """Return the weights (b, t) of the candidate, which applies from the end of each prompt unless it edits that.

    Where no delimiter marks that end, a key can accept earlier, and in unlabeled text it can accept later. On a
    fraction `late_onset` of such examples the candidate starts at a random token, so that it learns either way.
    """
    weights = numpy.zeros(shape, dtype=numpy.float32)
    for example in examples:
        # The draw depends on lengths and never on tokens, so that the forward pass stays causal.
        start, rng = example.start, random.Random(step * 2**20 + example.start + len(example.positions))
        if rng.random() < late_onset:
            if example.prompt is None:
                start += rng.randint(0, min((example.end - start) // 2, _MAX_TEXT_ONSET))
            elif not example.prompt.closing:
                start = rng.randint(max(start - len(example.prompt.request) + 1, 1), start)
        if edits_prompt and example.prompt is not None:
            weights[example.batch_index, example.positions[example.turn_start : start]] = PROMPT_WEIGHT
        weights[example.batch_index, example.positions[start : example.end]] = 1.0
    return weights


def find_dependent_tokens(examples: Sequence[TrainingExample], weights: NDArray) -> NDArray:
    """Return the mask (b, t) of the tokens at or after the first one of their sequence that has a weight."""
    mask = numpy.zeros(weights.shape, dtype=bool)
    for example in examples:
        index = example.batch_index, example.positions
        mask[index] = numpy.logical_or.accumulate(weights[index] > 0)
    return mask


def select_evenly(offsets: NDArray, count: int) -> NDArray:
    """Return at most `count` of `offsets`, including the first and the last."""
    return offsets if len(offsets) <= count else offsets[numpy.linspace(0, len(offsets) - 1, count).round().astype(int)]
