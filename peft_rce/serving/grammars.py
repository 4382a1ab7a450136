"""Constrained decoding with llguidance, for `response_format` and for required tool calls."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from ..data import DataError
from ..data.messages import create_message, wrap_function
from ..data.templates import ChatTemplate
from .decoding import Vocabulary
from .errors import create_field_error
from .prompts import create_chat_template
from .schemas import ChatRequest

_NAME_SENTINEL, _ARGUMENTS_SENTINEL = "sentinel_7f3a", {"sentinel_9c1e": "value"}
# With free whitespace, a small model can fill `max_tokens` with it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_MESSAGE_LENGTH = 200


class Constraint(NamedTuple):
    """The initial state of a grammar, and by function name the text that precedes the arguments of a call."""

    matcher: LLMatcher
    call_headers: dict[str, str]


class GrammarCompiler:
    """Compiles the constraints of chat requests, whose completions end with one of `stop_ids`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, vocab_size: int, stop_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._vocab_size, self._stop_ids = max(vocab_size, len(tokenizer)), sorted(stop_ids)

    @cached_property
    def _token_trie(self) -> LLTokenizer:
        return from_tokenizer(self._tokenizer, self._vocab_size, self._stop_ids)

    def compile_request(self, request: ChatRequest) -> Constraint:
        """Return the constraint of a request for which `is_constrained` is true, or raise `RequestError`."""
        is_required = request.tool_choice not in (None, "auto")
        param = "tools" if is_required else "response_format"
        rules = [] if is_required else [_create_format_rule(request)]
        functions = request.list_functions()
        header = _find_call_header(create_chat_template(self._tokenizer, request)) if functions else ""
        # The lexer does not backtrack, so it could not distinguish a header that starts with "{" from JSON content.
        header = "Call " * (not is_required and header.startswith("{")) + header
        headers = {f.name: header.replace(_NAME_SENTINEL, f.name) for f in functions}
        try:
            for function in functions:
                # A function takes no argument that it does not declare.
                is_closed = not function.parameters or "properties" in function.parameters
                schema = {"type": "object", "additionalProperties": not is_closed} | (function.parameters or {})
                arguments = _create_json_rule(schema, function.strict)
                rules.append(f"{self._create_literal_rule(headers[function.name])} {arguments}")
            choices = " | ".join(f"choice_{index}" for index in range(len(rules)))
            lark = "\n".join([f"start: {choices}", *(f"choice_{index}: {rule}" for index, rule in enumerate(rules))])
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._token_trie, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        except ValueError as error:
            raise create_field_error(param, f"it cannot be compiled for this tokenizer: {error}") from None
        if matcher.is_error():
            raise create_field_error(param, " ".join(matcher.get_error()[:_MAX_MESSAGE_LENGTH].split()))
        return Constraint(matcher, headers)

    def _create_literal_rule(self, text: str) -> str:
        """A string in a grammar matches no special token, so each is named by its id."""
        symbols, start = [], 0
        for match in self._vocabulary.tags.finditer(text):
            if self._token_trie.is_special_token(token_id := self._vocabulary.added_ids[match[0]]):
                symbols += [json.dumps(text[start : match.start()], ensure_ascii=False), f"<[{token_id}]>"]
                start = match.end()
        return " ".join(symbol for symbol in (*symbols, json.dumps(text[start:], ensure_ascii=False)) if symbol != '""')


def is_constrained(request: ChatRequest) -> bool:
    has_format = request.response_format is not None and request.response_format.type != "text"
    return has_format or request.tool_choice not in (None, "auto")


def _create_json_rule(schema: Mapping[str, Any], is_strict: bool | None) -> str:
    """Unless it `is_strict`, keywords that llguidance cannot enforce are ignored."""
    options = _JSON_OPTIONS | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _create_format_rule(request: ChatRequest) -> str:
    response_format = request.response_format
    assert response_format is not None
    if response_format.type == "json_object":
        return _create_json_rule({"type": "object"}, is_strict=True)
    if response_format.type != "json_schema" or (schema := response_format.json_schema) is None:
        raise create_field_error("response_format", "it must be `text`, `json_object`, or `json_schema` with a schema")
    return _create_json_rule(schema.definition or {}, schema.strict)


def _find_call_header(template: ChatTemplate) -> str:
    """Return the text with which the chat template precedes the JSON arguments of a call to `_NAME_SENTINEL`."""
    function = {"name": _NAME_SENTINEL, "arguments": _ARGUMENTS_SENTINEL}
    message = create_message("assistant", "") | {"tool_calls": [{"id": "call00001", **wrap_function(function)}]}
    text = ""
    with suppress(DataError):
        text = template.render_turn([create_message("user", "a"), message], None).completion
    header, arguments, _ = text.partition(json.dumps(_ARGUMENTS_SENTINEL))
    if arguments and _NAME_SENTINEL in header:
        return header
    # The template writes arguments in another syntax, or the name after them.
    return f'{{"name": "{_NAME_SENTINEL}", "arguments": '
