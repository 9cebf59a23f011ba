"""What an audit says."""

import collections
import dataclasses
import linecache
from typing import NamedTuple

KINDS = ("widened", "narrow-sum", "unpacked", "constant", "all-gather")
WIDENED, NARROW_SUM, UNPACKED, CONSTANT, ALL_GATHER = KINDS


class Source(NamedTuple):
    """A line of Python. It prints as `file:line`."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul or a convolution.

    Attributes:
      kind: "matmul", "convolution", or "packed matmul" if one of bitfold's kernels multiplies the
        weight, or unpacks it for XLA's product of many rows on a GPU.
      operands: Their types, as traced.
      accumulator: The type in which the program asks for the sum.
      compiled: The types that the compiler chose, such as "f32 x f32 -> f32". It is None for a
        kernel, and for a product that was turned into other steps.
    """

    kind: str
    operands: tuple[str, ...]
    accumulator: str
    source: Source
    compiled: str | None = None

    def __str__(self) -> str:
        compiled = f", compiled as {self.compiled}" if self.compiled else ""
        types = f"{' x '.join(self.operands)} -> {self.accumulator}"
        return f"{self.source}: {self.kind} {types}{compiled}"


@dataclasses.dataclass(frozen=True)
class Finding:
    """A likely mistake, at the line that causes it.

    `kind` is "widened", "narrow-sum", "unpacked", "constant" or "all-gather". `count` is how many
    products, sums or weights it affects, and `message` describes the first.
    """

    kind: str
    source: Source
    message: str
    count: int = 1

    def __str__(self) -> str:
        more = f" ({self.count} times)" if self.count > 1 else ""
        code = linecache.getline(*self.source).strip()
        return f"{self.source}: {self.kind}{more}: {self.message}" + (code and f"\n    {code}")


@dataclasses.dataclass(frozen=True)
class Audit:
    """The products of a program, in order, and the findings. Print it to read both."""

    products: list[Product]
    findings: list[Finding]

    def __str__(self) -> str:
        counts = collections.Counter(self.products)
        lines = [f"{product}{f' ({n} times)' * (n > 1)}" for product, n in counts.items()]
        total = len(self.findings)
        summary = f"{total} finding{'s' * (total > 1)}:" if total else "No findings."
        products = "\n".join(lines) or "No matmuls or convolutions."
        return "\n".join([products, "", summary, *map(str, self.findings)])
