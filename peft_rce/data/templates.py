"""Rendering with a chat template, and location of the completion in the rendered text.

Few templates mark their assistant turns, so the structure of a template is inferred by rendering sentinel messages.
"""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from .errors import DataError
from .messages import REASONING_KEYS, Message, Tool, create_message, wrap_function
from .special_tokens import SpecialTokenEscaper

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN_CHAT_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
"""The template for a tokenizer that has none."""

_MAX_VERIFIED_STRUCTURES = 4096
_PROMPT_SENTINEL, _COMPLETION_SENTINEL = "7f3aPromptSentinel", "9c1eCompletionSentinel"
_PROBE = (create_message("user", _PROMPT_SENTINEL), create_message("assistant", _COMPLETION_SENTINEL))
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PARTIAL_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_OPENING_TAG = re.compile(r"(?:<[\w:]+>|\[[A-Z_]+\])(?=\s*\Z)")
_LOCATION_ERROR = (
    "the chat template does not write the assistant turn after its own generation prompt, so the completion cannot be "
    "located; pass the rows as `prompt` and `completion` strings"
)


class RenderedTurn(NamedTuple):
    """The text before an assistant turn, and the text that the model is trained to generate."""

    prompt: str
    completion: str


class ChatTemplate:
    """The chat template of a tokenizer. `get_chat_template` returns a cached instance, which has no `variables`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", variables: Mapping[str, object] | None = None) -> None:
        self._tokenizer, self._variables = tokenizer, variables or {}
        # Such a name could replace the template itself.
        if reserved := self._variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters:
            raise DataError(f"{min(reserved)!r} is an argument of `apply_chat_template`, and not a template variable")
        self._verified_structures: set[int] = set()

    def render(self, messages: Sequence[Message], tools: list[Tool] | None, *, add_generation_prompt: bool) -> str:
        """Return the text of `messages`. A generation prompt that omits any part of them raises `DataError`."""
        try:
            text = self._apply_template(list(map(self._adapt_message, messages)), tools, add_generation_prompt)
        except DataError as error:
            roles = dict.fromkeys(message["role"] for message in messages)
            raise DataError(f"{error} (roles: {', '.join(roles)}{'; with `tools`' if tools else ''})") from error
        if add_generation_prompt:
            self._require_messages(messages, tools)
            _require_tool_calls(messages, text)
        return text

    def render_turn(self, messages: Sequence[Message], tools: list[Tool] | None) -> RenderedTurn:
        """Split the text of a conversation at its last message, an assistant turn, or raise `DataError`."""
        prompt = self.render(messages[:-1], tools, add_generation_prompt=True)
        text = self.render(messages, tools, add_generation_prompt=False)
        if text.startswith(prompt):
            completion = text[len(prompt) :]
        else:
            prompt, completion = self._align_turn(prompt, messages, tools)
        completion = completion.rstrip().removesuffix(self._trailing_text)
        _require_tool_calls(messages[-1:], completion.replace(messages[-1]["content"], "", 1))
        if not completion.strip():
            raise DataError(_LOCATION_ERROR)
        return RenderedTurn(prompt, completion)

    @cached_property
    def stop_token_id(self) -> int | None:
        """The special token with which the template ends an assistant turn, if there is one."""
        ids = self._tokenizer(self._content_affixes[1], add_special_tokens=False)["input_ids"]
        token = self._tokenizer.added_tokens_decoder.get(ids[-1]) if ids else None
        return ids[-1] if token is not None and token.special else None

    @property
    def content_separator(self) -> str:
        """The whitespace that the template writes between its generation prompt and the content."""
        prefix = self._content_affixes[0]
        return prefix[len(prefix.rstrip()) :]

    @cached_property
    def escaper(self) -> SpecialTokenEscaper:
        tokens = {id: token.content for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        end_ids = {self._tokenizer.eos_token_id, self.stop_token_id}
        return SpecialTokenEscaper(tokens.values(), (token for id, token in tokens.items() if id in end_ids))

    def extract_content(self, completion: str) -> str:
        """Return a decoded `completion`, which has no stop token, without the template's text around the content."""
        prefix, suffix = self._content_affixes
        if self.stop_token_id is not None:
            suffix = suffix.removesuffix(self._tokenizer.convert_ids_to_tokens(self.stop_token_id))
        # Whitespace after an exact prefix is the content's own indentation.
        if completion.startswith(prefix):
            content = completion.removeprefix(prefix)
        else:
            content = completion.lstrip().removeprefix(prefix.strip()).lstrip()
        return content.rstrip().removesuffix(suffix.strip()).rstrip()

    def _apply_template(
        self, messages: Sequence[Message], tools: list[Tool] | None, add_generation_prompt: bool
    ) -> str:
        from jinja2 import TemplateError

        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=None if self._tokenizer.chat_template else PLAIN_CHAT_TEMPLATE,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(f"the chat template rejects this conversation: {error}") from error

    def _render_probe(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, *, add_generation_prompt: bool = False
    ) -> str:
        """Return the text of sentinel messages, or "" if the template rejects them."""
        try:
            return self._apply_template(messages, tools, add_generation_prompt)
        except DataError:
            return ""

    def _require_messages(self, messages: Sequence[Message], tools: list[Tool] | None) -> None:
        """Raise `DataError` if the generation prompt omits `tools` or a message, which can depend on its index."""
        structure = hash((bool(tools), *((m["role"], bool(m["content"].strip()), *m) for m in messages)))
        if structure in self._verified_structures:
            return
        # Templates remove reasoning from assistant messages, and some remove the content beside a tool call.
        sentinels = {
            index: f"{_PROMPT_SENTINEL}{index}x"
            for index, message in enumerate(messages)
            if message["role"] != "assistant" and message["content"].strip()
        }
        probe = [self._adapt_message(m | {"content": sentinels.get(i, m["content"])}) for i, m in enumerate(messages)]
        text = self._render_probe(probe, tools, add_generation_prompt=True)
        if not text:
            return
        rendered = set(re.findall(rf"{_PROMPT_SENTINEL}\d+x", text))
        for index, sentinel in sentinels.items():
            if sentinel not in rendered:
                raise DataError(
                    f"the chat template omits message {index + 1}, which has the role {messages[index]['role']!r}; "
                    "move its content to a user message, or use a model whose template renders it"
                )
        if tools and text == self._render_probe(probe, add_generation_prompt=True):
            raise DataError(
                "the chat template omits `tools`; describe the tools in the system prompt, or use a model whose "
                "template supports them"
            )
        if len(self._verified_structures) < _MAX_VERIFIED_STRUCTURES:
            self._verified_structures.add(structure)

    @cached_property
    def _has_developer_role(self) -> bool:
        messages = [create_message("developer", _COMPLETION_SENTINEL), _PROBE[0]]
        probe = list(map(_wrap_content, messages)) if self._needs_content_parts else messages
        return _COMPLETION_SENTINEL in self._render_probe(probe, add_generation_prompt=True)

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether the template reads `content` only as a list of parts, as many multimodal templates do."""
        with_text, with_parts = self._render_probe(_PROBE), self._render_probe(list(map(_wrap_content, _PROBE)))
        return _COMPLETION_SENTINEL not in with_text and _COMPLETION_SENTINEL in with_parts

    @cached_property
    def _needs_string_arguments(self) -> bool:
        """Whether the template prints or concatenates the `arguments` of a tool call instead of serializing them."""
        arguments = {"key": _COMPLETION_SENTINEL}
        call = wrap_function({"name": "name", "arguments": arguments})
        message = create_message("assistant", "") | {"tool_calls": [call]}
        with_object = self._render_probe([_PROBE[0], message])
        with_string = self._render_probe([_PROBE[0], _serialize_arguments(message)])
        return (not with_object or repr(arguments) in with_object) and json.dumps(arguments) in with_string

    @cached_property
    def _trailing_text(self) -> str:
        """The text after the last turn's end tag: an unconditional generation prompt, or the EOS token."""
        messages = [self._adapt_message(message) for message in _PROBE]
        suffix = self._render_probe(messages).partition(_COMPLETION_SENTINEL)[2].rstrip()
        end_tag = _TAG.search(suffix)
        trailer = suffix[end_tag.end() :] if end_tag else ""
        prompt = self._render_probe(messages[:1], add_generation_prompt=True).rstrip()
        return trailer if trailer.strip() == self._tokenizer.eos_token or prompt.endswith(trailer) else ""

    @cached_property
    def _content_affixes(self) -> tuple[str, str]:
        """The text of a completion before and after the content of a plain assistant turn."""
        try:
            prefix, sentinel, suffix = self.render_turn(_PROBE, None).completion.partition(_COMPLETION_SENTINEL)
        except DataError:
            return "", ""
        return (prefix, suffix) if sentinel else ("", "")

    def _adapt_message(self, message: Message) -> Message:
        """Return `message` in the form that the template reads."""
        if message["role"] == "developer" and not self._has_developer_role:
            message = message | {"role": "system"}
        if message.get("tool_calls") and self._needs_string_arguments:
            message = _serialize_arguments(message)
        return _wrap_content(message) if self._needs_content_parts else message

    def _align_turn(self, prompt: str, messages: Sequence[Message], tools: list[Tool] | None) -> RenderedTurn:
        """Locate the last message when its rendering does not continue the generation prompt.

        Thinking templates end the generation prompt with an open or empty reasoning block that a finished turn lacks
        or fills. Other templates move the system prompt. Only the text after the preceding message is compared.
        """
        context = [*messages[:-2], messages[-2] | {"content": _PROMPT_SENTINEL}]
        history_tail, prompt_tail, probe_tail, turn_tail = (
            self.render(context + last, tools, add_generation_prompt=is_prompt).partition(_PROMPT_SENTINEL)[2]
            for last, is_prompt in (([], False), ([], True), ([_PROBE[1]], False), ([messages[-1]], False))
        )
        if _COMPLETION_SENTINEL not in probe_tail:
            raise DataError(_LOCATION_ERROR)
        if turn_tail.startswith(prompt_tail):
            return RenderedTurn(prompt, turn_tail[len(prompt_tail) :])
        header = _PARTIAL_TAG.sub("", get_common_prefix(prompt_tail, probe_tail, turn_tail))
        prefill, completion = prompt_tail[len(header) :], turn_tail[len(header) :]
        tags = _TAG.findall(prefill)
        if prefill.strip() and not tags and history_tail.startswith(header):
            raise DataError(_LOCATION_ERROR)
        if tags and tags[-1] in completion:
            block_end = completion.index(tags[-1]) + len(tags[-1])
            if "".join(completion[:block_end].split()) == "".join(prefill.split()):
                return RenderedTurn(prompt, completion[block_end:].lstrip())
            if not _OPENING_TAG.fullmatch(tags[-1]):
                # The turn has reasoning where the generation prompt has an empty block, so it replaces the prefill.
                return RenderedTurn(prompt.removesuffix(prefill), completion)
        return RenderedTurn(prompt, _close_reasoning_block(prefill, completion, messages[-1]))


def get_common_prefix(*texts: str) -> str:
    mismatches = (index for index, characters in enumerate(zip(*texts, strict=False)) if len(set(characters)) > 1)
    return texts[0][: next(mismatches, min(map(len, texts)))]


def get_chat_template(tokenizer: "PreTrainedTokenizerBase") -> ChatTemplate:
    """Return the `ChatTemplate` of `tokenizer`, which is probed again if its template or EOS token has changed."""
    return _create_chat_template(tokenizer, str(tokenizer.chat_template), tokenizer.eos_token, tokenizer.eos_token_id)


@lru_cache(maxsize=4)
def _create_chat_template(tokenizer: "PreTrainedTokenizerBase", *_cache_key: object) -> ChatTemplate:
    return ChatTemplate(tokenizer)


def _require_tool_calls(messages: Sequence[Message], text: str) -> None:
    for name in dict.fromkeys(call["function"]["name"] for m in messages for call in m.get("tool_calls", ())):
        if name not in text:
            raise DataError(
                f"the chat template omits the tool call {name!r}; use a model whose template supports tool calls, "
                "or write the call in the message's `content`"
            )


def _serialize_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _wrap_content(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _get_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def _close_reasoning_block(prefill: str, completion: str, message: Message) -> str:
    """If `prefill` opens a block that `completion` does not close, prepend the reasoning and the closing tag."""
    opening = _OPENING_TAG.search(prefill)
    if opening is None:
        return completion
    closing_tag = f"{opening[0][0]}/{opening[0][1:]}"
    if closing_tag in completion:
        return completion.lstrip().removeprefix(opening[0])
    inline_reasoning = message["content"].rpartition(closing_tag)[0].strip().removeprefix(opening[0])
    return (_get_reasoning(message) or inline_reasoning).strip() + closing_tag + completion
