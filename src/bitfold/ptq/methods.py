"""The ways of rounding weights with calibration data."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from bitfold.formats import Format

METHODS = ("rtn", "awq", "gptq")


@dataclasses.dataclass(frozen=True)
class Method:
    """What `rtn`, `awq` and `gptq` return, for the `method` of `quantize`."""

    name: str
    batches: Iterable[Any]
    masks: Iterable[Any] | None
    logits: bool
    doubt: float = 0.0  # That the batches are like real inputs; see `Statistics.even_out`.
    is_ample: bool = False  # There are enough samples, though a head sees one row for each.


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


def gptq(
    batches: Iterable[Any], *, masks: Iterable[Any] | None = None, logits: bool = False
) -> Method:
    """Rounds weights in turn, and lets the later ones make up for the errors of the earlier.

    This is GPTQ (Frantar et al., 2022), with the output side of YAQA (Tseng et al., 2025).

    Args:
        batches: Inputs like the example: each a tuple of positional arguments, or the only one.
            If the example has only keywords, each is a dict of them. They are read once.
        masks: For each batch, booleans that are false at padding. Their shape is how the shapes of
            the padded inputs and outputs begin, such as `[batch, time]`.
        logits: The outputs are logits along their last axis, so keep their KL divergence low
            rather than their squared error.
    """
    return Method("gptq", batches, masks, logits)


def format_for(method: str, format: Format) -> Format:
    """Returns the format that the method of this name produces when it is asked for `format`."""
    needs_gains = method == "awq" and format.channels == "plain"
    return dataclasses.replace(format, channels="scaled") if needs_gains else format
