"""A training call computes its loss at the labeled positions only, and the full logits only if they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, distributed, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from . import upstream
from .context import get_shift_labels
from .losses import compute_sparse_loss, find_labeled_indices, is_plain_linear, restrict_head
from .runner import DecoderRunner

_LOGIT_ACCESSORS = {"logits", "items", "values", "get", "pop", "popitem", "copy", "setdefault", "__dict__"}


@dataclass
class LateLogitsOutput(CausalLMOutputWithPast):
    """A model output that computes `logits` when they are first read."""

    def defer_logits(self, compute: Callable[[], Tensor]) -> None:
        self["logits"] = None
        super().__getattribute__("__dict__")["_compute"] = compute

    def _pop_deferred(self) -> Callable[[], Tensor] | None:
        """Return the deferred computation on the first call, and None afterwards."""
        return super().__getattribute__("__dict__").pop("_compute", None)

    def __getattribute__(self, name: str) -> object:
        if name in _LOGIT_ACCESSORS and (compute := self._pop_deferred()):
            self["logits"] = compute()
        return super().__getattribute__(name)

    def __getitem__(self, key: str | int | slice) -> object:
        return self.loss if key in ("loss", 0) else super().__getitem__(key)

    def __setitem__(self, key: str, value: object) -> None:
        if key == "logits":
            self._pop_deferred()
        super().__setitem__(key, value)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "logits":
            self._pop_deferred()
        super().__setattr__(name, value)


class LateLogits:
    """Defers the logits of a model, if a short call shows that its logits and loss come directly from `lm_head`."""

    def __init__(self, runner: DecoderRunner) -> None:
        self._runner = runner
        self._is_direct: bool | None = None

    def call_model(self, model: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Return `model(*args, **kwargs)`, as a `LateLogitsOutput` if at most half of the positions have a label."""
        if torch.compiler.is_compiling() or not _can_defer(model, kwargs):
            return model(*args, **kwargs)
        if self._is_direct is None:
            self._is_direct = _has_direct_logits(model, self._runner)
        if not self._is_direct:
            return model(*args, **kwargs)
        shift_labels = get_shift_labels(kwargs)
        assert shift_labels is not None
        indices = find_labeled_indices(shift_labels)
        is_sparse = 2 * len(indices) <= shift_labels.numel()
        with restrict_head(shift_labels.shape, indices if is_sparse else None) as head_call:
            output = model(*args, **kwargs)
        if head_call.hidden_states is None:
            return output
        late_output = LateLogitsOutput(**output)
        device_type = head_call.hidden_states.device.type
        autocast = torch.autocast(
            device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        )
        head = model.get_output_embeddings()
        late_output.defer_logits(partial(_compute_logits, head, head_call.hidden_states, autocast))
        return late_output


@torch.no_grad()
def _has_direct_logits(model: PreTrainedModel, runner: DecoderRunner) -> bool:
    input_ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    with runner.disable_concepts(), restrict_head((), None) as head_call:
        output = model(input_ids=input_ids, labels=input_ids, use_cache=False)
    return type(output) is CausalLMOutputWithPast and output.logits is head_call.logits is head_call.scored_logits


def _can_defer(model: PreTrainedModel, kwargs: dict[str, object]) -> bool:
    """Return False if a wrapper or a hook would read the logits anyway, or could observe the head's input."""
    if not (hasattr(model, "loss_type") and model.training and torch.is_grad_enabled()):
        return False
    head = model.get_output_embeddings()
    return (
        kwargs.get("labels") is not None
        and kwargs.get("return_dict") in (None, True)
        and model.config.return_dict
        and model.loss_function is compute_sparse_loss
        and is_plain_linear(head)
        and upstream.count_forward_hooks(head) == (1, 2)
        and not upstream.count_forward_hooks(model)[1]
        and not (distributed.is_available() and distributed.is_initialized())
    )


def _compute_logits(head: nn.Module, hidden_states: Tensor, autocast: torch.autocast) -> Tensor:
    """Run the head in the modes of the original call."""
    with torch.inference_mode(False), torch.enable_grad(), autocast:
        return head(hidden_states)
