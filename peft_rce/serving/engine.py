"""Token generation for concurrent requests, on transformers' continuous batching."""

import asyncio
import math
import threading
import uuid
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress

from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList
from transformers.generation.continuous_batching.requests import GenerationOutput

from ..loading import get_context_length
from ..modeling.paged_state import RequestRouting
from .sampling import Sampler, SamplingProcessor
from .schemas import RequestError

CPU_CACHE_TOKENS = 16384
_CPU_PAGE_SIZE, _ACCELERATOR_PAGE_SIZE = 8, 256
# Without FlashAttention, each token of a batch is scored against the keys of all its requests.
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 256, 2048


class BatchingEngine:
    """Runs the model in a background thread.

    Attributes:
        max_length: The most tokens in one request, including its completion.
    """

    def __init__(self, model: PreTrainedModel, cache_tokens: int | None = None) -> None:
        """Allocate the KV cache and start the thread.

        Args:
            model: The base model, with or without an RCE tuner inside it.
            cache_tokens: The capacity of the KV cache. The default is `CPU_CACHE_TOKENS`, or on an accelerator what
                fits in its memory.

        Raises:
            ValueError: If transformers cannot run the architecture with continuous batching.
        """
        is_cpu = model.device.type == "cpu"
        page_size = _CPU_PAGE_SIZE if is_cpu else _ACCELERATOR_PAGE_SIZE
        cache_tokens = cache_tokens or (CPU_CACHE_TOKENS if is_cpu else None)
        config = ContinuousBatchingConfig(
            page_size=page_size,
            num_blocks=cache_tokens and math.ceil(cache_tokens / page_size),
            max_batch_tokens=_CPU_BATCH_TOKENS if is_cpu else _ACCELERATOR_BATCH_TOKENS,
            use_cuda_graph=False,
            use_async_batching=False,
        )
        self._sampling = SamplingProcessor()
        self._queues: dict[str, tuple[asyncio.AbstractEventLoop, asyncio.Queue[GenerationOutput]]] = {}
        try:
            self._manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
            processors = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([self._sampling]))
            processors.tensors_required = 1
            self._manager.logit_processor = processors
            self._manager.warmup()
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise ValueError(
                f"transformers cannot run {type(model).__name__} with continuous batching ({error}); "
                "serve it with --backend"
            ) from error
        capacity = self._manager.batch_processor.cache.max_single_request_tokens
        self.max_length = min(capacity, get_context_length(model.config) or capacity)
        self._manager.start()
        threading.Thread(target=self._dispatch_outputs, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._manager.is_running()

    def count_scheduled_requests(self) -> int:
        """Return the number of requests that have or await a slot in the KV cache."""
        if (processor := self._manager.batch_processor) is None:
            return 0
        return len(processor.scheduler.active_requests) + len(processor.scheduler.waiting_requests)

    def stop_thread(self) -> None:
        """Stop generating. Running requests fail."""
        self._manager.stop(hard_stop=True)

    def _dispatch_outputs(self) -> None:
        while (output := self._manager.get_result(timeout=1)) is not None or self.is_running:
            if output is not None and (entry := self._queues.get(output.request_id)) is not None:
                # The loop is closed while the server stops.
                with suppress(RuntimeError):
                    entry[0].call_soon_threadsafe(entry[1].put_nowait, output)

    async def generate_tokens(
        self,
        input_ids: list[int],
        max_new_tokens: int,
        stop_ids: Collection[int],
        sampler: Sampler,
        routing: RequestRouting | None,
    ) -> AsyncGenerator[int]:
        """Yield the generated tokens, including a stop token. Closing the generator cancels the request.

        Args:
            input_ids: The prompt.
            max_new_tokens: The most tokens to generate.
            stop_ids: The tokens that end the completion.
            sampler: The sampling parameters.
            routing: Selects the libraries and receives the targets. It is None if the model has no tuner.

        Raises:
            RequestError: If generation fails.
        """
        if not self.is_running:
            raise RequestError(503, "the generation thread has stopped; see the server's log")
        request_id, count = uuid.uuid4().hex, 0
        queue: asyncio.Queue[GenerationOutput] = asyncio.Queue()
        self._queues[request_id], self._sampling.samplers[request_id] = (asyncio.get_running_loop(), queue), sampler
        options = {} if routing is None else {"routing": routing}
        try:
            if not self._manager.add_request(
                input_ids, request_id, max_new_tokens, streaming=True, eos_token_id=list(stop_ids), **options
            ):
                raise RequestError(503, "the server is stopping")
            while True:
                if (output := await queue.get()).error is not None:
                    raise RequestError(500, f"generation failed: {output.error}")
                for token_id in output.generated_tokens[count:]:
                    yield token_id
                if output.is_finished():
                    return
                count = len(output.generated_tokens)
        finally:
            del self._queues[request_id], self._sampling.samplers[request_id]
            self._manager.cancel_request(request_id)
