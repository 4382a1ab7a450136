"""Nothing before a user turn is edited, so a system turn that all examples share runs once per training run."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..concepts.device import get_pooler
from ..concepts.library import Library
from ..data import IGNORE_INDEX, Example
from ..routing.holding import HOLD_STATE_SIZE
from ..routing.tokens import TokenBatch, TurnFormat, find_first_turn
from .context import AuxiliaryForward, SharedPrefixCache
from .runner import DecoderRunner

_MIN_PREFIX_LENGTH = 16


class _SharedPrefixLayer(DynamicLayer):
    """Prepends the prefix to every row and stores nothing, so that any number of passes can use it."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        keys, values = (
            torch.cat([stored.expand(len(new), *stored.shape[1:]), new], dim=-2)
            for stored, new in ((self.keys, key_states), (self.values, value_states))
        )
        return keys, values


def find_shared_prefix(examples: Iterable[Example], formats: Sequence[TurnFormat]) -> list[int]:
    """Return the unlabeled tokens that all examples begin with, up to the first user turn."""
    prefix: list[int] = []
    for example in examples:
        triples = zip(prefix or example["input_ids"], example["input_ids"], example["labels"], strict=False)
        is_shared = (shared == token_id and label == IGNORE_INDEX for shared, token_id, label in triples)
        prefix = example["input_ids"][: sum(takewhile(bool, is_shared))]
        if len(prefix) < _MIN_PREFIX_LENGTH:
            return []
    # The examples need every earlier reply, to tell whether their turns depend on one.
    start, _ = find_first_turn(prefix, formats)
    return prefix[:start] if start >= _MIN_PREFIX_LENGTH else []


def create_prefix_cache(runner: DecoderRunner, library: Library, prefix: list[int]) -> SharedPrefixCache | None:
    """Return the KV states of `prefix`, or None if continuing from them differs from an uncached pass."""
    layers, probe = runner.decoder.layers, prefix[:4]
    if any(getattr(layer, "gradient_checkpointing", False) for layer in layers):
        return None
    filled, cache = DynamicCache(config=runner.decoder.config), SharedPrefixCache()

    def run_backbone(input_ids: list[list[int]], **options: object) -> Tensor:
        return runner.run_backbone({"input_ids": torch.tensor(input_ids), **options}, AuxiliaryForward())

    with runner.disable_concepts():
        expected = run_backbone([prefix + probe], use_cache=False)
        try:
            run_backbone([prefix], cache=filled, use_cache=True)
            if {type(layer) for layer in filled.layers} != {DynamicLayer}:
                return None
            cache.layers = [_SharedPrefixLayer() for _ in filled.layers]
            for layer, original in zip(cache.layers, filled.layers, strict=True):
                vars(layer).update(vars(original))
            actual = run_backbone([probe] * 2, **cache.get_arguments())
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError, AttributeError):
            return None
        space = library.space
        assert space is not None
        states = runner.compute_states([prefix], [space.layer])[0][space.layer][None]
    with torch.autocast(states.device.type, enabled=False):
        batch = TokenBatch.from_input_ids(torch.tensor([prefix], device=states.device))
        parts = [part[:, -1].float() for part in get_pooler(library, states.device).pool_features(states, batch).state]
    cache.space, cache.router_state = space, torch.cat([*parts, parts[0].new_zeros(1, HOLD_STATE_SIZE)], dim=1)
    return cache if runner.is_close(actual[1], expected[0, len(prefix) :]) else None
