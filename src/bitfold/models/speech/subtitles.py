"""A transcription as the text of a file."""

import dataclasses
import html
import json
from collections.abc import Callable

from bitfold.models.speech.transcription import Segment, Transcription


def as_text(transcription: Transcription) -> str:
    return f"{transcription.text}\n"


def as_json(transcription: Transcription) -> str:
    return json.dumps(dataclasses.asdict(transcription), ensure_ascii=False) + "\n"


def as_srt(transcription: Transcription) -> str:
    """SRT has no escapes, so what would read as an arrow or a tag gets look-alike characters."""
    harmless = str.maketrans("<>{}", "\u2039\u203a()")
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).translate(harmless)}\n\n"
        for number, segment in enumerate(transcription.segments, 1)
    )


def as_vtt(transcription: Transcription) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"
        for segment in transcription.segments
    )


WRITERS: dict[str, Callable[[Transcription], str]] = {
    "text": as_text,
    "json": as_json,
    "srt": as_srt,
    "vtt": as_vtt,
}


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())  # A blank line would end the cue.


def _times(segment: Segment, point: str) -> str:
    def clock(time: float) -> str:
        seconds, thousandths = divmod(round(1000 * time), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
