"""`generate_batch` must give the tokens and the log-probabilities of an uncached forward pass."""

import copy
import random
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from peft import get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.requests import RequestState

from peft_rce import RCEConfig
from peft_rce.modeling.paged_forward import PagedForward
from peft_rce.modeling.paged_state import RequestRouting, ScheduledSequence
from peft_rce.tuner.snapshot import create_snapshot
from tests.learning import (
    PROMPT_LENGTH,
    compute_reply_logits,
    create_base_model,
    create_rce_model,
    create_task_batch,
    train_task,
)


@cache
def get_model(kind="keys"):
    if kind == "keys":
        return train_task(train_task(create_rce_model(), 0, 20), 1, 20)
    if kind == "sliding":
        base = create_base_model("mistral", sliding_window=4)
        return train_task(get_peft_model(base, RCEConfig(task_type="CAUSAL_LM")), 0, 20)
    return get_peft_model(create_base_model(), RCEConfig.paper(task_type="CAUSAL_LM", init_weights=False)).eval()


def create_prompts(seed=0):
    """Return prompts of two tasks and of none, of several lengths. Some share a prefix that ends inside a reply."""
    rng = random.Random(seed)
    prompts = [
        row[:PROMPT_LENGTH] for task in (0, 1, 4) for row in create_task_batch(task, 3, seed=seed)["input_ids"].tolist()
    ]
    return [*prompts, [25], *(prompts[0] + rng.choices(range(20, 60), k=count) for count in (1, 2, 2, 9, 40))]


def generate_batch(model, prompts, *, sample_count=1, token_count=6, **options):
    generation_config = GenerationConfig(
        max_new_tokens=token_count,
        eos_token_id=-1,
        do_sample=sample_count > 1,
        top_k=None,
        num_return_sequences=sample_count,
    )
    options = {"page_size": 4, "num_blocks": 128, "max_batch_tokens": 128, "return_logprobs": True} | options
    outputs = list(model.generate_batch(prompts, generation_config, ContinuousBatchingConfig(**options)).values())
    assert [output.error for output in outputs] == [None] * len(prompts) * sample_count
    return outputs


def compute_log_probs(model, output):
    log_probs = compute_reply_logits(model, output.prompt_ids, output.generated_tokens).log_softmax(-1)
    return log_probs[range(6), output.generated_tokens]


def assert_matches_uncached(model, outputs):
    expected = torch.stack([compute_log_probs(model, output) for output in outputs])
    torch.testing.assert_close(torch.tensor([output.logprobs for output in outputs]), expected, atol=1e-3, rtol=0)
    with model.disable_adapter():
        assert (torch.stack([compute_log_probs(model, output) for output in outputs]) - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("keys", {}),
        ("keys", {"max_batch_tokens": 5}),
        ("keys", {"max_requests_per_batch": 2}),
        ("keys", {"allow_block_sharing": False, "scheduler_type": "prefill_first", "max_batch_tokens": 16}),
        ("keys", {"sample_count": 3}),
        ("sliding", {"max_batch_tokens": 16}),
        ("paper", {"max_batch_tokens": 11}),
    ],
)
def test_generate_batch_matches_uncached_pass(kind, options):
    assert_matches_uncached(get_model(kind), generate_batch(get_model(kind), create_prompts(), **options))


def test_preempted_request_matches_uncached_pass(monkeypatch):
    preempted, restart = [], RequestState.create_equivalent_initial_request
    monkeypatch.setattr(RequestState, "create_equivalent_initial_request", lambda s: preempted.append(s) or restart(s))

    outputs = generate_batch(get_model(), create_prompts()[:-1], num_blocks=8, safety_margin=0.0)

    assert preempted
    assert_matches_uncached(get_model(), outputs)


def test_persistent_manager_shares_no_block_between_libraries():
    model, prompt = copy.deepcopy(get_model()), [*create_task_batch(0, 1)["input_ids"][0].tolist()[:-1], 30, 31]
    generation_config = GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    config = ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=32, return_logprobs=True)
    with model.disable_adapter():
        model.generate_batch([prompt], generation_config, config, persistent_manager=True)

    outputs = model.generate_batch([prompt], generation_config, config, persistent_manager=True)

    assert_matches_uncached(model, list(outputs.values()))


def test_decode_step_reads_nothing_from_the_device(monkeypatch):
    """A tensor on the meta device has no values, so any read raises an error. That device has no autocast."""
    snapshot = create_snapshot([get_model().concepts.adapter])
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    routings = [RequestRouting(snapshot) for _ in range(40)]
    for position in (0, 1):
        sequences = [ScheduledSequence(routing, index, position, 1, True, []) for index, routing in enumerate(routings)]
        forward = PagedForward(sequences, torch.zeros(1, 40, dtype=torch.int32, device="meta"), 2, None)
        for layer in range(4):
            forward.edit_layer_input(layer, torch.zeros(1, 40, 32, device="meta"))
        forward.save_states()

    assert {(len(routing.targets), len(routing.block_states)) for routing in routings} == {(2, 1)}


def test_unsupported_setups_are_rejected():
    with pytest.raises(ValueError, match=r"continuous batching.*use_cuda_graph"):
        generate_batch(get_model(), [[25]], use_cuda_graph=True)

    config = ContinuousBatchingConfig(page_size=4, num_blocks=8, max_batch_tokens=8)
    manager = ContinuousBatchingManager(get_model().get_base_model(), GenerationConfig(max_new_tokens=1), config)
    manager.add_request([25, 26])
    manager.start()
    output = manager.get_result(timeout=30)
    manager.stop()
    assert "init_continuous_batching" in output.error
