"""Fails when PEFT, transformers, TRL or torch moves a private name that the tuner depends on."""

import inspect
import pickle

import pytest
import torch
from peft import PeftModel, PeftType
from peft.tuners.lora import LoraModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn
from torch.distributed.fsdp import FlatParameter
from transformers import trainer
from trl import DPOTrainer, GRPOTrainer

from peft_rce import RCELayer, RCEModel
from peft_rce.integrations.trainer import EvolutionCallback
from peft_rce.modeling import upstream
from peft_rce.tuner import adapter as adapter_module
from peft_rce.tuner.adapter import Adapter
from tests.compatibility.support import get_library_state, load_adapter
from tests.learning import create_optimizer, create_rce_model


def test_the_peft_type_is_a_full_member_of_the_enum():
    member = upstream.register_peft_type("RCE")
    assert member is PeftType.RCE is PeftType["RCE"] is PeftType("RCE") is pickle.loads(pickle.dumps(member))
    assert list(PeftType).count(member) == 1
    assert (member.name, member.value) == ("RCE", "RCE")
    assert vars(member).keys() | {"__objclass__"} >= vars(PeftType.LORA).keys()


def test_every_trainer_gets_the_callback_once():
    assert trainer.DEFAULT_CALLBACKS.count(EvolutionCallback) == 1
    assert "DEFAULT_CALLBACKS" in inspect.getsource(trainer.Trainer.__init__)


def test_optimizers_save_and_load_through_the_hooks():
    optimizer = create_optimizer(create_rce_model())
    reference = torch.optim.AdamW(nn.Linear(1, 1).parameters()).state_dict()["param_groups"][0].keys()
    (added,) = (state := optimizer.state_dict())["param_groups"][0].keys() - reference
    optimizer.load_state_dict(state)
    assert added not in optimizer.param_groups[0]


@pytest.mark.parametrize("kind", [DPOTrainer, GRPOTrainer])
def test_trl_names_its_reference_adapter_as_expected(kind):
    assert f'add_adapter("{upstream.REFERENCE_ADAPTER}"' in inspect.getsource(kind.__init__)


def test_the_hooks_of_a_module_are_counted():
    module = nn.Linear(1, 1)
    with module.register_forward_pre_hook(print), module.register_forward_pre_hook(print, with_kwargs=True):
        with module.register_forward_hook(print):
            assert upstream.count_forward_hooks(module) == (2, 1)
        assert upstream.count_forward_hooks(module) == (2, 0)


def test_a_replica_of_data_parallel_is_detected():
    module = nn.Linear(1, 1)
    assert upstream.is_data_parallel_replica(module._replicate_for_data_parallel())
    assert not upstream.is_data_parallel_replica(module)


def test_a_view_of_fsdp1s_flat_parameter_is_detected():
    assert upstream.is_flattened_by_fsdp1(FlatParameter(torch.zeros(4))[:2])
    assert not upstream.is_flattened_by_fsdp1(nn.Parameter(torch.zeros(4))[:2])


@pytest.mark.parametrize(
    ("subclass", "bases", "names"),
    [
        (
            RCEModel,
            (BaseTuner, LoraModel),
            "_enable_peft_forward_hooks _prepare_adapter_config _prepare_model _check_target_module_exists "
            "_create_and_replace _replace_module _cast_adapter_dtype _check_merge_allowed _get_adapter_state_dict "
            "_remove_adapter_name_from_key _remap_adapter_state_dict_for_load",
        ),
        (RCELayer, (BaseTunerLayer,), "_move_adapter_to_device_of_base_layer"),
        (Adapter, (nn.Module,), "_apply _save_to_state_dict _load_from_state_dict"),
    ],
    ids=["model", "layer", "adapter"],
)
def test_each_private_override_still_overrides_something(subclass, bases, names):
    assert [name for name in names.split() if name not in vars(subclass)] == []
    assert [name for name in names.split() if not any(hasattr(base, name) for base in bases)] == []


def test_the_attribute_lookups_of_an_fsdp_checkpoint_serialize_the_library_once(saved, monkeypatch):
    model, calls, serialize = load_adapter(saved.two), [], adapter_module.serialize_library
    monkeypatch.setattr(adapter_module, "serialize_library", lambda saved: calls.append(saved) or serialize(saved))
    expected = {name: tensor.dtype for name, tensor in get_library_state(model).items()}

    assert {name: getattr(model.concepts.adapter, name).dtype for name in expected} == expected
    assert len(calls) == 1


def test_peft_still_passes_adapter_names_to_the_tuner():
    assert "self.base_model._enable_peft_forward_hooks" in inspect.getsource(PeftModel)
