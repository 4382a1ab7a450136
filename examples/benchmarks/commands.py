"""What a user waits for: whole commands, and the same work from Python.

python examples/benchmarks/commands.py DATA [PART] [--model ID] [--task STREAM/TASK]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common import DEFAULT_MODEL, LEARNING_RATE, Benchmark, Rows, read_jsonl, save_result
from datasets import Dataset
from peft import PeftModel
from support import MODEL as CHAT_MODEL
from support import create_prompt
from trl import SFTConfig, SFTTrainer

from peft_rce import Concept, combine, crystallize
from peft_rce.concepts.edit import Edit
from peft_rce.data import encode_prompt
from peft_rce.evaluation import exact_match
from peft_rce.evolution.negatives import read_passages
from peft_rce.inspection import inspect_adapter, inspect_model

COMMAND = (sys.executable, "-m", "peft_rce.cli")
DEFAULT_TASK = "intents/1-banking"
SYSTEM_TOKENS, CHAT_ROWS, CHAT_TEST_ROWS = 300, 64, 50
FIRST_TOKEN_FACT_COUNT, FIRST_TOKEN_TEXT_LENGTH = 15, 175
STOCK_LORA = """
import sys
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, data, out = sys.argv[1:]
arguments = SFTConfig(out, learning_rate=1e-3, bf16=False, gradient_checkpointing=False)
lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(model, arguments, train_dataset=load_dataset("json", data_files=data)["train"], peft_config=lora)
trainer.train()
trainer.save_model()
"""


def measure_seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return round(time.perf_counter() - start, 2)


def time_process(*command: object, status: int = 0) -> float:
    def run_process() -> None:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode != status:
            raise RuntimeError(done.stderr)

    return measure_seconds(run_process)


def summarize_seconds(seconds: dict[str, float]) -> dict[str, Any]:
    rounded = {name: round(value, 1) for name, value in seconds.items()}
    return {"seconds": rounded, "speed_over_lora": round(seconds["lora"] / seconds["rce"], 2)}


def compare_training(benchmark: Benchmark, data: Path, test: Rows) -> dict[str, Any]:
    """Three passes at 1e-3, from the start of the process to the saved adapter."""
    times = {
        "rce": time_process(*COMMAND, "train", "--model", benchmark.name, "--data", data, "--out", "rce"),
        "lora": time_process(sys.executable, "-c", STOCK_LORA, benchmark.name, data, "lora"),
    }
    accuracy = {name: benchmark.measure_accuracy(benchmark.load_adapter(Path(name)), test) for name in times}
    return summarize_seconds(times) | {"accuracy": accuracy}


def measure_loop(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """Seconds of one pass in a hand-written loop, alternating step by step, including the set-up of a new library."""
    models = {"rce": benchmark.create_model().train(), "lora": benchmark.create_lora_model().train()}
    optimizers = {name: torch.optim.AdamW(model.parameters(), LEARNING_RATE) for name, model in models.items()}
    concepts = models["rce"].concepts
    setup_seconds = measure_seconds(partial(concepts.adapter.engine.prepare_training, concepts.runner))
    seconds = {"rce": setup_seconds, "lora": 0.0}
    for batch, name in product(benchmark.create_batches(read_jsonl(task / "train.jsonl")), models):
        start = time.perf_counter()
        models[name](**batch).loss.backward()
        optimizers[name].step()
        optimizers[name].zero_grad()
        seconds[name] += time.perf_counter() - start
    return summarize_seconds(seconds) | {"setup_seconds": setup_seconds}


def measure_trainer(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """Seconds of one pass under `SFTTrainer`, including the set-up of a new library."""
    arguments = SFTConfig(
        "out", learning_rate=LEARNING_RATE, num_train_epochs=1, bf16=False, gradient_checkpointing=False
    )
    rows, seconds = Dataset.from_list(read_jsonl(task / "train.jsonl")), {}
    for name, model in (("rce", benchmark.create_model()), ("lora", benchmark.create_lora_model())):
        seconds[name] = measure_seconds(SFTTrainer(model, arguments, train_dataset=rows).train)
    return summarize_seconds(seconds)


def measure_train(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    return compare_training(benchmark, task / "train.jsonl", read_jsonl(task / "test.jsonl"))


def measure_train_chat(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """The same on chat rows that share a long system prompt."""
    benchmark = Benchmark(CHAT_MODEL)
    system = benchmark.tokenizer.decode(benchmark.tokenizer.encode(" ".join(read_passages()[:12]))[:SYSTEM_TOKENS])

    def convert_rows(rows: Rows) -> Rows:
        return [
            {
                "prompt": create_prompt(row["prompt"], system),
                "completion": [{"role": "assistant", "content": row["completion"].strip()}],
            }
            for row in rows
        ]

    data = Path("chat.json")
    data.write_text(json.dumps(convert_rows(read_jsonl(task / "train.jsonl")[:CHAT_ROWS])))
    return compare_training(benchmark, data, convert_rows(read_jsonl(task / "test.jsonl")[:CHAT_TEST_ROWS]))


def measure_first_token(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """The time to the first token as a multiple of the bare model's, for questions that the encoder confirms."""
    benchmark, rows = Benchmark(CHAT_MODEL), read_jsonl(task / "train.jsonl")[:FIRST_TOKEN_FACT_COUNT]
    tokenizer, models = (
        benchmark.tokenizer,
        {"bare": benchmark.load_base_model(), "rce": benchmark.create_model().eval()},
    )
    questions = [row["prompt"].partition(": ")[2].rpartition("\n")[0] for row in rows]
    facts = [{"prompt": create_prompt(q, "Bank."), "completion": "Ask us."} for q in questions]
    models["rce"].add_facts(facts, tokenizer)
    text, result = tokenizer.decode(tokenizer.encode(" ".join(read_passages()[:12]))[:FIRST_TOKEN_TEXT_LENGTH]), {}
    for label, is_system in (("long_system_prompt", True), ("long_user_turn", False)):
        ratios = []
        for question in questions:
            chat = create_prompt(question, text) if is_system else create_prompt(f"{text}.\n{question}", "Bank.")
            input_ids, seconds = torch.tensor([encode_prompt(chat, tokenizer)]), {}
            for name, model in models.items():
                start = time.perf_counter()
                model.generate(input_ids=input_ids, max_new_tokens=1, do_sample=False)
                seconds[name] = time.perf_counter() - start
            ratios.append(seconds["rce"] / seconds["bare"])
        result[label] = {"ratio": round(median(ratios), 3), "tokens": input_ids.shape[1]}
    return result


def measure_library(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """Seconds for a small case and a large one. All concepts but one are random, and never fire."""
    rows, result = read_jsonl(task / "train.jsonl"), {}
    model = benchmark.train_model(benchmark.create_model(), rows[:128])
    learned, set_library = model.concepts.library, model.concepts.adapter.engine.set_library
    (first,) = learned.concepts

    def create_noise() -> Concept:
        keys = first.gate.keys
        keys = replace(keys, content=torch.randn_like(keys.content), threshold=torch.ones_like(keys.threshold))
        return replace(
            first, id="", edit=Edit(*map(torch.randn_like, first.edit.tensors)), gate=replace(first.gate, keys=keys)
        )

    for name, concepts, count in (("small", 1, 10), ("large", 128, 200)):
        set_library(replace(learned, stored=(create_noise(),)))
        model.save_pretrained(f"{name}-other")
        set_library(learned.add_concepts([create_noise() for _ in range(concepts - 1)]))
        Path(f"{name}.json").write_text(json.dumps(rows[-count:]))
        result[name] = {"concepts": concepts, "rows": count, "python": _time_calls(benchmark, model, name)}
        result[name]["command"] = _time_commands(name, count)
    return result


def _time_calls(benchmark: Benchmark, model: Any, name: str) -> dict[str, float]:
    """The model is already loaded. `load` is that of the adapter alone."""
    data, tokenizer = f"{name}.json", benchmark.tokenizer

    calls = {
        "save": partial(model.save_pretrained, name),
        "load": partial(PeftModel.from_pretrained, benchmark.load_base_model(), name),
        "combine": partial(combine, [name, f"{name}-other"], f"{name}-a", max_concepts=256),
        "inspect": partial(inspect_adapter, name),
        "inspect_rows": partial(inspect_model, model, {"rows": data}, tokenizer, limit=200),
        "eval": partial(exact_match, model, tokenizer, data),
        "crystallize": partial(crystallize, model, data, tokenizer, allow_lossy=True),
    }
    return {call: measure_seconds(job) for call, job in calls.items()}


def _time_commands(name: str, count: int) -> dict[str, float]:
    data = f"--data={name}.json"
    commands = {
        "combine": ("combine", name, f"{name}-other", f"--out={name}-b", "--max-concepts=256"),
        "inspect": ("inspect", name, f"--html={name}.html"),
        "inspect_rows": ("inspect", name, data, f"--limit={count}"),
        "eval": ("eval", name, data),
        "crystallize": ("crystallize", name, data, f"--out={name}-lora", "--allow-lossy"),
    }
    return {command: time_process(*COMMAND, *arguments) for command, arguments in commands.items()}


def measure_adapt(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """Seconds for the default 24 steps."""
    rows, model = read_jsonl(task / "train.jsonl"), benchmark.create_model().eval()

    def run_adapt(count: int, steps: int | None = None) -> None:
        with model.adapt(rows[:count], benchmark.tokenizer, steps=steps) as result:
            print(result.summary)

    run_adapt(1, steps=1)
    return {f"{count}_rows": measure_seconds(partial(run_adapt, count)) for count in (10, 200)}


def measure_usage(benchmark: Benchmark, task: Path) -> dict[str, Any]:
    """The median seconds of five runs."""
    cases = {"help": (["--help"], 0), "usage_error": (["train", "--x"], 2)}
    return {
        name: median(time_process(*COMMAND, *arguments, status=status) for _ in range(5))
        for name, (arguments, status) in cases.items()
    }


if __name__ == "__main__":
    parts = {
        "loop": measure_loop,
        "trainer": measure_trainer,
        "train": measure_train,
        "train_chat": measure_train_chat,
        "first_token": measure_first_token,
        "library": measure_library,
        "adapt": measure_adapt,
        "usage": measure_usage,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--task", default=DEFAULT_TASK)
    arguments = parser.parse_args()
    options = (arguments.model, arguments.task)
    suffix = "".join(f"_{Path(name).name}" for name in options if name not in (DEFAULT_MODEL, DEFAULT_TASK))
    task_directory = arguments.data.resolve() / "streams" / arguments.task
    for part in [arguments.part] if arguments.part else parts:
        with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
            save_result(f"speed/commands_{part}{suffix}", parts[part](Benchmark(arguments.model), task_directory))
