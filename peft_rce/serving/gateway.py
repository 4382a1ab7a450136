"""The gateway: it routes each prompt, and a backend generates the completion with the selected concept's LoRA."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import JSONResponse, Response

from ..loading import ModelSource
from ..sharing.files import AdapterLocation, SavedAdapter
from ..utils.json_types import JSONObject
from .app import ApiRequest, Service, create_event_stream
from .backend import Backend
from .prompt_router import load_lower_layers, route_prompt
from .schemas import ChatRequest, RequestError
from .versions import AdapterVersion, AdapterWatcher, describe_targets


class GatewayService(Service):
    """Keeps no state between requests, so any number of gateways can share one backend."""

    def __init__(self, source: ModelSource, name: str, backend: Backend) -> None:
        """Load the layers that the router reads, and check that the backend has every concept's LoRA.

        Args:
            source: The base model and the RCE adapter.
            name: The model name that requests use.
            backend: The server that generates.

        Raises:
            ValueError: If LoRAs cannot represent the library, or the backend is unreachable or lacks one.
        """
        if (adapter := source.adapter) is None:
            raise ValueError(f"--backend needs an adapter, and {source.base.name} is a base model")
        space = SavedAdapter.from_location(AdapterLocation(**vars(adapter))).library.space
        self._backend, self._layer_count = backend, 0 if space is None else space.layer
        self._runner = load_lower_layers(source.base, self._layer_count)
        super().__init__(name, source.load_tokenizer(), AdapterWatcher(adapter, self._runner, self._check_version))

    def _check_version(self, version: AdapterVersion) -> None:
        library, remedy = version.library, "serve it without --backend"
        if library.facts is not None:
            raise ValueError(f"the library has {len(library.facts)} facts, which have no LoRA; {remedy}")
        if not all(concept.key_count for concept in library.concepts):
            raise ValueError(f"the library has format-1 concepts or a learned gate, which route every token; {remedy}")
        if version.other_weights:
            raise ValueError(f"the adapter also replaces {next(iter(version.other_weights))}; {remedy}")
        if library.space is not None and library.space.layer > self._layer_count:
            raise ValueError(f"the keys read layer {library.space.layer}, which is not loaded and needs a restart")
        try:
            catalog = self._backend.fetch_catalog()
            for concept_id in library.ids:
                catalog.get_fields(concept_id)
        except RequestError as error:
            raise ValueError(str(error)) from None

    async def check_health(self) -> JSONObject:
        try:
            await asyncio.to_thread(self._backend.fetch_catalog)
        except RequestError as error:
            raise RequestError(503, "the backend is not available") from error
        return {}

    async def close(self) -> None:
        await self._backend.close()

    async def create_response(self, request: ApiRequest) -> Response:
        version, target = self.select_version(request), -1
        input_ids = await self.encode_request(request, self._runner.context_length)
        if version is not None:
            target = await self.run_in_worker(route_prompt, self._runner, version.library, input_ids)
        catalog = await asyncio.to_thread(self._backend.fetch_catalog)
        fields = catalog.get_fields(None if version is None or target < 0 else version.library.ids[target])
        path = "/v1/chat/completions" if isinstance(request, ChatRequest) else "/v1/completions"
        payloads = self._backend.post_request(path, request.model_dump(mode="json", exclude_none=True) | fields)
        overrides: JSONObject = {"model": request.model or self.name, "rce": describe_targets(version, [target])}
        # An error before the first event still gets its own status.
        if (first := await anext(payloads, None)) is None:
            raise RequestError(502, "the backend's stream is empty")
        if not request.stream:
            await payloads.aclose()
            return JSONResponse(first | overrides)

        async def relay_chunks() -> AsyncGenerator[JSONObject]:
            async with aclosing(payloads):
                yield first | overrides
                async for payload in payloads:
                    yield payload | overrides

        return create_event_stream(relay_chunks())
