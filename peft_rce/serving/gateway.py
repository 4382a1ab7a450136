"""The gateway: it routes each prompt, and a backend generates the completion with the selected concept's LoRA."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from peft import get_peft_model

from ..loading import ModelSource
from ..sharing.files import AdapterLocation, SavedAdapter
from ..tuner.config import RCEConfig
from .backend import Backend
from .engine import CPU_CACHE_TOKENS, BatchingEngine
from .errors import RequestError
from .payloads import Payload, create_empty_payload
from .prompt_router import load_lower_layers, route_prompt
from .schemas import ChatRequest
from .server import LocalModel
from .service import Prompt, Service, create_watchers
from .versions import AdapterVersion, describe_route

_ROUTING_THREAD_COUNT = 4


class GatewayService(Service):
    """Keeps no state between requests, so any number of gateways can share one backend.

    A fact has no LoRA, so its answer is generated in this process. The whole model is loaded when the first library
    with facts is.
    """

    def __init__(self, sources: Mapping[str, ModelSource], backend: Backend, cache_tokens: int | None = None) -> None:
        """Load the layers that the router reads, and check that `backend` has every concept's LoRA."""
        self._source, self._backend = next(iter(sources.values())), backend
        # The default leaves the rest of the device to the backend.
        self._cache_tokens = cache_tokens or CPU_CACHE_TOKENS
        locations = [AdapterLocation(**vars(source.adapter)) for source in sources.values() if source.adapter]
        spaces = [SavedAdapter.from_location(location).library.space for location in locations]
        self._layer_count = max((space.layer for space in spaces if space is not None), default=0)
        self._runner = load_lower_layers(self._source.base, self._layer_count)
        self._tokenizer, self._executor = self._source.load_tokenizer(), ThreadPoolExecutor(_ROUTING_THREAD_COUNT)
        self._fact_model: LocalModel | None = None
        watchers = create_watchers(sources, self._runner, self._prepare_version)
        model, max_length = self._runner.decoder.model, self._runner.context_length
        super().__init__(list(sources), watchers, model, self._tokenizer, max_length)

    def _prepare_version(self, version: AdapterVersion) -> None:
        library, remedy = version.library, "serve it without --backend"
        if not all(concept.key_count for concept in library.concepts):
            raise ValueError(f"the library has format-1 concepts or a learned gate, which route every token; {remedy}")
        if version.other_weights:
            raise ValueError(f"the adapter also replaces {next(iter(version.other_weights))}; {remedy}")
        if library.space is not None and library.space.layer > self._layer_count:
            raise ValueError(f"the keys read layer {library.space.layer}, which is not loaded and needs a restart")
        try:
            self._backend.check_loras(library.ids)
        except RequestError as error:
            raise ValueError(str(error)) from None
        if library.facts is not None and self._fact_model is None:
            model = get_peft_model(ModelSource(self._source.base).load_model(), RCEConfig(task_type="CAUSAL_LM")).eval()
            engine = BatchingEngine(model.get_base_model(), self._cache_tokens)
            self._fact_model = LocalModel(model.get_base_model(), self._source.load_tokenizer(), engine)

    async def check_health(self) -> Payload:
        if self._fact_model is not None:
            self._fact_model.engine.check_thread()
        try:
            await self._backend.fetch_catalog()
        except RequestError as error:
            raise RequestError(503, "the backend is not available") from error
        return await super().check_health()

    async def close(self) -> None:
        if self._fact_model is not None:
            self._fact_model.engine.stop_thread()
        await self._backend.close()

    async def complete_prompt(self, prompt: Prompt) -> AsyncGenerator[Payload]:
        version, (target, scores) = prompt.version, await self._route_prompt(prompt)
        concept_ids = () if version is None else version.library.ids
        fields = {"rce": describe_route(version, [target], scores)}
        if target < 0 and prompt.request.rce.require_match:
            yield create_empty_payload(prompt.request, len(prompt.input_ids)) | fields
            return
        if target >= len(concept_ids):
            assert self._fact_model is not None
            payloads = self._fact_model.complete_prompt(prompt)
        else:
            path = "/v1/chat/completions" if isinstance(prompt.request, ChatRequest) else "/v1/completions"
            body = await self._create_body(prompt, None if target < 0 else concept_ids[target])
            payloads = self._backend.post_request(path, body)
        async with aclosing(payloads):
            async for payload in payloads:
                yield fields | payload

    async def _route_prompt(self, prompt: Prompt) -> tuple[int, list[float] | None]:
        if prompt.version is None or prompt.pinned_index is not None:
            return -1 if prompt.pinned_index is None else prompt.pinned_index, None
        with self.metrics.queue_depth.track_inprogress():
            return await asyncio.wrap_future(
                self._executor.submit(route_prompt, self._runner, prompt.version, prompt.input_ids)
            )

    async def _create_body(self, prompt: Prompt, concept_id: str | None) -> Payload:
        request, catalog = prompt.request, await self._backend.get_catalog(concept_id)
        body = request.model_dump(mode="json", exclude_none=True, exclude={"prompt", "stream_options", "rce"})
        if not isinstance(request, ChatRequest):
            body["prompt"] = request.prompts[prompt.index_in_request]
        if request.stream:
            # The metrics count tokens even if the client does not ask for them.
            options = {} if request.stream_options is None else request.stream_options.model_dump(exclude_none=True)
            body["stream_options"] = options | {"include_usage": True}
        # vLLM rejects a request that could exceed its context length.
        limit = prompt.max_tokens if catalog.max_length is None else catalog.max_length - len(prompt.input_ids)
        return body | {"max_tokens": max(min(prompt.max_tokens, limit), 1)} | catalog.get_fields(concept_id)
