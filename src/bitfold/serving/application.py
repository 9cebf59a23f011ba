"""The routes of the API, and the server that listens for them."""

import functools
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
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
from bitfold.serving import responses
from bitfold.serving.access import Access
from bitfold.serving.encoder_services import EmbeddingService, RerankService
from bitfold.serving.refusals import ApiError
from bitfold.serving.response_schemas import STATELESS, ResponseQuery
from bitfold.serving.schemas import ChatQuery, EmbeddingQuery, Query, RerankQuery, TextQuery
from bitfold.serving.served_models import ServedModel, Service, generates_text
from bitfold.serving.speech_service import MAX_UPLOAD, SpeechQuery, SpeechService
from bitfold.serving.text_service import TextService
from bitfold.serving.worker import Worker

_MIN_BODY_LIMIT, _BODY_BYTES_PER_TOKEN = 1 << 20, 32
_SHUTDOWN_SECONDS = 5

# For each path: its request, the service that it needs, and what answers it with that service.
_Answer = Callable[[Any, Any, HttpRequest], Awaitable[Response]]
_ENDPOINTS: dict[str, tuple[type[Query], type[Service], _Answer]] = {
    "/v1/chat/completions": (ChatQuery, TextService, TextService.answer),
    "/v1/completions": (TextQuery, TextService, TextService.answer),
    "/v1/responses": (ResponseQuery, TextService, responses.answer),
    "/v1/embeddings": (EmbeddingQuery, EmbeddingService, EmbeddingService.answer),
    "/v1/rerank": (RerankQuery, RerankService, RerankService.answer),
    "/v2/rerank": (RerankQuery, RerankService, RerankService.answer),  # Cohere's newer clients.
}
_SPEECH_TASKS = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}


class Api:
    """Serves models under their names. `app` is its ASGI application.

    Each model has a `queue`. Each language model has `slots`, the `defaults`, and an equal share
    of `memory`.
    """

    def __init__(
        self,
        named: Mapping[str, models.Model],
        access: Access | None = None,
        slots: int = 16,
        queue: int = 64,
        memory: float = 4e9,
        **defaults: Any,
    ) -> None:
        share = memory / max(1, sum(map(generates_text, named.values())))
        self.access, self.models = access or Access(), dict[str, ServedModel]()
        try:
            for name, model in named.items():
                self.models[name] = ServedModel(name, model, slots, queue, share, defaults)
        except BaseException:
            self.close()
            raise
        context = max(each.context for each in self.models.values())
        self._body_limit = max(_MIN_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * context)
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{model:path}", self._describe_model),
            *(
                Route(path, functools.partial(self._answer, path), methods=["POST"])
                for path in _ENDPOINTS
            ),
            *(Route(path, self._listen, methods=["POST"]) for path in _SPEECH_TASKS),
            Route("/v1/responses/{rest:path}", _stateless, methods=["GET", "POST", "DELETE"]),
        ]
        errors = ApiError, HTTPException, ClientDisconnect, Exception
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refusal))
        self.app = self.access.guard(app)

    @property
    def workers(self) -> list[Worker]:
        services = (each.service(TextService) for each in self.models.values())
        return [service.worker for service in services if service]

    def warm_up(self, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Compiles every program that a request can need. It must precede the first request."""
        calls = [call for each in self.models.values() for call in each.warm_ups()]
        progress(0, len(calls))
        for done, call in enumerate(calls, 1):
            call()
            progress(done, len(calls))

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    async def _health(self, _: HttpRequest) -> Response:
        for worker in self.workers:
            worker.check()
        return JSONResponse({"status": "ok"})

    async def _list_models(self, _: HttpRequest) -> Response:
        data = [each.describe() for each in self.models.values()]
        return JSONResponse({"object": "list", "data": data})

    async def _describe_model(self, http: HttpRequest) -> Response:
        return JSONResponse(self._find(http.path_params["model"]).describe())

    async def _answer(self, path: str, http: HttpRequest) -> Response:
        schema, kind, answer = _ENDPOINTS[path]
        body = b"".join([chunk async for chunk in _body(http, self._body_limit)])
        query = await run_in_threadpool(schema.parse, body)
        return await answer(self._service(query.model, kind, path), query, http)

    async def _listen(self, http: HttpRequest) -> Response:
        listens = any(each.service(SpeechService) for each in self.models.values())
        body, path = _body(http, MAX_UPLOAD if listens else self._body_limit), http.scope["path"]
        async with SpeechQuery.read(http.headers, body) as query:
            service = self._service(query.model, SpeechService, path)
            return await service.answer(query, http, _SPEECH_TASKS[path])

    def _service(self, name: str, kind: type[Service], path: str) -> Any:
        if (service := self._find(name).service(kind)) is None:
            others = " or ".join(name for name, each in self.models.items() if each.service(kind))
            advice = f"Use {others}." if others else "This server has none."
            raise ApiError(400, f"{name} is not a model for {path}. {advice}", "model")
        return service

    def _find(self, name: str) -> ServedModel:
        if name not in self.models:
            message = f"This server has {', '.join(map(repr, self.models))}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]


async def _body(http: HttpRequest, limit: int) -> AsyncGenerator[bytes]:
    size, chunks = 0, http.stream()
    while max(size, int(http.headers.get("content-length", 0))) <= limit:
        if (chunk := await anext(chunks, None)) is None:
            return
        size += len(chunk)
        yield chunk
    raise ApiError(413, f"The body is over {limit} bytes.", code="body_too_large")


async def _stateless(http: HttpRequest) -> Response:
    raise ApiError(404, f"{http.method} {http.url.path} is not supported. {STATELESS}")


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
                log_config=None,  # Its own would close the process's log handlers.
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
