"""Splitting prompt tokens off, and running a shared prefix once, change no gradient."""

import pytest
import torch
from torch.testing import assert_close

from peft_rce.data import Collator, encode_rows
from peft_rce.modeling import token_split
from peft_rce.modeling.training_step import TrainingStep, compute_loss
from tests.learning import create_rce_model, create_task_batch, train_task
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer


def get_gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("model_type", "checkpointing"),
    [("llama", None), ("llama", True), ("llama", False), ("gpt2", None), ("mixtral", None)],
)
def test_split_changes_no_loss_or_gradient(model_type, checkpointing, monkeypatch):
    model, batch = train_task(create_rce_model(model_type), 0, 3), create_task_batch(0, 4)
    padding = {"input_ids": 1, "labels": -100, "attention_mask": 0}
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch = {name: torch.nn.functional.pad(tensor, (0, 4), value=padding[name]) for name, tensor in batch.items()}
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    token_counts, results = [], []
    activation = next(module for module in model.modules() if type(module).__name__.endswith("Activation"))
    activation.register_forward_pre_hook(lambda _, args: token_counts.append(args[0].shape[:-1].numel()))
    for min_elements in (2**30, 0):
        monkeypatch.setattr(token_split, "_MIN_CPU_ELEMENTS", min_elements)
        model.zero_grad()
        (loss := model(**batch, use_cache=False).loss).backward()
        results.append((loss, [weight.grad for weight in model.parameters() if weight.requires_grad]))
    assert_close(*results, atol=1e-5, rtol=1e-4)
    assert model_type == "mixtral" or batch["attention_mask"].sum() in token_counts
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_shared_prefix_changes_no_loss_or_gradient(cache_bytes):
    tokenizer, model = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE), create_rce_model()
    model.concepts.use_tokenizer(tokenizer)
    system = {"role": "system", "content": "The cat and the dog walk north, south, east and west."}
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": "red"}] for q in ("one", "two three")]
    examples = list(encode_rows([{"messages": [system, *turn]} for turn in turns], tokenizer))
    batch = Collator(tokenizer)(examples)
    train_task(model, 0, 3).train()
    step = TrainingStep(model.concepts.adapter.engine, model.concepts.runner, examples, cache_bytes, is_sharded=False)
    with step.prepare_batch(batch) as (inputs, labels):
        loss = compute_loss(model(**inputs), labels)
    assert inputs["input_ids"].shape[1] < batch["input_ids"].shape[1] - 16
    expected = model(**batch).loss
    assert_close((loss, get_gradients(model, loss)), (expected, get_gradients(model, expected)), atol=1e-4, rtol=1e-3)
