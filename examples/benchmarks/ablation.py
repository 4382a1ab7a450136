"""Short runs on five tasks in turn, with one mechanism removed at a time.

    python examples/benchmarks/ablation.py DATA [VARIANT...] [--seeds 0 1 2] [--dtype bfloat16]

Each variant's result has the mean accuracy over the seeds on the intent tasks and on the extraction tasks, and the
loss of the latter, which varies less.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from common import Benchmark, compute_mean, read_jsonl, sample_rows, save_result

from peft_rce import RCEConfig

INTENT_TASKS = ("intents/1-banking", "intents/2-credit_cards", "intents/4-home")
EXTRACTION_TASKS = ("extraction/3-music", "extraction/4-search")
TRAIN_ROW_COUNT, INTENT_TEST_COUNT, EXTRACTION_TEST_COUNT = 64, 100, 40
EVOLUTION = "peft_rce.evolution"
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no_step_correction": {"correct_steps": False},
    "no_parents": {"warm_start": False},
    "no_descendant_rule": {f"{EVOLUTION}.parents._DESCENDANT_TOLERANCE": 0.0},
    "no_parent_temperatures": {f"{EVOLUTION}.parents._TEMPERATURES": (1.0,)},
    "no_recomputed_gradient": {f"{EVOLUTION}.engine.recompute_gradient": lambda *_: False},
    "no_read_scale": {f"{EVOLUTION}.candidate.CandidateParameters.get_read_scale": lambda *_: 1.0},
    "no_metric": {"peft_rce.routing.tournament.apply_metric": lambda points, _: torch.nn.functional.normalize(points)},
    "no_classifier_or_prompt_edit": {"label_classifier": False, "prompt_edit": False},
    "later_layers": {"site_depths": (0.6, 1.0)},
    "generator": {"generator": True},
    "orthogonality": {"orthogonality_weight": 0.05, "orthonormality_weight": 0.02},
    "kl": {"kl_weight": 0.1},
    "paper": {name: value for name, value in vars(RCEConfig.paper()).items() if value != vars(RCEConfig())[name]},
}
"""The fields of the config that a variant changes, and the dotted names that it patches."""


def measure_seed(benchmark: Benchmark, data: Path, settings: dict[str, Any], seed: int) -> dict[str, float]:
    model = benchmark.create_model(RCEConfig(task_type="CAUSAL_LM", **settings))
    for task in INTENT_TASKS + EXTRACTION_TASKS:
        benchmark.train_model(model, sample_rows(read_jsonl(data / task / "train.jsonl"), TRAIN_ROW_COUNT, seed))
    intents, extraction = (
        [row for task in tasks for row in read_jsonl(data / task / "test.jsonl")[:count]]
        for tasks, count in ((INTENT_TASKS, INTENT_TEST_COUNT), (EXTRACTION_TASKS, EXTRACTION_TEST_COUNT))
    )
    return {
        "intents": benchmark.measure_accuracy(model, intents),
        "extraction": benchmark.measure_accuracy(model, extraction),
        "extraction_loss": round(benchmark.measure_loss(model, extraction), 3),
    }


def measure_variant(benchmark: Benchmark, data: Path, changes: dict[str, Any], seeds: list[int]) -> dict[str, Any]:
    settings = {name: value for name, value in changes.items() if "." not in name}
    with ExitStack() as stack:
        for name in changes.keys() - settings:
            stack.enter_context(patch(name, changes[name]))
        runs = [measure_seed(benchmark, data / "streams", settings, seed) for seed in seeds]
    means = {name: compute_mean(run[name] for run in runs) for name in ("intents", "extraction")}
    loss = round(fmean(run["extraction_loss"] for run in runs), 3)
    return means | {"extraction_loss": loss, "seeds": dict(zip(seeds, runs, strict=True)), "dtype": benchmark.dtype}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("variants", nargs="*", help=", ".join(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_intermixed_args()
    for variant in arguments.variants or VARIANTS:
        result = measure_variant(Benchmark(dtype=arguments.dtype), arguments.data, VARIANTS[variant], arguments.seeds)
        save_result(f"ablation/{variant}", result)
