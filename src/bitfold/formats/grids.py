"""The sets of values that a code can stand for, before scaling."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Grid:
    """The levels of `2**bits` codes.

    Attributes:
      table: each code's level, or None for the integers `code - 2**(bits - 1)`.
      unit: the integer kernels hold a level as `round(level / unit)`, in 8 bits.
      exponent_scales: scales are powers of two kept as a biased byte (E8M0), not float16.
    """

    bits: int
    table: tuple[float, ...] | None = None
    unit: float = 1.0
    exponent_scales: bool = False

    @property
    def levels(self) -> np.ndarray:
        if self.table is None:
            return np.arange(2**self.bits, dtype=np.float32) - 2 ** (self.bits - 1)
        return np.array(self.table, np.float32)

    @property
    def scale_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.exponent_scales else np.float16)

    def decode(self, codes: jax.Array, zeros: jax.Array | None = None) -> jax.Array:
        """Returns each code's level in float32; `zeros` replaces the middle code as the origin."""
        if self.table is not None:
            return jnp.asarray(self.levels)[codes]
        origin = 2 ** (self.bits - 1) if zeros is None else zeros.astype(jnp.float32)
        return codes.astype(jnp.float32) - origin

    def decode_scales(self, scales: jax.Array) -> jax.Array:
        """Returns stored scales in float32."""
        if self.exponent_scales:
            return jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        return scales.astype(jnp.float32)

    def encode_scales(self, scales: jax.Array) -> jax.Array:
        """Returns float32 scales as stored: they saturate, and only zero becomes zero."""
        if self.exponent_scales:
            bits = jax.lax.bitcast_convert_type(jnp.abs(scales), jnp.uint32)
            return (bits >> 23).astype(jnp.uint8)
        limits = np.finfo(np.float16)
        size = jnp.clip(jnp.abs(scales), float(limits.smallest_subnormal), float(limits.max))
        return (jnp.sign(scales) * size).astype(jnp.float16)


# fmt: off
# The levels of GGUF's IQ4_NL.
_NL4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# NormalFloat, from "QLoRA" (Dettmers et al., 2023), appendix E.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# The 4-bit float of the OCP microscaling formats.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# fmt: on

GRIDS = {
    **{f"int{bits}": Grid(bits) for bits in range(2, 9)},
    "nl4": Grid(4, _NL4),
    "nf4": Grid(4, _NF4, unit=1 / 127),
    "mxfp4": Grid(4, _E2M1, unit=0.5, exponent_scales=True),
}
