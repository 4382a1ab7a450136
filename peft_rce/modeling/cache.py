"""The router's state, stored as one more layer of the KV cache so that beams, cropping and resets include it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from ..concepts.confirmation import REQUEST_WINDOW, get_recent_ids
from . import upstream

_MAX_LATEST_TOKENS = 64


class RouterStateLayer(upstream.DummyLayer):
    """Stores the state after every token.

    Attributes:
        states: By adapter, (b, t, c). In a static cache t is the cache's capacity.
        versions: By adapter, the `Library.version` that produced the states.
        open_prompts: The adapters for which the next token may belong to a prompt instead of being decoded.
    """

    def __init__(self, is_static: bool) -> None:
        super().__init__()
        # A Mamba cache is compileable though it has no capacity, and `generate` would then build attention masks.
        self.is_compileable = is_static
        self.states: dict[str, Tensor] = {}
        self.latest: dict[str, Tensor] = {}
        """By adapter, the states that follow `states` in a cache that grows, so that a step copies only these."""
        self.versions: dict[str, tuple[str, ...]] = {}
        self.open_prompts: set[str] = set()
        self.lengths: dict[str, Tensor] = {}
        """By adapter, the number of tokens in a static cache. It is updated in place, as compiled graphs require."""

    def get_seq_length(self) -> int:
        return 0

    def merge_states(self) -> None:
        """Move `latest` to the end of `states`."""
        while self.latest:
            name, latest = self.latest.popitem()
            self.states[name] = torch.cat([self.states[name], latest], dim=1)

    def _transform_states(self, transform: Callable[[Tensor], Tensor]) -> None:
        self.merge_states()
        self.states = {name: transform(states) for name, states in self.states.items()}

    def reset(self) -> None:
        """Forget all tokens. A static cache keeps its buffers, whose addresses CUDA graphs have recorded."""
        self.states, self.latest, self.versions = {name: self.states[name] for name in self.lengths}, {}, {}
        for length in self.lengths.values():
            length.zero_()

    def crop(self, tokens_to_remove: int) -> None:
        """A caller that reuses a cached prompt removes its last token, and passes that token again on its own."""
        self.merge_states()
        if tokens_to_remove:
            self.open_prompts = set(self.states)
        for name, states in self.states.items():
            if name in self.lengths:
                self.lengths[name].sub_(abs(tokens_to_remove))
            else:
                self.states[name] = states[:, : max(states.shape[1] - abs(tokens_to_remove), 0)]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._transform_states(lambda states: states[torch.as_tensor(indices, device=states.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._transform_states(lambda states: states.repeat_interleave(repeats, dim=0))


def find_cache(values: Iterable[object]) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)


def count_cached_tokens(cache: Cache) -> int | Tensor:
    """Return the length of the first attention layer if there is one, since a recurrent layer may not count tokens."""
    index = next((index for index, layer in enumerate(cache.layers) if isinstance(layer, CacheLayerMixin)), 0)
    return cache.get_seq_length(index)


def _get_state_layer(cache: Cache) -> RouterStateLayer | None:
    return cache.layers[-1] if cache.layers and isinstance(cache.layers[-1], RouterStateLayer) else None


def get_state(cache: Cache | None, adapter_name: str, version: tuple[str, ...]) -> Tensor | None:
    """Return the router's state (b, c) after the tokens in `cache`, or None if it has none.

    Raise `ValueError` unless the adapter filled the cache with the library whose `Library.version` is `version`.
    """
    if cache is None:
        return None
    layer = _get_state_layer(cache)
    if layer is not None and adapter_name in layer.versions and (states := layer.states[adapter_name]).shape[1]:
        if layer.versions[adapter_name] != version:
            raise ValueError(
                f"the library has changed since this KV cache was filled with adapter {adapter_name!r}, by training, "
                "an edit or a concurrent `adapt`; start a new cache"
            )
        length, states = layer.lengths.get(adapter_name), layer.latest.get(adapter_name, states)
        return states[:, -1] if length is None else states[:, (length - 1) % states.shape[1]][:, 0]
    if version and count_cached_tokens(cache) > 0:
        raise ValueError(
            f"this KV cache was filled without the concepts of adapter {adapter_name!r}; start a new cache"
        )
    return None


def is_prompt_open(cache: Cache | None, adapter_name: str) -> bool:
    """Return whether the next token can belong to a prompt, as far as the tokens in `cache` show."""
    layer = None if cache is None else _get_state_layer(cache)
    return layer is None or adapter_name not in layer.versions or adapter_name in layer.open_prompts


def get_cached_ids(cache: Cache, adapter_name: str) -> Tensor:
    """Return the latest token ids (b, any length) in `cache`, for which `get_state` has returned a state."""
    layer = _get_state_layer(cache)
    assert layer is not None
    layer.merge_states()
    states = layer.states[adapter_name]
    if (length := layer.lengths.get(adapter_name)) is None:
        return get_recent_ids(states)
    positions = length + torch.arange(-min(REQUEST_WINDOW, states.shape[1]), 0, device=length.device)
    return torch.where(positions >= 0, get_recent_ids(states[:, positions % states.shape[1]]), -1)


def update_state(cache: Cache, adapter_name: str, version: tuple[str, ...], states: Tensor, *, is_open: bool) -> None:
    """Append `states` (b, t, c), which the library with `version` produced, to those of `adapter_name` in `cache`."""
    if (layer := _get_state_layer(cache)) is None:
        cache.layers.append(layer := RouterStateLayer(_get_capacity(cache) > 0))
    layer.versions[adapter_name] = version
    if is_open != (adapter_name in layer.open_prompts):
        layer.open_prompts ^= {adapter_name}
    stored = layer.states.get(adapter_name)
    if adapter_name not in layer.lengths and not (stored is None and _get_capacity(cache) > 0):
        if stored is None or not stored.shape[1]:
            layer.states[adapter_name] = states
            return
        latest = layer.latest[adapter_name] = torch.cat([layer.latest.get(adapter_name, states[:, :0]), states], dim=1)
        if torch.compiler.is_compiling() or latest.shape[1] >= _MAX_LATEST_TOKENS:
            layer.merge_states()
        return
    if stored is None or stored.shape[::2] != states.shape[::2]:
        stored = layer.states[adapter_name] = states.new_zeros(len(states), _get_capacity(cache), states.shape[2])
        layer.lengths[adapter_name] = torch.zeros(1, dtype=torch.long, device=states.device)
        upstream.mark_static_addresses(stored, layer.lengths[adapter_name])
    # A ring buffer, because a sliding window can take more tokens than it stores.
    length, count = layer.lengths[adapter_name], states.shape[1]
    offsets = torch.arange(max(count - stored.shape[1], 0), count, device=states.device)
    stored.index_copy_(1, (length + offsets) % stored.shape[1], states[:, -len(offsets) :])
    length.add_(count)


def _get_capacity(cache: Cache) -> int:
    """Return the most tokens that a layer of a static cache stores, or 0 for a cache that grows."""
    return max(getattr(layer, "max_cache_len", 0) or 0 for layer in cache.layers) if cache.is_compileable else 0
