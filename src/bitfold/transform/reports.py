"""What became of each weight of a model."""

import dataclasses
import functools
import math

from bitfold.formats.format import Format, weight_spelling
from bitfold.ops import fused as fused_ops
from bitfold.ops.matmul import kernel_for
from bitfold.printing import table


@dataclasses.dataclass(frozen=True)
class Weight:
    """One float array of the original model."""

    path: str
    shape: tuple[int, ...]
    format: Format | None  # None if it stayed float.
    bytes: int
    dtype: str
    axes: tuple[int, ...] = ()  # The axes that it is packed along.
    uses: tuple[str, ...] = ()  # Such as "matmul" or "lookup".
    note: str = ""  # Why it stayed float, or why a use misses the kernel.
    aliases: tuple[str, ...] = ()  # Other paths to the same array.
    # The root-mean-square error, relative: of its outputs if it was calibrated, else of its values.
    error: float | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Every weight's format, size and uses. It prints as a table.

    Attributes:
      weights: A row for each.
      fused: Each kind of kernel call that does several of the model's steps, with its count.
      fuse: The option of `quantize`.
    """

    weights: tuple[Weight, ...]
    fused: tuple[tuple[str, int], ...] = ()
    fuse: bool = True

    @property
    def weight_bytes(self) -> int:
        """The memory that all weights take, packed or not. Shared ones count once."""
        return sum(weight.bytes for weight in self.weights)

    @property
    def bits_per_weight(self) -> float:
        count = sum(math.prod(weight.shape) for weight in self.weights)
        return 8 * self.weight_bytes / max(count, 1)

    @property
    def errors(self) -> dict[str, float]:
        """The error of each weight that has one, by path."""
        return {weight.path: weight.error for weight in self.weights if weight.error is not None}

    def __repr__(self) -> str:
        rows = [("weight", "shape", "format", "axes", "bytes", "error", "uses", "note")]
        rows += map(_cells, self.weights)
        formats = [weight.format for weight in self.weights if weight.format]
        total = (
            f"{len(formats)} of {len(self.weights)} weights packed: "
            f"{self.weight_bytes:,} bytes, {self.bits_per_weight:.2f} bits a weight"
        )
        kernels = dict.fromkeys(
            f"{weight_spelling(f)}: {kernel_for(f)}" for f in dict.fromkeys(formats)
        )
        fused = [f"fused: {count} x {name}" for name, count in self.fused]
        if formats and not (self.fuse and fused_ops.has_kernels()):
            reason = "only the kernels do that" if self.fuse else "fuse=False"
            fused = [f"nothing is fused: {reason}"]
        return "\n".join([table(rows, "<<<<>><<"), total, *kernels, *fused])

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        # A report is static data of a jitted call, so it is hashed every time. Strings are left
        # out, since their hashes would not survive pickling.
        return hash(tuple((weight.shape, weight.bytes) for weight in self.weights))


def _cells(weight: Weight) -> tuple[str, str, str, str, str, str, str, str]:
    notes = [weight.note, *(f"also {alias}" for alias in weight.aliases)]
    return (
        weight.path,
        "x".join(map(str, weight.shape)),
        weight_spelling(weight.format) if weight.format else weight.dtype,
        ",".join(map(str, weight.axes)),
        f"{weight.bytes:,}",
        "" if weight.error is None else f"{weight.error:.1%}",
        ", ".join(weight.uses),
        "; ".join(filter(None, notes)),
    )
