"""Hub ids in commands: pinned commits, stale results and offline mode."""

import pytest
from huggingface_hub import constants, hf_hub_download
from peft import LoraConfig, get_peft_model

from peft_rce.loading import ModelSource
from peft_rce.serving.versions import _hash_tokenizer
from peft_rce.training import TrainingSettings, train
from peft_rce.utils.output import OutputError
from tests.sharing.adapters import read_files
from tests.sharing.hub_server import HubError, Repo
from tests.tiny import create_tiny_model, save_tiny_model

ROWS = [{"prompt": "sky", "completion": " blue"}]


@pytest.fixture
def publish(hub, tmp_path):
    """Publish "org/base" and "org/lora", and return a function that commits other weights to one of them."""

    def publish(repo_id, seed):
        directory = tmp_path / "published" / repo_id
        if repo_id == "org/base":
            save_tiny_model(directory, seed=seed, num_hidden_layers=1)
        else:
            model = get_peft_model(
                create_tiny_model(num_hidden_layers=1), LoraConfig(task_type="CAUSAL_LM", r=seed + 1)
            )
            model.save_pretrained(directory)
        hub.repos.setdefault(repo_id, Repo(False)).commit_files(read_files(directory))

    publish("org/base", 0)
    publish("org/lora", 0)
    return publish


@pytest.mark.parametrize(("repo_id", "difference"), [("org/base", "model"), ("org/lora", "starting adapter")])
def test_a_result_is_not_reused_after_a_new_commit(publish, tmp_path, repo_id, difference):
    arguments = {"out": tmp_path / "out", "start_from": "org/lora", "settings": TrainingSettings(epochs=1)}
    assert train("org/base", ROWS, **arguments) == train("org/base", ROWS, **arguments)
    publish(repo_id, 1)
    with pytest.raises(OutputError, match=f"differs in: {difference};"):
        train("org/base", ROWS, **arguments)


def test_a_source_loads_the_commit_that_it_resolved(publish):
    source = ModelSource.from_names("org/base", "org/lora")
    publish("org/lora", 1)
    assert source.load_model().peft_config["default"].r == 1


def test_offline_commands_use_the_cache_or_report_that_they_are_offline(publish, run_cli, monkeypatch, tmp_path):
    generate = ("generate", "org/lora", "sky", "--model=org/base", "--max-new-tokens=2")
    hf_hub_download("org/lora", "adapter_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for arguments in (
        generate,
        ("generate", "org/uncached", "sky"),
        ("inspect", "org/uncached"),
        ("combine", "org/uncached", "--out", tmp_path / "out"),
    ):
        error = run_cli(*arguments, status=1).err
        assert "the Hub is offline" in error and "not an adapter" not in error

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    expected = run_cli(*generate).out
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run_cli(*generate).out == expected


def test_status_404_of_a_mirror_is_a_missing_file(publish, monkeypatch):
    monkeypatch.setattr(
        HubError, "__init__", lambda self, status, *_, **__: vars(self).update(status=status, headers={})
    )
    assert ModelSource.from_names("org/base").base.find_file("tokenizer.model") is None


def test_server_identifies_a_cached_tokenizer_offline(publish, monkeypatch):
    (source := ModelSource.from_names("org/base")).load_tokenizer()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert _hash_tokenizer(source)
