"""Warnings that point at the user's own line."""

import contextlib
import sys
import warnings
from pathlib import Path

import jax

_LIBRARIES = (f"{Path(__file__).parent}/", f"{Path(jax.__file__).parent}/", contextlib.__file__)


def warn(message: str) -> None:
    """Warns at the innermost frame that is neither bitfold's nor JAX's."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
