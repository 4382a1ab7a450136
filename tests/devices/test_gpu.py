"""Training, saving and decoding on a CUDA device."""

import pytest
import torch
from peft import PeftModel, get_peft_model

from peft_rce import RCEConfig
from tests.learning import PROMPT_LENGTH, compute_logits, create_base_model, create_optimizer, create_task_batch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def train_on_gpu(model, task, *, shift=0, autocast=False):
    optimizer = create_optimizer(model.train())
    for seed in range(40):
        batch = {name: rows.cuda() for name, rows in create_task_batch(task, 8, seed=seed + 1, shift=shift).items()}
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def compute_accuracy_on_device(model, task, shift=0):
    input_ids = create_task_batch(task, 64, shift=shift)["input_ids"].to(model.device)
    return (
        (compute_logits(model, input_ids)[:, PROMPT_LENGTH - 1].argmax(-1) == input_ids[:, PROMPT_LENGTH])
        .float()
        .mean()
        .item()
    )


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
)
def test_tasks_are_learned_replaced_and_restored_on_another_device(dtype, autocast, tmp_path):
    model = get_peft_model(create_base_model().to("cuda", dtype), RCEConfig(task_type="CAUSAL_LM"))
    for task, shift in ((0, 0), (1, 0), (0, 7)):
        train_on_gpu(model, task, shift=shift, autocast=autocast)
    assert len(model.concepts) == 2
    assert min(compute_accuracy_on_device(model, 0, 7), compute_accuracy_on_device(model, 1)) > 0.95
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(create_base_model(), tmp_path, torch_device="cpu")
    loaded.concepts.rollback()
    assert min(compute_accuracy_on_device(loaded, 0), compute_accuracy_on_device(loaded, 1)) > 0.95


def test_paper_config_trains():
    model = train_on_gpu(get_peft_model(create_base_model().cuda(), RCEConfig.paper(task_type="CAUSAL_LM")), 0)
    input_ids = create_task_batch(0, 4)["input_ids"].cuda()
    assert (compute_logits(model, input_ids) - compute_logits(create_base_model().cuda(), input_ids)).abs().max() > 0.5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_equals_an_uncached_pass(cache):
    """With a static cache on a GPU, `generate` compiles the decode step."""
    model = train_on_gpu(get_peft_model(create_base_model().cuda(), RCEConfig(task_type="CAUSAL_LM")), 0)
    input_ids = create_task_batch(0, 4)["input_ids"].cuda()
    options = {"max_new_tokens": 6, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids[:, :PROMPT_LENGTH], cache_implementation=cache, **options)
    assert torch.equal(output.sequences[:, : PROMPT_LENGTH + 2], input_ids)
    expected = compute_logits(model, output.sequences)[:, PROMPT_LENGTH - 1 : -1]
    torch.testing.assert_close(torch.stack(output.logits, dim=1), expected, atol=2e-2, rtol=0)
