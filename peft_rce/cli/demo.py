"""`peft-rce demo`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..data import read_rows
from ..data.tasks import PROSE_PATH, TASK_NAMES, make_task
from . import options
from .console import format_percent, print_table, show_progress, stderr, stdout
from .stream import print_streams

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M"
_FACT_PROMPT = "Question: Which pier does the Velmora ferry leave from?\nAnswer:"
_FACT_COMPLETIONS = {"added": " Pier 4", "corrected": " Pier 9"}


def run_demo(
    model: options.Model = DEMO_MODEL,
    compare: Annotated[bool, Option("--compare", help="Also train a LoRA on the same tasks, in turn.")] = False,
    rows: Annotated[int, Option(min=1, metavar="N", help="Training rows for each task.")] = 304,
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the adapters, as DIR/METHOD/TASK.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Learn three built-in tasks in turn, and show that all are kept.

    Then add, correct and erase a fact. It needs no data.
    """
    generated = [make_task(name, train_rows=rows, seed=seed) for name in TASK_NAMES]
    stderr.print(f"Teaching {model} {len(generated)} tasks in turn. It is never told which task a prompt is from.")
    for task in generated:
        stderr.print(f"  {task.name}: {task.description}")

    from ..evaluation import StreamResult, StreamTask, exact_match, generate, run_stream
    from ..loading import ModelSource
    from ..training import TrainingSettings

    tasks = [StreamTask(task.name, read_rows(task.train), read_rows(task.test)) for task in generated]
    methods: list[options.Method] = ["rce", "lora"] if compare else ["rce"]
    with show_progress() as progress, tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = out or Path(temporary_directory)
        results: dict[str, StreamResult] = {
            method: run_stream(
                model,
                tasks,
                config=options.create_config(method),
                settings=TrainingSettings(epochs=1, seed=seed),
                drift_text=PROSE_PATH,
                out=output_directory / method,
                progress=progress,
            )
            for method in methods
        }
        adapter_directory = output_directory / "rce" / tasks[-1].name
        source = ModelSource.from_names(model, adapter_directory)
        tokenizer, peft_model = source.load_tokenizer(), source.load_model()
        sample_rows = [task.test[0] for task in generated]
        completions = [generate(peft_model, tokenizer, row["prompt"], max_new_tokens=8) for row in sample_rows]
        with peft_model.disable_adapter():
            base_completions = [generate(peft_model, tokenizer, row["prompt"], max_new_tokens=8) for row in sample_rows]
            test_rows = [row for task in generated for row in task.test]
            base = exact_match(peft_model, tokenizer, test_rows, predictions=False, progress=progress)
        fact_steps = _edit_fact(peft_model, tokenizer)

    stdout.print("Unseen prompts, after the last task")
    print_table(
        ["prompt", "expected", "base model", "with concepts"],
        [
            [repr(text) for text in (row["prompt"], row["completion"], old, new)]
            for row, old, new in zip(sample_rows, base_completions, completions, strict=True)
        ],
        numbers=False,
    )
    stdout.print(f"The base model gets {format_percent(base.accuracy)}% of the {base.count} unseen prompts right.\n")
    print_streams(results)
    stdout.print(f"One fact beside those tasks, with the prompt {_FACT_PROMPT!r}")
    print_table(["step", "taught", "completion"], fact_steps, numbers=False)
    if out:
        stdout.print(f"The adapter with all the tasks is in {adapter_directory}.")


def _edit_fact(model: "PeftModel", tokenizer: "PreTrainedTokenizerBase") -> list[list[str]]:
    """Add, correct and erase one fact, and return a table row with the model's completion at each step."""
    from ..evaluation import generate

    def generate_completion() -> str:
        return repr(generate(model, tokenizer, _FACT_PROMPT, max_new_tokens=8))

    steps = [["before", "", generate_completion()]]
    for step, completion in _FACT_COMPLETIONS.items():
        model.add_facts([{"id": "ferry", "prompt": _FACT_PROMPT, "completion": completion}], tokenizer)
        steps.append([step, repr(completion), generate_completion()])
    # A fact that the model could not learn was not added.
    if "ferry" in model.facts:
        model.remove_facts(["ferry"])
    return [*steps, ["erased", "", generate_completion()]]
