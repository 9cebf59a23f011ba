"""Images to pixels, by a folder's preprocessor_config.json."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitfold.errors import InputError, UsageError
from bitfold.formats.memory import aligned
from bitfold.models.inputs.samples import invent_images, sample_images
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings
from bitfold.ops.backends.cpu import threads

# What transformers' image processors assume. 2 and 3 are Pillow's bilinear and bicubic filters.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "Bit": {
        "size": {"shortest_edge": 224},
        "resample": 3,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875},
}
# These name the processor or its output's type, or belong to a step that is turned off.
_HARMLESS = """
    _* *_type crop_pct crop_size data_format default_to_square do_convert_rgb image_mean image_std
    processor_class rescale_factor size
"""
_CALIBRATION_IMAGES = 64


@dataclasses.dataclass(frozen=True)
class ImagePreprocessor:
    size: tuple[int, int] | int | None  # the height and width to resize to, or the shorter side
    crop: tuple[int, int] | None
    resample: int
    scale: float
    mean: tuple[float, ...]  # for each channel
    deviation: tuple[float, ...]

    @classmethod
    def read(cls, side_files: Mapping[str, bytes], usual_kind: str, channels: int) -> Self:
        name = files.PREPROCESSOR
        if name not in side_files:
            raise FileNotFoundError(f"The model has no {name}. Copy it in from the original.")
        if channels not in (1, 3):
            raise InputError(f"Image files have 1 or 3 channels, not {channels}. Pass pixels.")
        values = files.parse_json(side_files[name], name)
        kind = values.get("image_processor_type") or values.get("feature_extractor_type")
        kind = re.split("ImageProcessor|FeatureExtractor", str(kind or usual_kind))[0]
        Settings({"image_processor_type": kind}, name).choice("image_processor_type", _DEFAULTS)
        given = {key: value for key, value in values.items() if value is not None}
        settings = Settings(_DEFAULTS[kind] | given, name)
        if (resample := settings.get("resample", int)) not in range(6):
            raise InputError(f"{name} has resample = {resample}. Give a Pillow filter, 0 to 5.")
        rescales = settings.get("do_rescale", bool, True)
        normalizes = settings.get("do_normalize", bool, True)
        preprocessor = cls(
            *_geometry(settings, kind),
            resample=resample,
            scale=settings.number("rescale_factor", 1 / 255) if rescales else 1.0,
            mean=_by_channel(settings, "image_mean", channels) if normalizes else (0.0,) * channels,
            deviation=_by_channel(settings, "image_std", channels) if normalizes else (1.0,),
        )
        settings.require("do_pad", False)
        settings.warn_of_unknown(_HARMLESS)
        return preprocessor

    def __call__(self, images: Sequence[Any]) -> np.ndarray:
        """Turns files, PIL images or uint8 arrays into float32 `[B, height, width, channels]`."""
        if isinstance(images, str) or not isinstance(images, Sized) or not len(images):
            raise UsageError('Expected a list of one or more images, such as ["cat.jpg"].')
        mode = "RGB" if len(self.mean) == 3 else "L"
        # A photograph takes longer to decode than to classify. A PIL image is not thread-safe.
        are_files = len(images) > 1 and all(isinstance(x, str | os.PathLike) for x in images)
        with ThreadPoolExecutor(threads() or 1) as pool:
            apply = pool.map if are_files else map
            arrays = list(apply(lambda image: self._fit(_open(image, mode)), images))
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"{files.PREPROCESSOR} leaves sizes unequal. Pass images of one size.")
        pixels = np.stack(arrays, out=aligned((len(arrays), *arrays[0].shape), np.float32))
        pixels *= np.float32(self.scale)
        pixels -= np.array(self.mean, np.float32)
        pixels /= np.array(self.deviation, np.float32)
        return pixels

    def calibration_batches(self, path: Path | None) -> Iterator[tuple[np.ndarray]]:
        limit = _CALIBRATION_IMAGES
        images = list(invent_images(limit) if path is None else sample_images(path, limit))
        size = 1 if len(images) % 2 else 2
        for start in range(0, len(images), size):
            yield (self(images[start : start + size]),)

    def _fit(self, image: Any) -> np.ndarray:
        if isinstance(self.size, int):
            sides = [self.size * side // min(image.size) for side in image.size]
            image = image.resize(sides, self.resample)
        elif self.size:
            image = image.resize(self.size[::-1], self.resample)
        if self.crop:
            height, width = self.crop
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.atleast_3d(np.asarray(image))


def _geometry(
    settings: Settings, kind: str
) -> tuple[tuple[int, int] | int | None, tuple[int, int] | None]:
    crop = settings.extent("crop_size") if settings.get("do_center_crop", bool, False) else None
    if not settings.get("do_resize", bool, True):
        return None, crop
    size = settings.values["size"]
    if isinstance(size, dict) and size.get("shortest_edge"):
        edges = Settings(size, settings.file)
        side = edges.size("shortest_edge")
        edges.refuse_unknown("")
    elif kind == "ConvNext" or (kind == "Bit" and isinstance(size, int)):
        side = settings.size("size")
    else:
        return settings.extent("size"), crop
    if kind != "ConvNext":
        return side, crop
    if side >= 384:
        return (side, side), crop
    return max(1, int(side / settings.number("crop_pct"))), crop or (side, side)


def _by_channel(settings: Settings, key: str, channels: int) -> tuple[float, ...]:
    given = settings.get(key, (int, float, list), 0.5)
    values = given if isinstance(given, list) else [given] * channels
    numbers = [v for v in values if isinstance(v, int | float) and (v or key == "image_mean")]
    if not len(values) == len(numbers) == channels:
        raise InputError(f"{settings.file} has {key} = {given}. Give it {channels} usable numbers.")
    return tuple(numbers)


def _open(image: Any, mode: str) -> Any:
    from PIL import Image, ImageOps  # Only images need it.

    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        return image.convert(mode)
    if not isinstance(image, str | os.PathLike):
        raise UsageError(
            f"Expected a file, a PIL image or a uint8 array, not {type(image).__name__}."
        )
    with open(image, "rb") as file:
        try:
            ImageOps.exif_transpose(opened := Image.open(file), in_place=True)
            opened.load()
            return opened if opened.mode == mode else opened.convert(mode)  # That would copy it.
        except (OSError, SyntaxError, Image.DecompressionBombError):
            raise InputError(f"{image} is damaged, huge or not an image. Leave it out.") from None
