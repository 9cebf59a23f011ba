"""The sets of values that a code can stand for, before scaling."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

E8M0, E4M3 = np.dtype(jnp.float8_e8m0fnu), np.dtype(jnp.float8_e4m3fn)


@dataclasses.dataclass(frozen=True)
class LevelSet:
    """The levels of `2**bits` codes.

    Attributes:
      table: each code's level, or None for the integers `code - 2**(bits - 1)`. A trellis has twice
        as many levels as codes; see trellis.py.
      unit: with integer activations, a level is multiplied as `round(level / unit)` units.
      scale_type: float16, or an 8-bit float that is kept as a byte. E4M3 has so little range that
        each matrix also has a float32 scale.
      group: how many weights share a scale unless the format says otherwise.
      first_code: the codes below it are not used.
    """

    bits: int
    table: tuple[float, ...] | None = None
    unit: float = 1.0
    scale_type: np.dtype = np.dtype(np.float16)  # noqa: RUF009
    group: int = 32
    first_code: int = 0

    @property
    def levels(self) -> np.ndarray:
        if self.table is None:
            return np.arange(2**self.bits, dtype=np.float32) - 2 ** (self.bits - 1)
        return np.array(self.table, np.float32)

    @property
    def scale_dtype(self) -> np.dtype:
        return self.scale_type if self.scale_type == np.float16 else np.dtype(np.uint8)

    @property
    def has_matrix_scale(self) -> bool:
        return self.scale_type == E4M3

    @property
    def is_float8(self) -> bool:
        """Whether the codes are E4M3 floats, which no integer instruction can multiply."""
        return self.table is _E4M3

    @property
    def is_trellis(self) -> bool:
        return len(self.table or ()) > 2**self.bits

    def decode(self, codes: jax.Array, zeros: jax.Array | None = None) -> jax.Array:
        """Returns each code's level in float32; `zeros` replaces the middle code as the origin."""
        assert not self.is_trellis, "A level depends on neighbouring codes. Use trellis.decode."
        if self.table is not None:
            return jnp.asarray(self.levels)[codes]
        origin = 2 ** (self.bits - 1) if zeros is None else zeros.astype(jnp.float32)
        return codes.astype(jnp.float32) - origin

    def decode_scales(self, scales: jax.Array) -> jax.Array:
        """Returns stored scales in float32."""
        if self.scale_type == E8M0:
            return jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        if self.scale_type == E4M3:
            return jnp.asarray(_E4M3, jnp.float32)[scales]
        return scales.astype(jnp.float32)

    def encode_scales(self, scales: jax.Array) -> jax.Array:
        """Rounds float32 scales to their stored type, without overflow or underflow to zero."""
        if self.scale_type == E8M0:
            bits = jax.lax.bitcast_convert_type(jnp.abs(scales), jnp.uint32)
            return (bits >> 23).astype(jnp.uint8)
        limits = jnp.finfo(self.scale_type)
        size = jnp.clip(jnp.abs(scales), float(limits.smallest_subnormal), float(limits.max))
        if self.scale_type == E4M3:
            return to_e4m3(jnp.abs(jnp.sign(scales)) * size)
        return (jnp.sign(scales) * size).astype(jnp.float16)


def reciprocal(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) >= np.finfo(np.float32).tiny, 1 / x, 0)


def _mirrored(upper: tuple[int, ...]) -> tuple[int, ...]:
    """Adds the negative levels. If 0 is a level, its mirror image is -1."""
    return *(-level - (0 in upper) for level in reversed(upper)), *upper


def to_e4m3(x: jax.Array) -> jax.Array:
    """Returns the bytes of the nearest E4M3 floats. A bare cast would overflow to NaN."""
    largest = float(jnp.finfo(E4M3).max)
    return jax.lax.bitcast_convert_type(jnp.clip(x, -largest, largest).astype(E4M3), jnp.uint8)


# fmt: off
# The levels of GGUF's IQ4_NL.
_NL4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# As accurate as nl4 on Gaussian weights, but within 6 bits, which AVX2 multiplies twice as fast.
_BELL4 = (-31, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 28)
# NormalFloat, from "QLoRA" (Dettmers et al., 2023), appendix E.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# The 4-bit float of the OCP microscaling formats.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# The upper halves of the trellises' levels, searched for the least error on normal weights. They
# keep within 6 bits, or for trellis5 within 7, which AVX2 multiplies faster than 8. The kernels
# rely on those widths, and on how trellis5's lower half mirrors this one.
_TRELLISES = {
    2: (3, 10, 17, 31),
    3: (1, 4, 7, 10, 13, 17, 22, 31),
    4: (*range(7), 8, 9, 11, 13, 15, 17, 20, 24, 30),
    5: (*range(17), 18, 19, 21, 22, 24, 26, 28, 30, 33, 36, 39, 43, 48, 54, 63),
}
# fmt: on
_E4M3 = tuple(np.arange(256, dtype=np.uint8).view(E4M3).astype(float).tolist())

LEVEL_SETS = {
    **{f"int{bits}": LevelSet(bits) for bits in range(2, 9)},
    "nl4": LevelSet(4, _NL4),
    "bell4": LevelSet(4, _BELL4),
    "nf4": LevelSet(4, _NF4, unit=1 / 127),
    "mxfp4": LevelSet(4, _E2M1, unit=0.5, scale_type=E8M0),
    "nvfp4": LevelSet(4, _E2M1, unit=0.5, scale_type=E4M3, group=16),
    "fp8": LevelSet(8, _E4M3, unit=2**-9),
    "ternary": LevelSet(2, first_code=1),
    **{f"trellis{bits}": LevelSet(bits, _mirrored(upper)) for bits, upper in _TRELLISES.items()},
}
