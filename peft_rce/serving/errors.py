"""Failures that reach the client, in the OpenAI API's format."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import Response

from ..utils.json_types import JSONObject

DISCONNECTED_STATUS = 499


class RequestError(Exception):
    """A failure with the HTTP status `status`. `param` names the request field that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code or HTTPStatus(status).name.lower()

    def to_json(self) -> JSONObject:
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def create_response(self) -> Response:
        return create_json_response(self.to_json(), self.status)


def create_field_error(param: str, problem: str) -> RequestError:
    """Return the error with status 400 for the request field `param`."""
    return RequestError(400, f"`{param}` is invalid: {problem}", param)


def create_length_error(token_count: str, max_length: int, param: str | None = None) -> RequestError:
    """Return the error for a prompt that is empty, or has `max_length` tokens or more."""
    message = f"the prompt has {token_count} tokens, but must have 1 to {max_length - 1}"
    return RequestError(400, message, param, "context_length_exceeded")


def create_disconnect_error() -> RequestError:
    return RequestError(DISCONNECTED_STATUS, "the client has disconnected", code="disconnected")


def create_json_response(body: Mapping[str, object], status: int = 200) -> Response:
    """Unlike Starlette's `JSONResponse`, this accepts strings with lone surrogates."""
    return Response(json.dumps(body), status, media_type="application/json")
