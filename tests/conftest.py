import gc
import os

import pytest
import torch
from huggingface_hub import constants

from peft_rce.cli import main

# Tiny models run faster on one thread, and give the same numbers for any number of cores.
torch.set_num_threads(1)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# TRL's trainers otherwise send a request to the Hub. Subprocesses read the variable, and this process the constant.
os.environ["HF_HUB_DISABLE_TELEMETRY"], constants.HF_HUB_DISABLE_TELEMETRY = "1", True
# No test downloads a model. Those of the sentence encoder create a tiny one.
os.environ["PEFT_RCE_ENCODER"] = "none"


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which every `Trainer.train` would spend 0.5 s on."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _freeze_surviving_objects():
    """Also exclude what earlier test files have imported, compiled and cached."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Extension modules report frozen objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command line in an empty directory and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured

    return run_cli
