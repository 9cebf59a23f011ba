"""The endpoints of a speech model: transcriptions and translations."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from bitfold import models
from bitfold.errors import InputError
from bitfold.models.inputs import audio
from bitfold.models.speech.subtitles import WRITERS
from bitfold.models.speech.transcription import Transcriber
from bitfold.serving.encoding import json_response
from bitfold.serving.refusals import ApiError, queue_full
from bitfold.serving.schemas import Query

MAX_UPLOAD, _MAX_HOURS = 256 << 20, 4
_AT_ONCE = 2  # Recordings in memory. They take turns, so that a long one holds up no other.
_MAX_FIELDS, _MAX_FIELD_BYTES = 16, 1 << 16


class SpeechQuery(Query):
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(strict=False, ge=0, le=1)] = 0.0
    timestamp_granularities: Literal["segment"] = "segment"
    stream: Literal["false"] = "false"
    _file: UploadFile = pydantic.PrivateAttr()

    @classmethod
    @contextlib.asynccontextmanager
    async def read(cls, headers: Headers, body: AsyncGenerator[bytes]) -> AsyncGenerator[Self]:
        """A large file waits in a temporary one, until the block ends."""
        if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(400, "The body must be multipart/form-data, with a file and a model.")
        parser = MultiPartParser(
            headers, body, max_files=1, max_fields=_MAX_FIELDS, max_part_size=_MAX_FIELD_BYTES
        )
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise ApiError(400, f"The body is no valid form ({error}).") from None
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise ApiError(400, "The form has no uploaded file named file.", "file")
            fields = [(k.removesuffix("[]"), v) for k, v in form.multi_items() if v is not file]
            # Of a repeated field the last counts, and "word" must not hide behind "segment".
            query = cls.parse(json.dumps(dict(sorted(fields))).encode())
            query._file = file
            yield query
        finally:
            await form.close()


class SpeechService:
    """Up to `queue` requests wait for those that run."""

    def __init__(self, model: models.EncoderDecoder, queue: int) -> None:
        self._model, self.context = model, model.config.context
        self._places, self._load = queue + _AT_ONCE, 0
        self._room, self._turn = asyncio.Semaphore(_AT_ONCE), asyncio.Lock()
        self._usual = Transcriber(model)

    def warm_ups(self) -> list[Callable[[], object]]:
        return [self._usual.warm_up]

    async def answer(self, query: SpeechQuery, http: HttpRequest, task: str) -> Response:
        if self._load >= self._places:
            raise queue_full()
        self._load += 1
        try:
            async with self._room:
                result = await self._transcribe(query, http, task)
        except InputError as error:
            raise ApiError(400, str(error)) from None
        finally:
            self._load -= 1
        return await run_in_threadpool(_response, result, query.response_format, task)

    async def _transcribe(
        self, query: SpeechQuery, http: HttpRequest, task: str
    ) -> models.Transcription:
        transcriber = await run_in_threadpool(
            Transcriber, self._model, query.language, task, prompt=query.prompt
        )
        samples = await run_in_threadpool(audio.decode, query._file.file, "The file", _MAX_HOURS)
        steps = transcriber.steps(samples, query.temperature)
        while not await http.is_disconnected():
            async with self._turn:
                if await run_in_threadpool(next, steps, None) is None:
                    return await run_in_threadpool(transcriber.result)
        raise ApiError(400, "The client has disconnected.")


def _response(result: models.Transcription, format: str, task: str) -> Response:
    if format == "json":
        return json_response({"text": result.text})
    if format != "verbose_json":
        return PlainTextResponse(WRITERS[format](result))
    fields = dataclasses.asdict(result)
    segments = [{"id": index} | each for index, each in enumerate(fields["segments"])]
    return json_response(fields | {"task": task, "segments": segments})
