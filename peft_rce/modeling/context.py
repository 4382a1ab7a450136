"""One forward pass of the model: its arguments, parsed once, and its thread-local state."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache

from ..concepts.forward import LibraryForward
from ..data import IGNORE_INDEX
from ..evolution.engine import ForwardPlan
from ..evolution.runner import ForwardFactory
from ..routing.space import KeySpace
from ..routing.tokens import UNKNOWN_ID, TokenBatch
from .cache import count_cached_tokens
from .generation_state import Generation
from .paged_forward import PagedForward


class SharedPrefixCache(DynamicCache):
    """The read-only KV states of the tokens before a user turn.

    Attributes:
        space: The key space of the adapter in training.
        router_state: (1, c), its router's state after these tokens.
    """

    space: KeySpace | None = None
    router_state: Tensor | None = None

    def get_arguments(self) -> dict[str, object]:
        """Return the keyword arguments that make a model continue from this cache."""
        return {"cache": self, "use_cache": True}


class StopForward(Exception):
    """Ends an auxiliary pass that has produced all the states that were requested."""


@dataclass
class AuxiliaryForward:
    """A forward pass that RCE starts itself, and that does not count as training.

    Attributes:
        create_forward: The library to apply, or None for the base model.
        states: Receives the inputs of these layers.
        stop_layer: The layer before which the pass ends.
        cached_hidden_states: Inputs of layers, from which the pass starts.
        has_graph: Whether autograd records the pass.
    """

    create_forward: ForwardFactory | None = None
    states: dict[int, Tensor | None] = field(default_factory=dict)
    stop_layer: int | None = None
    cached_hidden_states: Mapping[int, Tensor] = field(default_factory=dict)
    has_graph: bool = False


@dataclass
class BackboneCall:
    """One call of the module that runs the decoder layers.

    Attributes:
        auxiliary: Set for an auxiliary forward pass.
        forwards: The forward pass of each library, by adapter name.
        plans: The training plan of each adapter that learns from this call, by adapter name.
        inputs: The arguments that repeat the call, or None if it continues a KV cache.
        first_layer: No layer below it is read or edited.
        detach_layer: The layer below which nothing needs a gradient.
        cache: The KV cache that the call received. Some models update it without returning it.
        token_split: The open context of `split_tokens`.
        paged_forward: Replaces `forwards` under continuous batching.
        is_sampling: Whether generation can select another token than the most likely.
    """

    auxiliary: AuxiliaryForward | None = None
    forwards: dict[str, LibraryForward] = field(default_factory=dict)
    plans: dict[str, ForwardPlan] = field(default_factory=dict)
    inputs: dict[str, object] | None = None
    first_layer: int = 0
    detach_layer: int | None = None
    cache: Cache | None = None
    paged_forward: PagedForward | None = None
    token_split: ExitStack | None = None
    is_sampling: bool = False


@dataclass
class HeadCall:
    """The `lm_head` in one call of the model.

    Attributes:
        shape: (b, t).
        indices: The flattened positions at which it runs, or None for all.
        hidden_states: Its full input, if it ran at `indices` only.
        logits: Its output.
        scored_logits: The logits that reached the loss.
        callbacks: They run after the head, so that they need not run it again.
    """

    shape: tuple[int, ...] = ()
    indices: Tensor | None = None
    hidden_states: Tensor | None = None
    logits: Tensor | None = None
    scored_logits: Tensor | None = None
    callbacks: list[Callable[["HeadCall | None"], None]] = field(default_factory=list)

    def get_logits(self, last_hidden_state: Tensor) -> Tensor | None:
        """Return (p, vocabulary size), if the head ran at `indices` of exactly this tensor."""
        if self.hidden_states is None or self.logits is None:
            return None
        return self.logits[0].detach() if self.hidden_states.data_ptr() == last_hidden_state.data_ptr() else None


class ForwardContext:
    """The values that the hooks of one thread pass to each other during a forward pass.

    Attributes:
        call: The running call of the backbone.
        auxiliary: Set inside `run_auxiliary`.
        head: Set inside `restrict_head`.
        shift_labels: The labels that the outer model received, until the backbone starts.
        input_ids: The ids that the outer model received, until the backbone starts.
        adapter_names: PEFT's argument that selects an adapter for each sequence.
        is_unobserved: Whether to exclude the pass from the statistics of evolution.
        generation: Set inside a call of `generate`.
        kept_positions: The `logits_to_keep` that the outer model received.
        fact_mask: (b, t), where the latest pass applied a fact whose answer must be exact, until the head runs.
    """

    def __init__(self) -> None:
        self.call: BackboneCall | None = None
        self.auxiliary: AuxiliaryForward | None = None
        self.head: HeadCall | None = None
        self.shift_labels: Tensor | None = None
        self.input_ids: Tensor | None = None
        self.adapter_names: list[str] | None = None
        self.is_unobserved = False
        self.generation: Generation | None = None
        self.kept_positions: Tensor | None = None
        self.fact_mask: Tensor | None = None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.context = ForwardContext()


class _ContextProxy:
    """The `ForwardContext` of the calling thread. `torch.compile` loses direct writes to a `threading.local`."""

    def __getattr__(self, name: str) -> object:
        return getattr(_thread_state.context, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_thread_state.context, name, value)


_thread_state = _ThreadState()
context = cast(ForwardContext, _ContextProxy())


@contextmanager
def run_auxiliary(auxiliary: AuxiliaryForward) -> Iterator[None]:
    """Make every pass of this thread inside the block an auxiliary one."""
    previous, context.auxiliary = context.auxiliary, auxiliary
    try:
        yield
    finally:
        context.auxiliary = previous


def get_tensor(arguments: Mapping[str, object], name: str) -> Tensor | None:
    value = arguments.get(name)
    return value if isinstance(value, Tensor) else None


def get_shift_labels(arguments: Mapping[str, object]) -> Tensor | None:
    """Return the label (b, t) that each position predicts, or None if the model's `arguments` have no labels."""
    labels, shifted = get_tensor(arguments, "labels"), get_tensor(arguments, "shift_labels")
    # Shifted labels of another shape belong to a head that runs on some positions only.
    if shifted is not None and (labels is None or shifted.shape == labels.shape):
        return shifted
    return None if labels is None else functional.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)


def parse_inputs(
    arguments: Mapping[str, object], cache: Cache | None, shift_labels: Tensor | None, outer_ids: Tensor | None
) -> TokenBatch | None:
    """Return the tokens in the backbone's `arguments`, or None if there are none, which the model itself rejects.

    `shift_labels` and `outer_ids` are those of the outer model, which passes only embeddings on if it is multimodal.
    """
    input_ids = get_tensor(arguments, "input_ids")
    if (inputs := input_ids if input_ids is not None else get_tensor(arguments, "inputs_embeds")) is None:
        return None
    shape, device = inputs.shape[:2], inputs.device
    if input_ids is None:
        if outer_ids is not None and outer_ids.shape == shape:
            input_ids = outer_ids.to(device)
        else:
            input_ids = torch.full(shape, UNKNOWN_ID, device=device)
    mask, positions, is_continued = get_tensor(arguments, "attention_mask"), get_tensor(arguments, "position_ids"), None
    if mask is not None and mask.ndim == 2 and mask.shape[1] >= shape[1]:
        start = mask.shape[1] - shape[1]
        if start and cache is not None and cache.is_compileable:
            # The mask may be as long as the whole static cache.
            mask = mask.index_select(1, torch.arange(shape[1], device=mask.device) + count_cached_tokens(cache))
            start = 0
        attention_mask = mask[:, start:].to(device) != 0
        is_continued = mask[:, :start].to(device).any(1, keepdim=True).bool() if start else None
    else:
        # Position ids restart after the padding that a mask of more dimensions hides.
        attention_mask = torch.ones(shape, dtype=torch.bool, device=device)
    if is_continued is None:
        is_continued = attention_mask & (cache is not None and count_cached_tokens(cache) > 0)
    start_mask = attention_mask & (attention_mask.cumsum(1) == 1) & ~is_continued
    if positions is not None:
        start_mask = start_mask | (attention_mask & (positions.to(device)[0 if positions.ndim == 3 else ...] == 0))
    if shift_labels is not None:
        shift_labels = shift_labels.to(device) if shift_labels.shape == shape else None
    return TokenBatch(attention_mask, start_mask, input_ids.long(), shift_labels)
