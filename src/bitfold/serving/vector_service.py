"""The endpoint of a model that embeds texts."""

import asyncio
import base64
import functools
from collections.abc import Callable

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from bitfold import models
from bitfold.errors import InputError
from bitfold.models.encoders.encoder import compile_for
from bitfold.models.encoders.fixed_shapes import FixedShapes
from bitfold.models.encoders.tasks import as_embedder
from bitfold.serving.encoding import json_response
from bitfold.serving.refusals import ApiError, queue_full
from bitfold.serving.schemas import EmbeddingQuery


class VectorService:
    """Runs one request at a time, while up to `queue` others wait."""

    def __init__(self, model: models.TextEncoder | models.LanguageModel, queue: int) -> None:
        embedder = as_embedder(model)
        assert isinstance(embedder, models.TextEncoder)
        self._model, self._preprocess = embedder, embedder.preprocess
        self._embed = FixedShapes(embedder)
        self._places, self._load, self._turn = queue + 1, 0, asyncio.Lock()

    def warm_ups(self) -> list[Callable[[], object]]:
        """Returns a call that compiles each program that a request can need."""
        return [functools.partial(compile_for, self._model, shape) for shape in self._embed.shapes]

    async def answer(self, query: EmbeddingQuery, http: HttpRequest) -> Response:
        if self._load >= self._places:
            raise queue_full()
        texts = [query.input] if isinstance(query.input, str) else query.input
        self._load += 1
        try:
            rows = await run_in_threadpool(self._encode, texts)
            async with self._turn:
                if await http.is_disconnected():
                    raise ApiError(400, "The client has disconnected.")
                vectors = await run_in_threadpool(self._embed, rows)
        finally:
            self._load -= 1
        return await run_in_threadpool(_response, query, vectors, sum(map(len, rows)))

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        """Refuses a text that `embed` would truncate, as OpenAI's API does."""
        limit = self._preprocess.max_tokens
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


def _response(query: EmbeddingQuery, vectors: np.ndarray, tokens: int) -> Response:
    data = [
        {"object": "embedding", "index": index, "embedding": _written(vector, query)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": query.model, "usage": usage})


def _written(vector: np.ndarray, query: EmbeddingQuery) -> str | list[float]:
    if query.encoding_format == "float":
        return vector.tolist()
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
