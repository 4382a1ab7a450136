"""A support bot that is trained on an FAQ under one system prompt, and then on four corrections.

    python examples/benchmarks/support.py DATA [--adapters DIR]

DATA contains support/scenario.json. Both runs are those of `peft-rce train --epochs 10`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import Benchmark, Rows, compute_mean, save_result

from peft_rce.data import encode_prompt
from peft_rce.evaluation.generation import generate_greedy
from peft_rce.training import TrainingSettings, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Messages = list[dict[str, str]]


def create_prompt(question: str, system: str | None, history: Messages | None = None) -> Messages:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, *(history or []), {"role": "user", "content": question}]


def create_row(prompt: Messages, answer: str) -> dict[str, Messages]:
    return {"messages": [*prompt, {"role": "assistant", "content": answer}]}


def create_rows(items: list[dict[str, Any]], system: str, split: str = "train") -> Rows:
    return [create_row(create_prompt(question, system), item["answer"]) for item in items for question in item[split]]


def measure_support(scenario: dict[str, Any], adapters: Path) -> dict[str, object]:
    benchmark, system, settings = Benchmark(MODEL), scenario["system"], TrainingSettings(epochs=10)
    faq, corrections, document = scenario["faq"], scenario["corrections"], scenario["document"]
    train(MODEL, create_rows(faq, system), adapters / "faq", settings=settings)
    model = benchmark.load_adapter(adapters / "faq")
    result: dict[str, object] = {
        "taught": benchmark.measure_accuracy(model, create_rows(faq, system)),
        "test_phrasings": benchmark.measure_accuracy(model, create_rows(faq, system, "test")),
    }
    systems, histories = scenario["other_systems"], scenario["histories"]
    contexts = {
        "other_system": lambda i, question: create_prompt(question, systems[i % len(systems)]),
        "no_system": lambda i, question: create_prompt(question, None),
        "later_turn": lambda i, question: create_prompt(question, system, histories[i % len(histories)]),
        "document_in_system_turn": lambda i, question: create_prompt(question, f"{system}\n\n{document}"),
        "document_in_user_turn": lambda i, question: create_prompt(f"{document}\n\n{question}", system),
    }
    for name, create in contexts.items():
        rows = [
            create_row(create(i, item["train"][i % len(item["train"])]), item["answer"]) for i, item in enumerate(faq)
        ]
        result[name] = benchmark.measure_accuracy(model, rows)
        print(result, flush=True)
    for name in ("general", "near_misses"):
        prompts = [encode_prompt(create_prompt(question, system), benchmark.tokenizer) for question in scenario[name]]
        replies = generate_greedy(model, prompts, [benchmark.tokenizer.eos_token_id], 8)
        with model.disable_adapter():
            expected = generate_greedy(model, prompts, [benchmark.tokenizer.eos_token_id], 8)
        result[f"{name}_unchanged"] = compute_mean(100 * (a == b) for a, b in zip(replies, expected, strict=True))

    train(
        None, create_rows(corrections, system), adapters / "corrected", start_from=adapters / "faq", settings=settings
    )
    corrected, new_answers = (
        benchmark.load_adapter(adapters / "corrected"),
        {item["id"]: item["answer"] for item in corrections},
    )
    old_phrasings = [item | {"answer": new_answers[item["id"]]} for item in faq if item["id"] in new_answers]
    result |= {
        "corrections": benchmark.measure_accuracy(corrected, create_rows(corrections, system)),
        "corrections_on_old_phrasings": benchmark.measure_accuracy(corrected, create_rows(old_phrasings, system)),
        "other_answers": benchmark.measure_accuracy(
            corrected, create_rows([i for i in faq if i["id"] not in new_answers], system)
        ),
    }
    corrected.concepts.rollback()
    batch = benchmark.create_batches(create_rows(corrections, system))[0]
    with torch.no_grad():
        return result | {"rollback_is_exact": torch.equal(corrected(**batch).logits, model(**batch).logits)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--adapters", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        content = json.loads((arguments.data / "support/scenario.json").read_text(encoding="utf-8"))
        save_result("support", measure_support(content, arguments.adapters or Path(directory)))
