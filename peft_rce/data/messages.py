"""Normalization of chat messages, tool calls and tool schemas to the format that chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .cells import parse_list, parse_serialized, parse_text
from .errors import DataError

Message = dict[str, Any]
"""A `role`, a `content` string, and any other keys that a chat template reads, such as `tool_calls`."""
Tool = Mapping[str, object]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The message keys under which data sets store reasoning, and from which templates read it."""

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "human": "user",
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_BODY_KEYS = {"content", "value", "tool_calls", "function_call"}
_MESSAGE_START = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']\s*:\s*["'](\w+)["']""")


def create_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def parse_messages(value: object, name: str) -> list[Message]:
    """Return a message or a list of messages, which may be serialized, as a normalized list. Errors use `name`."""
    value = parse_serialized(value, name)
    items = [value] if isinstance(value, Mapping) else parse_list(value, name)
    return [_parse_message(item, f"message {number} of {name}") for number, item in enumerate(items, 1)]


def is_serialized_messages(value: object) -> bool:
    """Return whether `value` is a string that serializes messages, or starts like one and is malformed."""
    if not isinstance(value, str) or not _MESSAGE_START.match(value):
        return False
    try:
        parsed = parse_serialized(value, "the value")
    except DataError:
        start = _MESSAGE_LIST_START.match(value)
        return start is not None and start[2].casefold() in _ROLES
    items = parsed if isinstance(parsed, list) else [parsed]
    return any(isinstance(item, dict) and _get_role(item) in _ROLES and _BODY_KEYS & set(item) for item in items)


def parse_history(value: object, name: str) -> list[Message]:
    """Return the messages of an Alpaca `history` column, or raise `DataError` that refers to it as `name`."""
    messages = []
    for pair in parse_list(value, name):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise DataError(f"{name} must be a list of [prompt, completion] pairs")
        prompt, completion = (parse_text(text, name) for text in pair)
        messages += [create_message("user", prompt), create_message("assistant", completion)]
    return messages


def parse_tools(value: object, name: str) -> list[Tool]:
    """Return the tool schemas in `value`, or raise `DataError` that refers to it as `name`."""
    tools: list[Tool] = []
    for item in parse_list(value, name):
        tool = _remove_null_keywords(parse_serialized(item, f"a tool in {name}"))
        if not isinstance(tool, Mapping):
            raise DataError(f"{name} must be a list of objects, but contains {tool!r:.40}")
        tools.append(tool)
    return tools


def wrap_function(function: Tool) -> Tool:
    """Return the tool or tool call that contains `function`, unless it is one already."""
    return dict(function) if "function" in function else {"type": "function", "function": dict(function)}


def is_trained_message(message: Message) -> bool:
    """Return whether `message` is an assistant turn with a body. A weight of 0 marks a turn that is only context."""
    has_body = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_body and message.get("weight") != 0


def _remove_null_keywords(schema: object) -> object:
    """Remove the nulls that an export from Arrow adds. In JSON Schema, only `default` and `const` can be null."""
    if isinstance(schema, list):
        return [_remove_null_keywords(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("default", "const") else _remove_null_keywords(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def _get_role(message: Mapping[str, object]) -> str:
    return str(message.get("role") or message.get("from") or "").strip().casefold()


def _parse_message(item: object, name: str) -> Message:
    if not isinstance(item, Mapping):
        raise DataError(f"{name} must be an object with a role and content")
    role_name = _get_role(item)
    if role_name not in _ROLES:
        problem = f"has the role {role_name!r}" if role_name else "has no role"
        raise DataError(f"{name} {problem}; the known roles are {', '.join(_ROLES)}")
    message = {key: value for key, value in item.items() if value is not None and key not in ("role", "from")}
    content = message.pop("content", message.pop("value", None))
    calls, legacy_call = message.pop("tool_calls", None), message.pop("function_call", None)
    if role_name == "function_call":
        calls, content = content, None
    if tool_calls := _parse_tool_calls(calls or legacy_call or [], f"the tool call in {name}"):
        message["tool_calls"] = tool_calls
        content = "" if content is None else content
    if _ROLES[role_name] == "tool" and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content, reasoning = _join_content_parts(content, name)
        if reasoning:
            message[REASONING_KEYS[0]] = reasoning
    return message | create_message(_ROLES[role_name], parse_text(content, name))


def _is_structured_result(content: object) -> bool:
    if isinstance(content, list):
        return not content or not all(isinstance(part, Mapping) and "type" in part for part in content)
    return isinstance(content, Mapping)


def _join_content_parts(parts: list[object], name: str) -> tuple[str, str]:
    """Return the text parts and the reasoning parts, each joined with newlines."""
    texts, reasoning = [], []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(part, Mapping):
            raise DataError(f"{name} has a part of type {type(part).__name__!r}, which is not text")
        elif (part_type := part.get("type")) in _TEXT_PART_TYPES:
            texts.append(parse_text(part.get("text"), name))
        elif part_type in REASONING_KEYS:
            reasoning.append(parse_text(part.get(part_type) or part.get("text") or "", name))
        else:
            raise DataError(f"{name} has a part of type {part_type!r}, which is not text")
    return "\n".join(filter(None, texts)), "\n".join(filter(None, reasoning))


def _parse_tool_calls(value: object, name: str) -> list[dict[str, object]]:
    value = parse_serialized(value, name)
    calls = [value] if isinstance(value, Mapping) else parse_list(value, name)
    return [_parse_tool_call(parse_serialized(call, name), name) for call in calls]


def _parse_tool_call(call: object, name: str) -> dict[str, object]:
    if isinstance(call, Mapping) and "function" not in call:
        arguments = call.get("arguments") or call.get("parameters") or call.get("args")
        call = {"id": call.get("id"), "function": {"name": call.get("name"), "arguments": arguments}}
    if not isinstance(call, Mapping) or not isinstance(call["function"], Mapping) or not call["function"].get("name"):
        raise DataError(f"{name} must be an object with a function `name` and `arguments`")
    function = call["function"]
    arguments = parse_serialized(function.get("arguments") or {}, f"`arguments` of {name}")
    if not isinstance(arguments, Mapping):
        raise DataError(f"`arguments` of {name} must be an object, not {type(arguments).__name__}")
    fields = {"type": "function"} | {key: value for key, value in call.items() if value is not None}
    return fields | {"function": {"name": parse_text(function["name"], name), "arguments": arguments}}
