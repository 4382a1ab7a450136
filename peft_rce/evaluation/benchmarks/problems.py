"""The common representation of every benchmark."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field

REASONING_TRIGGER = "Let's think step by step."
MAX_REASONING_TOKENS = 1024


@dataclass(frozen=True)
class LoadOptions:
    """The validated arguments of `load_benchmark`."""

    data: str | None
    subset: str | None
    split: str
    limit: int | None
    cot: bool
    shift: str | None
    seed: int


@dataclass(frozen=True)
class Question:
    """One prompt, and the rules for scoring its completions.

    Attributes:
        prompt: The text that the model continues.
        target: The correct answer.
        completion: A correct completion without reasoning. It is used for training, and must fit in the context.
        extract_answer: Returns the answer in a completion, or None.
        is_equivalent: Returns whether the second answer is equivalent to the first.
        stop_strings: Strings that end a completion.
        max_new_tokens: The maximum length of a completion.
        choices: If it is not empty, the most likely of these is the completion, and nothing is generated.
        answer_trigger: If it is set, the model reasons first, and answers after this text (Kojima et al. 2022).
    """

    prompt: str
    target: str
    completion: str
    extract_answer: Callable[[str], str | None]
    is_equivalent: Callable[[str, str], bool] = operator.eq
    stop_strings: tuple[str, ...] = ()
    max_new_tokens: int = 256
    choices: tuple[str, ...] = ()
    answer_trigger: str | None = None


@dataclass(frozen=True)
class Problem:
    """One row of a benchmark. It is correct if all of its questions are, and only ARC has more than one."""

    origin: str
    questions: tuple[Question, ...]
    group: str | None = None


@dataclass(frozen=True)
class Suite:
    """A loaded benchmark.

    Attributes:
        problems: The problems, in file order.
        notes: Warnings about the data, such as skipped rows.
        attempts: The number of answers to a question, of which one must be correct.
    """

    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    attempts: int = 1
