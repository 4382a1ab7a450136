"""The hidden states below the first target layer never change, so a run of several epochs computes them once."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import batched

import torch
from torch import Tensor

from .context import SharedPrefixCache
from .packing import ArrangedBatch
from .runner import DecoderRunner
from .skipping import skip_lower_layers

_GROUP_SIZE = 512


class ActivationCache:
    """The inputs of some decoder layers for each training sequence, stored on the CPU.

    Args:
        runner: The model.
        layers: The indices of the layers whose inputs are cached.
        prefix_cache: The KV states of a prefix that precedes every sequence.
    """

    def __init__(
        self, runner: DecoderRunner, layers: Collection[int], prefix_cache: SharedPrefixCache | None = None
    ) -> None:
        self._compute_states = partial(runner.compute_states, prefix_cache=prefix_cache)
        self._runner, self._layers = runner, set(layers) - {0}
        self._states: dict[tuple[int, ...], dict[int, Tensor]] = {}

    def is_exact(self) -> bool:
        """Return whether cached states equal those that the layers compute, now and after any step."""
        lower_weights = self._runner.decoder.get_parameters_below(max(self._layers, default=0))
        is_trained = any(weight.requires_grad for weight in lower_weights)
        return bool(self._layers) and not is_trained and self._runner.can_start_from(self._layers)

    def fill_states(self, sequences: Iterable[list[int]], max_bytes: int) -> None:
        """Cache the first `sequences` that fit in `max_bytes`, so that a resumed run rounds identically."""
        decoder, selected = self._runner.decoder, {}
        token_count = max_bytes // (len(self._layers) * decoder.config.hidden_size * decoder.model.dtype.itemsize)
        for sequence in sequences:
            if (token_count := token_count - len(sequence)) < 0:
                break
            selected[tuple(sequence)] = sequence
        for group in batched(selected, _GROUP_SIZE):
            for key, states in zip(
                group, self._compute_states([selected[k] for k in group], self._layers), strict=True
            ):
                self._states[key] = {layer: state.to("cpu", copy=True) for layer, state in states.items()}

    def skip_layers(self, batch: ArrangedBatch) -> AbstractContextManager[None]:
        """Return the context in which the model is to be called on `batch`."""
        missing = [sequence for sequence in batch.sequences if tuple(sequence) not in self._states]
        computed = iter(self._compute_states(missing, self._layers))
        cached = [self._states.get(tuple(sequence)) or next(computed) for sequence in batch.sequences]
        mask = batch.attention_mask

        def arrange_states(layer: int) -> Tensor:
            states = torch.cat([by_layer[layer].cpu() for by_layer in cached])
            return states.new_zeros(*mask.shape, states.shape[1]).masked_scatter(mask[..., None], states)

        return skip_lower_layers(self._runner.decoder, {layer: arrange_states(layer) for layer in self._layers})
