"""Unsupported setups. Those that need GPUs or DeepSpeed are mocked by the attributes that they set."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers.training_args import OptimizerNames

from peft_rce import SetupError
from tests.compatibility.support import PROBE_IDS, compute_adapted_logits, create_batches, create_trainer, load_adapter
from tests.learning import create_optimizer, create_task_batch, train_task


@pytest.fixture
def model(saved):
    """A model whose logits must be unchanged after each rejection."""
    model = load_adapter(saved.one, is_trainable=True)
    yield model
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.one])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"distributed_type": DistributedType.DEEPSPEED}, "under DeepSpeed"),
        ({"fsdp_plugin": SimpleNamespace(fsdp_version=1)}, "under FSDP1"),
        ({"parallelism_config": SimpleNamespace(cp_enabled=True, sp_enabled=False)}, "split over processes"),
        ({"parallelism_config": SimpleNamespace(cp_enabled=False, sp_enabled=True)}, "split over processes"),
    ],
)
def test_an_unsupported_accelerator_state_is_rejected_at_the_first_pass(model, state, message):
    Accelerator(cpu=True)
    for shared in (AcceleratorState, PartialState):
        shared._shared_state.update(state)
    with pytest.raises(SetupError, match=message):
        model.train()(**create_task_batch(1, 2))


def test_weights_partitioned_by_deepspeed_are_rejected(model):
    for weight in model.parameters():
        weight.ds_id = 0
    with pytest.raises(SetupError, match="under DeepSpeed"):
        train_task(model, 1, 1)


def test_data_parallel_is_rejected_in_training_only(model):
    backbone = model.train().get_decoder()
    replica = backbone._replicate_for_data_parallel()
    with pytest.raises(SetupError, match="under DataParallel"):
        replica(PROBE_IDS)
    model.eval()
    assert torch.equal(replica(PROBE_IDS)[0], backbone(PROBE_IDS)[0])


@pytest.mark.parametrize("name", [OptimizerNames.LOMO, OptimizerNames.GALORE_ADAMW_LAYERWISE])
def test_an_optimizer_that_steps_during_backward_is_rejected(model, tmp_path, name):
    trainer = create_trainer(model, create_batches(2), tmp_path, extras={"optimizers": (create_optimizer(model), None)})
    trainer.args.optim = name
    with pytest.raises(SetupError, match="during backward"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_layer_called_outside_its_model_raises_an_error(model):
    with pytest.raises(RuntimeError, match="outside its model's forward"):
        model.get_decoder().layers[3](torch.zeros(1, 2, 32))


def test_the_summary_reports_a_missing_optimizer_step(model):
    model.train()(**create_task_batch(1, 8)).loss.backward()
    assert "no optimizer step has followed" in model.concepts.summary()
