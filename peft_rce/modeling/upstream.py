"""The private names of PEFT, transformers and torch, apart from overridden methods and `serving/upstream.py`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps

import torch
from peft import PeftType
from torch import nn
from transformers import PreTrainedModel

REFERENCE_ADAPTER = "ref"
"""TRL's reference policy. It is added under the trained adapter's own config, and filled by copying parameters."""


def register_peft_type(name: str) -> PeftType:
    """Add `name` to `PeftType` and return the member. PEFT has no API for this, and its loaders need a member."""
    if name not in PeftType.__members__:
        member = str.__new__(PeftType, name)
        member._name_, member._value_, member._sort_order_ = name, name, len(PeftType)
        type.__setattr__(PeftType, name, member)
        PeftType._member_names_.append(name)
        PeftType._member_map_[name] = PeftType._value2member_map_[name] = member
    return PeftType(name)


def wrap_method(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Make the method `name` of a class or an object return `wrapper(original_method, *args, **kwargs)`."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))


def call_after_method(owner: object, name: str, hook: Callable[..., None]) -> None:
    """Make the method `name` of a class or an object also call `hook(result, *args, **kwargs)`."""

    def call_method(method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = method(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    wrap_method(owner, name, call_method)


def register_batch_processor_hook(manager: object, hook: Callable[..., None]) -> None:
    """Call `hook(processor)` whenever a `ContinuousBatchingManager` creates its cache and its scheduler."""
    call_after_method(manager, "_build_cache_and_batch_processor", lambda processor, *_, **__: hook(processor))


@contextmanager
def wrap_checkpoint(layer: nn.Module, create_context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """A call of a checkpointed `layer` inside the block runs in a new context, and so does its recomputation."""
    checkpoint = vars(layer)["_gradient_checkpointing_func"]

    def run_in_context(forward: Callable[..., object], *args: object) -> object:
        with create_context():
            return forward(*args)

    vars(layer)["_gradient_checkpointing_func"] = lambda forward, *args: checkpoint(
        partial(run_in_context, forward), *args
    )
    try:
        yield
    finally:
        vars(layer)["_gradient_checkpointing_func"] = checkpoint


@contextmanager
def use_plain_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, a model that continuous batching has switched to paged attention runs the original."""
    current = model.config._attn_implementation
    model.config._attn_implementation = current.removeprefix("paged|")
    try:
        yield
    finally:
        model.config._attn_implementation = current


def count_forward_hooks(module: nn.Module) -> tuple[int, int]:
    """Return the numbers of forward pre-hooks and of forward hooks of `module`."""
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def is_data_parallel_replica(module: nn.Module) -> bool:
    """Return whether `DataParallel` created `module` as a copy."""
    return vars(module).get("_is_replica", False)


def is_flattened_by_fsdp1(weight: object) -> bool:
    """Return whether `weight` is a view of FSDP1's flat parameter, as it is during a forward pass."""
    return not isinstance(weight, nn.Parameter) and getattr(getattr(weight, "_base", None), "_is_flat_param", False)


def is_partitioned_by_deepspeed(weight: object) -> bool:
    """Return whether `weight` has the attribute of ZeRO stage 3, or that of stages 1 and 2."""
    return hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping")


def mark_static_addresses(*tensors: torch.Tensor) -> None:
    """Declare that `tensors` never move. Otherwise a compiled step that modifies them cannot use CUDA graphs."""
    if torch.compiler.is_compiling():
        return
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)
