"""Two skills are learned apart, and then their joint task from 32 rows. Nobody names the parents.

    python examples/benchmarks/composition.py DATA [PAIR...] [--long]

The choice of parents was developed on encode_reverse and opposite_rotate. With --long, the peers also get three times
the steps.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from common import Benchmark, Rows, read_jsonl, sample_rows, save_result

SKILL_ROWS, JOINT_ROWS, TEST_ROWS, JOINT_PASSES = 256, 32, 100, 8
LORA_RATE = 2e-3
"""The best of `PEER_RATES` on both streams."""
Skill = tuple[str, Callable[[Sequence[str]], Sequence[str]]]


class Pair(NamedTuple):
    """The training rows of two skills, and the training and test rows of their joint task."""

    first: Rows
    second: Rows
    joint: Rows
    test: Rows


def create_word_pair(sources: str, targets: str, name: str, reordering: Skill, data: Path) -> Pair:
    """A look-up of three words, and a change of their order."""
    table = dict(zip(sources.split(), targets.split(), strict=True))
    inputs, (second_name, reorder) = sample_rows(list(product(table, repeat=3)), SKILL_ROWS + TEST_ROWS), reordering

    def look_up(words: Sequence[str]) -> list[str]:
        return [table[word] for word in words]

    def create_rows(skill: Skill, lists: Sequence[Sequence[str]]) -> Rows:
        return [
            {"prompt": f"{skill[0]}: {' '.join(words)}\nOutput:", "completion": " " + " ".join(skill[1](words))}
            for words in lists
        ]

    joint: Skill = f"{name} and {second_name.lower()}", lambda words: reorder(look_up(words))
    train = inputs[:SKILL_ROWS]
    return Pair(
        create_rows((name, look_up), train),
        create_rows(reordering, train),
        create_rows(joint, train[:JOINT_ROWS]),
        create_rows(joint, inputs[SKILL_ROWS:]),
    )


def create_intent_pair(data: Path) -> Pair:
    """The intent of a real request, and the same label in capitals."""
    train, test = (read_jsonl(data / f"streams/intents/1-banking/{split}.jsonl") for split in ("train", "test"))

    def create_rows(rows: Rows, closing: str, convert: Callable[[str], str]) -> Rows:
        return [
            {"prompt": row["prompt"].rpartition("\n")[0] + closing, "completion": convert(row["completion"])}
            for row in rows
        ]

    labels = [row["completion"] for row in train[:SKILL_ROWS]]
    capitals = [{"prompt": f"Label:{label}\nIn capitals:", "completion": label.upper()} for label in labels]
    create_joint = partial(create_rows, closing="\nIntent in capitals:", convert=str.upper)
    return Pair(train[:SKILL_ROWS], capitals, create_joint(train[-JOINT_ROWS:]), create_joint(test[:TEST_ROWS]))


PAIRS: dict[str, Callable[[Path], Pair]] = {
    "encode_reverse": partial(
        create_word_pair,
        "cat dog bird fish horse cow pig fox",
        "red blue green pink black white gray brown",
        "Encode",
        ("Reverse", lambda words: words[::-1]),
    ),
    "opposite_rotate": partial(
        create_word_pair,
        "north south east west up down left right",
        "south north west east down up right left",
        "Opposite",
        ("Rotate", lambda words: [*words[1:], words[0]]),
    ),
    "price_swap": partial(
        create_word_pair,
        "bread milk rice tea salt corn oil egg",
        "seven two nine four one eight three six",
        "Price",
        ("Swap", lambda words: [words[1], words[0], words[2]]),
    ),
    "intent_capitals": create_intent_pair,
}


def measure_pair(benchmark: Benchmark, pair: Pair, directory: Path, *, is_long: bool) -> dict[str, object]:
    library, skills = benchmark.create_model(), {"first": pair.first, "second": pair.second}
    for name, rows in skills.items():
        benchmark.train_model(library, rows).save_pretrained(directory / "rce")
        library = benchmark.load_adapter(directory / "rce")
        benchmark.train_model(benchmark.create_lora_model(), rows, rate=LORA_RATE).save_pretrained(directory / name)

    def sum_loras() -> object:
        model = benchmark.create_lora_model()
        for name in skills:
            model.load_adapter(directory / name, name)
        model.add_weighted_adapter(list(skills), [1.0, 1.0], "sum", combination_type="cat")
        model.set_adapter("sum")
        return model

    names = dict(zip(library.concepts.library.ids, skills, strict=True))
    accuracy = {
        "rce": benchmark.measure_accuracy(benchmark.train_model(library, pair.joint, passes=JOINT_PASSES), pair.test)
    }
    parents = [names[id] for id in library.concepts.library.concepts[-1].parents]
    peers = {
        "rce_from_nothing": benchmark.create_model,
        "lora_from_nothing": benchmark.create_lora_model,
        "summed_loras": sum_loras,
    }
    for factor, (name, create_model) in product((1, 3) if is_long else (1,), peers.items()):
        options = {} if name.startswith("rce") else {"rate": LORA_RATE}
        model = benchmark.train_model(create_model(), pair.joint, passes=factor * JOINT_PASSES, **options)
        accuracy[name if factor == 1 else f"{name}_long"] = benchmark.measure_accuracy(model, pair.test)
        print(parents, accuracy, flush=True)
    return {"parents": parents, "accuracy": accuracy, "dtype": benchmark.dtype}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help=f"of {', '.join(PAIRS)}; by default all")
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_intermixed_args()
    for pair_name in arguments.pairs or PAIRS:
        with tempfile.TemporaryDirectory() as temporary:
            pair = PAIRS[pair_name](arguments.data)
            result = measure_pair(Benchmark(dtype=arguments.dtype), pair, Path(temporary), is_long=arguments.long)
        save_result(f"composition_{pair_name}", result)
