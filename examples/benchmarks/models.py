"""The defaults on a model that they were not chosen on: short tasks beside LoRA, some facts and a crystal.

    python examples/benchmarks/models.py DATA MODEL [--dtype bfloat16] [--tasks N] [--facts N]

A model with a chat template gets every row as a conversation.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from common import Benchmark, Rows, compute_mean, find_targets, read_jsonl, sample_rows, save_result
from peft import PeftModel

from peft_rce import crystallize
from peft_rce.data import encode_prompt

TASKS = ("intents/1-banking", "skills/2-scan")
TRAIN_ROW_COUNT, TEST_ROW_COUNT, LORA_RATE = 192, 60, 2e-3
HELD_OUT_START = 400
"""The thresholds of fact keys were chosen on the ZsRE rows before this index."""


def format_rows(benchmark: Benchmark, rows: Rows) -> Rows:
    if not benchmark.tokenizer.chat_template:
        return rows
    return [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "completion": row["completion"].strip()}
        for row in rows
    ]


def measure_facts(benchmark: Benchmark, model: Any, items: Rows) -> dict[str, float]:
    template = "{}" if benchmark.tokenizer.chat_template else "Q: {}\nA:"
    prompts, rephrasings, unrelated = (
        format_rows(benchmark, [{"prompt": template.format(i[name]), "completion": f" {i['answer']}"} for i in items])
        for name in ("prompt", "rephrase", "unrelated")
    )
    model.add_facts(prompts, benchmark.tokenizer)
    targets = find_targets(model, [encode_prompt(row["prompt"], benchmark.tokenizer) for row in unrelated])
    return {
        "count": len(items),
        "prompts": benchmark.measure_accuracy(model, prompts),
        "rephrasings": benchmark.measure_accuracy(model, rephrasings),
        "unrelated_unrouted": compute_mean(100 * (target < 0) for target in targets),
    }


def measure_crystal(benchmark: Benchmark, model: Any, train: Rows, test: Rows) -> dict[str, object]:
    crystal = crystallize(model, train, benchmark.tokenizer, allow_lossy=True)
    with tempfile.TemporaryDirectory() as directory:
        crystal.save_pretrained(directory)
        accuracy = benchmark.measure_accuracy(PeftModel.from_pretrained(benchmark.load_base_model(), directory), test)
    return {"accuracy": accuracy, "kl": round(crystal.report.gap.kl, 3), "lossy": crystal.report.lossy}


def measure_model(benchmark: Benchmark, data: Path, task_count: int, fact_count: int) -> dict[str, object]:
    """The tasks and the facts share one library. Each task has its own LoRA, and the last one is crystallized."""
    model, result = benchmark.create_model(), dict[str, object]()
    for task in TASKS[:task_count]:
        train, test = (read_jsonl(data / "streams" / task / f"{split}.jsonl") for split in ("train", "test"))
        train, test = (format_rows(benchmark, r) for r in (sample_rows(train, TRAIN_ROW_COUNT), test[:TEST_ROW_COUNT]))
        lora = benchmark.train_model(benchmark.create_lora_model(), train, rate=LORA_RATE)
        result[task] = {
            "rce": benchmark.measure_accuracy(benchmark.train_model(model, train), test),
            "lora": benchmark.measure_accuracy(lora, test),
        }
        del lora
        print(task, result[task], flush=True)
    items = read_jsonl(data / "facts/zsre.jsonl")[HELD_OUT_START:]
    distinct = list({item["prompt"]: item for item in items}.values())
    result["facts"] = measure_facts(benchmark, model, sample_rows(distinct, fact_count))
    print(result["facts"], flush=True)
    return result | {"crystal": measure_crystal(benchmark, model, train, test)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--tasks", type=int, choices=range(1, len(TASKS) + 1), default=len(TASKS))
    parser.add_argument("--facts", type=int, default=50)
    arguments = parser.parse_args()
    scores = measure_model(
        Benchmark(arguments.model, arguments.dtype), arguments.data, arguments.tasks, arguments.facts
    )
    save_result(f"models_{arguments.model.rpartition('/')[2]}", scores | {"dtype": arguments.dtype})
