"""TRL's fused head, at the labeled positions only. On a GPU it selects them itself, and on a CPU it scores them all."""

import threading
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .context import context, get_shift_labels, get_tensor
from .losses import find_labeled_indices

_PER_TOKEN_ARGUMENTS = ("shift_labels", "support_ids", "score_ids")


def can_select_positions(model: PreTrainedModel, kwargs: Mapping[str, object]) -> bool:
    """Return whether `kwargs` are those of `SFTTrainer` on a CPU."""
    labels = get_tensor(kwargs, "labels")
    if not kwargs.get("fused_lm_head") or labels is None or torch.compiler.is_compiling():
        return False
    is_plain = model.device.type == labels.device.type == "cpu" and model.base_model is not model
    return is_plain and all(kwargs.get(name) is None for name in _PER_TOKEN_ARGUMENTS)


def call_at_labeled_positions(model: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Return `model(*args, **kwargs)`, whose per-token outputs (b, t - 1, ...) are zero where there is no label."""
    shift_labels, thread_id = get_shift_labels(kwargs), threading.get_ident()
    assert shift_labels is not None
    indices = find_labeled_indices(shift_labels)
    if not len(indices):
        return model(*args, **kwargs)

    def select_positions(module: nn.Module, inputs: object, output: ModelOutput) -> None:
        if threading.get_ident() == thread_id and context.auxiliary is None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, indices)[None]

    with model.base_model.register_forward_hook(select_positions):
        output = model(*args, **kwargs | {"shift_labels": shift_labels.flatten()[indices][None]})
    for name, value in list(output.items()):
        if isinstance(value, Tensor) and value.ndim >= 2:
            dense = value.new_zeros(shift_labels.numel(), *value.shape[2:]).index_copy(0, indices, value[0])
            output[name] = dense.unflatten(0, shift_labels.shape)[:, :-1]
    return output
