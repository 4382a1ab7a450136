"""Prompts as token ids: their parts, their digests, their augmented copies and their pooled features."""

import hashlib
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..concepts.device import get_pooler
from ..concepts.library import Library
from ..routing.space import KeySpace, Pooled, PooledFeatures
from ..routing.tokens import TokenBatch
from .runner import Runner, pad_sequences

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DIGEST_MODULUS = 2**62
_MAX_OPENING_LENGTH, _MAX_CLOSING_LENGTH = 5, 8
_POOLED_SEQUENCES = 64
_CASES: tuple[Callable[[str], str], ...] = (str.upper, str.title, str.lower, str.capitalize)
_SENTENCE_PUNCTUATION = ",.?!'\")’”%。？！"  # noqa: RUF001


def compute_digest(*parts: Sequence[int]) -> int:
    """Return one hash, below `DIGEST_MODULUS`, of complete token sequences."""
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

    @property
    def input_ids(self) -> list[int]:
        return self.opening + self.request + self.closing


def split_prompt(input_ids: list[int], space: KeySpace, tokenizer: "PreTrainedTokenizerBase | None") -> PromptParts:
    """Return the parts of the current turn. `closing` is empty unless the prompt ends with a delimiter."""
    for user_start, reply_start, _ in space.formats:
        if tuple(input_ids[-len(reply_start) :]) == reply_start:
            end, length = len(input_ids) - len(reply_start), len(user_start)
            starts = (
                i for i in range(end, length - 1, -1) if length and tuple(input_ids[i - length : i]) == user_start
            )
            start = next(starts, 0)
            return PromptParts(input_ids[max(start - length, 0) : start], input_ids[start:end], input_ids[end:], True)
    if tokenizer is None:
        return PromptParts([], input_ids, [], False)
    # Without a chat template, a template is a label such as "Question:" and a last line such as "Answer:".
    tail = [tokenizer.decode([id]) for id in input_ids[:0:-1][:_MAX_CLOSING_LENGTH]]
    last_character = "".join(reversed(tail)).rstrip(" ")[-1:]
    closing_length = 0
    if last_character and not last_character.isalnum() and last_character not in _SENTENCE_PUNCTUATION + "\ufffd":
        closing_length = next((index + 1 for index, text in enumerate(tail) if index and "\n" in text), 1)
    end = len(input_ids) - closing_length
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
    for start in range(0, len(sequences), _POOLED_SEQUENCES):
        group = sequences[start : start + _POOLED_SEQUENCES]
        states = torch.nn.utils.rnn.pad_sequence([s[layer] for s in runner.compute_states(group, [layer])], True)
        batch = TokenBatch.from_input_ids(pad_sequences(group)["input_ids"].to(states.device))
        with torch.autocast(states.device.type, enabled=False):
            features, turns, _ = get_pooler(library, states.device).pool_features(states, batch)
        for index, sequence in enumerate(group):
            parts = ([tensor[index, : len(sequence)] for tensor in tensors] for tensors in (features, turns))
            yield Pooled(PooledFeatures(*next(parts)), type(turns)(*next(parts)), [])
