"""Text that spells a special token, such as the HTML tag `</s>`, is encoded as text.

A chat template returns one string, so such text is marked before rendering: `TOKEN_BREAK` is inserted into it, and the
encoder tokenizes the two sides separately.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .messages import Message

TOKEN_BREAK = "\ufdd0"
"""A noncharacter, which Unicode reserves for a program's internal use."""

_REPLY_MARKUP = re.compile("think|thought|channel|tool|python_tag|ARGS", re.IGNORECASE)
_HTML_TAGS = ("<s>", "</s>")


def _join_alternatives(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class SpecialTokenEscaper:
    """Marks the text of the special `tokens`, of which `end_tokens` end a completion."""

    def __init__(self, tokens: Iterable[str], end_tokens: Iterable[str]) -> None:
        tokens = list(tokens)
        self._pattern = re.compile(_join_alternatives(tokens))
        # Data sets write reasoning and tool calls in the content of a reply, with the model's tokens for them.
        self._reply_pattern = re.compile(_join_alternatives(t for t in tokens if not _REPLY_MARKUP.search(t)))
        self._end_tokens = tuple(end_tokens)

    def escape_message(self, message: Message) -> Message:
        """Return `message` with all its strings escaped."""
        reply = {"content": self._escape_reply(message["content"])} if message["role"] == "assistant" else {}
        return self.escape_value(message) | reply

    def escape_completion(self, prompt: str, completion: str) -> str:
        """Escape a string completion, unless it is unlabeled text or continues a prompt that spells out a template."""
        is_rendered = self._pattern.match(prompt) and set(self._pattern.findall(prompt)).difference(_HTML_TAGS)
        return completion if is_rendered or not prompt else self._escape_reply(completion)

    def escape_value(self, value: Any) -> Any:
        """Return a JSON value with all its strings escaped."""
        if isinstance(value, Mapping):
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_value(item) for item in value]
        return self._pattern.sub(_insert_break, value) if isinstance(value, str) else value

    def _escape_reply(self, text: str) -> str:
        """Escape `text`, except for end tokens at its end that close no HTML tag."""
        body, (opening_tag, closing_tag) = text, _HTML_TAGS
        while token := next((token for token in self._end_tokens if body.rstrip().endswith(token)), None):
            if token == closing_tag and body.count(opening_tag) >= body.count(closing_tag):
                break
            body = body.rstrip().removesuffix(token)
        return self._reply_pattern.sub(_insert_break, body) + text[len(body) :]


def _insert_break(match: re.Match[str]) -> str:
    return match[0][0] + TOKEN_BREAK + match[0][1:]
