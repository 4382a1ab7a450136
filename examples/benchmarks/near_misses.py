"""FAQs as facts and as a concept: which rephrasings are answered, and which other questions stay unchanged.

    python examples/benchmarks/near_misses.py [SCENARIO...]

The default is the scenarios of `HELD_OUT`. The thresholds were chosen on the others and on the support data set.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from common import Benchmark, Rows, compute_mean, find_targets, save_result
from support import MODEL, create_prompt, create_rows

from peft_rce.data import encode_prompt

SCENARIOS = Path(__file__).absolute().with_name("scenarios")
HELD_OUT = ("university", "banco", "devtools")
STRICTNESS_VALUES = (0.35, 0.5, 0.65)
ERASED_ITEMS = slice(0, 10, 2)
"""One item of each close pair."""


def route_questions(benchmark: Benchmark, model: Any, system: str, questions: list[str]) -> list[int]:
    return find_targets(model, [encode_prompt(create_prompt(q, system), benchmark.tokenizer) for q in questions])


def measure_routes(benchmark: Benchmark, model: Any, scenario: dict[str, Any], *, is_concept: bool) -> dict[str, float]:
    """A request without a route gets exactly the base model's output."""
    system, pairs = scenario["system"], [(i, q) for i, item in enumerate(scenario["faq"]) for q in item["test"]]
    targets = route_questions(benchmark, model, system, [question for _, question in pairs])
    expected = [0 if is_concept else index for index, _ in pairs]
    result = {"rephrasings_routed": compute_mean(100 * (a == b) for a, b in zip(targets, expected, strict=True))}
    for name in ("near_misses", "general"):
        result[f"{name}_unchanged"] = compute_mean(
            100 * (t < 0) for t in route_questions(benchmark, model, system, scenario[name])
        )
    return result


def measure_scenario(benchmark: Benchmark, scenario: dict[str, Any]) -> dict[str, object]:
    system, faq, model = scenario["system"], scenario["faq"], benchmark.create_model().eval()
    rows: Rows = [row | {"id": item["id"]} for item in faq for row in create_rows([item], system)]
    # A concept's routes do not depend on how well it has learned its answers, so one epoch shows them.
    with model.adapt(create_rows(faq, system), benchmark.tokenizer, steps=len(rows) // 8):
        result: dict[str, object] = {"concept": measure_routes(benchmark, model, scenario, is_concept=True)}
    added = model.add_facts(rows, benchmark.tokenizer)
    result["rows_not_learned"] = len(added.not_learned)
    result["rephrasings_answered"] = benchmark.measure_accuracy(model, create_rows(faq, system, "test"))
    reworded = [item | {"train": item["train"][:1]} for item in faq]
    result["reworded_system"] = benchmark.measure_accuracy(model, create_rows(reworded, scenario["other_systems"][0]))
    learned = scenario | {"faq": [item for item in faq if item["id"] in added]}
    for model.concepts.strictness in STRICTNESS_VALUES:
        result[f"facts_at_{model.concepts.strictness}"] = measure_routes(benchmark, model, learned, is_concept=False)
    model.concepts.strictness, erased = 0.5, learned["faq"][ERASED_ITEMS]
    model.remove_facts([item["id"] for item in erased])
    for split in ("train", "test"):
        targets = route_questions(benchmark, model, system, [question for item in erased for question in item[split]])
        result[f"erased_{split}_phrasings_answered"] = compute_mean(100 * (target >= 0) for target in targets)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", default=HELD_OUT)
    for scenario_name in parser.parse_args().names:
        content = json.loads((SCENARIOS / f"{scenario_name}.json").read_text(encoding="utf-8"))
        save_result(f"near_misses_{scenario_name}", measure_scenario(Benchmark(MODEL), content))
