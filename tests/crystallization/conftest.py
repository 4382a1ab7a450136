from types import SimpleNamespace

import pytest
from peft import PeftModel, get_peft_model

from peft_rce import RCEConfig, crystallize
from tests.crystallization.support import FAST_SETTINGS, TOKENIZER, create_base, create_rows, train_task


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A saved base and a library of both tasks, with the crystal of the first."""
    directory = tmp_path_factory.mktemp("crystals")
    model = create_base()
    model.save_pretrained(directory / "base")
    TOKENIZER.save_pretrained(directory / "base")
    model.name_or_path = str(directory / "base")
    model = get_peft_model(model, RCEConfig(task_type="CAUSAL_LM"))
    train_task(train_task(model, "colors"), "directions").save_pretrained(directory / "library")
    colors, directions = (concept.id for concept in model.concepts)
    crystal = crystallize(model, create_rows("colors"), TOKENIZER, settings=FAST_SETTINGS)
    crystal.save_pretrained(directory / "colors")
    return SimpleNamespace(directory=directory, colors=colors, directions=directions, crystal=crystal)


@pytest.fixture
def model(trained):
    inner = create_base()
    inner.name_or_path = str(trained.directory / "base")
    return PeftModel.from_pretrained(inner, trained.directory / "library").eval()
