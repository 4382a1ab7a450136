"""A vLLM or llama.cpp server that has one LoRA for each concept."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import PureWindowsPath
from typing import Any, NamedTuple, NotRequired, TypedDict

import httpx2

from ..utils.json_types import JSONObject
from .errors import RequestError
from .payloads import Payload

_CONNECT_TIMEOUT_SECONDS = 5.0
_CLIENT_ERRORS = (400, 413, 422, 429)
"""The statuses that describe the client's request. Any other error describes the backend or its configuration."""
_MAX_MESSAGE_LENGTH = 500
_KEEPALIVE_SECONDS = 4.0
"""Both backends close an idle connection after 5 seconds."""
_RETRY_COUNT = 3
_CATALOG_SECONDS = 1.0


class _LlamaServerLora(TypedDict):
    id: int
    path: str


class _VllmModel(TypedDict):
    id: str
    parent: NotRequired[str | None]
    max_model_len: NotRequired[int | None]


class LoraCatalog(NamedTuple):
    """The request fields that select a backend's base model and, by name, each of its LoRAs.

    If it `is_numbered`, the fields contain indices, which change when the backend restarts.
    """

    base: JSONObject
    loras: dict[str, JSONObject]
    max_length: int | None = None
    is_numbered: bool = False

    @classmethod
    def from_llama_server(cls, adapters: list[_LlamaServerLora]) -> "LoraCatalog":
        """A LoRA is named by its file or by its directory. Every scale is sent, since the server's default is 1."""

        def select_lora(selected: int | None) -> JSONObject:
            scales = [{"id": entry["id"], "scale": float(entry["id"] == selected)} for entry in adapters]
            # llama-server would reuse the KV cache that another LoRA computed for the same tokens.
            return {"lora": scales, "cache_prompt": False}

        # This class splits at both kinds of separator.
        paths = {entry["id"]: PureWindowsPath(entry["path"]) for entry in adapters}
        names = {path.parent.name: id for id, path in paths.items()} | {path.stem: id for id, path in paths.items()}
        return cls(select_lora(None), {name: select_lora(id) for name, id in names.items()}, is_numbered=True)

    @classmethod
    def from_vllm(cls, models: list[_VllmModel]) -> "LoraCatalog":
        """The list starts with the base model, and each LoRA has a `parent`."""
        loras: dict[str, JSONObject] = {model["id"]: {"model": model["id"]} for model in models if model.get("parent")}
        return cls({"model": models[0]["id"]}, loras, models[0].get("max_model_len"))

    def get_fields(self, concept_id: str | None) -> JSONObject:
        """Return the fields for a concept, or with None for the base model. Raise `RequestError` if it has no LoRA."""
        if concept_id is not None and concept_id not in self.loras:
            raise RequestError(
                502,
                f"the backend has no LoRA named {concept_id}; create it with `peft-rce crystallize --per-concept`, and "
                "load it under the concept's id",
            )
        return self.base if concept_id is None else self.loras[concept_id]


class Backend:
    """An HTTP client for the backend. Every method raises `RequestError` with the status that the client receives."""

    def __init__(self, url: str, api_key: str | None, timeout_seconds: float) -> None:
        """Create the client without connecting. `timeout_seconds` also applies to each part of a streamed response."""
        if not url.startswith(("http://", "https://")):
            raise ValueError("--backend must start with http:// or https://")
        self._timeout_seconds = timeout_seconds
        self._options: dict[str, Any] = {
            "base_url": url.rstrip("/").removesuffix("/v1"),
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": httpx2.Timeout(timeout_seconds, connect=min(_CONNECT_TIMEOUT_SECONDS, timeout_seconds)),
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS),
            # A proxy from the environment would receive the prompts.
            "trust_env": False,
        }
        self._client = httpx2.AsyncClient(**self._options)
        self._catalog: LoraCatalog | None = None
        self._catalog_expiry = 0.0

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException:
            raise RequestError(504, f"the backend did not respond within {self._timeout_seconds:g} seconds") from None
        except httpx2.HTTPError as error:
            raise RequestError(502, f"the connection to the backend failed: {type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestError(502, "the backend's response is not that of vLLM or llama-server") from None

    async def fetch_catalog(self, client: httpx2.AsyncClient | None = None) -> LoraCatalog:
        client = client or self._client
        with self._convert_errors():
            if (response := await _send_request(client, "/lora-adapters")).status_code != 404:
                self._catalog = LoraCatalog.from_llama_server(_check_status(response).json())
            else:
                response = await _send_request(client, "/v1/models")
                self._catalog = LoraCatalog.from_vllm(_check_status(response).json()["data"])
        self._catalog_expiry = time.monotonic() + _CATALOG_SECONDS
        return self._catalog

    async def get_catalog(self, concept_id: str | None) -> LoraCatalog:
        """Return a recent catalog if it selects the LoRA of `concept_id` by name, and else the current one."""
        catalog = self._catalog
        if catalog is None or catalog.is_numbered or time.monotonic() > self._catalog_expiry:
            return await self.fetch_catalog()
        return catalog if concept_id is None or concept_id in catalog.loras else await self.fetch_catalog()

    def check_loras(self, concept_ids: Collection[str]) -> None:
        """Raise `RequestError` unless each concept has a LoRA. This blocks, so it must run outside the event loop."""

        async def fetch_catalog() -> LoraCatalog:
            async with httpx2.AsyncClient(**self._options) as client:
                return await self.fetch_catalog(client)

        catalog = asyncio.run(fetch_catalog())
        for concept_id in concept_ids:
            catalog.get_fields(concept_id)

    async def post_request(self, path: str, body: JSONObject) -> AsyncGenerator[Payload]:
        """Yield the JSON response, or each event of a streamed one. Closing the generator closes the connection."""
        is_finished = False
        with self._convert_errors():
            async with aclosing(await _send_request(self._client, path, body)) as response:
                if not response.is_success or not body.get("stream"):
                    await response.aread()
                    yield _check_payload(_check_status(response).json())
                    return
                # A connection is reused only if its response was read to the end.
                async for event in httpx2.EventSource(response):
                    if not (is_finished := is_finished or event.data == "[DONE]"):
                        yield _check_payload(json.loads(event.data))
        if not is_finished:
            raise RequestError(502, "the backend ended its stream before the completion was finished")

    async def close(self) -> None:
        await self._client.aclose()


async def _send_request(client: httpx2.AsyncClient, path: str, body: JSONObject | None = None) -> httpx2.Response:
    """GET `path`, or POST `body` and leave the response unread."""
    request = client.build_request("GET" if body is None else "POST", path, json=body)
    for _ in range(_RETRY_COUNT):
        # llama-server closes a connection after an error or a stream without announcing it.
        with suppress(httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError):
            return await client.send(request, stream=body is not None)
    return await client.send(request, stream=body is not None)


def _check_status(response: httpx2.Response) -> httpx2.Response:
    if not response.is_success:
        status = response.status_code if response.status_code in _CLIENT_ERRORS else 502
        raise RequestError(
            status, f"the backend returned {response.status_code}: {response.text[:_MAX_MESSAGE_LENGTH]}"
        )
    return response


def _check_payload(payload: Payload) -> Payload:
    if payload.get("error") or not isinstance(payload.get("choices"), list):
        raise RequestError(502, f"the backend reported an error: {json.dumps(payload)[:_MAX_MESSAGE_LENGTH]}")
    return payload
