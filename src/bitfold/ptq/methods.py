"""The ways of rounding weights with calibration data."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from bitfold.formats.format import Format

METHODS = ("rtn", "awq", "gptq")


@dataclasses.dataclass(frozen=True)
class Method:
    """What `rtn`, `awq` and `gptq` return, for the `method` of `quantize`. Make one with them."""

    name: str
    batches: Iterable[Any]
    masks: Iterable[Any] | None
    logits: bool
    shrinkage: float = 0.0  # Of the Hessians, toward the identity; see `Statistics.shrink`.
    is_ample: bool = False  # Skips the warning of few rows, as for a classifier's head.
    # By path, how many times more a weight's errors cost on real data than on these batches.
    emphasis: Mapping[str, float] = dataclasses.field(default_factory=dict)


def rtn(
    batches: Iterable[Any], *, masks: Iterable[Any] | None = None, logits: bool = False
) -> Method:
    """Rounds each weight to nearest, with scales that favour the inputs that matter.

    Takes the arguments of `gptq`.
    """
    return Method("rtn", batches, masks, logits)


def awq(
    batches: Iterable[Any], *, masks: Iterable[Any] | None = None, logits: bool = False
) -> Method:
    """As `rtn`, after enlarging the input channels that matter (Lin et al., 2023).

    A plain format becomes `/scaled`. Takes the arguments of `gptq`.
    """
    return Method("awq", batches, masks, logits)


def format_for(method: str, format: Format) -> Format:
    """Returns the format that the method of this name produces when it is asked for `format`."""
    needs_scales = method == "awq" and format.channels == "plain"
    return dataclasses.replace(format, channels="scaled") if needs_scales else format
