"""Examples with the outputs of their teacher, which are stored on the CPU."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data import IGNORE_INDEX, Example
from ..evolution.runner import LMHead
from ..utils.batching import batch_by_length
from .partial_forward import PartialForward

MIN_EXAMPLE_COUNT = 4
BATCH_TOKENS = 768
_MIN_FILL = 0.88
_HELD_OUT_DIVISOR, _MAX_HELD_OUT = 8, 64
_INSERTION_PROBABILITY = 0.12
_MAX_SPAN_LENGTH = 3


@dataclass(eq=False)
class DistillationExample:
    """One sequence of t tokens.

    Attributes:
        index: Its index in the encoded data.
        input_ids: (t,), without the last token, which is only predicted.
        shift_labels: (t,), the labels at the positions that predict them.
        cached_hidden_states: (t, d), the student's input to the first layer that changes.
        target_mask: (t,), true at the m positions at which the student must have the teacher's hidden states.
        teacher_states: (m, d) by layer, the teacher's inputs after its edits.
        last_hidden_state: The teacher's, at the labeled positions. Logits would take a hundred times the memory.
        lm_head: The teacher's.
    """

    index: int
    input_ids: Tensor
    shift_labels: Tensor
    cached_hidden_states: Tensor = field(init=False, repr=False)
    target_mask: Tensor = field(init=False, repr=False)
    teacher_states: dict[int, Tensor] = field(default_factory=dict)
    last_hidden_state: Tensor = field(init=False, repr=False)
    lm_head: LMHead = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.target_mask = torch.zeros_like(self.label_mask)

    @property
    def label_mask(self) -> Tensor:
        return self.shift_labels != IGNORE_INDEX


Batch = Sequence[DistillationExample]


@dataclass(frozen=True)
class Split:
    """The examples that are fitted, and those that are evaluated. They are the same if nothing is held out."""

    fitted: list[DistillationExample]
    evaluated: list[DistillationExample]

    @classmethod
    def from_examples(cls, examples: list[DistillationExample], description: str, *, hold_out: bool = True) -> "Split":
        """Hold out the first eighth of `examples`, unless `hold_out` is False."""
        if len(examples) < MIN_EXAMPLE_COUNT:
            raise ValueError(
                f"{description} has {len(examples)} distinct rows, but at least {MIN_EXAMPLE_COUNT} are required"
            )
        count = min(max(len(examples) // _HELD_OUT_DIVISOR, 1), _MAX_HELD_OUT)
        return cls(examples[count:], examples[:count]) if hold_out else cls(examples, examples)

    @property
    def is_held_out(self) -> bool:
        return self.evaluated[0] is not self.fitted[0]

    @property
    def examples(self) -> list[DistillationExample]:
        return self.fitted + self.evaluated if self.is_held_out else self.fitted


def shuffle_examples(examples: Sequence[Example], seed: int) -> Iterator[DistillationExample]:
    """Yield the distinct examples in random order, so that no duplicate of a held-out example is fitted."""
    seen = set()
    for index in random.Random(seed).sample(range(len(examples)), len(examples)):
        input_ids, shift_labels = examples[index]["input_ids"], examples[index]["labels"][1:]
        if (key := hash(tuple(input_ids))) not in seen and set(shift_labels) - {IGNORE_INDEX}:
            seen.add(key)
            yield DistillationExample(index, torch.tensor(input_ids[:-1]), torch.tensor(shift_labels))


def generate_negatives(generic: Batch, task_examples: Batch, rng: random.Random) -> Iterator[DistillationExample]:
    """Yield `generic` in endless shuffled epochs, with short spans of the tasks' completions inserted at random.

    A LoRA is most likely to change text of this kind.
    """
    # The last label of a completion is usually the end-of-text token.
    completions = [example.shift_labels[example.label_mask].tolist()[:-1] for example in task_examples]
    while True:
        for example in rng.sample(generic, len(generic)):
            ids = []
            for id in [*example.input_ids.tolist(), int(example.shift_labels[-1].clamp(min=0))]:
                ids.append(id)
                if rng.random() < _INSERTION_PROBABILITY and (completion := rng.choice(completions)):
                    end = rng.randint(1, len(completion))
                    ids += completion[max(end - _MAX_SPAN_LENGTH, 0) : end]
            sequence = torch.tensor(ids[: len(example.input_ids) + 1])
            yield DistillationExample(example.index, sequence[:-1], sequence[1:])


def take_examples(
    examples: Iterator[DistillationExample], token_count: int, min_count: int = MIN_EXAMPLE_COUNT
) -> list[DistillationExample]:
    """Return the first examples, until they have `token_count` tokens and are at least `min_count`."""
    taken: list[DistillationExample] = []
    while (token_count > 0 or len(taken) < min_count) and (example := next(examples, None)):
        taken.append(example)
        token_count -= len(example.input_ids)
    return taken


def count_tokens(examples: Batch) -> int:
    return sum(len(example.input_ids) for example in examples)


def create_batches(examples: Batch, min_fill: float = _MIN_FILL) -> list[Batch]:
    lengths = [len(example.input_ids) for example in examples]
    batches = batch_by_length(lengths, max_tokens=BATCH_TOKENS, min_fill=min_fill)
    return [[examples[index] for index in batch] for batch in batches]


def get_input_ids(batch: Batch) -> list[Tensor]:
    return [example.input_ids for example in batch]


def pad_cached_states(batch: Batch) -> Tensor:
    return pad_sequence([example.cached_hidden_states for example in batch], batch_first=True)


def compute_log_probs(
    forward: PartialForward, batch: Batch, lm_head: LMHead, *, is_cached: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of the teacher and of the current model at the labeled positions."""
    runs = (list(run) for _, run in groupby(batch, key=lambda example: id(example.lm_head)))
    teacher = [run[0].lm_head.compute_log_probs(torch.cat([e.last_hidden_state for e in run])) for run in runs]
    start, states = (forward.start_layer, pad_cached_states(batch)) if is_cached else (0, None)
    last_hidden_state, _ = forward.run_model(get_input_ids(batch), start, states)
    label_mask = pad_sequence([example.label_mask for example in batch], batch_first=True)
    return torch.cat(teacher), lm_head.compute_log_probs(last_hidden_state[label_mask])


def compute_kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) at each position, from log-probabilities."""
    return (teacher.exp() * (teacher - student)).sum(-1)


def record_teacher(forward: PartialForward, batch: Batch, lm_head: LMHead, layers: Collection[int] = ()) -> None:
    """Store the current model's outputs in `batch`, with the inputs of `layers` at every position."""
    last_hidden_state, states = forward.run_model(get_input_ids(batch), kept_layers={*layers, forward.start_layer})
    last_hidden_state, states = last_hidden_state.cpu(), {layer: state.cpu() for layer, state in states.items()}
    for row, example in enumerate(batch):
        length = len(example.input_ids)
        if not last_hidden_state[row, :length].isfinite().all():
            raise ValueError(
                f"the model's hidden states are not finite in {last_hidden_state.dtype}; load it in bfloat16 or float32"
            )
        example.teacher_states = {layer: states[layer][row, :length] for layer in layers}
        example.cached_hidden_states = states[forward.start_layer][row, :length].clone()
        example.last_hidden_state = last_hidden_state[row, :length][example.label_mask]
        example.lm_head = lm_head


def select_targets(example: DistillationExample, target_mask: Tensor) -> None:
    """Keep the states that `record_teacher` stored only at the positions in `target_mask` (t,)."""
    example.target_mask = target_mask
    example.teacher_states = {layer: states[target_mask] for layer, states in example.teacher_states.items()}


def cache_student_states(forward: PartialForward, examples: Batch) -> None:
    """Store the current model's input to the first layer that changes."""
    for batch in create_batches(examples):
        outputs = forward.run_model(get_input_ids(batch), stop=forward.start_layer)[0].cpu()
        for example, hidden_states in zip(batch, outputs, strict=True):
            example.cached_hidden_states = hidden_states[: len(example.input_ids)]
