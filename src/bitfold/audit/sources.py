"""Finds the user's line among the Python frames that made an equation."""

import functools
import importlib.util
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from bitfold._compat.jaxprs import Frame
from bitfold.audit.findings import Source

UNKNOWN = Source("<unknown>", 0)
_OWN = Path(__file__).parents[1]
_FRAMEWORKS = "flax", "equinox", "haiku", "optax", "jaxtyping", "einops", "chex"
_MACHINERY, _LIBRARY, _USER = range(3)


def source_of(frames: Sequence[Frame]) -> Source:
    """Returns the innermost line of the user's, or else of a layer. Frames run outwards."""
    best = max(frames, key=lambda frame: _ownership(frame.file), default=None)
    return Source(best.file, best.line) if best else UNKNOWN


def is_in_own_op(frames: Sequence[Frame]) -> bool:
    """bitfold's operations choose their own types, and give back the one that they were given."""
    return any(frame.file.startswith(str(_OWN / "ops") + os.sep) for frame in frames)


@functools.cache
def _ownership(file: str) -> int:
    path = Path(file)
    if path.is_relative_to(_OWN):
        part = path.relative_to(_OWN).parts[0]
        return _LIBRARY if part in ("layers", "models", "nn", "qat", "vq") else _MACHINERY
    if file.startswith(tuple(map(_folder, _FRAMEWORKS))):
        is_layer = {"nn", "linen", "haiku"} & set(path.parts) and path.stem != "module"
        return _LIBRARY if is_layer else _MACHINERY
    is_python = path.is_relative_to(sysconfig.get_path("stdlib"))
    if file.startswith((_folder("jax"), "<frozen")) or (is_python and "-packages" not in file):
        return _MACHINERY
    return _USER


@functools.cache
def _folder(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else "\0"
