"""The server and the gateway route as a forward pass does, unless a request says otherwise."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import get_peft_model
from transformers.generation.continuous_batching.requests import RequestState

from peft_rce import RCEConfig
from peft_rce.concepts.forward import LibraryForward
from peft_rce.data import encode_prompt
from peft_rce.loading import ModelSource
from peft_rce.modeling.paged_state import RequestRouting
from peft_rce.routing.router import Router
from peft_rce.serving import versions
from peft_rce.serving.backend import Backend
from peft_rce.serving.engine import BatchingEngine
from peft_rce.serving.gateway import GatewayService
from peft_rce.serving.server import ModelService
from peft_rce.tuner.snapshot import create_snapshot
from tests.editing.facts import create_base
from tests.learning import compute_reply_logits
from tests.serving.mock_backend import start_mock_backend
from tests.serving.support import (
    COLOR_PROMPT,
    FACT_PROMPT,
    OTHER_PROMPT,
    TOOL_PROMPT,
    create_messages,
    get_content,
    start_service,
    train_answer,
)
from tests.tiny import save_tiny_encoder

QUESTION, ANSWER = "one two three four five", "blue dog"


@pytest.fixture(scope="module")
def library(adapters, tmp_path_factory):
    """One concept, and a fact that the sentence encoder confirms. The base of `adapters` cannot learn a fact."""
    directory, base = tmp_path_factory.mktemp("routing"), create_base(vocab_size=400, max_position_embeddings=512)
    for part in (base, adapters.tokenizer):
        part.save_pretrained(directory / "base")
    base.name_or_path = str(directory / "base")
    model = get_peft_model(base, RCEConfig(task_type="CAUSAL_LM"))
    train_answer(model, adapters.tokenizer, COLOR_PROMPT, "red green blue")
    model.concepts.rename(model.concepts.library.ids[0], "colors")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PEFT_RCE_ENCODER", str(save_tiny_encoder(directory / "encoder")))
        row = {"id": "count", "messages": [*create_messages(QUESTION), {"role": "assistant", "content": ANSWER}]}
        assert not model.add_facts([row], adapters.tokenizer).not_learned
    model.save_pretrained(directory / "adapter")
    sources = {"bot": ModelSource.from_names(adapter=directory / "adapter")}
    return SimpleNamespace(model=model.eval(), sources=sources, ids=model.concepts.library.ids)


@pytest.fixture(scope="module")
def backend(library):
    with start_mock_backend() as backend:
        backend.lora_names, backend.kind, backend.failure, backend.requests = library.ids, "vllm", None, []
        yield backend


@pytest.fixture(scope="module", params=["server", "gateway"])
def server(request, library, backend):
    is_gateway = request.param == "gateway"
    service = (
        GatewayService(library.sources, Backend(backend.url, "backend-key", 30), 512)
        if is_gateway
        else ModelService(library.sources, 512)
    )
    with start_service(service) as server:
        server.is_gateway = is_gateway
        yield server


def list_routes(completion):
    return [concept["id"] for concept in completion.rce["concepts"]] + completion.rce["facts"]


def test_routes_and_scores_are_those_of_a_forward_pass(server, library, adapters, monkeypatch):
    history = [*create_messages(TOOL_PROMPT), {"role": "assistant", "content": "no"}]
    prompts = [COLOR_PROMPT, TOOL_PROMPT, OTHER_PROMPT, QUESTION, QUESTION + "?", "one two three four six", "Q" * 300]
    conversations = [prefix + create_messages(prompt) for prompt in prompts for prefix in ([], history)]

    def send_messages(messages):
        return server.client.chat.completions.create(model="bot", messages=messages, max_tokens=1)

    # The second half finds its prompts in the KV cache.
    with ThreadPoolExecutor(4) as pool:
        completions = list(pool.map(send_messages, conversations * 2))

    forwards, match_keys = [], LibraryForward.match_keys
    monkeypatch.setattr(
        LibraryForward, "match_keys", lambda self, *args: (forwards.append(self), match_keys(self, *args))
    )
    with torch.no_grad():
        for messages in conversations:
            library.model(input_ids=torch.tensor([encode_prompt(messages, adapters.tokenizer)]))
    routes = [[id] for id in (*library.ids, "count")] + [[]]
    assert list(map(list_routes, completions)) == [routes[forward.targets[0, -1]] for forward in forwards] * 2
    assert {int(forward.targets[0, -1]) for forward in forwards} == {-1, 0, 1}
    for completion, forward in zip(completions, forwards * 2, strict=True):
        scores = {name: float(getattr(forward.match, name)[0, -1]) or None for name in ("similarity", "confirmation")}
        assert completion.rce["scores"] == (pytest.approx(scores, abs=1e-3) if list_routes(completion) else None)
    assert completions[6].rce["scores"]["confirmation"] > 0.9


def test_fact_is_exact_under_any_sampling(server, adapters):
    options = {"temperature": 2, "presence_penalty": 2, "frequency_penalty": 2, "logit_bias": {"50": 100}}

    completion = server.send_chat(QUESTION, **options, n=8, extra_body={"repetition_penalty": 100})

    assert {choice.message.content for choice in completion.choices} == {ANSWER}


def test_request_can_turn_facts_off(server):
    completions = [
        server.send_chat(prompt, extra_body={"rce": {"facts": False}}) for prompt in (QUESTION, COLOR_PROMPT)
    ]

    assert completions[0].rce["facts"] == [] and get_content(completions[0]) != ANSWER
    assert completions[1].rce == server.send_chat(COLOR_PROMPT).rce


@pytest.mark.parametrize("stream", [False, True])
def test_request_can_require_a_match(server, backend, stream):
    options, request_count = {"extra_body": {"rce": {"require_match": True}}}, len(backend.requests)

    if stream:
        [completion] = server.send_chat(OTHER_PROMPT, **options, stream=True)
        assert completion.choices[0].delta.content == ""
    else:
        completion = server.send_chat(OTHER_PROMPT, **options, n=2)
        assert ([choice.message.content for choice in completion.choices], completion.usage.completion_tokens) == (
            ["", ""],
            0,
        )

    assert (list_routes(completion), completion.choices[0].finish_reason, len(backend.requests)) == (
        [],
        "stop",
        request_count,
    )
    assert get_content(server.send_chat(QUESTION, **options)) == ANSWER


def test_request_can_pin_a_concept(server, library, backend):
    pinned = server.send_chat(QUESTION, extra_body={"rce": {"concept": "colors"}})

    assert list_routes(pinned) == [library.ids[0]] and get_content(pinned) != ANSWER
    assert not server.is_gateway or backend.requests[-1][1]["model"] == library.ids[0]
    for options, param in (({"concept": "count"}, "rce.concept"), ({"fact": False}, "rce.fact")):
        with pytest.raises(openai.BadRequestError) as error:
            server.send_chat(QUESTION, extra_body={"rce": options})
        assert error.value.param == param


class ScriptedSampler:
    """Generates `token_ids`, and records the logits."""

    def __init__(self, token_ids):
        self.token_ids, self.logits = token_ids, []

    def process_scores(self, scores):
        scores[self.token_ids[len(self.logits)]] = torch.inf
        return False

    def append_token(self, token_id, logits):
        self.logits.append(logits.clone())


def compute_served_logits(engine, requests):
    """Return the logits of each (prompt ids, reply ids, routing), all of which are submitted at once."""

    async def generate_logits(prompt_ids, reply_ids, routing):
        sampler = ScriptedSampler(reply_ids)
        tokens = engine.generate_tokens(prompt_ids, len(prompt_ids + reply_ids), (), sampler, routing)
        assert [token_id async for token_id in tokens] == reply_ids
        return torch.stack(sampler.logits)

    async def gather_logits():
        return await asyncio.gather(*(generate_logits(*request) for request in requests))

    return asyncio.run(gather_logits())


@pytest.fixture(scope="module")
def engine(adapters):
    """Its KV cache is small enough that requests are preempted."""
    engine = BatchingEngine(adapters.model.eval().get_base_model(), cache_tokens=160)
    yield engine
    engine.stop_thread()


def test_held_routes_of_several_libraries_give_the_logits_of_a_forward_pass(engine, adapters, monkeypatch):
    preempted, restart = [], RequestState.create_equivalent_initial_request
    monkeypatch.setattr(RequestState, "create_equivalent_initial_request", lambda s: preempted.append(s) or restart(s))
    other = ModelSource.from_names(adapter=adapters.directory / "one_concept").load_model()
    # The model ends its turn and writes the next one, which releases the route and starts no other.
    reply_ids = adapters.tokenizer.encode(
        f"red green blue cat<|end|>\n[user]\n{TOOL_PROMPT}<|end|>\n[assistant]\n<call> dog"
    )
    prompts = [encode_prompt(create_messages(p), adapters.tokenizer) for p in (COLOR_PROMPT, FACT_PROMPT, OTHER_PROMPT)]
    cases = [(model, prompt_ids) for prompt_ids in prompts * 2 for model in (adapters.model, other)]

    requests = [(ids, reply_ids, RequestRouting(create_snapshot([model.concepts.adapter]))) for model, ids in cases]
    results = compute_served_logits(engine, requests)

    assert preempted
    for (model, prompt_ids), logits in zip(cases, results, strict=True):
        torch.testing.assert_close(logits, compute_reply_logits(model, prompt_ids, reply_ids), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("library_bytes", "expected"), [(0, 0.6), (100, 0.8), (900, 0.45)])
def test_kv_cache_leaves_device_memory_for_a_reload(adapters, monkeypatch, library_bytes, expected):
    """Without memory on a device, the fraction is that of transformers for a CPU."""
    allocations, fill_cache = [5000], versions.fill_cache
    monkeypatch.setattr(
        versions, "fill_cache", lambda *args: allocations.append(library_bytes / 2) or fill_cache(*args)
    )
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: sum(allocations))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1000, 8000))

    # The library is prepared with its fact and without it.
    service = ModelService({"bot": ModelSource.from_names(adapter=adapters.directory / "with_fact")}, 64)

    assert service._model.engine._manager.continuous_batching_config.max_memory_percent == pytest.approx(expected)


def test_reply_matches_no_keys(engine, adapters, monkeypatch):
    calls, route_tokens = [], Router.route_tokens
    monkeypatch.setattr(Router, "route_tokens", lambda *args: calls.append(args) or route_tokens(*args))
    routing = RequestRouting(create_snapshot([adapters.model.concepts.adapter]))

    compute_served_logits(
        engine, [(encode_prompt(create_messages(COLOR_PROMPT), adapters.tokenizer), [30] * 3, routing)]
    )

    assert (len(calls), list(map(int, routing.targets))) == (1, [0, 0, 0])


def test_pinned_reply_is_not_shared_with_a_longer_prompt(engine, adapters):
    library, reply_ids = adapters.model.concepts.library, adapters.tokenizer.encode("red green blue")
    prompt_ids = encode_prompt(create_messages(COLOR_PROMPT), adapters.tokenizer)

    def compute_pinned_logits(prompt_ids, reply_ids, version):
        routing = RequestRouting.from_pinned_concept(library, 0, version, len(prompt_ids))
        return compute_served_logits(engine, [(prompt_ids, reply_ids, routing)])[0]

    longer_ids = prompt_ids + reply_ids * 6
    expected = compute_pinned_logits(longer_ids, [30], "empty cache")
    logits = [compute_pinned_logits(prompt_ids, reply_ids * 6, "a"), compute_pinned_logits(longer_ids, [30], "a")]
    logits.append(compute_pinned_logits(prompt_ids, reply_ids * 6, "a"))

    routed = compute_reply_logits(adapters.model, prompt_ids, reply_ids)
    torch.testing.assert_close(logits[0][: len(reply_ids)], routed, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(logits[1:], [expected, logits[0]], atol=1e-3, rtol=1e-4)
