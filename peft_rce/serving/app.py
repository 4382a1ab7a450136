"""The HTTP layer that the server and the gateway share: endpoints, the API key, limits and errors."""

import asyncio
import json
import logging
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import CancelOnDisconnect, EventStream

from ..data import DataError, encode_prompt
from ..utils.json_types import JSONObject
from .schemas import ChatRequest, CompletionRequest, RequestError
from .versions import AdapterVersion, AdapterWatcher

logger = logging.getLogger(__name__)

BASE_MODEL_NAME = "base"
MAX_BODY_BYTES = 2**21
MAX_CONCURRENT_REQUESTS = 1024
_BODY_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 30

ApiRequest = ChatRequest | CompletionRequest


class Service(ABC):
    """The base class of the server and the gateway.

    Attributes:
        name: The value of `model` that selects the adapter.
        watcher: None if a bare model is served.
    """

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, watcher: AdapterWatcher | None) -> None:
        if name == BASE_MODEL_NAME and watcher is not None:
            raise ValueError(f"the model name {name!r} selects the base model; pass another with --name")
        self.name, self.tokenizer, self.watcher = name, tokenizer, watcher
        self._executor = ThreadPoolExecutor(max_workers=1)

    @abstractmethod
    async def create_response(self, request: ApiRequest) -> Response:
        """Return the completion of `request`, or raise `RequestError`."""

    @abstractmethod
    async def check_health(self) -> JSONObject:
        """Return additional fields of the health check, or raise `RequestError` if requests cannot be served."""

    @abstractmethod
    async def close(self) -> None:
        """Release the resources after the last request."""

    def list_models(self) -> list[str]:
        """Return the valid values of `model`. An adapter with weights outside its library has no base model."""
        has_base = self.watcher is None or not self.watcher.current.other_weights
        return list(dict.fromkeys([self.name, *[BASE_MODEL_NAME] * has_base]))

    def select_version(self, request: ApiRequest) -> AdapterVersion | None:
        """Return the version that `request` keeps until it ends, or None for the base model."""
        if request.model is not None and request.model not in self.list_models():
            raise RequestError(404, f"`model` must be one of {self.list_models()}, but got {request.model[:100]!r}")
        return None if self.watcher is None or request.model == BASE_MODEL_NAME else self.watcher.current

    async def run_in_worker[*Args, Result](self, function: Callable[[*Args], Result], *args: *Args) -> Result:
        """Return `function(*args)` from the service's one worker thread, which serializes uses of the tokenizer."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)

    async def encode_request(self, request: ApiRequest, max_length: int) -> list[int]:
        """Return the tokens of the prompt, as training encodes them. There must be fewer than `max_length`."""
        prompt = request.messages if isinstance(request, ChatRequest) else request.prompt
        tools = request.tools if isinstance(request, ChatRequest) else None
        try:
            input_ids = await self.run_in_worker(encode_prompt, prompt, self.tokenizer, tools)
        except (DataError, RecursionError) as error:
            raise RequestError(400, str(error).replace("`prompt`", "`messages`")) from None
        if not 0 < len(input_ids) < max_length:
            raise RequestError(400, f"the prompt has {len(input_ids)} tokens, but must have 1 to {max_length - 1}")
        return input_ids


def create_event_stream(chunks: AsyncGenerator[JSONObject]) -> Response:
    """Return server-sent events for `chunks`. A `RequestError` after the response has begun becomes an error event."""

    async def encode_events() -> AsyncIterator[str]:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield f"data: {json.dumps(chunk)}\n\n"
            yield "data: [DONE]\n\n"
        except RequestError as error:
            yield f"data: {json.dumps(error.to_json())}\n\n"

    return EventStream(encode_events(), media_type="text/event-stream")


def _create_error_response(request: Request | None, error: Exception) -> Response:
    """Starlette's own errors, such as that of an unknown path, have `status_code` and `detail`."""
    if not isinstance(error, RequestError):
        error = RequestError(getattr(error, "status_code", 500), getattr(error, "detail", "internal server error"))
    return Response(json.dumps(error.to_json()), error.status, media_type="application/json")


class _RequestGuard:
    """Checks the API key and the limits before anything else reads the request."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key
        self._request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._request_count += 1
        try:
            self._check_headers(scope)
            messages = [await _read_body(receive)]
        except RequestError as error:
            return await _create_error_response(None, error)(scope, receive, send)
        else:

            async def replay_body() -> Message:
                return messages.pop() if messages else await receive()

            return await self._app(scope, replay_body, send)
        finally:
            self._request_count -= 1

    def _check_headers(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._api_key is not None and scope["path"] != "/health":
            actual = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(actual, f"Bearer {self._api_key}".encode()):
                raise RequestError(401, "the `Authorization` header must be `Bearer` and the server's API key")
        _check_body_size(int(headers.get("content-length", 0)))
        if self._request_count > MAX_CONCURRENT_REQUESTS and scope["path"] != "/health":
            raise RequestError(429, f"the server already has {MAX_CONCURRENT_REQUESTS} requests; retry later")


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise RequestError(413, f"the request body must have at most {MAX_BODY_BYTES} bytes")


async def _read_body(receive: Receive) -> Message:
    """Return the whole body as one message, or the message that the client has disconnected."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                _check_body_size(len(body))
                if not message.get("more_body"):
                    return {"type": "http.request", "body": bytes(body)}
    except TimeoutError:
        raise RequestError(408, f"the request body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds") from None
    return message


def create_app(service: Service, api_key: str | None = None) -> Starlette:
    """Return the ASGI application. With `api_key`, every path except `/health` requires that bearer token."""

    async def create_completion(schema: type[ApiRequest], request: Request) -> Response:
        return await service.create_response(schema.parse_body(await request.body()))

    async def list_models(request: Request) -> Response:
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "local"} for name in service.list_models()]
        return JSONResponse({"object": "list", "data": models})

    async def get_health(request: Request) -> Response:
        watcher, fields = service.watcher, await service.check_health()
        if watcher is not None:
            fields |= {"version": watcher.current.id, "reload_failed": watcher.error is not None}
        return JSONResponse({"status": "ok"} | fields)

    async def watch_adapter() -> None:
        while service.watcher is not None:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(service.watcher.poll_files)

    @asynccontextmanager
    async def manage_lifespan(app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(watch_adapter())
        yield
        task.cancel()

    return Starlette(
        routes=[
            Route("/v1/chat/completions", partial(create_completion, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(create_completion, CompletionRequest), methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/health", get_health),
        ],
        middleware=[Middleware(_RequestGuard, api_key=api_key), Middleware(CancelOnDisconnect)],
        exception_handlers=dict.fromkeys((RequestError, 404, 405, 500), _create_error_response),
        lifespan=manage_lifespan,
    )


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket that is bound but not listening, so that a port in use is reported before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def run_service(service: Service, listener: socket.socket, api_key: str | None = None) -> None:
    """Serve on `listener` until SIGINT or SIGTERM, and then let running requests finish."""
    # An access log would contain query strings, which can contain prompts.
    config = uvicorn.Config(
        create_app(service, api_key),
        access_log=False,
        log_level="warning",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )

    async def serve_requests() -> None:
        try:
            await uvicorn.Server(config).serve([listener])
        finally:
            await service.close()

    listener.listen()
    host, port = listener.getsockname()[:2]
    logger.info("serving %s at http://%s:%d/v1", service.name, f"[{host}]" if ":" in host else host, port)
    asyncio.run(serve_requests())
