"""Scoring of a benchmark: majority votes, attempts, and problems that exceed the context."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data import ReasonCounter
from ...utils.progress import Progress, ignore_progress
from ..generation import use_evaluation_mode
from .decoding import Completion, CompletionGenerator, Decoding
from .problems import Problem, Question, Suite

_ANSWER_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class ProblemResult:
    """The result of one problem. `prediction` is empty if none of the completions in `replies` has an answer."""

    prediction: str
    target: str
    correct: bool
    origin: str
    group: str | None
    too_long: bool
    replies: list[str]


@dataclass(frozen=True)
class BenchmarkScores:
    """The result of `run_benchmark`.

    Attributes:
        rows: The result of each problem, in file order.
        notes: Warnings about the data and about truncated completions.
        tokens: The number of tokens that the model processed, including prompts and excluding padding.
    """

    rows: list[ProblemResult]
    notes: list[str]
    tokens: int

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def accuracy(self) -> float:
        """A problem that exceeds the context counts as wrong, so that all models are scored on the same set."""
        return fmean(row.correct for row in self.rows)

    @property
    def too_long(self) -> int:
        return sum(row.too_long for row in self.rows)

    @property
    def groups(self) -> dict[str, float]:
        """The accuracy on each task of BBH, or each category of HLE."""
        names = sorted({row.group for row in self.rows if row.group})
        return {name: fmean(row.correct for row in self.rows if row.group == name) for name in names}


def validate_decoding(suite: Suite, decoding: Decoding) -> None:
    """Raise `ValueError` if `decoding` samples and `suite` is scored by the likelihood of its choices."""
    if decoding.samples > 1 and suite.problems[0].questions[0].choices:
        raise ValueError(
            f"`samples` must be 1, but got {decoding.samples}: without --cot this benchmark selects the most likely "
            "choice, so there is nothing to sample"
        )


def run_benchmark(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    suite: Suite,
    decoding: Decoding | None = None,
    *,
    progress: Progress = ignore_progress,
) -> BenchmarkScores:
    """Score a model on a benchmark. MATH needs the main thread, because math-verify's timeout uses a signal.

    Args:
        model: The model, with or without an adapter.
        tokenizer: The model's tokenizer.
        suite: The result of `load_benchmark`.
        decoding: The decoding settings. The default is greedy decoding.
        progress: Called after each completion.

    Returns:
        The result of each problem.

    Raises:
        ValueError: If `decoding.samples` exceeds 1 and `suite` is scored by likelihood.
    """
    decoding = decoding or Decoding()
    validate_decoding(suite, decoding)
    generator = CompletionGenerator(model, tokenizer, decoding, progress)
    context_mask = [all(map(generator.is_within_context, problem.questions)) for problem in suite.problems]
    # Without a vote, the first attempt is greedy and any other is sampled.
    sample_flags = [decoding.samples > 1 or index > 0 for index in range(max(decoding.samples, suite.attempts))]
    attempts = [
        (question, do_sample)
        for problem, is_within_context in zip(suite.problems, context_mask, strict=True)
        for question in (problem.questions if is_within_context else ())
        for do_sample in sample_flags
    ]
    devices = [model.device] if model.device.type == "cuda" else []
    with use_evaluation_mode(model), torch.random.fork_rng(devices=devices):
        torch.manual_seed(decoding.seed)
        completions = generator.complete_questions(attempts)

    rows, notes, remaining = [], ReasonCounter(), iter(completions)
    for problem, is_within_context in zip(suite.problems, context_mask, strict=True):
        by_question = [list(islice(remaining, len(sample_flags) * is_within_context)) for _ in problem.questions]
        rows.append(_score_problem(problem, by_question, suite.attempts))
        if not is_within_context:
            reason = f"counted as wrong: too long for a context of {generator.context_length} tokens"
            notes.add_row(reason, problem.origin)
        elif any(completion.is_truncated for completion in chain(*by_question)):
            notes.add_row("with a completion that reached its token limit", problem.origin)
    return BenchmarkScores(rows, suite.notes + notes.lines(), sum(item.token_count for item in completions))


def rank_answers(question: Question, completions: Iterable[str]) -> list[str]:
    """Return the distinct answers in `completions` by descending frequency. Ties keep their original order."""
    votes = Counter[str]()
    for answer in filter(None, map(question.extract_answer, completions)):
        votes[next((other for other in votes if question.is_equivalent(other, answer)), answer)] += 1
    return [answer for answer, _ in votes.most_common()]


def _score_problem(problem: Problem, by_question: list[list[Completion]], attempt_count: int) -> ProblemResult:
    predictions, is_correct = [], True
    for question, completions in zip(problem.questions, by_question, strict=True):
        answers = rank_answers(question, (completion.text for completion in completions))[:attempt_count]
        correct_answers = [answer for answer in answers if question.is_equivalent(question.target, answer)]
        predictions.append((correct_answers or answers or [""])[0])
        is_correct &= bool(correct_answers)
    return ProblemResult(
        prediction=_ANSWER_SEPARATOR.join(predictions).strip(),
        target=_ANSWER_SEPARATOR.join(question.target for question in problem.questions),
        correct=is_correct,
        origin=problem.origin,
        group=problem.group,
        too_long=not by_question[0],
        replies=[completion.reasoning + completion.text for completion in chain(*by_question)],
    )
