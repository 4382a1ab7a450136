"""The connection to transformers' continuous batching, which `generate_batch` and the server use."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from . import upstream
from .generation import can_leave_argmax
from .paged_state import LibrarySnapshot, PagedStateStore, RequestRouting

if TYPE_CHECKING:
    from transformers import ContinuousBatchingManager

_GRAPH_OPTIONS = ("use_async_batching", "default_compile_level", "varlen_compile_config", "decode_compile_config")


def init_continuous_batching(
    model: PreTrainedModel,
    create_snapshot: Callable[[], LibrarySnapshot],
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    **options: object,
) -> "ContinuousBatchingManager":
    """Return the manager of `PreTrainedModel.init_continuous_batching`, extended to route its requests.

    Its `add_request` also takes `routing`, a new `RequestRouting` that selects the request's libraries.
    `create_snapshot` returns those that apply in the calling thread, which are the default.
    """
    config = continuous_batching_config or ContinuousBatchingConfig()
    requested = [name for name in _GRAPH_OPTIONS if getattr(config, name)]
    if requested := requested + ["use_cuda_graph"] * any(config.cuda_graph_booleans):
        raise ValueError(
            f"continuous batching with RCE does not support `{requested[0]}`, because the router must run in Python "
            "at every step; leave it unset"
        )
    config = replace(config, use_cuda_graph=False, use_async_batching=False)
    manager = type(model).init_continuous_batching(model, generation_config, config, **options)
    if "add_request" not in vars(manager):
        _route_requests(manager, create_snapshot)
    return manager


def _route_requests(manager: "ContinuousBatchingManager", create_snapshot: Callable[[], LibrarySnapshot]) -> None:
    submitted: dict[str, RequestRouting] = {}
    add_request = manager.add_request

    def add_routed_request(
        input_ids: list[int],
        request_id: str | None = None,
        *args: object,
        routing: RequestRouting | None = None,
        **kwargs: object,
    ) -> str | None:
        request_id = request_id or f"req_{uuid.uuid4().hex}"
        submitted[request_id] = routing or RequestRouting(create_snapshot())
        if (result := add_request(input_ids, request_id, *args, **kwargs)) is None:
            del submitted[request_id]
        return result

    def attach_store(processor: upstream.BatchProcessor) -> None:
        is_sampling = can_leave_argmax(vars(manager.generation_config))
        processor.cache.router_states = PagedStateStore(processor, submitted, is_sampling)

    manager.add_request = add_routed_request
    upstream.register_batch_processor_hook(manager, attach_store)


def find_paged_store(values: Iterable[object]) -> PagedStateStore | None:
    """Return the store of the paged KV cache among `values`, or None if there is no such cache."""
    cache: Any = next(filter(upstream.is_paged_cache, values), None)
    if cache is not None and not hasattr(cache, "router_states"):
        raise RuntimeError(
            "continuous batching cannot route concepts in this manager; create it with "
            "`model.init_continuous_batching()` after the adapter is loaded"
        )
    return None if cache is None else cache.router_states
