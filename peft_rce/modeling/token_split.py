"""Runs the position-wise modules of a training pass separately on prompt tokens and on the rest.

The candidate cannot affect the tokens before its first one, so they need no graph and no backward pass. Padding after
a row's last token needs no computation at all. No gradient of the candidate changes.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from . import upstream
from .decoder import Decoder, replace_module_forwards

_MAX_TRAINED_FRACTION, _MAX_USED_FRACTION = 0.65, 0.8
_MIN_CPU_ELEMENTS, _MIN_ACCELERATOR_ELEMENTS = 2**14, 2**22
"""For fewer tokens times the hidden size, launching the additional operations costs more than they save."""


def find_position_wise_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the plain MLPs and linear layers inside `module` that treat every token independently."""
    for child in module.children():
        weighted = [part for part in child.modules() if next(part.parameters(recurse=False), None) is not None]
        is_plain = all(type(part) in (nn.Linear, Conv1D) and "forward" not in vars(part) for part in weighted)
        is_mlp = type(child).__name__.endswith("MLP") and set(weighted) <= set(child.children())
        if weighted and is_plain and "forward" not in vars(child) and (is_mlp or weighted == [child]):
            yield child
        elif "Checkpoint" not in type(child).__name__:
            yield from find_position_wise_modules(child)


@dataclass(frozen=True)
class TokenSplit:
    """Flattened indices into `shape` (b, t) of the tokens that run without a graph, and of those that run with one."""

    shape: tuple[int, ...]
    frozen: Tensor
    trained: Tensor | None

    def run_module(self, thread_id: int, module: nn.Module, *args: Tensor, **kwargs: object) -> Tensor:
        """Return the output of `module`, in which padding is zero. Calls from other threads are not split."""
        forward: Callable[..., Tensor] = partial(type(module).forward, module)
        is_sequence = len(args) == 1 and not kwargs and args[0].ndim == 3 and args[0].shape[:2] == self.shape
        if not is_sequence or threading.get_ident() != thread_id:
            return forward(*args, **kwargs)
        inputs, frozen = args[0].flatten(0, 1), self.frozen.to(args[0].device)
        with torch.no_grad():
            part = forward(inputs.index_select(0, frozen)[None])[0]
            outputs = part.new_zeros(len(inputs), part.shape[-1]).index_copy_(0, frozen, part)
        if self.trained is not None:
            trained = self.trained.to(inputs.device)
            outputs.index_copy_(0, trained, forward(inputs.index_select(0, trained)[None])[0])
        return outputs.unflatten(0, self.shape)

    def patch_modules(self, modules: list[nn.Module]) -> AbstractContextManager[None]:
        """Split the tokens in the calls of `modules` that this thread makes inside the block."""
        thread_id = threading.get_ident()
        return replace_module_forwards({module: partial(self.run_module, thread_id, module) for module in modules})


def split_tokens(
    decoder: Decoder, first_layer: int, attention_mask: NDArray, trained_mask: NDArray, device: torch.device
) -> ExitStack:
    """Return the open context in which the model's layers run split, if that is safe and saves time.

    Args:
        decoder: The model.
        first_layer: The first target layer, below which no token has a graph.
        attention_mask: (b, t).
        trained_mask: (b, t), the tokens whose states can depend on the candidate.
        device: The model's device.
    """
    stack, layers = ExitStack(), decoder.layers
    min_elements = _MIN_CPU_ELEMENTS if device.type == "cpu" else _MIN_ACCELERATOR_ELEMENTS
    if trained_mask.size * decoder.config.hidden_size < min_elements or not trained_mask.any():
        return stack
    if any(parameter.requires_grad for parameter in layers.parameters()):
        return stack
    is_used = numpy.logical_or.accumulate(attention_mask[:, ::-1], axis=1)[:, ::-1]

    def find_indices(mask: NDArray) -> Tensor:
        return torch.from_numpy(numpy.flatnonzero(mask)).to(device)

    lower_split = upper_split = None
    if is_used.mean() < _MAX_USED_FRACTION:
        lower_split = TokenSplit(is_used.shape, find_indices(is_used), None)
    if trained_mask.mean() < _MAX_TRAINED_FRACTION:
        upper_split = TokenSplit(is_used.shape, find_indices(is_used & ~trained_mask), find_indices(trained_mask))
    for index, layer in enumerate(layers):
        split = lower_split if index < first_layer else upper_split
        if split and isinstance(layer, GradientCheckpointingLayer):
            create_context = partial(split.patch_modules, list(find_position_wise_modules(layer)))
            is_checkpointed = layer.gradient_checkpointing and layer.training
            stack.enter_context(
                upstream.wrap_checkpoint(layer, create_context) if is_checkpointed else create_context()
            )
    return stack
