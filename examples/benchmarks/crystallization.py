"""The metrics of docs/crystallization.md.

    python examples/benchmarks/crystallization.py DATA --work DIR [--llama-cpp SOURCE_TREE] [PART...]

DATA contains streams/intents, support/scenario.json and prose/wikitext2-valid.txt, which only measures drift. Adapters
are stored in DIR, and a library that is already there is not trained again. The part `gateway` needs `llama-server` on
the path, and the converters of llama.cpp's source tree.
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from common import Benchmark, Rows, compute_mean, read_tasks, sample_rows, save_result
from peft import PeftModel
from support import MODEL as CHAT_MODEL
from support import create_rows

from peft_rce import crystallize
from peft_rce.crystallization import crystallize_each
from peft_rce.evaluation import measure_drift
from peft_rce.training import TrainingSettings, train

Metrics = dict[str, object]
GATEWAY_ROW_COUNT = 100


@contextmanager
def run_server(*command: str | Path) -> Iterator[str]:
    """Start a server on a free loopback port, and yield its URL once it responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"{url}/v1/models", trust_env=False).is_success:
                        break
                time.sleep(0.5)
            else:
                raise RuntimeError(f"{command} exited with status {process.returncode}")
            yield url
        finally:
            process.terminate()


def score_server(url: str, rows: Rows) -> float:
    """Return the percentage of rows whose greedy completion is exact."""
    options = {"model": "library", "temperature": 0, "max_tokens": 16}
    with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
        responses = [client.post("/v1/completions", json=options | {"prompt": row["prompt"]}) for row in rows]
    texts = [response.raise_for_status().json()["choices"][0]["text"] for response in responses]
    return compute_mean(100 * (text == row["completion"]) for text, row in zip(texts, rows, strict=True))


class CrystallizationBenchmark:
    def __init__(self, data_directory: Path, work_directory: Path, llama_cpp: Path = Path()) -> None:
        self.llama_cpp = llama_cpp
        self.benchmark, self.data_directory, self.work_directory = Benchmark(), data_directory, work_directory
        self.train_rows, self.test_rows = zip(*read_tasks(data_directory / "streams/intents").values(), strict=True)

    def load_library(self, task_count: int) -> PeftModel:
        """Return the library of the first `task_count` tasks of the stream."""
        path = self.work_directory / f"library_{task_count}"
        if not path.exists():
            model = self.load_library(task_count - 1) if task_count > 1 else self.benchmark.create_model()
            self.benchmark.train_model(model, self.train_rows[task_count - 1]).save_pretrained(path)
        return self.benchmark.load_adapter(path)

    def score_model(
        self, benchmark: Benchmark, model: PeftModel, test_sets: list[Rows], *, drift: bool = False
    ) -> Metrics:
        accuracy = [benchmark.measure_accuracy(model, rows) for rows in test_sets]
        metrics: Metrics = {"accuracy": accuracy, "mean": compute_mean(accuracy)}
        if drift:
            prose = self.data_directory / "prose/wikitext2-valid.txt"
            metrics["drift"] = round(measure_drift(model, benchmark.tokenizer, prose).nats, 4)
        print(metrics, flush=True)
        return metrics

    def measure_crystal(
        self,
        name: str,
        benchmark: Benchmark,
        model: PeftModel,
        rows: Rows,
        test_sets: list[Rows],
        replay: Rows | None = None,
        into: Path | None = None,
    ) -> Metrics:
        """Crystallize with the default settings, and score the saved files as stock PEFT loads them."""
        start_time, path = time.process_time(), self.work_directory / name
        crystal = crystallize(model, rows, benchmark.tokenizer, replay, into, allow_lossy=True)
        seconds, report = round(time.process_time() - start_time, 1), crystal.report
        print(report, f"{seconds} CPU seconds", sep="\n", flush=True)
        shutil.rmtree(path, ignore_errors=True)
        crystal.save_pretrained(path)
        return self.score_model(
            benchmark, PeftModel.from_pretrained(benchmark.load_base_model(), path), test_sets, drift=True
        ) | {
            "seconds": seconds,
            "kl": [round(gap.kl, 4) for gap in report.by_concept.values()],
            "trust_region": round(report.trust_region, 4),
            "rank": report.rank,
            "lossy": report.lossy,
        }

    def measure_one(self) -> Metrics:
        """Compare the crystal of the first task with a LoRA that is trained on it."""
        model, rows, test_sets = self.load_library(1), self.train_rows[0], [self.test_rows[0]]
        crystal = self.measure_crystal("one", self.benchmark, model, rows, test_sets)
        lora, start_time = self.benchmark.create_lora_model(), time.process_time()
        self.benchmark.train_model(lora, rows)
        seconds = round(time.process_time() - start_time, 1)
        lora.save_pretrained(self.work_directory / "lora")
        return {
            "routed": self.score_model(self.benchmark, model, test_sets),
            "crystal": crystal,
            "lora": self.score_model(self.benchmark, lora, test_sets, drift=True) | {"seconds": seconds},
        }

    def measure_six(self) -> Metrics:
        model, test_sets = self.load_library(len(self.train_rows)), list(self.test_rows)
        rows = [row for task_rows in self.train_rows for row in task_rows]
        crystal = self.measure_crystal("six", self.benchmark, model, rows, test_sets)
        return {"routed": self.score_model(self.benchmark, model, test_sets), "crystal": crystal}

    def measure_into(self) -> Metrics:
        """Add the second task to the LoRA that `measure_one` trained on the first."""
        model, test_sets, into = self.load_library(2), list(self.test_rows[:2]), self.work_directory / "lora"
        replay, rows = self.train_rows[:2]
        crystal = self.measure_crystal("into", self.benchmark, model, rows, test_sets, replay, into)
        return {"routed": self.score_model(self.benchmark, model, test_sets[1:]), "crystal": crystal}

    def measure_faq(self) -> Metrics:
        """Score the training questions, and then the test phrasings."""
        scenario = json.loads((self.data_directory / "support/scenario.json").read_text(encoding="utf-8"))
        test_sets = [create_rows(scenario["faq"], scenario["system"], split) for split in ("train", "test")]
        benchmark, path = Benchmark(CHAT_MODEL), self.work_directory / "library_faq"
        if not path.exists():
            train(CHAT_MODEL, test_sets[0], path, settings=TrainingSettings(epochs=10))
        crystal = self.measure_crystal("faq", benchmark, model := benchmark.load_adapter(path), test_sets[0], test_sets)
        return {"routed": self.score_model(benchmark, model, test_sets), "crystal": crystal}

    def measure_gateway(self) -> Metrics:
        """Score one LoRA per concept on llama-server behind `peft-rce serve --backend`."""
        model, directory = self.load_library(len(self.train_rows)), self.work_directory / "gateway"
        test_sets = [sample_rows(rows, GATEWAY_ROW_COUNT) for rows in self.test_rows]
        if not directory.exists():
            rows = [row for task_rows in self.train_rows for row in task_rows]
            for id, crystal in crystallize_each(model, rows, self.benchmark.tokenizer).items():
                print(crystal.report, flush=True)
                crystal.save_pretrained(directory / id)
            self.benchmark.load_base_model().save_pretrained(directory / "base")
            self.benchmark.tokenizer.save_pretrained(directory / "base")
        ids = [concept.id for concept in model.concepts]
        for name in ("base", *ids):
            converter = (
                ["convert_hf_to_gguf.py"]
                if name == "base"
                else ["convert_lora_to_gguf.py", "--base", directory / "base"]
            )
            options = [directory / name, "--outtype", "f32", "--outfile", directory / f"{name}.gguf"]
            subprocess.run(
                [sys.executable, self.llama_cpp / converter[0], *converter[1:], *options],
                check=True,
                capture_output=True,
            )
        loras = ",".join(str(directory / f"{id}.gguf") for id in ids)
        library = self.work_directory / f"library_{len(ids)}"
        with (
            run_server("llama-server", "-m", directory / "base.gguf", "--threads", "1", "--lora", loras) as backend,
            run_server(
                sys.executable, "-m", "peft_rce.cli", "serve", library, "--name", "library", "--backend", backend
            ) as url,
        ):
            accuracy = [score_server(url, rows) for rows in test_sets]
        reports = [json.loads((directory / id / "crystallization.json").read_text(encoding="utf-8")) for id in ids]
        return {
            "routed": self.score_model(self.benchmark, model, test_sets),
            "gateway": {"accuracy": accuracy, "mean": compute_mean(accuracy)},
            "kl": [round(report["gap"]["kl"], 4) for report in reports],
        }


PARTS = ("one", "six", "into", "faq", "gateway")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, default=Path())
    arguments = parser.parse_intermixed_args()
    benchmark = CrystallizationBenchmark(arguments.data, arguments.work, arguments.llama_cpp)
    for part in arguments.parts or PARTS:
        save_result(f"crystallization_{part}", getattr(benchmark, f"measure_{part}")())
