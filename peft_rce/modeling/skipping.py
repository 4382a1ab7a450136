"""A pass that starts from hidden states that are cached, and runs no layer below them."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial

from torch import Tensor

from .context import context
from .decoder import Decoder, replace_module_forwards


def skip_lower_layers(decoder: Decoder, cached_hidden_states: Mapping[int, Tensor]) -> AbstractContextManager[None]:
    """Use the inputs (b, t, d) of some layers inside the block. Other threads and nested passes are unaffected."""
    owner = threading.get_ident(), id(context.auxiliary)

    def skip_layer(original: Callable[..., object], next_layer: int, *args: Tensor, **kwargs: Tensor) -> object:
        if (threading.get_ident(), id(context.auxiliary)) != owner:
            return original(*args, **kwargs)
        hidden_states = args[0] if args else kwargs["hidden_states"]
        return cached_hidden_states.get(next_layer, hidden_states).to(hidden_states)

    layers = enumerate(decoder.layers[: max(cached_hidden_states, default=0)], 1)
    return replace_module_forwards({layer: partial(skip_layer, layer.forward, index) for index, layer in layers})
