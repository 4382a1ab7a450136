"""Frozen float32 linear layers on AMD CPUs, through oneDNN. torch uses MKL there, which takes twice as long.

Results differ from MKL's by rounding, so only training uses this. An unrouted request must equal the base model's.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from . import upstream

_MIN_WEIGHT_ELEMENTS, _MIN_HIDDEN_SIZE = 2**16, 256
_MAX_BLOCK_ROWS, _ROW_MULTIPLE = 256, 16


def _map_blocks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply `function` to blocks of few sizes, because oneDNN compiles and keeps 0.7 MB of code for each shape."""
    return torch.cat(
        [
            function(functional.pad(block, (0, 0, 0, -len(block) % _ROW_MULTIPLE)).contiguous())[: len(block)]
            for block in rows.split(_MAX_BLOCK_ROWS)
        ]
    )


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # torch saves the same tensor, so a checkpoint can recompute this call outside the mode.
        context.save_for_backward(weight.T)
        # oneDNN repacks its second operand at each call, so that is the smaller one.
        return _map_blocks(lambda block: upstream.multiply_with_onednn(weight, block).T, rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight = context.saved_tensors[0].T

        def backpropagate_block(block: Tensor) -> Tensor:
            shape = len(block), weight.shape[1]
            return torch.ops.aten.mkldnn_linear_backward_input(shape, block.to_mkldnn(), weight).to_dense()

        return _map_blocks(backpropagate_block, gradient), None


def _is_supported(inputs: Tensor, weight: Tensor) -> bool:
    is_frozen = type(weight) in (Tensor, nn.Parameter) and not weight.requires_grad and weight.ndim == 2
    return (
        is_frozen
        and weight.numel() >= _MIN_WEIGHT_ELEMENTS
        and type(inputs) is Tensor
        and inputs.numel() > 0
        and inputs.is_contiguous()
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (inputs, weight))
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDNNMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is not functional.linear or kwargs or not _is_supported(*args[:2]):
            return function(*args, **kwargs or {})
        inputs, weight, *bias = args
        outputs = _FrozenLinear.apply(inputs.reshape(-1, weight.shape[1]), weight).view(*inputs.shape[:-1], -1)
        return outputs + bias[0] if bias and bias[0] is not None else outputs


@cache
def _is_onednn_faster() -> bool:
    return torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def use_fast_linear(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Return the context in which this thread's frozen linear layers run through oneDNN, if that speeds up `model`."""
    if torch.compiler.is_compiling() or model.device.type != "cpu" or model.dtype != torch.float32:
        return nullcontext()
    is_large = model.config.get_text_config().hidden_size >= _MIN_HIDDEN_SIZE
    return _OneDNNMode() if is_large and _is_onednn_faster() else nullcontext()
