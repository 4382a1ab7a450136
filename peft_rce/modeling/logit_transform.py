"""What a model computes around its `lm_head`, measured because architectures configure it under different names."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..data import IGNORE_INDEX
from .decoder import Decoder, replace_module_forwards

_SMALL, _LARGE = 2.0**-20, 2.0**40
_HEAD_OUTPUTS = (_SMALL, _LARGE, 1.0, -4.0, 32.0)


class LogitTransform(NamedTuple):
    """`logits = cap * tanh(scale * lm_head(input_scale * last_hidden_state) / cap)`, without tanh if `cap` is None."""

    input_scale: float
    scale: float
    cap: float | None


class _BackboneOutput:
    """An output of any class, in which every field except the last hidden state is None."""

    def __init__(self, last_hidden_state: Tensor) -> None:
        self.last_hidden_state = last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int | slice) -> Tensor | tuple[Tensor, ...]:
        return (self.last_hidden_state,)[index]


def _scores_first_label(run_model: Callable[..., ModelOutput], input_ids: Tensor) -> bool:
    """A causal loss ignores the first label, which no token predicts."""
    labels = torch.full_like(input_ids, IGNORE_INDEX)
    labels[:, 0] = 0
    try:
        return bool(run_model(labels=labels).loss > 0)
    except Exception:
        # A loss that needs more than the logits, such as a fused kernel, cannot be checked here.
        return False


def measure_logit_transform(decoder: Decoder) -> LogitTransform:
    """Run the model's `forward` with known outputs of its backbone and its head, so that no weight is read.

    Raises:
        ValueError: If the logits are not a scaled and capped linear function of the last hidden state, or if the
            loss does not shift the labels.
    """
    model, head = decoder.model, decoder.model.get_output_embeddings()
    error_prefix = f"RCE does not support {type(model).__name__}: its logits"
    outputs = torch.tensor(_HEAD_OUTPUTS, device="cpu")
    hidden_size = getattr(head, "in_features", None) or head.weight.shape[-1]
    hidden_states = torch.ones(1, len(outputs), hidden_size, device="cpu")
    head_inputs = []

    def run_head(states: Tensor) -> Tensor:
        head_inputs.append(states)
        return outputs[None, :, None].repeat(1, 1, decoder.config.vocab_size)

    forwards: dict[nn.Module, Callable[..., object]] = {
        module: lambda *args, **kwargs: _BackboneOutput(hidden_states)
        for module in (model.base_model, decoder.backbone)
        if module is not model
    }
    input_ids = torch.zeros(1, len(outputs), dtype=torch.long, device="cpu")
    run_model = partial(type(model).forward, model, input_ids=input_ids, return_dict=True)
    with torch.no_grad(), replace_module_forwards(forwards | {head: run_head}):
        try:
            # Some models mask a few tokens.
            logits, [head_input] = run_model().logits[0].float().median(-1).values, head_inputs
        except Exception as error:
            raise ValueError(f"{error_prefix} cannot be derived from its last hidden state ({error})") from error
        if _scores_first_label(run_model, input_ids):
            raise ValueError(f"{error_prefix} are scored against unshifted labels, as in an encoder-decoder model")
    scale, limit = logits[0].item() / _SMALL, logits[1].item()
    cap = limit if limit < 0.5 * scale * _LARGE else None
    expected = outputs * scale if cap is None else (outputs * scale / cap).tanh() * cap
    input_scale = head_input.flatten()[0].item()
    is_scaled = math.isfinite(input_scale) and input_scale != 0 and bool((head_input == input_scale).all())
    if not (is_scaled and logits.shape == expected.shape and torch.allclose(logits, expected, rtol=1e-2)):
        raise ValueError(f"{error_prefix} are not a scaled or capped linear function of its last hidden state")
    return LogitTransform(input_scale, scale, cap)
