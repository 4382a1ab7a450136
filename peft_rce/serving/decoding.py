"""Generated tokens as the parts of a completion: text up to a stop sequence, reasoning, and tool calls."""

import codecs
import re
from collections.abc import Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from .parsing import Parser, Part, ToolCall
from .upstream import bytes_to_unicode

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTES_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_TAG = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    """Decodes single tokens. Decoding a sequence as text would replace valid bytes that are next to invalid ones.

    Attributes:
        added_ids: The ids of the added tokens, by their text.
        special_ids: The tokens that a completion omits.
        tags: Matches the text of any added token that has the form of a tag.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        self._anchor_ids = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._added_texts = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}
        self.added_ids = {text: id for id, text in self._added_texts.items()}
        self.special_ids = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.tags = re.compile("|".join(map(re.escape, filter(_TAG.fullmatch, self.added_ids))) or "(?!)")
        self.decode_token = lru_cache(2**16)(self._decode_token)

    def is_tag(self, token_id: int) -> bool:
        return _TAG.fullmatch(self._added_texts.get(token_id, "")) is not None

    def _decode_token(self, token_id: int) -> bytes:
        """Return the bytes that `token_id` adds to a text. A padding row of the embeddings has none."""
        if token_id in self.special_ids or self.is_tag(token_id):
            return self._added_texts[token_id].encode()
        if token_id >= self._size or (token := self._tokenizer.convert_ids_to_tokens(token_id)) is None:
            return b""
        # Without a token before it, a SentencePiece token would lose its leading space.
        anchor, text = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._anchor_ids, [*self._anchor_ids, token_id])
        )
        if "\ufffd" in text:
            if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if _BYTES_BY_CHARACTER.keys() >= set(token):
                return bytes(_BYTES_BY_CHARACTER[character] for character in token)
        return text.removeprefix(anchor).encode()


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
    """Decodes one completion token by token, without the `separator` that the chat template writes before it."""

    def __init__(self, vocabulary: Vocabulary, stop_sequences: Sequence[str], parser: Parser, separator: str) -> None:
        self._vocabulary, self._parser, self._separator = vocabulary, parser, separator
        self._stop_sequences, self._filter = stop_sequences, StopFilter(stop_sequences)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.has_tool_calls = False

    @property
    def is_stopped(self) -> bool:
        return self._filter.is_stopped

    def decode_token(self, token_id: int) -> list[Part]:
        """Return the parts that `token_id` completes."""
        vocabulary, data = self._vocabulary, self._vocabulary.decode_token(token_id)
        if token_id not in vocabulary.special_ids and not vocabulary.is_tag(token_id):
            return self._filter_parts(self._parser.parse_text(self._utf8.decode(data)))
        parts, tag = self._parser.parse_text(self._utf8.decode(b"", final=True)), data.decode()
        is_visible = token_id not in vocabulary.special_ids or any(tag in stop for stop in self._stop_sequences)
        return self._filter_parts(parts + self._parser.parse_tag(tag, is_visible=is_visible))

    def finish_text(self, *, is_truncated: bool) -> list[Part]:
        """Return the parts that were withheld. If `max_tokens` cut a character, its bytes are dropped."""
        parts = self._parser.parse_text("" if is_truncated else self._utf8.decode(b"", final=True))
        parts = self._filter_parts(parts + self._parser.finish_text(is_truncated=is_truncated))
        return parts + [self._filter.withheld] * bool(self._filter.withheld)

    def _filter_parts(self, parts: list[Part]) -> list[Part]:
        results = []
        for part in parts:
            if self.is_stopped:
                break
            if isinstance(part, str):
                while part and self._separator.startswith(part[0]):
                    part, self._separator = part[1:], self._separator[1:]
                self._separator = "" if part else self._separator
                part = self._filter.filter_text(part)
            self.has_tool_calls |= isinstance(part, ToolCall)
            results.append(part)
        return [part for part in results if part]
