"""The token ids with which a chat template delimits turns, found by rendering conversations that differ."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from ..data import DataError, Message
from ..data.messages import create_message, wrap_function
from ..data.templates import ChatTemplate, get_chat_template
from ..routing.tokens import MAX_DELIMITER_LENGTH, TurnFormat

# They differ in their first and last characters, so tokens that merge with the content are not common to all.
_CONTENTS = ("Alpha beta", "7 is odd?", "zebra.")
_SYSTEM, _USER, _ASSISTANT = map(create_message, ("system", "user", "assistant"), ("Be brief", "Hi you", "Hello!"))


def probe_template(tokenizer: PreTrainedTokenizerBase) -> "TemplateProbe":
    """Return the delimiters of the chat template of `tokenizer`, each of which is found when it is first read."""
    return _get_probe(get_chat_template(tokenizer), tokenizer)


def _find_common_prefix(sequences: Iterable[Sequence[int]]) -> tuple[int, ...]:
    return tuple(ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False)))


def _find_common_suffix(sequences: Iterable[Sequence[int]]) -> tuple[int, ...]:
    return _find_common_prefix(sequence[::-1] for sequence in sequences)[::-1]


def _count_occurrences(pattern: tuple[int, ...], ids: tuple[int, ...]) -> int:
    return sum(ids[start : start + len(pattern)] == pattern for start in range(len(ids)))


def _create_tool_exchange(name: str, arguments: dict[str, str]) -> tuple[list[Message], Message]:
    """Return a history that ends with a call of `name`, and its result. Mistral requires an id of 9 characters."""
    call = {"id": name[:9], **wrap_function({"name": name, "arguments": arguments})}
    # With `name` in the user's turn, a template that renders results but omits calls is not rejected.
    history = [_USER | {"content": name}, create_message("assistant", "") | {"tool_calls": [call]}]
    return history, {"role": "tool", "tool_call_id": call["id"], "name": name}


class TemplateProbe:
    def __init__(self, template: ChatTemplate, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._added_ids = set(tokenizer.added_tokens_decoder)

    @cached_property
    def turn_format(self) -> TurnFormat | None:
        """The delimiters of a user turn, or None if the template does not mark where completions start.

        A generation prompt can continue after `reply_start`, as with a reasoning block that earlier turns lack.
        """
        if not (reply_start := self._find_reply_start([], _USER)):
            return None
        # A first turn can have a system prompt between its opening and its content, which a later turn does not.
        later = self._find_opening([_USER, _ASSISTANT], _USER)
        first = [ids for history in ([], [_SYSTEM]) if (ids := self._find_opening(history, _USER))]
        opening = (later or _find_common_suffix(first))[-MAX_DELIMITER_LENGTH:]
        suffixes = (opening[start:] for start in range(len(opening)))
        user_start = next((ids for ids in suffixes if all(_count_occurrences(ids, other) for other in first)), ())
        return TurnFormat(user_start, reply_start, reply_start[0] in self._added_ids)

    @cached_property
    def tool_format(self) -> TurnFormat | None:
        """The delimiters of a tool result, or None if it has none of its own. `user_start` can be empty."""
        exchanges = [_create_tool_exchange("get_alpha", {"key": "value"}), _create_tool_exchange("find_item7", {})]
        reply_start = _find_common_suffix(self._find_reply_start(*exchange) for exchange in exchanges)
        if self.turn_format is None or not reply_start:
            return None
        if reply_start[-len(self.turn_format.reply_start) :] == self.turn_format.reply_start:
            reply_start = self.turn_format.reply_start
        openings = [self._find_opening(*exchange) for exchange in exchanges]
        user_start, start = self.turn_format.user_start, _find_common_suffix(openings)[-MAX_DELIMITER_LENGTH:]
        without_tools = self._find_opening([_USER, _ASSISTANT], _USER)
        if _count_occurrences(user_start, openings[0]) == _count_occurrences(user_start, without_tools):
            start = user_start  # The template writes the result inside a user turn.
        elif self._added_ids.isdisjoint(start) or _count_occurrences(start, without_tools):
            start = ()
        is_user_format = reply_start == self.turn_format.reply_start and start in (user_start, ())
        return None if is_user_format else TurnFormat(start, reply_start, reply_start[0] in self._added_ids)

    @cached_property
    def system_separator(self) -> tuple[int, ...]:
        """The tokens that end a system prompt inside a user turn, unless all of them can merge with adjacent text.

        A separator such as a blank line can also occur inside the system prompt and inside the user's text.
        """
        openings = [self._find_opening([_SYSTEM | {"content": content}], _USER) for content in _CONTENTS]
        user_start = () if self.turn_format is None else self.turn_format.user_start
        before, after = _find_common_prefix(openings), _find_common_suffix(openings)
        is_merged = _count_occurrences(user_start, before) and not _count_occurrences(user_start, after)
        return after[-MAX_DELIMITER_LENGTH:] if user_start and is_merged else ()

    def _encode_variants(self, before: list[Message], message: Message, *after: Message) -> list[list[int]]:
        """Return the ids of a conversation for each content of `message`, or [] if the template rejects it."""
        is_prompt = not after or after[-1]["role"] != "assistant"
        conversations = ([*before, message | {"content": content}, *after] for content in _CONTENTS)
        try:
            texts = [
                self._template.render(messages, None, add_generation_prompt=is_prompt) for messages in conversations
            ]
        except DataError:
            return []
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _find_opening(self, before: list[Message], message: Message) -> tuple[int, ...]:
        """Return all tokens before the content of `message`."""
        return _find_common_prefix(self._encode_variants(before, message))

    def _find_reply_start(self, before: list[Message], message: Message) -> tuple[int, ...]:
        """Return the tokens after the content of `message` in a generation prompt, a last reply and an earlier one."""
        replies = [_ASSISTANT | {"content": content} for content in _CONTENTS]
        endings = [[], *([reply] for reply in replies), [_ASSISTANT, _USER]]
        variants = [self._encode_variants(before, message, *ending) for ending in endings]
        return _find_common_prefix(_find_common_suffix(ids) for ids in variants if ids)[-MAX_DELIMITER_LENGTH:]


_get_probe = lru_cache(maxsize=16)(TemplateProbe)
