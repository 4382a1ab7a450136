"""Other ways to learn a stream, on the rows and steps that streams.py gives RCE.

    python examples/benchmarks/peers.py DATA/streams/intents --prose DATA/prose/wikitext2-valid.txt [PEER...]

Without --rate, LoRA gets the best of three learning rates, chosen on the first task's training rows. The
embedding classifier's shrinkage is chosen there too.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from common import Benchmark, Rows, compute_mean, compute_standard_error, read_tasks, sample_rows, save_result
from embedding_classifier import EmbeddingClassifier, embed_prompts, select_shrinkage
from olora import add_task
from peft import ArrowConfig, create_arrow_model
from torch import Tensor

from peft_rce.evaluation import measure_drift

PEERS = ("sequential", "replay", "o_lora", "all_at_once", "per_task", "arrow", "embedding_classifier")
REPLAY_SHARE = 0.05


class Trained(NamedTuple):
    path: Path
    seconds: float
    """Of all cores together."""


class Peers:
    def __init__(self, stream: Path, prose: Path, adapters: Path, rate: float | None, dtype: str) -> None:
        self._rate = rate
        self.benchmark, self.prose, self.adapters = Benchmark(dtype=dtype), prose, adapters
        self.trains, self.tests = zip(*read_tasks(stream).values(), strict=True)
        self._scored: dict[tuple[Trained, int], float] = {}

    @cached_property
    def rate(self) -> float:
        return self._rate or self.benchmark.select_learning_rate(self.benchmark.create_lora_model, self.trains[0][:256])

    def _train_and_save(self, model: Any, rows: Rows, rate: float, name: str) -> Trained:
        started = time.process_time()
        self.benchmark.train_model(model, rows, rate=rate).save_pretrained(self.adapters / name)
        return Trained(self.adapters / name, time.process_time() - started)

    @cached_property
    def _first_lora(self) -> Trained:
        """Three of the peers begin with this same run."""
        return self._train_and_save(self.benchmark.create_lora_model(), self.trains[0], self.rate, "first")

    def _measure_drift(self, model: Any) -> float:
        return measure_drift(model, self.benchmark.tokenizer, self.prose).nats

    def _summarize_runs(
        self, scores: list[float], drift: float, runs: list[Trained], kept: list[Trained], rate: float
    ) -> dict:
        files = (run.path / "adapter_model.safetensors" for run in kept)
        return {
            "accuracy": scores,
            "mean": compute_mean(scores),
            "standard_error": compute_standard_error(scores, len(self.tests[0])),
            "drift": round(drift, 5),
            "training_cpu_seconds": round(sum(run.seconds for run in runs)),
            "megabytes": round(sum(file.stat().st_size for file in files) / 1e6, 1),
            "learning_rate": rate,
            "dtype": self.benchmark.dtype,
        }

    def _score_task(self, run: Trained, task: int) -> float:
        if (run, task) not in self._scored:
            self._scored[run, task] = self.benchmark.measure_accuracy(
                self.benchmark.load_adapter(run.path), self.tests[task]
            )
        return self._scored[run, task]

    def _score_tasks(self, model: Any) -> list[float]:
        return [self.benchmark.measure_accuracy(model, test) for test in self.tests]

    def _train_in_turn(self, first: Trained, rate: float, get_rows: Callable[[int], Rows]) -> dict[str, Any]:
        own, runs = [], [first]
        for number in range(1, len(self.tests)):
            own.append(self._score_task(runs[-1], number - 1))
            runs.append(
                self._train_and_save(
                    self.benchmark.load_adapter(runs[-1].path), get_rows(number), rate, f"after-{number}"
                )
            )
        model = self.benchmark.load_adapter(runs[-1].path)
        final = self._score_tasks(model)
        forgetting = compute_mean(then - now for then, now in zip(own, final, strict=False))
        return self._summarize_runs(final, self._measure_drift(model), runs, runs[-1:], rate) | {
            "forgetting": forgetting
        }

    def measure_sequential(self) -> dict[str, Any]:
        return self._train_in_turn(self._first_lora, self.rate, self.trains.__getitem__)

    def measure_replay(self) -> dict[str, Any]:
        """Each task is mixed with the 5% that were kept of every task before it, so it takes a few more steps."""
        kept = [sample_rows(rows, round(REPLAY_SHARE * len(rows))) for rows in self.trains]
        return self._train_in_turn(self._first_lora, self.rate, lambda number: sum(kept[:number], self.trains[number]))

    def measure_o_lora(self) -> dict[str, Any]:
        model, runs = self.benchmark.load_adapter(self._first_lora.path), [self._first_lora]
        own = [self._score_task(self._first_lora, 0)]
        for rows, test in zip(self.trains[1:], self.tests[1:], strict=True):
            started = time.process_time()
            add_task(self.benchmark, model, rows, self.rate)
            # Every task's LoRA has the size of the first.
            runs.append(Trained(self._first_lora.path, time.process_time() - started))
            own.append(self.benchmark.measure_accuracy(model, test))
        final = [self.benchmark.measure_accuracy(model, test) for test in self.tests[:-1]] + own[-1:]
        forgetting = compute_mean(then - now for then, now in zip(own[:-1], final, strict=False))
        return self._summarize_runs(final, self._measure_drift(model), runs, runs, self.rate) | {
            "forgetting": forgetting
        }

    def measure_all_at_once(self) -> dict[str, Any]:
        model = self.benchmark.create_lora_model()
        run = self._train_and_save(model, [row for rows in self.trains for row in rows], self.rate, "all")
        return self._summarize_runs(self._score_tasks(model), self._measure_drift(model), [run], [run], self.rate)

    @cached_property
    def _experts(self) -> list[Trained]:
        later = enumerate(self.trains[1:], 1)
        return [
            self._first_lora,
            *(
                self._train_and_save(self.benchmark.create_lora_model(), rows, self.rate, f"expert-{n}")
                for n, rows in later
            ),
        ]

    def measure_per_task(self) -> dict[str, Any]:
        """Every request names its task. Other text goes to the base model, so nothing drifts."""
        runs = self._experts
        return self._summarize_runs(
            [self._score_task(run, task) for task, run in enumerate(runs)], 0.0, runs, runs, self.rate
        )

    def measure_arrow(self) -> dict[str, Any]:
        """Routes each token among the LoRAs of `per_task`, with the top-k that does best on training rows."""
        runs = self._experts

        def create_routed_model(top_k: int) -> Any:
            return create_arrow_model(
                self.benchmark.load_base_model(), [str(run.path) for run in runs], ArrowConfig(top_k, rng_seed=0)
            ).eval()

        rows = [row for train in self.trains for row in train[:16]]
        top_k = min((1, 2, 3), key=lambda top_k: self.benchmark.measure_loss(create_routed_model(top_k), rows))
        model = create_routed_model(top_k)
        return self._summarize_runs(self._score_tasks(model), self._measure_drift(model), runs, runs, self.rate) | {
            "top_k": top_k
        }

    def measure_embedding_classifier(self) -> dict[str, Any]:
        """No language model runs, so it gives only completions that it has seen, and gives one for any prompt."""

        def embed_tasks(tasks: Sequence[Rows]) -> list[tuple[Tensor, list[str]]]:
            parts = embed_prompts([row["prompt"] for rows in tasks for row in rows]).split(list(map(len, tasks)))
            return [(part, [row["completion"] for row in rows]) for part, rows in zip(parts, tasks, strict=True)]

        tests, started, own = embed_tasks(self.tests), time.process_time(), []
        trains = embed_tasks(self.trains)
        classifier = EmbeddingClassifier(trains[0][0].shape[1], select_shrinkage(*trains[0]))
        for train, test in zip(trains, tests, strict=True):
            classifier.add_rows(*train)
            own.append(classifier.measure_accuracy(*test))
        seconds, final = time.process_time() - started, [classifier.measure_accuracy(*test) for test in tests]
        return {
            "accuracy": final,
            "mean": compute_mean(final),
            "standard_error": compute_standard_error(final, len(self.tests[0])),
            "forgetting": compute_mean(then - now for then, now in zip(own[:-1], final, strict=False)),
            "training_cpu_seconds": round(seconds),
            "megabytes": round(classifier.byte_count / 1e6, 1),
            "shrinkage": classifier.shrinkage,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stream", type=Path)
    parser.add_argument("peers", nargs="*", metavar="PEER", help=f"of {', '.join(PEERS)}; by default all")
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--adapters", type=Path, help="a directory in which to keep the adapters")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as temporary:
        adapters = arguments.adapters or Path(temporary)
        peers = Peers(arguments.stream, arguments.prose, adapters, arguments.rate, arguments.dtype)
        for name in arguments.peers or PEERS:
            save_result(f"peers_{arguments.stream.name}_{name}", getattr(peers, f"measure_{name}")())
