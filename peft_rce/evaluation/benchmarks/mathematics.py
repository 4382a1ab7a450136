"""MATH and GSM8K."""

import re
from dataclasses import replace
from functools import lru_cache, partial

from ...data import DataError, ReasonCounter
from .harness import create_problems
from .problems import LoadOptions, Problem, Suite
from .records import TextRecord, read_table, select_text_columns

_FINAL_ANSWER = re.compile(r"The final answer is \$(.+?)\$\. I hope", re.DOTALL)


def load_gsm8k(options: LoadOptions) -> Suite:
    columns = ("question", "answer")
    table = read_table(options.data, "openai/gsm8k", options.split, columns, name="main", split=options.split)
    records = select_text_columns(table, columns, options.limit)
    for origin, values in records:
        if not values["answer"].partition("####")[2].strip():
            raise DataError(f"{origin}: the answer has no number after ####")
    remove = partial(_remove_reasoning, "target", "The answer is")
    return Suite(create_problems("gsm8k", "gsm8k_cot", records, options, " The answer is {}.", remove_reasoning=remove))


def load_math(options: LoadOptions) -> Suite:
    """Return MATH-500 as the test split, or the training split of the full MATH."""
    columns = ("problem", "solution")
    if options.split == "test":
        table = read_table(options.data, "HuggingFaceH4/MATH-500", "test", columns, split="test")
    else:
        files = {"train": "*/train-*.parquet"}
        table = read_table(options.data, "EleutherAI/hendrycks_math", "train", columns, data_files=files, split="train")
    records, skipped = [], ReasonCounter()
    for origin, values in select_text_columns(table, columns, options.limit):
        if target := _extract_boxed(values["solution"]):
            records.append(TextRecord(origin, {"problem": values["problem"], "answer": target}))
        elif options.split == "test":
            raise DataError(f"{origin}: the solution has no answer in \\boxed{{}}")
        else:
            skipped.add_row("dropped: no answer in \\boxed{}", origin)
    problems = create_problems(
        "minerva_math",
        "minerva_math500",
        records,
        options,
        remove_reasoning=partial(_remove_reasoning, "solution", "Final Answer:"),
        # lm-eval's preprocessing normalizes answers for string matching, and math-verify needs the originals.
        config_overrides={"process_docs": None},
    )
    pairs = zip(problems, records, strict=True)
    return Suite([_use_math_verify(problem, record.values["answer"]) for problem, record in pairs], skipped.lines())


def _remove_reasoning(column: str, answer_prefix: str, example: dict[str, str]) -> dict[str, str]:
    return example | {column: example[column][example[column].rindex(answer_prefix) :]}


def _use_math_verify(problem: Problem, target: str) -> Problem:
    """Replace lm-eval's metric, and also its target, because it parses one such as `[2,5]` as a list of targets."""
    question = replace(
        problem.questions[0],
        target=target,
        completion=f" Final Answer: The final answer is ${target}$. I hope it is correct.",
        extract_answer=_extract_expression,
        is_equivalent=_is_equivalent,
    )
    return replace(problem, questions=(question,))


def _extract_boxed(solution: str) -> str | None:
    """Return the content of the last `\\boxed{}`."""
    _, separator, suffix = solution.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(suffix if separator else ""):
        if suffix[index - 1 : index] != "\\":
            depth += (character == "{") - (character == "}")
        if not depth:
            return suffix[:index].strip()
    return None


def _extract_expression(completion: str) -> str | None:
    """Return the answer in the format of the few-shot examples, or else in a box, or else as math-verify finds it."""
    from math_verify import parse

    if match := _FINAL_ANSWER.search(completion):
        return match[1].strip() or None
    return _extract_boxed(completion) or next((item for item in parse(completion) if isinstance(item, str)), None)


@lru_cache(maxsize=1024)
def _parse_expression(answer: str) -> list[object]:
    from math_verify import parse

    return parse(f"\\boxed{{{answer}}}")


def _is_equivalent(target: str, answer: str) -> bool:
    from math_verify import verify

    return target == answer or verify(_parse_expression(target), _parse_expression(answer))
