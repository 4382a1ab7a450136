"""The only trainable weights: those of the candidate, and those that all concepts share. Their shapes never change."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from ..concepts.edit import Edit
from ..concepts.library import Layout, Library
from ..routing.pooling import normalize_states
from ..routing.view_gates import LearnedGate
from ..utils.distributed import broadcast_object, distribute_like, gather_full_tensor
from ..utils.transfer import use_cpu_default
from .config import DEFAULT_RANK, EvolutionConfig
from .generator import create_generator_weights, generate_basis
from .losses import compute_gate_entropy, compute_orthonormality_error, compute_overlap

CANDIDATE_PREFIX = "candidate_"
"""Begins the names of the candidate's weights. They are not saved, because the library contains the candidate."""
_PER_LAYER = ("candidate_read", "candidate_bias", "candidate_write")
_WRITE_SCALE = 1.7
_VARIANCE_FLOOR = 0.3

Weights = Mapping[str, Tensor]


def split_by_layer(weights: Weights) -> dict[str, Tensor]:
    """Return `weights` by parameter name. Each layer has its own, for optimizers that treat a matrix as a unit."""
    parts: dict[str, Tensor] = {}
    for name, value in weights.items():
        parts |= {f"{name}_{index}": part for index, part in enumerate(value)} if name in _PER_LAYER else {name: value}
    return parts


def _stack_layers(parameters: Weights) -> dict[str, Tensor]:
    """Return the inverse of `split_by_layer`."""
    weights = {name: value for name, value in parameters.items() if not name.startswith(_PER_LAYER)}
    for prefix in _PER_LAYER:
        if parts := [value for name, value in parameters.items() if name.startswith(prefix)]:
            weights[prefix] = torch.stack(parts)
    return weights


class CandidateParameters(nn.Module):
    def __init__(self, layout: Layout, config: EvolutionConfig) -> None:
        super().__init__()
        self.layout, self.config = layout, config
        self.read_scale: Tensor | None = None
        """(s, d, 1), a preconditioner. A few features dominate the states, and would otherwise dominate the edit."""
        for name, value in split_by_layer(self.create_initial_weights()).items():
            self.register_parameter(name, nn.Parameter(value.clone()))

    @property
    def write_scale(self) -> float:
        """Makes the learning rates of LoRA suit the edit, at any rank."""
        return _WRITE_SCALE * (DEFAULT_RANK / self.layout.rank) ** 0.5

    @property
    def reference_parameter(self) -> Tensor:
        """A parameter that always exists, and shows how all of them are placed and trained."""
        # Wrappers that shard a model substitute plain tensors, which `get_parameter` rejects.
        return cast(Tensor, self.candidate_read_0)

    def fit_read_scale(self, states: Tensor) -> None:
        """Set `read_scale` from the states (s, p, d) of generic text at the target layers."""
        mean_squares = normalize_states(states).square().mean(1, keepdim=True).mT
        scale = (mean_squares + _VARIANCE_FLOOR).rsqrt()
        scale = scale / (mean_squares * scale.square()).mean(1, keepdim=True).sqrt()
        self.read_scale = broadcast_object(scale.cpu()).to(states.device)

    def get_read_scale(self, read: Tensor) -> Tensor | float:
        return 1.0 if self.read_scale is None else self.read_scale.to(read)

    @use_cpu_default()
    def create_initial_weights(self) -> dict[str, Tensor]:
        layout, config = self.layout, self.config
        s, d, r = len(layout.target_layers), layout.hidden_size, layout.rank
        generator = torch.Generator().manual_seed(config.seed)
        with torch.device("cpu"):
            weights = {"candidate_read": torch.linalg.qr(torch.randn(s, d, r, generator=generator)).Q.contiguous()}
            if not config.tied:
                weights |= {"candidate_bias": torch.zeros(s, r), "candidate_write": torch.zeros(s, r, d)}
            if config.generator:
                weights |= create_generator_weights(d, config.generator_width, r, generator)
            if (width := layout.gate_width) is not None:
                first = torch.randn(len(layout.views), d, width, generator=generator) / layout.view_size**0.5
                key = torch.randn(width + 1, generator=generator) / width**0.5
                weights |= {"gate_first": first, "gate_offset": torch.zeros(width), "candidate_key": key}
        return weights

    def get_weights(self) -> dict[str, Tensor]:
        """Return the weights as a forward pass sees them."""
        return _stack_layers(dict(self.named_parameters()))

    def get_shared_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if not name.startswith(CANDIDATE_PREFIX)}

    def get_gradients(self) -> dict[str, Tensor]:
        present = {name: weight.grad for name, weight in self.named_parameters() if weight.grad is not None}
        return {name: gather_full_tensor(gradient) for name, gradient in _stack_layers(present).items()}

    def copy_weights(self) -> dict[str, Tensor]:
        """Return an unsharded float32 copy of the weights, on their device."""
        weights = self.get_weights().items()
        return {name: gather_full_tensor(weight.detach()).to(torch.float32, copy=True) for name, weight in weights}

    @torch.no_grad()
    def assign_weights(self, weights: Weights) -> None:
        for name, value in split_by_layer(weights).items():
            parameter = self.get_parameter(name)
            parameter.copy_(distribute_like(value, parameter))

    def create_edit(self, weights: Weights, pooled_state: Tensor) -> Edit:
        """Return the candidate. The generator stays in its graph, and reads `pooled_state` (d,) from the spawn."""
        read = weights["candidate_read"]
        if self.config.generator:
            read = read + generate_basis(weights, pooled_state).to(read.dtype)
        if self.config.tied:
            return Edit.from_basis(read)
        return Edit(
            read * self.get_read_scale(read), weights["candidate_bias"], self.write_scale * weights["candidate_write"]
        )

    def invert_edit(self, edit: Edit, weights: Weights, pooled_state: Tensor) -> dict[str, Tensor]:
        """Return the candidate's weights for which `create_edit` gives `edit`."""
        read = edit.read / self.get_read_scale(edit.read)
        read = read - generate_basis(weights, pooled_state) if self.config.generator else read
        if self.config.tied:
            return {"candidate_read": read}
        return {"candidate_read": read, "candidate_bias": edit.bias, "candidate_write": edit.write / self.write_scale}

    def create_gate(self, weights: Weights, library: Library, *, with_candidate: bool) -> LearnedGate:
        first = weights["gate_first"].float()
        rows = [concept.gate.to(first) for concept in library.concepts if isinstance(concept.gate, Tensor)]
        rows += [weights["candidate_key"].float()] if with_candidate else []
        return LearnedGate(first, weights["gate_offset"].float(), self.config.top_k, torch.stack(rows))

    def add_penalty_gradients(
        self, weights: Weights, pooled_state: Tensor, library: Library, parents: tuple[str, ...], view_features: Tensor
    ) -> None:
        """Add the gradients of Eq. 9 at `weights`. Some trainers would drop a term that is added to the loss."""
        config, terms = self.config, []
        has_gate_entropy = config.gate_entropy_weight and config.gate == "learned"
        if not (config.orthogonality_weight or config.orthonormality_weight or has_gate_entropy):
            return
        with torch.enable_grad():
            leaves = {name: value.detach().requires_grad_() for name, value in weights.items()}
            basis = self.create_edit(leaves, pooled_state).read
            terms.append(config.orthonormality_weight * compute_orthonormality_error(basis) / (len(library) + 1))
            # A child is meant to resemble its parents.
            if others := [concept.edit.read.to(basis) for concept in library.concepts if concept.id not in parents]:
                terms.append(config.orthogonality_weight * compute_overlap(basis, torch.cat(others, dim=2)))
            if has_gate_entropy:
                gate = self.create_gate(leaves, library, with_candidate=True)
                probabilities = gate.compute_logits(gate.project_features(view_features)).softmax(-1)
                terms.append(config.gate_entropy_weight * compute_gate_entropy(probabilities))
            torch.stack(terms).sum().backward()
        self.add_gradients({name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None})

    def add_gradients(self, gradients: Weights) -> None:
        """Add unsharded `gradients` to those of the parameters that have one."""
        for name, gradient in split_by_layer(gradients).items():
            if (parameter := self.get_parameter(name)).grad is not None:
                parameter.grad += distribute_like(gradient, parameter.grad)
