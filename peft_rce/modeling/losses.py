"""The `lm_head` and the loss, only at the positions that have a label.

The head is a fifth of a small model, and its logits are much of the memory of a long sequence. No gradient changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from ..data import IGNORE_INDEX
from .context import HeadCall, context
from .upstream import ForCausalLMLoss


def find_labeled_indices(shift_labels: Tensor) -> Tensor:
    """Return the flattened positions that have a label. This synchronizes with the device."""
    return (shift_labels.flatten() != IGNORE_INDEX).nonzero().flatten()


@contextmanager
def restrict_head(shape: tuple[int, ...], indices: Tensor | None) -> Iterator[HeadCall]:
    """In this thread, the head returns (1, p, vocabulary size) for `indices` into the flattened `shape` (b, t)."""
    context.head = call = HeadCall(tuple(shape), indices)
    try:
        yield call
    finally:
        context.head = None


def is_plain_linear(head: nn.Module) -> bool:
    """Return whether `head` is a frozen `nn.Linear` that is neither wrapped, sharded nor offloaded."""
    is_frozen = all(type(weight) is nn.Parameter and not weight.requires_grad for weight in head.parameters())
    return is_frozen and type(head) is nn.Linear and "forward" not in vars(head)


def select_head_input(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
    """Select the positions of `restrict_head` from the head's input. This is a forward pre-hook."""
    call = context.head
    if call is None or call.indices is None or not args or args[0].shape[:-1] != call.shape:
        return None
    call.hidden_states = args[0]
    return args[0].flatten(0, 1).index_select(0, call.indices.to(args[0].device))[None]


def record_head_output(head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> None:
    """Store `logits` in the current `HeadCall` and run its callbacks. This is a forward hook."""
    if (call := context.head) is not None:
        call.logits = logits
        while call.callbacks:
            call.callbacks.pop(0)(call if is_plain_linear(head) else None)


def compute_sparse_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
    shift_labels: Tensor | None = None,
    **options: object,
) -> Tensor:
    """Return transformers' causal loss, which in training receives only the positions that have a label."""
    call = context.head
    if call is not None:
        call.scored_logits = logits
    indices = call.indices if call is not None and call.hidden_states is not None else None
    if indices is not None or (logits.requires_grad and not torch.compiler.is_compiling()):
        if shift_labels is None:
            shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        shift_labels = shift_labels.flatten().to(logits.device)
        if indices is not None:
            shift_labels = shift_labels[indices.to(logits.device)]
        elif call is None and len(shift_labels) * vocab_size == logits.numel():
            indices = (shift_labels != ignore_index).nonzero().flatten()
            if len(indices) < 0.75 * len(shift_labels):
                logits, shift_labels = logits.reshape(-1, vocab_size).index_select(0, indices), shift_labels[indices]
    return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options)


def replace_loss_function(model: PreTrainedModel, old: object, new: object) -> None:
    """Set `model.loss_function` to `new` if it is `old`, so that a custom loss is preserved."""
    if getattr(model, "loss_type", None) is not None and model.loss_function is old:
        model.loss_function = new
