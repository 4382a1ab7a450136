"""A sample of `examples/benchmarks/architectures.py`, and the logit scaling of models that configure it differently."""

import pytest
import torch
from peft import get_peft_model
from transformers import MusicgenDecoderConfig, MusicgenForCausalLM, StaticCache

from examples.benchmarks.architectures import (
    PROMPT_LENGTH,
    check_architecture,
    create_batch,
    create_config,
    create_model,
    measure_crystallization,
    train_model,
)
from peft_rce import RCEConfig


@pytest.mark.parametrize("model_type", ["gemma4_text", "minimax", "recurrent_gemma"])
def test_architecture_trains_and_decodes_with_a_cache(model_type):
    outcome, reason = check_architecture(model_type)

    assert outcome == "passed", reason


@pytest.mark.parametrize(
    "model_type", ["bart", "bert", "bert-generation", "blt", "dory", "gemma3n_text", "gemma4_assistant", "git", "rwkv"]
)
def test_unsupported_architecture_is_rejected_by_name(model_type):
    model = create_model(model_type)

    with pytest.raises(ValueError, match=f"does not support {type(model).__name__}"):
        get_peft_model(model, RCEConfig(task_type="CAUSAL_LM"))


def test_decoder_of_audio_is_rejected():
    model = MusicgenForCausalLM(create_config(MusicgenDecoderConfig))

    with pytest.raises(ValueError, match="does not support MusicgenForCausalLM: it predicts several codebooks"):
        get_peft_model(model, RCEConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("hyperclovax", {"logits_scaling": 4.0}),
        ("falcon_h1", {"lm_head_multiplier": 0.25}),
        ("minicpm3", {"dim_model_base": 16}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("recurrent_gemma", {"logits_soft_cap": 0.5}),
    ],
)
@torch.no_grad()
def test_lm_head_reproduces_scaled_and_capped_logits(model_type, fields):
    base_model, input_ids = create_model(model_type, **fields), create_batch()["input_ids"][:1]
    expected = base_model(input_ids=input_ids, use_cache=False).logits.log_softmax(-1)
    hidden_states = base_model.model(input_ids=input_ids, use_cache=False)[0]

    head = get_peft_model(base_model, RCEConfig(task_type="CAUSAL_LM")).concepts.runner.get_lm_head()

    torch.testing.assert_close(head.compute_log_probs(hidden_states), expected, atol=1e-4, rtol=0)
    assert (base_model.lm_head(hidden_states).log_softmax(-1) - expected).abs().max() > 0.01


def create_trained_model(model_type):
    model = get_peft_model(create_model(model_type), RCEConfig(task_type="CAUSAL_LM", r=4))
    train_model(model, create_batch())
    assert len(model.concepts) == 1
    return model


def test_model_with_shared_kv_layers_crystallizes():
    model, base_model = create_trained_model("gemma4_text"), create_model("gemma4_text")

    assert measure_crystallization(model, base_model, create_batch()) < 0.9


def test_mamba_cache_is_reusable_in_a_second_generate_call():
    model = create_trained_model("mamba")
    options = {"max_new_tokens": 1, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    first = model.generate(create_batch()["input_ids"][:, :PROMPT_LENGTH], **options)

    logits = model.generate(first.sequences, cache=first.cache, **options).logits

    expected = model.generate(first.sequences, use_cache=False, **options).logits
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_cropped_static_cache_matches_an_uncached_pass():
    model, input_ids = create_trained_model("llama"), create_batch()["input_ids"]
    cache = StaticCache(config=model.config, max_cache_len=16)

    with torch.no_grad():
        expected = model(input_ids=input_ids, cache=cache, use_cache=True).logits[:, -3:]
        cache.crop(-3)
        logits = model(input_ids=input_ids[:, -3:], cache=cache, use_cache=True).logits

    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
