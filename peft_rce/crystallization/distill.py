"""Eq. 8 by gradient descent: minimize the KL from the teacher, with a penalty on the KL on generic text."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from statistics import fmean

import torch

from ..evolution.runner import LMHead
from ..utils.progress import Progress
from .examples import (
    BATCH_TOKENS,
    Batch,
    DistillationExample,
    compute_kl_divergence,
    compute_log_probs,
    count_tokens,
    create_batches,
    record_teacher,
    take_examples,
)
from .fit import Regression
from .lora import Factors, Lora
from .partial_forward import PartialForward
from .settings import CrystalSettings

_MIN_EPOCH_STEPS = 48
_WARMUP_STEPS = 3
# The size of the first steps, relative to the size of each factor.
_DOWN_RATE, _UP_RATE = 0.02, 0.012
_BETAS = (0.8, 0.99)
_GENERIC_TOKENS = 128
_GENERIC_WEIGHT, _MAX_GENERIC_WEIGHT = 6.0, 8.0
_WINDOW_SIZE = 8
_CONVERGED_KL = 0.005


def distill_modules(
    forward: PartialForward,
    lm_head: LMHead,
    regressions: Mapping[str, Regression],
    examples: Batch,
    negatives: Iterator[DistillationExample],
    settings: CrystalSettings,
    progress: Progress,
) -> Lora:
    """Train `regressions` with Adam in their whitened coordinates, so that they have no effect on `negatives`."""
    trained = {
        name: replace(part, whitened=part.whitened.clone().requires_grad_(), up=part.up.clone().requires_grad_())
        for name, part in regressions.items()
    }
    rates = [(part.whitened, _DOWN_RATE * part.norm / part.whitened.numel() ** 0.5) for part in trained.values()]
    rates += [(part.up, _UP_RATE / len(part.up) ** 0.5) for part in trained.values()]
    parameters = [parameter for parameter, _ in rates]
    optimizer = torch.optim.Adam([{"params": [parameter]} for parameter in parameters], betas=_BETAS, eps=1e-12)
    step_count = math.ceil(settings.epochs * max(count_tokens(examples) / BATCH_TOKENS, _MIN_EPOCH_STEPS))
    task_losses: list[float] = []
    generic_losses: list[float] = []
    for step, batch in enumerate(islice(_cycle_batches(examples, random.Random(settings.seed)), step_count)):
        progress("distilling", step, step_count)
        with torch.enable_grad():
            change = {name: part.compute_factors() for name, part in trained.items()}
        # Each batch frees its own graph, and the whitening is differentiated once for all of them.
        leaves = {name: Factors(down.detach().requires_grad_(), up) for name, (down, up) in change.items()}
        task_losses.append(_backpropagate_kl(forward, lm_head, leaves, [batch], 1.0))
        violation = 0.0
        if settings.epsilon is not None:
            batches = create_batches(take_examples(negatives, _GENERIC_TOKENS, min_count=1), min_fill=0.6)
            for generic_batch in batches:
                record_teacher(forward, generic_batch, lm_head)
            # The weight is Eq. 8's multiplier, which grows with the recent fraction of the trust region.
            violation = 2 * fmean(generic_losses[-_WINDOW_SIZE:]) / settings.epsilon if generic_losses else 0.5
            weight = min(_GENERIC_WEIGHT * violation, _MAX_GENERIC_WEIGHT)
            generic_losses.append(_backpropagate_kl(forward, lm_head, leaves, batches, weight))
        if step >= _WINDOW_SIZE and fmean(task_losses[-_WINDOW_SIZE:]) < _CONVERGED_KL and violation <= 1:
            break
        torch.autograd.backward([part.down for part in change.values()], [part.down.grad for part in leaves.values()])
        for group, (_, rate) in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min((step + 1) / _WARMUP_STEPS, 1) * (1 - step / step_count)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if len(gradients) == len(parameters) and torch.nn.utils.get_total_norm(gradients, math.inf).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    progress("distilling", step_count, step_count)
    return {name: Factors(*(factor.detach() for factor in part.compute_factors())) for name, part in trained.items()}


def _backpropagate_kl(
    forward: PartialForward, lm_head: LMHead, change: Lora, batches: list[Batch], weight: float
) -> float:
    """Add the gradient of `weight` times the mean KL at the labeled positions, and return that mean."""
    label_count, total = sum(int(example.label_mask.sum()) for batch in batches for example in batch), 0.0
    for batch in batches:
        with torch.enable_grad(), forward.apply_lora(change):
            loss = compute_kl_divergence(*compute_log_probs(forward, batch, lm_head)).sum()
            (loss * weight / label_count).backward()
        total += loss.item()
    return total / label_count


def _cycle_batches(examples: Batch, rng: random.Random) -> Iterator[Batch]:
    while True:
        # Examples of equal length keep their order, so this shuffle mixes the concepts in each batch.
        batches = create_batches(rng.sample(examples, len(examples)), min_fill=0.6)
        yield from rng.sample(batches, len(batches))
