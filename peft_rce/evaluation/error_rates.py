"""The two errors of a library: it takes a request and answers wrongly, or it does not take one that it should."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..concepts.device import get_router
from ..data import Columns, DataError, ReasonCounter, Rows, Source, Turns, encode_prompt, read_prompts, read_rows
from ..tuner.concepts import Concepts
from ..tuner.model import concepts_of
from ..utils.batching import batch_by_length
from ..utils.json_types import JSONObject
from ..utils.progress import Progress, ignore_progress
from ..utils.validation import require_at_least
from .exact_match import MAX_BATCH_TOKENS, Scores, encode_scored_rows, score_rows
from .routes import Route, find_routes, set_missing_tokenizer

STRICTNESS_GRID = tuple(step / 20 for step in range(21))


@dataclass(frozen=True)
class ErrorRates:
    """The errors of a library at one strictness.

    Attributes:
        strictness: As in `RCEConfig`.
        answerable_count: The number of requests that have a completion.
        unanswerable_count: The number of requests that the library must not take.
        wrong_count: The requests that it took, and that are unanswerable or did not get their completion.
        unanswered_count: The answerable requests that it did not take, whatever the base model answers.
        routed_unanswerable: The unanswerable prompts that it took.
    """

    strictness: float
    answerable_count: int = 0
    unanswerable_count: int = 0
    wrong_count: int = 0
    unanswered_count: int = 0
    routed_unanswerable: tuple[Turns, ...] = ()

    @property
    def wrong_answer_rate(self) -> float:
        """`wrong_count` as a fraction of all requests."""
        return self.wrong_count / (self.answerable_count + self.unanswerable_count)

    @property
    def no_answer_rate(self) -> float:
        """`unanswered_count` as a fraction of the answerable requests."""
        return self.unanswered_count / max(self.answerable_count, 1)

    def __add__(self, other: "ErrorRates") -> "ErrorRates":
        totals: dict[str, Any] = {name: value + getattr(other, name) for name, value in vars(self).items()}
        totals["strictness"] = self.strictness
        return ErrorRates(**totals)

    def to_dict(self) -> JSONObject:
        """Return the counts and the rates, as `peft-rce eval --json` prints them."""
        counts = {name: value for name, value in vars(self).items() if name != "routed_unanswerable"}
        return {"wrong_answer_rate": self.wrong_answer_rate, "no_answer_rate": self.no_answer_rate} | counts


@dataclass(frozen=True)
class StrictnessRecommendation:
    """The result of `recommend_strictness`."""

    grid: list[ErrorRates]
    """The errors at each value of `STRICTNESS_GRID`."""

    @property
    def strictness(self) -> float:
        """The middle of the longest range with the fewest wrong and unanswered requests."""
        groups = groupby(self.grid, key=lambda rates: rates.wrong_count + rates.unanswered_count)
        _, best = min(((count, list(group)) for count, group in groups), key=lambda pair: (pair[0], -len(pair[1])))
        return best[len(best) // 2].strictness


def measure_error_rates(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Source | Rows,
    unanswerable: Source | Sequence[str] | None = None,
    *,
    limit: int | None = None,
    batch_size: int = 32,
    progress: Progress = ignore_progress,
) -> ErrorRates:
    """Measure the wrong-answer rate and the no-answer rate at the model's current strictness.

    The library takes a request if a concept or a fact applies to the last token of its prompt.

    Args:
        model: A model with an active RCE adapter.
        tokenizer: The model's tokenizer.
        data: The requests that the library should answer, which are scored as in `exact_match`.
        unanswerable: Prompts that it must not take, in any form that `read_prompts` accepts. If `data` has
            conversations, a string is a user's message.
        limit: The number of requests to use from the start of each of the two. By default all are used.
        batch_size: The maximum number of rows in a forward pass.
        progress: The progress callback.

    Raises:
        ValueError: If no RCE adapter is active, or if `batch_size` or `limit` is less than 1.
        DataError: If a row is unlabeled text, no row can be scored, or an unanswerable prompt exceeds the context.
    """
    counter = ErrorCounter(model, tokenizer, [concepts_of(model).strictness], limit, batch_size, progress)
    return counter.count_all(data, unanswerable)[0]


def recommend_strictness(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Source | Rows,
    unanswerable: Source | Sequence[str] | None = None,
    *,
    limit: int | None = None,
    batch_size: int = 32,
    progress: Progress = ignore_progress,
) -> StrictnessRecommendation:
    """Measure both rates from a strictness of 0 to 1, and select the best value. The model is unchanged.

    The arguments are those of `measure_error_rates`. A row is scored once for each distinct route that it gets.

    Raises:
        ValueError: If the library has no key that `strictness` affects, and as in `measure_error_rates`.
    """
    require_confirmed_keys(concepts_of(model))
    counter = ErrorCounter(model, tokenizer, STRICTNESS_GRID, limit, batch_size, progress)
    return StrictnessRecommendation(counter.count_all(data, unanswerable))


def require_confirmed_keys(concepts: Concepts) -> None:
    """Raise `ValueError` unless the sentence encoder confirms at least one key of the library."""
    if (router := get_router(concepts.library, concepts.runner.device)) is None or not router.needs_encoder:
        raise ValueError(
            "there is no `strictness` to recommend: it affects only the facts and the memorized answers that a "
            "sentence encoder confirms, and this library has none"
        )


@dataclass(frozen=True)
class ErrorCounter:
    """Counts errors. Each method returns an entry for each of `strictness_values`."""

    model: PeftModel
    tokenizer: PreTrainedTokenizerBase
    strictness_values: Sequence[float]
    limit: int | None
    batch_size: int
    progress: Progress

    def __post_init__(self) -> None:
        require_at_least("batch_size", self.batch_size, 1)
        require_at_least("limit", self.limit, 1)
        set_missing_tokenizer(concepts_of(self.model), self.tokenizer)

    def count_all(self, data: Source | Rows, unanswerable: Source | Sequence[str] | None) -> list[ErrorRates]:
        rows = read_rows(data)
        prompts = [] if unanswerable is None else read_prompts(unanswerable, Columns(chat=rows.chat))
        return [a + b for a, b in zip(self.count_unanswerable(prompts), self.count_answerable(rows), strict=True)]

    def count_answerable(self, rows: Rows, scores: Scores | None = None) -> list[ErrorRates]:
        """`scores` is the result of `exact_match` at the current strictness, if it is already known."""
        concepts = concepts_of(self.model)
        encoded = list(encode_scored_rows(self.model, self.tokenizer, rows, self.limit, ReasonCounter()))
        current, values = concepts.strictness, self.strictness_values
        current_routes, *all_routes = self._route_prompts([row.prompt for row in encoded], [current, *values])
        is_correct = {(i, current_routes[i]): row.correct for i, row in enumerate(scores.rows if scores else ())}
        results = []
        try:
            for strictness, routes in zip(values, all_routes, strict=True):
                taken = [(index, route) for index, route in enumerate(routes) if route is not None]
                unscored = [pair for pair in taken if pair not in is_correct]
                concepts.strictness, subset = strictness, [encoded[index] for index, _ in unscored]
                for position, prediction in score_rows(self.model, self.tokenizer, subset, self.batch_size, False):
                    is_correct[unscored[position]] = prediction.correct
                wrong_count = sum(not is_correct[pair] for pair in taken)
                results.append(ErrorRates(strictness, len(routes), 0, wrong_count, len(routes) - len(taken)))
        finally:
            concepts.strictness = current
        return results

    def count_unanswerable(self, prompts: Sequence[Turns]) -> list[ErrorRates]:
        prompts, context_length = prompts[: self.limit], concepts_of(self.model).runner.context_length
        sequences = [encode_prompt(prompt, self.tokenizer) for prompt in prompts]
        for number, ids in enumerate(sequences, 1):
            if len(ids) > context_length:
                raise DataError(
                    f"unanswerable prompt {number} has {len(ids)} tokens, but the model's context is {context_length}"
                )
        values, results = self.strictness_values, []
        for strictness, routes in zip(values, self._route_prompts(sequences, values), strict=True):
            taken = tuple(prompt for prompt, route in zip(prompts, routes, strict=True) if route is not None)
            results.append(ErrorRates(strictness, 0, len(prompts), len(taken), 0, taken))
        return results

    def _route_prompts(self, prompts: list[list[int]], values: Sequence[float]) -> Iterator[list[Route | None]]:
        """Yield the routes of `prompts` at each strictness of `values`."""
        routes: dict[int, list[Route | None]] = {}
        for batch in batch_by_length(list(map(len, prompts)), max_tokens=MAX_BATCH_TOKENS, max_size=self.batch_size):
            routes |= zip(batch, find_routes(concepts_of(self.model), [prompts[i] for i in batch], values), strict=True)
            self.progress("routing", len(routes), len(prompts))
        for column in range(len(values)):
            yield [routes[index][column] for index in range(len(prompts))]
