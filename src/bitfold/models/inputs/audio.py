"""Recordings as mono samples at 16 kHz. PyAV decodes and resamples them."""

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from bitfold.errors import InputError, MissingPackageError, UsageError
from bitfold.io.paths import expanded

RATE = 16_000
MAX_HOURS = 24
# FFmpeg's names. Its playlists are left out, since they would open other files and addresses.
_CONTAINERS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_RATES = range(1_000, 768_001)
_MAX_CHANNELS = 8
_UNKNOWN_SIZE = 0x7FFF_0000  # A program that writes a WAV file to a pipe states this or more.
_MAX_JUNK = 2**13  # Bytes of an MP3 file: half a second at 128 kbit/s.
_PIECE = 2**16  # Samples that are resampled at once.


def samples_of(audio: Any, rate: int = RATE) -> np.ndarray:
    """Returns float32 samples for a path, or for samples `[n]` or `[n, channels]` at `rate`."""
    if isinstance(audio, str | os.PathLike):
        with expanded(audio).open("rb") as file:
            return decode(file, str(audio))
    x = np.asarray(audio)
    if x.dtype.kind != "f" and x.dtype != np.int16:
        raise UsageError(f"audio must be a path, or samples as floats or int16, not {x.dtype}.")
    if x.ndim not in (1, 2) or not x.size or x[0].size > _MAX_CHANNELS:
        raise InputError(f"Samples must be [n] or [n, channels], not {list(x.shape)}.")
    if not isinstance(rate, numbers.Integral) or rate not in _RATES:
        raise InputError(f"The rate must be a whole number of samples a second, not {rate}.")
    _check_length(len(x) / rate, MAX_HOURS, "The audio")
    x = x / np.float32(2**15) if x.dtype == np.int16 else x.astype(np.float32, copy=False)
    x = x.mean(axis=1) if x.ndim == 2 else x
    if not -256 < x.min() <= x.max() < 256:
        raise InputError("The samples hold NaN, or lie far outside -1 to 1. Scale them to that.")
    return x if rate == RATE else _resampled(_frames_of(x, int(rate)), MAX_HOURS, "The audio")


def decode(file: IO[bytes], name: str, hours: float = MAX_HOURS) -> np.ndarray:
    """Returns the samples of the first sound track of a file that lasts at most `hours`."""
    av = _av()
    _check_size(file, name)
    try:
        with av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no sound track.")
            stream = container.streams.audio[0]
            samples = _resampled(_decoded(container, stream), hours, name)
            declared = _declared_seconds(container, stream)
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{name} is damaged, or no audio ({error.strerror}). Give a file such as WAV, "
            "FLAC, MP3, M4A or Ogg."
        ) from None
    if (seconds := len(samples) / RATE) < declared - 0.5:
        raise InputError(f"{name} ends after {seconds:.1f} of its {declared:.1f} s. Copy it again.")
    if not samples.size or not np.isfinite([samples.min(), samples.max()]).all():
        raise InputError(f"{name} holds no samples, or some that are not finite.")
    return samples


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """An intact MP3 file may have tags or padding among its frames, which players skip."""
    junk = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except _av().InvalidDataError:
            if container.format.name != "mp3" or (junk := junk + packet.size) > _MAX_JUNK:
                raise


def _declared_seconds(container: Any, stream: Any) -> float:
    """Returns the length that a header states, or 0 where FFmpeg may have estimated it."""
    kind = container.format.name.split(",")[0]
    # FFmpeg skips an MP3's first samples only if it found LAME's header.
    is_stated = kind in ("flac", "mov") or (kind == "mp3" and stream.start_time)
    return float(stream.duration * stream.time_base) if is_stated and stream.duration else 0.0


def _check_size(file: IO[bytes], name: str) -> None:
    """FFmpeg reads a WAV file that was cut short as if it were whole."""
    if not file.seekable():
        return
    head, size = file.read(8), file.seek(0, os.SEEK_END)
    file.seek(0)
    if not size:
        raise InputError(f"{name} is empty. Give a recording.")
    stated = int.from_bytes(head[4:], "little")
    if head.startswith(b"RIFF") and size < stated < _UNKNOWN_SIZE:
        raise InputError(f"{name} ends after {size} of its {stated + 8} bytes. Copy it again.")


def _frames_of(samples: np.ndarray, rate: int) -> Iterator[Any]:
    for start in range(0, len(samples), _PIECE):
        piece = np.ascontiguousarray(samples[None, start : start + _PIECE])
        frame = _av().AudioFrame.from_ndarray(piece, "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _resampled(frames: Iterable[Any], hours: float, name: str) -> np.ndarray:
    """Channels are averaged here, since FFmpeg's mix of floats is louder than its input."""
    data = bytearray()  # It grows in place, where joining pieces would hold all twice.
    for _, alike in itertools.groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout)):
        resampler = _av().AudioResampler("flt", rate=RATE)
        for frame in itertools.chain(alike, [None]):
            for piece in resampler.resample(frame):
                data += piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1).data
            _check_length(len(data) / (4 * RATE), hours, name)
    return np.frombuffer(data, np.float32)


def _check_length(seconds: float, hours: float, name: str) -> None:
    if seconds > 3600 * hours:
        raise InputError(f"{name} is over the limit of {hours:g} hours. Split it.")


def _av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise MissingPackageError(
            'Audio files need PyAV. In bitfold\'s source folder, run pip install ".[audio]".'
        ) from None
    return av
