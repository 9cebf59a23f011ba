"""Texts and images to calibrate on: the user's own, or synthetic ones from a seed."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from bitfold.errors import InputError
from bitfold.models.inputs import text_files
from bitfold.models.inputs.tokenizer import Tokenizer

T = TypeVar("T")

_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SIDE, _LEAVES = 256, 400


def spread(items: Iterable[T], limit: int) -> list[T]:
    """Returns at most `limit` of the items, at even steps, without holding many more."""
    kept: list[T] = []
    stride = 1
    for index, item in enumerate(items):
        if index % stride == 0:
            kept.append(item)
            if len(kept) > 8 * limit:
                kept, stride = kept[::2], 2 * stride
    count = min(limit, len(kept))
    return [kept[(2 * i + 1) * len(kept) // (2 * count)] for i in range(count)]


def sample_lines(path: Path, limit: int) -> list[str]:
    """Returns at most `limit` of the lines of text in a file that are not blank."""
    lines = (line.strip() for text in text_files.read_texts(path) for line in text.split("\n"))
    if found := spread(filter(None, lines), limit):
        return found
    raise InputError(f"{path} is empty. Give a file with text in it.")


def sample_images(folder: Path, limit: int) -> list[Path]:
    return sample_files(folder, limit, _IMAGE_SUFFIXES, "images", "JPEG or PNG")


def sample_files(
    folder: Path, limit: int, suffixes: Collection[str], kind: str, examples: str
) -> list[Path]:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Give a folder of {kind}.")
    found = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in suffixes)
    if paths := spread(sorted(filter(Path.is_file, found)), limit):
        return paths
    raise InputError(f"{folder} holds no {kind}. Give a folder of {examples} files.")


def invent_texts(tokenizer: Tokenizer, count: int) -> list[str]:
    """Draws words by Zipf's law, since a vocabulary lists its commonest ones first."""
    spellings = (tokenizer.decode([id]).strip() for id in range(tokenizer.size))
    words = [word for word in spellings if word.isalpha() and len(word) > 1] or ["a"]
    odds = 1 / (np.arange(len(words)) + 3)
    rng = np.random.default_rng(0)
    ends = rng.integers(4, 30, count).cumsum()
    drawn = rng.choice(words, ends[-1], p=odds / odds.sum())
    drawn = np.char.add(drawn, rng.choice(["", ",", " a"], len(drawn), p=[0.92, 0.05, 0.03]))
    return [" ".join(text).capitalize() + "." for text in np.split(drawn, ends[:-1])]


def invent_images(count: int) -> Iterator[np.ndarray]:
    """Yields uint8 images of textured discs that hide one another.

    These "dead leaves" have the edges and the 1/f spectrum of photographs (Lee, Mumford and Huang,
    "Occlusion models for natural images", 2001).
    """
    rng = np.random.default_rng(0)
    rows, columns = np.ogrid[:_SIDE, :_SIDE]
    frequency = np.hypot(np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE))
    frequency[0, 0] = np.inf
    tint = np.array([[1, 1, 1], [0.4, 0, -0.4], [-0.15, 0.3, -0.15]])  # Brightness varies most.
    for _ in range(count):
        leaf = np.zeros((_SIDE, _SIDE), np.int32)
        radii = np.sort(3 * 10 ** rng.random() / rng.random(_LEAVES) ** 0.6)[::-1]
        for i, (y, x) in enumerate(_SIDE * rng.random((_LEAVES, 2))):
            leaf[(rows - y) ** 2 < radii[i] ** 2 - (columns - x) ** 2] = i
        noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(3, _SIDE, _SIDE))) / frequency)
        colours = rng.uniform(0.08, 0.22) * rng.normal(size=(_LEAVES, 3))[leaf]
        colours += rng.uniform(0.05, 0.18) * np.moveaxis(noise, 0, -1) / noise.std()
        image = 0.45 + (colours + 0.1 * rng.normal(size=3)) @ tint
        yield (255 * image.clip(0, 1)).astype(np.uint8)
