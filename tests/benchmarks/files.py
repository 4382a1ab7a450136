"""Rows written for these tests, in the layout of each benchmark's own files."""

import csv
import json
from importlib.util import find_spec

import pytest

needs_extra = pytest.mark.skipif(not (find_spec("lm_eval") and find_spec("math_verify")), reason="needs the extra eval")

ARC_TASK = {
    "train": [{"input": [[8, 8, 8], [8, 1, 2]], "output": [[2, 1]]}],
    "test": [{"input": [[8, 3, 4], [8, 8, 8]], "output": [[4, 3]]}, {"input": [[8, 8], [1, 8]], "output": [[1], [1]]}],
}
MATH = [
    {"problem": "Halve 1.", "solution": r"Not $\boxed{2}$ but $\boxed{\frac{1}{2}}$."},
    {"problem": "Where is $2 \\le x \\le 5$?", "solution": r"On $\boxed{[2,5]}$."},
]
GSM8K = [
    {"question": "Two crates hold 600 pears each. How many pears?", "answer": "2 * 600 = 1200\n#### 1,200"},
    {"question": "What is one less than four?", "answer": "#### 3"},
]
GPQA = [
    {"Question": f"Which is {n} squared?", "Correct Answer": f"just {n * n}"}
    | {f"Incorrect Answer {wrong}": f"about {n * n + wrong}" for wrong in (1, 2, 3)}
    for n in range(2, 10)
]
HLE = [
    {"question": "What is drawn?", "image": "data:image/png;base64,AA", "answer": "a cat", "answer_type": "exactMatch"},
    {"question": "Differentiate x^3.", "image": "", "answer": "$3x^2$", "answer_type": "exactMatch"},
    {"question": "Pick a prime.\nA. 4\nB. 5", "image": "", "answer": "B", "answer_type": "multipleChoice"},
]
SCAN = "IN: jump twice OUT: I_JUMP I_JUMP\nIN: walk OUT: I_WALK\n"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_benchmarks(root):
    """Write one directory for each benchmark under `root`."""
    for split, directory in (("test", "evaluation"), ("train", "training")):
        write_file(root / f"arc-agi-2/data/{directory}/a.json", json.dumps(ARC_TASK))
        write_file(root / f"math/{split}.jsonl", format_json_lines(MATH))
        write_file(root / f"gsm8k/data/{split}.jsonl", format_json_lines(GSM8K))
        write_file(root / f"scan/length_split/tasks_{split}_length.txt", SCAN)
    for task, targets in (("boolean_expressions", ["True", "False", "True"]), ("navigate", ["No", "Yes"])):
        examples = [{"input": f"{task} {n}", "target": target} for n, target in enumerate(targets)]
        write_file(root / f"bbh/bbh/{task}.json", json.dumps({"canary": "none", "examples": examples}))
    write_file(root / "hle/test.jsonl", format_json_lines(row | {"category": "Math"} for row in HLE))
    with write_file(root / "gpqa/gpqa_diamond.csv", "").open("w", newline="") as file:
        writer = csv.DictWriter(file, GPQA[0])
        writer.writeheader()
        writer.writerows(GPQA)
    return root
