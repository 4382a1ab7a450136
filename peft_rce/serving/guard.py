"""The API key and the limits of a request, which are checked before it is parsed."""

import asyncio
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import RequestError, create_disconnect_error
from .metrics import Metrics

MAX_BODY_BYTES = 2**21
MAX_CONCURRENT_REQUESTS = 1024
_BODY_TIMEOUT_SECONDS = 30


class RequestGuard:
    """With `api_key`, every path except `/health` requires that bearer token."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._api_key, self._metrics = app, api_key, metrics
        self._request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._request_count += 1
        try:
            self._check_headers(scope)
            await self._app(scope, receive, send)
        except RequestError as error:
            self._metrics.requests.labels(error.status).inc()
            await error.create_response()(scope, receive, send)
        finally:
            self._request_count -= 1

    def _check_headers(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._api_key is not None and scope["path"] != "/health":
            actual = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(actual, f"Bearer {self._api_key}".encode()):
                message = "the `Authorization` header must be `Bearer` and the server's API key"
                raise RequestError(401, message, code="invalid_api_key")
        _check_body_size(int(headers.get("content-length", 0)))
        if self._request_count > MAX_CONCURRENT_REQUESTS and scope["method"] == "POST":
            raise RequestError(429, f"the server already has {MAX_CONCURRENT_REQUESTS} requests; retry later")


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise RequestError(413, f"the request body must have at most {MAX_BODY_BYTES} bytes")


async def read_body(request: Request) -> bytes:
    """Return the body, or raise `RequestError` as soon as it is too large or too late."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_body_size(len(body))
    except TimeoutError:
        raise RequestError(408, f"the request body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds") from None
    except ClientDisconnect:
        raise create_disconnect_error() from None
    return bytes(body)
