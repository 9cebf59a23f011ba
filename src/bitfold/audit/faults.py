"""Decides whether what a traced program does is a fault, and puts it into words."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bitfold.audit.findings import CONSTANT, NARROW_SUM, UNPACKED, WIDENED, Finding, Source
from bitfold.audit.origins import Origin

LONG_SUM = 256  # In bfloat16, 256 + 1 is 256.
_LARGE_CONSTANT = 256 << 10


class Widening(NamedTuple):
    """Where half precision became float32, and whether that was asked for with `astype`."""

    source: Source
    dtype: str
    by_hand: bool


class Faults:
    """Collects findings. A `key` tells occurrences apart, since a loop's body is walked twice."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Hashable], Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def widened(self, key: Hashable, cause: Widening, kind: str, wide: str, source: Source) -> None:
        product = f"this {kind}" if cause.source == source else f"the {kind} at {source}"
        message = (
            f"{cause.dtype} becomes {wide} here, so {product} runs in {wide}. Look for a {wide} "
            f"array, weight or NumPy scalar, or cast back to {cause.dtype}."
        )
        self._add(WIDENED, key, cause.source, message)

    def excuse_widened(self, key: Hashable) -> None:
        self._found.pop((WIDENED, key), None)

    def check_sum(
        self, key: Hashable, dtype: np.dtype, terms: int, source: Source, most: int = LONG_SUM
    ) -> None:
        if dtype.itemsize <= 2 and terms > most:
            wide = "int32" if jnp.issubdtype(dtype, jnp.integer) else "float32"
            message = f"{terms} terms are summed in {dtype.name}. Sum them in {wide}."
            self._add(NARROW_SUM, key, source, message)

    def check_unpacked(self, origin: Origin, aval: Any, source: Source) -> None:
        (matrix, whole), size = origin.sizes, math.prod(aval.shape)
        is_full = matrix and size and size % matrix == 0 and (size <= whole or not origin.is_qarray)
        if is_full and (is_wide(aval) or is_half(aval)):
            message = (
                f"the {origin.packed} weight {origin.name} is unpacked to {aval.dtype.name} in "
                "full, on every call. bitfold's kernels serve matmuls, lookups, and convolutions "
                "but for those with narrow groups."
            )
            self._add(UNPACKED, origin.name, source, message)

    def check_constant(self, array: Any, source: Source) -> None:
        size = math.prod(array.shape) * array.dtype.itemsize
        # Indices are made while tracing, as a convolution's are, and could not be passed in.
        if size >= _LARGE_CONSTANT and array.dtype != np.int32:
            message = (
                f"a constant {array.dtype.name}{list(array.shape)} of {size / 1e6:.1f} MB is baked "
                "into the program. Pass it as an argument, instead of closing over it."
            )
            self._add(CONSTANT, id(array), source, message)

    def _add(self, kind: str, key: Hashable, source: Source, message: str) -> None:
        self._found.setdefault((kind, key), Finding(kind, source, message))


def is_half(aval: Any) -> bool:
    return _dtype_name(aval) in ("bfloat16", "float16")


def is_wide(aval: Any) -> bool:
    return _dtype_name(aval) in ("float32", "float64")


def _dtype_name(aval: Any) -> str:
    return str(getattr(aval, "dtype", ""))  # Tokens have none.
