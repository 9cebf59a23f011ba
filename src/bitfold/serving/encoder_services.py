"""The endpoints of text encoders: embeddings and reranking."""

import abc
import asyncio
import base64
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from bitfold import models
from bitfold.errors import InputError
from bitfold.models.encoders.batching import batch_shapes, run_batches
from bitfold.models.encoders.encoder import compile_for
from bitfold.models.encoders.reranking import Reranker
from bitfold.models.encoders.tasks import as_embedder
from bitfold.serving.encoding import json_response
from bitfold.serving.refusals import ApiError, queue_full
from bitfold.serving.schemas import EmbeddingQuery, RerankQuery

Rows = Sequence[np.ndarray]  # Encoded texts.

_QUERY_CHARACTERS_PER_TOKEN = 32


class EncoderService(abc.ABC):
    """Runs one request at a time, while up to `queue` others wait."""

    def __init__(
        self, model: models.TextEncoder, run: Callable[[Rows], np.ndarray], queue: int
    ) -> None:
        self._model, self._run, self._preprocess = model, run, model.preprocess
        self.context = self._preprocess.max_tokens
        self._places, self._load, self._turn = queue + 1, 0, asyncio.Lock()

    def warm_ups(self) -> list[Callable[[], object]]:
        """Returns a call that compiles each program that a request can need."""
        shapes = batch_shapes(self._preprocess)
        return [functools.partial(compile_for, self._model, shape) for shape in shapes]

    async def answer(self, query: Any, http: HttpRequest) -> Response:
        if self._load >= self._places:
            raise queue_full()
        self._load += 1
        try:
            rows = await run_in_threadpool(self._encode, query)
            async with self._turn:
                if await http.is_disconnected():
                    raise ApiError(400, "The client has disconnected.")
                outputs = await run_in_threadpool(self._run, rows)
        finally:
            self._load -= 1

        def respond() -> Response:
            usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, rows)))
            fields = self._fields(query, outputs)
            return json_response(fields | {"model": query.model, "usage": usage})

        return await run_in_threadpool(respond)

    @abc.abstractmethod
    def _encode(self, query: Any) -> Rows: ...

    @abc.abstractmethod
    def _fields(self, query: Any, outputs: np.ndarray) -> dict[str, Any]: ...


class EmbeddingService(EncoderService):
    def __init__(self, model: models.Model, queue: int) -> None:
        embedder = as_embedder(model)
        assert isinstance(embedder, models.TextEncoder)
        super().__init__(embedder, functools.partial(run_batches, embedder), queue)

    def _encode(self, query: EmbeddingQuery) -> Rows:
        """Refuses a text that `embed` would truncate, as OpenAI's API does."""
        texts, limit = [query.input] if isinstance(query.input, str) else query.input, self.context
        try:
            rows = [self._preprocess.encode(text, limit + 1) for text in texts]
        except InputError as error:
            raise ApiError(400, str(error), "input") from None
        if not all(texts):
            raise ApiError(400, f"Input {texts.index('')} is empty. Leave it out.", "input")
        if limit + 1 in (counts := [len(row) for row in rows]):
            index = counts.index(limit + 1)
            message = f"Input {index} is over the model's limit of {limit} tokens. Split it."
            raise ApiError(400, message, "input", "context_length_exceeded")
        return rows

    def _fields(self, query: EmbeddingQuery, outputs: np.ndarray) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": _written(vector, query)}
            for index, vector in enumerate(outputs)
        ]
        return {"object": "list", "data": data}


def _written(vector: np.ndarray, query: EmbeddingQuery) -> str | list[float]:
    if query.encoding_format == "float":
        return vector.tolist()
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class RerankService(EncoderService):
    def __init__(self, model: models.Model, queue: int) -> None:
        reranker = Reranker(model)
        super().__init__(reranker.model, reranker, queue)

    def _encode(self, query: RerankQuery) -> Rows:
        """Truncates a long pair, as Cohere and Jina do."""
        # The query is tokenized again for each document.
        if len(query.query) > (most := _QUERY_CHARACTERS_PER_TOKEN * self.context):
            message = f"The query is over {most} characters. Shorten it."
            raise ApiError(400, message, "query", "context_length_exceeded")
        if (query.max_tokens_per_doc or self.context) < self.context:
            message = f"max_tokens_per_doc under the model's {self.context} is not supported."
            raise ApiError(400, message, "max_tokens_per_doc", "unsupported_parameter")
        try:
            return [self._preprocess.encode((query.query, t), self.context) for t in query.texts]
        except InputError as error:
            raise ApiError(400, str(error)) from None

    def _fields(self, query: RerankQuery, outputs: np.ndarray) -> dict[str, Any]:
        texts, scores = query.texts, outputs.tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if query.return_documents else {})
            for index in np.argsort(-outputs, kind="stable")[: query.top_n].tolist()
        ]
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results}
