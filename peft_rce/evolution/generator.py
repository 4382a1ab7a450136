"""The concept generator (Eq. 3): a three-layer MLP from a pooled state to a basis."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from .mdl import compute_reconstruction_gain

# The last layer mixes this many learned directions. Direct d * r outputs would take 34M weights in a 7B model.
_DIRECTIONS = 32


def create_generator_weights(hidden_size: int, width: int, rank: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Return weights under which a pooled state of unit variance gives columns of about unit length."""
    shapes = {
        "generator_first": ((width, hidden_size), 2 / hidden_size**0.5),
        "generator_second": ((width, width), 1.5 / width**0.5),
        "generator_third": ((_DIRECTIONS * rank, width), 1 / (width * _DIRECTIONS) ** 0.5),
        "generator_directions": ((hidden_size, _DIRECTIONS), 1 / hidden_size**0.5),
    }
    return {name: scale * torch.randn(shape, generator=generator) for name, (shape, scale) in shapes.items()}


def generate_basis(weights: Mapping[str, Tensor], pooled: Tensor) -> Tensor:
    """Return the raw basis (d, r) for a pooled state (d,)."""
    hidden = functional.silu(weights["generator_first"] @ pooled.to(weights["generator_first"]))
    hidden = functional.silu(weights["generator_second"] @ hidden)
    return weights["generator_directions"] @ (weights["generator_third"] @ hidden).view(_DIRECTIONS, -1)


def propose_bases(raw: Tensor, count: int, noise: float, generator: torch.Generator) -> Tensor:
    """Return noisy copies of a raw basis, made orthonormal: (count, d, r)."""
    q, r = torch.linalg.qr(raw + noise * torch.randn(count, *raw.shape, generator=generator))
    # QR leaves each column's sign open, and the gradient to the generator is only right with the sign of `raw`.
    return q * torch.where(r.diagonal(dim1=1, dim2=2) < 0, -1.0, 1.0)[:, None]


def select_best_basis(proposals: Tensor, states: Tensor) -> Tensor:
    """Return the proposal that reconstructs the states (p, d) best (Algorithm 1, line 11)."""
    return proposals[compute_reconstruction_gain(proposals, states).argmax()]
