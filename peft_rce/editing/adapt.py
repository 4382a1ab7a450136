"""Evolution at inference time: learn from a few examples, or from one prompt, for the duration of a `with` block."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..concepts.concept import Concept
from ..data import Collator, Example, Source, encode_prompt, encode_rows
from ..data.sources import is_data_file_name
from ..evolution.engine import EvolutionEngine
from ..evolution.losses import compute_failure_score
from ..modeling.runner import DecoderRunner
from ..modeling.training_step import TrainingStep, compute_loss
from ..utils.distributed import run_locally
from ..utils.transfer import use_cpu_default

EXAMPLE_STEPS = 24
PROMPT_STEPS = 6
_CACHE_BYTES = 2**28


@dataclass
class Adaptation:
    """The result of `adapt`.

    Attributes:
        concepts: What was learned. It is empty if there was nothing to learn.
        summary: A sentence about it.
        kept: Whether the concepts stay when the block ends.
    """

    concepts: list[Concept]
    summary: str
    kept: bool = False

    def keep(self) -> None:
        """Leave the new concepts in the library when the block ends."""
        self.kept = True


@contextmanager
def adapt_library(
    engine: EvolutionEngine,
    runner: DecoderRunner,
    summarize: Callable[[], str],
    examples: Source | str,
    tokenizer: PreTrainedTokenizerBase,
    *,
    steps: int | None = None,
    batch_size: int = 8,
    learning_rate: float = 1e-3,
    keep: bool = False,
    seed: int = 0,
) -> Iterator[Adaptation]:
    """Implement `RCEModel.adapt`, which describes the arguments."""
    for name, value in (("steps", steps), ("batch_size", batch_size), ("learning_rate", learning_rate)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value}")
    if isinstance(examples, str) and is_data_file_name(examples):
        examples = Path(examples)
    model = runner.decoder.model
    with engine.isolate_thread():
        rows: list[Example]
        if isinstance(examples, str):
            input_ids, limit = encode_prompt(examples, tokenizer), engine.config.spawn_score
            if not 2 < len(input_ids) <= runner.context_length:
                raise ValueError(
                    f"a prompt to adapt to needs from 3 to {runner.context_length} tokens, not {len(input_ids)}"
                )
            if (score := _score_prompt(model, input_ids)) <= limit:
                yield Adaptation(
                    [], f"the model does not fail on this prompt: its score is {score:.3g}, against {limit:g}"
                )
                return
            rows, steps = [Example(input_ids=input_ids, labels=input_ids)], steps or PROMPT_STEPS
        else:
            rows, steps = (
                list(encode_rows(examples, tokenizer, max_length=runner.context_length)),
                steps or EXAMPLE_STEPS,
            )
        if runner.tokenizer is None:
            runner.tokenizer = tokenizer

        library, fields, weights = engine.library, dict(vars(engine)), engine.parameters.copy_weights()
        is_kept = False
        try:
            engine.set_library(library)
            # Among several processes each has requests of its own, unless they share one sharded model.
            with nullcontext() if runner.is_sharded else run_locally():
                _train(
                    engine,
                    runner,
                    rows,
                    _create_batches(rows, steps, batch_size, tokenizer, seed, model),
                    learning_rate,
                )
            result = Adaptation([c for c in engine.library.concepts if c.id not in library.ids], summarize(), keep)
            yield result
            is_kept = result.kept
        finally:
            # Libraries are values, so the library and any candidate can be restored by reference.
            if not is_kept:
                vars(engine).update(fields)
                engine.parameters.assign_weights(weights)


@torch.no_grad()
def _score_prompt(model: PreTrainedModel, input_ids: list[int]) -> float:
    logits = model(input_ids=torch.tensor([input_ids], device=model.device), use_cache=False).logits[0, 1:]
    return (
        torch.cat([compute_failure_score(part.float().log_softmax(-1)) for part in logits.split(256)]).median().item()
    )


def _create_batches(
    rows: list[Example],
    steps: int,
    batch_size: int,
    tokenizer: PreTrainedTokenizerBase,
    seed: int,
    model: PreTrainedModel,
) -> list[dict[str, Tensor]]:
    rng, collator, size = (
        random.Random(seed),
        Collator(tokenizer, rejected=False, model=model),
        min(batch_size, len(rows)),
    )
    order = [row for _ in range(math.ceil(steps * size / len(rows))) for row in rng.sample(rows, len(rows))]
    return [collator(order[step * size : (step + 1) * size]) for step in range(steps)]


def _train(
    engine: EvolutionEngine,
    runner: DecoderRunner,
    rows: list[Example],
    batches: list[dict[str, Tensor]],
    learning_rate: float,
) -> None:
    cache_bytes = _CACHE_BYTES if len(batches) * len(batches[0]["input_ids"]) > len(rows) else 0
    model, parameters = runner.decoder.model, engine.parameters
    weights, was_training = list(parameters.parameters()), parameters.training
    previous = [(weight.requires_grad, weight.grad) for weight in weights]
    try:
        with torch.inference_mode(False), torch.enable_grad(), use_cpu_default():
            step = TrainingStep(engine, runner, rows, cache_bytes, is_sharded=runner.is_sharded)
            parameters.train().requires_grad_().zero_grad()
            optimizer = torch.optim.AdamW(weights, learning_rate, weight_decay=0.0)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
            for batch in batches:
                moved = {name: tensor.to(model.device, copy=True) for name, tensor in batch.items()}
                with step.prepare_batch(moved) as (inputs, labels):
                    loss = compute_loss(model(**inputs), labels)
                loss.backward(inputs=weights)
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            engine.finish_run()
    finally:
        parameters.train(was_training)
        for weight, (requires_grad, gradient) in zip(weights, previous, strict=True):
            weight.requires_grad, weight.grad = requires_grad, gradient
