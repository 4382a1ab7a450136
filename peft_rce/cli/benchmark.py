"""`peft-rce eval --benchmark` and `peft-rce lm-eval`."""

import logging
import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from typer import Context, Option

from .console import format_percent, print_json, print_table, show_progress, stdout
from .options import DataOptions, ScoringOptions

logger = logging.getLogger(__name__)

# These repeat `BENCHMARKS`, which `--help` cannot import without torch.
BenchmarkName = Literal["arc-agi-2", "math", "bbh", "gpqa", "hle", "gsm8k", "scan"]
ShiftName = Literal["colour", "rotation", "distractor"]


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options of `eval` that need `--benchmark`."""

    cot: Annotated[bool, Option("--cot", help="Benchmarks: ask for a chain of thought.")] = False
    shift: Annotated[ShiftName | None, Option(help="ARC: apply this change to every task.")] = None
    samples: Annotated[
        int | None, Option(min=1, metavar="N", help="Benchmarks: sample N completions, and take the majority answer.")
    ] = None
    temperature: Annotated[
        float | None, Option(metavar="T", help="Benchmarks: the sampling temperature.  [default: 0.7]")
    ] = None
    max_new_tokens: Annotated[int | None, Option(min=1, metavar="N", help="Benchmarks: limit each completion.")] = None
    max_length: Annotated[int | None, Option(min=2, metavar="N", help="Benchmarks: limit the context.")] = None
    seed: Annotated[
        int | None, Option(metavar="N", help="Benchmarks: seeds samples, shifts and choices.  [default: 0]")
    ] = None


def score_benchmark(
    name: str, data: str | None, reader: DataOptions, scoring: ScoringOptions, options: BenchmarkOptions
) -> None:
    """Score and print the benchmark `name`."""
    from ..evaluation import measure_drift
    from ..evaluation.benchmarks import Decoding, load_benchmark, run_benchmark
    from ..evaluation.benchmarks.scoring import validate_decoding
    from ..loading import ModelSource

    values, drift_text = vars(reader) | vars(scoring) | vars(options), scoring.drift_text
    decoding = Decoding(**{field: values[field] for field in asdict(Decoding()) if values[field] is not None})
    selection = {option: values[option] for option in ("subset", "split", "limit", "cot", "shift")}
    suite = load_benchmark(name, data, seed=decoding.seed, **selection)
    validate_decoding(suite, decoding)
    with show_progress() as progress:
        source = ModelSource.from_model_or_adapter(scoring.adapter, scoring.model)
        source.warn_on_chat_mismatch(is_chat=decoding.chat)
        model, tokenizer = source.load_for_inference(scoring.strictness)
        drift = measure_drift(model, tokenizer, drift_text, progress=progress).nats if drift_text else None
        scores = run_benchmark(model, tokenizer, suite, decoding, progress=progress)
    for note in scores.notes:
        logger.warning(note)
    if scoring.as_json:
        totals = {total: getattr(scores, total) for total in ("accuracy", "count", "too_long", "groups")}
        settings = selection | asdict(decoding)
        print_json({"benchmark": name, **totals, "drift": drift, "settings": settings, **asdict(scores)})
        return
    too_long = f"; {scores.too_long} too long for the context" if scores.too_long else ""
    correct_count = sum(row.correct for row in scores.rows)
    stdout.print(f"{name}: {format_percent(scores.accuracy)}% ({correct_count} of {scores.count}{too_long})")
    if drift is not None:
        stdout.print(f"Drift: {drift:.4f} nats")
    if len(scores.groups) > 1:
        print_table(
            ["part", "accuracy"], [[part, format_percent(accuracy)] for part, accuracy in scores.groups.items()]
        )


def run_lm_eval(context: Context) -> None:
    """Run lm-eval's own command line, able to load RCE adapters.

    Every argument goes to lm-eval: --model hf --model_args pretrained=BASE,peft=ADAPTER --tasks NAME
    """
    from ..evaluation.benchmarks.registry import require_extra

    require_extra("this command")
    from lm_eval.__main__ import cli_evaluate

    # lm-eval reads its arguments only from here.
    original_argv, sys.argv = sys.argv, ["peft-rce lm-eval", *context.args]
    try:
        cli_evaluate()
    finally:
        sys.argv = original_argv
