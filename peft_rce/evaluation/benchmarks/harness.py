"""Questions from lm-eval's tasks: their prompts, few-shot examples, stop strings, answer filters and metrics.

lm-eval does not run the decoding, because it truncates the start of a prompt that exceeds the context.
"""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...utils.json_types import JSONObject
from .problems import MAX_REASONING_TOKENS, LoadOptions, Problem, Question
from .records import TextRecord

if TYPE_CHECKING:
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager

_NO_MATCH = "[invalid]"
_MAX_ANSWER_TOKENS = 256


@cache
def get_task_manager(directory: str) -> "TaskManager":
    """Return the index of one `directory` of lm-eval's tasks. Indexing all of them takes many seconds."""
    import lm_eval.tasks

    path = Path(lm_eval.tasks.__file__).parent / directory
    return lm_eval.tasks.TaskManager(include_path=path, include_defaults=False)


@contextmanager
def _isolate_global_state() -> Iterator[None]:
    """lm-eval shuffles GPQA's answers with the global generator, and logs a warning for every custom data set."""
    import datasets

    rng_state, logger = random.getstate(), logging.getLogger("lm_eval")
    level, has_progress_bars = logger.level, datasets.is_progress_bar_enabled()
    logger.setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        random.setstate(rng_state)
        logger.setLevel(level)
        if has_progress_bars:
            datasets.enable_progress_bars()


def create_problems(
    directory: str,
    task_name: str,
    records: list[TextRecord],
    options: LoadOptions,
    completion_template: str = " {}",
    *,
    remove_reasoning: Callable[[dict[str, str]], dict[str, str]] | None = None,
    config_overrides: JSONObject | None = None,
) -> list[Problem]:
    """Return a problem for each record, with the prompt and the metric of a task in `lm_eval/tasks/<directory>`.

    `completion_template` formats a target as the few-shot examples do, and `remove_reasoning` converts such an example
    if `options.cot` is false.
    """
    from datasets import Dataset

    if not records:
        return []
    rows = Dataset.from_list([record.values for record in records])
    with _isolate_global_state():
        # A registered task accepts other data only as a member of a group.
        spec = {"task": task_name, "custom_dataset": lambda **_: {"train": rows, "test": rows}}
        group = {"group": "peft_rce", "task": [{**spec, **(config_overrides or {})}]}
        [task] = get_task_manager(directory).load(group)["tasks"].values()
        if remove_reasoning and not options.cot:
            task.sampler.replace_df([remove_reasoning(example) for example in task.fewshot_docs()])
        # Loading has advanced the generator by an amount that depends on the number of rows.
        random.seed(options.seed)
        questions = [_create_question(task, doc, completion_template, options.cot) for doc in task.eval_docs]
    return [Problem(record.origin, (question,)) for record, question in zip(records, questions, strict=True)]


def _create_question(task: "ConfigurableTask", doc: JSONObject, completion_template: str, cot: bool) -> Question:
    config, target = task.config, task.doc_to_target(doc)
    prompt, completion = task.fewshot_context(doc, config.num_fewshot or 0), completion_template.format(target)
    if config.output_type == "multiple_choice":
        choices = tuple(config.target_delimiter + choice for choice in task.doc_to_choice(doc))
        return Question(prompt, target, completion, extract_answer=str.strip, choices=choices)
    # If a task has a strict filter and a flexible one, the flexible one is last.
    filter_config = config.filter_list[-1]["filter"][0] if config.filter_list else None
    return Question(
        prompt,
        target,
        completion,
        extract_answer=partial(_apply_filter, filter_config, doc),
        is_equivalent=partial(_is_exact_match, config.metric_list[0]),
        stop_strings=tuple(config.generation_kwargs["until"]),
        max_new_tokens=MAX_REASONING_TOKENS if cot else _MAX_ANSWER_TOKENS,
    )


def _apply_filter(config: JSONObject | None, doc: JSONObject, completion: str) -> str | None:
    from lm_eval.api.registry import get_filter

    if config is not None:
        options = {name: value for name, value in config.items() if name != "function"}
        [[completion]] = get_filter(config["function"])(**options).apply([[completion]], [doc])
    return None if completion.strip() in ("", _NO_MATCH) else completion.strip()


def _is_exact_match(config: JSONObject, target: str, answer: str) -> bool:
    from lm_eval.api.metrics import exact_match_fn

    options = {key: config[key] for key in ("regexes_to_ignore", "ignore_case", "ignore_punctuation") if key in config}
    return bool(exact_match_fn(references=[target], predictions=[answer], **options)["exact_match"])
