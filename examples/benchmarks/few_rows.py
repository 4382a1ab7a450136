"""Tasks from 16, 32 and 64 rows through `model.adapt`: how many test prompts are routed, and the accuracy beside LoRA.

    python examples/benchmarks/few_rows.py DATA {routing,accuracy} [--dtype bfloat16]

Both cover every task of `skills`, `intents` and `extraction`. For `accuracy`, both methods take 24 steps.
"""

import argparse
from itertools import product
from pathlib import Path

from common import BATCH_SIZE, Benchmark, Rows, compute_mean, find_targets, read_tasks, sample_rows, save_result

from peft_rce.data import encode_prompt

ROW_COUNTS, TEST_ROW_COUNT = (16, 32, 64), 100
MIN_ROUTING_STEPS = 4
"""Keys do not depend on the edit, so it is enough that each row is seen once."""
STEP_COUNT, LORA_RATE = 24, 2e-3
Tasks = dict[str, tuple[Rows, Rows]]


def measure_routing(benchmark: Benchmark, tasks: Tasks) -> dict[str, object]:
    model, result = benchmark.create_model().eval(), {}
    model.concepts.adapter.engine.prepare_training(model.concepts.runner)
    for name, (train, test) in tasks.items():
        prompts, result[name] = [encode_prompt(row["prompt"], benchmark.tokenizer) for row in test[:TEST_ROW_COUNT]], {}
        for row_count in ROW_COUNTS:
            with model.adapt(
                sample_rows(train, row_count), benchmark.tokenizer, steps=max(row_count // 8, MIN_ROUTING_STEPS)
            ):
                result[name][row_count] = compute_mean(100 * (t >= 0) for t in find_targets(model, prompts))
        print(name, result[name], flush=True)
    return result


def measure_accuracy(benchmark: Benchmark, tasks: Tasks) -> dict[str, object]:
    model, result = benchmark.create_model().eval(), {}
    model.concepts.adapter.engine.prepare_training(model.concepts.runner)
    for row_count, (name, (train, test)) in product(ROW_COUNTS, tasks.items()):
        rows, scores = sample_rows(train, row_count), result.setdefault(name, {}).setdefault(row_count, {})
        with model.adapt(rows, benchmark.tokenizer, steps=STEP_COUNT):
            scores["rce"] = benchmark.measure_accuracy(model, test[:TEST_ROW_COUNT])
        passes = STEP_COUNT * BATCH_SIZE // row_count
        lora = benchmark.train_model(benchmark.create_lora_model(), rows, passes=passes, rate=LORA_RATE)
        scores["lora"] = benchmark.measure_accuracy(lora, test[:TEST_ROW_COUNT])
        print(name, row_count, scores, flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=("routing", "accuracy"))
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    streams = (read_tasks(arguments.data / "streams" / name) for name in ("skills", "intents", "extraction"))
    all_tasks = {name: splits for stream in streams for name, splits in stream.items()}
    measure = measure_routing if arguments.part == "routing" else measure_accuracy
    result = measure(Benchmark(dtype=arguments.dtype), all_tasks)
    save_result(f"few_rows_{arguments.part}", result | {"dtype": arguments.dtype})
