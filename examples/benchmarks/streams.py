"""Tasks in turn, in a hand-written loop, with the adapter saved and reloaded between them.

    python examples/benchmarks/streams.py DATA NAME... [--seed N] [--adapters DIR]

DATA contains streams/NAME and prose/wikitext2-valid.txt. DIR receives the adapter after each task.
"""

import argparse
import logging
import random
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from common import Benchmark, Rows, compute_mean, read_tasks, save_result
from peft import PeftModel

WINDOW_COUNT, WINDOW_LENGTH, TRANSFER_ROWS, REPEATED_ROWS = 64, 64, 96, 128
Tasks = dict[str, tuple[Rows, Rows]]
Result = dict[str, object]


class Streams:
    def __init__(self, data: Path, adapters: Path, seed: int, dtype: str) -> None:
        self.data, self.adapters, self.seed, self.benchmark = data, adapters, seed, Benchmark(dtype=dtype)
        self.intents = read_tasks(data / "streams/intents")

    def run_stream(self, name: str, tasks: Tasks) -> Result:
        benchmark, model, own = self.benchmark, self.benchmark.create_model(), []
        for task, (train, test) in tasks.items():
            benchmark.train_model(model, train, seed=self.seed).save_pretrained(self.adapters / name / task)
            model = benchmark.load_adapter(self.adapters / name / task)
            own.append(benchmark.measure_accuracy(model, test))
            print(task, own[-1], flush=True)
        final = [benchmark.measure_accuracy(model, test) for _, test in list(tasks.values())[:-1]] + own[-1:]
        return {
            "after_own_training": own,
            "final": final,
            "mean": compute_mean(final),
            "points_forgotten": compute_mean(before - after for before, after in zip(own[:-1], final, strict=False)),
            "drift": self.measure_drift(model),
            "edits_prompt": [concept.edits_prompt for concept in model.concepts],
            "keys": [concept.key_count for concept in model.concepts],
            "dtype": benchmark.dtype,
        }

    @torch.no_grad()
    def measure_drift(self, model: PeftModel) -> dict[str, float]:
        """Return the increase in loss on short windows from all over the prose, and how often a concept applies."""
        text, rng = (self.data / "prose/wikitext2-valid.txt").read_text(encoding="utf-8"), random.Random(0)
        starts = [rng.randrange(len(text) - 16 * WINDOW_LENGTH) for _ in range(WINDOW_COUNT)]
        windows = [
            self.benchmark.tokenizer.encode(text[i : i + 16 * WINDOW_LENGTH])[1 : WINDOW_LENGTH + 1] for i in starts
        ]
        increases, fractions = [], []
        for input_ids in torch.tensor(windows).split(8):
            with model.concepts.trace() as trace:
                loss = model(input_ids=input_ids, labels=input_ids).loss
            fractions.append(trace.gates.any(-1).float().mean().item())
            with model.disable_adapter():
                increases.append((loss - model(input_ids=input_ids, labels=input_ids).loss).item())
        return {"nats": round(fmean(increases), 5), "edited_tokens": round(fmean(fractions), 5)}

    def measure_intents(self) -> Result:
        return self.run_stream("intents", self.intents)

    def measure_skills(self) -> Result:
        return self.run_stream("skills", read_tasks(self.data / "streams/skills"))

    def measure_sorted_skills(self) -> Result:
        streams = Streams(self.data, self.adapters / "sorted", self.seed, self.benchmark.dtype)
        streams.benchmark.sorts_by_length = True
        return streams.measure_skills()

    def measure_instructions(self) -> Result:
        return self.run_stream("instructions", read_tasks(self.data / "streams/instructions"))

    def measure_extraction(self) -> Result:
        return self.run_stream("extraction", read_tasks(self.data / "streams/extraction"))

    def measure_single_optimizer(self) -> Result:
        """Four tasks of `intents` and then more rows of the first, under one optimizer at a constant rate."""
        benchmark, (trains, tests) = self.benchmark, zip(*list(self.intents.values())[:4], strict=True)
        stream = trains[0][:-REPEATED_ROWS], *trains[1:], trains[0][-REPEATED_ROWS:]
        model = benchmark.train_model(benchmark.create_model(), *stream, seed=self.seed)
        final = [benchmark.measure_accuracy(model, test) for test in tests]
        return {"final": final, "mean": compute_mean(final), "concepts": len(model.concepts), "dtype": benchmark.dtype}

    def measure_transfer(self) -> Result:
        """The later tasks of `intents` from few rows, learned in turn and each on an empty library."""
        benchmark, model, in_turn, alone = self.benchmark, self.benchmark.create_model(), [], []
        for index, (task, (train, test)) in enumerate(self.intents.items()):
            benchmark.train_model(model, train[:TRANSFER_ROWS]).save_pretrained(self.adapters / "transfer" / task)
            model = benchmark.load_adapter(self.adapters / "transfer" / task)
            if index:
                in_turn.append(benchmark.measure_accuracy(model, test))
                alone.append(
                    benchmark.measure_accuracy(
                        benchmark.train_model(benchmark.create_model(), train[:TRANSFER_ROWS]), test
                    )
                )
        return {"in_turn": in_turn, "alone": alone, "gain": round(compute_mean(in_turn) - compute_mean(alone), 2)}


if __name__ == "__main__":
    names = ("intents", "skills", "sorted_skills", "instructions", "extraction", "single_optimizer", "transfer")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+", choices=names)
    parser.add_argument("--seed", type=int, default=0, help="orders the rows")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--adapters", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("peft_rce").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as directory:
        streams = Streams(arguments.data, arguments.adapters or Path(directory), arguments.seed, arguments.dtype)
        for name in arguments.names:
            save_result(
                f"{name}_seed_{arguments.seed}" if arguments.seed else name, getattr(streams, f"measure_{name}")()
            )
