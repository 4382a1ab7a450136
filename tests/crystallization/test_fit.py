"""The trust region, the regression and the algebra of factors, each against a dense computation."""

import random
from dataclasses import replace
from itertools import islice

import pytest
import torch

from peft_rce import crystallize
from peft_rce.crystallization import fit
from peft_rce.crystallization.examples import DistillationExample, generate_negatives
from peft_rce.crystallization.lora import Factors
from tests.crystallization.support import (
    FAST_SETTINGS,
    TOKENIZER,
    compute_log_probs,
    create_base,
    create_rows,
    load_lora,
)
from tests.devices.simulation import simulate_device
from tests.devices.transfers import record_transfers

GENERIC = [{"text": f"The cat and the dog walk {way} {n} times."} for way in ("north", "east") for n in range(8)]


def compute_kl(teacher, student, rows):
    p, q = (torch.cat(compute_log_probs(model, rows)) for model in (teacher, student))
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize("epsilon", [1e3, 1e-3])
def test_the_saved_change_is_inside_the_trust_region_on_held_out_text(trained, model, tmp_path, epsilon):
    first, settings = trained.directory / "colors", replace(FAST_SETTINGS, epsilon=epsilon)
    arguments = create_rows("directions"), TOKENIZER, create_rows("colors", 16), first
    result = crystallize(model, *arguments, generic=GENERIC, settings=settings, allow_lossy=True)
    result.save_pretrained(tmp_path)
    held_out = random.Random(settings.seed).sample(GENERIC, len(GENERIC))[: len(GENERIC) // 8]
    quadratic_form = 2 * compute_kl(load_lora(first), load_lora(tmp_path), held_out)
    assert quadratic_form == pytest.approx(result.report.trust_region, rel=1e-2)
    assert compute_kl(create_base(), load_lora(tmp_path), held_out) == pytest.approx(result.report.drift_kl, rel=1e-2)
    # The loose bound shows that the tight one was active.
    assert (1e-2 if epsilon > 1 else epsilon / 10) < quadratic_form <= epsilon


def test_negatives_are_generic_text_with_spans_of_the_completions():
    generic = DistillationExample(0, torch.arange(10, 49), torch.arange(11, 50))
    task = DistillationExample(0, torch.tensor([5, 6, 90, 91]), torch.tensor([-100, 90, 91, 1]))
    negatives = list(islice(generate_negatives([generic], [task], random.Random(0)), 20))
    for negative in negatives:
        original = [id for id in negative.input_ids.tolist() if id < 90]
        assert original == list(range(10, 10 + len(original))) and len(negative.input_ids) == 39
        assert torch.equal(negative.shift_labels[:-1], negative.input_ids[1:])
    assert {id for negative in negatives for id in negative.input_ids.tolist() if id >= 50} == {90, 91}


@pytest.mark.parametrize("seed", range(20))
def test_sums_and_padding_keep_the_weight_change(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    inputs, outputs = rng.randint(1, 12), rng.randint(1, 12)

    def sample_factors(up):
        size = 10 ** rng.uniform(-6, 6)
        return Factors(torch.randn(up.shape[1], inputs, generator=generator) * size, up / size)

    first = sample_factors(torch.randn(outputs, rng.randint(1, 6), generator=generator))
    second = sample_factors(torch.randn(outputs, rng.randint(1, 6), generator=generator))
    for other, max_rank in (
        (second, min(first.rank + second.rank, outputs)),
        (sample_factors(first.up * 1.0), first.rank),
    ):
        total = first.add_factors(other)
        expected, padded = first.up @ first.down + other.up @ other.down, total.pad_rank(20)
        assert total.rank <= max_rank
        assert (padded.up @ padded.down - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("seed", range(5))
def test_the_regression_finds_the_rank_and_protects_other_text(seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, others = (torch.randn(200, 30, generator=generator) for _ in range(2))
    # The two kinds of text share the inputs from 10 to 20.
    inputs[:, 20:], others[:, :10] = 0, 0
    targets = inputs @ torch.randn(30, 3, generator=generator) @ torch.eye(3, 8)
    ridge = torch.full((30,), 0.1)
    regression = fit.solve_regression(inputs, targets, ridge, 8)
    free = regression.compute_factors()
    assert regression.required_rank == free.rank == 3
    expected = torch.linalg.solve(inputs.T @ inputs + ridge.diag(), inputs.T @ targets).T
    torch.testing.assert_close(free.up @ free.down, expected, atol=1e-3, rtol=0)
    protected = fit.solve_regression(torch.cat([inputs, 3 * others]), torch.cat([targets, 0 * targets]), ridge, 8)
    assert protected.compute_factors().compute_delta(others).norm() < 0.2 * free.compute_delta(others).norm()
    assert fit.solve_regression(inputs, targets, ridge, 2).compute_factors().rank == 2


def test_a_wide_module_reads_only_its_largest_inputs(monkeypatch):
    monkeypatch.setattr(fit, "_MAX_INPUT_SIZE", 4)
    inputs = torch.randn(100, 12, generator=torch.Generator().manual_seed(0))
    inputs[:, :8] *= 0.01
    factors = fit.solve_regression(inputs, inputs[:, 8:], torch.full((12,), 0.01), 4).compute_factors()
    assert not factors.down[:, :8].any()
    torch.testing.assert_close(factors.compute_delta(inputs), inputs[:, 8:], atol=0.02, rtol=0)


def test_a_device_fits_and_distills_the_crystal_of_the_cpu(trained, model, monkeypatch):
    def create_crystal():
        settings = replace(FAST_SETTINGS, epochs=0.05, max_kl=0.0, max_tokens=100)
        arguments = create_rows("directions", 16), TOKENIZER, create_rows("colors", 8), trained.crystal
        return crystallize(model, *arguments, generic=GENERIC, settings=settings, allow_lossy=True)

    expected, devices, solve = create_crystal(), set(), torch.linalg.solve_triangular
    monkeypatch.setattr(torch.linalg, "solve_triangular", lambda a, b, **k: devices.add(a.device) or solve(a, b, **k))
    with simulate_device() as device:
        model.to(device)
        with record_transfers() as transfers:
            actual = create_crystal()

    assert devices == {device}
    assert transfers and [transfer for transfer in transfers if ".compute_delta:" in transfer.caller] == []
    changes = [{name: up @ down for name, (down, up) in crystal.lora.items()} for crystal in (actual, expected)]
    torch.testing.assert_close(*changes, atol=1e-3, rtol=1e-3)
