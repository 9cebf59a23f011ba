"""Whisper beside faster-whisper's int8: time and word error rate. Both decode English greedily."""

import csv
import functools
import sys
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import checkpoints, resources
from benchmarks.measure import Table, race, timed
from bitfold import models
from bitfold.models.inputs.audio import RATE, samples_of
from bitfold.ops.backends.cpu import threads

MODELS = "openai/whisper-tiny", "openai/whisper-base", "openai/whisper-small"
Transcribe = Callable[[np.ndarray], str]


class Recording(NamedTuple):
    samples: np.ndarray
    text: str


def compare(names: list[str], data: Path, work: Path, rounds: int) -> None:
    import faster_whisper

    columns = "Model", "Audio", "faster-whisper", "int8", "Default recipe", "Their speed-ups"
    errors = "Word errors, %: float32, faster-whisper, int8, default"
    table = Table("Transcription, seconds", *columns, errors, "MB: int8, default")
    clips = read_clips(data)
    for name in names:
        peer = faster_whisper.WhisperModel(
            checkpoints.for_ctranslate2(name, work), "cpu", cpu_threads=threads()
        )
        recipes = "int8", checkpoints.DEFAULT
        packed = [models.load(checkpoints.quantized(name, each, work)) for each in recipes]
        jobs = {
            f"{len(clips)} clips": (clips, peer),
            "10 minutes": ([joined(clips, 600)], faster_whisper.BatchedInferencePipeline(peer)),
        }
        for audio, (recordings, theirs) in jobs.items():
            original, *ours = (functools.partial(_ours, m) for m in (models.load(name), *packed))
            contenders = functools.partial(_theirs, theirs), *ours
            rates = {original: word_errors(original, recordings)}

            def run(
                transcribe: Transcribe, recordings: Any = recordings, rates: Any = rates
            ) -> None:
                rates[transcribe] = word_errors(transcribe, recordings)

            timers = {each: timed(functools.partial(run, each)) for each in contenders}
            times = list(race(timers, rounds).values())
            table.add(
                [
                    *(checkpoints.short_name(name), audio, *(f"{each:.1f}" for each in times)),
                    ", ".join(f"{times[0] / each:.2f}" for each in times[1:]),
                    ", ".join(f"{100 * rate:.1f}" for rate in rates.values()),
                    ", ".join(f"{model.weight_bytes / 1e6:.0f}" for model in packed),
                ]
            )


def memory(name: str, data: Path, work: Path) -> None:
    table = Table("`bitfold transcribe` in int8", "Minutes", "Peak MB", "Beyond the samples")
    folder, path = checkpoints.quantized(name, "int8", work), work / "recording.wav"
    for minutes in (1, 10, 60):  # The first run compiles.
        samples = joined(read_clips(data), 60 * minutes).samples
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((samples * (2**15 - 1)).astype("<i2").tobytes())
        command = [sys.executable, "-m", "bitfold.cli", "transcribe", str(folder), str(path)]
        peak = resources.peak_bytes(command)
        table.add([minutes, f"{peak / 1e6:.0f}", f"{(peak - samples.nbytes) / 1e6:.0f}"])


def read_clips(data: Path) -> list[Recording]:
    folder = data / "speech" / "librispeech"
    rows = csv.DictReader((folder / "transcripts.tsv").read_text().splitlines(), delimiter="\t")
    return [Recording(samples_of(folder / row["file"]), row["text"]) for row in rows]


def joined(clips: list[Recording], seconds: int) -> Recording:
    """Returns the clips one after another, shuffled anew each time that they run out."""
    rng, chosen = np.random.default_rng(0), list[Recording]()
    while sum(len(clip.samples) for clip in chosen) < seconds * RATE:
        if not len(chosen) % len(clips):
            order = rng.permutation(len(clips))
        chosen.append(clips[order[len(chosen) % len(clips)]])
    samples, texts = zip(*chosen, strict=True)
    return Recording(np.concatenate(samples), " ".join(texts))


def word_errors(transcribe: Transcribe, recordings: list[Recording]) -> float:
    """Returns the word error rate, after Whisper's own normalization of English."""
    import jiwer
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    normal = EnglishTextNormalizer({})
    heard = [normal(transcribe(each.samples)) for each in recordings]
    return jiwer.wer([normal(each.text) for each in recordings], heard)


def _ours(model: Any, samples: np.ndarray) -> str:
    return models.transcribe(model, samples, "en").text


def _theirs(model: Any, samples: np.ndarray) -> str:
    segments, _ = model.transcribe(samples, language="en", beam_size=1)
    return "".join(segment.text for segment in segments)
