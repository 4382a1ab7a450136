"""`RCEConfig.paper()` against the paper's equations, written out as literally as a causal model allows."""

import math

import pytest
import torch
from peft import get_peft_model
from torch.nn.functional import silu
from torch.testing import assert_close

from peft_rce import RCEConfig
from peft_rce.concepts.edit import Edit
from peft_rce.evolution import generator, losses, mdl, merge
from peft_rce.evolution.candidate import CandidateParameters
from peft_rce.modeling.decoder import Decoder
from tests.learning import compute_logits, create_base_model, create_rce_model, create_task_batch, train_task


def paper_model(**overrides):
    return get_peft_model(create_base_model(), RCEConfig.paper(task_type="CAUSAL_LM", **overrides))


def get_parameters(model):
    return model.concepts.adapter.engine.parameters


def test_the_published_values():
    config = RCEConfig.paper()
    assert (config.r, config.top_k, config.max_concepts, config.prune_above) == (16, 2, 128, 96)
    assert (config.spawn_score, config.mdl_weight, config.merge_interval, config.merge_weight) == (5, 0.5, 800, 0.002)
    assert (config.orthogonality_weight, config.orthonormality_weight, config.gate_entropy_weight) == (0.05, 0.02, 0.01)
    assert (config.generator_width, config.candidate_noise) == (512, 0.03)
    assert config.create_layout(Decoder.from_model(create_base_model(num_hidden_layers=32))).target_layers == (18,)


def test_the_forward_pass_is_equation_1():
    model, ids = train_task(paper_model(), 0, 30), create_task_batch(0, 3)["input_ids"]
    weights, concepts = get_parameters(model).copy_weights(), list(model.concepts)
    assert len(concepts) == 4

    def inject(_, args):
        h, out = args[0], args[0].clone()
        x = h / h.square().mean(-1, keepdim=True).sqrt()
        for b in range(len(h)):
            for t in range(1, h.shape[1]):
                hidden = silu(x[b, 1 : t + 1].mean(0) @ weights["gate_first"][0] + weights["gate_offset"])
                p = torch.stack([c.gate[:-1] @ hidden + c.gate[-1] for c in concepts]).softmax(0)
                active = p.topk(2).indices
                for i in active:
                    basis = concepts[i].edit.read[0]
                    out[b, t] += p[i] / p[active].sum() * basis @ basis.T @ h[b, t]
        return out

    literal = create_base_model()
    literal.model.layers[2].register_forward_pre_hook(inject)
    assert_close(compute_logits(model, ids), compute_logits(literal, ids), atol=1e-4, rtol=1e-4)


def test_the_failure_score_is_equation_2():
    p = [0.5, 0.3, 0.2]
    expected = -sum(x * math.log(x) for x in p) / (0.5 - 0.3)
    assert losses.compute_failure_score(torch.tensor(p).log()).item() == pytest.approx(expected, rel=1e-4)


def test_the_best_orthonormal_proposal_wins_as_in_algorithm_1():
    rng = torch.Generator().manual_seed(0)
    raw, states = torch.randn(12, 3, generator=rng) / 12**0.5, torch.randn(20, 12, generator=rng)
    proposals = generator.propose_bases(raw, 5, 0.03, rng)
    errors = torch.stack([(states - states @ B @ B.T).square().sum() for B in proposals])
    assert_close(proposals.mT @ proposals, torch.eye(3).expand(5, 3, 3))
    assert len(errors.unique()) == 5
    assert torch.equal(generator.select_best_basis(proposals, states), proposals[errors.argmin()])
    assert_close(mdl.compute_reconstruction_gain(proposals, states), (states.square().sum() - errors) / 20)


def test_description_length_and_acceptance_are_equations_4_5_and_7():
    basis, g, prior = torch.linalg.qr(torch.randn(1, 12, 3)).Q, 0.4, mdl.SPARSE_PRIOR
    kl = g * math.log(g / prior) + (1 - g) * math.log((1 - g) / (1 - prior))
    omega = mdl.RANK_WEIGHT * torch.linalg.matrix_norm(basis[0], "nuc").item() + kl
    assert mdl.compute_description_length(Edit.from_basis(basis), g) == pytest.approx(omega, rel=1e-4)
    assert (mdl.passes_mdl_test(1.01, 2, 0.5), mdl.passes_mdl_test(0.99, 2, 0.5)) == (True, False)
    assert [merge.is_merge_beneficial(synergy, (5, 4, 3), 0.1) for synergy in (0.19, 0.21)] == [True, False]
    assert len(train_task(paper_model(mdl_weight=1e3), 0, 3).concepts) == 0


def test_the_penalties_are_equation_9():
    torch.manual_seed(0)
    new, old, g = torch.randn(12, 3), [torch.randn(12, 3) for _ in range(2)], torch.tensor([0.2, 0.8])

    def pairs(bases):
        return sum((a.T @ b).square().sum() for a in bases for b in bases if a is not b)

    assert_close(losses.compute_overlap(new[None], torch.cat(old, dim=1)[None]), pairs([new, *old]) - pairs(old))
    assert_close(losses.compute_orthonormality_error(new[None]), (new.T @ new - torch.eye(3)).square().sum())
    assert_close(losses.compute_gate_entropy(g[None]), -(g * g.log()).sum())


def test_the_constraint_is_equation_11():
    logits, reference = torch.randn(4, 9, requires_grad=True), torch.randn(4, 9).log_softmax(-1)
    literal = (logits.softmax(-1) * (logits.log_softmax(-1) - reference)).sum(-1)
    kl, gradient = losses.compute_kl_and_gradient(logits.detach().log_softmax(-1), reference)
    assert_close(kl, literal)
    assert_close(gradient, torch.autograd.grad(literal.sum(), logits)[0])
    assert losses.update_kl_multiplier(0.2, 1.0, 0.5) > 0.2 > losses.update_kl_multiplier(0.2, 0.1, 0.5)
    assert losses.update_kl_multiplier(0.01, 0.0, 5.0) == 0


@pytest.mark.parametrize("make", [paper_model, lambda: create_rce_model(generator=True)])
def test_every_weight_of_the_generator_learns_from_the_task(make):
    model = make()
    model.peft_config["default"].orthonormality_weight = 0
    before = get_parameters(model).copy_weights()
    after = get_parameters(train_task(model, 0, 5, weight_decay=0)).copy_weights()
    moved = [not torch.equal(before[name], after[name]) for name in before if name.startswith("generator")]
    assert moved == [True] * 4


def test_the_generator_is_small_at_7b_width():
    config = RCEConfig.paper()
    layout = config.create_layout(Decoder.from_model(create_base_model()))
    parameters = CandidateParameters(type(layout)(4096, 16, layout.target_layers, layout.views), config)
    assert sum(w.numel() for name, w in parameters.named_parameters() if name.startswith("generator")) < 3e6
