"""A vLLM or llama.cpp server that has one LoRA for each concept."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any, NamedTuple, NotRequired, TypedDict

import httpx2

from ..utils.json_types import JSONObject
from .schemas import RequestError

_CONNECT_TIMEOUT_SECONDS = 5.0
_CLIENT_ERRORS = (400, 413, 422, 429)
"""The statuses that describe the client's request. Any other error describes the backend or its configuration."""
_MAX_MESSAGE_LENGTH = 500


class _LlamaServerLora(TypedDict):
    id: int
    path: str


class _VllmModel(TypedDict):
    id: str
    parent: NotRequired[str | None]


class LoraCatalog(NamedTuple):
    """The request fields that select the base model, and those that select each LoRA by its name."""

    base: JSONObject
    loras: dict[str, JSONObject]

    @classmethod
    def from_llama_server(cls, adapters: list[_LlamaServerLora]) -> "LoraCatalog":
        """A LoRA is named by its file or by its directory. Every scale is sent, since the server's default is 1."""

        def select_lora(selected: int | None) -> JSONObject:
            return {"lora": [{"id": entry["id"], "scale": float(entry["id"] == selected)} for entry in adapters]}

        # This class splits at both kinds of separator.
        paths = {entry["id"]: PureWindowsPath(entry["path"]) for entry in adapters}
        names = {path.parent.name: id for id, path in paths.items()} | {path.stem: id for id, path in paths.items()}
        return cls(select_lora(None), {name: select_lora(id) for name, id in names.items()})

    @classmethod
    def from_vllm(cls, models: list[_VllmModel]) -> "LoraCatalog":
        """The list starts with the base model, and each LoRA has a `parent`."""
        return cls({"model": models[0]["id"]}, {m["id"]: {"model": m["id"]} for m in models if m.get("parent")})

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
        """Create the clients without connecting.

        Args:
            url: The server's address, with or without `/v1`.
            api_key: The bearer token that the backend requires.
            timeout_seconds: The longest wait for a response, or for the next part of a streamed one.

        Raises:
            ValueError: If `url` is not an HTTP URL.
        """
        if not url.startswith(("http://", "https://")):
            raise ValueError("--backend must start with http:// or https://")
        self._timeout_seconds = timeout_seconds
        options: dict[str, Any] = {
            "base_url": url.rstrip("/").removesuffix("/v1"),
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": httpx2.Timeout(timeout_seconds, connect=min(_CONNECT_TIMEOUT_SECONDS, timeout_seconds)),
            # llama-server closes a connection after an error or a stream, and a request on it would then fail.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            # A proxy from the environment would receive the prompts.
            "trust_env": False,
        }
        self._client, self._async_client = httpx2.Client(**options), httpx2.AsyncClient(**options)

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

    def fetch_catalog(self) -> LoraCatalog:
        """Return the backend's current LoRAs. Their numbers change when llama-server restarts, so none is cached."""
        with self._convert_errors():
            if (response := self._client.get("/lora-adapters")).status_code != 404:
                return LoraCatalog.from_llama_server(_check_status(response).json())
            return LoraCatalog.from_vllm(_check_status(self._client.get("/v1/models")).json()["data"])

    async def post_request(self, path: str, body: JSONObject) -> AsyncGenerator[JSONObject]:
        """Yield the JSON response, or each event of a streamed one. Closing the generator closes the connection."""
        with self._convert_errors():
            async with self._async_client.stream("POST", path, json=body) as response:
                if not response.is_success or not body.get("stream"):
                    await response.aread()
                    yield _check_payload(_check_status(response).json())
                    return
                # `aiter_lines` also splits at Unicode line separators, which JSON strings can contain.
                pending = b""
                async for data in response.aiter_bytes():
                    *lines, pending = (pending + data).split(b"\n")
                    for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                        if payload == b"[DONE]":
                            return
                        yield _check_payload(json.loads(payload))
        raise RequestError(502, "the backend ended its stream before the completion was finished")

    async def close(self) -> None:
        self._client.close()
        await self._async_client.aclose()


def _check_status(response: httpx2.Response) -> httpx2.Response:
    if not response.is_success:
        status = response.status_code if response.status_code in _CLIENT_ERRORS else 502
        raise RequestError(
            status, f"the backend returned {response.status_code}: {response.text[:_MAX_MESSAGE_LENGTH]}"
        )
    return response


def _check_payload(payload: JSONObject) -> JSONObject:
    if payload.get("error") or "choices" not in payload:
        raise RequestError(502, f"the backend reported an error: {json.dumps(payload)[:_MAX_MESSAGE_LENGTH]}")
    return payload
