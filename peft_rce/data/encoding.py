"""Conversion of a row to token ids and labels.

A prompt always gets the tokens that it has on its own, because generation starts from those.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from .errors import DataError
from .messages import Message, Tool, is_trained_message, parse_messages, parse_tools
from .rows import Row, Turns
from .special_tokens import TOKEN_BREAK
from .templates import ChatTemplate, RenderedTurn, get_chat_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORE_INDEX = -100
"""The label of a token that is not trained."""

_CONTEXT_CHARACTERS = 256


class TokenSequence:
    """Token `ids` and aligned `labels` that grow by appending text. Appended text never changes earlier tokens."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", text: str, *, is_chat: bool) -> None:
        self._tokenizer = tokenizer
        # Appended text is tokenized after `_context`, a suffix of the text so far, so appending takes linear time.
        self._context = text
        ids = self._encode_text(text)
        # A chat template writes its own BOS token. Otherwise the tokenizer's is added, unless the text has it.
        prefix_ids = [] if is_chat and tokenizer.chat_template else _get_prefix_ids(tokenizer)
        self.ids = ids if ids[: len(prefix_ids)] == prefix_ids else prefix_ids + ids
        self.labels = [IGNORE_INDEX] * len(self.ids)

    def append_text(self, text: str, *, is_trained: bool) -> None:
        """Append the tokens of `text`, with labels if `is_trained`."""
        ids = self._encode_after(self._context, text)
        if ids is None:
            ids = self._encode_continuation(text)
        self._context = self._context[-_CONTEXT_CHARACTERS:] + text
        self.ids += ids
        self.labels += ids if is_trained else [IGNORE_INDEX] * len(ids)

    def append_eos(self) -> None:
        """End the sequence with a trained EOS token, unless it ends with one."""
        eos_token_id = self._tokenizer.eos_token_id
        if eos_token_id is None:
            raise DataError("the tokenizer has no EOS token to end a completion with; set `eos_token`")
        if self.ids[-1:] != [eos_token_id]:
            self.ids.append(eos_token_id)
            self.labels.append(eos_token_id)

    def _encode_text(self, text: str) -> list[int]:
        first, *parts = text.split(TOKEN_BREAK)
        ids = self._tokenizer(first, add_special_tokens=False, verbose=False)["input_ids"]
        return ids + [id for part in parts for id in self._encode_continuation(part)]

    def _encode_continuation(self, text: str) -> list[int]:
        # The newline absorbs the space that SentencePiece inserts at the start of a text.
        return self._encode_after("\n", text) or self._encode_text(text)

    def _encode_after(self, context: str, text: str) -> list[int] | None:
        """Return the tokens of `text` after `context`, or None if a token spans the boundary."""
        context_ids, ids = self._encode_text(context), self._encode_text(context + text)
        return ids[len(context_ids) :] if ids[: len(context_ids)] == context_ids else None


def _get_prefix_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the special tokens that the tokenizer adds before a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]


def encode_prompt(
    prompt: Turns, tokenizer: "PreTrainedTokenizerBase", tools: Sequence[Tool] | None = None
) -> list[int]:
    """Return the token ids from which a model generates, which are those that the prompt has in training.

    Args:
        prompt: A string, which is used as it is, or messages, which are rendered with the chat template.
        tokenizer: The model's tokenizer.
        tools: Tool schemas for the chat template, so `prompt` must be messages.

    Raises:
        DataError: If a message is malformed or the chat template rejects the conversation.
    """
    text = render_prompt(prompt, get_chat_template(tokenizer), tools)
    return TokenSequence(tokenizer, text, is_chat=not isinstance(prompt, str)).ids


def render_prompt(prompt: Turns, template: ChatTemplate, tools: Sequence[Tool] | None) -> str:
    """Return the text that `encode_prompt` tokenizes. It can contain `TOKEN_BREAK`, which `TokenSequence` reads."""
    if isinstance(prompt, str):
        if tools:
            raise DataError("`tools` is rendered by the chat template, so `prompt` must be messages and not a string")
        return prompt
    messages, tools = parse_messages(prompt, "`prompt`"), parse_tools(tools, "`tools`") if tools else None
    messages, tools = list(map(template.escaper.escape_message, messages)), template.escaper.escape_value(tools)
    return template.render(messages, tools, add_generation_prompt=True)


def encode_completion(
    row: Row, completion: Turns, tokenizer: "PreTrainedTokenizerBase", max_length: int | None = None
) -> Iterator[TokenSequence]:
    """Yield the prompt of `row` followed by `completion`, as sequences that end with a trained EOS token.

    There is one, unless the chat template rewrites earlier turns or ends a turn with no stop token. Each turn then has
    its own, with the context that it has in generation. Encoding stops after a turn that starts beyond `max_length`.
    """
    escaper = get_chat_template(tokenizer).escaper
    if isinstance(row.prompt, str) and isinstance(completion, str):
        sequence = TokenSequence(tokenizer, row.prompt, is_chat=False)
        sequence.append_text(escaper.escape_completion(row.prompt, completion), is_trained=True)
        sequence.append_eos()
        sequence.labels[0] = IGNORE_INDEX
        yield sequence
    elif isinstance(row.prompt, list) and isinstance(completion, list):
        messages = list(map(escaper.escape_message, row.prompt + completion))
        encoder = _ConversationEncoder(messages, len(row.prompt), escaper.escape_value(row.tools), tokenizer)
        for sequence in encoder.encode_turns(max_length):
            # `model.generate` does not stop at a template's end-of-turn token unless the generation config lists it.
            sequence.append_eos()
            yield sequence
    else:
        raise DataError("the prompt and the completion must both be text or both be messages")


class _ConversationEncoder:
    """Encodes the assistant turns of one conversation, from the message at `start_index` on."""

    def __init__(
        self, messages: list[Message], start_index: int, tools: list[Tool] | None, tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        self._messages, self._tools, self._tokenizer = messages, tools, tokenizer
        self._template = get_chat_template(tokenizer)
        self._indices = [index for index in range(start_index, len(messages)) if is_trained_message(messages[index])]

    def encode_turns(self, max_length: int | None) -> Iterator[TokenSequence]:
        """Yield the sequences, without the final EOS token."""
        stop_ids = {self._tokenizer.eos_token_id, self._template.stop_token_id}
        last_user_index = max((i for i, message in enumerate(self._messages) if message["role"] == "user"), default=0)
        sequence, texts, offset, previous_index = None, list[str](), 0, 0
        for index in self._indices:
            can_extend = sequence is not None and sequence.ids[-1] in stop_ids
            rendered = self._render_in_window(previous_index, index, texts[-1], offset) if can_extend else None
            if rendered is None:
                rendered = self._template.render_turn(self._messages[: index + 1], self._tools)
                can_extend = can_extend and rendered.prompt.startswith("".join(texts))
                if can_extend:
                    rendered = RenderedTurn(rendered.prompt[offset:], rendered.completion)
            if sequence is not None and can_extend:
                sequence.append_text(rendered.prompt, is_trained=False)
            else:
                if sequence is not None:
                    yield sequence
                sequence, texts, offset = TokenSequence(self._tokenizer, rendered.prompt, is_chat=True), [], 0
            prompt_length = len(sequence.ids)
            sequence.append_text(rendered.completion, is_trained=True)
            texts.append("".join(rendered))
            offset, previous_index = offset + len(texts[-1]), index
            # A later prompt can be shorter, because templates remove reasoning when the next user turn arrives.
            can_shrink = index < last_user_index and self._messages[index - 1]["role"] != "user"
            if max_length is not None and prompt_length >= max_length and not can_shrink:
                break
        if sequence is not None:
            yield sequence

    @cached_property
    def _full_text(self) -> str:
        return "".join(self._template.render_turn(self._messages[: self._indices[-1] + 1], self._tools))

    def _render_in_window(
        self, previous_index: int, index: int, previous_text: str, offset: int
    ) -> RenderedTurn | None:
        """Render the text that turn `index` adds at `offset`, or return None if it needs the whole history.

        Rendering every prefix of a conversation takes quadratic time. This omits the messages between the first prompt
        and the previous trained turn, and accepts the result only if the full conversation has the same text there.
        """
        if previous_index == self._indices[0]:
            return None
        window = self._messages[: self._indices[0]] + self._messages[previous_index : index + 1]
        try:
            before = "".join(self._template.render_turn(window[: self._indices[0] + 1], self._tools))
            prompt, completion = self._template.render_turn(window, self._tools)
            if not prompt.startswith(before):
                return None
            prompt = prompt[len(before) :]
            is_exact = self._full_text.startswith(previous_text + prompt + completion, offset - len(previous_text))
        except DataError:
            return None
        return RenderedTurn(prompt, completion) if is_exact else None
