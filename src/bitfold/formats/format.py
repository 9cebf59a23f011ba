"""How a weight is stored, and how the activations that it multiplies are rounded."""

import dataclasses
import re
from typing import Any, Literal

import numpy as np

from bitfold.errors import InputError, UsageError
from bitfold.formats.levels import LEVEL_SETS

_FIXED_BITS = {f"int{bits}": bits for bits in range(2, 8)} | {"int8/fixed": 8}
_ACTIVATIONS = ("auto", "float", "half", "int8", "int8/row", *_FIXED_BITS)
CHANNELS = ("plain", "scaled", "rotated")  # In the order of `Channels` in kernels/operands.h.
_ACTIVATIONS_SUFFIX = "/activations="
_ZERO_POINTS: dict[str, Any] = {"asym": True, "affine": "float"}  # By their suffix.
_DEFAULT: Any = ...


@dataclasses.dataclass(frozen=True)
class Format:
    """A weight is `scale * level`, with one scale for each group along the contracted axes.

    Attributes:
      grid: names the levels: "int2" to "int8", "ternary", "nl4", "bell4", "nf4", "mxfp4",
        "nvfp4", "fp8", or "trellis2" to "trellis5".
      group: how many weights share a scale, or None for all that feed one output. It is 32 by
        default, and always 16 for nvfp4.
      zero_point: each group also stores which code means zero (int2 to int8 only). With "float",
        that is a float16 which may lie between codes, or beyond them.
      activations: "float" leaves them alone, "half" rounds float32 to bfloat16, "int8" rounds them
        with a scale for every 32, and "int8/row" with one for the row. "auto" is the back end's
        fastest mode. "int2" to "int7" and "int8/fixed" round them with one static scale for the
        matrix, which `trainable` learns.
      channels: "scaled" keeps a scale for each input channel, and "rotated" also mixes each block
        of 64 with a Hadamard transform. The kernels do the same to the activations.
    """

    grid: str = "int4"
    group: int | None = _DEFAULT
    zero_point: bool | Literal["float"] = False
    activations: str = "auto"
    channels: str = "plain"

    def __post_init__(self) -> None:
        if self.grid not in LEVEL_SETS:
            raise InputError(f"Unknown format {self.grid!r}. Use one of {', '.join(LEVEL_SETS)}.")
        level_set = LEVEL_SETS[self.grid]
        if self.group is _DEFAULT:
            object.__setattr__(self, "group", level_set.group)
        if self.group is not None and (type(self.group) is not int or self.group < 1):
            raise InputError(f"A group size must be a positive integer, not {self.group!r}.")
        if level_set.has_matrix_scale and self.group != level_set.group:
            raise InputError(
                f"The group size of {self.grid} is {level_set.group}. Give it no other."
            )
        if isinstance(self.zero_point, str) and self.zero_point != "float":
            raise InputError(f"zero_point is True, False or 'float', not {self.zero_point!r}.")
        if self.zero_point and (level_set.table or level_set.first_code):
            raise InputError(f"{self.grid} has no zero point. Use one of int2 to int8.")
        if self.activations not in _ACTIVATIONS:
            raise InputError(
                f"Unknown activations {self.activations!r}. Use one of {', '.join(_ACTIVATIONS)}."
            )
        if self.channels not in CHANNELS:
            raise InputError(f"Unknown channels {self.channels!r}. Use {', '.join(CHANNELS)}.")
        if self.fixed_bits and self.channels != "plain":
            raise InputError(
                f"{self.activations} activations cannot be {self.channels}. Use int8 activations, "
                f"or a format that is not {self.channels}."
            )

    @classmethod
    def parse(cls, format: "str | Format", activations: str | None = None) -> "Format":
        """Parses a string such as "int4", "int4/g128", "int8/row" or "int3/asym/rotated".

        It may end with the activations, as in "int4/activations=float". `str` is the inverse.
        """
        if isinstance(format, str):
            format = cls(**_fields(format))
        if not isinstance(format, Format):
            raise UsageError(f"A format is a string such as 'int4' or a Format, not {format!r}.")
        if activations is None:
            return format
        return dataclasses.replace(format, activations=activations)

    @property
    def bits(self) -> int:
        return LEVEL_SETS[self.grid].bits

    @property
    def fixed_bits(self) -> int | None:
        """The bits of the activations, if they are rounded with a stored step."""
        return _FIXED_BITS.get(self.activations)

    def __str__(self) -> str:
        activations = "" if self.activations == "auto" else _ACTIVATIONS_SUFFIX + self.activations
        return weight_spelling(self) + activations


def group_size(format: Format, depth: int) -> int:
    """Returns how many of a column's `depth` weights share a scale; the last group may be short."""
    return min(format.group or depth, depth)


def has_float_zeros(format: Format) -> bool:
    return format.zero_point == "float"


def zero_dtype(format: Format) -> np.dtype:
    return np.dtype(np.float16 if has_float_zeros(format) else np.uint8)


def fixed_activations(bits: int) -> str:
    """Returns the `activations` setting that rounds to `bits` bits with a stored step."""
    return next(name for name, width in _FIXED_BITS.items() if width == bits)


def lowest_codes(bits: int) -> range:
    """Returns the valid lowest codes of fixed activations: the range holds 0, and fits int8."""
    return range(max(-128, 1 - 2**bits), min(0, 128 - 2**bits) + 1)


def weight_spelling(format: Format) -> str:
    """Returns the format's string without its `/activations=` suffix."""
    group = {LEVEL_SETS[format.grid].group: "", None: "/row"}.get(format.group, f"/g{format.group}")
    channels = "" if format.channels == "plain" else f"/{format.channels}"
    zero_point = "/affine" if has_float_zeros(format) else "/asym" if format.zero_point else ""
    return f"{format.grid}{group}{zero_point}{channels}"


def refuse_fixed_activations(format: Format) -> None:
    if format.fixed_bits:
        raise InputError(
            f"{format.activations} activations need a step. Get it with bitfold.trainable(), and "
            "then call quantize() on that."
        )


def _fields(spelling: str) -> dict[str, Any]:
    weights, has_activations, activations = spelling.strip().lower().partition(_ACTIVATIONS_SUFFIX)
    grid, *suffixes = weights.split("/")
    fields: dict[str, Any] = {
        "grid": grid,
        "activations": activations if has_activations else "auto",
    }
    for suffix in suffixes:
        if suffix in _ZERO_POINTS and "zero_point" not in fields:
            fields["zero_point"] = _ZERO_POINTS[suffix]
        elif suffix in CHANNELS[1:] and "channels" not in fields:
            fields["channels"] = suffix
        elif re.fullmatch(r"row|g[0-9]{1,9}", suffix) and "group" not in fields:
            fields["group"] = None if suffix == "row" else int(suffix[1:])
        else:
            raise InputError(
                f"Unknown format {spelling!r}. After its name may come one group size "
                "(/g128 or /row), /asym or /affine, /scaled or /rotated, and last /activations=."
            )
    return fields
