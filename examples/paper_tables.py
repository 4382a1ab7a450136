"""The report of paper_recipe.py: Tables 1 to 3, in Markdown."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from peft_rce.data import encode_prompt
from peft_rce.evaluation.benchmarks import Suite
from peft_rce.evaluation.benchmarks.arc import SHIFTS

TABLE_1 = ("arc-agi-2", "math", "bbh", "gpqa", "hle")
_PROBE_TOKENS = 64


class Score(TypedDict):
    """The keys of a saved score that the tables read. Only MATH has `flops`."""

    accuracy: float
    count: int
    too_long: int
    flops: float


Results = dict[str, dict[str, Score]]
"""By method, and then by benchmark."""


def count_flops_per_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, suite: Suite) -> float:
    """Count on the last tokens of a prompt, including the adapter. This omits attention over a longer context."""
    ids = encode_prompt(suite.problems[0].questions[0].prompt, tokenizer)[-_PROBE_TOKENS:]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    return counter.get_total_flops() / len(ids)


def format_tables(results: Results, benchmarks: Sequence[str], samples: int) -> str:
    def format_table(title: str, headings: Sequence[str], rows: dict[str, list[str]]) -> str:
        lines = [["Method", *headings], ["---"] * (len(headings) + 1)]
        lines += [[f"SC (n={samples})" if method == "SC" else method, *cells] for method, cells in rows.items()]
        return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    accuracies = {method: [format_accuracy(cells[name]) for name in benchmarks] for method, cells in results.items()}
    parts = [
        format_table(
            "Table 1: accuracy in percent. A problem that is too long counts as wrong.", benchmarks, accuracies
        )
    ]
    retentions = {
        method: [format_retention(cells[f"arc-agi-2.{shift}"], cells["arc-agi-2"]) for shift in SHIFTS]
        for method, cells in results.items()
        if any(cell.startswith("arc-agi-2.") for cell in cells)
    }
    if retentions:
        parts.append(
            format_table("Table 2: percent of the accuracy on ARC-AGI-2 kept under a shift.", list(SHIFTS), retentions)
        )
    if "math" in benchmarks and "Base" in results:
        costs = {
            method: [
                format_ratio(cells["math"]["flops"], results["Base"]["math"]["flops"]),
                format_accuracy(cells["math"]),
            ]
            for method, cells in results.items()
        }
        parts.append(format_table("Table 3: FLOPs on MATH, relative to the base model.", ["FLOPs", "accuracy"], costs))
    return "\n".join(parts)


def format_accuracy(result: Score) -> str:
    too_long = f", {result['too_long']} too long" if result["too_long"] else ""
    return f"{100 * result['accuracy']:.1f} ({round(result['accuracy'] * result['count'])}/{result['count']}{too_long})"


def format_retention(shifted: Score, standard: Score) -> str:
    return f"{100 * shifted['accuracy'] / standard['accuracy']:.1f}" if standard["accuracy"] else "undefined"


def format_ratio(cost: float, base: float) -> str:
    return f"{cost / base:.2f}" if base else "undefined"
