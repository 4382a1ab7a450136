"""The token ids with which a chat template delimits turns, found by rendering conversations that differ."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from ..data import DataError, Message
from ..data.templates import ChatTemplate, get_chat_template
from ..evolution.prompts import encode_text
from ..routing.tokens import MAX_DELIMITER_LENGTH, TurnFormat

# They differ in their first and last characters, so tokens that merge with the content are not common to all.
_CONTENTS = ("Alpha beta", "7 is odd?", "zebra.")
_HISTORIES: tuple[list[Message], ...] = (
    [],
    [{"role": "system", "content": "Be brief"}],
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}],
)


def _find_common_prefix(sequences: Iterable[Sequence[int]]) -> list[int]:
    return [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False))]


def _find_common_suffix(sequences: Iterable[Sequence[int]]) -> list[int]:
    return _find_common_prefix(sequence[::-1] for sequence in sequences)[::-1]


def find_turn_format(tokenizer: PreTrainedTokenizerBase) -> TurnFormat | None:
    """Return the delimiters of the tokenizer's chat template, or None if it does not mark where completions start."""
    return _find_turn_format(get_chat_template(tokenizer), tokenizer)


@lru_cache(maxsize=16)
def _find_turn_format(template: ChatTemplate, tokenizer: PreTrainedTokenizerBase) -> TurnFormat | None:
    def render_prompts(history: list[Message], *completions: Message) -> list[list[int]]:
        conversations = ([*history, {"role": "user", "content": content}, *completions] for content in _CONTENTS)
        try:
            texts = [
                template.render(messages, None, add_generation_prompt=not completions) for messages in conversations
            ]
        except DataError:
            return []
        return [encode_text(text, tokenizer) for text in texts]

    # A template can add to its generation prompt, for example to open a reasoning block.
    rendered = [render_prompts([]), *(render_prompts([], {"role": "assistant", "content": c}) for c in _CONTENTS)]
    reply_start = _find_common_prefix(_find_common_suffix(prompts) for prompts in rendered if prompts)
    if not reply_start:
        return None
    prefixes = [_find_common_prefix(prompts) for history in _HISTORIES if (prompts := render_prompts(history))]
    # Some templates write the system prompt inside the first user turn.
    user_start = _find_common_suffix(prefixes) or _find_common_suffix([prefixes[0], prefixes[-1]])
    reply_start = reply_start[-MAX_DELIMITER_LENGTH:]
    is_special = reply_start[0] in tokenizer.added_tokens_decoder
    return TurnFormat(tuple(user_start[-MAX_DELIMITER_LENGTH:]), tuple(reply_start), is_special)
