"""Tiny chat adapters, and `peft-rce serve` as a process on the loopback interface."""

import asyncio
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import httpx2
import openai
import torch
import uvicorn
from peft import get_peft_model
from prometheus_client.parser import text_string_to_metric_families

from peft_rce import RCEConfig
from peft_rce.concepts.device import get_pooler
from peft_rce.concepts.facts import FactTable, create_uids
from peft_rce.data import Collator, encode_prompt, encode_rows
from peft_rce.routing.tokens import TokenBatch
from peft_rce.serving.app import bind_socket, create_app
from tests.learning import create_base_model, create_optimizer, run_steps
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer

API_KEY = "test-key"
COLOR_PROMPT, TOOL_PROMPT, FACT_PROMPT, OTHER_PROMPT = "what colour is the sky?", "walk north", "7 + 12", "QZX JJK"
TOOL_TOKENS = ["<call>", '{"name":"walk","arguments":{"to":"north"}}', "</call>"]
TOOLS = [{"type": "function", "function": {"name": "walk", "parameters": {"type": "object"}}}]
NO_STOP_TOKEN = {"logit_bias": {"1": -100, "2": -100}}
TOOL_CHAT_TEMPLATE = "{{ preamble }}{{ '[tools]' if tools }}" + CHAT_TEMPLATE.replace(
    "message.content",
    "message.content + ('<call>' + message.tool_calls[0].function | tojson + '</call>' if message.tool_calls else '')",
)
RESPONSE_TEMPLATE = {
    "start_anchor": "[assistant]\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


def create_messages(prompt):
    return [{"role": "user", "content": prompt}]


def get_content(completion):
    return completion.choices[0].message.content


def create_tokenizer():
    tokenizer = create_tiny_tokenizer(chat_template=TOOL_CHAT_TEMPLATE)
    tokenizer.add_tokens(TOOL_TOKENS)
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def train_answer(model, tokenizer, prompt, answer):
    row = {"messages": [*create_messages(prompt), {"role": "assistant", "content": answer}]}
    batch = Collator(tokenizer)(list(encode_rows([row], tokenizer)) * 2)
    run_steps(model, create_optimizer(model), [batch] * 40)


def add_random_fact(model, tokenizer, prompt, fact_id):
    """Add a fact whose only key is `prompt`, and whose edit is random."""
    engine, input_ids = model.concepts.adapter.engine, encode_prompt(create_messages(prompt), tokenizer)
    library, layer = engine.library, engine.library.space.layer
    states = model.concepts.runner.compute_states([input_ids], [layer])[0][layer][None]
    batch = TokenBatch.from_input_ids(torch.tensor([input_ids]))
    features = (
        get_pooler(library, torch.device("cpu")).pool_features(states, batch).features.select_rows((0, slice(-1, None)))
    )
    keys = replace(
        library.concepts[0].gate.keys.select_rows(slice(1)),
        content=features.rare.half(),
        prefix=features.prefix[:, :0].half(),
        suffix=features.suffix.half(),
        threshold=torch.tensor([0.99]),
        group=torch.tensor([0]),
    )
    vectors = torch.randn(1, 1, library.layout.hidden_size, generator=torch.Generator().manual_seed(0)).half()
    engine.set_library(replace(library, facts=FactTable((fact_id,), (3,), vectors, keys, create_uids(1, 2))))


def save_adapters(directory):
    """Write a base model and three versions of an adapter: with one concept, with two, and with a fact as well."""
    base, tokenizer = create_base_model(vocab_size=400, max_position_embeddings=4096), create_tokenizer()
    base.save_pretrained(directory / "base")
    tokenizer.save_pretrained(directory / "base")
    base.name_or_path = str(directory / "base")
    model = get_peft_model(base, RCEConfig(task_type="CAUSAL_LM"))
    train_answer(model, tokenizer, COLOR_PROMPT, "red green blue")
    model.concepts.rename(model.concepts.adapter.engine.library.ids[0], "colors")
    model.save_pretrained(directory / "one_concept")
    train_answer(model, tokenizer, TOOL_PROMPT, "".join(TOOL_TOKENS))
    model.save_pretrained(directory / "two_concepts")
    add_random_fact(model, tokenizer, FACT_PROMPT, "sum")
    model.save_pretrained(directory / "with_fact")
    return model, tokenizer


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        time.sleep(0.02)
    return result


class ServerProcess:
    def __init__(self, url, log_path):
        self.url, self.log_path = url, log_path
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
        self.http = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=60)

    def send_chat(self, prompt, **options):
        options = {"model": "bot", "max_tokens": 8} | options
        return self.client.chat.completions.create(messages=create_messages(prompt), **options)

    def get_health(self):
        return self.http.get("/health").json()

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"peft_rce_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def start_service(service, cors_origins=()):
    """Serve in a thread of this process."""
    server = uvicorn.Server(uvicorn.Config(create_app(service, API_KEY, cors_origins), log_config=None))

    with bind_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield ServerProcess(f"http://127.0.0.1:{listener.getsockname()[1]}", None)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def start_server(log_path, *arguments):
    options = ["--port", "0", "--name", "bot", "--api-key", API_KEY]
    with log_path.open("w") as log:
        command = [sys.executable, "-m", "peft_rce.cli", "serve", *map(str, arguments), *options]
        process = subprocess.Popen(command, stdout=log, stderr=log)

    def find_url():
        assert process.poll() is None, log_path.read_text()
        return re.search(r"(http://127\.0\.0\.1:\d+)/v1", log_path.read_text())

    try:
        yield ServerProcess(wait_until(find_url)[1], log_path)
        process.terminate()
        process.wait(timeout=60)
    finally:
        process.kill()
