"""Concepts and a LoRA that exists already."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from peft_rce import RCEConfig, crystallize
from peft_rce.concepts.deserialization import deserialize_library
from peft_rce.concepts.serialization import serialize_library
from peft_rce.crystallization import LossyError, crystallized_in
from tests.crystallization.support import (
    FAST_SETTINGS,
    TOKENIZER,
    compute_log_probs,
    create_base,
    create_rows,
    get_weight_changes,
    load_lora,
    measure_accuracy,
    train_task,
)

COLORS, DIRECTIONS = create_rows("colors"), create_rows("directions")
pytestmark = pytest.mark.filterwarnings("ignore:.*(second time|Already found|save_embedding_layers|find a config)")


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def train_lora(path, steps=30, **options):
    torch.manual_seed(0)
    train_task(
        get_peft_model(create_base(), LoraConfig(task_type="CAUSAL_LM", **options)), "colors", steps
    ).save_pretrained(path)
    return path


def test_a_second_task_joins_the_first(trained, model, tmp_path):
    first = trained.directory / "colors"
    before = read_files(first)
    result = crystallize(model, DIRECTIONS, TOKENIZER, replay=COLORS, into=first, settings=FAST_SETTINGS)
    with pytest.raises(ValueError, match="already contains"):
        result.save_pretrained(first)
    result.save_pretrained(tmp_path)
    both = load_lora(tmp_path)
    assert measure_accuracy(both, "colors") > 0.9 and measure_accuracy(
        both, "directions"
    ) > 0.9 > 0.1 > measure_accuracy(load_lora(first), "directions")
    assert read_files(first) == before
    assert crystallized_in(both.peft_config["default"]) == (trained.colors, trained.directions)

    with pytest.raises(LossyError, match="the replay has a KL"):
        crystallize(
            model, DIRECTIONS, TOKENIZER, COLORS, trained.crystal, settings=replace(FAST_SETTINGS, epsilon=None)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "rank_pattern": {"q_proj": 2}},
        {"r": 24, "target_modules": ["v_proj", "up_proj"], "use_rslora": True, "alpha_pattern": {"up_proj": 3}},
        {"r": 2, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    ],
)
def test_a_trained_lora_keeps_its_weights_and_its_task(model, tmp_path, options):
    path, settings = train_lora(tmp_path / "existing", **options), replace(FAST_SETTINGS, epochs=1, max_tokens=1000)
    result = crystallize(model, DIRECTIONS, TOKENIZER, COLORS, path, settings=settings, allow_lossy=True)
    result.save_pretrained(tmp_path / "both")
    existing, both = load_lora(path), load_lora(tmp_path / "both")
    changes = get_weight_changes(both)
    for name, change in get_weight_changes(existing).items():
        if not name.endswith(("1.mlp.down_proj", "2.mlp.down_proj", "3.mlp.down_proj")):
            torch.testing.assert_close(changes[name], change)
    rows = [COLORS[row] for row in result.report.replay.rows]
    p, q = torch.cat(compute_log_probs(existing, rows)), torch.cat(compute_log_probs(both, rows))
    assert result.report.replay.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-2)
    assert measure_accuracy(both, "colors") >= measure_accuracy(existing, "colors") - 0.1
    assert measure_accuracy(both, "directions") > 0.8
    assert ("some servers reject" in str(result.report)) == ("lm_head" in options["target_modules"])


def test_concepts_that_were_trained_on_top_of_a_lora(tmp_path):
    path = train_lora(tmp_path / "beneath", r=4, target_modules="all-linear")
    model = train_task(
        get_peft_model(PeftModel.from_pretrained(create_base(), path), RCEConfig(task_type="CAUSAL_LM")), "directions"
    )
    # Naming the LoRA that is loaded must not add it a second time.
    for name, into in (("implied", None), ("named", path)):
        crystallize(model, DIRECTIONS, TOKENIZER, COLORS, into, settings=FAST_SETTINGS).save_pretrained(tmp_path / name)
        whole = load_lora(tmp_path / name)
        assert measure_accuracy(whole, "colors") > 0.9 and measure_accuracy(whole, "directions") > 0.9


def test_a_concept_is_not_added_to_its_own_crystal(trained, model):
    first = trained.directory / "colors"
    with pytest.raises(ValueError, match=r"nothing to crystallize: .* already contains it"):
        crystallize(model, COLORS, TOKENIZER, into=first, settings=FAST_SETTINGS)
    with pytest.raises(ValueError, match="applied twice"):
        crystallize(model, COLORS, TOKENIZER, into=first, concepts=[trained.colors], settings=FAST_SETTINGS)
    report = crystallize(model, COLORS + DIRECTIONS, TOKENIZER, into=first, settings=FAST_SETTINGS).report
    assert report.concepts == [trained.directions] and "no replay rows" in str(report)


def test_the_crystal_replaces_its_concept(trained, model):
    trained.crystal.replace_concepts(model)
    assert [concept.id for concept in model.concepts] == [trained.directions]
    assert measure_accuracy(model, "directions") > 0.5
    with model.concepts.scale({trained.directions: 0.0}):
        torch.testing.assert_close(
            compute_log_probs(model, COLORS), compute_log_probs(load_lora(trained.directory / "colors"), COLORS)
        )
    with pytest.raises(ValueError, match="already has an adapter named 'crystal'"):
        trained.crystal.replace_concepts(model)
    model.concepts.add(trained.directory / "library")
    with pytest.raises(ValueError, match="and its crystal at once"):
        crystallize(model, DIRECTIONS, TOKENIZER, settings=FAST_SETTINGS)


KEY = "base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "uses use_dora"),
        ({"modules_to_save": ["norm"]}, {}, "uses modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights=pissa"),
        ({}, {KEY: None}, "has only lora_B"),
        ({}, {KEY: torch.zeros(3, 7)}, "is for another model"),
        ({}, {"base_model.model.lm_head.weight": torch.zeros(384, 32)}, "contains lm_head.weight"),
    ],
)
def test_what_is_not_a_plain_lora_of_this_model_is_rejected(trained, model, tmp_path, config, tensors, message):
    path = shutil.copytree(trained.directory / "colors", tmp_path / "lora")
    settings, weights = path / "adapter_config.json", path / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    save_file({key: t.clone() for key, t in (load_file(weights) | tensors).items() if t is not None}, weights)
    with pytest.raises(ValueError, match=message):
        crystallize(model, DIRECTIONS, TOKENIZER, into=path)


@pytest.mark.parametrize("superseded_count", [1, 3], ids=["some keys", "all keys"])
def test_what_a_crystallized_concept_superseded_stays_inactive(trained, model, superseded_count):
    child, other = model.concepts
    parent = replace(child, id="parent")
    assert parent.key_count == 3
    supersedes = {"parent": tuple(range(superseded_count))}
    child = child.replace_concepts([parent]) if superseded_count == 3 else replace(child, supersedes=supersedes)
    model.concepts.adapter.engine.set_library(replace(model.concepts.library, stored=(parent, child, other)))
    trained.crystal.replace_concepts(model)
    library = deserialize_library(serialize_library(model.concepts.adapter.get_saved_library())).library
    active_keys = {concept.id: library.get_active_keys(concept).tolist() for concept in library.stored}
    assert active_keys.pop("parent", []) == list(range(superseded_count, 3))
    assert list(active_keys) == [other.id]
