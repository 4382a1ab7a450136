"""Sampling and the engine, without a server."""

import asyncio

import pytest
import torch
from transformers import GenerationConfig, TopPLogitsWarper

from peft_rce.modeling.paged_state import LibrarySnapshot, RequestRouting
from peft_rce.serving.engine import BatchingEngine
from peft_rce.serving.errors import RequestError
from peft_rce.serving.sampling import Sampler, create_generation_config, select_tokens
from peft_rce.serving.schemas import CompletionRequest
from tests.learning import create_rce_model
from tests.serving.mock_graphs import enable_mock_graphs
from tests.tiny import create_tiny_model

PROMPT_IDS = [20, 21, 22, 23]
MAX_LENGTH = 40


@pytest.fixture(scope="module")
def model():
    return create_tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    engine = BatchingEngine(model, cache_tokens=64)
    yield engine
    engine.stop_thread()


def create_sampler(model, defaults=None, **fields):
    request = CompletionRequest(prompt="a", **fields)
    config = create_generation_config(defaults or GenerationConfig(), request, MAX_LENGTH, {1})
    return Sampler(model, config, request, PROMPT_IDS)


async def generate_tokens(engine, sampler):
    tokens = engine.generate_tokens(PROMPT_IDS, MAX_LENGTH, {1}, sampler, RequestRouting(LibrarySnapshot()))
    return [token_id async for token_id in tokens]


def test_samples_of_one_batch_have_their_requested_distributions(model):
    cases = [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"top_p": 0.7}, [5, 3, 0]),
        ({"min_p": 0.5}, [5, 3, 0]),
        ({"top_k": 1}, [1, 0, 0]),
        ({"temperature": 0}, [1, 0, 0]),
    ]
    defaults, logits = GenerationConfig(do_sample=True), torch.tensor([0.5, 0.3, 0.2]).log()
    samplers = [create_sampler(model, defaults, seed=seed, **options) for options, _ in cases for seed in (0, None)]
    torch.manual_seed(0)

    token_ids = torch.tensor(select_tokens(samplers * 1000, logits.repeat(1000 * len(samplers), 1))).view(1000, -1)

    expected = torch.tensor([weights for _, weights in cases]).repeat_interleave(2, 0)
    frequencies = torch.nn.functional.one_hot(token_ids, 3).float().mean(0)
    torch.testing.assert_close(frequencies, expected / expected.sum(1, keepdim=True), atol=0.04, rtol=0)


def test_requests_with_equal_parameters_share_one_call_of_a_warper(model, monkeypatch):
    row_counts, apply_warper = [], TopPLogitsWarper.__call__

    def record_call(self, input_ids, scores):
        row_counts.append(len(scores))
        return apply_warper(self, input_ids, scores)

    monkeypatch.setattr(TopPLogitsWarper, "__call__", record_call)
    samplers = [create_sampler(model, temperature=1, top_p=top_p) for top_p in (0.5, 0.6, 0.5, 0.5)]

    assert select_tokens([*samplers, None], 100 * torch.eye(8)) == [0, 1, 2, 3, 4]
    assert row_counts == [3, 1]


def test_penalties_and_bias(model):
    logits = torch.zeros(4)

    sampler = create_sampler(model, frequency_penalty=0.5, presence_penalty=2.0, logit_bias={3: 7.0})
    for token_id in (0, 1, 0):
        sampler.append_token(token_id, logits)
    sampler.process_scores(logits)

    assert logits.tolist() == [-3.0, -2.5, 0.0, 7.0]


def test_invalid_logits_have_finite_logprobs(model):
    sampler = create_sampler(model, logprobs=2, temperature=1)

    select_tokens([sampler], torch.tensor([[torch.nan, -torch.inf, torch.inf]]))

    assert sampler.logprobs[0][1] == [-9999] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 2.0},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(100, 300))},
        {"min_new_tokens": 5, "sequence_bias": [[[1], 100.0]]},
    ],
)
def test_generation_config_applies_as_in_generate(model, engine, settings):
    expected, default = (
        model.generate(torch.tensor([PROMPT_IDS]), max_length=MAX_LENGTH, **options)[0, len(PROMPT_IDS) :].tolist()
        for options in (settings, {})
    )

    assert (
        asyncio.run(generate_tokens(engine, create_sampler(model, GenerationConfig(**settings)))) == expected != default
    )


def test_generation_continues_after_running_out_of_memory(model, engine):
    expected = asyncio.run(generate_tokens(engine, create_sampler(model)))

    def raise_error(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    # The failed requests together exceed the KV cache, so each must release its blocks.
    with model.model.layers[2].register_forward_pre_hook(raise_error):
        for _ in range(10):
            with pytest.raises(RequestError, match="generation failed: out of memory"):
                asyncio.run(generate_tokens(engine, create_sampler(model)))

    assert asyncio.run(generate_tokens(engine, create_sampler(model))) == expected


def test_bare_model_replays_graphs_and_samples_outside_them(model, engine, monkeypatch):
    async def generate_all(engine):
        requests = [{}, {"temperature": 1, "seed": 3}, {"repetition_penalty": 2}]
        return await asyncio.gather(*(generate_tokens(engine, create_sampler(model, **fields)) for fields in requests))

    expected, graphs = asyncio.run(generate_all(engine)), enable_mock_graphs(monkeypatch)
    monkeypatch.setattr("peft_rce.serving.engine._MAX_BATCH_SEQUENCES", 4)
    BatchingEngine(create_rce_model().get_base_model(), cache_tokens=256)
    assert graphs == []

    graph_engine = BatchingEngine(model, cache_tokens=256)
    try:
        assert asyncio.run(generate_all(graph_engine)) == expected
    finally:
        graph_engine.stop_thread()
    assert len(set(map(tuple, expected))) == 3 and sum(graph.replay_count for graph in graphs) > 20


def test_recurrent_model_is_rejected_by_name():
    with pytest.raises(ValueError, match="cannot run MambaForCausalLM with continuous batching"):
        BatchingEngine(create_tiny_model("mamba"))
