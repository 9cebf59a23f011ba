"""Writes the JSON of responses. It can be large, so these are called off the event loop."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response, StreamingResponse

_QUIET_SECONDS = 10


def to_json(value: Any) -> str:
    """`json.dumps` would hold the GIL throughout, and so block the event loop from any thread."""
    return "".join(json.JSONEncoder(separators=(",", ":")).iterencode(value))


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(_kept_alive(events), headers=headers, media_type="text/event-stream")


async def _kept_alive(events: AsyncIterator[str]) -> AsyncIterator[str]:
    """Adds comments while a long prompt is read or a long call written, lest a client time out."""

    async def following() -> str | None:
        return await anext(events, None)

    while True:
        awaited = asyncio.create_task(following())
        try:
            while not (await asyncio.wait([awaited], timeout=_QUIET_SECONDS))[0]:
                yield ": keep-alive\n\n"
        finally:
            awaited.cancel()
        if (event := awaited.result()) is None:
            return
        yield event
