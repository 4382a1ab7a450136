"""A mock of vLLM and llama-server on the loopback interface.

`vllm_fields.json` lists the fields of `ChatCompletionRequest` and `CompletionRequest` in vLLM 0.36.0, with the types
that their JSON values can have.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CONTEXT_LENGTH = 2048
_VLLM_FIELDS = json.loads(Path(__file__).with_name("vllm_fields.json").read_text(encoding="utf-8"))
_USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


def find_invalid_fields(path, body):
    """Return the fields that vLLM would ignore or reject."""
    names = [
        name for name, value in body.items() if type(value).__name__ not in _VLLM_FIELDS[path].get(name, "").split()
    ]
    requirements = {"stream_options": "stream", "tool_choice": "tools", "top_logprobs": "logprobs"}
    return names + [name for name, required in requirements.items() if name in body and not body.get(required)]


class MockHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connection_count += 1

    def log_message(self, *arguments):
        pass

    def send_text(self, text, status=200, *, is_complete=True):
        self.send_response(status)
        self.send_header("Content-Length", len(text.encode()) + (not is_complete))
        self.send_header("Content-Type", "text/event-stream" if text.startswith("data:") else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def send_json(self, value, status=200):
        self.send_text(json.dumps(value), status)

    def do_GET(self):
        names = self.server.lora_names
        if self.headers["Authorization"] != "Bearer backend-key":
            self.send_json({}, 401)
        elif self.path == "/lora-adapters" and self.server.kind == "llama":
            self.send_json([{"id": id, "path": f"/loras/{name}.gguf", "scale": 1.0} for id, name in enumerate(names)])
        elif self.path == "/v1/models":
            base = {"id": "tiny", "parent": None, "max_model_len": CONTEXT_LENGTH}
            self.send_json({"data": [base, *({"id": id, "parent": "tiny"} for id in names)]})
        else:
            self.send_json({}, 404)

    def do_POST(self):
        body, failure = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.failure
        self.server.requests.append((self.path, body))
        if self.server.kind == "vllm" and (names := find_invalid_fields(self.path, body)):
            self.send_json({"error": {"message": f"invalid fields: {names}"}}, 400)
        elif isinstance(failure, int):
            self.send_json({"error": {"message": "no memory"}}, failure)
        elif failure == "timeout":
            self.wait_for_disconnect()
        elif failure == "closed once":
            self.server.failure, self.close_connection = None, True
        elif not body.get("stream"):
            choices = [{"index": i, "message": {"content": "mock"}, "text": "mock"} for i in range(body.get("n", 1))]
            self.send_json({"model": "tiny", "choices": choices, "usage": _USAGE})
        else:
            chunks = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("mo", "\u2028ck")]
            chunks += [{"choices": [], "usage": _USAGE}] * body["stream_options"]["include_usage"]
            events = [json.dumps(chunk, ensure_ascii=False) for chunk in chunks] + ["[DONE]"] * (failure is None)
            self.send_text("".join(f"data: {event}\n\n" for event in events), is_complete=failure != "stall")
            if failure == "stall":
                self.wait_for_disconnect()

    def wait_for_disconnect(self):
        self.rfile.read(1)
        self.server.is_disconnected.set()


@contextmanager
def start_mock_backend():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url, server.connection_count = f"http://127.0.0.1:{server.server_port}", 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
