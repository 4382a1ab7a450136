"""PEFT's contract: named adapters, unloading, extra modules, and use together with LoRA."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from peft_rce import RCEConfig, SetupError, concepts_of
from tests.compatibility.support import (
    PROBE_IDS,
    assert_same_tensors,
    compute_adapted_logits,
    create_batches,
    get_library_state,
    load_adapter,
)
from tests.learning import (
    PROMPT_LENGTH,
    compute_accuracy,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    run_steps,
    train_task,
)


@pytest.fixture
def two_adapters(saved):
    model = load_adapter(saved.one)
    model.load_adapter(saved.two, "both")
    return model


def test_set_adapter_switches_the_library(saved, two_adapters):
    assert torch.equal(compute_adapted_logits(two_adapters), saved.logits[saved.one])
    two_adapters.set_adapter("both")
    assert torch.equal(compute_adapted_logits(two_adapters), saved.logits[saved.two])
    assert (len(two_adapters.concepts), len(concepts_of(two_adapters, "default"))) == (2, 1)
    with two_adapters.disable_adapter():
        assert torch.equal(compute_logits(two_adapters, PROBE_IDS), compute_logits(create_base_model(), PROBE_IDS))


def test_deleting_an_adapter_leaves_the_other_and_then_the_base(saved, two_adapters):
    with pytest.warns(UserWarning, match="was active"):
        two_adapters.delete_adapter("default")
    assert torch.equal(compute_adapted_logits(two_adapters), saved.logits[saved.two])
    assert not [key for key in two_adapters.state_dict() if ".default." in key]
    two_adapters.base_model.delete_adapter("both")
    assert torch.equal(
        compute_logits(two_adapters.base_model, PROBE_IDS), compute_logits(create_base_model(), PROBE_IDS)
    )


def test_each_adapter_is_saved_separately(saved, two_adapters, tmp_path):
    two_adapters.save_pretrained(tmp_path)
    for directory, source in ((tmp_path, saved.one), (tmp_path / "both", saved.two)):
        model = create_base_model()
        model.load_adapter(str(directory))
        assert torch.equal(compute_adapted_logits(model), saved.logits[source])


def test_training_a_second_adapter_does_not_change_the_first(saved):
    model = load_adapter(saved.one, is_trainable=True)
    before = get_library_state(model)
    model.add_adapter("other", RCEConfig(task_type="CAUSAL_LM", r=4, layers_to_transform=[1, 2, 3]))
    model.set_adapter("other")
    compute_adapted_logits(train_task(model, 1))
    assert compute_accuracy(model, 1) > 0.9 > compute_accuracy(model, 0)
    model.base_model.set_adapter(["default", "other"])
    assert min(compute_accuracy(model, 0), compute_accuracy(model, 1)) > 0.9
    assert_same_tensors(get_library_state(model, "default"), before)


def test_adapter_names_choose_a_library_for_each_row(saved, two_adapters):
    each = {
        "default": compute_adapted_logits(two_adapters),
        "both": saved.logits[saved.two],
        "__base__": compute_logits(create_base_model(), PROBE_IDS),
    }
    names = list(each) * 4
    expected = torch.stack([each[name][row] for row, name in enumerate(names)])
    torch.testing.assert_close(
        compute_logits(two_adapters, PROBE_IDS, adapter_names=names), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_adapter_names_work_in_generate(two_adapters, beams):
    compute_adapted_logits(two_adapters)
    prompts, options = PROBE_IDS[4:6, :PROMPT_LENGTH], {"max_new_tokens": 2, "num_beams": beams, "pad_token_id": 1}
    mixed, first = (
        two_adapters.generate(prompts, adapter_names=["default", "both"], **options),
        two_adapters.generate(prompts, **options),
    )
    two_adapters.set_adapter("both")
    second = two_adapters.generate(prompts, **options)
    assert not torch.equal(first[1], second[1])
    assert torch.equal(mixed, torch.stack([first[0], second[1]]))


@pytest.mark.parametrize("count", [0, 5, 6])
def test_adapter_names_must_match_the_batch_size(two_adapters, count):
    compute_adapted_logits(two_adapters)
    with pytest.raises(ValueError, match=f"{count} names"):
        two_adapters(PROBE_IDS, adapter_names=["both"] * count)


def test_an_unknown_name_lists_the_valid_names(two_adapters):
    compute_adapted_logits(two_adapters)
    for invalid_call in (
        lambda: two_adapters(PROBE_IDS, adapter_names=["bot"] * len(PROBE_IDS)),
        lambda: two_adapters.base_model.set_adapter("bot"),
        lambda: concepts_of(two_adapters, "bot"),
    ):
        with pytest.raises(ValueError, match=r"'bot'.*default, both"):
            invalid_call()
    with pytest.raises(ValueError, match="bot"):
        two_adapters.set_adapter("bot")
    with pytest.raises(KeyError, match=two_adapters.concepts.library.ids[0]):
        two_adapters.concepts["bot"]


def test_unload_restores_a_base_that_can_be_tuned_again(saved, two_adapters):
    compute_adapted_logits(two_adapters)
    base = two_adapters.unload()
    assert repr(base) == repr(create_base_model())
    assert_same_tensors(base.state_dict(), create_base_model().state_dict())
    assert torch.equal(compute_logits(base, PROBE_IDS), compute_logits(create_base_model(), PROBE_IDS))
    assert torch.equal(compute_adapted_logits(PeftModel.from_pretrained(base, saved.two)), saved.logits[saved.two])


def test_the_status_is_reported(two_adapters):
    compute_adapted_logits(two_adapters)
    two_adapters.set_adapter("both")
    status = two_adapters.get_model_status()
    assert (status.enabled, status.active_adapters, status.merged_adapters) == (True, ["both"], [])
    assert status.peft_types == {"default": "RCE", "both": "RCE"}
    assert status.requires_grad == {"default": False, "both": True}
    assert status.devices == {"default": ["cpu"], "both": ["cpu"]}


@pytest.mark.parametrize(
    "extra",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["layers.3.mlp.up_proj"]},
        {"trainable_token_indices": [20, 21]},
    ],
    ids=str,
)
def test_extra_modules_are_trained_saved_and_chosen_by_row(tmp_path, extra):
    model, base = train_task(create_rce_model(**extra), 0, 20), compute_logits(create_base_model(), PROBE_IDS)
    logits = compute_adapted_logits(model)
    with model.concepts.scale({concept.id: 0.0 for concept in model.concepts}):
        assert not torch.allclose(compute_logits(model, PROBE_IDS), base, atol=0.01)
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_adapted_logits(load_adapter(tmp_path)), logits)
    mixed = compute_logits(model, PROBE_IDS[:2], adapter_names=["default", "__base__"])
    torch.testing.assert_close(mixed, torch.stack([logits[0], base[1]]), atol=1e-4, rtol=0)


def test_training_below_the_router_is_rejected_only_at_the_start_of_a_run(tmp_path, caplog):
    model = create_rce_model(modules_to_save=["embed_tokens"])
    compute_adapted_logits(run_steps(model, create_optimizer(model), create_batches(12, 12)))
    assert len(model.concepts) == 2
    assert caplog.text.count("freeze them for later tasks") == 1
    model.save_pretrained(tmp_path)
    reloaded = load_adapter(tmp_path, is_trainable=True)
    with pytest.raises(SetupError, match="earlier concepts would be lost"):
        train_task(reloaded, 2, 1)
    reloaded.get_input_embeddings().requires_grad_(False)
    assert compute_accuracy(train_task(reloaded, 2, 30), 2) > 0.9


def test_a_mixed_model_is_rejected():
    with pytest.raises(ValueError, match="not compatible"):
        get_peft_model(create_base_model(), RCEConfig(), mixed=True)


def create_lora_config():
    return LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """The path of a briefly trained LoRA, and the model with it merged."""
    path, model = tmp_path_factory.mktemp("lora"), get_peft_model(create_base_model(), create_lora_config())
    train_task(model, 3, 3, rate=3e-3).save_pretrained(path)
    return path, model.merge_and_unload()


@pytest.mark.parametrize("order", [("rce", "lora"), ("lora", "rce")])
def test_lora_and_rce_load_into_one_model(saved, lora, order):
    model = create_base_model()
    for name in order:
        model.load_adapter(str({"rce": saved.two, "lora": lora[0]}[name]), name)
    model.set_adapter("rce")
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.two])
    model.set_adapter("lora")
    torch.testing.assert_close(compute_logits(model, PROBE_IDS), compute_logits(lora[1], PROBE_IDS), atol=1e-4, rtol=0)
    model.set_adapter(list(order))
    merged = create_base_model()
    merged.load_state_dict(lora[1].state_dict())
    torch.testing.assert_close(
        compute_adapted_logits(model),
        compute_adapted_logits(PeftModel.from_pretrained(merged, saved.two)),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.filterwarnings("ignore:.*(second time|Already found)")
def test_rce_trains_on_top_of_a_lora_and_saves_only_itself(lora, tmp_path):
    model = get_peft_model(PeftModel.from_pretrained(create_base_model(), lora[0]), RCEConfig(task_type="CAUSAL_LM"))
    logits = compute_adapted_logits(train_task(model, 0, 30), lora[1])
    assert compute_accuracy(model, 0) > 0.9
    model.save_pretrained(tmp_path)
    assert not [key for key in load_file(tmp_path / "adapter_model.safetensors") if "lora" in key]
    reloaded = PeftModel.from_pretrained(PeftModel.from_pretrained(create_base_model(), lora[0]), tmp_path)
    assert torch.equal(compute_adapted_logits(reloaded), logits)


@pytest.mark.filterwarnings("ignore:.*(second time|Already found)")
def test_a_lora_trains_on_top_of_rce_and_saves_only_itself(saved, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], layers_to_transform=[2, 3])
    model = get_peft_model(load_adapter(saved.one), config, "lora")
    before = get_library_state(model)
    logits = compute_adapted_logits(train_task(model, 1, 10), load_adapter(saved.one))
    assert_same_tensors(get_library_state(model), before)
    model.save_pretrained(tmp_path, selected_adapters=["lora"])
    keys = load_file(tmp_path / "lora" / "adapter_model.safetensors")
    assert ["lora" in key for key in keys] == [True] * 8
    assert torch.equal(
        compute_adapted_logits(PeftModel.from_pretrained(load_adapter(saved.one), tmp_path / "lora", "lora")), logits
    )
