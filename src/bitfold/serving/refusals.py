"""Failures of a request, with the status and the body that OpenAI's API gives them."""

import json
from typing import Any

from starlette.responses import Response

from bitfold.errors import BitfoldError
from bitfold.models.generation.constraints.masks import SchemaError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        error = {"message": message[:1000], "type": kind, "param": param, "code": code}
        self.body: dict[str, Any] = {"error": error}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Makes any other error a 500. Its text may hold paths or another client's data."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, SchemaError):  # A client would try again after a 500.
            return cls(400, str(error))
        cause = error if isinstance(error, BitfoldError) else "The server's log has the cause."
        return cls(500, f"The request failed ({type(error).__name__}). {cause}")

    def response(self) -> Response:
        # As ASCII, since the message may quote a string that is not valid Unicode.
        body = json.dumps(self.body)
        return Response(body, self.status, _HEADERS.get(self.status), "application/json")


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
