"""The closed-form fit: one ridge regression for each layer, from a module's inputs to the error at the next layer.

Each regression sees the student with the layers below already changed, so it also corrects their errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.progress import Progress
from .examples import (
    Batch,
    DistillationExample,
    count_tokens,
    create_batches,
    get_attention_mask,
    get_input_ids,
    pad_cached_states,
)
from .lora import Factors
from .partial_forward import PartialForward
from .target_modules import TargetModule

# Total weights, where all completions together have 1.
GENERIC_WEIGHT = 4.0
_PROMPT_WEIGHT = 1.0
_MAX_PROMPT_TOKENS = 8192
# A few thousand generic tokens miss much of what other text does, and the diagonal substitutes for the rest.
_SHRINKAGE = 0.3
_RIDGE = 1e-3
_MAX_INPUT_SIZE = 4096
_ENERGY_FRACTION = 0.99
_GRAM_BLOCK_SIZE = 256


@dataclass(frozen=True)
class Regression:
    """The change to one module, in coordinates in which the module's inputs are white.

    Attributes:
        whitened: (c, r), the down projection.
        up: (o, r).
        cholesky: (c, c), the Cholesky factor of the normal equations.
        columns: (c,), the inputs that are read. In a wide module they are a subset, to bound memory.
        input_size: The number of inputs.
        norm: The size of the change in these coordinates, which scales the steps of distillation.
        required_rank: The rank that keeps 99% of the explained variance.
    """

    whitened: Tensor
    up: Tensor
    cholesky: Tensor
    columns: Tensor
    input_size: int
    norm: float
    required_rank: int

    def compute_factors(self) -> Factors:
        solved = torch.linalg.solve_triangular(self.cholesky.T, self.whitened, upper=True)
        return Factors(torch.zeros(self.up.shape[1], self.input_size).index_copy(1, self.columns, solved.T), self.up)


def solve_regression(inputs: Tensor, targets: Tensor, ridge: Tensor, max_rank: int) -> Regression:
    """Return the low-rank `W` that minimizes `|inputs Wᵀ - targets|² + Σ_i ridge_i |W_i|²`.

    Args:
        inputs: (t, i).
        targets: (t, o).
        ridge: (i,), positive.
        max_rank: The maximum rank of `W`.
    """
    columns = torch.arange(len(ridge))
    if len(ridge) > _MAX_INPUT_SIZE:
        columns = (inputs.square().sum(0) / ridge).topk(_MAX_INPUT_SIZE).indices.sort().values
        inputs = inputs[:, columns]
    matrix = torch.diag(ridge[columns])
    # Cholesky reads only the lower triangle, and torch has no product that skips the upper one.
    for start in range(0, len(matrix), _GRAM_BLOCK_SIZE):
        end = start + _GRAM_BLOCK_SIZE
        matrix[start:end, :end].addmm_(inputs[:, start:end].T, inputs[:, :end])
    cholesky = torch.linalg.cholesky(matrix)
    # In whitened coordinates, the truncated solution is the best one of its rank.
    whitened = torch.linalg.solve_triangular(cholesky, inputs.T @ targets, upper=False)
    energies, directions = (part.flip(-1) for part in torch.linalg.eigh(whitened.T @ whitened))
    required_rank = min(int((energies.cumsum(0) < _ENERGY_FRACTION * energies.sum()).sum()) + 1, len(energies))
    up = directions[:, : min(required_rank, max_rank)]
    return Regression(whitened @ up, up, cholesky, columns, len(ridge), float(whitened.norm()), required_rank)


class _TokenWeights(NamedTuple):
    """One entry for each of the t tokens of all batches."""

    weights: Tensor
    target_mask: Tensor
    start_mask: Tensor
    generic_mask: Tensor


def _compute_token_weights(examples: Batch, groups: Sequence[Batch], generic: Batch) -> _TokenWeights:
    """Every group has the same weight. Prompts are most of the tokens and matter least, so they are subsampled."""
    weights: dict[DistillationExample, Tensor] = {}
    for group in groups:
        label_count = sum(int(example.label_mask.sum()) for example in group)
        prompt_count = max(count_tokens(group) - label_count, 1)
        stride = 1 + prompt_count * len(groups) // _MAX_PROMPT_TOKENS
        prompt_weight = stride * min(_PROMPT_WEIGHT / prompt_count, 1 / label_count)
        for example in group:
            is_sampled = (torch.arange(len(example.input_ids)) + example.index) % stride == 0
            weights[example] = torch.where(example.label_mask, 1 / label_count, prompt_weight * is_sampled)
            weights[example] /= len(groups)
    generic_weight = GENERIC_WEIGHT / max(count_tokens(generic), 1)
    weights |= {example: torch.full(example.input_ids.shape, generic_weight) for example in generic}
    generic_examples = set(generic)
    return _TokenWeights(
        torch.cat([weights[example] for example in examples]),
        torch.cat([example.target_mask for example in examples]),
        torch.cat([torch.arange(len(example.input_ids)) == 0 for example in examples]),
        torch.cat([torch.full(example.input_ids.shape, example in generic_examples) for example in examples]),
    )


def fit_modules(
    forward: PartialForward,
    modules: Sequence[TargetModule],
    groups: Sequence[Batch],
    generic: Batch,
    max_rank: int,
    progress: Progress,
) -> dict[str, Regression]:
    """Return the change to each module.

    The target is the teacher's hidden state at the positions of `target_mask`. At all others, it is to cancel what the
    layers below have added. The second moment of the inputs on `generic` is one Kronecker factor of Eq. 8's Fisher.

    Args:
        forward: The student.
        modules: One for each layer from `forward.start_layer` up.
        groups: The examples of each concept, and the replay examples.
        generic: Text that must not change.
        max_rank: The maximum rank of each change.
        progress: Called for each module.
    """
    batches = create_batches([*(example for group in groups for example in group), *generic])
    examples = [example for batch in batches for example in batch]
    masks = [get_attention_mask(batch) for batch in batches]
    tokens = _compute_token_weights(examples, groups, generic)
    states, regressions = [pad_cached_states(batch) for batch in batches], {}
    total_change = torch.zeros(len(tokens.weights), states[0].shape[-1])

    def flatten_tokens(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(*mask.shape, -1)[mask] for part, mask in zip(parts, masks, strict=True)]).float()

    for index, module in enumerate(modules):
        progress("fitting", index, len(modules))
        inputs, outputs = _run_layer(forward, module, batches, states)
        layer = module.layer + 1
        teacher = torch.cat([example.teacher_states[layer] for example in examples if example.teacher_states])
        unchanged, errors = flatten_tokens(outputs), -total_change
        errors[tokens.target_mask] = teacher.float() - unchanged[tokens.target_mask]
        regression = _fit_module(forward, module, flatten_tokens(inputs), errors, tokens, max_rank)
        regressions[module.name], factors = regression, regression.compute_factors()
        if module.is_additive:
            deltas = (factors.compute_delta(part) for part in inputs)
            states = [(h + module.gain * delta.view_as(h)).to(h) for h, delta in zip(outputs, deltas, strict=True)]
        else:
            with forward.apply_lora({module.name: factors}):
                states = _run_layer(forward, module, batches, states)[1]
        total_change += flatten_tokens(states) - unchanged
    progress("fitting", len(modules), len(modules))
    return regressions


def _run_layer(
    forward: PartialForward, module: TargetModule, batches: Sequence[Batch], states: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return, for each batch, the inputs of `module` and the output of its layer."""
    inputs: list[Tensor] = []
    with forward.register_hooks({module.name: lambda module_inputs, _: inputs.append(module_inputs.cpu())}):
        return inputs, [
            forward.run_layers(get_input_ids(batch), module.layer, module.layer + 1, hidden_states).cpu()
            for batch, hidden_states in zip(batches, states, strict=True)
        ]


def _fit_module(
    forward: PartialForward, module: TargetModule, inputs: Tensor, errors: Tensor, tokens: _TokenWeights, max_rank: int
) -> Regression:
    indices = tokens.weights.nonzero()[:, 0]
    inputs, errors = inputs[indices], errors[indices]
    # The first token's inputs can be a thousand times larger than the others.
    norms = torch.linalg.vector_norm(inputs, dim=1).clamp(min=1e-12)
    limits = torch.where(tokens.start_mask[indices], (norms.median() / norms).clamp(max=1), 1.0)
    roots = (tokens.weights[indices].sqrt() * limits)[:, None]
    inputs, is_generic = inputs.mul_(roots), tokens.generic_mask[indices].float()
    generic_moments, task_moments = torch.stack([is_generic, 1 - is_generic]) @ inputs.square()
    ridge = _SHRINKAGE * (generic_moments + generic_moments.mean()) + _RIDGE * (task_moments + task_moments.mean())
    ridge = ridge.clamp(min=1e-12)
    if module.gain:
        return solve_regression(inputs, errors * (roots / module.gain), ridge, max_rank)
    # No linear map is known from this module to the error, so distillation starts from a zero change.
    base_layer = forward.model.get_submodule(module.name)
    outputs = base_layer(inputs.to(forward.runner.device, forward.model.dtype)).float().cpu()
    regression = solve_regression(inputs, outputs, ridge, max_rank)
    regression.whitened.zero_()
    return regression
