"""The command and the example, as a user runs them."""

import json
import runpy
from pathlib import Path

import pytest
from peft import get_peft_model

from peft_rce import RCEConfig
from tests.crystallization.support import TOKENIZER, create_rows, load_lora, measure_accuracy, train_task


@pytest.fixture
def run_cli(run_cli, trained):
    files = {
        "colors": create_rows("colors"),
        "directions": create_rows("directions"),
        "both": create_rows("colors") + create_rows("directions"),
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def crystallize(*arguments, adapter=trained.directory / "library", status=0):
        quick = [
            "--set=epsilon=1000",
            "--set=max_kl=0.5",
            "--set=max_tokens=600",
            "--set=epochs=0.25",
            f"--model={trained.directory / 'base'}",
        ]
        return run_cli("crystallize", adapter, "--out=out", *quick, *arguments, status=status)

    return crystallize


def test_into_with_replay(trained, run_cli):
    printed = run_cli(
        "--data=directions.jsonl", "--replay=colors.jsonl", "--into", trained.directory / "colors", "--json"
    )
    assert json.loads(printed.out) == json.loads(Path("out/crystallization.json").read_text())
    assert measure_accuracy(load_lora("out"), "colors") > 0.9 and measure_accuracy(load_lora("out"), "directions") > 0.9
    assert "already contains" in run_cli("--data=directions.jsonl", status=1).err


def test_concepts_on_top_of_a_lora(trained, run_cli):
    underlying = trained.directory / "colors"
    with pytest.warns(UserWarning, match="second time|Already found"):
        model = get_peft_model(load_lora(underlying), RCEConfig(task_type="CAUSAL_LM"))
    train_task(model, "directions").save_pretrained("top")
    run_cli("--data=directions.jsonl", "--replay=colors.jsonl", "--on", underlying, adapter="top")
    assert measure_accuracy(load_lora("out"), "colors") > 0.9 and measure_accuracy(load_lora("out"), "directions") > 0.9


def test_a_lossy_result_is_saved_only_when_asked_for(run_cli):
    printed = run_cli("--data=both.jsonl", "--set=max_rank=1", status=1)
    assert "Lossy: concept" in printed.out and "--per-concept" in printed.err and not Path("out").exists()
    run_cli("--data=both.jsonl", "--set=max_rank=1", "--allow-lossy")
    assert "Lossy: concept" in Path("out/README.md").read_text()


def test_one_lora_per_concept(trained, run_cli):
    run_cli("--data=both.jsonl", "--per-concept")
    assert measure_accuracy(load_lora(f"out/{trained.colors}"), "colors") > 0.9
    assert measure_accuracy(load_lora(f"out/{trained.directions}"), "directions") > 0.9


def test_errors_are_one_line(trained, run_cli):
    errors = {
        "--replay=absent.jsonl": "no such file: absent.jsonl",
        f"--into={trained.directory / 'library'}": "is not a LoRA: its type is RCE",
        f"--into={trained.directory / 'base'}": "is not an adapter",
        "--set=rank=4": "epochs, epsilon",
        "--set=epochs=many": "`epochs` must be a number",
        "--concept=nothing": "error: unknown concept 'nothing'",
    }
    for argument, message in errors.items():
        [line] = run_cli("--data=directions.jsonl", argument, status=1).err.splitlines()
        assert message in line


def test_the_example_runs(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["-", f"--model={trained.directory / 'base'}", "--rows=128", f"--out={tmp_path}"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "crystallize.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1].startswith("merged into the weights")
    assert len(json.loads((tmp_path / "both" / "crystallization.json").read_text())["replay"]["rows"]) > 1


def test_facts_are_counted_in_the_report_and_on_the_terminal(model, run_cli):
    model.add_facts([{"id": "private id", "prompt": "The cat and the dog", "completion": " walk"}], TOKENIZER)
    model.save_pretrained("with_fact")
    printed = run_cli("--data=directions.jsonl", "--json", adapter="with_fact")
    [note] = [note for note in json.loads(printed.out)["notes"] if note.startswith("1 fact is left out")]
    card = Path("out/README.md").read_text()
    assert note in printed.err and note in card and "private id" not in card
