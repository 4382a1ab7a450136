"""The separation of a completion's text into content, reasoning and tool calls."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..data.messages import REASONING_KEYS
from .upstream import ResponseParser, ResponseTemplate

_MAX_TAG_LENGTH = 64
_DEFUSED_ENDINGS = str.maketrans(">]", "\ufdd0\ufdd1")
_RESTORED_ENDINGS = str.maketrans("\ufdd0\ufdd1", ">]")


class Reasoning(NamedTuple):
    text: str


class ToolCall(NamedTuple):
    """A call, whose `arguments` are a JSON object."""

    name: str
    arguments: str


type Part = str | Reasoning | ToolCall


class Parser:
    """Treats everything as content."""

    def parse_text(self, text: str) -> list[Part]:
        """Return the parts that `text`, which comes from ordinary tokens, completes."""
        return [text]

    def parse_tag(self, tag: str, *, is_visible: bool) -> list[Part]:
        """Return the parts that an added token completes. Unless it `is_visible`, no part contains its text."""
        return self.parse_text(tag) if is_visible else []

    def finish_text(self, *, is_truncated: bool) -> list[Part]:
        """Return the remaining parts. `is_truncated` is whether `max_tokens` ended the completion."""
        return []


class ConstrainedCallParser(Parser):
    """Parses the output of a grammar in which a call is one of `headers`, by function name, and then JSON."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers, self._text, self._visible_text = headers, "", ""

    def parse_text(self, text: str) -> list[Part]:
        return self.parse_tag(text, is_visible=True)

    def parse_tag(self, tag: str, *, is_visible: bool) -> list[Part]:
        self._text += tag
        self._visible_text += tag * is_visible
        return []

    def finish_text(self, *, is_truncated: bool) -> list[Part]:
        for name, header in self._headers.items():
            if self._text.startswith(header) and (call := _create_call(name, self._text[len(header) :])):
                return [call]
        return [self._visible_text]


class TemplateParser(Parser):
    """Follows a `response_template`. A call that is malformed, truncated or not declared is returned as content."""

    def __init__(
        self,
        template: ResponseTemplate,
        prompt_text: str,
        tools: Sequence[Mapping[str, Any]] | None,
        function_names: Collection[str],
        tags: re.Pattern[str],
    ) -> None:
        """`prompt_text` can open a part. The text that `tags` matches is no delimiter if ordinary tokens spell it."""
        self._template, self._function_names, self._tags = template, function_names, tags
        self._parser: ResponseParser | None = ResponseParser(template, prefix="", tools=tools)
        # The parser's input, and for each of its characters the text that the client receives.
        self._text, self._outputs = "", list[str]()
        self._position = self._call_start = 0
        self._is_in_call = self._follows_reasoning = False
        self._ordinary_text = ""
        if template.start_anchor_re.search(prompt_text):
            self.parse_tag(template.truncate_past_last_anchor(prompt_text), is_visible=False)

    def parse_text(self, text: str) -> list[Part]:
        context, characters = self._ordinary_text[-_MAX_TAG_LENGTH:], list(text)
        self._ordinary_text = context + text
        for match in self._tags.finditer(self._ordinary_text):
            if (index := match.end() - 1 - len(context)) >= 0:
                characters[index] = characters[index].translate(_DEFUSED_ENDINGS)
        return self._feed_parser("".join(characters), list(text))

    def parse_tag(self, tag: str, *, is_visible: bool) -> list[Part]:
        self._ordinary_text = ""
        return self._feed_parser(tag, [character * is_visible for character in tag])

    def finish_text(self, *, is_truncated: bool) -> list[Part]:
        return self._abandon_parser() if is_truncated and self._is_in_call else self._feed_parser(None, [])

    def _feed_parser(self, text: str | None, outputs: list[str]) -> list[Part]:
        """None ends the text."""
        if self._parser is None:
            return ["".join(outputs)]
        self._text += text or ""
        self._outputs += outputs
        try:
            events = self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except Exception:
            # The content parsers raise many kinds of error for malformed output, and cannot continue after one.
            return self._abandon_parser()
        return [part for event in events for part in self._convert_event(event)]

    def _abandon_parser(self) -> list[Part]:
        start = self._call_start if self._is_in_call else self._position
        self._parser, self._is_in_call = None, False
        return ["".join(self._outputs[start:])]

    def _convert_event(self, event: Mapping[str, Any]) -> list[Part]:
        """Events have no offsets, so `_position` follows them through the text."""
        name, field = event["field"], self._template.fields[event["field"]]
        if event["type"] == "region_chunk":
            start = self._text.index(event["text"], self._position)
            self._position = start + len(event["text"])
            return self._convert_text(name, "".join(self._outputs[start : self._position]))
        if event["type"] == "region_open":
            match = field.open_re and field.open_re.search(self._text, self._position)
            self._call_start, self._position = match.span() if match else (self._position, self._position)
            self._is_in_call = name == "tool_calls"
            return []
        if match := field.close_re and field.close_re.match(self._text, self._position):
            self._position = match.end()
        self._is_in_call, self._follows_reasoning = False, name in REASONING_KEYS
        if name != "tool_calls":
            return []
        return self._convert_calls(event["value"]) or ["".join(self._outputs[self._call_start : self._position])]

    def _convert_text(self, field_name: str, text: str) -> list[Part]:
        if field_name in REASONING_KEYS:
            return [Reasoning(text)] if text else []
        if self._follows_reasoning:
            text = text.lstrip("\n")
            self._follows_reasoning = not text
        return [text] if field_name == "content" else []

    def _convert_calls(self, value: Any) -> list[Part]:
        """Return the calls in the value of one region, or none if any is invalid."""
        calls: list[Part] = []
        for item in value if isinstance(value, list) else [value]:
            function = item.get("function") if isinstance(item, dict) else None
            name = function.get("name") if isinstance(function, dict) else None
            if not isinstance(function, dict) or not isinstance(name, str) or name not in self._function_names:
                return []
            if (call := _create_call(name, function.get("arguments", {}))) is None:
                return []
            calls.append(call._replace(arguments=call.arguments.translate(_RESTORED_ENDINGS)))
        return calls


def _create_call(name: str, arguments: object) -> ToolCall | None:
    """Return None unless `arguments` is a JSON object, or a string that contains one."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        return None
    return ToolCall(name, text) if isinstance(value, dict) else None
