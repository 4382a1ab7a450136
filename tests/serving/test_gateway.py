"""The gateway on the loopback interface, in front of a mock of vLLM and llama-server."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import RCEConfig
from peft_rce.evaluation import generate
from peft_rce.loading import ModelSource
from peft_rce.serving import gateway as gateway_module
from peft_rce.serving.app import bind_socket
from peft_rce.serving.backend import Backend
from peft_rce.serving.gateway import GatewayService
from peft_rce.serving.prompt_router import load_lower_layers
from peft_rce.serving.prompts import PromptEncoder
from tests.learning import create_base_model
from tests.serving.mock_backend import CONTEXT_LENGTH, start_mock_backend
from tests.serving.support import (
    COLOR_PROMPT,
    FACT_PROMPT,
    OTHER_PROMPT,
    TOOL_PROMPT,
    TOOLS,
    create_messages,
    get_content,
    start_service,
    wait_until,
)


@pytest.fixture(scope="module")
def mock_server():
    with start_mock_backend() as server:
        yield server


def reset_mock(server, adapters):
    server.lora_names = list(adapters.model.concepts.adapter.engine.library.ids)
    server.kind, server.failure, server.requests, server.is_disconnected = "vllm", None, [], threading.Event()
    return server


@pytest.fixture
def backend(mock_server, adapters, gateway):
    reset_mock(mock_server, adapters)
    # The health check replaces the gateway's copy of the catalog.
    gateway.get_health()
    return mock_server


def create_service(adapter, url):
    return GatewayService({"bot": ModelSource.from_names(adapter=adapter)}, Backend(url, "backend-key", 2), 256)


@pytest.fixture(scope="module")
def gateway(mock_server, adapters):
    url = reset_mock(mock_server, adapters).url + "/v1"
    with start_service(create_service(adapters.directory / "with_fact", url)) as gateway:
        yield gateway


def render_prompt(prompt):
    return f"<s>[user]\n{prompt}<|end|>\n[assistant]\n"


def send_routed_requests(gateway):
    completions = [gateway.send_chat(prompt) for prompt in (COLOR_PROMPT, TOOL_PROMPT, OTHER_PROMPT)]
    return [*completions, gateway.send_chat(COLOR_PROMPT, model="base")]


def test_vllm_receives_the_concept_as_its_model(gateway, backend):
    first, second = backend.lora_names

    completions = send_routed_requests(gateway)

    assert [body["model"] for _, body in backend.requests] == [first, second, "tiny", "tiny"]
    assert [[concept["id"] for concept in each.rce["concepts"]] for each in completions] == [[first], [second], [], []]
    assert (completions[0].model, completions[0].choices[0].message.content) == ("bot", "mock")
    messages = [{"role": "user", "content": COLOR_PROMPT}]
    assert backend.requests[0] == ("/v1/chat/completions", {"model": first, "max_tokens": 8, "messages": messages})


def test_llama_server_receives_every_scale_even_after_its_loras_are_renumbered(gateway, backend):
    backend.kind = "llama"
    gateway.get_health()

    send_routed_requests(gateway)
    backend.lora_names.reverse()
    gateway.client.completions.create(
        model="bot", prompt=render_prompt(COLOR_PROMPT), extra_body={"cache_prompt": True}
    )

    scales = [[entry["scale"] for entry in body["lora"]] for _, body in backend.requests]
    assert scales == [[1, 0], [0, 1], [0, 0], [0, 0], [0, 1]]
    assert backend.requests[-1][0] == "/v1/completions"
    assert {body["cache_prompt"] for _, body in backend.requests} == {False}


def test_options_of_the_backend_pass_through(gateway, backend):
    schema = {"type": "object", "properties": {"a": {"default": None}}}
    options = {
        "messages": create_messages(OTHER_PROMPT),
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "walk"}},
        "chat_template_kwargs": {"enable_thinking": False},
        **{"logprobs": True, "top_logprobs": 2, "n": 2, "min_tokens": 3, "structured_outputs": {"regex": "a"}},
    }
    # vLLM rejects `stream_options` without `stream`.
    ignored = {"stream_options": {"include_usage": True}}

    response = gateway.http.post("/v1/chat/completions", json=options | ignored).json()

    assert backend.requests[0][1] == options | {"model": "tiny", "max_tokens": 1024}
    assert [choice["index"] for choice in response["choices"]] == [0, 1]


def test_max_tokens_fits_the_context_of_the_backend(gateway, backend):
    gateway.client.completions.create(model="base", prompt=[5] * (CONTEXT_LENGTH - 10))

    assert backend.requests[0][1]["max_tokens"] == 10


def test_each_prompt_of_a_list_has_its_own_route(gateway, backend):
    prompts = list(map(render_prompt, (TOOL_PROMPT, OTHER_PROMPT, COLOR_PROMPT)))

    completion = gateway.client.completions.create(model="bot", prompt=prompts, n=2)

    first, second = backend.lora_names
    assert {body["prompt"]: body["model"] for _, body in backend.requests} == dict(
        zip(prompts, (second, "tiny", first), strict=True)
    )
    routes = [(choice.index, [concept["id"] for concept in choice.rce["concepts"]]) for choice in completion.choices]
    assert routes == list(enumerate([[second], [second], [], [], [first], [first]]))
    assert completion.usage.total_tokens == 3 * 7


def test_fact_is_answered_without_the_backend(gateway, backend, adapters):
    expected = generate(adapters.model, adapters.tokenizer, FACT_PROMPT, chat=True, max_new_tokens=4)

    completion = gateway.send_chat(FACT_PROMPT, max_tokens=4, extra_body={"ignore_eos": False})

    assert get_content(completion).replace("\ufffd", "").strip() == expected.replace("\ufffd", "").strip()
    assert (completion.rce["facts"], backend.requests) == (["sum"], [])


def test_connection_is_reused_and_a_closed_one_is_replaced(gateway, backend):
    token_count = gateway.get_metric("tokens_total", kind="completion")
    gateway.send_chat(COLOR_PROMPT)
    connection_count = backend.connection_count
    for _ in range(2):
        gateway.send_chat(COLOR_PROMPT)
        assert [chunk.usage for chunk in gateway.send_chat(COLOR_PROMPT, stream=True)] == [None, None]
    assert backend.connection_count == connection_count
    assert gateway.get_metric("tokens_total", kind="completion") == token_count + 5 * 2

    backend.failure = "closed once"
    assert get_content(gateway.send_chat(COLOR_PROMPT)) == "mock"


def test_prompts_are_routed_concurrently(gateway, backend, monkeypatch):
    barrier, route_prompt = threading.Barrier(2, timeout=30), gateway_module.route_prompt
    monkeypatch.setattr(gateway_module, "route_prompt", lambda *args: (barrier.wait(), route_prompt(*args))[1])

    with ThreadPoolExecutor(2) as pool:
        completions = list(pool.map(gateway.send_chat, (COLOR_PROMPT, TOOL_PROMPT)))

    assert [each.rce["concepts"][0]["id"] for each in completions] == backend.lora_names


def test_large_prompt_does_not_delay_a_small_one(gateway, backend, monkeypatch):
    barrier, check_length = threading.Barrier(2, timeout=30), PromptEncoder._check_text_length
    monkeypatch.setattr(PromptEncoder, "_check_text_length", lambda *args: (barrier.wait(), check_length(*args)))

    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(gateway.http.post, "/v1/completions", json={"prompt": "Q " * 10**5})
        wait_until(lambda: barrier.n_waiting)
        assert get_content(gateway.send_chat(COLOR_PROMPT)) == "mock"
        barrier.wait()

    assert large.result().json()["error"]["code"] == "context_length_exceeded"


def test_stream_is_relayed_before_it_ends_and_a_disconnect_reaches_the_backend(gateway, backend):
    assert [chunk.choices[0].delta.content for chunk in gateway.send_chat(COLOR_PROMPT, stream=True)] == [
        "mo",
        "\u2028ck",
    ]

    backend.failure = "stall"
    with gateway.send_chat(COLOR_PROMPT, stream=True) as stream:
        assert next(stream).rce["concepts"][0]["name"] == "colors"

    assert backend.is_disconnected.wait(30)


@pytest.mark.parametrize(
    ("failure", "stream", "status", "message"),
    [
        (500, False, 502, "returned 500.*no memory"),
        (404, True, 502, "returned 404"),
        (400, False, 400, "no memory"),
        ("timeout", True, 504, "within 2 seconds"),
    ],
)
def test_backend_failure_gets_a_clear_status(gateway, backend, failure, stream, status, message):
    backend.failure = failure

    with pytest.raises(openai.APIStatusError, match=message) as error:
        gateway.send_chat(COLOR_PROMPT, stream=stream)

    assert error.value.status_code == status


def test_truncated_stream_and_missing_lora_are_errors(gateway, backend):
    backend.failure = "truncation"
    with pytest.raises(openai.APIError, match="before the completion was finished"):
        list(gateway.send_chat(COLOR_PROMPT, stream=True))

    backend.lora_names.clear()
    gateway.get_health()
    with pytest.raises(openai.InternalServerError, match="no LoRA named"):
        gateway.send_chat(COLOR_PROMPT)


def test_new_version_waits_for_its_lora(adapters, backend, tmp_path):
    shutil.copytree(adapters.directory / "one_concept", tmp_path / "adapter")
    watcher, missing = create_service(tmp_path / "adapter", backend.url).watchers["bot"], backend.lora_names.pop()
    shutil.copytree(adapters.directory / "two_concepts", tmp_path / "adapter", dirs_exist_ok=True)

    watcher.poll_files()
    assert len(watcher.current.library) == 1 and missing in watcher.error

    backend.lora_names.append(missing)
    watcher.poll_files()
    assert len(watcher.current.library) == 2 and watcher.error is None


def test_startup_fails_with_the_cause(adapters, backend, run_cli):
    def start_gateway(adapter, url=backend.url):
        options = ("--port=0", "--backend", url, "--backend-api-key=backend-key", f"--model={adapters.directory}/base")
        return run_cli("serve", adapter, *options, status=1).err

    config = RCEConfig.paper(task_type="CAUSAL_LM", init_weights=False)
    get_peft_model(create_base_model(vocab_size=400), config).save_pretrained("learned_gate")

    assert "learned gate" in start_gateway("learned_gate")
    with bind_socket("127.0.0.1", 0) as unused:
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "connection to the backend failed" in start_gateway(adapters.directory / "two_concepts", url)
    backend.lora_names.pop()
    assert "crystallize --per-concept" in start_gateway(adapters.directory / "two_concepts")


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_router_has_the_dtype_of_the_commands_on_a_gpu(adapters, monkeypatch, has_bfloat16, expected):
    source, dtypes = ModelSource.from_names(adapters.directory / "base"), []

    def record_dtype(name, *, dtype, **options):
        dtypes.append(dtype)
        raise ValueError("no weights are loaded")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", record_dtype)
    for load_model in (source.load_model, lambda: load_lower_layers(source.base, 1)):
        with pytest.raises(ValueError, match="no weights are loaded"):
            load_model()

    assert dtypes == [expected] * 2


def test_upper_layers_have_no_weights(adapters):
    runner = load_lower_layers(ModelSource.from_names(adapters.directory / "base").base, 1)

    assert [{weight.is_meta for weight in layer.parameters()} for layer in runner.decoder.layers] == [
        {False},
        *[{True}] * 3,
    ]
