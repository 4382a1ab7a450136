"""A new concept starts from the concepts that help it, and does not depend on them afterwards."""

import pytest
import torch
from peft import PeftModel

from peft_rce.concepts.concept import Concept
from peft_rce.concepts.edit import Edit, compute_delta
from peft_rce.evolution.parents import choose_parents, create_lineage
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


def create_related_batch(task, count, seed):
    """Return prompts of `task` with the completions of task 0."""
    return create_task_batch(task, count, seed=seed, shift=-20 * task)


def train_related_task(model, steps):
    return run_steps(model, create_optimizer(model), [create_related_batch(1, 8, seed) for seed in range(1, steps + 1)])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parents")
    train_task(train_task(create_rce_model(), 0), 2).save_pretrained(directory)
    return directory


def load_adapter(directory):
    return PeftModel.from_pretrained(create_base_model(), directory, is_trainable=True)


def test_a_related_task_starts_from_the_concept_that_helps_and_survives_its_removal(directory):
    model = train_related_task(load_adapter(directory), 40)
    related, _, child = model.concepts
    assert related.id in child.parents and not child.is_merged
    assert compute_accuracy(model, 1, shift=-20) > 0.9
    assert compute_accuracy(model, 0) == compute_accuracy(model, 2) == 1
    input_ids = create_related_batch(1, 16, 0)["input_ids"][:, :PROMPT_LENGTH]
    expected = compute_logits(model, input_ids)[:, -1]
    model.concepts.remove(related.id)
    torch.testing.assert_close(compute_logits(model, input_ids)[:, -1], expected)


def test_the_spawning_step_applies_the_gradient_at_the_inherited_weights(directory):
    model, batch = load_adapter(directory), create_related_batch(1, 8, 1)
    model.peft_config["default"].late_onset = 0.0
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.0)

    def run_step():
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1e-3)
        optimizer.step()
        return torch.cat([parameter.grad.flatten() for parameter in parameters])

    recomputed, expected = run_step(), run_step()
    assert model.concepts.adapter.engine.state.parents
    torch.testing.assert_close(recomputed, expected, atol=1e-7, rtol=1e-2)


def test_without_warm_start_a_concept_has_no_parent():
    model = train_related_task(train_task(create_rce_model(warm_start=False), 0), 20)
    assert [concept.parents for concept in model.concepts] == [(), ()]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ({(): 100, ("a",): 60, ("child",): 62, ("grandchild",): 70}, ("grandchild",)),
        ({(): 100, ("a",): 60, ("child",): 62, ("grandchild",): 90}, ("child",)),
        ({(): 61, ("a",): 60, ("child",): 62}, ("a",)),
        ({(): 100, ("a",): 60, ("b",): 61}, ("a",)),
        ({(): 100, ("a", "b"): 60, ("child",): 61}, ("a", "b")),
        ({(): 60, ("child",): 61}, ()),
    ],
)
def test_a_descendant_replaces_the_best_parent_if_it_is_nearly_as_good(lengths, expected):
    edit = Edit.from_basis(torch.zeros(1, 2, 1))
    parents = {"a": (), "b": (), "child": ("a",), "grandchild": ("child",)}
    concepts = [Concept(edit, torch.empty(0), torch.empty(0), id=id, parents=own) for id, own in parents.items()]
    assert choose_parents(concepts, lengths) == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_pair_is_inherited_as_its_sum_if_that_fits_in_one_rank(seed):
    torch.manual_seed(seed)
    edits = [Edit(torch.randn(1, 12, 2), torch.randn(1, 2), torch.randn(1, 2, 12)).pad_rank(4) for _ in range(2)]
    parents = [Concept(edit, torch.empty(0), torch.rand(2, 1, 12) + 0.5) for edit in edits]
    lineage, states, weights = create_lineage(parents), torch.randn(5, 12), torch.ones(5, 1)
    expected = sum(compute_delta(states, edit.split_layers()[0], weights) for edit in edits)
    assert lineage.parents == tuple(parent.id for parent in parents) and lineage.edit.rank == 4
    actual = compute_delta(states, lineage.edit.split_layers()[0], weights)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
