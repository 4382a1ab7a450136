"""What the passes of one call of `generate` know about each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import Cache

from ..concepts.forward import LibraryForward
from ..concepts.reply import ReplyForward, can_hold_route
from ..routing.tokens import TokenBatch
from .cache import count_cached_tokens


@dataclass
class Generation:
    """One call of `generate`.

    Attributes:
        is_sampling: Whether its settings can select another token than the most likely.
        prompt_length: Set if one pass can contain both prompt tokens and generated ones.
        prompt_passes: Otherwise, the number of passes that the prompt still needs.
        is_cache_private: Whether no beam search or caller uses the cache, so that it needs no further router state.
        cache: The cache that the prompt is in, once it is complete.
        replies: By adapter, what applies to the generated tokens, if they skip the router.
    """

    is_sampling: bool
    prompt_length: int | None
    prompt_passes: int
    is_cache_private: bool
    cache: Cache | None = None
    replies: dict[str, ReplyForward | None] | None = None

    def get_prompt_mask(self, cache: Cache | None, batch: TokenBatch) -> Tensor | bool:
        if self.prompt_length is None:
            return cache is None or cache is not self.cache
        columns = torch.arange(batch.input_ids.shape[1], device=batch.input_ids.device)
        return columns + (0 if cache is None else count_cached_tokens(cache)) < self.prompt_length

    def get_replies(self, cache: Cache | None, names: Sequence[str]) -> dict[str, ReplyForward] | None:
        """Return what applies in place of the adapters `names`, or None if the pass needs their routers."""
        if torch.compiler.is_compiling() or self.replies is None or cache is not self.cache:
            return None
        if not self.replies.keys() >= set(names):
            return None
        return {name: reply for name in names if (reply := self.replies[name]) is not None}

    def record_pass(self, cache: Cache | None, forwards: Mapping[str, LibraryForward], *, is_traced: bool) -> None:
        """After the last pass of the prompt, read its routes from the device."""
        if not self.prompt_passes or self.prompt_length is not None:
            return
        self.prompt_passes -= 1
        if self.prompt_passes or cache is None:
            return
        self.cache, routed = cache, {name: forward for name, forward in forwards.items() if forward.library.version}
        is_eager = not (torch.compiler.is_compiling() or is_traced)
        if self.is_cache_private and is_eager and all(map(can_hold_route, routed.values())):
            self.replies = dict.fromkeys(forwards) | {name: ReplyForward.from_prefill(routed[name]) for name in routed}
