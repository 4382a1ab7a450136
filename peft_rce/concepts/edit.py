"""The low-rank edit of the residual stream (Eq. 1)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class LayerEdit(NamedTuple):
    """An edit at one target layer: (..., d, r), (..., r) and (..., r, d)."""

    read: Tensor
    bias: Tensor
    write: Tensor


@dataclass(frozen=True)
class Edit:
    """At each target layer, `h + g * (h @ read + rms(h) * bias) @ write`.

    Attributes:
        read: (s, d, r), the down projections.
        bias: (s, r).
        write: (s, r, d), the up projections.
    """

    read: Tensor
    bias: Tensor
    write: Tensor

    @classmethod
    def from_basis(cls, basis: Tensor) -> "Edit":
        """Return the paper's projection `h + g * B Bᵀ h` for bases of shape (s, d, r)."""
        return cls(basis, torch.zeros_like(basis[:, 0]), basis.mT)

    @classmethod
    def concatenate(cls, edits: Sequence["Edit"]) -> "Edit":
        """Return the sum of `edits`, as one edit of a higher rank."""
        return cls(
            torch.cat([edit.read for edit in edits], dim=2),
            torch.cat([edit.bias for edit in edits], dim=1),
            torch.cat([edit.write for edit in edits], dim=1),
        )

    @property
    def rank(self) -> int:
        return self.read.shape[2]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.read, self.bias, self.write

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32) -> "Edit":
        return Edit(*(tensor.to(device, dtype).contiguous() for tensor in self.tensors))

    def pad_rank(self, rank: int) -> "Edit":
        """Return the same edit with zeros up to `rank`."""
        count = rank - self.rank
        read, bias = (functional.pad(tensor, (0, count)) for tensor in (self.read, self.bias))
        return Edit(read, bias, functional.pad(self.write, (0, 0, 0, count)))

    def split_layers(self) -> list[LayerEdit]:
        # Indexing layer by layer would give each layer a gradient of the size of all of them.
        return [LayerEdit(*tensors) for tensors in zip(*(tensor.unbind() for tensor in self.tensors), strict=True)]

    def compute_singular_values(self) -> Tensor:
        """Return the singular values (s, r) of `read @ write`."""
        return torch.linalg.svdvals(torch.linalg.qr(self.read.float()).R @ torch.linalg.qr(self.write.float().mT).R.mT)


def compute_delta(hidden_states: Tensor, edit: LayerEdit, weights: Tensor) -> Tensor:
    """Return what an edit adds to `hidden_states` (..., d) at one layer (Eq. 1). `weights` is (..., 1)."""
    read, bias, write = edit if edit.read.device == hidden_states.device else (t.to(hidden_states.device) for t in edit)
    states = hidden_states.to(read.dtype)
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    coefficients = torch.addcmul(states @ read, length, bias, value=states.shape[-1] ** -0.5)
    return ((coefficients * weights.to(coefficients)) @ write).to(hidden_states.dtype)


def add_row_edits(hidden_states: Tensor, edit: LayerEdit, weights: Tensor) -> Tensor:
    """Return `hidden_states` (p, q, d) plus `compute_delta`, in five kernels, for an edit with a leading axis p."""
    read, bias, write = edit
    if read.device != hidden_states.device:
        return hidden_states + compute_delta(hidden_states, edit, weights)
    states = hidden_states.float()
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    coefficients = torch.addcmul(torch.bmm(states, read), length, bias, value=states.shape[-1] ** -0.5)
    return torch.baddbmm(states, coefficients * weights, write).to(hidden_states.dtype)


def compute_fact_delta(hidden_states: Tensor, vectors: Tensor) -> Tensor:
    """Return what facts add to `hidden_states` (..., d) at one layer: `rms(h) * vectors`."""
    length = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True, dtype=torch.float32)
    return (length * hidden_states.shape[-1] ** -0.5 * vectors.to(hidden_states.device)).to(hidden_states.dtype)
