"""Stock PEFT loads a crystal onto composite checkpoints, and onto architectures whose LoRA targets it restricts."""

import pytest
import torch
from peft import PeftModel, get_peft_model
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from examples.benchmarks.architectures import check_architecture, create_config
from peft_rce import RCEConfig, crystallize
from peft_rce.crystallization import CrystalSettings
from peft_rce.crystallization.existing import load_saved_lora
from tests.crystallization.support import TOKENIZER, compute_log_probs, create_rows


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(("model_type", "text_directory"), [("qwen3_5", "text_model"), ("gemma3", "")])
def test_the_lora_loads_onto_the_composite_model_and_onto_the_causal_lm(model_type, text_directory, tmp_path):
    torch.manual_seed(0)
    composite = AutoModelForImageTextToText.from_config(create_config(CONFIG_MAPPING[model_type]), dtype=torch.float32)
    composite.save_pretrained(tmp_path / "base")
    config = RCEConfig(task_type="CAUSAL_LM", init_weights=False, r=4)
    model, rows = (
        get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config),
        create_rows("colors", 16),
    )
    settings, generic = CrystalSettings(epsilon=None, min_steps=0, epochs=0), [{"text": f"a cat {n}"} for n in range(4)]
    crystal = crystallize(model, rows, TOKENIZER, generic=generic, settings=settings, allow_lossy=True)
    crystal.save_pretrained(tmp_path / "lora")

    assert all(".model.language_model.layers." in key for key in crystal.state_dict())
    held_out = [rows[index] for index in crystal.report.gap.rows]
    teacher = torch.cat(compute_log_probs(model.eval(), held_out))
    for auto_class, subdirectory in ((AutoModelForImageTextToText, ""), (AutoModelForCausalLM, text_directory)):
        lora = PeftModel.from_pretrained(
            auto_class.from_pretrained(tmp_path / "base"), tmp_path / "lora" / subdirectory
        ).eval()
        student = torch.cat(compute_log_probs(lora, held_out))
        assert (teacher.exp() * (teacher - student)).sum(-1).mean().item() == pytest.approx(crystal.report.kl, rel=1e-2)
    base_model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert load_saved_lora(tmp_path / "lora", base_model).lora.keys() == crystal.lora.keys()


@pytest.mark.parametrize("model_type", ["mamba", "gemma3_text", "gemma4_text", "llama4_text", "laguna"])
def test_distillation_fits_a_layer_that_has_no_additive_output_projection(model_type):
    outcome, reason = check_architecture(model_type, crystallizes=True)
    assert outcome == "passed", reason
