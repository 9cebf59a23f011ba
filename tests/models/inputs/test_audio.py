"""Sound files as people save them give the same samples, and damaged ones a clear error."""

import io
import sys

import numpy as np
import pytest

from bitfold.errors import InputError, MissingPackageError, UsageError
from bitfold.models.inputs.audio import decode, samples_of

from ..speech_checkpoints import RATE, write_sound


def chord(rate, seconds=3):
    t = np.arange(rate * seconds) / rate
    return 0.2 * (np.sin(2 * np.pi * 300 * t) + np.sin(2 * np.pi * (700 + 90 * t) * t))


@pytest.mark.parametrize(
    ("name", "rate", "codec"),
    [
        ("a.wav", 16_000, None),
        ("a.wav", 44_100, "pcm_s24le"),
        ("a.wav", 8_000, "pcm_mulaw"),
        ("a: é.flac", 44_100, None),
        ("a.mp3", 48_000, None),
        ("a.m4a", 44_100, None),
        ("a.ogg", 48_000, None),
    ],
)
@pytest.mark.parametrize("gains", [1, [0.5, 1.5]])
def test_any_file_gives_the_same_samples(tmp_path, name, rate, codec, gains):
    path = write_sound(tmp_path / name, np.multiply.outer(chord(rate), gains), rate, codec)
    misnamed = path.rename(path.with_suffix(".flac" if name.endswith("wav") else ".wav"))
    actual, expected = samples_of(misnamed), chord(RATE)
    assert actual.dtype == np.float32 and 0 <= len(actual) - len(expected) < RATE / 20
    assert np.std(actual[: len(expected)] - expected) < 0.1 * np.std(expected)


@pytest.mark.parametrize(("name", "codec"), [("a.mpg", "mp2"), ("a.flv", "aac"), ("a.ac3", "ac3")])
def test_the_containers_of_older_videos_are_read(tmp_path, name, codec):
    samples = samples_of(write_sound(tmp_path / name, chord(44_100), 44_100, codec))
    assert len(samples) == pytest.approx(3 * RATE, rel=0.02)
    assert samples.std() == pytest.approx(chord(RATE).std(), rel=0.05)


def test_arrays_of_any_rate_and_type_give_the_same_samples():
    stereo = np.multiply.outer(chord(44_100), [0.5, 1.5])
    for x in (stereo, (stereo * 2**15).astype(np.int16), stereo.mean(axis=1).tolist()):
        assert np.std(samples_of(x, 44_100) - chord(RATE)) < 0.002


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".m4a"])
@pytest.mark.parametrize("share", [0, 0.0005, 0.5])
def test_a_file_that_was_cut_short_is_refused(tmp_path, suffix, share):
    path = write_sound(tmp_path / f"cut{suffix}", chord(RATE))
    path.write_bytes((data := path.read_bytes())[: int(share * len(data))])
    with pytest.raises(
        InputError, match=rf"cut\{suffix} (is empty|is damaged|ends after|holds no)"
    ):
        samples_of(path)


def test_an_mp3_may_hold_a_little_that_is_no_sound(tmp_path):
    data = write_sound(tmp_path / "a.mp3", chord(48_000), 48_000).read_bytes()
    for more, seconds in (bytes(2000), 3), (b"LYRICSBEGIN la la LYRICS200", 3), (data, 6):
        assert len(decode(io.BytesIO(data + more), "It")) / RATE == pytest.approx(seconds, abs=0.1)
    with pytest.raises(InputError, match="is damaged"):
        decode(io.BytesIO(data + bytes(len(data))), "It")


def test_a_wav_from_a_pipe_needs_no_length(tmp_path):
    data = bytearray(write_sound(tmp_path / "a.wav", chord(RATE)).read_bytes())
    for unknown in (b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f", bytes(4)):
        data[data.index(b"data") + 4 : data.index(b"data") + 8] = unknown
        assert len(decode(io.BytesIO(data), "It")) == 3 * RATE


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sound(tmp_path / "private.wav", chord(RATE))
    (path := tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(InputError, match="no audio"):
        samples_of(path)


def test_what_is_no_audio_is_named(tmp_path, monkeypatch):
    path = write_sound(tmp_path / "a.wav", chord(RATE))
    with pytest.raises(InputError, match=r"over the limit of 0\.0005 hours"):
        decode(io.BytesIO(path.read_bytes()), "It", hours=0.0005)
    for x, message in (
        (np.zeros((2, 99)), "channels"),
        ([], r"\[0\]"),
        ([np.nan], "NaN"),
        ([9e3], "-1"),
    ):
        with pytest.raises(InputError, match=message):
            samples_of(x)
    with pytest.raises(UsageError, match="a path, or samples"):
        samples_of(b"RIFF")
    with pytest.raises(FileNotFoundError):
        samples_of(tmp_path / "none.wav")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingPackageError, match=r"\[audio\]"):
        samples_of(path)
