"""Linear layers through oneDNN change no loss or gradient, and are used only in training."""

import pytest
import torch
from torch.testing import assert_close

from peft_rce.modeling import cpu_linear, upstream
from tests.learning import compute_logits, create_rce_model, create_task_batch, train_task

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.mark.parametrize(("model_type", "checkpointing"), [("llama", None), ("qwen2", False), ("llama", True)])
def test_onednn_changes_no_loss_or_gradient(model_type, checkpointing, monkeypatch):
    model, batch = train_task(create_rce_model(model_type), 0, 3).train(), create_task_batch(0, 4)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    calls, results, multiply = [], [], upstream.multiply_with_onednn
    monkeypatch.setattr(upstream, "multiply_with_onednn", lambda *args: calls.append(1) or multiply(*args))
    monkeypatch.setattr(cpu_linear, "_MIN_WEIGHT_ELEMENTS", 0)
    monkeypatch.setattr(cpu_linear, "_MAX_BLOCK_ROWS", 32)
    monkeypatch.setattr(cpu_linear, "_is_onednn_faster", lambda: True)
    for min_hidden_size in (2**30, 0):
        assert not calls
        monkeypatch.setattr(cpu_linear, "_MIN_HIDDEN_SIZE", min_hidden_size)
        model.zero_grad()
        (loss := model(**batch, use_cache=False).loss).backward()
        results.append((loss, [weight.grad for weight in model.parameters() if weight.requires_grad]))
    assert calls
    assert_close(*results, atol=1e-5, rtol=1e-4)
    compute_logits(model.eval(), batch["input_ids"])
    calls.clear()
    compute_logits(model, batch["input_ids"])
    assert not calls
