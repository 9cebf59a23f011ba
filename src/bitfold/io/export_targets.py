"""Which packed weights the formats of other tools hold exactly, and what to do about the rest."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.format import Format, has_float_zeros, weight_spelling
from bitfold.formats.layout import BLOCK
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import check_dtypes
from bitfold.formats.strips import int8_strip, join_strips, split_strips

GGUF, COMPRESSED_TENSORS = TARGETS = "gguf", "compressed-tensors"
GGUF_TWINS = {
    "int4": "Q4_0",
    "int4/asym": "Q4_1",
    "int4/affine": "Q4_1",
    "int5": "Q5_0",
    "int5/affine": "Q5_1",
    "int8": "Q8_0",
    "nl4": "IQ4_NL",
    "mxfp4": "MXFP4",
}
_AFFINE, _Q6_K = {"int4/affine", "int5/affine"}, {"int6/g16"}  # K-quants open as these.


def widen_k_quants(target: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the weights, with int8 and a warning for the K-quants that `target` cannot hold."""
    formats = {n: weight_spelling(w.format) for n, w in weights.items() if isinstance(w, QArray)}
    present = set(formats.values())
    lacking = _Q6_K if target == GGUF else set()
    if target == COMPRESSED_TENSORS and present & _AFFINE:
        lacking = _AFFINE | _Q6_K  # vLLM joins a layer's matrices, so they need one format.
    widened = {name: as_int8(weights[name]) for name in formats if formats[name] in lacking}
    if widened:
        kinds = " or ".join(sorted(present & lacking))
        warn(f"The export has no {kinds}, so {len(widened)} of the weights go out in int8.")
    return {**weights, **widened}


def as_int8(w: QArray) -> QArray:
    strips = (int8_strip(strip.dequantize(np.float32)) for strip in split_strips(w))
    return join_strips(Format.parse("int8"), w.shape, strips)


def check_format(target: str, name: str, format: Format, in_features: int) -> None:
    """Refuses a format that `target` cannot hold for the matrix `name`."""
    group, title = format.group or in_features, "GGUF" if target == GGUF else target
    if target == GGUF:
        is_held, recipes = weight_spelling(format) in GGUF_TWINS, ", ".join(GGUF_TWINS)
    else:
        is_held = LEVEL_SETS[format.grid].table is None and format.channels == "plain"
        is_held &= not has_float_zeros(format)
        recipes = "int2 to int8, with any group size or /asym"
    if not is_held:
        raise InputError(
            f"{name} is {weight_spelling(format)}, which the {title} export cannot hold. "
            f"Quantize the float model with --target {target}, or with rtn or gptq and --to one "
            f"of {recipes}."
        )
    if format.fixed_bits:
        raise InputError(
            f"{name} has {format.activations} activations, whose step the {title} export cannot "
            'hold. Train with activations="int8".'
        )
    if in_features % group:
        remedy = f"--target {target} and no --to, which leaves it in float"
        if target != GGUF:
            fitting = math.gcd(in_features, group)
            remedy = f"--to {format.grid}/{'row' if fitting % BLOCK else f'g{fitting}'}"
        raise InputError(
            f"{name} has {in_features} inputs, and {title} needs whole groups of {group}. "
            f"Quantize the float model with {remedy}."
        )


def check_weight(target: str, name: str, w: QArray) -> None:
    """Refuses a packed weight that `target` cannot hold."""
    check_dtypes(w, name)
    if not 2 <= w.ndim <= (3 if target == GGUF else 2) or w.axes != (w.ndim - 2,):
        raise InputError(f"{name} must be a matrix packed along its inputs, not {w}.")
    check_format(target, name, w.format, w.depth)
    if target == GGUF and w.zeros is not None:
        offsets = np.asarray(w.scales, np.float32) * np.asarray(w.zeros)
        with np.errstate(over="ignore"):
            stored = offsets.astype(np.float16)
        # A float zero point is no more precise than its offset will be.
        if not (np.isfinite(stored) if has_float_zeros(w.format) else stored == offsets).all():
            raise InputError(
                f"{name} has scales whose offsets Q4_1 would round, as those that were tuned or "
                "imported do. Quantize the float model with --to int4/asym, or tune int4 or nl4."
            )


def as_rows(name: str, w: Any, dtype: type[np.floating]) -> np.ndarray:
    """Returns a float tensor with a row for each output, if `dtype` can hold it."""
    with np.errstate(over="ignore"):
        rows = (np.asarray(w).mT if w.ndim > 1 else np.asarray(w)).astype(dtype, order="C")
    if not np.isfinite(rows).all():
        raise InputError(
            f"{name} is not finite in F{8 * rows.itemsize}: it holds NaN, infinity or too large a "
            "value. Check the checkpoint."
        )
    return rows
