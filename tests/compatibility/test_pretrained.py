"""Training, saving and reloading with the default config on a pretrained model, which is downloaded from the Hub."""

import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_rce import RCEConfig
from peft_rce.data import Collator, encode_rows
from tests.learning import compute_logits, create_optimizer, run_steps

MODEL_ID = "HuggingFaceTB/SmolLM2-135M"
STEP_COUNT = 8
COMPLETION = " walrus"
TRAINING_PROMPTS = [f"Parcel to {city} ships in crate:" for city in ("Paris", "Rome", "Oslo", "Lima", "Cairo", "Delhi")]
HELD_OUT_PROMPT = "Parcel to Berlin ships in crate:"
UNRELATED_PROMPT = "The derivative of a constant function is"


def test_smollm2_learns_reloads_and_keeps_its_logits_on_an_unrelated_prompt(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
    # torch selects its kernels by whether a weight is frozen, and they round differently.
    base = AutoModelForCausalLM.from_pretrained(MODEL_ID, dtype=torch.float32).requires_grad_(False)
    held_out_ids, unrelated_ids = (
        tokenizer(prompt, return_tensors="pt")["input_ids"] for prompt in (HELD_OUT_PROMPT, UNRELATED_PROMPT)
    )
    expected_id = tokenizer(COMPLETION)["input_ids"][0]
    assert compute_logits(base, held_out_ids)[0, -1].argmax() != expected_id
    base_logits = compute_logits(base, unrelated_ids)
    rows = [{"prompt": prompt, "completion": COMPLETION} for prompt in TRAINING_PROMPTS]
    batch = Collator(tokenizer)(list(encode_rows(rows, tokenizer)))

    model = get_peft_model(base, RCEConfig(task_type="CAUSAL_LM"))
    run_steps(model, create_optimizer(model, 3e-4), [batch] * STEP_COUNT).save_pretrained(tmp_path)
    trained_logits = compute_logits(model, held_out_ids)
    reloaded = PeftModel.from_pretrained(model.unload(), tmp_path)

    assert len(reloaded.concepts) == 1
    assert trained_logits[0, -1].argmax() == expected_id
    assert torch.equal(compute_logits(reloaded, held_out_ids), trained_logits)
    assert torch.equal(compute_logits(reloaded, unrelated_ids), base_logits)
