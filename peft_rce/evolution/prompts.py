"""Prompts as token ids: their parts, their digests, their augmented copies and their pooled features."""

import hashlib
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..concepts.device import get_pooler
from ..concepts.library import Library
from ..routing.features import PooledFeatures
from ..routing.space import KeySpace, Pooled
from ..routing.tokens import TokenBatch
from ..utils.transfer import upload_tensor
from .runner import Runner, pad_sequences

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DIGEST_MODULUS = 2**62
_MAX_OPENING_LENGTH, _MAX_CLOSING_LENGTH = 5, 16
_MAX_LABEL_WORDS, _MAX_LABEL_LENGTH = 2, 16
_MAX_DEPENDENT_LENGTH = 6
"""A turn of so few tokens, such as "yes, please", means nothing without the turn before it."""
_SEQUENCES_PER_PASS, _POOLED_CPU_TOKENS, _POOLED_ACCELERATOR_TOKENS = 64, 256, 8192
"""Pooling needs about 30 KB for each token. An accelerator is faster with few, large batches."""
_CASES: tuple[Callable[[str], str], ...] = (str.upper, str.title, str.lower, str.capitalize)
_SENTENCE_PUNCTUATION = ",.?!'\")’”%。？！"  # noqa: RUF001


def compute_digest(*parts: Sequence[int]) -> int:
    """Return one hash, below `DIGEST_MODULUS`, of complete token sequences. It must never be saved."""
    content = b"|".join(array("q", part).tobytes() for part in parts)
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) % DIGEST_MODULUS


def encode_text(text: str, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class PromptParts(NamedTuple):
    """A prompt without earlier turns: the template before the request, the request, and the template after it."""

    opening: list[int]
    request: list[int]
    closing: list[int]
    is_chat: bool
    is_dependent: bool = False
    """Whether the request is a short answer to an assistant message, or the result of a tool."""

    @property
    def input_ids(self) -> list[int]:
        return self.opening + self.request + self.closing


def _ends_with(input_ids: list[int], end: int, pattern: tuple[int, ...]) -> bool:
    return 0 < len(pattern) <= end and tuple(input_ids[end - len(pattern) : end]) == pattern


def _find_last(input_ids: list[int], end: int, patterns: Sequence[tuple[int, ...]]) -> tuple[int, tuple[int, ...]]:
    """Return the offset after the last occurrence of any of `patterns` before `end`, and that pattern, or 0 and ()."""
    matches = ((offset, ids) for offset in range(end, 0, -1) for ids in patterns if _ends_with(input_ids, offset, ids))
    return next(matches, (0, ()))


def _split_chat_prompt(input_ids: list[int], end: int, space: KeySpace) -> PromptParts:
    turn_start, opening = _find_last(input_ids, end, [format.user_start for format in space.formats])
    start = turn_start + _find_last(input_ids[turn_start:], end - turn_start, [f.system_end for f in space.formats])[0]
    reply_offset, _ = _find_last(input_ids, end, [format.reply_start for format in space.formats])
    is_tool_result = reply_offset > start or opening != space.formats[0].user_start
    is_dependent = bool(opening and reply_offset) and (is_tool_result or end - start <= _MAX_DEPENDENT_LENGTH)
    return PromptParts(list(opening), input_ids[start:end], input_ids[end:], True, is_dependent)


def _measure_closing(input_ids: list[int], tokenizer: "PreTrainedTokenizerBase") -> int:
    """Return the token count of a closing label, in any script: a short last line, or a final symbol such as ":"."""
    tails = [tokenizer.decode(input_ids[-count:]) for count in range(1, min(_MAX_CLOSING_LENGTH + 1, len(input_ids)))]
    line_length = next((count for count, text in enumerate(tails, 1) if count > 1 and "\n" in text[:-1]), 0)
    last_line = tails[line_length - 1].rpartition("\n")[2] if line_length else ""
    if last_line.strip() and len(last_line.split()) <= _MAX_LABEL_WORDS and len(last_line) <= _MAX_LABEL_LENGTH:
        return line_length
    character = tails[-1].rstrip(" ")[-1:] if tails else ""
    if not character or character.isalnum() or character in _SENTENCE_PUNCTUATION + "\ufffd":
        return 0
    return line_length or next(count for count, text in enumerate(tails, 1) if character in text)


def decode_request(input_ids: list[int], space: KeySpace, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the text of the request that a prompt ends with, without its template."""
    request = split_prompt(input_ids, space, tokenizer).request
    start, _ = _find_last(request, len(request), [(stop_id,) for stop_id in space.stop_ids])
    return tokenizer.decode(request[start:], skip_special_tokens=True).strip()


def split_prompt(input_ids: list[int], space: KeySpace, tokenizer: "PreTrainedTokenizerBase | None") -> PromptParts:
    """Return the parts of the current turn. `closing` is empty unless the prompt ends with a delimiter."""
    if ends := [
        format.reply_start for format in space.formats if _ends_with(input_ids, len(input_ids), format.reply_start)
    ]:
        return _split_chat_prompt(input_ids, len(input_ids) - max(map(len, ends)), space)
    if tokenizer is None:
        return PromptParts([], input_ids, [], False)
    end = len(input_ids) - _measure_closing(input_ids, tokenizer)
    head = [tokenizer.decode([id]) for id in input_ids[: min(_MAX_OPENING_LENGTH, end - 1)]]
    bos_count = int(input_ids[0] == tokenizer.bos_token_id and end > 1)
    start = next((index + 1 for index, text in enumerate(head) if text.rstrip().endswith(":")), bos_count)
    return PromptParts(input_ids[:start], input_ids[start:end], input_ids[end:], False)


def replace_request(parts: PromptParts, text: str, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the prompt with `text` as its request."""
    space = " " if tokenizer.decode(parts.opening[-1:]).endswith(":") else ""
    return parts._replace(request=encode_text(space + text.strip(), tokenizer)).input_ids


def augment_prompt(
    parts: PromptParts, preamble: list[int], tokenizer: "PreTrainedTokenizerBase | None", rng: random.Random
) -> list[int]:
    """Return the prompt in other casing and punctuation, or after `preamble`."""
    if tokenizer is not None and rng.random() < 0.5:
        text = rng.choice(_CASES)(tokenizer.decode(parts.request).strip()).rstrip(".?!")
        return replace_request(parts, text + rng.choice(("", ".", "?", "!")), tokenizer) or parts.input_ids
    if tokenizer is not None:
        preamble = preamble + encode_text(rng.choice(("\n", ".\n", "\n\n")), tokenizer)
    if parts.is_chat:
        return parts._replace(request=preamble + parts.request).input_ids
    bos_count = int(tokenizer is not None and parts.input_ids[0] == tokenizer.bos_token_id)
    return parts.input_ids[:bos_count] + preamble + parts.input_ids[bos_count:]


def pool_sequences(runner: Runner, library: Library, sequences: Sequence[list[int]]) -> Iterator[Pooled]:
    """Run the base model up to the key layer, and yield the features (t, ...) and the turns of each sequence."""
    assert library.space is not None
    layer = library.space.layer
    for group in batched(sequences, _SEQUENCES_PER_PASS):
        states = [found[layer] for found in runner.compute_states(group, [layer])]
        max_tokens = _POOLED_CPU_TOKENS if states[0].is_cpu else _POOLED_ACCELERATOR_TOKENS
        size = max(max_tokens // max(map(len, group)), 1)
        for start in range(0, len(group), size):
            yield from _pool_batch(library, group[start : start + size], states[start : start + size])


def _pool_batch(library: Library, sequences: Sequence[list[int]], states: list[Tensor]) -> Iterator[Pooled]:
    padded = torch.nn.utils.rnn.pad_sequence(states, batch_first=True)
    batch = TokenBatch.from_input_ids(upload_tensor(pad_sequences(sequences)["input_ids"], padded.device))
    with torch.autocast(padded.device.type, enabled=False):
        features, turns, _ = get_pooler(library, padded.device).pool_features(padded, batch)
    for index, sequence in enumerate(sequences):
        parts = ([tensor[index, : len(sequence)] for tensor in tensors] for tensors in (features, turns))
        yield Pooled(PooledFeatures(*next(parts)), type(turns)(*next(parts)), [])
