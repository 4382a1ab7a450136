"""Generated tokens as the parts of a completion: text up to a stop sequence, reasoning, and tool calls."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

type Part = str | ReasoningText | ToolCall
_CONTEXT_LENGTH = 8
_PARSER_ERRORS = (ValueError, RuntimeError, KeyError, TypeError)


class StopFilter:
    """Passes text on up to the first stop sequence, and withholds any suffix with which one could begin."""

    def __init__(self, stop_sequences: Sequence[str]) -> None:
        self._stop_sequences = stop_sequences
        self.withheld = ""
        self.is_stopped = False

    def filter_text(self, text: str) -> str:
        """Return the part of the text so far that is now known to precede every stop sequence."""
        if self.is_stopped:
            return ""
        text = self.withheld + text
        matches = [(index + len(stop), index) for stop in self._stop_sequences if (index := text.find(stop)) >= 0]
        if matches:
            self.withheld, self.is_stopped = "", True
            return text[: min(matches)[1]]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop_sequences))
        end = next(starts, len(text))
        self.withheld = text[end:]
        return text[:end]


class CompletionDecoder:
    """Decodes one completion token by token."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt_ids: list[int],
        stop_sequences: Sequence[str],
        parser: ResponseParser | None,
        *,
        strips_start: bool,
    ) -> None:
        """Start after the prompt.

        Args:
            tokenizer: The model's tokenizer.
            prompt_ids: Without them, a SentencePiece tokenizer would drop the first space.
            stop_sequences: They end the text, and are not part of it.
            parser: Separates reasoning and tool calls from the text. With None, everything is text.
            strips_start: Whether to remove the whitespace with which a chat template precedes the content.
        """
        self._tokenizer, self._parser, self._strips_start = tokenizer, parser, strips_start
        self._stream = DecodeStream(prompt_ids[-_CONTEXT_LENGTH:], skip_special_tokens=True)
        self._filter = StopFilter(stop_sequences)
        self._unparsed_text = ""
        self.has_tool_calls = False

    @property
    def is_stopped(self) -> bool:
        return self._filter.is_stopped

    def decode_token(self, token_id: int | None) -> list[Part]:
        """Return the parts that `token_id` completes. None ends the completion, and returns what was withheld."""
        text = "" if token_id is None else self._stream.step(self._tokenizer.backend_tokenizer, token_id) or ""
        parts = []
        for part in [text] if self._parser is None else self._parse_token(self._parser, token_id, text):
            if type(part) is str:
                part = part.lstrip() if self._strips_start else part
                self._strips_start = self._strips_start and not part
                part = self._filter.filter_text(part)
            self.has_tool_calls |= isinstance(part, ToolCall)
            parts.append(part)
        return [part for part in (*parts, self._filter.withheld if token_id is None else "") if part]

    def _parse_token(self, parser: ResponseParser, token_id: int | None, text: str) -> list[Part]:
        self._unparsed_text += text
        try:
            parts = response_events_to_chunks(parser.finalize()[1] if token_id is None else parser.feed([token_id]))
        except _PARSER_ERRORS:
            # A malformed or truncated tool call reaches the client as text.
            self._parser = None
            return [self._unparsed_text]
        if parts:
            self._unparsed_text = ""
        return parts
