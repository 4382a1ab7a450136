"""The internals of PEFT, transformers and torch, apart from overridden methods and `serving/upstream.py`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from peft import PeftType
from peft.utils.other import get_pattern_key as get_pattern_key
from torch import Tensor, nn
from torch.distributed.fsdp import FlatParameter
from transformers import PreTrainedModel
from transformers.cache_utils import DummyLayer as DummyLayer
from transformers.integrations.fsdp import is_fsdp_enabled as is_fsdp_enabled
from transformers.loss.loss_utils import ForCausalLMLoss as ForCausalLMLoss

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


def multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T` for float32 matrices on a CPU. The public functions of torch would copy `left`."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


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


def add_default_callbacks(trainer_module: ModuleType, *callbacks: type) -> None:
    """Give `callbacks` to every new `Trainer` of `transformers.trainer`."""
    trainer_module.DEFAULT_CALLBACKS.extend(callbacks)


class BatchProcessor:
    """The requests and the paged KV cache of a `ContinuousBatchProcessor`, whose modules training must not import.

    Attributes:
        page_size: The number of tokens in a block, or None if blocks are not shared by prefix.
    """

    def __init__(self, processor: Any) -> None:
        self._batch, self._scheduler, self.cache = processor.inputs_and_outputs, processor.scheduler, processor.cache
        self.page_size: int | None = None
        if self.cache.use_prefix_sharing:
            # Only full attention shares blocks, and it has one allocator.
            [self._allocator] = self.cache.cache_allocators.values()
            self.page_size = self._allocator.tokens_per_page

    def register_request_hooks(
        self, on_add: Callable[[str, list[int]], None], on_fork: Callable[[str, list[str]], None]
    ) -> None:
        """Call `on_add(request_id, prompt_ids)` for a queued request, and `on_fork(source_id, new_ids)` for copies."""
        call_after_method(self._scheduler, "add_waiting_request", lambda _, r: on_add(r.request_id, r.initial_tokens))
        call_after_method(self.cache, "prepare_fork_request", lambda _, r, ids, copies: on_fork(r.request_id, ids))

    def wrap_prefix_sharing(self, match_prefix: Callable[..., int], share_blocks: Callable[..., None]) -> None:
        """Wrap the lookup and the registration of shared blocks, which both begin with a request id and its tokens."""
        if self.page_size is not None:
            wrap_method(self.cache, "search_prefix_match", match_prefix)
            wrap_method(self._allocator, "mark_complete_blocks", share_blocks)

    def has_request(self, request_id: str) -> bool:
        return request_id in self._scheduler.active_requests or request_id in self._scheduler.waiting_requests

    def get_blocks(self, request_id: str) -> list[int]:
        return self._allocator.block_table[request_id]

    def list_scheduled(self) -> Iterator[tuple[str, int, int, bool, list[int], list[int]]]:
        """Yield the id of each request in the batch, and the fields of its `ScheduledSequence` from `position` on."""
        for request in self._batch.requests_in_batch:
            state, length = request.state, request.query_length
            position, token_ids = state.position_offset - length, (state.initial_tokens, state.generated_tokens)
            yield state.request_id, position, length, request.has_new_token, *token_ids


def register_batch_processor_hook(manager: object, hook: Callable[[BatchProcessor], None]) -> None:
    """Call `hook` whenever a `ContinuousBatchingManager` creates its cache and its scheduler."""
    call_after_method(manager, "_build_cache_and_batch_processor", lambda new, *_, **__: hook(BatchProcessor(new)))


def is_paged_cache(value: object) -> bool:
    return type(value).__name__ == "PagedAttentionCache"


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


def is_flattened_by_fsdp1(weight: object) -> bool:
    """Return whether `weight` is a view of FSDP1's flat parameter, as it is during a forward pass."""
    return not isinstance(weight, nn.Parameter) and isinstance(getattr(weight, "_base", None), FlatParameter)


def is_partitioned_by_deepspeed(weight: object) -> bool:
    """Return whether `weight` has the attribute of ZeRO stage 3, or that of stages 1 and 2."""
    return hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping")


def mark_static_addresses(*tensors: torch.Tensor) -> None:
    """Declare that `tensors` never move. Otherwise a compiled step that modifies them cannot use CUDA graphs."""
    if torch.compiler.is_compiling():
        return
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)
