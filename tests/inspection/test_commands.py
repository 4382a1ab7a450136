import gzip
import json
import shutil
from dataclasses import replace

import pytest

from peft_rce.inspection import read_stream_results, render_accuracy_svg
from peft_rce.sharing.updates import AdapterUpdate
from tests.inspection.libraries import MARKUP, create_rows


def test_inspect_needs_no_base_model(run_cli, workspace, tmp_path):
    config = shutil.copytree(workspace / "adapter", tmp_path / "copy") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone/base\x1b[2J"}))
    report = json.loads(run_cli("inspect", "copy", "--json", "--html", "page.html").out)
    assert [concept["name"] for concept in report["concepts"]] == [MARKUP, None]
    assert (report["steps"], report["events"][-1]["size"], report["activity"]) == (60, 2, None)
    table, page = run_cli("inspect", "copy").out, (tmp_path / "page.html").read_text(encoding="utf-8")
    assert MARKUP in table
    assert r"2 concepts for base\x1b[2J" in table
    assert all(concept["id"] in table and concept["id"] in page for concept in report["concepts"])


def test_each_file_is_a_task(run_cli, workspace, tmp_path):
    (tmp_path / "odd.csv").write_text("question,answer\n red \x1b[2J blue:, red\n")
    files = [workspace / "tasks" / "colors" / "test.jsonl", workspace / "tasks" / "numbers" / "test.jsonl", "odd.csv"]
    arguments = ["inspect", workspace / "adapter", "--limit=5", *(f"--data={file}" for file in files)]
    tasks = json.loads(run_cli(*arguments, "--json").out)["activity"]["tasks"]
    assert [(task["name"], task["rows"]) for task in tasks] == [("colors", 5), ("numbers", 5), ("odd", 1)]
    table = run_cli(*arguments, "--html=page.html").out
    assert "top example" in table
    assert "\x1b" not in table
    assert str(workspace) not in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_gzipped_split_is_named_after_its_directory(run_cli, workspace, tmp_path):
    (tmp_path / "banking").mkdir()
    (tmp_path / "banking" / "test.csv.gz").write_bytes(gzip.compress(b"prompt,completion\nred:, red\n"))
    report = json.loads(run_cli("inspect", workspace / "adapter", "--json", "--data=banking/test.csv.gz").out)
    assert [task["name"] for task in report["activity"]["tasks"]] == ["banking"]


def test_files_with_the_same_task_name_keep_their_paths(run_cli, workspace, monkeypatch):
    monkeypatch.chdir(workspace / "tasks")
    files = ["colors/train.jsonl", "colors/test.jsonl"]
    printed = run_cli("inspect", workspace / "adapter", "--json", "--limit=1", *(f"--data={file}" for file in files))
    assert [task["name"] for task in json.loads(printed.out)["activity"]["tasks"]] == files


def test_the_plot_of_a_stream_matches_its_json(run_cli, workspace, tmp_path):
    printed = run_cli(
        "stream",
        workspace / "tasks",
        "--model",
        workspace / "base",
        "--baseline=lora",
        "--order=colors",
        "--json",
        "--plot=m.svg",
    )
    (tmp_path / "saved.json").write_text(printed.out)
    results = read_stream_results(tmp_path / "saved.json")
    assert list(results) == ["rce", "lora"]
    assert (tmp_path / "m.svg").read_text(encoding="utf-8") == render_accuracy_svg(results)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect ./gone", "no such directory"),
        ("inspect {workspace}/base", "it has no adapter_config.json"),
        ("inspect lora", "its type is LORA"),
        ("inspect cut --html page.html", "cannot read adapter_model.safetensors"),
        ("inspect {workspace}/adapter --data gone.jsonl", "no such file: gone.jsonl"),
        ("inspect {workspace}/adapter --data a.csv --data ./a.csv", "names a.csv twice"),
        ("inspect {workspace}/adapter --html mine.svg", "mine.svg exists and was not drawn by peft_rce"),
        ("inspect {workspace}/adapter --html mine.svg/page.html", "mine.svg is a file"),
        ("inspect {workspace}/adapter --html cut", "cut is not a file"),
        ("stream {workspace}/tasks --model ./gone --plot mine.svg", "mine.svg exists and was not drawn by peft_rce"),
        ("stream {workspace}/tasks --model ./gone --plot matrix.png", "must end in .svg"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(run_cli, workspace, tmp_path, command, message):
    (tmp_path / "mine.svg").write_text("mine")
    (shutil.copytree(workspace / "adapter", tmp_path / "cut") / "adapter_model.safetensors").write_bytes(b"cut")
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    printed = run_cli(*(word.format(workspace=workspace) for word in command.split()), status=1)
    (line,) = printed.err.splitlines()
    assert (printed.out, message in line) == ("", True), line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "lora", "mine.svg"]
    assert (tmp_path / "mine.svg").read_text() == "mine"


def test_classifier_and_prompt_edit_are_shown(run_cli, workspace, tmp_path):
    update = AdapterUpdate.from_name(workspace / "adapter")
    concept = update.library.concepts[0]
    assert concept.label_count == 5
    update.replace_library(update.library.update_concept(replace(concept, edits_prompt=True))).save_adapter("copy")
    report = json.loads(run_cli("inspect", "copy", "--json", "--html=page.html").out)["concepts"][0]
    assert (report["label_count"], report["edits_prompt"]) == (5, True)
    explained = run_cli("explain", "copy", create_rows("colors", 1)[0]["prompt"]).out
    for text in (run_cli("inspect", "copy").out, explained, (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert "classifier of 5 labels" in text
        assert "edits its prompt" in text
    assert "| 5 labels | yes |" in (tmp_path / "copy" / "README.md").read_text(encoding="utf-8")
