"""What a speech model is calibrated on: windows of sound, and the words that it hears in them."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bitfold.errors import InputError
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.inputs import audio
from bitfold.models.inputs.audio import RATE
from bitfold.models.inputs.samples import sample_files
from bitfold.models.speech import windows
from bitfold.models.speech.transcription import SLOTS, Transcriber

WINDOWS = 16
_TOKENS, _TEMPERATURE = 192, 0.8
_SHARES = 1, 1, 0.5, 0.2  # Of a window that has sound, in turn, since many recordings are short.
_MOST_FILES = 8 * WINDOWS
_SUFFIXES = ".aac .aif .aiff .flac .m4a .mka .mp3 .mp4 .oga .ogg .opus .wav .webm .wma"


def batches(
    model: EncoderDecoder, folder: Path | None
) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], np.ndarray]]:
    """Yields a call's arguments and the mask of its ids, for recordings or for invented speech.

    The model hears few words in the latter, so it samples, and writes on past the end.
    """
    transcriber = Transcriber(model, None if folder else "en")
    lengths = [int(transcriber.window_size * share) for share in np.resize(_SHARES, WINDOWS)]
    sounds = _joined(folder, lengths) if folder else map(babble, lengths, itertools.count())
    temperature, count = 0 if folder else _TEMPERATURE, min(_TOKENS, model.config.context)
    jobs = [transcriber.job(sound, temperature, seed) for seed, sound in enumerate(sounds)]
    for job in jobs:
        job.max_tokens = count - 1
    for _ in transcriber.engine(SLOTS, endless=not folder).run(jobs):
        pass
    for job in jobs:
        assert job.source is not None
        ids = np.resize(np.array(job.tokens(0, count), np.int32), (1, count))
        yield (ids, job.source[None]), np.arange(count)[None] < job.length


def emphasis(paths: Iterable[str]) -> dict[str, float]:
    """The decoder hardly listens to invented speech, so the encoder and cross-attention seem cheap.

    On real speech, any factor from 4 to 50 halves whisper-tiny's KL divergence.
    """
    return {path: 8.0 for path in paths if "encoder" in path}


def _joined(folder: Path, lengths: list[int]) -> Iterator[np.ndarray]:
    """Yields sounds of these lengths, which are equal shares of the folder's recordings."""
    paths = sample_files(folder, _MOST_FILES, _SUFFIXES.split(), "recordings", "WAV or MP3")
    share, parts = sum(lengths) // len(paths) + 1, []
    for path in paths:
        samples = audio.samples_of(path)
        parts.append(samples[max(len(samples) - share, 0) // 2 :][:share].copy())
    if windows.is_soundless(whole := np.concatenate(parts)):
        raise InputError(f"The recordings in {folder} are silent. Give some with speech.")
    for start, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        yield whole.take(range(start, start + length), mode="wrap")


def babble(length: int, seed: int) -> np.ndarray:
    """Returns sounds like syllables: a pitch or a hiss, through the resonances of a moving mouth.

    This is the source-filter model (Fant, "Acoustic theory of speech production", 1960).
    """
    from scipy import signal

    rng, transform = np.random.default_rng(seed), signal.ShortTimeFFT(np.hanning(512), 128, RATE)
    hertz, times = transform.f[:, None], transform.t(length)
    count = 20 * length // RATE + 2
    centers = np.cumsum(rng.uniform(0.05, 0.15, count))
    # Each sound is a vowel, a voiced consonant, a hiss, a closure or a pause.
    kinds = rng.choice(5, count, p=[0.42, 0.22, 0.18, 0.15, 0.03])
    kinds[np.convolve(kinds == 4, np.ones(5))[:count] > 0] = 4

    def track(values: np.ndarray, at: np.ndarray = times) -> np.ndarray:
        return np.interp(
            at, np.stack([centers - 0.02, centers + 0.02], 1).ravel(), values.repeat(2)
        )

    def resonance(center: np.ndarray, width: float) -> np.ndarray:
        return center**2 / np.hypot(center**2 - hertz**2, width * hertz)

    pitch = rng.uniform(90, 230) * np.exp(0.1 * rng.normal(size=count))
    pulses = np.diff(np.cumsum(track(pitch, np.arange(length + 1) / RATE) / RATE) // 1)
    first = np.where(kinds == 0, rng.uniform(300, 800, count), 270)
    formants = first, rng.uniform(800, 2300, count), rng.uniform(2300, 3100, count)
    mouth = np.prod([resonance(track(f), 120) for f in formants], axis=0) / np.hypot(1, hertz / 200)
    mouth *= resonance(np.array(3700), 250) * resonance(np.array(4800), 400)
    voice = transform.stft(pulses) * mouth * track(np.array([1, 0.4, 0, 0, 0])[kinds])
    band = np.exp(-(((hertz - track(rng.uniform(2500, 6500, count))) / 1500) ** 2))
    hiss = transform.stft(rng.normal(size=length)) * band * track(0.03 * (kinds == 2))
    sound = transform.istft(voice + hiss, k1=length)
    room = signal.lfilter([1], [1, -0.9], rng.normal(size=length)) * 10 ** rng.uniform(-3, -2)
    return ((sound / (sound.std() or 1) + room) * 10 ** rng.uniform(-1.7, -1)).astype(np.float32)
