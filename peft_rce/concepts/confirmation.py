"""The sentence encoder in one forward pass: which requests it reads, with one transfer from the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy
import torch
from torch import Tensor

from ..routing.holding import HOLD_STATE_SIZE
from ..routing.router import Embedder
from ..routing.space import KeySpace
from ..routing.table import DEFAULT_STRICTNESS
from ..routing.tokens import UNKNOWN_ID, TokenBatch
from ..utils.transfer import read_tensors, upload_tensor

REQUEST_WINDOW = 160
"""The number of tokens at the end of a prompt from which the encoder's text is taken."""

PromptEncoder = Callable[[KeySpace, Sequence[list[int]]], Tensor]
"""Returns the embeddings (p, v, e) of the requests that p prompts end with, on the CPU."""


def get_recent_ids(states: Tensor) -> Tensor:
    """Return the token ids (b, at most `REQUEST_WINDOW`) that are part of the router's states (b, t, c)."""
    return states[:, -REQUEST_WINDOW:, -HOLD_STATE_SIZE - 1].long()


@dataclass
class Confirmation:
    """The use of the encoder in one pass.

    Attributes:
        strictness: As in `RCEConfig`.
        encode_prompts: With None, as in a decode step, the keys that need the encoder accept nothing.
        get_previous_ids: Returns the ids (b, any length) before the batch, with `UNKNOWN_ID` for padding.
        is_prompt_open: Whether a sequence of the pass stops where a prompt seems to lack only its last tokens.
    """

    strictness: float = DEFAULT_STRICTNESS
    encode_prompts: PromptEncoder | None = None
    get_previous_ids: Callable[[], Tensor] | None = None
    is_prompt_open: bool = False

    def create_embedder(self, space: KeySpace, batch: TokenBatch) -> Embedder | None:
        return None if self.encode_prompts is None else partial(self._embed_tokens, self.encode_prompts, space, batch)

    def _embed_tokens(
        self, encode_prompts: PromptEncoder, space: KeySpace, batch: TokenBatch, is_nominated: Tensor, is_open: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        mask, device = batch.attention_mask, is_nominated.device
        input_ids = torch.where(mask, batch.input_ids, UNKNOWN_ID)
        previous = input_ids[:, :0] if self.get_previous_ids is None else upload_tensor(self.get_previous_ids(), device)
        tensors = torch.cat([previous, input_ids], dim=1), batch.start_mask, is_nominated.view_as(mask) & mask
        all_ids, starts, nominated, opened = read_tensors(*(t.int() for t in (*tensors, is_open.view_as(mask)[:, -1])))
        self.is_prompt_open, offset, prompts = bool(opened.any()), previous.shape[1], []
        for row, column in zip(*nominated.nonzero(), strict=True):
            start = max(numpy.flatnonzero(starts[row, : column + 1]) + offset, default=0)
            ids = all_ids[row, start : offset + column + 1]
            prompts.append(ids[ids >= 0][-REQUEST_WINDOW:].tolist())
        if not prompts:
            return None
        return upload_tensor(numpy.flatnonzero(nominated), device), upload_tensor(
            encode_prompts(space, prompts), device
        )
