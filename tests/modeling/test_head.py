"""The head skips positions without a label, which changes no output and no gradient."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from peft import get_peft_model
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import ForCausalLMLoss

from peft_rce import RCEConfig
from peft_rce.evolution.runner import LMHead
from peft_rce.evolution.statistics import Column
from peft_rce.modeling.context import get_shift_labels
from peft_rce.modeling.late_logits import LateLogitsOutput
from peft_rce.modeling.losses import find_labeled_indices, restrict_head
from tests.learning import create_base_model, create_rce_model, create_task_batch, train_task

ACCESSORS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "index": lambda output: output[1],
    "slice": lambda output: output[:2][1],
    "get": lambda output: output.get("logits"),
    "tuple": lambda output: output.to_tuple()[1],
    "dict": lambda output: dict(output)["logits"],
    "unpacked": lambda output: {**output}["logits"],
    "values": lambda output: list(output.values())[1],
    "vars": lambda output: vars(output)["logits"],
    "pytree": lambda output: tree_leaves(output)[1],
    "accelerate": lambda output: convert_to_fp32(output).logits,
    "copy": lambda output: copy.copy(output).logits,
    "pickle": lambda output: pickle.loads(pickle.dumps(output)).logits,
}


@pytest.fixture(scope="module")
def model():
    return train_task(create_rce_model(), 0, 4).train()


def run_with_full_head(model, batch):
    """A hook on the head must see every position, so it disables deferred logits."""
    with model.get_output_embeddings().register_forward_hook(lambda *_: None):
        return model(**batch)


@pytest.mark.parametrize("accessor", ACCESSORS)
def test_deferred_logits_equal_the_full_logits_for_every_accessor(model, accessor):
    batch = create_task_batch(0, 8) | {"use_cache": False}
    expected, output = run_with_full_head(model, batch), model(**batch)
    assert (type(output), type(expected) is LateLogitsOutput) == (LateLogitsOutput, False)
    torch.testing.assert_close(output[0], expected.loss)
    assert torch.equal(ACCESSORS[accessor](output), expected.logits)


def test_deferred_logits_have_a_gradient_after_a_first_read_under_no_grad(model):
    batch, weights = create_task_batch(0, 8), [weight for weight in model.parameters() if weight.requires_grad]
    gradients = []
    for output in (model(**batch), run_with_full_head(model, batch)):
        with torch.no_grad():
            assert output.logits.shape[:2] == batch["labels"].shape
        gradients.append(torch.autograd.grad(output.loss + output.logits.square().mean(), weights))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("model_type", ["llama", "granite"])
def test_evolution_measures_the_same_losses_without_rerunning_the_head(model_type, monkeypatch):
    options = {"logits_scaling": 3.0} if model_type == "granite" else {}
    model = train_task(
        get_peft_model(create_base_model(model_type, **options), RCEConfig(task_type="CAUSAL_LM")), 0, 5
    ).train()
    batch, engine = create_task_batch(0, 3), model.concepts.adapter.engine
    run_with_full_head(model, batch).loss.backward()
    monkeypatch.delattr(LMHead, "compute_log_probs")
    with restrict_head(batch["labels"].shape, find_labeled_indices(get_shift_labels(batch))):
        model(batch["input_ids"], shift_labels=get_shift_labels(batch)).logits.sum().backward()
    losses = torch.cat([statistics.values[:, Column.LOSS] for statistics in engine._pending]).tolist()
    assert losses[3:] == pytest.approx(losses[:3], rel=1e-4)


def test_logits_that_are_replaced_stay_replaced(model):
    output = model(**create_task_batch(0, 8))
    output.logits = torch.ones(1)
    assert output["logits"].tolist() == output.logits.tolist() == [1.0]


def test_capped_logits_are_not_deferred():
    model = get_peft_model(create_base_model("gemma2", final_logit_softcapping=0.1), RCEConfig(task_type="CAUSAL_LM"))
    assert train_task(model, 0, 2).train()(**create_task_batch(0, 8)).logits.abs().max() <= 0.1


@pytest.mark.parametrize("autocast", [False, True])
def test_the_sparse_head_gives_the_dense_gradient(autocast):
    model, batch = train_task(create_rce_model(), 0, 4), create_task_batch(0, 8)
    head, seen = model.get_output_embeddings(), []
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.autocast("cpu", enabled=autocast):
        output = model(**batch)
        dense = torch.nn.functional.linear(seen[0], head.weight)
    expected = ForCausalLMLoss(dense, batch["labels"], dense.shape[-1])
    assert torch.equal(output.logits, dense)
    torch.testing.assert_close(output.loss, expected)
    torch.testing.assert_close(torch.autograd.grad(output.loss, seen), torch.autograd.grad(expected, seen))


def test_the_head_runs_at_labeled_positions_only_under_autocast():
    model, batch = train_task(create_rce_model(), 0, 4).train(), create_task_batch(0, 8)
    with torch.autocast("cpu"):
        output = model(**batch)
        expected = model.eval()(**batch).logits
    assert isinstance(output, LateLogitsOutput)
    assert (output.logits.dtype, output.logits.shape) == (expected.dtype, expected.shape)


def test_unload_restores_the_loss_function():
    assert create_rce_model().unload().loss_function is ForCausalLMLoss
