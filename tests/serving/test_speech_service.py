"""Transcriptions, through OpenAI's own client."""

import openai
import pytest

from bitfold import models
from bitfold.models.speech import subtitles

from ..models.speech_checkpoints import speech, write_sound
from .servers import running


@pytest.fixture(scope="module")
def served(whisper):
    with running(whisper) as served:
        served.api.warm_up()
        yield served


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_sound(tmp_path_factory.mktemp("sound") / "sound.flac", speech(2.5))


def test_each_format_has_the_librarys_result(served, whisper, sound):
    create, expected = served.client.audio.transcriptions.create, models.transcribe(whisper, sound)
    assert create(model="tiny", file=sound, temperature=0).text == expected.text != ""
    for format in ("text", "srt", "vtt"):
        actual = create(model="tiny", file=sound, response_format=format)
        assert actual == subtitles.WRITERS[format](expected)
    whole = create(
        model="tiny",
        file=sound,
        response_format="verbose_json",
        timestamp_granularities=["segment"],
    )
    assert [models.Segment(s.start, s.end, s.text) for s in whole.segments] == expected.segments
    assert (whole.language, whole.duration) == (expected.language, 2.5)
    translated = served.client.audio.translations.create(model="tiny", file=sound).text
    assert translated == models.transcribe(whisper, sound, task="translate").text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": ("a.mp3", b"")}, "is empty"),
        ({"file": ("a.wav", b"Some text." * 99)}, "damaged, or no audio"),
        ({"language": "Klingon"}, "no language 'Klingon'"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"temperature": 3}, "temperature"),
        ({"stream": True}, "stream"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, sound, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        served.client.audio.transcriptions.create(**{"model": "tiny", "file": sound} | fields)


def test_other_bodies_and_paths_are_refused(served):
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=x"}
    assert served.ask(path, {})[0] == served.ask(path, "No form", form)[0] == 400
    assert served.ask(path, "", form | {"Content-Length": str(2**30)})[0] == 413
    status, body = served.ask("/v1/completions", {"prompt": "Hello"})
    assert status == 400 and "not a model for" in body["error"]["message"]
