"""Humanity's Last Exam: the questions without images, scored by string matching instead of a judge model."""

import re

from ...data import DataError, ReasonCounter
from ...data.records import Record
from .problems import REASONING_TRIGGER, LoadOptions, Problem, Question, Suite
from .records import find_value, get_text, read_table

_COLUMNS = ("question", "image", "answer", "answer_type", "category")
_LETTER = re.compile(r"\W*(?:(?i:the answer is|option|choice)\W+)?([A-Z])(?:[.):,*]|$)")


def load_hle(options: LoadOptions) -> Suite:
    """Return the problems that have no image, grouped by category."""
    problems, skipped = list[Problem](), ReasonCounter()
    for record in read_table(options.data, "cais/hle", "test", _COLUMNS, split="test"):
        if len(problems) == options.limit:
            break
        question = _create_question(record, options.cot)
        if find_value(record, "image"):
            skipped.add_row("dropped: the question has an image", record.origin)
        else:
            category = str(find_value(record, "category") or "") or None
            problems.append(Problem(record.origin, (question,), category))
    return Suite(
        problems, [*skipped.lines(), "answers are matched as text, a lower bound on the official judge's score"]
    )


def _create_question(record: Record, cot: bool) -> Question:
    text, target, answer_type = (get_text(record, column).strip() for column in ("question", "answer", "answer_type"))
    if answer_type not in ("exactMatch", "multipleChoice"):
        raise DataError(f"{record.origin}: answer_type must be exactMatch or multipleChoice, but got {answer_type!r}")
    trigger = "\nAnswer:" if answer_type == "exactMatch" else "\nLetter of the answer:"
    return Question(
        prompt=f"Question: {text}" + (f"\n{REASONING_TRIGGER}" if cot else trigger),
        target=target,
        completion=f" {target}",
        extract_answer=_extract_first_line if answer_type == "exactMatch" else _extract_letter,
        is_equivalent=lambda first, second: _normalize_answer(first) == _normalize_answer(second),
        stop_strings=("\nQuestion:",),
        max_new_tokens=128,
        answer_trigger=trigger if cot else None,
    )


def _extract_first_line(completion: str) -> str | None:
    return completion.strip().partition("\n")[0].strip() or None


def _extract_letter(completion: str) -> str | None:
    match = _LETTER.match(_extract_first_line(completion) or "")
    return match[1] if match else None


def _normalize_answer(answer: str) -> str:
    """Remove case, whitespace, a final period and LaTeX delimiters."""
    text = re.sub(r"\s+|\$|\\[()\[\]]", "", answer).removesuffix(".")
    return re.sub(r"^\\boxed\{(.*)\}$", r"\1", text).casefold()
