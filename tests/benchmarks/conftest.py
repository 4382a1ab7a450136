import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import RCEConfig
from tests.benchmarks.files import write_benchmarks
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), num_hidden_layers=2, max_position_embeddings=4096)


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    """One random concept that is always on."""
    directory, config = tmp_path_factory.mktemp("adapter"), RCEConfig(task_type="CAUSAL_LM", init_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(directory)
    return directory
