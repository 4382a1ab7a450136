from dataclasses import replace

import pytest
import torch

from peft_rce.evolution.merge import MergeSearch, find_duplicates, merge_duplicates
from tests.learning import compute_accuracy, compute_logits, create_rce_model, create_task_batch, train_task


def join_models(models, **settings):
    model = create_rce_model(**settings)
    concepts = [replace(concept, run=0) for other in models for concept in other.concepts]
    model.concepts.adapter.engine.set_library(replace(models[0].concepts.library, stored=tuple(concepts), events=()))
    return model.eval()


@pytest.fixture(scope="module")
def parts():
    return [train_task(create_rce_model(), 0, seed=seed) for seed in (1, 2, 3)]


def test_duplicates_merge_without_data(parts):
    model = join_models([*parts, train_task(create_rce_model(), 1)])
    library, events = merge_duplicates(model.concepts.library)
    model.concepts.adapter.engine.set_library(library)
    assert [event.kind for event in events] == ["merge", "merge"]
    assert len(library) == 2
    assert set(library.concepts[-1].replaces) >= {concept.id for part in parts for concept in part.concepts}
    assert compute_accuracy(model, 0) == compute_accuracy(model, 1) == 1


def test_duplicates_with_opposite_edits_stay_apart(parts):
    library = parts[0].concepts.library
    (concept,) = library.concepts
    library = library.add_concepts([replace(concept, id="", edit=replace(concept.edit, write=-concept.edit.write))])
    assert len(find_duplicates(library)) == 1
    assert merge_duplicates(library) == (library, [])


@pytest.mark.parametrize("interval", [8, 0])
def test_duplicates_merge_in_training_and_rollback_restores_them(parts, interval):
    model, input_ids = (
        join_models(parts[:2], merge_interval=interval, spawn_loss=0, prune=False),
        create_task_batch(0, 8)["input_ids"],
    )
    expected = compute_logits(model, input_ids)
    train_task(model, 0, seed=4)
    children = [concept for concept in model.concepts if concept.is_merged]
    assert len(children) == (1 if interval else 0)
    assert all(parent not in model.concepts for child in children for parent in child.parents)
    assert compute_accuracy(model, 0) == 1
    model.concepts.rollback()
    assert torch.equal(compute_logits(model, input_ids), expected)


@pytest.mark.parametrize(("loss_increase", "is_merged"), [(-0.1, True), (0.001, True), (0.1, False)])
def test_parents_are_replaced_only_if_their_loss_holds(parts, loss_increase, is_merged):
    library, search = join_models(parts[:2]).concepts.library, MergeSearch()
    for index in range(32):
        if index == 16:
            search.propose_merge(library, lambda _: True)
        search.add_example([library.ids[index % 2]], loss_increase)
    assert search.child.parents == library.ids
    assert (search.decide_merge(library, weight=0.002) is not None) == is_merged


def test_training_on_the_whole_task_prunes_its_parts(parts):
    model = train_task(join_models(parts, spawn_loss=0), 0, seed=4)
    assert len(model.concepts) == 1
    assert compute_accuracy(model, 0) == 1


def test_examples_of_another_task_never_merge_two_concepts(parts):
    model = train_task(join_models(parts[:2], merge_interval=1, merge_weight=1e3), 2)
    assert [concept.is_merged for concept in model.concepts] == [False] * 3
    assert compute_accuracy(model, 0) == compute_accuracy(model, 2) == 1
