"""A token's route depends on the tokens before it in its own row, and on nothing else."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close
from transformers import DynamicCache

from peft_rce import RCEConfig
from tests.learning import (
    PROMPT_LENGTH,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
    train_task,
)

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
A, B = (create_task_batch(task, 4)["input_ids"] for task in (0, 1))
# The route changes within each sequence, which exposes a stale or leaking pooling state.
MIXED = torch.cat([A[:, :-1], B[:, :-1], B[:, 1:-1]], dim=1)


@pytest.fixture(scope="module", params=["default", "paper"])
def model(request):
    if request.param == "default":
        model = train_task(train_task(create_rce_model(), 0), 1)
    else:
        model = train_task(get_peft_model(create_base_model(), RCEConfig.paper(task_type="CAUSAL_LM")), 0, 20)
    assert len(model.concepts) >= 2
    assert (compute_logits(model, MIXED) - compute_logits(create_base_model(), MIXED)).abs().max() > 0.5
    return model


def traced(model, ids, **inputs):
    with model.concepts.trace() as trace:
        return compute_logits(model, ids, **inputs), trace.gates


def test_a_new_adapter_is_exactly_the_base_model():
    model, expected = create_rce_model(), compute_logits(create_base_model(), MIXED)
    assert torch.equal(compute_logits(model.eval(), MIXED), expected)
    assert torch.equal(model.train()(MIXED).logits, expected)


def test_disable_adapter_gives_the_base_model_exactly(model):
    with model.disable_adapter():
        assert torch.equal(compute_logits(model, MIXED), compute_logits(create_base_model(), MIXED))


def test_no_concept_gives_the_base_model_exactly():
    model, other = train_task(create_rce_model(), 0), create_task_batch(4, 32)["input_ids"]
    logits, gates = traced(model, other)
    untouched = ~gates.flatten(1).any(1)
    assert untouched.sum() >= 8
    assert torch.equal(logits[untouched], compute_logits(create_base_model(), other)[untouched])


def test_grouping_tokens_by_concept_changes_nothing(model, monkeypatch):
    expected = compute_logits(model, MIXED)
    monkeypatch.setattr("peft_rce.concepts.token_groups._MAX_GATHERED_TOKENS", MIXED.numel())
    assert_close(compute_logits(model, MIXED), expected, **CLOSE)


def test_the_last_token_changes_nothing_before_it(model):
    changed = MIXED.clone()
    changed[:, -1] = 300
    for first, second in zip(traced(model, MIXED), traced(model, changed), strict=True):
        assert_close(first[:, :-1], second[:, :-1], **CLOSE)
    training = copy.deepcopy(model).train()
    labels = MIXED.masked_fill(torch.arange(MIXED.shape[1]) < 12, -100)
    first, second = (training(ids, labels=labels).logits for ids in (MIXED, changed))
    assert_close(first[:, :-1], second[:, :-1], **CLOSE)


@pytest.mark.parametrize("prompt", [1, 6])
@pytest.mark.parametrize("cache", [DynamicCache, None])
def test_cached_steps_equal_one_pass(model, prompt, cache):
    with torch.no_grad():
        output = model(MIXED[:, :prompt], cache=cache and cache(), use_cache=True)
        steps = [output.logits]
        steps += [model(token[:, None], cache=output.cache).logits for token in MIXED[:, prompt:].T]
    assert_close(torch.cat(steps, dim=1), compute_logits(model, MIXED), **CLOSE)


@pytest.mark.parametrize("prompt", [1, 9])
@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}]
)
def test_decoding_equals_teacher_forcing(model, prompt, options):
    ids = MIXED[:1].repeat(1, 2)[:, -prompt - 20 if prompt > 1 else -1 :]
    output = model.generate(
        ids, max_new_tokens=12, eos_token_id=None, output_logits=True, return_dict_in_generate=True, **options
    )
    forced = compute_logits(model, output.sequences)[:, ids.shape[1] - 1 : -1]
    assert_close(torch.stack(output.logits, dim=1), forced, **CLOSE)


@pytest.mark.parametrize("cache", [None, "static"])
def test_beams_and_padded_batches_decode_as_without_a_cache(model, cache):
    mask = (torch.arange(10) >= torch.tensor([[0], [3], [6], [9]])).long()
    options = {"attention_mask": mask, "num_beams": 3, "max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 1}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    cached = model.generate(MIXED[:, :10], cache_implementation=cache, **options)
    plain = model.generate(MIXED[:, :10], use_cache=False, **options)
    assert torch.equal(cached.sequences, plain.sequences)
    assert_close(cached.sequences_scores, plain.sequences_scores, **CLOSE)


def test_a_cropped_cache_forgets_the_cropped_tokens(model):
    with torch.no_grad():
        cache = model(torch.cat([MIXED[:, :6], A], dim=1), use_cache=True).cache
        cache.crop(-A.shape[1])
        assert_close(model(MIXED[:, 6:], cache=cache).logits, compute_logits(model, MIXED)[:, 6:], **CLOSE)


def test_a_cache_filled_without_the_adapter_is_refused(model):
    with torch.no_grad():
        with model.disable_adapter():
            cache = model(A, use_cache=True).cache
        with pytest.raises(ValueError, match="filled without the concepts"):
            model(B, cache=cache)


def pad(tensor, side, value):
    return torch.nn.functional.pad(tensor, (3, 0) if side == "left" else (0, 3), value=value)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_logit_or_gate(model, side):
    mask = pad(torch.ones_like(MIXED), side, 0)
    for padded, alone in zip(
        traced(model, pad(MIXED, side, 77), attention_mask=mask), traced(model, MIXED), strict=True
    ):
        assert_close(padded[mask.bool()], alone.flatten(0, 1), **CLOSE)


def as_given(batch, how):
    if how == "packed":
        positions = torch.arange(batch["input_ids"].shape[1]).repeat(len(batch["input_ids"]))[None]
        return {name: rows.view(1, -1) for name, rows in batch.items()} | {
            "position_ids": positions,
            "use_cache": False,
        }
    ids, labels = batch["input_ids"], batch["labels"]
    mask = pad(torch.ones_like(ids), how, 0)
    return {"input_ids": pad(ids, how, 77), "labels": pad(labels, how, -100), "attention_mask": mask}


@pytest.mark.parametrize("how", ["left", "right", "packed"])
def test_padding_and_packing_change_no_failure_score_or_usage(how):
    plain = [create_task_batch(0, 8, seed=seed) for seed in range(12)]
    results = []
    for batches in (plain, [as_given(batch, how) for batch in plain]):
        model = create_rce_model(spawn_on="entropy", trial_steps=99)
        run_steps(model, create_optimizer(model, 1e-3), batches)
        (concept,) = model.concepts
        results.append(
            (model.concepts.events[0].reason, concept.rows, concept.usage, concept.gain, compute_logits(model, A))
        )
    assert "failure score" in results[0][0]
    assert results[0][:2] == results[1][:2]
    assert_close(results[0][2:], results[1][2:], atol=5e-3, rtol=1e-3)


def test_packed_rows_do_not_leak(model):
    positions = torch.arange(A.shape[1]).repeat(2)[None].expand(len(A), -1)
    packed = compute_logits(model, torch.cat([A, B], dim=1), position_ids=positions, use_cache=False)
    assert_close(packed[:, A.shape[1] :], compute_logits(model, B), **CLOSE)


def test_one_row_never_changes_another(model):
    together = compute_logits(model, torch.cat([A, B]))
    assert_close(together, torch.cat([compute_logits(model, row[None]) for row in torch.cat([A, B])]), **CLOSE)


def edited_by_hand(model, ids, gates):
    base, target_layers = create_base_model(), model.concepts.library.layout.target_layers

    def create_hook(index):
        def hook(_, args):
            h = args[0]
            rms = h.square().mean(-1, keepdim=True).sqrt()
            edits = [concept.edit.to() for concept in model.concepts]
            deltas = [(h @ edit.read[index] + rms * edit.bias[index]) @ edit.write[index] for edit in edits]
            return h + torch.einsum("btn,nbtd->btd", gates, torch.stack(deltas))

        return hook

    for index, layer in enumerate(target_layers):
        base.model.layers[layer].register_forward_pre_hook(create_hook(index))
    return compute_logits(base, ids)


def test_the_traced_gates_rebuild_the_edit(model):
    logits, gates = traced(model, MIXED)
    assert (gates != 0).sum(-1).max() <= 2
    assert not gates[:, 0].any()
    assert_close(edited_by_hand(model, MIXED, gates), logits, **CLOSE)


def test_scaling_acts_on_the_edit_and_leaves_routing_alone(model):
    ids, (_, gates) = [concept.id for concept in model.concepts], traced(model, MIXED)
    with model.concepts.scale(dict.fromkeys(ids, 0.0)):
        assert torch.equal(compute_logits(model, MIXED), compute_logits(create_base_model(), MIXED))
    with model.concepts.scale(dict.fromkeys(ids, -1.0)):
        assert_close(compute_logits(model, MIXED), edited_by_hand(model, MIXED, -gates), **CLOSE)
    with model.concepts.scale({ids[0]: 0.0}):
        assert torch.equal(traced(model, MIXED)[1][..., 1:], gates[..., 1:])
    with pytest.raises(KeyError, match=f"unknown concept 'nope'.*{ids[0]}"), model.concepts.scale({"nope": 0.0}):
        pass


@pytest.mark.parametrize(("top_k", "steps"), [(1, 12), (2, 2)], ids=["top-1", "one concept"])
def test_a_learned_gate_has_a_gradient(top_k, steps):
    model = train_task(create_rce_model(gate="learned", top_k=top_k, spawn_on="entropy", admission="always"), 0, steps)
    assert len(model.concepts) == (2 if top_k == 1 else 1)
    model.train()(**create_task_batch(0, 8)).loss.backward()
    (gradient,) = (p.grad for name, p in model.named_parameters() if name.endswith("gate_first"))
    assert gradient.abs().max() > 0


def test_a_call_that_raised_leaves_nothing_behind(model):
    expected = compute_logits(model, B)

    def fail(*_):
        raise KeyboardInterrupt

    handle = model.get_base_model().model.layers[-1].register_forward_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        model.generate(A[:, :PROMPT_LENGTH], max_new_tokens=3)
    handle.remove()
    assert torch.equal(compute_logits(model, B), expected)


def test_two_threads_equal_two_serial_calls(model):
    inputs = [A, MIXED[:2], B[:3]] * 10
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda ids: compute_logits(model, ids), inputs))
    for ids, result in zip(inputs, results, strict=True):
        assert torch.equal(result, compute_logits(model, ids))
