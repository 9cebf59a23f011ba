"""Writes a model's computation with its packed weights, for runtimes that have no bitfold."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bitfold import meshes
from bitfold._compat.jaxprs import Program
from bitfold._compat.runtime import to_tensorflow
from bitfold._compat.tracers import exporting
from bitfold.errors import InputError, MissingPackageError, UsageError
from bitfold.io.atomic import atomic_file, atomic_folder
from bitfold.io.paths import StrPath, expanded
from bitfold.io.scratch import check_room
from bitfold.transform.pytrees.trees import as_pytree, flatten

ShapeSpecs = str | Sequence[str | None] | None

_PLATFORMS = "cpu", "cuda", "tpu"
_BATCH = "batch, ..."
_MAX_CONSTANT_BYTES = 2_000_000_000  # A flatbuffer, which `jax.export` writes, ends at 2 GiB.


def export_stablehlo(
    path: StrPath,
    model: Callable[..., Any],
    *args: Any,
    shapes: ShapeSpecs = _BATCH,
    constraints: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Writes `model(*args)` as one file, which `jax.export.deserialize` reads without bitfold.

    The weights stay packed, and the program unpacks them as it runs. "auto" activations stay float.

    Args:
        model: Any function of arrays, such as a quantized model or `jax.vmap` of one.
        *args: Example inputs: arrays, or tuples, lists and dicts of them.
        shapes: Which sizes may vary, as `jax.export.symbolic_shape` reads them: one text for all
            arguments, or one for each. None fixes them. By default the first axis is the batch.
        constraints: What the model needs of those sizes, such as "tokens <= 512".
        overwrite: Whether an existing file may be replaced.
    """
    with atomic_file(path, overwrite) as draft:
        traced = _trace(model, args, shapes, constraints)
        if (size := sum(w.nbytes for w in traced.weights)) > _MAX_CONSTANT_BYTES:
            raise InputError(
                f"The weights take {size / 1e9:.1f} GB, and a StableHLO file holds 2. "
                "Export a SavedModel, or use fewer bits."
            )
        check_room(expanded(path), size)
        # Without the barrier, XLA would unpack the constants once, and keep them in float.
        whole = jax.jit(lambda *x: traced.run(jax.lax.optimization_barrier(traced.weights), *x))
        draft.write_bytes(jax.export.export(whole, platforms=_PLATFORMS)(*traced.specs).serialize())


def export_savedmodel(
    folder: StrPath,
    model: Callable[..., Any],
    *args: Any,
    shapes: ShapeSpecs = _BATCH,
    constraints: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Writes `model(*args)` as a TensorFlow SavedModel, whose variables are the packed weights.

    The loaded object is called as `model` was, and has a `serving_default` signature. The arguments
    are those of `export_stablehlo`. Without `overwrite`, the folder must be new or empty.
    """
    if importlib.util.find_spec("tensorflow") is None:
        raise MissingPackageError(
            "A SavedModel needs TensorFlow. Install it with `pip install tensorflow`."
        )
    with atomic_folder(folder, overwrite) as draft:
        traced = _trace(model, args, shapes, constraints)
        check_room(expanded(folder), sum(w.nbytes for w in traced.weights))
        # jax2tf makes symbolic sizes of its own, and an exported function accepts any.
        exported = jax.export.export(jax.jit(traced.run), platforms=_PLATFORMS)(
            traced.weights, *traced.specs
        )
        import tensorflow as tf

        converted = to_tensorflow(
            exported.call,
            polymorphic_shapes=[None, *jax.tree.map(lambda spec: str(spec.shape), traced.specs)],
            polymorphic_constraints=constraints,
            native_serialization_platforms=_PLATFORMS,
            with_gradient=False,
        )
        leaves, structure = jax.tree.flatten(traced.specs)
        sizes = [[n if isinstance(n, int) else None for n in x.shape] for x in leaves]
        specs = [tf.TensorSpec(sizes[i], x.dtype, f"input_{i}") for i, x in enumerate(leaves)]
        module = tf.Module()
        module.weights = [tf.Variable(np.asarray(w), trainable=False) for w in traced.weights]
        module.__call__ = tf.function(
            lambda *x: converted(list(module.weights), *x),
            jax.tree.unflatten(structure, specs),
            autograph=False,
        )

        @tf.function(input_signature=specs, autograph=False)
        def serve(*flat: Any) -> dict[str, Any]:
            results = jax.tree.leaves(module.__call__(*jax.tree.unflatten(structure, flat)))
            return {f"output_{index}": y for index, y in enumerate(results)}

        try:
            tf.saved_model.save(module, str(draft), signatures=serve)
        except tf.errors.OpError as error:
            raise OSError(f"Cannot write {folder}: {error.message}") from None


@dataclasses.dataclass(frozen=True)
class _Traced:
    """A call in plain JAX, with the arrays that it closed over set apart as `weights`."""

    program: Program
    specs: tuple[Any, ...]
    results: Any  # Their tree structure.

    @property
    def weights(self) -> list[Any]:
        return [value for value in self.program.constants().values() if _is_plain(value)]

    def run(self, weights: Sequence[Any], *args: Any) -> Any:
        given = iter(weights)
        constants = [next(given) if _is_plain(c) else c for c in self.program.constants().values()]
        with exporting(True):
            return self.results.unflatten(self.program.run(constants, jax.tree.leaves(args)))


def _trace(
    model: Callable[..., Any], args: Sequence[Any], shapes: ShapeSpecs, constraints: Sequence[str]
) -> _Traced:
    if not args:
        raise UsageError("An export needs example inputs, as in export_stablehlo(path, model, x).")
    each = [shapes] * len(args) if isinstance(shapes, str | None) else list(shapes)
    if len(each) != len(args):
        raise InputError(f"There are {len(each)} shapes for {len(args)} arguments. Give one each.")
    scope = jax.export.SymbolicScope(constraints)

    def describe(shape: str | None, x: Any) -> jax.ShapeDtypeStruct:
        if x is None or isinstance(x, bool | str):
            raise UsageError(
                f"The inputs of an export are arrays, not {x!r}. Bind it with functools.partial."
            )
        x = jax.typeof(x)
        sizes = jax.export.symbolic_shape(shape if x.ndim else None, scope=scope, like=x.shape)
        return jax.ShapeDtypeStruct(sizes, x.dtype)

    specs = tuple(
        jax.tree.map(lambda x: describe(shape, x), arg, is_leaf=lambda x: x is None)  # noqa: B023
        for shape, arg in zip(each, args, strict=True)
    )
    if isinstance(model, jax.stages.Wrapped):  # A jit would hide the weights in its own program.
        model = getattr(model, "__wrapped__", model)
    skeleton, arrays, _ = flatten(as_pytree(model))

    def call(*inputs: Any) -> Any:
        # A module that assigns to itself must be built inside the trace.
        return _portable(skeleton.build(arrays)(*inputs))

    try:
        with exporting(True):
            jaxpr, results = jax.make_jaxpr(call, return_shape=True)(*specs)
    except Exception as error:
        if any(each):
            error.add_note(
                f"The export traced the model with the sizes {shapes!r} left open. If it takes one "
                "example at a time, export jax.vmap(model). To fix the sizes, pass shapes=None."
            )
        raise
    traced = _Traced(Program(jaxpr), specs, jax.tree.structure(results))
    if meshes.mesh_of(traced.weights) is not None:
        raise InputError(
            "An export runs on one device. Export the model as it was before sharding."
        )
    return traced


def _portable(tree: Any) -> Any:
    """Turns named tuples and other classes into dicts, since the consumer will not have them."""
    children, structure = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    if type(tree) in (tuple, list, dict):
        return jax.tree.unflatten(structure, [_portable(child) for _, child in children])
    return {jax.tree_util.keystr(key, simple=True): _portable(child) for key, child in children}


def _is_plain(value: Any) -> bool:
    return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
