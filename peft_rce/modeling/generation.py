"""`generate`, in which the prompt decides the route: generated tokens keep it, and start no other."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel

from ..concepts.device import get_pooler
from ..concepts.library import Library
from ..routing.tokens import TokenBatch
from .cache import count_cached_tokens, find_cache
from .context import context, get_tensor
from .generation_state import Generation

_NEUTRAL_VALUES = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0}
_ASSISTANTS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


def can_leave_argmax(settings: Mapping[str, object]) -> bool:
    """Return whether generation `settings` can select another token than the most likely."""
    return any(settings.get(name) not in (None, value) for name, value in _NEUTRAL_VALUES.items())


class _GenerateCall(NamedTuple):
    """The arguments of `generate`. `settings` include those of its configs, and `length` is that of the prompt."""

    settings: dict[str, object]
    input_ids: Tensor | None
    length: int
    cache: Cache | None

    @classmethod
    def from_arguments(
        cls, model: PreTrainedModel, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> "_GenerateCall":
        configs = [v for v in (*args, *kwargs.values(), model.generation_config) if isinstance(v, GenerationConfig)]
        sources = reversed([kwargs, *map(vars, configs)])
        settings = {name: value for source in sources for name, value in source.items() if value is not None}
        ids = [x for x in (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")) if isinstance(x, Tensor)]
        inputs = (*ids, kwargs.get("inputs_embeds"), kwargs.get("attention_mask"))
        length = max((x.shape[1] for x in inputs if isinstance(x, Tensor) and x.ndim > 1), default=1)
        return cls(settings, next(iter(ids), None), length, find_cache(kwargs.values()))

    def create_generation(self) -> Generation:
        settings, _, length, cache = self
        pass_count = 1
        if isinstance(chunk_size := settings.get("prefill_chunk_size"), int) and chunk_size > 0:
            pass_count = -(-(length - (0 if cache is None else int(count_cached_tokens(cache)))) // chunk_size)
        has_assistant = any(settings.get(name, False) is not False for name in _ASSISTANTS)
        prompt_length = length if has_assistant or settings.get("use_cache") is False else None
        is_shared = cache is not None or settings.get("num_beams", 1) != 1 or settings.get("return_dict_in_generate")
        is_private = not (is_shared or settings.get("custom_generate"))
        return Generation(can_leave_argmax(settings), prompt_length, pass_count, is_private)


def generate_replies(
    model: PreTrainedModel, get_libraries: Callable[[], list[Library]], *args: object, **kwargs: object
) -> object:
    """Call the `generate` of `model`, to which the libraries from `get_libraries` apply."""
    call = _GenerateCall.from_arguments(model, args, kwargs)
    if editors := [library for library in get_libraries() if library.edits_prompts]:
        # A turn is edited only as a whole.
        if call.settings.pop("prefill_chunk_size", None) is not None:
            kwargs["prefill_chunk_size"] = None
        if call.cache is not None and call.input_ids is not None and call.input_ids.shape[1] == call.length:
            _crop_open_turn(call.cache, editors, call.input_ids, get_tensor(kwargs, "attention_mask"))
    previous, context.generation = context.generation, call.create_generation()
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        context.generation = previous


def _crop_open_turn(cache: Cache, libraries: Sequence[Library], input_ids: Tensor, mask: Tensor | None) -> None:
    """Remove from `cache` the tokens of a turn that it contains only in part, so that they are computed again."""
    cached_count, batch = int(count_cached_tokens(cache)), TokenBatch.from_input_ids(input_ids)
    if not 0 < cached_count < input_ids.shape[1]:
        return
    batch = batch if mask is None or mask.ndim != 2 else batch._replace(attention_mask=mask.bool())
    counts, kept_count = torch.arange(1, cached_count + 1, device=input_ids.device), cached_count
    for library in libraries:
        turns, _ = get_pooler(library, input_ids.device).matcher.find_turns(batch)
        turn_start, reply_start = (
            (marks[:, :cached_count] * counts).amax(1) for marks in (turns.turn_start, turns.reply_start)
        )
        # Tokens that follow a reply's start, or precede the first user turn, belong to no open turn.
        is_open = (turn_start >= reply_start) & ((turn_start > 0) | ~turns.user_start.any(1))
        kept_count = min(kept_count, int(torch.where(is_open, turn_start, cached_count).min()))
    if kept_count < cached_count:
        cache.crop(kept_count - cached_count)
