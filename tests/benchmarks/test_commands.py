"""`eval --benchmark`, `lm-eval` and the paper's recipe, as a user runs them."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_rce.cli.benchmark import BenchmarkName, ShiftName
from peft_rce.evaluation.benchmarks import BENCHMARKS, Decoding, load_benchmark, run_benchmark
from tests.benchmarks.files import format_json_lines, needs_extra, write_file
from tests.benchmarks.test_suites import create_param

COUNTS = {"arc-agi-2": 1, "math": 2, "bbh": 3, "gpqa": 3, "hle": 2, "gsm8k": 2, "scan": 2}


def test_the_option_choices_match_the_registry():
    assert list(get_args(BenchmarkName)) == list(BENCHMARKS)
    assert get_args(ShiftName) == BENCHMARKS["arc-agi-2"].shifts


@pytest.mark.parametrize("name", [create_param(name) for name in BENCHMARKS])
def test_every_benchmark_prints_the_same_json(run_cli, adapter, data, name):
    options = ["--benchmark", name, "--data", data / name, "--limit", 3, "--max-new-tokens", 2, "--json"]
    report = json.loads(run_cli("eval", adapter, *options).out)
    assert report["count"] == len(report["rows"]) == COUNTS[name]
    assert report["accuracy"] == sum(row["correct"] for row in report["rows"]) / report["count"]
    assert all(isinstance(row["prediction"], str) and row["target"] and row["replies"] for row in report["rows"])


def test_the_adapter_is_applied_during_scoring(run_cli, adapter, base, data):
    options = ["--benchmark=scan", "--data", data / "scan", "--max-new-tokens=8", "--json"]
    adapter_rows, base_rows = (json.loads(run_cli("eval", target, *options).out)["rows"] for target in (adapter, base))
    assert [row["replies"] for row in adapter_rows] != [row["replies"] for row in base_rows]


def test_long_prompts_are_reported(run_cli, base, data):
    printed = run_cli(
        "eval", base, "--benchmark=arc-agi-2", "--data", data / "arc-agi-2", "--max-length=9", "--shift=colour"
    )
    assert printed.out == "arc-agi-2: 0.0% (0 of 1; 1 too long for the context)\n"
    assert "warning: 1 row counted as wrong: too long for a context of 9 tokens" in printed.err


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("", 2, "give --data or --benchmark"),
        ("--benchmark=mmlu", 2, "arc-agi-2"),
        ("--data=scan --seed=0", 2, "needs --benchmark"),
        ("--benchmark=scan --prompt-column=a", 2, "has its own columns"),
        ("--benchmark=scan --shift=colour", 1, "scan has no shift 'colour'"),
        ("--benchmark=hle --split=train", 1, "hle has no split 'train'; it has test"),
        ("--benchmark=scan --temperature=0", 1, "`temperature` must be a positive number"),
        ("--benchmark=scan --data=scan/lenght", 1, "no such file or directory: scan/lenght"),
        ("--benchmark=scan --data=scan --subset=simple", 1, "has no tasks_test_simple.txt"),
        ("--benchmark=hle --data=.", 1, "contains several"),
        ("--benchmark=arc-agi-2 --data=scan", 1, "has no ARC tasks"),
        pytest.param("--benchmark=bbh --subset=chess", 1, "bbh has no task 'chess'", marks=needs_extra),
        pytest.param("--benchmark=gpqa --data=gpqa --samples=4", 1, "nothing to sample", marks=needs_extra),
    ],
)
def test_invalid_options_fail_before_the_model_loads(run_cli, data, monkeypatch, options, status, message):
    monkeypatch.chdir(data)
    assert message in run_cli("eval", "./no-such-model", *options.split(), status=status).err


def test_only_some_benchmarks_need_the_extra(run_cli, base, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.setitem(sys.modules, "math_verify", None)
    hint = "needs lm-eval and math-verify: in peft_rce's directory, run pip install '.[eval]'\n"
    assert run_cli("eval", base, "--benchmark=math", status=1).err == f"error: the benchmark math {hint}"
    assert run_cli("lm-eval", "--tasks=gsm8k", status=1).err == f"error: this command {hint}"
    for name in ("arc-agi-2", "hle", "scan"):
        assert run_cli("eval", base, "--benchmark", name, "--data", data / name, "--max-new-tokens=1").out.startswith(
            name
        )


@needs_extra
def test_lm_eval_loads_an_adapter_and_agrees_with_run_benchmark(run_cli, adapter, base, data, tmp_path, monkeypatch):
    import datasets
    import lm_eval.tasks

    suite = load_benchmark("gpqa", data / "gpqa")
    questions = [problem.questions[0] for problem in suite.problems]
    rows = write_file(
        tmp_path / "rows.jsonl", format_json_lines({"prompt": q.prompt, "target": q.target} for q in questions)
    )
    task = {"task": "ours", "dataset_path": "json", "dataset_kwargs": {"data_files": str(rows)}, "test_split": "train"}
    task |= {"doc_to_text": "prompt", "doc_to_target": "target", "output_type": "multiple_choice"}
    task |= {"doc_to_choice": ["(A)", "(B)", "(C)", "(D)"], "metric_list": [{"metric": "acc"}]}
    write_file(tmp_path / "tasks/ours.yaml", json.dumps(task))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Indexing lm-eval's own tasks takes longer than all these tests.
    manager = lm_eval.tasks.TaskManager(include_path=tmp_path / "tasks", include_defaults=False)
    monkeypatch.setattr(lm_eval.tasks.TaskManager, "__init__", lambda self, **_: vars(self).update(vars(manager)))
    options = f"--tasks ours --device cpu --batch_size 4 --log_samples --output_path {tmp_path}/out".split()
    run_cli("lm-eval", "--model", "hf", "--model_args", f"pretrained={base},peft={adapter}", *options)

    [log] = tmp_path.glob("out/*/samples_ours_*.jsonl")
    harness_scores = [
        [float(score) for score, _ in json.loads(line)["filtered_resps"]] for line in log.read_text().splitlines()
    ]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    scores = run_benchmark(model, AutoTokenizer.from_pretrained(base), suite, Decoding())
    assert [row.prediction for row in scores.rows] == [f"({'ABCD'[row.index(max(row))]})" for row in harness_scores]


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return import_module("paper_recipe")


@needs_extra
def test_the_recipe_fills_three_tables_and_resumes(recipe, base, data, tmp_path, monkeypatch):
    options = f"{base} --out {tmp_path}/run --benchmarks arc-agi-2 math --curriculum arc-agi-2 scan --limit 1".split()
    options += ["--steps=3", "--grpo-steps=1", "--samples=2", "--max-new-tokens=2"]
    options += [f"--data={name}={data / name}" for name in BENCHMARKS]
    recipe.main(options)
    report = (tmp_path / "run/tables.md").read_text()
    assert [report.count(f"| {method}") for method in recipe.METHODS] == [2, 3, 2, 3, 3]
    assert "| Base | 1.00 | 0.0 (0/1) |" in report
    flops = {m: json.loads((tmp_path / f"run/scores/{m}.math.json").read_text())["flops"] for m in recipe.METHODS}
    assert flops["SC"] == pytest.approx(2 * flops["CoT"], rel=0.01)

    monkeypatch.setattr(recipe.ModelSource, "load_model", lambda _: pytest.fail("a finished run loaded a model"))
    recipe.main(options)
    with pytest.raises(SystemExit, match="contains a run with another steps"):
        recipe.main([*options, "--steps=4"])
    with pytest.raises(SystemExit, match="arc-agi-2 would be trained on what is scored"):
        recipe.main([*options, f"--out={tmp_path}/leak", f"--data=arc-agi-2={data}/arc-agi-2/data/evaluation"])


def test_the_recipe_rewards_and_compares_by_the_benchmark(recipe, data):
    question = load_benchmark("scan", data / "scan").problems[1].questions[0]
    reward, retention = import_module("paper_training").compute_reward, import_module("paper_tables").format_retention
    assert [reward(question, completion) for completion in (" I_WALK IN: run", " I_RUN", "")] == [1, 0, 0]
    assert [retention({"accuracy": 0.1}, {"accuracy": plain}) for plain in (0.4, 0)] == ["25.0", "undefined"]
