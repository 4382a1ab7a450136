"""Drift: an adapter's increase in next-token loss on text that is unrelated to its tasks."""

from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..data import DataError, encode_prompt
from ..data.records import read_text_start
from ..loading import get_context_length
from ..utils.location import Name
from ..utils.progress import Progress, ignore_progress
from ..utils.validation import require_at_least
from .generation import use_evaluation_mode

DRIFT_TOKENS = 4096
WINDOW_LENGTH = 256
MAX_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Drift:
    """Mean losses in nats per token, over `tokens` predictions."""

    base_loss: float
    loss: float
    tokens: int

    @property
    def nats(self) -> float:
        """The increase in loss."""
        return self.loss - self.base_loss


def read_drift_text(path: Name) -> str:
    """Return the start of a text file, up to about `MAX_CHARACTERS`."""
    text = read_text_start(Path(path).expanduser(), MAX_CHARACTERS)
    if len(text.split(maxsplit=2)) < 2:
        raise DataError(f"{path} has too little text to measure drift on")
    return text


def measure_drift(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    path: Name,
    *,
    tokens: int = DRIFT_TOKENS,
    progress: Progress = ignore_progress,
) -> Drift:
    """Compare the loss of a PEFT model with that of its base model, on evenly spaced windows of a text file.

    Args:
        model: A model with an adapter.
        tokenizer: Its tokenizer.
        path: The text file.
        tokens: The approximate number of tokens to score.
        progress: Called for each window.

    Returns:
        The mean loss with and without the adapter.

    Raises:
        ValueError: If `model` has no adapter, or `tokens` is less than 2.
    """
    if not hasattr(model, "disable_adapter"):
        raise ValueError(
            f"`model` must be a `PeftModel` to measure drift, but this {type(model).__name__} has no adapter"
        )
    require_at_least("tokens", tokens, 2)
    prefix_ids = encode_prompt("", tokenizer)
    ids = tokenizer(read_drift_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    context_length = get_context_length(model.config) or WINDOW_LENGTH
    window_length = min(WINDOW_LENGTH, tokens, len(ids), context_length - len(prefix_ids))
    available_windows = len(ids) // window_length
    window_count = min(available_windows, tokens // window_length)
    base_loss = loss = 0.0
    with use_evaluation_mode(model):
        for index in range(window_count):
            progress("drift", index, window_count)
            offset = index * available_windows // window_count * window_length
            window = torch.tensor(prefix_ids + ids[offset : offset + window_length], device=model.device)
            loss += _compute_loss(model, window)
            with model.disable_adapter():
                base_loss += _compute_loss(model, window)
    progress("drift", window_count, window_count)
    return Drift(base_loss / window_count, loss / window_count, window_count * (len(prefix_ids) + window_length - 1))


def _compute_loss(model: PeftModel, window: torch.Tensor) -> float:
    ids = window[None]
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, -len(window) : -1].float(), window[1:]).item()
