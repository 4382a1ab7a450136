"""Facts on knowledge-editing sets, beside LoRA and GRACE, in a large table, and in a support bot.

    python examples/benchmarks/facts.py DATA {zsre,counterfact,peers,scale,support}

DATA contains facts/zsre.jsonl, facts/counterfact.jsonl and support/scenario.json. Times are process CPU seconds.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common import Benchmark, Rows, compute_mean, read_jsonl, save_result
from grace import Grace
from peft import PeftModel
from support import MODEL as CHAT_MODEL
from support import create_prompt, create_row, create_rows
from torch.nn import functional

from peft_rce.concepts.device import get_router
from peft_rce.concepts.facts import FactTable, create_uids
from peft_rce.data import IGNORE_INDEX, encode_prompt, encode_rows
from peft_rce.evaluation.generation import generate_greedy
from peft_rce.evolution.runner import pad_sequences

TEMPLATES = {"zsre": "Q: {}\nA:", "counterfact": "{}"}
FACT_COUNT, CALL_COUNT, SAMPLE_COUNT, PEER_FACT_COUNT, LOCALITY_TOKENS = 1000, 4, 400, 50, 6
LORA_PASSES, GRACE_LAYER, GRACE_RADIUS = 12, 24, 0.25
BATCH_SIZE = 25
Pairs = Sequence[tuple[list[int], list[int]]]
"""The ids of prompts, each with the continuation that is expected."""


def create_fact_rows(name: str, items: Rows, column: str = "prompt") -> Rows:
    return [{"prompt": TEMPLATES[name].format(item[column]), "completion": f" {item['answer']}"} for item in items]


def encode_pairs(benchmark: Benchmark, rows: Rows) -> Pairs:
    """Return each row's prompt with its last completion. Earlier assistant turns have labels too."""
    examples = list(encode_rows(rows, benchmark.tokenizer))
    lengths = [len(e["labels"]) - e["labels"][::-1].index(IGNORE_INDEX) for e in examples]
    return [(e["input_ids"][:n], e["input_ids"][n:]) for e, n in zip(examples, lengths, strict=True)]


def decode_pairs(benchmark: Benchmark, model: Any, prompts: Sequence[Any], token_count: int = LOCALITY_TOKENS) -> Pairs:
    """Return each prompt with its greedy continuation."""
    ids, stop_ids = (
        sorted((encode_prompt(p, benchmark.tokenizer) for p in prompts), key=len),
        [benchmark.tokenizer.eos_token_id],
    )
    batches = [ids[start : start + 2 * BATCH_SIZE] for start in range(0, len(ids), 2 * BATCH_SIZE)]
    return [
        p for batch in batches for p in zip(batch, generate_greedy(model, batch, stop_ids, token_count), strict=True)
    ]


@torch.no_grad()
def match_continuations(model: Any, pairs: Pairs) -> list[bool]:
    """Return whether greedy decoding gives each continuation, in the order of length."""
    pairs, matches = sorted(pairs, key=lambda pair: len(pair[0] + pair[1])), []
    for start in range(0, len(pairs), BATCH_SIZE):
        batch, causal_model = pairs[start : start + BATCH_SIZE], model.get_base_model()
        states = causal_model.model(**pad_sequences([p + c[:-1] for p, c in batch]), use_cache=False)[0]
        selected = torch.cat([row[len(p) - 1 : len(p + c) - 1] for row, (p, c) in zip(states, batch, strict=True)])
        predictions = causal_model.lm_head(selected).argmax(1).split([len(c) for _, c in batch])
        matches += [ids.tolist() == c for ids, (_, c) in zip(predictions, batch, strict=True)]
    return matches


def compute_percentage(matches: Sequence[bool]) -> float:
    return compute_mean(100 * match for match in matches)


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def get_file_size(model: Any, directory: Path) -> int:
    model.save_pretrained(directory)
    return (directory / "adapter_model.safetensors").stat().st_size


def add_in_calls(benchmark: Benchmark, calls: Sequence[Rows], directory: Path) -> tuple[Any, dict[str, Any]]:
    """Add each list of rows in one call, and save and reload the adapter after each."""
    model = benchmark.create_model().eval()
    setup_seconds = measure_seconds(partial(model.concepts.adapter.engine.prepare_space, model.concepts.runner))
    seconds, not_learned, collisions = 0.0, 0, 0
    for rows in calls:
        start = time.process_time()
        added = model.add_facts(rows, benchmark.tokenizer)
        seconds += time.process_time() - start
        not_learned, collisions = not_learned + len(added.not_learned), collisions + len(added.collisions)
        size = get_file_size(model, directory)
        model = PeftModel.from_pretrained(benchmark.load_base_model(), directory)
        print(f"{len(model.facts)} facts after {seconds:.0f} s", flush=True)
    space, count = model.concepts.library.space, len(model.facts)
    return model, {
        "facts": count,
        "rows_not_learned": not_learned,
        "collisions": collisions,
        "key_space_seconds": round(setup_seconds, 1),
        "seconds_per_fact": round(seconds / count, 3),
        "bytes_per_fact": (size - space.projection.nbytes - space.means.nbytes) // count,
        "file_bytes": size,
    }


def create_test_pairs(benchmark: Benchmark, name: str, items: Rows) -> dict[str, Pairs]:
    unrelated = [TEMPLATES[name].format(item["unrelated"]) for item in items]
    return {
        "prompts": encode_pairs(benchmark, create_fact_rows(name, items)),
        "rephrasings": encode_pairs(benchmark, create_fact_rows(name, items, "rephrase")),
        "locality": decode_pairs(benchmark, benchmark.load_base_model(), unrelated),
    }


def split_calls(rows: Rows) -> list[Rows]:
    return [
        rows[len(rows) * index // CALL_COUNT : len(rows) * (index + 1) // CALL_COUNT] for index in range(CALL_COUNT)
    ]


def find_subject(question: str) -> str:
    """Return the longest run of capitalized words after the first word."""
    return max(re.findall(r"(?<= )[A-Z0-9][\w-]*(?: [A-Z0-9][\w-]*)*", question), key=len, default=question)


def measure_editing(name: str, data: Path, directory: Path) -> None:
    """Add the last 1,000 rows and score 400 of them. Thresholds were chosen on the rephrasings of the first 400."""
    benchmark, all_items = Benchmark(), read_jsonl(data / f"facts/{name}.jsonl")
    items = all_items[-FACT_COUNT:]
    model, result = add_in_calls(benchmark, split_calls(create_fact_rows(name, items)), directory)
    held_out = items if len(all_items) - FACT_COUNT >= SAMPLE_COUNT else items[SAMPLE_COUNT:]
    sample = [held_out[index * len(held_out) // SAMPLE_COUNT] for index in range(SAMPLE_COUNT)]
    tests, taught = create_test_pairs(benchmark, name, sample), "\n".join(item["prompt"] for item in items)
    # Untaught rows ask the same relations. Those about a taught subject are mostly rephrasings of a taught row.
    untaught = [item["prompt"] for item in all_items[SAMPLE_COUNT:-FACT_COUNT][: SAMPLE_COUNT // 2]]
    for label, is_taught in {"untaught_other_subject": False, "untaught_taught_subject": True}.items():
        if prompts := [TEMPLATES[name].format(p) for p in untaught if (find_subject(p) in taught) == is_taught]:
            tests[label] = decode_pairs(benchmark, benchmark.load_base_model(), prompts)
    # An untaught question with the subject of a taught row nearly always asks another relation of that subject.
    subjects = [subject for item in sample if (subject := find_subject(item["prompt"])) != item["prompt"]]
    swapped = [
        p.replace(find_subject(p), s) for p, s in zip(untaught[::2], subjects, strict=False) if find_subject(p) != p
    ]
    if prompts := [TEMPLATES[name].format(prompt) for prompt in swapped]:
        tests["untaught_other_relation"] = decode_pairs(benchmark, benchmark.load_base_model(), prompts)
    result["row_counts"] = {label: len(pairs) for label, pairs in tests.items()}
    for label, pairs in tests.items():
        result[label] = compute_percentage(match_continuations(model, pairs))
        save_result(f"facts_{name}", result)


def measure_peers(data: Path, directory: Path) -> None:
    """LoRA gets all rows in one run, so it has nothing to forget."""
    benchmark, result = Benchmark(), dict[str, Any]()
    for name in TEMPLATES:
        items = read_jsonl(data / f"facts/{name}.jsonl")[-PEER_FACT_COUNT:]
        rows, tests = create_fact_rows(name, items), create_test_pairs(benchmark, name, items)
        model, costs = add_in_calls(benchmark, [rows], directory / name)
        lora, grace = benchmark.create_lora_model(), Grace(benchmark.load_base_model(), GRACE_LAYER)
        grace_seconds = measure_seconds(partial(grace.add_edits, tests["prompts"], GRACE_RADIUS))
        lora_seconds = measure_seconds(partial(benchmark.train_model, lora, rows, passes=LORA_PASSES))
        methods = {
            "facts": (partial(match_continuations, model), costs["seconds_per_fact"], costs["bytes_per_fact"]),
            "grace": (grace.match_continuations, grace_seconds / len(rows), grace.byte_count // len(rows)),
            "lora": (
                partial(match_continuations, lora),
                lora_seconds / len(rows),
                get_file_size(lora, directory / "lora") // len(rows),
            ),
        }
        result[name] = {
            method: {label: compute_percentage(match(pairs)) for label, pairs in tests.items()}
            | {"seconds_per_fact": round(seconds, 3), "bytes_per_fact": size}
            for method, (match, seconds, size) in methods.items()
        }
        save_result("facts_peers", {"facts": PEER_FACT_COUNT} | result)


def create_synthetic_table(table: FactTable, count: int) -> FactTable:
    """Return `count` copies of the first fact with random keys. No cost depends on the values of keys."""
    keys, indices = table.keys.select_rows(torch.zeros(count, dtype=torch.long)), torch.arange(count)
    content = functional.normalize(torch.randn(keys.content.shape, generator=torch.Generator().manual_seed(0))).half()
    keys = replace(keys, content=content, group=indices, uid=create_uids(count))
    vectors = table.vectors[:1].repeat(count, 1, 1)
    return FactTable(tuple(map(str, range(count))), table.layers, vectors, keys, create_uids(count, 2))


def measure_scale(data: Path) -> None:
    """The sizes alternate within each repetition, so that a change in the machine's load affects all alike."""
    benchmark, token_count = Benchmark(), 16
    model, rows = benchmark.create_model().eval(), create_fact_rows("zsre", read_jsonl(data / "facts/zsre.jsonl")[-6:])
    model.add_facts(rows[:1], benchmark.tokenizer)
    engine, library = model.concepts.adapter.engine, model.concepts.library
    tables = {0: None} | {count: create_synthetic_table(library.facts, count) for count in (1000, 10_000)}
    prompt = benchmark.tokenizer("The history of the city begins", return_tensors="pt")
    decode = partial(model.generate, **prompt, min_new_tokens=token_count, max_new_tokens=token_count, do_sample=False)
    times: dict[int, list[tuple[float, float]]] = {count: [] for count in tables}
    for row in rows[1:]:
        for count, table in tables.items():
            engine.set_library(replace(library, facts=table))
            get_router(engine.library, model.device)
            decoding_seconds = measure_seconds(decode) / token_count
            times[count].append(
                (measure_seconds(partial(model.add_facts, [row], benchmark.tokenizer)), decoding_seconds)
            )
    result = {
        str(count): {
            "seconds_to_add_one": round(median(seconds for seconds, _ in pairs), 2),
            "milliseconds_per_token": round(1000 * median(seconds for _, seconds in pairs), 1),
        }
        for count, pairs in times.items()
    }
    save_result("facts_scale", result)


def measure_support(data: Path, directory: Path) -> None:
    benchmark, scenario = (
        Benchmark(CHAT_MODEL),
        json.loads((data / "support/scenario.json").read_text(encoding="utf-8")),
    )
    system, systems, histories = scenario["system"], scenario["other_systems"], scenario["histories"]
    updates = [scenario[name] for name in ("faq", "corrections", "new_faq", "second_corrections")]
    calls = [[row | {"id": item["id"]} for item in items for row in create_rows([item], system)] for items in updates]
    model, result = add_in_calls(benchmark, calls, directory)
    answers = {item["id"]: item["answer"] for items in updates for item in items}
    faq, new_faq, corrections = (
        [item | {"answer": answers[item["id"]]} for item in items]
        for items in (updates[0], updates[2], updates[1] + updates[3])
    )
    items, corrected_ids = faq + new_faq, {item["id"] for item in corrections}
    tests = {
        "test_phrasings": create_rows(items, system, "test"),
        "old_phrasings_of_corrections": create_rows([item for item in faq if item["id"] in corrected_ids], system),
    }
    contexts = {
        "no_system": lambda i, question: create_prompt(question, None),
        "later_turn": lambda i, question: create_prompt(question, system, histories[i % len(histories)]),
        "other_system": lambda i, question: create_prompt(question, systems[i % len(systems)]),
    }
    for label, create in contexts.items():
        tests[label] = [
            create_row(create(i, item["train"][i % len(item["train"])]), item["answer"]) for i, item in enumerate(items)
        ]
    tests["taught_phrasings"] = create_rows(items + corrections, system)
    pairs = {label: encode_pairs(benchmark, rows) for label, rows in tests.items()}
    for label in ("general", "near_misses"):
        prompts = [create_prompt(question, system) for question in scenario[label]]
        pairs[f"{label}_unchanged"] = decode_pairs(benchmark, benchmark.load_base_model(), prompts, 8)
    result["row_counts"] = {label: len(entries) for label, entries in pairs.items()}
    for label, entries in pairs.items():
        result[label] = compute_percentage(match_continuations(model, entries))
        save_result("facts_support", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("benchmark", choices=[*TEMPLATES, "peers", "scale", "support"])
    parser.add_argument("--adapters", type=Path, help="a directory in which to keep the adapters")
    arguments = parser.parse_args()
    measurements = {name: partial(measure_editing, name) for name in TEMPLATES}
    measurements |= {"peers": measure_peers, "support": measure_support, "scale": lambda data, _: measure_scale(data)}
    with tempfile.TemporaryDirectory() as temporary:
        measurements[arguments.benchmark](arguments.data, (arguments.adapters or Path(temporary)) / arguments.benchmark)
