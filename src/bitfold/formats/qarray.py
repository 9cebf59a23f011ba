"""The packed array type."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from bitfold import meshes
from bitfold._compat import linen
from bitfold.errors import InputError, UsageError
from bitfold.formats import trellis
from bitfold.formats.arrays import Arrays, array_specs
from bitfold.formats.channels import ROTATED_BLOCK, from_stored_basis
from bitfold.formats.format import Format, group_size, refuse_fixed_activations
from bitfold.formats.layout import BLOCK, TILE, deinterleave, from_words, interleave
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.memory import to_device

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """An array held as packed codes and scales. Make one with `pack`.

    It is stored as a stack of matrices. The contracted axes, flattened, are a matrix's input
    features, or `depth`. The axes before them form the `stack`, except that at least one axis
    remains for the output features, or `columns`. Stack axes lead every leaf, so `vmap` and `scan`
    can run over them.
    """

    codes: jax.Array  # uint32 [*stack, tiles, blocks * bits, TILE]; see layout.py.
    scales: jax.Array  # [*stack, tiles, groups, TILE]
    zeros: jax.Array | None  # uint8 or float16, shaped as the scales.
    gains: jax.Array | None  # float16 [*stack, 1, depth]: channel scales; see channels.py.
    matrix_scale: jax.Array | None  # float32 [*stack, 1, 1]; it multiplies the scales of nvfp4.
    format: Format = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    _dims: tuple[int, ...] = dataclasses.field(metadata=_STATIC)  # Shape without the stack.
    _axes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)  # Contracted axes of `_dims`.
    # float32 [*stack, 1, 2]: the step of fixed activations, and their lowest code.
    input_grid: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    # Marks a checkpoint's embedding table, `[features, vocabulary]`, so that `lookup` can read it.
    _is_embedding: bool = dataclasses.field(default=False, kw_only=True, metadata=_STATIC)

    def __post_init__(self) -> None:
        if linen.is_checking_parameter():
            self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            "A packed weight reached code that was written for float arrays. Call the model that "
            "quantize() returned, or wrap the function, as in bitfold.intercept(net.apply). If a "
            "library calls a Linen module's apply, give it both results of bitfold.quantize_linen, "
            "of the outermost module."
        )

    __getitem__ = __jax_array__ = __matmul__ = __rmatmul__ = _refuse

    @property
    def stack(self) -> tuple[int, ...]:
        return self.codes.shape[:-3]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float array, or inside `shard_map` of this device's shard."""
        dims = list(self._dims)
        others = [axis for axis in range(len(dims)) if axis not in self._axes]
        tiles, words, _ = self.codes.shape[-3:]
        unsplit = ROTATED_BLOCK if self.format.channels == "rotated" else BLOCK
        for axes, held, unit, min_shard in (
            (others, tiles * TILE, TILE, TILE),
            (self._axes, words // self.format.bits * BLOCK, BLOCK, unsplit),
        ):
            whole = math.prod(dims[axis] for axis in axes)
            if held >= whole:  # Sharding may have added tiles of padding.
                continue
            if whole % unit or held % min_shard or dims[axes[0]] * held % whole:
                raise InputError(f"A packed {self._dims} array does not split evenly this way.")
            dims[axes[0]] = dims[axes[0]] * held // whole
        return (*self.stack, *dims)

    @property
    def ndim(self) -> int:
        return len(self.stack) + len(self._dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def axes(self) -> tuple[int, ...]:
        """The contracted axes, along which groups run."""
        return tuple(len(self.stack) + axis for axis in self._axes)

    @property
    def depth(self) -> int:
        """The input features of each matrix."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def columns(self) -> int:
        """The output features of each matrix."""
        return math.prod(self.shape[len(self.stack) :]) // self.depth

    @property
    def pitch(self) -> int:
        """Column `c` of the stack's `i`th matrix has the flat index `i * pitch + c`."""
        return self.codes.shape[-3] * TILE

    @property
    def sharding(self) -> NamedSharding | None:
        """The equivalent sharding of the float array, or None on one device."""
        if (sharding := meshes.sharding_of(self.codes)) is None:
            return None
        *stack, columns, depth, _ = meshes.axes_of(self.codes)
        dims = stack + [()] * len(self._dims)
        for axes, own in ((columns, column_axes(self)), (depth, self.axes)):
            count = meshes.count_shards(sharding.mesh, axes)
            for dim in [dim for dim in own if self.shape[dim] % count == 0][:1]:
                dims[dim] = axes
        return sharding.update(spec=PartitionSpec(*dims))

    def unpack(self) -> tuple[Any, Any, Any]:
        """Returns uint8 codes `[*stack, columns, depth]`, and each group's scale and zero point.

        In a trellis, a code's level depends on its neighbours too.
        """
        arrays = _unpacked(self)
        return arrays["codes"], arrays["scales"], arrays.get("zeros")

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """Returns the float array, in `dtype` or else that of the array that was packed."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        spec = PartitionSpec(*meshes.axes_of(self))
        return meshes.automatically(lambda w: _dequantize(w, dtype), spec, self)

    def __repr__(self) -> str:
        if not hasattr(self.codes, "shape"):  # JAX also builds trees of placeholders.
            return f"QArray({self.format})"
        return f"QArray({self.format}, shape={self.shape}, axes={self.axes}, dtype={self.dtype})"


def column_axes(w: Any) -> list[int]:
    return [axis for axis in range(len(w.stack), w.ndim) if axis not in w.axes]


def storage_order(ndim: int, axes: tuple[int, ...]) -> tuple[int, list[int]]:
    """Returns how many axes form the stack, and all axes as stored: the contracted ones last."""
    others = [axis for axis in range(ndim) if axis not in axes]
    return max(0, min(*axes, len(others) - 1)), [*others, *axes]


def arrays_of(w: QArray, *, per_column: bool | None = None) -> Arrays:
    """Returns the arrays that `w` has: all, those of its columns, or those of its matrices."""
    names = (
        n for n, spec in array_specs(w.format).items() if per_column in (None, spec.per_column)
    )
    return {name: array for name in names if (array := getattr(w, name)) is not None}


def assemble(
    arrays: Arrays, format: Format, shape: tuple[int, ...], axes: tuple[int, ...], dtype: DTypeLike
) -> QArray:
    """Builds a QArray from arrays laid out as files hold them; see `ArraySpec`."""
    rank, _ = storage_order(len(shape), axes)
    if arrays.get("input_grid") is None:
        refuse_fixed_activations(format)
    fields: Arrays = {f.name: None for f in dataclasses.fields(QArray) if not f.metadata}
    for name, spec in array_specs(format).items():
        array = arrays[name]
        laid_out = interleave(array) if spec.per_column else array.reshape(*shape[:rank], 1, -1)
        fields[name] = to_device(laid_out)
    own_axes = tuple(axis - rank for axis in axes)
    return QArray(
        **fields, format=format, dtype=np.dtype(dtype), _dims=shape[rank:], _axes=own_axes
    )


def levels_and_scales(
    arrays: Arrays, format: Format, earlier: Sequence[jax.Array] = ()
) -> tuple[jax.Array, jax.Array]:
    """Returns two float32 arrays `[..., depth]` whose product is the weights, given uint8 codes.

    A trellis needs whole matrices, or else the codes of the two `earlier` columns in each ring.
    """
    level_set, depth = LEVEL_SETS[format.grid], arrays["codes"].shape[-1]
    scales, zeros = jax.tree.map(
        lambda by_group: jnp.repeat(by_group, group_size(format, depth), -1)[..., :depth],
        (arrays["scales"], arrays.get("zeros")),
    )
    scales = level_set.decode_scales(scales)
    if (matrix_scale := arrays.get("matrix_scale")) is not None:
        scales *= matrix_scale
    codes = arrays["codes"]
    if level_set.is_trellis:
        earlier = earlier or trellis.earlier_codes(codes)
        return trellis.decode(level_set, codes, *earlier), scales
    return level_set.decode(codes, zeros), scales


def from_matrices(matrices: jax.Array, like: QArray) -> jax.Array:
    """Arranges `[..., columns, depth]` in the shape of the array that was packed."""
    _, order = storage_order(like.ndim, like.axes)
    stored = matrices.reshape([like.shape[axis] for axis in order])
    return stored.transpose(np.argsort(order).tolist())


def widen(floats: Any) -> Any:
    """Casts each array of a pytree to float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32), floats)


def narrow(weights: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Casts decoded weights, which rounding may have carried past the range of a small dtype."""
    if (largest := float(jnp.finfo(dtype).max)) < 1e38:
        weights = jnp.clip(weights, -largest, largest)
    return weights.astype(dtype)


def _unpacked(w: QArray) -> Arrays:
    """Returns the arrays column after column, with a uint8 for each code."""
    columns = {n: deinterleave(x, w.columns) for n, x in arrays_of(w, per_column=True).items()}
    codes = from_words(columns["codes"], w.format.bits, w.depth)
    return arrays_of(w) | columns | {"codes": codes}


@jax.jit(static_argnums=1)
def _dequantize(w: QArray, dtype: np.dtype) -> jax.Array:
    levels, scales = levels_and_scales(_unpacked(w), w.format)
    return narrow(from_matrices(from_stored_basis(levels * scales, w.gains, w.format), w), dtype)
