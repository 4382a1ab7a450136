"""The tokens of one forward pass, and the chat turns among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_DELIMITER_LENGTH = 8
HISTORY_LENGTH = MAX_DELIMITER_LENGTH - 1
UNKNOWN_ID = -1
_WILDCARD = -2


class TokenBatch(NamedTuple):
    """The tokens of one forward pass. Every tensor has the shape (b, t).

    Attributes:
        attention_mask: True where a token is not padding.
        start_mask: True at the first token of a sequence. A packed row has several.
        input_ids: `UNKNOWN_ID` where the caller passed embeddings.
        shift_labels: Each label at the position that predicts it, or None if the caller passed no labels.
    """

    attention_mask: Tensor
    start_mask: Tensor
    input_ids: Tensor
    shift_labels: Tensor | None = None

    @property
    def content_mask(self) -> Tensor:
        return self.attention_mask & ~self.start_mask

    @classmethod
    def from_input_ids(cls, input_ids: Tensor) -> "TokenBatch":
        """Return the batch in which each row of `input_ids` (b, t) is one complete sequence."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        return cls(positions >= 0, positions == 0, input_ids)

    def to(self, device: torch.device) -> "TokenBatch":
        return TokenBatch._make(None if tensor is None else tensor.to(device) for tensor in self)


class TurnFormat(NamedTuple):
    """The token ids with which a chat template delimits turns.

    Attributes:
        user_start: The tokens before the content of a user turn.
        reply_start: The tokens between the content of a user turn and the reply.
        is_special: Whether `reply_start` begins with a token that ordinary text does not contain.
        system_end: The tokens after a system prompt that the template writes inside a user turn.
    """

    user_start: tuple[int, ...]
    reply_start: tuple[int, ...]
    is_special: bool
    system_end: tuple[int, ...] = ()


class TurnMasks(NamedTuple):
    """Boolean masks of shape (b, t).

    Attributes:
        user_start: The last token of a user turn's opening delimiter.
        reply_start: The token that predicts the first token of a reply.
        delimiter: Tokens of the template, which are not pooled.
        stop: End-of-text tokens.
        system_end: The last token of `TurnFormat.system_end`.
    """

    user_start: Tensor
    reply_start: Tensor
    delimiter: Tensor
    stop: Tensor
    system_end: Tensor

    @property
    def release(self) -> Tensor:
        """The tokens at which a held route ends."""
        return self.user_start | self.reply_start | self.stop

    @property
    def turn_start(self) -> Tensor:
        """The tokens after which a new request begins, apart from the first of a sequence."""
        return self.user_start | self.system_end | (self.stop & ~self.delimiter)


@dataclass(frozen=True)
class TurnMatcher:
    """Finds delimiters by comparing the latest tokens with right-aligned patterns."""

    patterns: Tensor
    """(pattern count, MAX_DELIMITER_LENGTH)"""
    kinds: Tensor
    """(pattern count, 5), the fields of `TurnMasks` that each pattern sets."""

    @classmethod
    def from_formats(
        cls, formats: Sequence[TurnFormat], stop_ids: Sequence[int], device: torch.device
    ) -> "TurnMatcher":
        entries: list[tuple[tuple[int, ...], set[str]]] = [((), set())]
        entries += [((stop_id,), {"stop"}) for stop_id in stop_ids]
        for user_start, reply_start, is_special, system_end in formats:
            entries += [(system_end, {"system_end", "delimiter"})] if system_end else []
            entries += [(user_start, {"user_start", "delimiter"})] if user_start else []
            entries.append((reply_start, {"reply_start"}))
            entries += [(reply_start[: end + 1], {"delimiter"}) for end in range(len(reply_start)) if is_special]
        patterns = [[_WILDCARD] * (MAX_DELIMITER_LENGTH - len(ids)) + list(ids) for ids, _ in entries]
        kinds = [[name in names for name in TurnMasks._fields] for _, names in entries]
        return cls(torch.tensor(patterns, device=device), torch.tensor(kinds, device=device))

    def find_turns(self, batch: TokenBatch, history: Tensor | None = None) -> tuple[TurnMasks, Tensor]:
        """Return the masks of `batch`, and the history (b, t, HISTORY_LENGTH) after each token.

        Args:
            batch: The new tokens.
            history: (b, HISTORY_LENGTH), the ids before `batch`, or None if there are none.
        """
        input_ids = torch.where(batch.attention_mask, batch.input_ids, UNKNOWN_ID)
        if history is None:
            history = input_ids.new_full((len(input_ids), HISTORY_LENGTH), UNKNOWN_ID)
        windows = torch.cat([history, input_ids], dim=1).unfold(1, MAX_DELIMITER_LENGTH, 1)
        matches = ((windows[:, :, None] == self.patterns) | (self.patterns == _WILDCARD)).all(-1)
        return TurnMasks(*(matches[..., None] & self.kinds).any(2).unbind(-1)), windows[..., 1:]


def find_first_turn(input_ids: list[int], formats: Sequence[TurnFormat]) -> tuple[int, int]:
    """Return the start and the end offset of the first delimiter that opens a user turn, or zeros without one."""
    delimiters = [format.user_start for format in formats if format.user_start]
    for start in range(len(input_ids)):
        for delimiter in delimiters:
            if tuple(input_ids[start : start + len(delimiter)]) == delimiter:
                return start, start + len(delimiter)
    return 0, 0
