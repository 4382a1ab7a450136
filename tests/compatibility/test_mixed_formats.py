"""Libraries that contain concepts of both format 1 and format 2."""

import pytest
import torch
from peft import PeftModel, get_peft_model

from peft_rce import RCEConfig, combine, concepts_of
from tests.compatibility.support import PROBE_IDS
from tests.compatibility.test_format import DIRECTORY, assert_saved_logits, load_base_model
from tests.learning import PROMPT_LENGTH, compute_accuracy, compute_logits, train_task

TASKS = {"adapter": [0, 1], "three_concepts": [0, 1, 2]}
NEW_TASK = 3


def load_onto_format_1_base(path, **options):
    return PeftModel.from_pretrained(load_base_model(), path, **options)


def assert_tasks_kept(model, name):
    original = load_onto_format_1_base(DIRECTORY / name)
    for task in TASKS[name]:
        assert compute_accuracy(model, task) >= compute_accuracy(original, task) > 0.75
    assert compute_accuracy(model, NEW_TASK) > 0.9 > compute_accuracy(original, NEW_TASK)


@pytest.fixture(scope="module")
def format_2_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_2")
    train_task(get_peft_model(load_base_model(), RCEConfig(task_type="CAUSAL_LM")), NEW_TASK).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("name", TASKS)
def test_format_1_trains_further_reloads_and_rolls_back(name, tmp_path):
    model = train_task(load_onto_format_1_base(DIRECTORY / name, is_trainable=True), NEW_TASK)
    model.save_pretrained(tmp_path)
    reloaded = load_base_model()
    reloaded.load_adapter(str(tmp_path))
    assert torch.equal(compute_logits(reloaded, PROBE_IDS), compute_logits(model, PROBE_IDS))
    assert_tasks_kept(reloaded, name)
    concepts_of(reloaded).rollback()
    assert_saved_logits(reloaded, name)


def test_a_format_1_task_can_be_given_new_labels():
    model = train_task(load_onto_format_1_base(DIRECTORY / "three_concepts", is_trainable=True), 0, shift=4)
    with model.concepts.trace() as trace:
        new_accuracy = compute_accuracy(model, 0, shift=4)
    assert trace.gates[:, PROMPT_LENGTH - 1, -1].mean() > 0.9
    assert new_accuracy > 0.7 and compute_accuracy(model, 0) < 0.1
    assert min(compute_accuracy(model, 1), compute_accuracy(model, 2)) > 0.9


@pytest.mark.parametrize("order", [1, -1], ids=["format 1 first", "format 2 first"])
@pytest.mark.parametrize("name", TASKS)
def test_formats_and_ranks_combine_in_either_order(name, order, format_2_directory, tmp_path):
    adapters = [DIRECTORY / name, format_2_directory][::order]
    combine(adapters, tmp_path)
    combined, joined = load_onto_format_1_base(tmp_path), load_onto_format_1_base(adapters[0])
    assert {concept.edit.rank for concept in combined.concepts} == {"adapter": {4, 16}, "three_concepts": {16}}[name]
    assert_tasks_kept(combined, name)
    joined.concepts.add(adapters[1])
    assert torch.equal(compute_logits(joined, PROBE_IDS), compute_logits(combined, PROBE_IDS))
