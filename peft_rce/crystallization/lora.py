"""A LoRA as plain tensors. Axes: `i` is a module's inputs, `o` its outputs and `r` the rank."""

from typing import NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

# Above the rounding error of float32, and below anything that changes a model's output.
_MIN_SINGULAR_VALUE = 1e-5


class Factors(NamedTuple):
    """The weight change `up @ down`, in float32. The inputs of an embedding are one-hot tokens.

    `down` (r, i) is PEFT's `lora_A`, and `up` (o, r) is its `lora_B` times its scaling.
    """

    down: Tensor
    up: Tensor

    @property
    def rank(self) -> int:
        return len(self.down)

    def compute_delta(self, inputs: Tensor) -> Tensor:
        """Return what the change adds to the module's output."""
        # This moves nothing unless the model is spread over several devices.
        down, up = self.down.to(inputs.device), self.up.to(inputs.device)
        return (inputs.float() @ down.T if inputs.is_floating_point() else down.T[inputs]) @ up.T

    def add_factors(self, other: "Factors") -> "Factors":
        """Return the exact sum. Output directions that both have add to its rank once."""
        down, up = torch.cat([self.down, other.down]), torch.cat([self.up, other.up], dim=1)
        basis, values, _ = torch.linalg.svd(functional.normalize(up, dim=0), full_matrices=False)
        basis = basis[:, : max(int((values > _MIN_SINGULAR_VALUE * values[0]).sum()), 1)]
        return Factors(basis.T @ up @ down, basis)

    def pad_rank(self, rank: int) -> "Factors":
        padding = rank - self.rank
        return Factors(functional.pad(self.down, (0, 0, 0, padding)), functional.pad(self.up, (0, padding)))


Lora = dict[str, Factors]
"""By the name of the module in the base model."""


def add_loras(first: Lora, second: Lora) -> Lora:
    return first | {name: first[name].add_factors(part) if name in first else part for name, part in second.items()}


def scale_lora(lora: Lora, scaling: float) -> Lora:
    return {name: Factors(down * scaling, up) for name, (down, up) in lora.items()}


def move_lora(lora: Lora, device: torch.device | str) -> Lora:
    return {name: Factors(down.to(device), up.to(device)) for name, (down, up) in lora.items()}


def get_max_rank(lora: Lora) -> int:
    return max((factors.rank for factors in lora.values()), default=0)


def unwrap_module(module: nn.Module) -> nn.Module:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def get_module_shape(module: nn.Module) -> tuple[int, int] | None:
    """Return the input and output sizes of a module, or None if a LoRA cannot change it."""
    module = unwrap_module(module)
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else None
