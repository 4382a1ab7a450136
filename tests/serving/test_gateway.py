"""The gateway on the loopback interface, in front of a mock of vLLM and llama-server."""

import asyncio
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import uvicorn
from peft import get_peft_model

from peft_rce import RCEConfig
from peft_rce.loading import ModelSource
from peft_rce.serving.app import bind_socket, create_app
from peft_rce.serving.backend import Backend
from peft_rce.serving.gateway import GatewayService
from peft_rce.serving.prompt_router import load_lower_layers
from tests.learning import create_base_model
from tests.serving.support import API_KEY, COLOR_PROMPT, OTHER_PROMPT, TOOL_PROMPT, ServerProcess, wait_until


class MockHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_json(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self):
        names = self.server.lora_names
        if self.headers["Authorization"] != "Bearer backend-key":
            self.send_json({}, 401)
        elif self.path == "/lora-adapters" and self.server.kind == "llama":
            self.send_json([{"id": id, "path": f"/loras/{name}.gguf", "scale": 1.0} for id, name in enumerate(names)])
        elif self.path == "/v1/models":
            self.send_json({"data": [{"id": "tiny", "parent": None}, *({"id": id, "parent": "tiny"} for id in names)]})
        else:
            self.send_json({}, 404)

    def do_POST(self):
        body, failure = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.failure
        self.server.requests.append((self.path, body))
        if isinstance(failure, int):
            self.send_json({"error": {"message": "no memory"}}, failure)
        elif failure == "timeout":
            self.wait_for_disconnect()
        elif not body.get("stream"):
            self.send_json({"model": "tiny", "choices": [{"message": {"content": "mock"}, "text": "mock"}]})
        else:
            self.send_response(200)
            self.end_headers()
            for text in ("mo", "\u2028ck"):
                chunk = json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False)
                self.wfile.write(f"data: {chunk}\n\n".encode())
            if failure == "stall":
                self.wait_for_disconnect()
            elif failure != "truncation":
                self.wfile.write(b"data: [DONE]\n\n")

    def wait_for_disconnect(self):
        self.rfile.read(1)
        self.server.is_disconnected.set()


@pytest.fixture(scope="module")
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def reset_mock(server, adapters):
    server.lora_names = list(adapters.model.concepts.adapter.engine.library.ids)
    server.kind, server.failure, server.requests, server.is_disconnected = "vllm", None, [], threading.Event()
    return server


@pytest.fixture
def backend(mock_server, adapters):
    return reset_mock(mock_server, adapters)


def create_service(adapter, url):
    return GatewayService(ModelSource.from_names(adapter=adapter), "bot", Backend(url, "backend-key", 2))


@pytest.fixture(scope="module")
def gateway(mock_server, adapters):
    service = create_service(adapters.directory / "two_concepts", reset_mock(mock_server, adapters).url + "/v1")
    server = uvicorn.Server(uvicorn.Config(create_app(service, API_KEY), log_config=None))
    with bind_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        yield ServerProcess(f"http://127.0.0.1:{listener.getsockname()[1]}", None)
        server.should_exit = True
        thread.join()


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

    send_routed_requests(gateway)
    backend.lora_names.reverse()
    gateway.client.completions.create(model="bot", prompt=f"<s>[user]\n{COLOR_PROMPT}<|end|>\n[assistant]\n")

    scales = [[entry["scale"] for entry in body["lora"]] for _, body in backend.requests]
    assert scales == [[1, 0], [0, 1], [0, 0], [0, 0], [0, 1]]
    assert backend.requests[-1][0] == "/v1/completions"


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
    with pytest.raises(openai.InternalServerError, match="no LoRA named"):
        gateway.send_chat(COLOR_PROMPT)


def test_new_version_waits_for_its_lora(adapters, backend, tmp_path):
    shutil.copytree(adapters.directory / "one_concept", tmp_path / "adapter")
    watcher, missing = create_service(tmp_path / "adapter", backend.url).watcher, backend.lora_names.pop()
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

    assert "1 facts, which have no LoRA" in start_gateway(adapters.directory / "with_fact")
    assert "learned gate" in start_gateway("learned_gate")
    with bind_socket("127.0.0.1", 0) as unused:
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "connection to the backend failed" in start_gateway(adapters.directory / "two_concepts", url)
    backend.lora_names.pop()
    assert "crystallize --per-concept" in start_gateway(adapters.directory / "two_concepts")


def test_upper_layers_have_no_weights(adapters):
    runner = load_lower_layers(ModelSource.from_names(adapters.directory / "base").base, 1)

    assert [{weight.is_meta for weight in layer.parameters()} for layer in runner.decoder.layers] == [
        {False},
        *[{True}] * 3,
    ]
