from types import SimpleNamespace

import pytest
from accelerate.state import AcceleratorState, GradientState
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import RCEConfig
from tests.compatibility.support import compute_adapted_logits
from tests.learning import create_base_model, train_task
from tests.tiny import create_tiny_tokenizer


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """accelerate keeps the precision of the first trainer for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A base model, and an adapter of it after task 0 (`one`) and after tasks 0 and 1 (`two`), with their logits."""
    root = tmp_path_factory.mktemp("saved")
    files = SimpleNamespace(base=root / "base", one=root / "one", two=root / "two", logits={})
    create_base_model().save_pretrained(files.base)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(files.base), RCEConfig(task_type="CAUSAL_LM"))
    for task, path in enumerate((files.one, files.two)):
        files.logits[path] = compute_adapted_logits(train_task(model, task))
        model.save_pretrained(path)
    assert len(model.concepts) == 2
    create_tiny_tokenizer().save_pretrained(files.base)
    return files
