"""What the benchmarks share: the protocol of a stream, and a record of each result."""

import json
import platform
import random
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from peft_rce import RCEConfig
from peft_rce.data import IGNORE_INDEX, Collator, encode_rows
from peft_rce.evaluation import exact_match
from peft_rce.evaluation.routes import find_routes
from peft_rce.modeling.packing import describe_padded, isolates_sequences, pack_sequences

RESULTS = Path(__file__).absolute().with_name("results")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH_SIZE, LEARNING_RATE = 8, 1e-3
PEER_RATES = (5e-4, 1e-3, 2e-3)

Rows = list[dict[str, Any]]


def read_jsonl(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def save_result(name: str, result: dict[str, Any]) -> None:
    """Print a result, and keep it with what it was measured on."""
    print(name, json.dumps(result), flush=True)
    measured_on = {package: version(package) for package in ("torch", "transformers", "peft")}
    measured_on |= {"machine": platform.machine(), "cpu": torch.cpu.get_capabilities()["cpu_name"]}
    measured_on |= {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    measured_on |= {"threads": str(torch.get_num_threads())}
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result | {"measured_on": measured_on}, indent=1) + "\n")


class Benchmark:
    """One base model, and training on it by the protocol: batch 8, AdamW at 1e-3, a cosine schedule for each task."""

    def __init__(self, name: str = DEFAULT_MODEL, dtype: str = "float32") -> None:
        self.sorts_by_length = False
        """Whether each batch has rows of similar length. The batches are still shuffled."""
        self.name, self.dtype, self.tokenizer = name, dtype, AutoTokenizer.from_pretrained(name)
        self._arrange_batch = pack_sequences if isolates_sequences(self.load_base_model()) else describe_padded

    def load_base_model(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype)

    def create_model(self, config: Any = None) -> Any:
        torch.manual_seed(0)
        return get_peft_model(self.load_base_model(), config or RCEConfig(task_type="CAUSAL_LM"))

    def create_lora_model(self) -> Any:
        return self.create_model(LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))

    def load_adapter(self, adapter: Path) -> Any:
        return PeftModel.from_pretrained(self.load_base_model(), adapter, is_trainable=True).eval()

    def create_batches(self, rows: Rows, *, seed: int | None = 0) -> list[dict[str, torch.Tensor]]:
        examples = list(encode_rows(rows, self.tokenizer))
        if seed is not None:
            random.Random(seed).shuffle(examples)
        if self.sorts_by_length:
            examples.sort(key=lambda example: len(example["input_ids"]))
        batches = [Collator(self.tokenizer)(list(batch)) for batch in batched(examples, BATCH_SIZE)]
        return random.Random(seed).sample(batches, len(batches)) if self.sorts_by_length else batches

    def train_model(
        self,
        model: Any,
        *tasks: Rows,
        passes: int = 1,
        seed: int = 0,
        rate: float = LEARNING_RATE,
        penalty: Callable[[], torch.Tensor | float] = float,
    ) -> Any:
        """One run with one optimizer and one schedule, over the tasks in turn."""
        batches = [batch for rows in tasks for n in range(passes) for batch in self.create_batches(rows, seed=seed + n)]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, rate, weight_decay=0.0)
        # Over several tasks, a single cosine would leave the last ones almost no learning rate.
        schedule = get_cosine_schedule_with_warmup(optimizer, 0, len(batches), num_cycles=0.5 * (len(tasks) == 1))
        model.train()
        for batch in batches:
            (compute_answer_log_probs(model, self._arrange_batch(batch).inputs)[1].mean() + penalty()).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return model.eval()

    def select_learning_rate(
        self, create_model: Callable[[], Any], rows: Rows, rates: Sequence[float] = PEER_RATES
    ) -> float:
        """The rate with the least loss on an eighth of the training rows, after a pass over the others."""
        held_out_count = len(rows) // 8
        return min(
            rates,
            key=lambda rate: self.measure_loss(
                self.train_model(create_model(), rows[held_out_count:], rate=rate), rows[:held_out_count]
            ),
        )

    def measure_accuracy(self, model: Any, rows: Rows) -> float:
        return round(100 * exact_match(model, self.tokenizer, rows, predictions=False).accuracy, 2)

    @torch.no_grad()
    def measure_loss(self, model: Any, rows: Rows) -> float:
        losses = [compute_answer_log_probs(model, batch)[1] for batch in self.create_batches(rows, seed=None)]
        return torch.cat(losses).mean().item()


def compute_answer_log_probs(model: Any, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities and the losses at the trained positions, which alone go through the head."""
    targets = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0][targets != IGNORE_INDEX]):
        logits = model(**inputs, shift_labels=targets, use_cache=False).logits
    log_probs = logits.float().log_softmax(-1)
    return log_probs, -log_probs.gather(1, targets[targets != IGNORE_INDEX][:, None])[:, 0]


def find_targets(model: Any, prompts: Sequence[list[int]]) -> list[int]:
    """Return the index of the concept or fact to which the end of each prompt is routed, or -1."""
    concepts = model.concepts
    routes = (
        route for batch in batched(prompts, 25) for [route] in find_routes(concepts, batch, [concepts.strictness])
    )
    return [-1 if route is None else route[-1] for route in routes]


def read_tasks(stream: Path) -> dict[str, tuple[Rows, Rows]]:
    directories = sorted(path for path in stream.iterdir() if path.is_dir())
    return {path.name: (read_jsonl(path / "train.jsonl"), read_jsonl(path / "test.jsonl")) for path in directories}


def compute_mean(values: Iterable[float]) -> float:
    return round(fmean(values), 2)


def compute_standard_error(scores: Sequence[float], rows: int) -> float:
    """Of a mean of accuracies in percent, each on `rows` test rows. It leaves out the chance of training."""
    return round((sum(score * (100 - score) for score in scores) / rows) ** 0.5 / len(scores), 2)


def sample_rows(rows: Sequence[dict[str, Any]], count: int, seed: int = 0) -> Rows:
    return random.Random(seed).sample(list(rows), min(count, len(rows)))
