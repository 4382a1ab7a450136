"""Each benchmark's files become the expected prompts, and completions are scored by its metric."""

import json
import random

import datasets
import pytest

from peft_rce.data import DataError
from peft_rce.data.grids import find_grids
from peft_rce.evaluation.benchmarks import BENCHMARKS, load_benchmark
from peft_rce.evaluation.benchmarks.scoring import rank_answers
from tests.benchmarks.files import ARC_TASK, GPQA, GSM8K, HLE, MATH, format_json_lines, needs_extra, write_file


def create_param(name, *values):
    return pytest.param(name, *values, marks=[needs_extra] if BENCHMARKS[name].needs_extra else [])


def load_questions(*arguments, **options):
    return [question for problem in load_benchmark(*arguments, **options).problems for question in problem.questions]


@pytest.mark.parametrize(
    ("name", "cot", "row", "correct", "wrong"),
    [
        create_param("arc-agi-2", False, 1, ["1\n1\n\n2", "So:\n1\n1", "[[1],\n [1]]"], ["1", "11", "1\n1\n1", ""]),
        create_param("scan", False, 0, [" I_JUMP  I_JUMP\nmore"], [" I_JUMP", " I_JUMP I_JUMP I_JUMP"]),
        create_param("hle", False, 0, [" 3x^2.\nBecause", r"\(3 X^2\)", r"$\boxed{3x^2}$"], ["3x", "3x^2 + 1"]),
        create_param("hle", False, 1, [" B", " (B) 5", "B. 5", "The answer is B."], [" A", "Both", "B or A"]),
        create_param("gsm8k", True, 0, ["2 * 600. The answer is $1200."], ["1200 less 1. The answer is 1199.", "no"]),
        create_param(
            "math", True, 0, [r"So $\boxed{0.5}$", "The final answer is $2/4$. I hope", "It is 1/2"], ["$2$", "?"]
        ),
        create_param(
            "math", False, 1, ["The final answer is $[2, 5]$. I hope"], ["The final answer is $(2,5)$. I hope"]
        ),
        create_param("bbh", False, 0, [" True"], [" False", " True or False"]),
        create_param("bbh", True, 0, ["not False. So the answer is True."], ["True. So the answer is False.", "True"]),
    ],
)
def test_completions_are_scored_by_the_benchmarks_metric(data, name, cot, row, correct, wrong):
    question = load_questions(name, data / name, cot=cot)[row]
    completions = [question.completion, *correct, *wrong]
    found = [rank_answers(question, [completion]) for completion in completions]
    results = [bool(answers) and question.is_equivalent(question.target, answers[0]) for answers in found]
    assert results == [True] * (1 + len(correct)) + [False] * len(wrong)


@needs_extra
@pytest.mark.parametrize(("name", "reasoning"), [("gsm8k", "21 - 15"), ("math", "square root"), ("bbh", "Remember")])
def test_few_shot_examples_contain_reasoning_only_with_cot(data, name, reasoning):
    direct, reasoned = (load_questions(name, data / name, cot=cot, limit=1)[0].prompt for cot in (False, True))
    assert reasoning in reasoned
    assert reasoning not in direct


@needs_extra
def test_votes_merge_equivalent_answers_and_ignore_completions_without_one(data):
    question = load_questions("math", data / "math", cot=True)[0]
    completions = ["?", "?", "?", r"\boxed{3}", r"\boxed{\frac12}", r"\boxed{0.5}", r"\boxed{4}"]
    assert rank_answers(question, completions) == [r"\frac12", "3", "4"]


@needs_extra
def test_a_limit_takes_rows_from_each_bbh_task(data):
    suite = load_benchmark("bbh", data / "bbh", limit=3)
    assert [problem.group for problem in suite.problems] == ["boolean_expressions"] * 2 + ["navigate"]
    assert "only 2 of the 27 tasks" in suite.notes[0]
    assert [question.target for question in load_questions("bbh", data / "bbh", subset="navigate")] == ["No", "Yes"]


@needs_extra
def test_gpqa_shuffles_by_the_seed_alone(data):
    state = random.getstate()
    questions = load_questions("gpqa", data / "gpqa")
    assert random.getstate() == state
    assert all(f"{q.target} {row['Correct Answer']}\n" in q.prompt for q, row in zip(questions, GPQA, strict=True))
    targets = [question.target for question in questions]
    assert len(set(targets)) > 1
    assert [question.target for question in load_questions("gpqa", data / "gpqa", cot=True, limit=5)] == targets[:5]
    assert [question.target for question in load_questions("gpqa", data / "gpqa", seed=1)] != targets


def test_hle_reads_parquet_and_reports_questions_with_images(tmp_path):
    datasets.Dataset.from_list(HLE).to_parquet(tmp_path / "test-00000-of-00001.parquet")
    suite = load_benchmark("hle", tmp_path)
    assert [problem.questions[0].target for problem in suite.problems] == ["$3x^2$", "B"]
    assert suite.notes[0].startswith("1 row dropped: the question has an image")


def load_shifted_and_original(data, shift):
    """Return the grids of a task's first question and its target, with and without `shift`."""
    questions = (load_questions("arc-agi-2", data / "arc-agi-2", shift=each)[0] for each in (shift, None))
    return [(question.prompt + question.target).split("\n\n", 1)[1] for question in questions]


def test_the_color_shift_is_one_permutation(data):
    shifted, plain = load_shifted_and_original(data, "colour")
    mapping = set(zip(plain, shifted, strict=True))
    assert len(mapping) == len(set(plain)) == len(set(shifted))
    assert shifted != plain


def test_the_rotation_shift_rotates_inputs_and_outputs_equally(data):
    shifted, _ = load_shifted_and_original(data, "rotation")
    rotations = [
        "Input:\n88\n18\n28\nOutput:\n2\n1\n\nInput:\n88\n83\n84\nOutput:\n4\n3",
        "Input:\n218\n888\nOutput:\n12\n\nInput:\n888\n438\nOutput:\n34",
        "Input:\n82\n81\n88\nOutput:\n1\n2\n\nInput:\n48\n38\n88\nOutput:\n3\n4",
    ]
    assert shifted in rotations


def test_distractors_replace_background_cells_of_inputs(data):
    shifted, plain = load_shifted_and_original(data, "distractor")
    changes = [(old, new) for old, new in zip(plain, shifted, strict=True) if old != new]
    assert len(changes) == 2 * len(find_grids(plain)) == 4
    [(old, new)] = set(changes)
    assert old == "8"
    assert new not in plain


@pytest.mark.parametrize(
    ("name", "repo", "rows", "target"),
    [
        create_param(
            "arc-agi-2",
            "arc-agi-community/arc-agi-2",
            [{"fewshots": ARC_TASK["train"], "question": ARC_TASK["test"]}],
            "43",
        ),
        create_param("scan", "scan-tasks/scan", [{"commands": "walk", "actions": "I_WALK"}], "I_WALK"),
        create_param("hle", "cais/hle", HLE, "$3x^2$"),
        create_param("math", "HuggingFaceH4/MATH-500", MATH, r"\frac{1}{2}"),
        create_param("gsm8k", "openai/gsm8k", GSM8K, "1,200"),
        create_param("bbh", "SaylorTwift/bbh", [{"input": "not True is", "target": "False"}], "False"),
        create_param("gpqa", "Idavidrein/gpqa", GPQA, "(D)"),
    ],
)
def test_the_hub_is_the_default(monkeypatch, name, repo, rows, target):
    monkeypatch.setattr(datasets, "load_dataset", lambda path, **_: datasets.Dataset.from_list({repo: rows}[path]))
    assert load_questions(name, limit=1)[0].target == target


def test_the_error_for_a_gated_data_set_names_the_login_command(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("gated")

    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    with pytest.raises(DataError, match=r"cannot read cais/hle from the Hub: gated .*hf auth login.*--data"):
        load_benchmark("hle")


@pytest.mark.parametrize(
    ("name", "file", "text", "message"),
    [
        create_param(
            "arc-agi-2", "a.json", json.dumps(ARC_TASK | {"test": [{"input": [[1]]}]}), "'test' needs an output"
        ),
        create_param(
            "arc-agi-2", "a.json", json.dumps(ARC_TASK | {"train": [{"input": [[1], [1, 2]]}]}), "equally long rows"
        ),
        create_param("arc-agi-2", "a.json", "[1]", "expected an object"),
        create_param("scan", "a.txt", "IN: walk OUT: I_WALK\nwalk\n", "a.txt:2: expected a line"),
        create_param("scan", "a.txt", "", "has no row to score"),
        create_param(
            "hle", "a.jsonl", format_json_lines([HLE[1] | {"answer_type": "essay"}]), "a.jsonl:1: answer_type must be"
        ),
        create_param("hle", "a.parquet", "text", "cannot read"),
        create_param("hle", "a.xlsx", "", "unknown file format"),
        create_param("gsm8k", "a.jsonl", format_json_lines([GSM8K[0] | {"answer": "12"}]), "no number after ####"),
        create_param("gsm8k", "a.jsonl", format_json_lines(MATH), "no column 'question'; it has problem, solution"),
        create_param("math", "a.jsonl", format_json_lines([MATH[0] | {"solution": "2"}]), "no answer in"),
        create_param("gpqa", "a.jsonl", format_json_lines([GPQA[0] | {"Question": None}]), "'Question' must be text"),
        create_param("bbh", "a.json", "{}", "named for its task"),
    ],
)
def test_a_malformed_file_reports_the_cause(tmp_path, name, file, text, message):
    with pytest.raises(DataError, match=message):
        load_benchmark(name, write_file(tmp_path / file, text))
