"""Rows, with what a teacher computed on them. Teachers run once, and everything is kept on the CPU."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data import IGNORE_INDEX, Example
from ..evolution.runner import LMHead
from .partial_forward import PartialForward

MIN_ROWS = 4
_BATCH_ROWS, _BATCH_TOKENS, _FEW_TOKENS, _PADDING = 64, 768, 128, 0.04
_HELD_OUT_DIVISOR, _MAX_HELD_OUT = 8, 64


@dataclass(eq=False)
class DistillationExample:
    index: int
    """Its index among the encoded rows."""
    ids: Tensor
    """(t), without the last token, which is only predicted."""
    targets: Tensor
    """(t), at the positions that predict them."""
    cached_hidden_states: Tensor | None = None
    """(t, d), the student's input to the first layer that changes."""
    states: dict[int, Tensor] = field(default_factory=dict)
    """(t, d), the teacher's inputs to the target layers, after its edits."""
    last_hidden_state: Tensor | None = None
    """The teacher's final states at the labeled positions."""
    head: LMHead | None = None

    @property
    def label_mask(self) -> Tensor:
        return self.targets != IGNORE_INDEX

    def compute_teacher_log_probs(self) -> Tensor:
        """Log-probabilities at the labeled positions. Kept, they would take a hundred times the memory."""
        assert self.head is not None and self.last_hidden_state is not None
        return self.head.compute_log_probs(self.last_hidden_state)


def shuffle_examples(examples: Sequence[Example], rng: random.Random) -> Iterator[DistillationExample]:
    """In random order, and each row once, so that no duplicate of a held-out row is fitted."""
    seen = set()
    for index in rng.sample(range(len(examples)), len(examples)):
        ids, targets = examples[index]["input_ids"], examples[index]["labels"][1:]
        if (key := hash(tuple(ids))) not in seen and set(targets) - {IGNORE_INDEX}:
            seen.add(key)
            yield DistillationExample(index, torch.tensor(ids[:-1]), torch.tensor(targets))


def take_examples(examples: Iterator[DistillationExample], tokens: int) -> list[DistillationExample]:
    """The first examples, until they have so many tokens and are enough to split."""
    taken: list[DistillationExample] = []
    while (tokens > 0 or len(taken) < MIN_ROWS) and (example := next(examples, None)):
        taken.append(example)
        tokens -= len(example.ids)
    return taken


@dataclass(frozen=True)
class Split:
    fitted: list[DistillationExample]
    held_out: list[DistillationExample]

    @classmethod
    def from_examples(cls, examples: list[DistillationExample], what: str) -> "Split":
        if len(examples) < MIN_ROWS:
            raise ValueError(
                f"{what} has {len(examples)} distinct rows, and at least {MIN_ROWS} are needed to fit on some and "
                "measure on the others"
            )
        count = min(max(len(examples) // _HELD_OUT_DIVISOR, 1), _MAX_HELD_OUT)
        return cls(examples[count:], examples[:count])

    @property
    def all(self) -> list[DistillationExample]:
        return self.fitted + self.held_out


def batch_by_length(
    examples: Sequence[DistillationExample], size: int = _BATCH_ROWS
) -> list[list[DistillationExample]]:
    """Batches of like length. One that is large enough to run well ends before it would need much padding."""
    groups: list[list[DistillationExample]] = []
    for example in sorted(examples, key=lambda example: len(example.ids)):
        group = groups[-1] if groups else []
        token_count, padded = sum(len(other.ids) for other in group), len(group) * len(example.ids)
        wasteful = token_count >= _FEW_TOKENS and padded > (1 + _PADDING) * token_count
        if not group or len(group) == size or padded + len(example.ids) > _BATCH_TOKENS or wasteful:
            groups.append([])
        groups[-1].append(example)
    return groups


def get_input_ids(batch: Sequence[DistillationExample]) -> list[Tensor]:
    return [example.ids for example in batch]


def pad_cached_states(batch: Sequence[DistillationExample]) -> Tensor | None:
    entries = [example.cached_hidden_states for example in batch if example.cached_hidden_states is not None]
    return pad_sequence(entries, batch_first=True) if len(entries) == len(batch) else None


def get_attention_mask(batch: Sequence[DistillationExample]) -> Tensor:
    """(b, t), false on padding."""
    return pad_sequence([torch.ones_like(example.ids, dtype=torch.bool) for example in batch], batch_first=True)


def get_label_mask(batch: Sequence[DistillationExample]) -> Tensor:
    return pad_sequence([example.label_mask for example in batch], batch_first=True)


def get_shift_labels(batch: Sequence[DistillationExample]) -> Tensor:
    return torch.cat([example.targets[example.label_mask] for example in batch])


def compute_teacher_log_probs(batch: Sequence[DistillationExample]) -> Tensor:
    heads = [example.head for example in batch]
    if heads[0] is None or any(head is not heads[0] for head in heads):
        return torch.cat([example.compute_teacher_log_probs() for example in batch])
    # The head is read from memory once, and not once a row.
    return heads[0].compute_log_probs(
        torch.cat([example.last_hidden_state for example in batch if example.last_hidden_state is not None])
    )


def compute_student_log_probs(
    forward: PartialForward, batch: Sequence[DistillationExample], start: int, head: LMHead
) -> Tensor:
    """The log-probabilities of the model as it is now, at the labeled positions."""
    last_hidden_state = forward.run(get_input_ids(batch), start=start, cached_hidden_states=pad_cached_states(batch))[0]
    return head.compute_log_probs(last_hidden_state[get_label_mask(batch)])


def record_teacher(
    forward: PartialForward,
    batch: Sequence[DistillationExample],
    head: LMHead,
    target_layers: Sequence[int],
    start: int | None,
) -> None:
    """Take the model as it is now for the teacher. With `start`, the student is the same below that layer."""
    last_hidden_state, states = forward.run(
        get_input_ids(batch), keep={*target_layers, *([] if start is None else [start])}
    )
    if not last_hidden_state.isfinite()[get_attention_mask(batch)].all():
        raise ValueError(
            f"the model's states are not finite in {last_hidden_state.dtype}; load it in bfloat16 or float32"
        )
    for batch_index, example in enumerate(batch):
        own = {layer: state[batch_index, : len(example.ids)].to("cpu", copy=True) for layer, state in states.items()}
        example.states, example.head = {layer: own[layer] for layer in target_layers}, head
        example.cached_hidden_states = None if start is None else own[start]
        example.last_hidden_state = last_hidden_state[batch_index, : len(example.ids)][example.label_mask].cpu()


def cache_student_states(forward: PartialForward, examples: Sequence[DistillationExample], start: int) -> None:
    """Run the layers that never change, once."""
    for batch in batch_by_length([example for example in examples if example.cached_hidden_states is None]):
        for example, state in zip(batch, forward.run_layers(get_input_ids(batch), 0, start, None).cpu(), strict=True):
            example.cached_hidden_states = state[: len(example.ids)]
