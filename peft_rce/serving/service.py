"""What the server and the gateway share: the adapters by name, and the course of a request."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..loading import ModelSource
from ..modeling.runner import DecoderRunner
from .errors import DISCONNECTED_STATUS, RequestError, create_field_error
from .metrics import Metrics
from .payloads import Payload, merge_streams, sum_usage
from .prompts import PromptEncoder
from .schemas import ApiRequest, ChatRequest
from .versions import AdapterVersion, AdapterWatcher

BASE_MODEL_NAME = "base"
DEFAULT_MAX_TOKENS = 1024


class Prompt(NamedTuple):
    """One prompt of a request, with the version that it keeps (None for the base model) and any pinned concept."""

    request: ApiRequest
    index_in_request: int
    input_ids: list[int]
    max_tokens: int
    version: AdapterVersion | None
    pinned_index: int | None


def create_watchers(
    sources: Mapping[str, ModelSource],
    runner: DecoderRunner,
    check_version: Callable[[AdapterVersion], None] | None = None,
) -> dict[str, AdapterWatcher]:
    """Load each adapter for the model of `runner`, or raise `ValueError` if one cannot be served with the first."""
    watchers: dict[str, AdapterWatcher] = {}
    for name, source in sources.items():
        if name == BASE_MODEL_NAME:
            raise ValueError(f"the model name {name!r} selects the base model; pass another with --name")
        if source.adapter is None:
            raise ValueError(f"{source.base.name} is a base model, but this needs an adapter")
        try:
            if not watchers and source.has_adapter_tokenizer():
                runner.tokenizer = source.load_tokenizer()
            watchers[name] = AdapterWatcher(name, source, runner, check_version)
            next(iter(watchers.values())).current.check_compatibility(watchers[name].current, "another server")
        except ValueError as error:
            raise ValueError(f"cannot serve {name}: {error}") from error
    return watchers


class Service(ABC):
    """The base class of the server and the gateway. `models` maps each value of `model` to its watcher, if any."""

    def __init__(
        self,
        names: list[str],
        watchers: dict[str, AdapterWatcher],
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
    ) -> None:
        # An adapter with weights outside its library has changed the base model.
        has_base = not any(watcher.current.other_weights for watcher in watchers.values())
        self.models = {name: watchers.get(name) for name in (*names, *[BASE_MODEL_NAME] * has_base)}
        self.watchers, self.metrics = watchers, Metrics()
        self._default_name = names[0] if len(names) == 1 else None
        self._default_max_tokens = model.generation_config.max_new_tokens or DEFAULT_MAX_TOKENS
        self._encoder = PromptEncoder(tokenizer, model.config.get_text_config().vocab_size, max_length)

    @abstractmethod
    def complete_prompt(self, prompt: Prompt) -> AsyncGenerator[Payload]:
        """Yield payloads with the `n` choices of `prompt`, numbered from 0. The last `usage` is the total."""

    @abstractmethod
    async def close(self) -> None:
        """Release the resources after the last request."""

    async def check_health(self) -> Payload:
        """Return the fields of the health check, which needs no key and so names no adapter."""
        watchers = list(self.watchers.values())
        version = {"version": watchers[0].current.id} if len(watchers) == 1 else {}
        return version | ({"reload_failed": any(watcher.error is not None for watcher in watchers)} if watchers else {})

    def poll_adapters(self) -> None:
        """Reload each adapter whose files have changed."""
        for name, watcher in self.watchers.items():
            watcher.poll_files()
            self.metrics.reload_failed.labels(name).set(watcher.error is not None)

    def describe_model(self, name: str) -> Payload:
        """Return the entry of `/v1/models` for `name`, or raise `RequestError`."""
        fields: Payload = {"id": name, "object": "model", "created": 0, "owned_by": "local"}
        if (watcher := self._find_watcher(name)) is not None:
            fields |= {"version": watcher.current.id, "reload_failed": watcher.error is not None}
        return fields

    def _find_watcher(self, name: str) -> AdapterWatcher | None:
        if name not in self.models:
            message = f"`model` must be one of the ids at /v1/models, but got {name[:100]!r}"
            raise RequestError(404, message, "model", "model_not_found")
        return self.models[name]

    async def handle_request(self, request: ApiRequest, body_size: int) -> AsyncGenerator[Payload]:
        """Yield the chunks of a stream, or else payloads for `join_payloads`. `body_size` is in bytes."""
        status = 500
        try:
            with self.metrics.requests_in_progress.track_inprogress():
                async with aclosing(self._generate_payloads(request, body_size)) as payloads:
                    async for payload in payloads:
                        yield payload
            status = 200
        except RequestError as error:
            status = error.status
            raise
        except (asyncio.CancelledError, GeneratorExit):
            status = DISCONNECTED_STATUS
            raise
        finally:
            self.metrics.requests.labels(status).inc()

    async def _generate_payloads(self, request: ApiRequest, body_size: int) -> AsyncGenerator[Payload]:
        start_time, name = time.perf_counter(), self._default_name if request.model is None else request.model
        if name is None:
            raise create_field_error("model", "it is required, because the server has several adapters")
        version = None if (watcher := self._find_watcher(name)) is None else watcher.current
        if version is not None and not request.rce.facts:
            version = version.without_facts or version
        pinned_index, streams = _find_pinned_concept(request, version), []
        for index, input_ids in enumerate(await self._encoder.encode_request(request, body_size)):
            max_tokens = min(request.max_tokens or self._default_max_tokens, self._encoder.max_length - len(input_ids))
            streams.append(self.complete_prompt(Prompt(request, index, input_ids, max_tokens, version, pinned_index)))
        header, is_first = _create_header(request, name), True
        includes_usage = request.stream and request.stream_options is not None and request.stream_options.include_usage
        usages: dict[int, Payload] = {}
        routed_indices: set[int] = set()
        try:
            async with aclosing(merge_streams(streams)) as payloads:
                async for index, payload in payloads:
                    if usage := payload.pop("usage", None):
                        usages[index] = usage
                    if "rce" in payload and index not in routed_indices:
                        routed_indices.add(index)
                        self.metrics.count_routes(name, payload["rce"])
                    if not payload["choices"]:
                        continue
                    if request.stream and is_first:
                        self.metrics.first_chunk.labels(name).observe(time.perf_counter() - start_time)
                    is_first = False
                    _renumber_choices(payload, index * (request.n or 1), copies_route=len(streams) > 1)
                    yield payload | header | ({"usage": None} if includes_usage else {})
        finally:
            usage = sum_usage(list(usages.values()))
            for kind in ("prompt", "completion"):
                self.metrics.tokens.labels(name, kind).inc(usage.get(f"{kind}_tokens") or 0)
        if is_first:
            raise RequestError(502, "the backend's response has no choices")
        self.metrics.duration.labels(name).observe(time.perf_counter() - start_time)
        if includes_usage or not request.stream:
            yield header | {"choices": [], "usage": usage}


def _find_pinned_concept(request: ApiRequest, version: AdapterVersion | None) -> int | None:
    if (key := request.rce.concept) is None:
        return None
    for index, concept in enumerate(() if version is None else version.library.concepts):
        if key in (concept.id, concept.name) and concept.key_count:
            return index
    raise create_field_error("rce.concept", f"the model has no keyed concept with the id or the name {key[:100]!r}")


def _create_header(request: ApiRequest, name: str) -> Payload:
    is_chat = isinstance(request, ChatRequest)
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": ("chat.completion" + ".chunk" * bool(request.stream)) if is_chat else "text_completion",
        "created": int(time.time()),
        "model": name,
    }


def _renumber_choices(payload: dict[str, Any], offset: int, *, copies_route: bool) -> None:
    for choice in payload["choices"]:
        choice["index"] = offset + choice.get("index", 0)
        if copies_route and "rce" in payload:
            choice["rce"] = payload["rce"]
