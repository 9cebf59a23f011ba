"""Failures of a request, with the status and the body that OpenAI's API gives them."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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
        """Blames the server for any error that is not one of these already."""
        if isinstance(error, ApiError):
            return error
        summary = str(error).strip().partition("\n")[0]
        return cls(500, f"The request failed ({type(error).__name__}: {summary})")


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
