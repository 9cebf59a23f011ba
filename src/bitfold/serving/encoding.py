"""Writes the JSON of responses. It can be large, so these are called off the event loop."""

import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response, StreamingResponse


def to_json(value: Any) -> str:
    """`json.dumps` would hold the GIL throughout, and so block the event loop from any thread."""
    return "".join(json.JSONEncoder(separators=(",", ":")).iterencode(value))


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
