"""Time, memory and size against PEFT's LoRA (rank 8, all linear layers) and the bare model.

python examples/benchmarks/speed.py [--model ID | mistral-7b] [--device cuda] [--tokens N] [--concepts N...] [PART...]

The weights are random, so only a model's config is downloaded, and nothing for mistral-7b.
Times are ratios of interleaved runs.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from common import save_result
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, MistralConfig

from peft_rce import RCEConfig
from peft_rce.concepts.concept import Concept, KeyGate
from peft_rce.concepts.edit import Edit
from peft_rce.concepts.facts import FactTable, create_uids
from peft_rce.concepts.serialization import SavedLibrary, serialize_library
from peft_rce.routing.classifier import LabelClassifier
from peft_rce.routing.keys import RoutingKeys, Trigger
from peft_rce.routing.moments import SCATTER_RANK
from peft_rce.routing.space import KeySpace
from peft_rce.routing.tokens import TurnFormat

PARTS = ("training", "memory", "prefill", "decoding", "compiled_decoding", "size")
FIRST_STEPS = 64
"""A pass over 512 rows. Evolution takes most of its extra passes in these."""
KEYS_PER_CONCEPT, FACT_COUNT, LABEL_COUNT = 32, 10_000, 15
REPLY_START = (1001, 1002)
"""The ids that end a chat prompt. No random id is one of them."""


def create_keys(
    space: KeySpace, count: int, threshold: float, trigger: Trigger, *, is_fact: bool = False
) -> RoutingKeys:
    """Return random keys. Those of facts have no embedding, so no time includes the sentence encoder."""
    sizes = {"content": space.feature_size} | dict.fromkeys(("prefix", "suffix"), space.short_size)
    ones = torch.ones(count, dtype=torch.long)
    return RoutingKeys.from_columns(
        **{name: torch.randn(count, size) / size**0.5 for name, size in sizes.items()},
        threshold=ones * threshold,
        trigger=ones * trigger,
        hold=ones * 16,
        group=torch.arange(count),
        uid=create_uids(count) * is_fact,
        is_narrow=ones * is_fact,
    )


class Speed:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, options.device
        self.config = MistralConfig() if options.model == "mistral-7b" else AutoConfig.from_pretrained(options.model)
        self.shape = (options.batch or max(192 // options.tokens, 1), options.tokens)
        self._space: KeySpace | None = None

    @cached_property
    def _weights(self) -> Any:
        torch.manual_seed(0)
        dtype = "float32" if self.device.type == "cpu" else "bfloat16"
        with self.device:
            return AutoModelForCausalLM.from_config(self.config, dtype=dtype)

    def _create_bare(self) -> Any:
        """All copies share their weights, so several of 7B fit on one GPU."""
        return deepcopy(self._weights, {id(weight): weight for weight in self._weights.parameters()}).eval()

    def _create_lora(self) -> Any:
        return get_peft_model(
            self._create_bare(), LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        ).eval()

    def _create_rce(self, count: int, *, on: int | None = None, facts: int = 0, is_chat: bool = False) -> Any:
        """Unless only some are `on`, every key accepts every token and the concept changes often: the worst case."""
        model = get_peft_model(self._create_bare(), RCEConfig(task_type="CAUSAL_LM")).eval()
        engine = model.concepts.adapter.engine
        if self._space is None:
            engine.prepare_space(model.concepts.runner)
            self._space = engine.library.space
        space, layout, concepts = self._space, engine.library.layout, []
        space = space.add_delimiters((TurnFormat((1000,), REPLY_START, True),) * is_chat, ())
        trigger = Trigger.REPLY if is_chat else Trigger.SUFFIX
        s, d, r = len(layout.target_layers), layout.hidden_size, layout.rank
        edit = Edit(torch.randn(s, d, r) / d**0.5, torch.zeros(s, r), torch.randn(s, r, d) / d).to(dtype=torch.float16)
        for index in range(count):
            keys = create_keys(space, KEYS_PER_CONCEPT, -1.0 if on is None or index < on else 1.0, trigger)
            keys = replace(keys, balanced=keys.content)
            gate = KeyGate(keys, torch.randn(SCATTER_RANK, space.feature_size + space.short_size).half() / 256)
            read, write = torch.randn(LABEL_COUNT, space.feature_size + 1), torch.randn(LABEL_COUNT, 3, d) / d
            gate = replace(gate, classifier=LabelClassifier(read.half(), write.half()))
            concepts.append(Concept(edit, gate, torch.ones(2, s, d).half(), id=f"copy{index}", rows=512))
        table, layers = None, layout.target_layers[-8::2]
        if facts:
            vectors = torch.zeros(facts, len(layers), d).half()
            keys = create_keys(space, facts, 0.5, trigger, is_fact=True)
            table = FactTable(tuple(map(str, range(facts))), layers, vectors, keys, create_uids(facts, 2))
        engine.set_library(replace(engine.library, stored=tuple(concepts), facts=table, space=space))
        return model

    def _sample_ids(self) -> torch.Tensor:
        return torch.randint(1000, self.shape, device=self.device)

    def _read_clock(self) -> float:
        """On one CPU thread, the process's own time leaves out other processes."""
        is_serial = self.device.type == "cpu" and torch.get_num_threads() == 1
        return time.process_time() if is_serial else time.perf_counter()

    def _time_interleaved(self, jobs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(rounds):
            for name, job in jobs.items():
                start = self._read_clock()
                job()
                if self.device.type != "cpu":
                    torch.accelerator.synchronize()
                times[name].append(self._read_clock() - start)
        return times

    def _create_step(self, model: Any) -> Callable[[], None]:
        """The loop that a user writes, on rows whose last quarter is the answer."""
        optimizer = torch.optim.AdamW([weight for weight in model.train().parameters() if weight.requires_grad], 1e-4)
        prompt = torch.arange(self.shape[1], device=self.device) < self.shape[1] * 3 // 4

        def run_step() -> None:
            ids = self._sample_ids()
            model(input_ids=ids, labels=ids.masked_fill(prompt, -100), use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run_step

    def _warm_up(self) -> float:
        """The seconds of a first step. It includes fitting the key space, which is done once for a library."""
        step = self._create_step(get_peft_model(self._create_bare(), RCEConfig(task_type="CAUSAL_LM")))
        return round(self._time_interleaved({"first": step}, 1)["first"][0], 1)

    def measure_training(self) -> dict[str, Any]:
        """Speed as a multiple of LoRA's. The candidate counts as one of the concepts."""
        result: dict[str, Any] = {"first_step_seconds": self._warm_up(), "steps": self.options.steps}
        models = {"lora": self._create_lora()} | {f"rce_{n}": self._create_rce(n - 1) for n in self.options.concepts}
        times = self._time_interleaved(
            {name: self._create_step(model) for name, model in models.items()}, self.options.steps
        )
        for label, steps in (("first_steps", slice(FIRST_STEPS)), ("later_steps", slice(FIRST_STEPS, None))):
            if lora := sum(times["lora"][steps]):
                result[label] = {name: round(lora / sum(own[steps]), 2) for name, own in times.items()}
        return result | {"lora_step_seconds": round(median(times["lora"]), 3)}

    def measure_memory(self) -> dict[str, Any]:
        """The peak of allocated megabytes above the weights, over four steps."""
        self._warm_up()
        peaks = {}
        for name, model in (("lora", self._create_lora()), ("rce", self._create_rce(0))):
            with torch.profiler.profile(profile_memory=True) as profile:
                self._time_interleaved({name: self._create_step(model)}, 4)
            events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            here = (e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == self.device.type)
            peaks[name] = round(max(accumulate(event.nbytes() for event in here)) / 1e6)
        return peaks | {"fraction_of_lora": round(peaks["rce"] / peaks["lora"], 2)}

    @torch.no_grad()
    def _compare_with_bare(self, job: Callable[[Any], Any], *, is_compiled: bool = False) -> dict[str, float]:
        """Each model is compiled separately, so fewer are compared then."""
        counts, models = self.options.concepts, {"bare": self._create_bare()}
        models |= {f"rce_{n}": self._create_rce(n) for n in counts}
        if not is_compiled:
            models["lora"] = self._create_lora()
            models[f"rce_{max(counts)}_chat"] = self._create_rce(max(counts), is_chat=True)
            models[f"rce_{max(counts)}_unrouted"] = self._create_rce(max(counts), on=0)
            models[f"rce_{max(counts)}_two_on"] = self._create_rce(max(counts), on=2)
        models[f"rce_{max(counts)}_with_facts"] = self._create_rce(max(counts), facts=FACT_COUNT)
        times = self._time_interleaved(
            {name: partial(job, model) for name, model in models.items()}, self.options.rounds + 2
        )
        bare = times.pop("bare")[2:]
        ratios = {name: median(t / b for t, b in zip(own[2:], bare, strict=True)) for name, own in times.items()}
        return {name: round(ratio, 3) for name, ratio in ratios.items()} | {"bare_seconds": round(median(bare), 3)}

    def measure_prefill(self) -> dict[str, float]:
        """Time as a multiple of the bare model's."""
        return self._compare_with_bare(lambda model: model(input_ids=self._sample_ids(), logits_to_keep=1))

    def measure_decoding(self) -> dict[str, float]:
        """The same, for 16 new tokens of one row."""
        new = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
        input_ids = torch.tensor([REPLY_START], device=self.device)
        return self._compare_with_bare(lambda model: model.generate(input_ids=input_ids, **new))

    def measure_compiled_decoding(self) -> dict[str, float]:
        """The same, for 128 new tokens with a static cache. `generate` compiles the decode step on a GPU only."""
        new = {"min_new_tokens": 128, "max_new_tokens": 128, "do_sample": False, "pad_token_id": 0}
        return self._compare_with_bare(
            lambda model: model.generate(input_ids=self._sample_ids()[:1, :2], cache_implementation="static", **new),
            is_compiled=True,
        )

    def measure_size(self) -> dict[str, float]:
        """Megabytes of saved tensors."""
        lora = sum(weight.nbytes for weight in self._create_lora().parameters() if weight.requires_grad)
        libraries = (serialize_library(SavedLibrary(self._create_rce(n).concepts.library, {}, {})) for n in (1, 2))
        one, two = (sum(tensor.nbytes for tensor in tensors.values()) for tensors in libraries)
        return {"lora": round(lora / 1e6, 2), "one_task": round(one / 1e6, 2), "further": round((two - one) / 1e6, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=24, help="in a row; short rows come in batches of 192 tokens")
    parser.add_argument("--batch", type=int, help="rows in a batch")
    parser.add_argument("--concepts", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--steps", type=int, default=96, help="of training")
    parser.add_argument("--rounds", type=int, default=15, help="of prefill and decoding")
    arguments = parser.parse_args()
    speed, label = Speed(arguments), f"{arguments.model.rpartition('/')[2]}_{arguments.device.type}_{arguments.tokens}"
    for part in arguments.parts or PARTS:
        save_result(f"speed/{label}_{part}", getattr(speed, f"measure_{part}")())
