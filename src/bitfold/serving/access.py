"""Who may use the server: its address, its API key, and the web pages that may call it."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from bitfold.errors import InputError
from bitfold.serving.refusals import ApiError

_LOOPBACK_HOST = re.compile(r"(([\w-]+\.)*localhost\.?|127(\.\d+){3}|\[::1\])(:\d+)?", re.I)
_ORIGIN = re.compile(r"\*|[a-z][\w+.-]*://[^\s/*]+")


class Access:
    """Without a key only this machine's programs are served, unless the server `is_open`.

    `origins` are those of the web pages that may call it, or "*".
    """

    def __init__(
        self, api_key: str | None = None, origins: Sequence[str] = (), is_open: bool = False
    ) -> None:
        self._api_key, self._is_local = api_key, api_key is None and not is_open
        self._origins = [origin.lower().removesuffix("/") for origin in origins]
        if api_key == "":
            raise InputError("The API key is empty. Give one, or leave the option out.")
        if api_key and is_open:
            raise InputError("--open is for a server without an API key. Give only one of them.")
        for origin in self._origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(f"{origin!r} is no origin. Give one like http://localhost:3000.")

    def check_address(self, host: str) -> None:
        """Refuses to listen without a key where other machines could connect."""
        if self._is_local and not (host and _is_loopback(host)):
            raise InputError(
                f"Anyone who can reach {host or 'this machine'} could use this server. "
                "Set --api-key, or pass --open to allow that."
            )

    def guard(self, app: ASGIApp) -> ASGIApp:
        """Checks each request before `app` sees it. Preflights carry no key, so CORS is first."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal(scope["path"], Headers(scope=scope))
            await (refusal.response() if refusal else app)(scope, receive, send)

        return CORSMiddleware(
            guarded,
            allow_origins=self._origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
            if path == "/health" or (scheme.lower() == "bearer" and is_right):
                return None
            return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        # Any site that the user visits can reach loopback, and by DNS rebinding as its own origin.
        if self._is_local and not _LOOPBACK_HOST.fullmatch(headers.get("host", "localhost")):
            return ApiError(403, "A Host other than localhost needs --api-key or --open.")
        if "origin" in headers and not {headers["origin"], "*"} & set(self._origins):
            return ApiError(403, "A web page needs its origin named by --allow-origin.")
        return None


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except socket.gaierror as error:
        raise InputError(f"--host {host} is no address ({error.strerror}). Correct it.") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)
