"""Forward passes through some of the decoder layers, under a LoRA that consists of temporary hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import cast

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..evolution.runner import LMHead, pad_sequences
from ..modeling.runner import DecoderRunner
from .lora import Factors, Lora, unwrap_module

ModuleHook = Callable[[Tensor, Tensor], Tensor | None]
"""Receives the input and the output of a module, and may return a new output."""
LayerOutput = Tensor | tuple[Tensor | None, ...]


def _get_hidden_states(args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor:
    return cast(Tensor, args[0] if args else kwargs["hidden_states"])


class PartialForward:
    """Runs the user's model. The "input" of the layer after the last is the output of the last layer.

    Attributes:
        start_layer: The first decoder layer that crystallization changes.
    """

    def __init__(self, runner: DecoderRunner, start_layer: int) -> None:
        self.runner, self.model, self.layers = runner, runner.decoder.model, runner.decoder.layers
        self.start_layer = start_layer
        self.module_names: dict[nn.Module, str] = {module: name for name, module in self.model.named_modules()}
        # A skipped layer must return a tuple of the original length. It is known once the layer has run.
        self._tuple_lengths: dict[int, int | None] = {}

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
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the last hidden state (b, t, d), and the inputs of `kept_layers`.

        Args:
            sequences: The token ids.
            start: The layer whose input is `cached_hidden_states`.
            cached_hidden_states: (b, t, d), or None to run from the embeddings.
            kept_layers: Indices from 0 to the number of layers.
        """
        states: dict[int, Tensor] = {}

        def keep_input(index: int, _: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
            states[index] = _get_hidden_states(args, kwargs)

        def keep_output(index: int, _: nn.Module, args: Sequence[object], output: Tensor | tuple[Tensor, ...]) -> None:
            self._tuple_lengths[index] = None if isinstance(output, Tensor) else len(output)
            if index + 1 == len(self.layers):
                states[index + 1] = output if isinstance(output, Tensor) else output[0]

        with ExitStack() as stack:
            for index in set(kept_layers) - {len(self.layers)}:
                hook = partial(keep_input, index)
                stack.enter_context(self.layers[index].register_forward_pre_hook(hook, with_kwargs=True))
            for index, layer in enumerate(self.layers):
                stack.enter_context(layer.register_forward_hook(partial(keep_output, index)))
            if cached_hidden_states is not None and start:
                stack.enter_context(self._skip_layers(range(start), cached_hidden_states))
            inputs = {name: value.to(self.runner.device) for name, value in pad_sequences(sequences).items()}
            return self.runner.decoder.backbone(**inputs, use_cache=False)[0], states

    def run_layers(
        self, sequences: Sequence[Tensor], start: int, stop: int, cached_hidden_states: Tensor | None
    ) -> Tensor:
        """Return the input of layer `stop`, from that of layer `start` or from the embeddings."""
        with self._skip_layers(range(stop, len(self.layers)), None):
            return self.run_model(sequences, start, cached_hidden_states, kept_layers=[stop])[1][stop]

    def _skip_layers(self, indices: range, output: Tensor | None) -> AbstractContextManager[None]:
        """The model's own forward still builds the masks and positions, so this works for any architecture."""
        # Later layers can read the KV states of earlier ones, which must then run although their output is replaced.
        shares_kv_states = bool(getattr(self.runner.decoder.config, "num_kv_shared_layers", 0)) and output is not None
        forwards = {index: self.layers[index].forward for index in indices}

        def skip_layer(index: int, *args: object, **kwargs: object) -> LayerOutput:
            if shares_kv_states:
                result: LayerOutput = forwards[index](*args, **kwargs)
                if index < indices[-1]:
                    return result
            hidden_states, length = _get_hidden_states(args, kwargs), self._tuple_lengths[index]
            hidden_states = hidden_states if output is None else output.to(hidden_states)
            return hidden_states if length is None else (hidden_states, *[None] * (length - 1))

        return self.runner.decoder.replace_forwards({index: partial(skip_layer, index) for index in indices})
