"""The HTTP endpoints that the server and the gateway share."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from .errors import RequestError, create_disconnect_error, create_json_response
from .guard import RequestGuard, read_body
from .payloads import Payload, join_payloads
from .schemas import ApiRequest, ChatRequest, CompletionRequest
from .service import Service

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 30


async def _encode_events(first: Payload, chunks: AsyncGenerator[Payload]) -> AsyncIterator[str]:
    """Yield server-sent events. A `RequestError` after the response has begun becomes an error event."""
    try:
        async with aclosing(chunks):
            yield f"data: {json.dumps(first)}\n\n"
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    except RequestError as error:
        yield f"data: {json.dumps(error.to_json())}\n\n"


async def _create_response(payloads: AsyncGenerator[Payload], *, is_stream: bool) -> Response:
    if not is_stream:
        return create_json_response(join_payloads([payload async for payload in payloads]))
    # An error before the first chunk still gets its own status.
    return StreamingResponse(_encode_events(await anext(payloads), payloads), media_type="text/event-stream")


async def _cancel_on_disconnect(request: Request, response: Awaitable[Response]) -> Response:
    """Starlette notices a disconnect only after a stream has begun."""
    task, disconnect = asyncio.ensure_future(response), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise create_disconnect_error()
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _create_error_response(request: Request, error: Exception) -> Response:
    """Starlette's own errors, such as that of an unknown path, have `status_code` and `detail`."""
    if not isinstance(error, RequestError):
        error = RequestError(getattr(error, "status_code", 500), getattr(error, "detail", "internal server error"))
    return error.create_response()


def create_app(service: Service, api_key: str | None = None, cors_origins: Sequence[str] = ()) -> Starlette:
    """Return the ASGI application, whose shutdown closes `service`. Web pages of `cors_origins` may call it."""

    async def create_completion(schema: type[ApiRequest], request: Request) -> Response:
        try:
            body = await read_body(request)
            parsed = schema.parse_body(body)
        except RequestError as error:
            service.metrics.requests.labels(error.status).inc()
            raise
        payloads = service.handle_request(parsed, len(body))
        return await _cancel_on_disconnect(request, _create_response(payloads, is_stream=bool(parsed.stream)))

    async def list_models(request: Request) -> Response:
        return create_json_response({"object": "list", "data": list(map(service.describe_model, service.models))})

    async def get_model(request: Request) -> Response:
        return create_json_response(service.describe_model(request.path_params["name"]))

    async def get_health(request: Request) -> Response:
        return create_json_response({"status": "ok"} | await service.check_health())

    async def get_metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def watch_adapters() -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(service.poll_adapters)

    @asynccontextmanager
    async def manage_lifespan(app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(watch_adapters())
        try:
            yield
        finally:
            task.cancel()
            await service.close()

    cors = Middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Starlette(
        routes=[
            Route("/v1/chat/completions", partial(create_completion, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(create_completion, CompletionRequest), methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", get_model),
            Route("/health", get_health),
            Route("/metrics", get_metrics),
        ],
        # A preflight request has no API key, so CORS comes first.
        middleware=[cors, Middleware(RequestGuard, api_key, service.metrics)],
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


def run_service(service: Service, app: Starlette, listener: socket.socket) -> None:
    """Serve `app` on `listener` until SIGINT or SIGTERM, and let running requests finish."""
    # An access log would contain query strings, which can contain prompts.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="warning",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    listener.listen()
    (host, port), names = listener.getsockname()[:2], ", ".join(service.watchers or service.models)
    logger.info("serving %s at http://%s:%d/v1", names, f"[{host}]" if ":" in host else host, port)
    asyncio.run(uvicorn.Server(config).serve([listener]))
