"""Seeded property tests of edits, against direct computations."""

import pytest
import torch
from torch.testing import assert_close

from peft_rce.concepts.edit import Edit, compute_delta
from peft_rce.evolution.merge import merge_edits


@pytest.fixture(autouse=True, params=range(4))
def _seed_torch(request):
    with torch.random.fork_rng():
        torch.manual_seed(request.param)
        yield


def create_edit(s=2, d=12, r=3):
    return Edit(torch.randn(s, d, r), torch.randn(s, r), torch.randn(s, r, d))


def apply_edit(edit, hidden_states):
    return compute_delta(hidden_states, edit.split_layers()[1], torch.ones(1))


def test_delta_is_equation_1():
    edit, hidden_states = create_edit(), torch.randn(5, 12)
    rms = hidden_states.square().mean(-1, keepdim=True).sqrt()
    assert_close(apply_edit(edit, hidden_states), (hidden_states @ edit.read[1] + rms * edit.bias[1]) @ edit.write[1])


def test_concatenation_adds_and_padding_changes_nothing():
    first, second, hidden_states = create_edit(), create_edit(r=5), torch.randn(5, 12)
    expected = apply_edit(first, hidden_states) + apply_edit(second, hidden_states)
    assert_close(apply_edit(Edit.concatenate([first, second]).pad_rank(11), hidden_states), expected, atol=1e-4, rtol=0)


def test_merged_edit_is_the_best_of_its_rank():
    first, second = create_edit(s=1), create_edit(s=1)
    moments = torch.stack([torch.randn(1, 12), torch.rand(1, 12) + 0.5])
    states = torch.cat([moments[0, 0] + moments[1, 0].sqrt() * torch.randn(20000, 12), torch.ones(20000, 1)], dim=1)

    def compute_output(edit):
        return states @ torch.cat([edit.read[0], edit.bias[:1]]) @ edit.write[0]

    merged, lost_energy = merge_edits([(0.7, first), (0.3, second)], moments)
    target = 0.7 * compute_output(first) + 0.3 * compute_output(second)
    assert (compute_output(merged) - target).square().sum() < 1.02 * torch.linalg.svdvals(target)[3:].square().sum()
    assert 0 < lost_energy < 0.5
    assert merge_edits([(0.7, first), (0.3, first)], moments)[1] < 1e-6
