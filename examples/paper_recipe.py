"""The experiment of the paper's sections 7 and 8: a mixed curriculum, then Tables 1 to 3.

    python examples/paper_recipe.py mistral-7b --out runs/mistral

The baselines are the base model, chain of thought, self-consistency and TRL's GRPO. Tree of thought and DisCO are left
to their own code. The same command resumes a run. docs/benchmarks.md says what the paper leaves open.
"""

import argparse
import gc
import json
import platform
import shutil
import time
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from paper_tables import TABLE_1, Results, count_flops_per_token, format_tables
from paper_training import create_curriculum, train_grpo, train_rce

from peft_rce.cli.console import show_progress
from peft_rce.evaluation.benchmarks import BENCHMARKS, Decoding, MissingExtraError, Suite, load_benchmark, run_benchmark
from peft_rce.evaluation.benchmarks.arc import SHIFTS
from peft_rce.evaluation.benchmarks.registry import require_extra
from peft_rce.loading import ModelSource, get_default_device
from peft_rce.utils.output import require_empty_directory, write_text_atomically

MODELS = {
    "mistral-7b": "mistralai/Mistral-7B-v0.1",
    "llama-3-8b": "meta-llama/Meta-Llama-3-8B",
    "qwen2.5-14b": "Qwen/Qwen2.5-14B",
}
METHODS = ("Base", "CoT", "SC", "GRPO", "RCE")
SHIFTED_METHODS = ("CoT", "GRPO", "RCE")


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help=f"{', '.join(MODELS)}, or any directory or Hub id")
    add("--out", type=Path, required=True, help="for the adapters, every completion, and the tables")
    add("--data", action="append", default=[], metavar="NAME=PATH", help="local files of a benchmark; may be repeated")
    add("--benchmarks", nargs="+", choices=BENCHMARKS, default=TABLE_1)
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    trainable = [name for name, benchmark in BENCHMARKS.items() if "train" in benchmark.splits]
    add("--curriculum", nargs="+", choices=trainable, default=trainable, help="training splits to mix")
    add("--config", choices=("paper", "default"), default="paper", help="RCEConfig.paper() or RCEConfig()")
    add("--steps", type=parse_positive_int, default=10_000)
    add("--train-length", type=parse_positive_int, default=1024, help="longer training rows are dropped")
    add("--train-limit", type=parse_positive_int, help="rows to read from each training split")
    add("--grpo-steps", type=parse_positive_int, default=1000)
    add(
        "--samples",
        type=parse_positive_int,
        default=16,
        help="completions of each prompt, in self-consistency and in GRPO",
    )
    add("--limit", type=parse_positive_int, help="problems to score on each benchmark")
    add("--max-new-tokens", type=parse_positive_int)
    add("--max-length", type=parse_positive_int, help="use at most this much of the context when scoring")
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if any("=" not in pair or pair.partition("=")[0] not in BENCHMARKS for pair in options.data):
        parser.error(f"--data takes NAME=PATH, where NAME is one of {', '.join(BENCHMARKS)}")
    if options.samples < 2:
        parser.error("--samples must be at least 2, for a vote and for a group of GRPO")
    if "GRPO" in options.methods and find_spec("trl") is None:
        parser.error("GRPO needs TRL: pip install trl, or leave it out of --methods")
    if torch.cuda.device_count() > 1:
        parser.error("the recipe runs on one GPU; choose it with CUDA_VISIBLE_DEVICES")
    options.data = dict(pair.split("=", 1) for pair in options.data)
    options.model = MODELS.get(options.model, options.model)
    return options


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def prepare_output_directory(options: argparse.Namespace) -> None:
    """Create `--out`, or check that it has the same settings. A later run may add methods and benchmarks."""
    settings = {name: value for name, value in vars(options).items() if name not in ("out", "methods", "benchmarks")}
    file = options.out / "settings.json"
    if file.exists():
        previous = json.loads(file.read_text())
        # Files for one more benchmark change nothing that is already there.
        previous["data"] = options.data | previous["data"]
        if changed := [name for name in settings if previous.get(name) != settings[name]]:
            raise ValueError(f"{options.out} contains a run with another {', '.join(changed)}; choose another --out")
    else:
        require_empty_directory(options.out)
    (options.out / "scores").mkdir(parents=True, exist_ok=True)
    write_json(file, settings)


def write_json(file: Path, value: object) -> None:
    """Write atomically, because a resumed run skips every file that exists."""
    write_text_atomically(file, json.dumps(value, indent=1) + "\n")


def load_suites(options: argparse.Namespace) -> dict[str, dict[str, Suite]]:
    """Load the suites of each method before any training, so that a missing file fails early."""

    @cache
    def load_suite(name: str, cot: bool, shift: str | None) -> Suite:
        return load_benchmark(
            name, options.data.get(name), limit=options.limit, cot=cot, shift=shift, seed=options.seed
        )

    def load_method_suites(method: str) -> dict[str, Suite]:
        suites = {}
        for name in options.benchmarks:
            # GRPO is prompted as in training: with reasoning, if the benchmark has few-shot examples.
            cot = method in ("CoT", "SC") or (method == "GRPO" and BENCHMARKS[name].needs_extra)
            suites[name] = load_suite(name, cot, None)
            if name == "arc-agi-2" and method in SHIFTED_METHODS:
                suites |= {f"{name}.{shift}": load_suite(name, cot, shift) for shift in SHIFTS}
        return suites

    return {method: load_method_suites(method) for method in METHODS if method in options.methods}


def score_suites(source: ModelSource, suites: dict[Path, Suite], decoding: Decoding) -> None:
    tokenizer, model = source.load_tokenizer(), source.load_model()
    device = torch.cuda.get_device_name() if get_default_device().type == "cuda" else platform.machine()
    measured_on = {name: version(name) for name in ("torch", "transformers", "peft", "lm_eval")} | {"device": device}
    for file, suite in suites.items():
        start_time = time.perf_counter()
        with show_progress() as progress:
            scores = run_benchmark(model, tokenizer, suite, decoding, progress=progress)
        result = {total: getattr(scores, total) for total in ("accuracy", "count", "too_long", "tokens", "notes")}
        result["seconds"] = round(time.perf_counter() - start_time, 1)
        if file.stem.endswith(".math"):
            result["flops"] = scores.tokens * count_flops_per_token(model, tokenizer, suite)
        print(file.stem, json.dumps(result), flush=True)
        write_json(file, result | {"measured_on": measured_on, "rows": [vars(row) for row in scores.rows]})


def run_experiment(options: argparse.Namespace) -> str:
    require_extra("the recipe")
    base, suites_by_method = ModelSource.from_names(options.model), load_suites(options)
    trainers = {"GRPO": train_grpo, "RCE": train_rce}
    untrained = [method for method in trainers if method in suites_by_method and not (options.out / method).exists()]
    curricula = {
        method: create_curriculum(options, base.load_tokenizer(), cot=method == "GRPO") for method in untrained
    }
    prepare_output_directory(options)
    decoding = Decoding(max_new_tokens=options.max_new_tokens, max_length=options.max_length, seed=options.seed)
    results: Results = {}
    for method, suites in suites_by_method.items():
        if method in curricula:
            work_directory = options.out / f"{method}.unfinished"
            trainers[method](base, curricula[method], options, work_directory)
            (work_directory / "adapter").rename(options.out / method)
            shutil.rmtree(work_directory)
            release_memory()
        files = {cell: options.out / "scores" / f"{method}.{cell}.json" for cell in suites}
        if missing := {files[cell]: suite for cell, suite in suites.items() if not files[cell].exists()}:
            source = ModelSource.from_names(base.base.name, options.out / method) if method in trainers else base
            score_suites(source, missing, replace(decoding, samples=options.samples if method == "SC" else 1))
            release_memory()
        results[method] = {cell: json.loads(file.read_text()) for cell, file in files.items()}
    report = format_tables(results, options.benchmarks, options.samples)
    (options.out / "tables.md").write_text(report)
    return report


def release_memory() -> None:
    """Two copies of a 14B model do not fit on one GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        print(run_experiment(options))
    except (ValueError, MissingExtraError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
