"""Forward passes through some of the decoder layers, under a LoRA that consists of temporary hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..evolution.runner import LMHead, pad_sequences
from ..modeling.context import StopForward
from ..modeling.runner import DecoderRunner
from ..modeling.skipping import skip_lower_layers
from .lora import Factors, Lora, move_lora, unwrap_module

ModuleHook = Callable[[Tensor, Tensor], Tensor | None]
"""Receives the input and the output of a module, and may return a new output."""


class PartialForward:
    """Runs the user's model. The "input" of the layer after the last is the output of the last layer.

    Attributes:
        start_layer: The first decoder layer that crystallization changes.
        device: Where the change is fitted and optimized.
    """

    def __init__(self, runner: DecoderRunner, start_layer: int) -> None:
        self.runner, self.model, self.layers = runner, runner.decoder.model, runner.decoder.layers
        self.start_layer = start_layer
        # MPS lacks some of the decompositions.
        self.device = torch.device("cpu") if runner.device.type == "mps" else runner.device
        self.module_names: dict[nn.Module, str] = {module: name for name, module in self.model.named_modules()}
        # A skipped layer must return a tuple of the original length. It is known once the layer has run.
        self._tuple_lengths: dict[int, int] = {}

    @contextmanager
    def enable_adapters(self, enabled: bool) -> Iterator[None]:
        """Enable or disable the model's own adapters inside the block, and freeze every parameter."""
        tuner_layers = [module for module in self.module_names if isinstance(module, BaseTunerLayer)]
        original_states = [not module.disable_adapters for module in tuner_layers]

        def set_states(states: list[bool]) -> None:
            for module, state in zip(tuner_layers, states, strict=True):
                module.enable_adapters(state)
            self.model.requires_grad_(False)

        set_states([enabled] * len(tuner_layers))
        try:
            yield
        finally:
            set_states(original_states)

    def apply_lora(self, lora: Lora) -> AbstractContextManager[None]:
        lora = move_lora(lora, self.runner.device)
        return self.register_hooks({name: partial(self._add_delta, name, factors) for name, factors in lora.items()})

    def _add_delta(self, name: str, factors: Factors, inputs: Tensor, output: Tensor) -> Tensor:
        scale = getattr(unwrap_module(self.model.get_submodule(name)), "embed_scale", 1.0)
        return output + (factors.compute_delta(inputs) * scale).to(output)

    @contextmanager
    def register_hooks(self, hooks: Mapping[str, ModuleHook]) -> Iterator[None]:
        with ExitStack() as handles:
            for name, hook in hooks.items():
                module = self.model.get_submodule(name)
                handles.enter_context(module.register_forward_hook(lambda _, args, out, f=hook: f(args[0], out)))
            yield

    def get_lm_head(self, lora: Lora) -> LMHead:
        lm_head, factors = self.runner.get_lm_head(), lora.get(self.module_names[self.model.get_output_embeddings()])
        if factors is None:
            return lm_head
        return lm_head._replace(weight=lm_head.weight + (factors.up @ factors.down).to(lm_head.weight))

    def run_model(
        self,
        sequences: Sequence[Tensor],
        start: int = 0,
        cached_hidden_states: Tensor | None = None,
        *,
        kept_layers: Iterable[int] = (),
        stop: int | None = None,
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the last hidden state (b, t, d), or the input of layer `stop`, and the inputs of `kept_layers`.

        The input of layer `start` is `cached_hidden_states`. The model's own forward still builds the masks and the
        positions, so this works for any architecture.
        """
        states: dict[int, Tensor] = {}
        cached = {} if cached_hidden_states is None else {start: cached_hidden_states}
        kept = {*kept_layers, stop}

        def keep_states(index: int, hidden_states: Tensor) -> None:
            if index in kept:
                states[index] = hidden_states
            if index == stop:
                raise StopForward

        def process_input(index: int, _: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> None:
            keep_states(index, args[0] if args else kwargs["hidden_states"])

        def process_output(index: int, _: nn.Module, args: object, output: Any) -> Any:
            hidden_states = output if isinstance(output, Tensor) else output[0]
            length = self._tuple_lengths.setdefault(index, 0 if output is hidden_states else len(output))
            if index + 1 == len(self.layers):
                keep_states(index + 1, hidden_states)
            if index >= start:
                return output
            hidden_states = cached.get(index + 1, hidden_states).to(hidden_states)
            return (hidden_states, *[None] * (length - 1)) if length else hidden_states

        # Later layers can read the KV states of earlier ones, which must then run although their output is replaced.
        shares_kv_states = getattr(self.runner.decoder.config, "num_kv_shared_layers", 0)
        inputs = {name: value.to(self.runner.device) for name, value in pad_sequences(sequences).items()}
        with suppress(StopForward), ExitStack() as stack:
            stack.enter_context(skip_lower_layers(self.runner.decoder, {} if shares_kv_states else cached))
            for index, layer in enumerate(self.layers):
                stack.enter_context(layer.register_forward_pre_hook(partial(process_input, index), with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(partial(process_output, index)))
            return self.runner.decoder.backbone(**inputs, use_cache=False)[0], states
        assert stop is not None
        return states[stop], states
