"""What a hand-written loop does to the library, with no callback, task label or notice."""

import logging

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import cross_entropy

from peft_rce.evolution.spawn import ChangeDetector
from tests.learning import (
    PROMPT_LENGTH,
    compute_accuracy,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
    train_task,
)


def list_event_kinds(model):
    return [event.kind for event in model.concepts.events]


def create_task_batches(tasks, steps=40, rows=8):
    return [create_task_batch(task, rows, seed=1 + step) for task in tasks for step in range(steps)]


def test_tasks_are_kept_across_saves(tmp_path, caplog):
    model = create_rce_model()
    with caplog.at_level(logging.INFO, "peft_rce"):
        for task in range(3):
            train_task(model, task).save_pretrained(tmp_path)
            model = PeftModel.from_pretrained(create_base_model(), tmp_path, is_trainable=True).eval()
    assert [compute_accuracy(model, task) for task in range(3)] == [1, 1, 1]
    assert list_event_kinds(model) == ["spawn", "admit"] * 3
    assert caplog.text.count("spawn: the loss is") == 3
    assert all(concept.gain > concept.cost > 0 for concept in model.concepts)


@pytest.mark.parametrize("steps", [2, 5, 20])
def test_what_is_saved_in_a_trial_is_what_runs(tmp_path, steps):
    model, ids = (
        train_task(train_task(create_rce_model(), 0), 1, steps),
        torch.cat([create_task_batch(t, 4)["input_ids"] for t in (0, 1)]),
    )
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(create_base_model(), tmp_path)
    assert [concept.provisional for concept in loaded.concepts] == [False, True]
    assert not torch.equal(compute_logits(model, ids[4:]), compute_logits(create_base_model(), ids[4:]))
    assert torch.equal(compute_logits(loaded, ids), compute_logits(model, ids))


def test_a_first_candidate_learns_from_its_first_step():
    model, ids = train_task(create_rce_model(), 0, 1), create_task_batch(0, 4)["input_ids"]
    assert not torch.equal(compute_logits(model, ids), compute_logits(create_base_model(), ids))


@pytest.mark.parametrize(("steps", "rows"), [(40, 8), (120, 1)])
def test_one_run_finds_where_tasks_change(steps, rows):
    model = create_rce_model()
    run_steps(model, create_optimizer(model, 5e-3), create_task_batches([0, 1, 2], steps, rows))
    assert len(model.concepts) == 3
    assert min(compute_accuracy(model, task) for task in range(3)) > 0.9


def test_a_few_hard_rows_neither_end_a_trial_nor_hide_a_change():
    detector, inputs = ChangeDetector(), torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
    detector.add_examples([0.1] * 45 + [9.0] * 3, inputs)
    shift, large_shift = (detector.measure_shift(inputs[:8] + offset).item() for offset in (0, 3))
    assert detector.detect_change([0.1] * 4 + [9.0] * 4, shift) is None
    assert "loss jumped" in detector.detect_change([0.1] + [3.0] * 7, shift)
    assert detector.detect_change([0.1] * 8, large_shift) == "the inputs changed"


@pytest.mark.parametrize(("rate", "most", "least"), [(1e-2, 7, 3), (1e-7, 12, 12)])
def test_a_gain_is_measured_often_only_while_it_is_in_doubt(rate, most, least):
    state = train_task(create_rce_model(), 0, 72, rate=rate).concepts.adapter.engine.state
    assert least <= (state.first_gain.count + state.repeated_gain.count) / 8 <= most


def test_change_detection_can_be_switched_off():
    model = create_rce_model(detect_change=False)
    run_steps(model, create_optimizer(model), create_task_batches([0, 1]))
    assert len(model.concepts) == 1


def test_shuffled_tasks_share_one_concept():
    model, pairs = (
        create_rce_model(),
        zip(create_task_batches([0], 60, 4), create_task_batches([1], 60, 4), strict=True),
    )
    run_steps(model, create_optimizer(model), [{name: torch.cat([a[name], b[name]]) for name in a} for a, b in pairs])
    assert len(model.concepts) == 1
    assert compute_accuracy(model, 0) == compute_accuracy(model, 1) == 1


@pytest.mark.parametrize("warm_start", [True, False])
def test_repeating_a_task_adds_no_duplicate(warm_start):
    model = train_task(train_task(create_rce_model(warm_start=warm_start), 0), 1)
    train_task(model, 0, seed=2)
    assert len(model.concepts) == 2
    assert compute_accuracy(model, 0) == compute_accuracy(model, 1) == 1


@pytest.mark.parametrize("same_run", [True, False])
def test_new_labels_win_over_old_ones(same_run):
    model, relabelled = create_rce_model(), [create_task_batch(0, 8, seed=50 + step, shift=7) for step in range(40)]
    optimizer = create_optimizer(model)
    run_steps(model, optimizer, create_task_batches([1, 0]))
    _, old = model.concepts
    run_steps(model, optimizer if same_run else create_optimizer(model), relabelled)
    _, new = model.concepts
    assert compute_accuracy(model, 0, shift=7) == compute_accuracy(model, 1) == 1
    assert new.replaces == (old.id,)
    assert list_event_kinds(model)[-2:] == ["admit", "prune"]


def test_pruning_can_be_switched_off():
    assert len(train_task(train_task(create_rce_model(prune=False), 0), 0, shift=7).concepts) == 2


def test_a_few_rows_seen_many_times_are_learned():
    model, batch = create_rce_model(), create_task_batch(0, 4, seed=9)
    run_steps(model, create_optimizer(model), [batch] * 30)
    assert torch.equal(
        compute_logits(model, batch["input_ids"])[:, PROMPT_LENGTH - 1].argmax(-1), batch["input_ids"][:, PROMPT_LENGTH]
    )


@pytest.mark.parametrize("count", [1, 4, 20])
def test_a_few_rows_can_be_corrected_and_corrected_again(count):
    model = train_task(create_rce_model(), 0)
    for shift in (7, 14):
        batch = create_task_batch(0, count, seed=9, shift=shift)
        ids = batch["input_ids"]
        run_steps(model, create_optimizer(model), [batch] * 30)
        assert (
            compute_logits(model, ids)[:, PROMPT_LENGTH - 1].argmax(-1) == ids[:, PROMPT_LENGTH]
        ).float().mean() > 0.7
    assert len(model.concepts) <= 2


def test_a_loss_made_outside_the_model_works():
    model = create_rce_model().train()
    optimizer = create_optimizer(model)
    for batch in create_task_batches([0, 1]):
        cross_entropy(model(batch["input_ids"]).logits[:, :-1].mT, batch["labels"][:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert compute_accuracy(model.eval(), 0) == compute_accuracy(model, 1) == 1


def test_a_loop_that_stays_in_evaluation_mode_works():
    model = create_rce_model().eval()
    optimizer = create_optimizer(model)
    for batch in create_task_batches([0]):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert compute_accuracy(model, 0) == 1


@pytest.mark.parametrize(
    ("settings", "rate", "cause"),
    [
        ({}, 0.0, "a rate above 0"),
        ({}, 1e-7, "needs more than"),
        ({"mdl_weight": 1e5}, 1e-2, "needs more than"),
        ({"spawn_loss": 50}, 1e-2, "does not fail"),
        ({"spawn_on": "never"}, 1e-2, "never"),
    ],
)
def test_a_run_that_learns_nothing_says_why(tmp_path, caplog, settings, rate, cause):
    model, ids = train_task(create_rce_model(**settings), 0, 16, rate=rate), create_task_batch(0, 2)["input_ids"]
    model.save_pretrained(tmp_path)
    assert len(model.concepts) == 0
    assert cause in model.concepts.summary()
    assert cause in caplog.text
    assert torch.equal(compute_logits(model, ids), compute_logits(create_base_model(), ids))


def test_admission_can_be_switched_off():
    assert len(train_task(create_rce_model(admission="always"), 0, 16, rate=1e-7).concepts) == 1


def test_a_full_library_says_so_and_keeps_what_it_has(caplog):
    model = train_task(train_task(create_rce_model(max_concepts=1), 0), 3)
    assert compute_accuracy(model, 0) == 1
    assert list_event_kinds(model).count("full") == 1
    assert "full at 1" in model.concepts.summary()
    assert "full at 1" in caplog.text
    assert compute_accuracy(train_task(model, 0, shift=7), 0, shift=7) == 1


def test_the_papers_pruning_drops_the_least_used():
    model = train_task(train_task(create_rce_model(prune_above=2), 0), 1)
    _, second = model.concepts
    train_task(model, 2)
    assert len(model.concepts) == 2
    assert second.id in model.concepts
    assert model.concepts.events[-1].reason == "it is the least used"


def test_concepts_can_be_named_and_removed():
    model = train_task(train_task(create_rce_model(), 0), 1)
    first, second = model.concepts
    model.concepts.rename(first.id, "first")
    with pytest.raises(ValueError, match="already stands for"):
        model.concepts.rename(second.id, "first")
    model.concepts.remove("first")
    assert [concept.id for concept in model.concepts] == [second.id]
    assert compute_accuracy(model, 0) < 0.5 < compute_accuracy(model, 1)
