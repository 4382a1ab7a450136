"""Files that were written in format 1, as users have them on disk. Every release must load them.

`expected.safetensors` and `expected_logits.safetensors` contain input ids and every fourth logit of each token.
"""

from pathlib import Path

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from peft_rce import RCEConfig, concepts_of
from tests.compatibility.support import create_batches, create_trainer
from tests.learning import compute_accuracy, compute_logits

DIRECTORY = Path(__file__).with_name("format_1")
CONCEPT_COUNTS = {"adapter": 2, "three_concepts": 3, "paper": 6, "checkpoint-60": 2}


def load_base_model():
    return AutoModelForCausalLM.from_pretrained(DIRECTORY / "base")


def load_expected_logits(name):
    tensors = load_file(DIRECTORY / ("expected.safetensors" if name == "adapter" else "expected_logits.safetensors"))
    return tensors["input_ids"], tensors["logits" if name == "adapter" else name]


def assert_saved_logits(model, name):
    input_ids, expected = load_expected_logits(name)
    assert (compute_logits(load_base_model(), input_ids)[..., ::4] - expected).abs().max() > 0.5
    torch.testing.assert_close(compute_logits(model, input_ids)[..., ::4], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("loader", ["peft", "transformers"])
@pytest.mark.parametrize("name", CONCEPT_COUNTS)
def test_adapter_loads_to_its_saved_logits(name, loader):
    model = load_base_model()
    if loader == "peft":
        model = PeftModel.from_pretrained(model, DIRECTORY / name)
    else:
        model.load_adapter(str(DIRECTORY / name))
    assert_saved_logits(model, name)
    assert len(concepts_of(model)) == CONCEPT_COUNTS[name]


def test_concept_names_are_loaded():
    model = PeftModel.from_pretrained(load_base_model(), DIRECTORY / "adapter")
    assert [concept.name for concept in model.concepts] == ["first", None]


def test_trainer_resumes_from_checkpoint(tmp_path):
    model = get_peft_model(load_base_model(), RCEConfig(task_type="CAUSAL_LM"))
    trainer = create_trainer(model, create_batches(40, 40), tmp_path)
    trainer.train(resume_from_checkpoint=str(DIRECTORY / "checkpoint-60"))
    assert trainer.state.global_step == 80
    assert compute_accuracy(model.eval(), 0) == compute_accuracy(model, 1) == 1
