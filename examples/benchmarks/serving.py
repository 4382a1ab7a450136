"""The throughput of `peft-rce serve` with 32 concurrent clients, and its memory over many requests.

python examples/benchmarks/serving.py throughput ADAPTER PROMPTS.jsonl ...
python examples/benchmarks/serving.py soak ADAPTER PROMPTS.jsonl ...

Throughput is measured per second of CPU time as well as of wall time, and the compared runs alternate, so that other
load on the machine affects them equally.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import batched, cycle, islice
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import psutil
import torch
from common import read_jsonl, save_result

from peft_rce.data import encode_prompt
from peft_rce.evaluation.generation import get_stop_token_ids
from peft_rce.loading import ModelSource

CLIENT_COUNT = 32
COMPLETION_TOKENS = 8


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process, log = psutil.Process(process.pid), ""
        while not (match := re.search(r"http://(127\.0\.0\.1:\d+)/v1", log)):
            if not (line := process.stderr.readline()):
                raise RuntimeError(f"the server exited: {log}")
            log += line
        self.address = match[1]

    def post_request(self, prompt: str, **fields: Any) -> tuple[int, str]:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": COMPLETION_TOKENS}
        with closing(HTTPConnection(self.address)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body | fields))
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextmanager
def start_servers(*targets: str) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        processes = []
        for target in targets:
            command = [sys.executable, "-m", "peft_rce.cli", "serve", target, "--port", "0"]
            processes.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True)))
            stack.callback(processes[-1].terminate)
        yield [Server(process) for process in processes]


def map_concurrently[Item, Result](function: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return list(pool.map(function, items))


def measure_throughput(adapter: str, prompts: list[str], round_count: int, request_count: int) -> dict[str, Any]:
    """Every completion has the same length, because the bare model would otherwise generate more than the adapter."""
    source = ModelSource.from_model_or_adapter(adapter)
    model, tokenizer = source.load_model(), source.load_tokenizer()
    stop_ids = sorted(get_stop_token_ids(model, tokenizer, chat=True))
    rates, routes, matches = defaultdict(lambda: defaultdict(list)), Counter(), []

    def generate_text(prompt: str) -> str:
        input_ids = torch.tensor([encode_prompt([{"role": "user", "content": prompt}], tokenizer)], device=model.device)
        options = {"max_new_tokens": COMPLETION_TOKENS, "do_sample": False, "suppress_tokens": stop_ids}
        output = model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **options)
        return tokenizer.decode(output[0, input_ids.shape[1] :], skip_special_tokens=True).lstrip()

    def request_completions(server: Server, batch: list[str]) -> list[dict[str, Any]]:
        post_request = partial(server.post_request, logit_bias=dict.fromkeys(stop_ids, -100))
        return [json.loads(body) for _, body in map_concurrently(post_request, batch)]

    def measure_rate(name: str, process: psutil.Process, run: Callable[[], list[Any]]) -> list[Any]:
        start_cpu, start_wall = sum(process.cpu_times()[:2]), time.perf_counter()
        results = run()
        rates["requests_per_cpu_second"][name].append(len(results) / (sum(process.cpu_times()[:2]) - start_cpu))
        rates["requests_per_wall_second"][name].append(len(results) / (time.perf_counter() - start_wall))
        return results

    with start_servers(adapter, source.base.name) as (routed, bare):
        servers = {"routed": routed, "bare": bare}
        generate_text(prompts[-1])
        for server in servers.values():
            request_completions(server, prompts[-2:])
        for index in range(round_count):
            batch, completions = prompts[index * request_count : (index + 1) * request_count], {}
            for name in sorted(servers, reverse=index % 2 == 0):
                run = partial(request_completions, servers[name], batch)
                completions[name] = measure_rate(name, servers[name].process, run)
            texts = measure_rate("generate", psutil.Process(), partial(list, map(generate_text, batch[::4])))
            answers = [completion["choices"][0]["message"]["content"] for completion in completions["routed"][::4]]
            matches += [text == answer for text, answer in zip(texts, answers, strict=True)]
            routes.update(
                ",".join(c["id"] for c in each["rce"]["concepts"]) or "none" for each in completions["routed"]
            )
            print(json.dumps(rates), flush=True)
    result = {"model": source.base.name, "routes": routes, "compared": len(matches), "same_as_generate": sum(matches)}
    for unit, by_name in rates.items():
        result[unit] = {name: [round(rate, 2) for rate in values] for name, values in by_name.items()}
        for other in ("generate", "bare"):
            result[unit][f"routed_to_{other}"] = round(
                harmonic_mean(by_name["routed"]) / harmonic_mean(by_name[other]), 3
            )
    return result


def measure_memory(adapter: str, prompts: list[str], request_count: int) -> dict[str, Any]:
    """A number makes each prompt in four unique, so that the KV cache fills. Half of the requests are streamed."""
    requests = list(enumerate(islice(cycle(prompts), request_count)))
    error_count, megabytes = 0, []
    with start_servers(adapter) as [server]:

        def is_failed(request: tuple[int, str]) -> bool:
            index, prompt = request
            status, body = server.post_request(prompt if index % 4 else f"{index} {prompt}", stream=index % 2 == 1)
            return status != 200 or '"rce"' not in body

        for batch in batched(requests, max(request_count // 10, 1)):
            error_count += sum(map_concurrently(is_failed, list(batch)))
            megabytes.append(round(server.process.memory_info().rss / 2**20, 1))
            print(error_count, megabytes, flush=True)
    model = Path(ModelSource.from_model_or_adapter(adapter).base.name).name
    return {"model": model, "requests": request_count, "errors": error_count, "resident_megabytes": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["throughput", "soak"])
    parser.add_argument("adapter", help="an adapter that was trained with --chat")
    parser.add_argument("prompts", type=Path, nargs="+", help="JSON Lines with a `prompt` column")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, help="64 in each round, or 10000 for soak")
    arguments = parser.parse_args()
    prompts = [row["prompt"] for path in arguments.prompts for row in read_jsonl(path)]
    random.Random(0).shuffle(prompts)
    if arguments.benchmark == "soak":
        result = measure_memory(arguments.adapter, prompts, arguments.requests or 10_000)
    else:
        result = measure_throughput(arguments.adapter, prompts, arguments.rounds, arguments.requests or 64)
    save_result(f"serving_{arguments.benchmark}", result)


if __name__ == "__main__":
    main()
