"""`peft-rce serve`, as one process that the official client talks to."""

import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx2
import openai
import pytest

from peft_rce.evaluation import generate
from peft_rce.serving.guard import MAX_BODY_BYTES
from tests.serving.support import (
    COLOR_PROMPT,
    FACT_PROMPT,
    NO_STOP_TOKEN,
    OTHER_PROMPT,
    TOOL_PROMPT,
    TOOLS,
    create_messages,
    get_content,
    start_server,
    wait_until,
)


@pytest.fixture(scope="module")
def server(adapters):
    (adapters.directory / "current").symlink_to("with_fact")
    with start_server(adapters.directory / "server.log", adapters.directory / "current") as server:
        yield server


@pytest.fixture
def deploy(server, adapters):
    """Point the served link at another directory, and restore it after the test."""
    initial_version = server.get_health()["version"]

    def deploy(name):
        (adapters.directory / "next").symlink_to(name)
        (adapters.directory / "next").replace(adapters.directory / "current")

    yield deploy
    deploy("with_fact")
    wait_until(lambda: (health := server.get_health())["version"] == initial_version and not health["reload_failed"])


def join_content(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_concurrent_requests_match_generate(server, adapters):
    requests = [(prompt, name) for prompt in (COLOR_PROMPT, FACT_PROMPT, OTHER_PROMPT) for name in ("bot", "base")]

    def generate_text(prompt):
        text = generate(adapters.model, adapters.tokenizer, prompt, chat=True, max_new_tokens=4)
        return text.replace("\ufffd", "").strip()

    expected = {(prompt, "bot"): generate_text(prompt) for prompt, _ in requests[::2]}
    with adapters.model.disable_adapter():
        expected |= {(prompt, "base"): generate_text(prompt) for prompt, _ in requests[::2]}

    with ThreadPoolExecutor(24) as pool:
        completions = list(pool.map(lambda pair: server.send_chat(pair[0], model=pair[1], max_tokens=4), requests * 4))

    assert [get_content(c).replace("\ufffd", "").strip() for c in completions] == [expected[r] for r in requests * 4]
    assert [expected[pair] != expected[pair[0], "base"] for pair in requests[::2]] == [True, True, False]


def test_response_names_the_concept_or_the_fact(server, adapters):
    version, concept_id = server.get_health()["version"], adapters.model.concepts.adapter.engine.library.ids[0]
    empty = {"version": version, "concepts": [], "facts": [], "scores": None}
    scores = {"scores": {"similarity": pytest.approx(1, abs=0.01), "confirmation": None}}

    assert server.send_chat(COLOR_PROMPT).rce == empty | scores | {"concepts": [{"id": concept_id, "name": "colors"}]}
    assert server.send_chat(FACT_PROMPT).rce == empty | scores | {"facts": ["sum"]}
    assert server.send_chat(OTHER_PROMPT).rce == empty
    assert server.send_chat(COLOR_PROMPT, model="base").rce == empty | {"version": None}


def test_stream_has_the_content_the_route_and_the_usage(server, adapters):
    completion = server.send_chat(COLOR_PROMPT)
    *chunks, last, usage = server.send_chat(COLOR_PROMPT, stream=True, stream_options={"include_usage": True})

    assert join_content(chunks) == get_content(completion) == "red green blue"
    assert (last.choices[0].finish_reason, last.rce, usage.usage) == ("stop", completion.rce, completion.usage)
    prompt_ids = adapters.tokenizer.apply_chat_template(create_messages(COLOR_PROMPT), add_generation_prompt=True)
    assert completion.usage.prompt_tokens == len(prompt_ids["input_ids"])
    assert completion.usage.completion_tokens == len(adapters.tokenizer.encode("red green blue")) + 1


def test_text_completion(server):
    options = {"model": "bot", "prompt": f"<s>[user]\n{COLOR_PROMPT}<|end|>\n[assistant]\n", "stop": "blue"}

    completion, chunks = (server.client.completions.create(**options, stream=stream) for stream in (False, True))

    assert completion.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == "red green "


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ["zzz", "en bl"]}, ("red gre", "stop")),
        ({"stop": "blue!"}, ("red green blue", "stop")),
        ({"max_completion_tokens": 1}, (None, "length")),
    ],
)
def test_stop_sequences_and_token_limit(server, adapters, options, expected):
    if expected[1] == "length":
        expected = adapters.tokenizer.decode(adapters.tokenizer.encode("red green blue")[:1]), "length"
    choice, chunks = (
        server.send_chat(COLOR_PROMPT, **options).choices[0],
        list(server.send_chat(COLOR_PROMPT, **options, stream=True)),
    )

    assert (choice.message.content, choice.finish_reason) == expected
    assert (join_content(chunks), chunks[-1].choices[0].finish_reason) == expected


def test_seed_is_reproducible_among_concurrent_requests(server):
    def sample_text(**options):
        return get_content(server.send_chat(OTHER_PROMPT, **{"temperature": 2} | options))

    with ThreadPoolExecutor(8) as pool:
        samples = list(pool.map(lambda seed: sample_text(seed=seed), [1, 2, 3, 4] * 2))

    assert samples[:4] == samples[4:] and len(set(samples)) == 4
    assert sample_text(top_p=0) == sample_text(extra_body={"top_k": 1}) == sample_text(temperature=0)


def test_tool_call(server):
    choice = server.send_chat(TOOL_PROMPT, tools=TOOLS).choices[0]
    with server.client.chat.completions.stream(
        model="bot", messages=create_messages(TOOL_PROMPT), tools=TOOLS
    ) as stream:
        streamed_choice = stream.get_final_completion().choices[0]

    for each in (choice, streamed_choice):
        [call] = each.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("walk", {"to": "north"})
        assert each.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    messages = [*create_messages(TOOL_PROMPT), choice.message, result]
    assert server.client.chat.completions.create(model="bot", messages=messages, max_tokens=1).usage.total_tokens > 30
    assert get_content(server.send_chat(TOOL_PROMPT, tools=TOOLS, max_tokens=1)) == "<call>"


def test_only_the_started_model_is_served(server, adapters):
    assert [model.id for model in server.client.models.list()] == ["bot", "base"]
    with pytest.raises(openai.NotFoundError, match="must be one of"):
        server.send_chat(COLOR_PROMPT, model=str(adapters.directory / "one_concept"))
    assert server.http.post("/load_model", json={}).json()["error"]["code"] == "not_found"


def test_api_key_is_required_except_for_the_health_check(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"}).status_code == 401
    assert httpx2.get(f"{server.url}/health").json()["status"] == "ok"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "the request body"),
        (b"[" * 100_000, 400, "the request body"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "the request body"),
        ({"messages": []}, 400, "`messages`"),
        ({"messages": [{"content": "a"}]}, 400, "has no role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        ({"messages": create_messages("a"), "temperature": "hot"}, 400, "`temperature`"),
        ({"messages": create_messages("a"), "max_tokens": 0}, 400, "`max_tokens`"),
        ({"messages": create_messages("a"), "n": 129}, 400, "`n`"),
        ({"messages": create_messages("a"), "generation_config": "{}"}, 400, "does not support"),
        ({"messages": create_messages("a"), "logit_bias": {"400": 1}}, 400, "from 0 to 399"),
        ({"messages": create_messages("Q" * 5000)}, 400, "must have 1 to 4095"),
        ({"messages": create_messages("Q " * 10**6)}, 400, "more than 4096 tokens"),
        ({"messages": create_messages("a"), "tools": [{"function": {}}]}, 400, "`tools`"),
        ({"messages": create_messages("a"), "tool_choice": "required"}, 400, "`tool_choice`"),
        ({"messages": create_messages("a"), "response_format": {"type": "json_schema"}}, 400, "`response_format`"),
        ({"messages": create_messages("a"), "chat_template_kwargs": {"chat_template": "a"}}, 400, "not a template var"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "at most"),
        ([b" " * MAX_BODY_BYTES, b"{}"], 413, "at most"),
    ],
    ids=range(19),
)
def test_invalid_request_gets_a_client_error(server, body, status, message):
    response = server.http.post("/v1/chat/completions", **{"json" if isinstance(body, dict) else "content": body})

    error = response.json()["error"]
    assert response.status_code == status and message in error["message"]
    assert isinstance(error["code"], str) and error["type"] == "invalid_request_error"
    assert not message.startswith("`") or error["param"] == message.strip("`")


@pytest.mark.parametrize("stream", [False, True])
def test_disconnected_client_frees_its_slot(server, stream):
    wait_until(lambda: server.get_health()["requests"] == 0)
    body = json.dumps({"prompt": "a", "max_tokens": 4000, "stream": stream} | NO_STOP_TOKEN)
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", body, dict(server.http.headers))
    wait_until(lambda: server.get_health()["requests"] == 1)

    connection.close()
    # The abandoned request would outlast this one by thousands of steps.
    server.send_chat(OTHER_PROMPT, max_tokens=30, **NO_STOP_TOKEN)

    assert server.get_health()["requests"] == 0


def test_reload_fails_no_request_and_a_running_request_keeps_its_version(server, deploy):
    old_version, is_finished = server.get_health()["version"], threading.Event()
    options = {"max_tokens": 400, **NO_STOP_TOKEN}

    def send_requests():
        results = set()
        while not is_finished.is_set() or len(results) < 2:
            completion = server.send_chat(FACT_PROMPT, max_tokens=1)
            results.add((completion.rce["version"], *completion.rce["facts"]))
        return results

    expected = get_content(server.send_chat(FACT_PROMPT, **options))
    with ThreadPoolExecutor(1) as pool:
        results, stream = pool.submit(send_requests), server.send_chat(FACT_PROMPT, **options, stream=True)
        chunks = [next(stream), next(stream)]
        deploy("two_concepts")
        new_version = wait_until(lambda: (version := server.get_health()["version"]) != old_version and version)
        is_finished.set()
    chunks += stream

    assert results.result() == {(old_version, "sum"), (new_version,)}
    assert (join_content(chunks), chunks[-1].rce["version"]) == (expected, old_version)


def test_corrupt_file_leaves_the_old_version_serving(server, adapters, deploy):
    directory, old_version = adapters.directory / "copy", server.get_health()["version"]
    shutil.copytree(adapters.directory / "one_concept", directory)
    deploy("copy")
    version = wait_until(lambda: (version := server.get_health()["version"]) != old_version and version)

    (directory / "adapter_model.safetensors").write_bytes(b"truncated")
    wait_until(lambda: server.get_health()["reload_failed"])

    completion = server.send_chat(COLOR_PROMPT)
    assert (get_content(completion), completion.rce["version"]) == ("red green blue", version)
    assert f"still serving version {version}" in server.log_path.read_text()


def test_reload_compares_tokenizers_and_not_their_files(server, adapters, deploy):
    tokenizer, old_version = copy.deepcopy(adapters.tokenizer), server.get_health()["version"]
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "a a"], padding=True)
    tokenizer.save_pretrained(shutil.copytree(adapters.directory / "one_concept", adapters.directory / "same_tokens"))
    tokenizer.chat_template += " "
    tokenizer.save_pretrained(shutil.copytree(adapters.directory / "one_concept", adapters.directory / "new_template"))

    deploy("same_tokens")
    wait_until(lambda: server.get_health()["version"] != old_version)
    deploy("new_template")
    wait_until(lambda: server.get_health()["reload_failed"])

    assert "its tokenizer or chat template differs" in server.log_path.read_text()


def test_log_contains_no_prompt_and_no_traceback(server):
    server.send_chat("confidential")
    server.http.post("/v1/completions?prompt=confidential", content=b'{"prompt": ["confidential", 1]}')

    log = server.log_path.read_text()
    assert "confidential" not in log and COLOR_PROMPT not in log and "Traceback" not in log
