"""`RCELayer`: the adapters of a model, as PEFT adds, activates and unloads them.

There is one for the whole model, in a placeholder module beside the decoder layers. A wrapper around each decoder
layer would hide its submodules from PEFT, so that a LoRA or `modules_to_save` added later would silently skip them.
"""

from collections.abc import Iterable

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..evolution.candidate import CandidateParameters
from ..modeling.context import (
    context,
)
from ..modeling.decoder import Decoder
from ..modeling.fingerprint import compute_fingerprint
from ..modeling.runner import DecoderRunner
from .adapter import Adapter
from .config import RCEConfig
from .hooks import ModelHooks

PLACEHOLDER_NAME = "concept_layer"
BASE_ADAPTER_NAME = "__base__"
NOT_MERGEABLE = "concepts are gated, so they cannot be merged into weights; use `peft_rce.crystallize` to get a LoRA"


class RCELayer(nn.Module, BaseTunerLayer):
    """Contains all RCE adapters of a model, and registers the hooks that apply them.

    Args:
        base_layer: The placeholder module that it replaces.
        decoder: The model whose decoder layers it edits.

    Raises:
        ValueError: If RCE does not support the architecture.
    """

    adapter_layer_names = ("rce_candidate",)
    other_param_names = ("rce_library",)
    active_adapters: list[str]

    def __init__(self, base_layer: nn.Module, decoder: Decoder) -> None:
        super().__init__()
        self.base_layer, self.decoder = base_layer, decoder
        self.rce_candidate, self.rce_library = nn.ModuleDict(), nn.ModuleDict()
        self.merged_adapters: list[str] = []
        self.runner = DecoderRunner(decoder, compute_fingerprint(decoder, getattr(decoder.model, "peft_config", ())))
        self._frozen_names: list[str] = []
        self._hooks = ModelHooks(self, self.runner)

    def update_layer(self, adapter_name: str, config: RCEConfig) -> None:
        """Add the adapter `adapter_name` with `config`."""
        self.rce_candidate[adapter_name] = parameters = CandidateParameters(config.create_layout(self.decoder), config)
        self.runner.fallback_name = self.runner.fallback_name or config.base_model_name_or_path
        self.rce_library[adapter_name] = Adapter(config, parameters, self.runner.fingerprint)
        self._move_adapter_to_device_of_base_layer(adapter_name)

    def enable_adapters(self, enabled: bool) -> None:
        """Enable or disable all adapters. Unlike PEFT's method, this keeps an adapter for inference frozen."""
        if not enabled and not self.disable_adapters:
            self._frozen_names = [name for name in self.rce_library if not self.is_trainable(name)]
        modes = {parameters: parameters.training for parameters in self.rce_candidate.values()}
        super().enable_adapters(enabled)
        for name, parameters in self.rce_candidate.items():
            parameters.train(modes[parameters])
            if name in self._frozen_names:
                parameters.requires_grad_(False)
        if enabled:
            self._frozen_names = []

    def is_trainable(self, name: str) -> bool:
        """Return whether the parameters of the adapter `name` require gradients."""
        return bool(self.rce_candidate[name].reference_parameter.requires_grad)

    def get_adapter(self, name: str) -> Adapter:
        """Return the adapter `name`, or raise `ValueError` if there is none."""
        if name not in self.rce_library:
            raise ValueError(f"unknown RCE adapter {name!r}; the model has {', '.join(self.rce_library) or 'none'}")
        adapter = self.rce_library[name]
        assert isinstance(adapter, Adapter)
        return adapter

    def get_active_names(self) -> list[str]:
        """Return the active adapters, without those of other tuners."""
        return self._select_rce_names(self.active_adapters)

    def get_applied_names(self) -> list[str]:
        """Return the adapters that apply to a call in this thread."""
        names = self.active_adapters if context.adapter_names is None else context.adapter_names
        return [] if self.disable_adapters else self._select_rce_names(names)

    def _select_rce_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name in self.rce_library]

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        if adapter_name not in self.rce_candidate:
            return
        parameters = self.rce_candidate[adapter_name]
        layer = self.decoder.layers[self.get_adapter(adapter_name).layout.target_layers[0]]
        device = device or next(layer.parameters()).device
        if device.type != "meta" and not any(parameter.is_meta for parameter in parameters.parameters()):
            parameters.to(device)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        raise NotImplementedError(NOT_MERGEABLE)

    def unmerge(self) -> None:
        raise NotImplementedError(NOT_MERGEABLE)

    def unload_and_optionally_merge_module(self, merge: bool, **options: object) -> nn.Module:
        """Remove all hooks from the model, and return the placeholder module. `merge` must be false."""
        if merge:
            self.merge()
        self._hooks.remove_hooks()
        return self.base_layer
