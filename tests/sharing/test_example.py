import runpy
from pathlib import Path

from tests.learning import create_base_model
from tests.sharing.hub_server import TOKEN
from tests.tiny import create_tiny_tokenizer


def test_the_example_runs(hub, tmp_path, monkeypatch, capsys):
    create_base_model().save_pretrained(tmp_path / "base")
    create_tiny_tokenizer().save_pretrained(tmp_path / "base")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("sys.argv", ["share.py", f"--model={tmp_path / 'base'}", "--rows=48", "--push=ada/tasks"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "share.py"), run_name="__main__")
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("from the Hub") and last.endswith(", flights)")
    assert hub.repos["ada/tasks"].private
