"""Fails when PEFT, transformers, TRL or torch moves a private name that the tuner depends on."""

import ast
import importlib.metadata
import inspect
import pickle
import re
import sys
import tomllib
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from peft import PeftModel, PeftType
from peft.tuners.lora import LoraModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FlatParameter
from transformers import (
    ContinuousBatchingConfig,
    ContinuousBatchingManager,
    GenerationConfig,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
    TrainerState,
    TrainingArguments,
    trainer,
)
from trl import DPOTrainer, GRPOTrainer, SFTConfig

import peft_rce
from peft_rce import RCELayer, RCEModel
from peft_rce.integrations import TESTED_VERSIONS
from peft_rce.integrations.trainer import EvolutionCallback
from peft_rce.modeling import upstream
from peft_rce.serving.upstream import create_logits_processors
from peft_rce.tuner import adapter as adapter_module
from peft_rce.tuner.adapter import Adapter
from tests.compatibility.support import get_library_state, load_adapter
from tests.learning import (
    compute_accuracy,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    train_task,
)

ROOT = Path(__file__).parents[2]
SERVING_INTERNALS = (
    "transformers.cli",
    "transformers.generation.continuous_batching",
    "transformers.utils.chat_parsing",
)


def run_imports(path):
    """Run the statements with which importing the module at `path` imports other libraries."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            assert "serving" not in ast.unparse(node), path
        elif isinstance(node, ast.Import | ast.ImportFrom) and "transformers" in ast.unparse(node):
            exec(ast.unparse(node), {})


def test_training_works_when_the_internals_of_serving_have_moved(monkeypatch):
    paths = [path for path in (ROOT / "peft_rce").rglob("*.py") if path.parent.name != "serving"]
    # transformers' own lazy imports would be updated together with its internals, so they run first.
    for path in paths:
        run_imports(path)
    create_base_model()
    with monkeypatch.context() as patch:
        patch.delattr(ContinuousBatchingManager, "_build_cache_and_batch_processor")
        for name in [name for name in sys.modules if name.startswith(SERVING_INTERNALS)] + [*SERVING_INTERNALS]:
            patch.setitem(sys.modules, name, None)
        for path in paths:
            run_imports(path)
        accuracy = compute_accuracy(train_task(create_rce_model(), 0), 0)
        with pytest.raises(ModuleNotFoundError):
            exec("from transformers.generation.continuous_batching.requests import RequestState", {})

    assert accuracy > 0.9


def test_only_the_upstream_modules_use_private_names():
    sources = {path: path.read_text(encoding="utf-8") for path in (ROOT / "peft_rce").rglob("*.py")}
    others = [source for path, source in sources.items() if path.name != "upstream.py"]
    defined = re.findall(r"(?:def |class |self\.|^ *)(_[a-z]\w*)", "\n".join(others), re.MULTILINE | re.IGNORECASE)
    used = re.findall(r"[\w)\]]\.(_[a-z]\w*)", "\n".join(others), re.IGNORECASE)
    imported = re.findall(r"^ *from \w.*\b(_[a-z]\w*)", "\n".join(others), re.MULTILINE | re.IGNORECASE)
    named_tuple_methods = {"_asdict", "_fields", "_make", "_replace"}
    assert {*used, *imported} - {*defined, *named_tuple_methods} == set()


def test_the_requirements_are_the_tested_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = {*project["dependencies"], *project["optional-dependencies"]["trl"]}
    assert {package + versions for package, versions in TESTED_VERSIONS.items()} <= requirements


def set_version(monkeypatch, package, version):
    get_version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == package else get_version(name))


@pytest.mark.parametrize(("package", "version"), [("transformers", "5.26.0"), ("transformers", "5.28"), ("peft", "1")])
def test_an_untested_release_is_rejected_unless_the_check_is_skipped(monkeypatch, package, version):
    set_version(monkeypatch, package, version)
    with pytest.raises(ImportError, match=rf"(?s)found {package}=={version}.*pip install '{package}>="):
        peft_rce._import_registration()
    monkeypatch.setenv("PEFT_RCE_SKIP_VERSION_CHECK", "1")
    assert peft_rce._import_registration().RCEModel is RCEModel


def test_an_untested_trl_is_rejected_only_when_it_trains_rce(monkeypatch, tmp_path):
    def begin_training(config_class, model):
        arguments = config_class(str(tmp_path), use_cpu=True, bf16=False)
        EvolutionCallback().on_train_begin(arguments, TrainerState(), None, model=model)

    set_version(monkeypatch, "trl", "1.22.0")
    begin_training(TrainingArguments, create_rce_model())
    begin_training(SFTConfig, create_base_model())
    with pytest.raises(ImportError, match=r"found trl==1\.22"):
        begin_training(SFTConfig, create_rce_model())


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
    optimizer = create_optimizer(model := create_rce_model())
    reference = torch.optim.AdamW(nn.Linear(1, 1).parameters()).state_dict()["param_groups"][0].keys()
    # FSDP loads only the keys that this function finds in a new optimizer.
    (added,) = get_optimizer_state_dict(model, optimizer)["param_groups"][0].keys() - reference
    state = optimizer.state_dict()
    assert added in state["param_groups"][0]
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


def test_a_checkpointed_layer_is_recomputed_in_the_context():
    model, entries = create_base_model().train(), []
    model.gradient_checkpointing_enable()

    @contextmanager
    def record_entry():
        entries.append(None)
        yield

    with upstream.wrap_checkpoint(model.model.layers[1], record_entry):
        loss = model(**create_task_batch(0, 1)).loss
    assert len(entries) == 1
    loss.backward()
    assert len(entries) == 2


def test_an_address_is_marked_as_static():
    upstream.mark_static_addresses(tensor := torch.zeros(1))
    assert tensor._dynamo_static_input_type


def test_continuous_batching_has_the_attributes_that_routing_and_the_server_use():
    config, processors = ContinuousBatchingConfig(page_size=4, num_blocks=8, max_batch_tokens=8), []
    manager = create_base_model().init_continuous_batching(GenerationConfig(eos_token_id=-1), config)
    upstream.register_batch_processor_hook(manager, processors.append)
    manager.warmup()
    manager.add_request([1], "request")
    [wrapper], processor, added = processors, manager.batch_processor, []
    assert wrapper.cache is processor.cache and upstream.is_paged_cache(wrapper.cache) and wrapper.page_size == 4
    wrapper.register_request_hooks(lambda *request: added.append(request), print)
    assert processor.prepare_next_batch()
    assert added == [("request", [1])] and wrapper.has_request("request") and len(wrapper.get_blocks("request")) == 1
    assert list(wrapper.list_scheduled()) == [("request", 0, 1, True, [1], [])]
    [allocator] = processor.cache.cache_allocators.values()
    expected = [
        (manager, "_generation_loop_body input_queue logit_processor model._get_logits_processor"),
        (processor, "fail_all_requests output_router.fail_and_deliver inputs_and_outputs.prepare_batch_update"),
        (processor.scheduler, "active_requests waiting_requests add_waiting_request finish_request block_new_requests"),
        (processor.cache, "prepare_fork_request use_prefix_sharing search_prefix_match max_single_request_tokens"),
        (allocator, "mark_complete_blocks tokens_per_page"),
    ]
    for owner, names in expected:
        assert None not in attrgetter(*names.split())(owner)


def test_the_warpers_are_separated_from_the_processors_that_read_earlier_tokens():
    config = GenerationConfig(do_sample=True, temperature=0.5, top_p=0.9, repetition_penalty=2.0, eos_token_id=[0])
    processors, warpers = create_logits_processors(create_base_model(), config, 1, [])
    assert list(map(type, processors)) == [RepetitionPenaltyLogitsProcessor]
    assert list(map(type, warpers)) == [TemperatureLogitsWarper, TopPLogitsWarper]


def test_paged_attention_is_switched_off_inside_the_block():
    model = create_base_model()
    model.set_attn_implementation("paged|eager")
    with upstream.use_plain_attention(model):
        assert model.config._attn_implementation == "eager"
    assert model.config._attn_implementation == "paged|eager"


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
