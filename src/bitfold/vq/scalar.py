"""Quantizers that round each number on its own, and so need no codebook and no search."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bitfold.errors import InputError
from bitfold.meshes import on_any_mesh
from bitfold.ops.lookup import checked_ids
from bitfold.transform.hooks.hooked import with_derivative
from bitfold.vq.codes import check_count, keep, unpadded
from bitfold.vq.results import Result, usage_of

_MAX_BITS = 31
_MAX_LEVELS = 2**16
_JOINT_BITS = 12  # LFQ's entropy is taken over the combinations of this many bits.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FSQ:
    """Finite scalar quantization (Mentzer et al., 2023), of `x` `[..., len(levels)]`.

    Number `i` goes to the nearest of `levels[i]` even steps from -1 to 1, so a code encodes to its
    own id. The gradient is that of `tanh`, which the paper bounds inputs with. In an id, the first
    number is the lowest digit.
    """

    levels: Sequence[int]

    def __post_init__(self) -> None:
        for count in self.levels:
            check_count("A number of levels", count, minimum=2)
        object.__setattr__(self, "levels", tuple(map(int, self.levels)))
        if not self.levels or self.size > 2**_MAX_BITS or max(self.levels) > _MAX_LEVELS:
            raise InputError(
                f"FSQ needs some levels of at most {_MAX_LEVELS}, with at most 2**{_MAX_BITS} "
                f"codes in all, since ids are int32. {self.levels} has {self.size}."
            )

    @property
    def size(self) -> int:
        """How many codes there are."""
        return math.prod(self.levels)

    @on_any_mesh(by_frame=True)
    def __call__(self, x: ArrayLike, paddings: ArrayLike | None = None) -> Result:
        x, valid = unpadded(x, paddings)
        ids = keep(valid, self.encode(x), -1)
        vectors = with_derivative(self.decode(ids).astype(x.dtype), jnp.tanh(x))
        return Result(ids, vectors, jnp.float32(0), usage_of(ids, valid, self.size), {})

    def encode(self, x: ArrayLike) -> jax.Array:
        """Returns int32 ids `[...]`, with -1 for a vector that has a NaN."""
        x = jnp.asarray(x, jnp.float32)
        if x.shape[-1:] != (len(self.levels),):
            raise InputError(f"x must be [..., {len(self.levels)}], not {x.shape}. Project it.")
        levels, places = self._digits(x.ndim)
        digits = jnp.round((jnp.clip(x, -1, 1) + 1) * np.float32((levels - 1) / 2))
        ids = jnp.sum(digits.astype(jnp.int32) * places, -1, dtype=jnp.int32)
        return jnp.where(jnp.isnan(x).any(-1), -1, ids)

    def decode(self, ids: ArrayLike) -> jax.Array:
        """Returns float32 codes `[..., len(levels)]`, with zeros for an id such as -1."""
        ids = checked_ids(ids)
        levels, places = self._digits(ids.ndim + 1)
        digits = ids.astype(jnp.int32)[..., None] // places % levels
        codes = (2 * digits - (levels - 1)).astype(jnp.float32) / np.float32(levels - 1)
        return keep((ids >= 0) & (ids <= self.size - 1), codes)

    def _digits(self, rank: int) -> np.ndarray:
        """Returns each digit's base and place value, as arrays of this rank."""
        both = np.array([self.levels, np.cumprod([1, *self.levels[:-1]])], np.int32)
        return both.reshape(2, *[1] * (rank - 1), -1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LFQ:
    """Lookup-free quantization (Yu et al., 2023): the signs of `x` `[..., bits]`.

    The loss is `beta * commitment_loss + entropy_weight * (frame_entropy - batch_entropy)`, all
    among the extras. It makes each frame confident, and the batch use every code. A code's
    probability is the softmax of `-distance**2 / temperature`. Beyond 12 bits, `batch_entropy` is
    summed over parts of at most 12, so that its cost does not grow with the number of codes.
    """

    bits: int
    beta: float = 0.25
    entropy_weight: float = 0.1
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_count("bits", self.bits)
        if self.bits > _MAX_BITS:
            raise InputError(f"An int32 id holds at most {_MAX_BITS} bits, not {self.bits}.")
        if not self.temperature > 0:
            raise InputError(f"The temperature must be positive, not {self.temperature}.")

    @property
    def size(self) -> int:
        return 2**self.bits

    @on_any_mesh(by_frame=True)
    def __call__(self, x: ArrayLike, paddings: ArrayLike | None = None) -> Result:
        x, valid = unpadded(x, paddings)
        ids, wide = keep(valid, self.encode(x), -1), x.astype(jnp.float32)
        codes, count = self.decode(ids), jnp.maximum(valid.sum(dtype=jnp.float32), 1)
        logits = wide.reshape(-1, self.bits) * (4 / self.temperature)
        shares = valid.ravel().astype(jnp.float32) / count
        entropies = jax.nn.softplus(logits) - logits * jax.nn.sigmoid(logits)
        parts = jnp.array_split(logits, math.ceil(self.bits / _JOINT_BITS), axis=1)
        extras = {
            "commitment_loss": jnp.square(wide - codes).sum() / (count * self.bits),
            "frame_entropy": jnp.sum(shares * entropies.sum(1)),
            "batch_entropy": jnp.stack([_joint_entropy(part, shares) for part in parts]).sum(),
        }
        entropy = extras["frame_entropy"] - extras["batch_entropy"]
        loss = self.beta * extras["commitment_loss"] + self.entropy_weight * entropy
        vectors = with_derivative(codes, wide).astype(x.dtype)
        return Result(ids, vectors, loss, usage_of(ids, valid, self.size), extras)

    def encode(self, x: ArrayLike) -> jax.Array:
        """Returns int32 ids, whose bit `i` says that `x[..., i] > 0`, or -1 if there is a NaN."""
        return FSQ([2] * self.bits).encode(jnp.sign(jnp.asarray(x)))

    def decode(self, ids: ArrayLike) -> jax.Array:
        return FSQ([2] * self.bits).decode(ids)


def _joint_entropy(logits: jax.Array, shares: jax.Array) -> jax.Array:
    """Returns the entropy of the mean distribution over codes, which factors into two halves."""

    def probabilities(logits: jax.Array) -> jax.Array:
        bits = np.arange(logits.shape[1])
        signs = np.float32(2 * (np.arange(2 ** len(bits))[:, None] >> bits & 1) - 1)
        return jax.nn.softmax(jnp.matmul(logits / 2, signs.T, precision="highest"))

    low, high = map(probabilities, jnp.array_split(logits, 2, axis=1))
    mean = jnp.einsum("n,na,nb->ab", shares, low, high, precision="highest")
    return -jnp.sum(mean * jnp.log(jnp.maximum(mean, 1e-30)))
