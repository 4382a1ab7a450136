"""Copies of a model: `deepcopy`, pickle and weight averaging."""

import copy
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.compatibility.support import (
    assert_same_tensors,
    compute_adapted_logits,
    create_batches,
    get_library_state,
    load_adapter,
)
from tests.learning import compute_accuracy, create_optimizer, create_rce_model, run_steps, train_task


def test_a_deep_copy_has_its_own_library(saved):
    model = load_adapter(saved.two)
    duplicate = copy.deepcopy(model)
    assert torch.equal(compute_adapted_logits(duplicate), saved.logits[saved.two])
    duplicate.concepts.rollback()
    assert torch.equal(compute_adapted_logits(duplicate), saved.logits[saved.one])
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.two])


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_made_during_training_is_equal_and_trains_independently(clone):
    model, expected, batches = create_rce_model(), create_rce_model(), create_batches(16)
    optimizer = create_optimizer(model)
    logits = compute_adapted_logits(run_steps(model, optimizer, batches[:12]))
    duplicate = clone(model)
    assert torch.equal(compute_adapted_logits(duplicate), logits)
    assert compute_accuracy(train_task(duplicate, 1, 30), 1) > 0.9
    assert torch.equal(compute_adapted_logits(model), logits)
    assert (len(model.concepts), len(duplicate.concepts)) == (1, 2)

    duplicate_state = get_library_state(duplicate)
    run_steps(model, optimizer, batches[12:])
    run_steps(expected, create_optimizer(expected), batches)
    assert_same_tensors(get_library_state(model), get_library_state(expected))
    assert_same_tensors(get_library_state(duplicate), duplicate_state)


@pytest.mark.parametrize(
    "options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9), "use_buffers": True}], ids=["swa", "ema"]
)
def test_an_averaged_model_has_the_library_of_its_latest_update(options):
    model = create_rce_model()
    averaged, optimizer, batches = AveragedModel(model, **options), create_optimizer(model), create_batches(12, 14)
    for batch in batches[:24]:
        averaged.update_parameters(run_steps(model, optimizer, [batch]))
    logits = compute_adapted_logits(model)
    run_steps(model, optimizer, batches[24:])
    assert len(averaged.module.concepts) == 2
    torch.testing.assert_close(compute_adapted_logits(averaged), logits, atol=1e-3, rtol=0)
    assert not torch.allclose(compute_adapted_logits(model), logits, atol=1e-2)
