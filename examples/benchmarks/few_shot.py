"""Ten examples of a BBH task: `model.adapt`, a LoRA trained on them for as many steps, and the ten in the prompt.

python examples/benchmarks/few_shot.py DATA [--model ID] [METHOD...]

BBH carries a canary against training, so no weights are kept. The result file keeps the scores of omitted methods.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from common import RESULTS, Benchmark, Rows, compute_mean, compute_standard_error, save_result

TASKS = ("boolean_expressions", "sports_understanding", "hyperbaton", "object_counting", "web_of_lies", "navigate")
SHOTS, TEST_ROWS = 10, 120


@torch.no_grad()
def score_prompting(benchmark: Benchmark, shots: Rows, test: Rows) -> float:
    """A row is right when greedy decoding gives its answer and ends the line. The shots are read once."""
    model, right = benchmark.load_base_model(), 0

    def encode_text(text: str) -> list[int]:
        return benchmark.tokenizer(text)["input_ids"]

    prefix_ids = encode_text("".join(f"{row['prompt']}{row['completion']}\n" for row in shots))
    cache = model(torch.tensor([prefix_ids]), logits_to_keep=1).past_key_values
    for row in test:
        answer = encode_text(row["completion"] + "\n")
        input_ids = torch.tensor([encode_text(row["prompt"]) + answer[:-1]])
        right += (
            model(input_ids, past_key_values=cache, logits_to_keep=len(answer)).logits[0].argmax(1).tolist() == answer
        )
        cache.crop(-input_ids.shape[1])
    return round(100 * right / len(test), 2)


def score_adapt(benchmark: Benchmark, shots: Rows, test: Rows) -> float:
    model = benchmark.create_model().eval()
    with model.adapt(shots, benchmark.tokenizer):
        return benchmark.measure_accuracy(model, test)


def score_lora(benchmark: Benchmark, shots: Rows, test: Rows) -> float:
    """Twelve passes of two batches are adapt's 24 steps."""
    return benchmark.measure_accuracy(benchmark.train_model(benchmark.create_lora_model(), shots, passes=12), test)


METHODS = {"adapt": score_adapt, "lora": score_lora, "prompting": score_prompting}


def measure_task(benchmark: Benchmark, path: Path, methods: Iterable[str]) -> dict[str, float]:
    examples = json.loads(path.read_text(encoding="utf-8"))["examples"]
    rows = [{"prompt": f"Q: {row['input']}\nA:", "completion": f" {row['target']}"} for row in examples]
    shots, test = rows[:SHOTS], rows[SHOTS : SHOTS + TEST_ROWS]
    answers = [row["completion"] for row in test]
    scores = {method: METHODS[method](benchmark, shots, test) for method in methods}
    scores["commonest_answer"] = round(100 * max(map(answers.count, answers)) / len(test), 2)
    print(path.stem, scores, flush=True)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"of {', '.join(METHODS)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_intermixed_args()
    benchmark, directory = Benchmark(arguments.model), arguments.data / "benchmarks/bbh/bbh"
    name, methods = f"few_shot_{Path(arguments.model).name}", arguments.methods or METHODS
    path = RESULTS / f"{name}.json"
    earlier = json.loads(path.read_text(encoding="utf-8"))["tasks"] if path.exists() else {}
    tasks = {t: earlier.get(t, {}) | measure_task(benchmark, directory / f"{t}.json", methods) for t in TASKS}
    result: dict[str, Any] = {"tasks": tasks}
    for method in tasks[TASKS[0]]:
        scores = [task[method] for task in tasks.values()]
        result[method] = {"mean": compute_mean(scores), "standard_error": compute_standard_error(scores, TEST_ROWS)}
    save_result(name, result)
