"""The routes of the API, and the server that listens for them."""

import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bitfold import models
from bitfold.errors import InputError
from bitfold.models.metadata import files
from bitfold.serving.access import Access
from bitfold.serving.refusals import ApiError
from bitfold.serving.schemas import ChatQuery, EmbeddingQuery, Query, TextQuery
from bitfold.serving.text_service import TextService
from bitfold.serving.vector_service import VectorService

_MIN_BODY_LIMIT, _BODY_BYTES_PER_TOKEN = 1 << 20, 32
_SHUTDOWN_SECONDS = 5


class Api:
    """Serves one model under `name`. `app` is its ASGI application."""

    def __init__(
        self,
        model: models.Model,
        name: str,
        access: Access | None = None,
        slots: int = 16,
        queue: int = 64,
        memory: float = 4e9,
        **defaults: Any,
    ) -> None:
        if not isinstance(model, models.LanguageModel | models.TextEncoder):
            raise InputError("This is an image model. Only text models can be served.")
        if isinstance(model, models.TextEncoder) and model.labels:
            raise InputError(
                "This is a classifier. Only models that embed or generate can be served."
            )
        self.name, self.access, self._created = name, access or Access(), int(time.time())
        self.text: TextService | None = None
        self.vectors: VectorService | None = None
        if isinstance(model, models.TextEncoder) or files.MODULES in model.side_files:
            self.vectors, self.context = VectorService(model, queue), model.config.context
        if isinstance(model, models.LanguageModel):
            self.text = TextService(model, slots, queue, memory, defaults)
            self.context = self.text.worker.engine.context
        self._body_limit = max(_MIN_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * self.context)
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{model:path}", self._model),
            Route("/v1/chat/completions", self._endpoint(ChatQuery, self.text), methods=["POST"]),
            Route("/v1/completions", self._endpoint(TextQuery, self.text), methods=["POST"]),
            Route("/v1/embeddings", self._endpoint(EmbeddingQuery, self.vectors), methods=["POST"]),
        ]
        errors = ApiError, HTTPException, ClientDisconnect, Exception
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refusal))
        self.app = self.access.guard(app)

    def warm_up(self, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Compiles every program that a request can need. It must precede the first request."""
        calls = self.text.worker.engine.warm_ups() if self.text else []
        calls += self.vectors.warm_ups() if self.vectors else []
        progress(0, len(calls))
        for done, call in enumerate(calls, 1):
            call()
            progress(done, len(calls))

    def close(self) -> None:
        if self.text:
            self.text.worker.close()

    async def _health(self, _: HttpRequest) -> Response:
        if self.text:
            self.text.worker.check()
        return JSONResponse({"status": "ok"})

    async def _models(self, _: HttpRequest) -> Response:
        return JSONResponse({"object": "list", "data": [self._described(self.name)]})

    async def _model(self, http: HttpRequest) -> Response:
        return JSONResponse(self._described(http.path_params["model"]))

    def _endpoint(
        self, schema: type[Query], service: Any
    ) -> Callable[[HttpRequest], Awaitable[Response]]:
        async def endpoint(http: HttpRequest) -> Response:
            if service is None:
                raise ApiError(400, f"{self.name} is not a model for {http.url.path}.", "model")
            query = await run_in_threadpool(schema.parse, await self._body(http))
            self._described(query.model)
            return await service.answer(query, http)

        return endpoint

    def _described(self, name: str) -> dict[str, Any]:
        if name != self.name:
            message = f"This server has the model {self.name!r}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return {"id": name, "object": "model", "created": self._created, "owned_by": "bitfold"}

    async def _body(self, http: HttpRequest) -> bytes:
        body, size = bytearray(), int(http.headers.get("content-length", 0))
        chunks = http.stream()
        while size <= self._body_limit:
            if (chunk := await anext(chunks, None)) is None:
                return bytes(body)
            body += chunk
            size = len(body)
        raise ApiError(413, f"The body is over {self._body_limit} bytes.", code="body_too_large")


async def _refusal(http: HttpRequest, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return ApiError.of(error).response()
    message = f"{error.detail}: {http.method} {http.url.path}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response


class Server(uvicorn.Server):
    """Listens from the moment that it is made. Port 0 is any free one."""

    def __init__(self, api: Api, host: str = "127.0.0.1", port: int = 0) -> None:
        super().__init__(
            uvicorn.Config(
                api.app,
                log_level="warning",
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
        )
        api.access.check_address(host)
        self._api, is_ipv6 = api, ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        self._socket = socket.create_server((host, port), family=family)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port, *_ = self._socket.getsockname()
        self.url = f"http://{f'[{address}]' if is_ipv6 else address}:{port}"

    def listen(self) -> None:
        """Serves until a signal comes, or `should_exit` is set."""
        with self._socket:
            self.run([self._socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await run_in_threadpool(self._api.close)  # Or uvicorn would wait for whole answers.
        await super().shutdown(sockets)
