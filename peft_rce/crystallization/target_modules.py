"""The module of each decoder layer that the LoRA changes. It is found by a forward pass, not from a table."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .lora import get_module_shape
from .partial_forward import PartialForward

_PROBE_TOKEN_COUNT = 16
_MIN_GAIN = 1e-4


@dataclass(frozen=True)
class TargetModule:
    """A linear module in a decoder layer, normally the last one that writes to the residual stream.

    Attributes:
        name: Its name in the model.
        layer: The index of its decoder layer.
        gain: The fraction of a change in its output that reaches the next layer. 0 if it does not write there.
        is_additive: Whether nothing else changes. A norm or a mixture of experts after the module makes this false.
    """

    name: str
    layer: int
    gain: float
    is_additive: bool


def find_target_modules(forward: PartialForward, input_ids: Tensor) -> list[TargetModule]:
    """Return one module for each layer from `forward.start_layer` up. This must be the first pass of `forward`."""
    sequences, layers = [input_ids[:_PROBE_TOKEN_COUNT]], range(forward.start_layer, len(forward.layers))
    residual_size = len(sequences[0]) * forward.runner.decoder.config.hidden_size
    writers: dict[int, tuple[str, Tensor]] = {}
    first_names: dict[int, str] = {}

    def record_call(layer: int, name: str, inputs: Tensor, output: object) -> None:
        # The router of a mixture of experts can be a subclass of `nn.Linear` that returns a tuple.
        if not isinstance(output, Tensor):
            return
        first_names.setdefault(layer, name)
        if output.numel() == residual_size:
            writers[layer] = name, output

    hooks = {name: partial(record_call, layer, name) for layer in layers for name in _list_candidates(forward, layer)}
    with forward.register_hooks(hooks):
        states = forward.run_model(sequences, kept_layers=[*layers, layers.stop])[1]
    if missing := [layer for layer in layers if layer not in first_names]:
        raise ValueError(f"decoder layer {missing[0]} has no linear module that a LoRA can change")
    return [
        _measure_gain(forward, sequences, layer, *writers[layer], states)
        if layer in writers
        else TargetModule(first_names[layer], layer, 0.0, is_additive=False)
        for layer in layers
    ]


def _list_candidates(forward: PartialForward, layer: int) -> list[str]:
    modules = list(forward.layers[layer].modules())
    names = [forward.module_names[module] for module in modules if get_module_shape(module)]
    # The fused kernels of state-space mixers bypass `out_proj`, so PEFT rejects it.
    is_state_space = any(isinstance(module, nn.Conv1d) for module in modules)
    names = [name for name in names if not (is_state_space and name.endswith(".out_proj"))]
    # transformers garbles the names of Laguna's shared experts in an adapter, which then loads as zeros.
    if forward.model.config.model_type == "laguna":
        names = [name for name in names if ".shared_experts." not in name]
    # An expert receives only some tokens, and no server applies a LoRA to one by its name.
    return [name for name in names if ".experts." not in name]


def _measure_gain(
    forward: PartialForward, sequences: list[Tensor], layer: int, name: str, output: Tensor, states: dict[int, Tensor]
) -> TargetModule:
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
    perturbation = noise * output.float().abs().mean(-1, keepdim=True).median().clamp(min=1e-6)
    with forward.register_hooks({name: lambda _, output: output + perturbation.to(output)}):
        perturbed = forward.run_model(sequences, layer, states[layer], stop=layer + 1)[0]
    added, received = perturbation.flatten().cpu(), (perturbed.float() - states[layer + 1].float()).flatten().cpu()
    gain = float(added @ received / (added @ added))
    is_additive = bool((received - gain * added).norm() < 0.1 * received.norm())
    return TargetModule(name, layer, gain if abs(gain) > _MIN_GAIN else 0.0, is_additive)
