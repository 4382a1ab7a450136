"""Token generation for concurrent requests, on transformers' continuous batching."""

import asyncio
import logging
import math
import threading
import uuid
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from ..loading import get_context_length
from ..modeling.paged_state import RequestRouting
from . import upstream
from .errors import RequestError
from .sampling import Sampler, select_tokens

logger = logging.getLogger(__name__)

CPU_CACHE_TOKENS = 16384
MAX_SEQUENCES = 4096
_CPU_PAGE_SIZE, _ACCELERATOR_PAGE_SIZE = 8, 256
# Without FlashAttention, each token of a batch is scored against the keys of all its requests.
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 256, 2048
_MAX_BATCH_SEQUENCES = 256
_CACHE_MEMORY_FRACTION = 0.9


class BatchingEngine:
    """Runs a base model, with or without a tuner, in a background thread that starts with the first request.

    Without `cache_tokens`, the KV cache takes the free memory of an accelerator, except for `reserved_bytes`.
    `max_length` is the most tokens in one request, including its completion.
    """

    def __init__(self, model: PreTrainedModel, cache_tokens: int | None = None, reserved_bytes: int = 0) -> None:
        is_cpu = model.device.type == "cpu"
        page_size = _CPU_PAGE_SIZE if is_cpu else _ACCELERATOR_PAGE_SIZE
        cache_tokens = cache_tokens or (CPU_CACHE_TOKENS if is_cpu else None)
        # transformers decides whether to use CUDA graphs, and a tuner turns them off.
        config = ContinuousBatchingConfig(
            page_size=page_size,
            num_blocks=cache_tokens and math.ceil(cache_tokens / page_size),
            max_batch_tokens=_CPU_BATCH_TOKENS if is_cpu else _ACCELERATOR_BATCH_TOKENS,
            max_requests_per_batch=_MAX_BATCH_SEQUENCES,
            max_memory_percent=_compute_cache_fraction(reserved_bytes) if reserved_bytes else None,
            use_async_batching=False,
        )
        self._samplers: dict[str, Sampler] = {}
        self._queues: dict[str, tuple[asyncio.AbstractEventLoop, asyncio.Queue[Any]]] = {}
        try:
            self._manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
            capacity = upstream.prepare_manager(self._manager, self._select_tokens, _check_step_error)
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise ValueError(
                f"transformers cannot run {type(model).__name__} with continuous batching ({error}); "
                "serve it with --backend"
            ) from error
        self.max_length = min(capacity, get_context_length(model.config) or capacity)
        self._has_tuner = "add_request" in vars(self._manager)
        self._is_started = False

    def _select_tokens(self, request_ids: list[str], logits: torch.Tensor) -> list[int]:
        return select_tokens(list(map(self._samplers.get, request_ids)), logits)

    def count_sequences(self) -> tuple[int, int]:
        """Return the numbers of waiting and of running sequences."""
        return upstream.count_sequences(self._manager)

    def check_thread(self) -> None:
        """Raise `RequestError` if the engine cannot generate."""
        if self._is_started and not self._manager.is_running():
            raise RequestError(503, "the generation thread has stopped; see the server's log")

    def stop_thread(self) -> None:
        """Stop generating. Running requests fail."""
        if self._is_started:
            self._manager.stop(hard_stop=True)

    def _dispatch_outputs(self) -> None:
        while (output := self._manager.get_result(timeout=1)) is not None or self._manager.is_running():
            if output is not None and (entry := self._queues.get(output.request_id)) is not None:
                # The loop is closed while the server stops.
                with suppress(RuntimeError):
                    entry[0].call_soon_threadsafe(entry[1].put_nowait, output)

    async def generate_tokens(
        self,
        input_ids: list[int],
        max_length: int,
        stop_ids: Collection[int],
        sampler: Sampler,
        routing: RequestRouting,
    ) -> AsyncGenerator[int]:
        """Yield tokens through the first of `stop_ids`, or until the sequence has `max_length`. Closing cancels it."""
        if not self._is_started:
            # The thread is no daemon, so an earlier start would keep the process alive after a failure to load.
            self._is_started = True
            self._manager.start()
            threading.Thread(target=self._dispatch_outputs, daemon=True).start()
        self.check_thread()
        if len(self._queues) >= MAX_SEQUENCES:
            raise RequestError(429, f"the server already has {MAX_SEQUENCES} choices to generate; retry later")
        request_id, count = uuid.uuid4().hex, 0
        queue: asyncio.Queue[Any] = asyncio.Queue()
        self._queues[request_id], self._samplers[request_id] = (asyncio.get_running_loop(), queue), sampler
        max_new_tokens, options = max_length - len(input_ids), {"routing": routing} if self._has_tuner else {}
        try:
            if not self._manager.add_request(
                input_ids, request_id, max_new_tokens, streaming=True, eos_token_id=list(stop_ids), **options
            ):
                raise RequestError(503, "the server is stopping")
            while True:
                if (output := await queue.get()).error is not None:
                    raise RequestError(503, f"generation failed: {output.error}")
                for token_id in output.generated_tokens[count:]:
                    yield token_id
                if output.is_finished():
                    return
                count = len(output.generated_tokens)
        finally:
            del self._queues[request_id], self._samplers[request_id]
            self._manager.cancel_request(request_id)


def _compute_cache_fraction(reserved_bytes: int) -> float:
    """Return the KV cache's fraction of the free CUDA memory. `reserved_bytes` can at most halve it."""
    torch.cuda.empty_cache()
    return max(_CACHE_MEMORY_FRACTION - reserved_bytes / torch.cuda.mem_get_info()[0], _CACHE_MEMORY_FRACTION / 2)


def _check_step_error(error: Exception) -> None:
    if isinstance(error, torch.AcceleratorError):
        # The device is unusable for the rest of the process, so the thread ends and the health check fails.
        raise error
    logger.error("a generation step failed, and so do the requests in it", exc_info=error)
