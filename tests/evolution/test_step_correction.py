"""The correction of Adam's step."""

import pytest
import torch
from torch.testing import assert_close

from peft_rce.evolution.step_correction import correct_step, orthogonalize_rows
from tests.learning import create_rce_model, create_task_batch, run_steps


@pytest.mark.parametrize("seed", range(4))
def test_orthogonalization_equalizes_singular_values_and_adds_no_direction(seed):
    generator = torch.Generator().manual_seed(seed)
    left, right = (torch.linalg.qr(torch.randn(3, size, 4, generator=generator)).Q for size in (4, 40))
    result = orthogonalize_rows(left * torch.tensor([50.0, 5.0, 1.0, 0.0]) @ right.mT * 10.0 ** (-3 * seed))
    values = left.mT @ result @ right
    assert_close(values, values.diagonal(dim1=1, dim2=2).diag_embed(), atol=1e-3, rtol=0)
    assert values[:, 3, 3].abs().max() < 1e-3
    assert_close(values.diagonal(dim1=1, dim2=2)[:, :3], torch.full((3, 3), 3**-0.5), atol=0.2, rtol=0)


def test_a_step_is_turned_halfway_to_the_gradient_and_doubled():
    before = {"candidate_write": torch.ones(2, 1, 2), "candidate_bias": torch.zeros(2, 1)}
    after = {"candidate_write": torch.tensor([[[2.0, 1.0]], [[1.0, 1.0]]]), "candidate_bias": torch.ones(2, 1)}
    gradients = {"candidate_write": torch.tensor([0.0, -7.0]).expand(2, 1, 2), "candidate_bias": torch.ones(2, 1)}
    expected = torch.tensor([[[1 + 2**0.5, 1 + 2**0.5]], [[1.0, 1.0]]])
    assert_close(correct_step(before, after, gradients), after | {"candidate_write": expected})


@pytest.mark.parametrize(
    ("optimizer_class", "correct_steps", "factor"),
    [(torch.optim.Adam, True, 2), (torch.optim.Adam, False, 1), (torch.optim.NAdam, True, 1)],
)
def test_only_the_steps_of_adam_are_corrected(optimizer_class, correct_steps, factor):
    model = create_rce_model(correct_steps=correct_steps)
    weight = model.concepts.adapter.engine.parameters.candidate_write_0
    optimizer, lengths = optimizer_class([p for p in model.parameters() if p.requires_grad], 1e-3), []
    # The hooks of an optimizer run before the global one that corrects the step.
    optimizer.register_step_post_hook(lambda *_: lengths.append(weight.norm().item()))
    run_steps(model, optimizer, [create_task_batch(0, 8)])
    assert weight.norm().item() == pytest.approx(factor * lengths[0])
    assert lengths[0] > 0
