"""The closed-form fit: one ridge regression for each layer, from a module's inputs to the error at the next layer.

Each regression sees the student with the layers below already changed, so it also corrects their errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..utils.progress import Progress
from .examples import Batch, DistillationExample, count_tokens, create_batches, get_input_ids, pad_cached_states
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
        return Factors(
            solved.new_zeros(self.up.shape[1], self.input_size).index_copy(1, self.columns, solved.T), self.up
        )


def solve_regression(inputs: Tensor, targets: Tensor, ridge: Tensor, max_rank: int) -> Regression:
    """Return the `W` (o, i) of at most `max_rank` that minimizes `|inputs Wᵀ - targets|² + Σ_i ridge_i |W_i|²`."""
    columns = torch.arange(len(ridge), device=ridge.device)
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


class _Tokens(NamedTuple):
    """One entry for each token that has a weight."""

    weights: Tensor
    target_mask: Tensor
    start_mask: Tensor
    generic_mask: Tensor


def _compute_token_weights(groups: Sequence[Batch], generic: Batch) -> dict[DistillationExample, Tensor]:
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
    return weights | {example: torch.full(example.input_ids.shape, generic_weight) for example in generic}


def _select_tokens(weights: dict[DistillationExample, Tensor], generic: Batch, device: torch.device) -> _Tokens:
    generic_examples = set(generic)
    columns = (
        torch.cat(list(weights.values())),
        torch.cat([example.target_mask for example in weights]),
        torch.cat([torch.arange(len(example.input_ids)) == 0 for example in weights]),
        torch.cat([torch.full(example.input_ids.shape, example in generic_examples) for example in weights]),
    )
    return _Tokens(*(column[columns[0] > 0].to(device) for column in columns))


def fit_modules(
    forward: PartialForward,
    modules: Sequence[TargetModule],
    groups: Sequence[Batch],
    generic: Batch,
    max_rank: int,
    progress: Progress,
) -> dict[str, Regression]:
    """Return the change to each module, for the examples of each concept and of the replay in `groups`.

    The target is the teacher's hidden state at the positions of `target_mask`. At all others, it is to cancel what the
    layers below have added. The second moment of the inputs on `generic` is one Kronecker factor of Eq. 8's Fisher.
    """
    batches = create_batches([*(example for group in groups for example in group), *generic])
    examples, device = [example for batch in batches for example in batch], forward.device
    weights = _compute_token_weights(groups, generic)
    tokens = _select_tokens({example: weights[example] for example in examples}, generic, device)
    teacher_mask = torch.cat([weights[example][example.target_mask] > 0 for example in examples])
    padded_weights = (pad_sequence([weights[example] for example in batch], batch_first=True) for batch in batches)
    indices = [padded.flatten().nonzero()[:, 0].to(device) for padded in padded_weights]
    states, regressions = [pad_cached_states(batch).to(device) for batch in batches], {}
    total_change = torch.zeros(len(tokens.weights), states[0].shape[-1], device=device)

    def flatten_tokens(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.flatten(0, -2)[rows] for part, rows in zip(parts, indices, strict=True)]).float()

    for index, module in enumerate(modules):
        progress("fitting", index, len(modules))
        inputs, outputs = _run_layer(forward, module, batches, states)
        layer = module.layer + 1
        teacher = torch.cat([example.teacher_states[layer] for example in examples if example.teacher_states])
        unchanged, errors = flatten_tokens(outputs), -total_change
        errors[tokens.target_mask] = teacher[teacher_mask].to(unchanged) - unchanged[tokens.target_mask]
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
    layer, device = module.layer, forward.device
    with forward.register_hooks({module.name: lambda module_inputs, _: inputs.append(module_inputs.to(device))}):
        return inputs, [
            forward.run_model(get_input_ids(batch), layer, hidden_states, stop=layer + 1)[0].to(device)
            for batch, hidden_states in zip(batches, states, strict=True)
        ]


def _fit_module(
    forward: PartialForward, module: TargetModule, inputs: Tensor, errors: Tensor, tokens: _Tokens, max_rank: int
) -> Regression:
    # The first token's inputs can be a thousand times larger than the others.
    norms = torch.linalg.vector_norm(inputs, dim=1).clamp(min=1e-12)
    limits = torch.where(tokens.start_mask, (norms.median() / norms).clamp(max=1), 1.0)
    roots = (tokens.weights.sqrt() * limits)[:, None]
    inputs, is_generic = inputs.mul_(roots), tokens.generic_mask.float()
    generic_moments, task_moments = torch.stack([is_generic, 1 - is_generic]) @ inputs.square()
    ridge = _SHRINKAGE * (generic_moments + generic_moments.mean()) + _RIDGE * (task_moments + task_moments.mean())
    ridge = ridge.clamp(min=1e-12)
    if module.gain:
        return solve_regression(inputs, errors * (roots / module.gain), ridge, max_rank)
    # No linear map is known from this module to the error, so distillation starts from a zero change.
    base_layer = forward.model.get_submodule(module.name)
    outputs = base_layer(inputs.to(forward.runner.device, forward.model.dtype)).to(inputs)
    regression = solve_regression(inputs, outputs, ridge, max_rank)
    regression.whitened.zero_()
    return regression
