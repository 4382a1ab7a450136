"""`add`, `export` and `combine` on trained libraries."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import AdapterError, RCEConfig, combine, concepts_of
from tests.learning import compute_accuracy, compute_logits, create_base_model, create_rce_model, train_task
from tests.sharing.adapters import PROBE_IDS, assert_same_logits, load_adapter, read_files
from tests.tiny import create_tiny_tokenizer


@pytest.fixture(scope="module")
def joined(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("joined")
    combine(trained, directory)
    return directory


def test_separately_trained_libraries_keep_their_accuracy(trained, joined):
    model = load_adapter(trained[0])
    assert compute_accuracy(model, 1) < 0.5
    added = [model.concepts.add(directory) for directory in trained[1:]]
    assert [[concept.name for concept in concepts] for concepts in added] == [["task 1"], ["task 2"]]
    for task, directory in enumerate(trained):
        assert compute_accuracy(model, task) >= 0.97 * compute_accuracy(load_adapter(directory), task) > 0.9
    assert [(e.kind, e.concept) for e in model.concepts.events[-2:]] == [("add", new[0].id) for new in added]
    assert_same_logits(load_adapter(joined), model)


def test_adding_to_an_empty_library_equals_loading(trained):
    model = create_rce_model().eval()
    model.concepts.add(trained[1].parent, subfolder=trained[1].name)
    assert_same_logits(model, load_adapter(trained[1]))


def test_adding_twice_changes_nothing(trained):
    model = load_adapter(trained[0])
    model.concepts.add(trained[1])
    before = model.concepts.library
    assert model.concepts.add(trained[1]) == model.concepts.add(trained[0]) == []
    assert model.concepts.library is before


def test_a_join_admits_the_candidate_and_training_continues(trained):
    model = train_task(create_rce_model(), 3)
    with pytest.raises(AdapterError):
        model.concepts.add(trained[0] / "absent")
    assert [concept.provisional for concept in model.concepts] == [True]
    model.concepts.add(trained[0])
    assert [concept.provisional for concept in model.concepts] == [False, False]
    train_task(model, 4)
    assert min(compute_accuracy(model, task) for task in (0, 3, 4)) > 0.9


def test_a_retrained_concept_replaces_its_previous_version(trained, tmp_path):
    newer = train_task(load_adapter(trained[0], is_trainable=True), 0, shift=4)
    newer.save_pretrained(tmp_path)
    model = load_adapter(trained[0])
    model.concepts.add(tmp_path)
    assert model.concepts.library.ids == newer.concepts.library.ids != load_adapter(trained[0]).concepts.library.ids
    assert compute_accuracy(model, 0, shift=4) > 0.9
    assert model.concepts.add(trained[0]) == []


def test_one_task_learned_twice_becomes_one_concept(trained, tmp_path):
    train_task(create_rce_model(), 0, seed=2).save_pretrained(tmp_path)
    model = load_adapter(trained[0])
    (child,) = model.concepts.add(tmp_path)
    assert list(model.concepts) == [child] and child.name == "task 0"
    assert [event.kind for event in model.concepts.events[-2:]] == ["add", "merge"]
    assert compute_accuracy(model, 0) > 0.9


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({"seed": 1}, {}, "another base model"),
        ({}, {"layers_to_transform": [2]}, "it has target_layers"),
        ({}, {"gate": "learned"}, "learned gate"),
        ({}, {"max_concepts": 2}, "would contain 3 concepts, and max_concepts is 2"),
    ],
)
def test_an_incompatible_library_is_rejected_with_the_reason(joined, tmp_path, options, settings, reason):
    model = get_peft_model(create_base_model(**options), RCEConfig(task_type="CAUSAL_LM", **settings))
    before = model.concepts.library
    with pytest.raises(AdapterError, match=reason):
        model.concepts.add(joined)
    assert model.concepts.library is before
    model.save_pretrained(tmp_path / "first")
    with pytest.raises(AdapterError, match=reason):
        combine([tmp_path / "first", joined], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_libraries_of_different_ranks_are_joined(trained, tmp_path):
    model = train_task(create_rce_model(r=8), 3)
    model.concepts.add(trained[0])
    model.save_pretrained(tmp_path)
    assert [concept.edit.rank for concept in load_adapter(tmp_path).concepts] == [8, 32]
    assert min(compute_accuracy(load_adapter(tmp_path), task) for task in (0, 3)) > 0.9
    assert "Rank 8 or 32," in (tmp_path / "README.md").read_text()


def test_max_concepts_and_check_base_can_be_relaxed(joined):
    model = get_peft_model(create_base_model(seed=1), RCEConfig(max_concepts=2, check_base=False))
    model.peft_config["default"].max_concepts = 3
    assert len(model.concepts.add(joined)) == 3


@pytest.mark.parametrize(
    ("settings", "reason"), [({"gate": "learned"}, "learned gate"), ({"modules_to_save": ["norm"]}, "modules_to_save")]
)
def test_a_concept_that_depends_on_other_weights_is_not_exported(tmp_path, settings, reason):
    concepts = create_rce_model(init_weights=False, **settings).concepts
    with pytest.raises(AdapterError, match=reason):
        concepts.export(tmp_path / "out", concepts)
    assert not (tmp_path / "out").exists()


def test_an_invalid_source_is_rejected_by_name(trained, tmp_path):
    get_peft_model(create_base_model(), LoraConfig()).save_pretrained(tmp_path / "lora")
    create_rce_model(modules_to_save=["norm"]).save_pretrained(tmp_path / "norms")
    for name in ("truncated", "no_weights", "invalid_config"):
        shutil.copytree(trained[0], tmp_path / name)
    weights = tmp_path / "truncated" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    (tmp_path / "no_weights" / weights.name).unlink()
    (tmp_path / "invalid_config" / "adapter_config.json").write_text("[")
    concepts = create_rce_model().concepts
    for name, reason in {
        "lora": "its type is LORA",
        "norms": "depend on .*norm",
        "truncated": "cannot read adapter_model.safetensors",
        "no_weights": "has no adapter_model.safetensors",
        "invalid_config": "cannot read adapter_config.json",
        "absent": "no such directory",
        "lora/README.md": "is a file",
        "": "has no adapter_config.json",
    }.items():
        with pytest.raises(AdapterError, match=f"cannot add {tmp_path / name}: .*{reason}"):
            concepts.add(tmp_path / name)
    with pytest.raises(AdapterError, match="no revision 'v1'"):
        concepts.add(trained[0], revision="v1")
    assert len(concepts) == 0


def test_an_export_contains_only_the_selected_concepts(joined, tmp_path):
    model = load_adapter(joined)
    before = model.concepts.library
    exported = load_adapter(model.concepts.export(tmp_path / "one", "task 1"))
    assert [concept.id for concept in exported.concepts] == [model.concepts["task 1"].id]
    assert compute_accuracy(exported, 1) > 0.9 > 0.5 > compute_accuracy(exported, 0)
    saved = b"".join(read_files(tmp_path / "one").values())
    assert b"task 0" not in saved and model.concepts["task 0"].id.encode() not in saved
    assert_same_logits(load_adapter(model.concepts.export(tmp_path / "all", model.concepts)), model)
    assert model.concepts.library is before

    for keys, out, reason in (([], "new", "at least one"), (["tsak"], "new", "task 0"), ("task 0", "one", "contains")):
        with pytest.raises((KeyError, ValueError), match=reason):
            model.concepts.export(tmp_path / out, keys)
    assert not (tmp_path / "new").exists()


def test_transformers_own_loader_reads_what_is_written_without_peft(trained, tmp_path):
    create_base_model().save_pretrained(tmp_path / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), RCEConfig(generator=True)).eval()
    model.save_pretrained(tmp_path / "empty")
    model.concepts.add(trained[0])
    combine([tmp_path / "empty", trained[0]], tmp_path / "combined")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "combined")
    assert_same_logits(loaded, model)
    concepts_of(loaded).export(tmp_path / "exported", ["task 0"])
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "exported"), model)


def test_the_command_combines_and_overwrites_nothing(trained, tmp_path, run_cli):
    directories = [shutil.copytree(directory, tmp_path / directory.name) for directory in trained[:2]]
    create_tiny_tokenizer().save_pretrained(directories[0])
    for directory in directories:
        (directory / "training.json").write_text('{"chat": true}')
    before, out = read_files(directories[0]), tmp_path / "out"
    assert "already contains" in run_cli("combine", *directories, "--out", directories[0], status=1).err
    assert "max_concepts is 1" in run_cli("combine", *directories, "--out", out, "--max-concepts", 1, status=1).err
    printed = run_cli("combine", *directories, "--out", out).out
    assert "task 1" in printed and "Saved 2 concepts" in printed
    assert read_files(directories[0]) == before
    assert read_files(out)["tokenizer.json"] == before["tokenizer.json"]
    assert json.loads(read_files(out)["training.json"]) == {"chat": True}
    assert not torch.equal(
        compute_logits(load_adapter(out), PROBE_IDS), compute_logits(load_adapter(directories[0]), PROBE_IDS)
    )
