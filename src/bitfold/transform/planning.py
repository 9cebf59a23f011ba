"""Finds how a model uses each of its weights, and so along which axes to pack them."""

import collections
import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold._compat import nnx
from bitfold._compat.tracers import fusing, is_traced
from bitfold.errors import InputError, UsageError
from bitfold.formats import shards
from bitfold.formats.qarray import QArray
from bitfold.formats.tiers import Tiered, spelling
from bitfold.transform import tracing
from bitfold.transform.closures import closed_over
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.keras_models import KerasModel, keras_model_in
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, places, unshared
from bitfold.transform.reports import Report, Weight
from bitfold.transform.views.uses import OVERWRITE, Use, choose_axes
from bitfold.transform.views.weights import AbstractWeight, Leaf, Weights
from bitfold.transform.wrappers.quantized import Quantized

# Libraries whose models JAX cannot trace, by package: their names, and a converter to JAX.
_FOREIGN = {
    "torch": ("PyTorch", "torchax.extract_jax"),
    "tensorflow": ("TensorFlow", "tf2jax.convert"),
    "onnx": ("ONNX", "jaxonnxruntime"),
    "onnxruntime": ("ONNX", "jaxonnxruntime"),
}


class Target(NamedTuple):
    """A weight that kernels could serve if it were packed along `axes`."""

    weight: Any
    axes: tuple[int, ...]


class Outcome(NamedTuple):
    """What became of a target. `packed` is None if it stays float."""

    packed: QArray | None
    error: float | None = None
    note: str = ""


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Makes a ValueError say which weight it is about."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"Cannot quantize {path}: {error}") from None


class Plan:
    """A model's weights, by path, as one traced call uses them.

    Attributes:
      args: the example's positional arguments, given or inferred.
      weights: every float weight. One that is shared appears under its first path.
      targets: those that can be packed.
      closed_over: a row for each matrix that the call uses and the model's pytree lacks.
      has_effects: whether the call writes to references, prints or calls back.
    """

    def __init__(
        self,
        model: Any,
        call: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        fuse: bool = True,
    ) -> None:
        model = as_pytree(model)
        _check_model(model, call)
        if isinstance(model, KerasModel) and not (call or args or kwargs):
            args = (model.example_input(),)
        self.call, self.args = as_pytree(call or operator.call), tuple(args)
        self._skeleton, self._arrays, _ = flatten(model)
        arrays, where = self._arrays, places(model)
        self._firsts = first_occurrences(arrays)
        self._paths: dict[int, list[str]] = collections.defaultdict(list)
        for place, first in zip(where, self._firsts, strict=True):
            if not place.is_state and jnp.issubdtype(arrays[first].dtype, jnp.floating):
                self._paths[first].append(place.path)
        sources = {
            index: first
            for index, first in enumerate(self._firsts)
            if first in self._paths and not where[index].is_state and _is_matrix(arrays[first])
        }
        self._example, self._fuse = (self.call, args, kwargs), fuse
        abstract = {source: _abstract(arrays[source]) for source in sources.values()}
        with fusing(False):
            found = _replay_abstractly((model, *self._example), sources, abstract)
        self._uses, self.closed_over = _by_source(found), closed_over(*found.programs)
        self.has_effects = any(eqn.has_effects for eqn in found.programs[0].eqns())

        self.weights: dict[str, Any] = {}
        self.targets: dict[str, Target] = {}
        self._notes: dict[str, str] = {}
        for first, (path, *_) in self._paths.items():
            if self.weights.setdefault(path, arrays[first]) is not arrays[first]:
                raise InputError(f"Two weights have the path {path}. Rename one of their keys.")
            axes, self._notes[path] = _axes_or_reason(arrays[first], self._uses[first])
            if axes:
                w = meshes.gathered(arrays[first])
                self.targets[path] = Target(w.astype(_abstract(w).dtype, copy=False), axes)

    def is_multiplied(self, path: str) -> bool:
        """Whether a kernel would multiply by this target, and so could round activations."""
        (uses,) = (self._uses[first] for first, paths in self._paths.items() if paths[0] == path)
        return any(u.kind != "lookup" and not u.miss(self.targets[path].axes) for u in uses)

    def float_bytes(self, path: str) -> int:
        """Returns the size of a weight if it stays in float."""
        return self.weights[path].nbytes

    def placed(self, path: str, packed: QArray) -> QArray:
        """Shards a target's packed form as its float one is."""
        return shards.put(packed, meshes.sharding_of(self.weights[path]))

    def model(self, packed: Mapping[str, Any]) -> Any:
        """Returns the model with these weights in place of its own."""
        leaves = {}
        for first in dict.fromkeys(self._firsts):
            leaf = packed.get(self._paths[first][0]) if first in self._paths else None
            leaf = self._arrays[first] if leaf is None else leaf
            # A NumPy leaf would be sent to the device on every call.
            leaves[first] = jnp.array(leaf) if isinstance(leaf, np.ndarray) else leaf
        return self._skeleton.build([leaves[first] for first in self._firsts])

    def finish(self, outcomes: Mapping[str, Outcome]) -> Quantized:
        packed = {path: o.packed for path, o in outcomes.items() if o.packed is not None}
        model = self.model({path: self.placed(path, w) for path, w in packed.items()})
        if keras_model_in(model):  # The original's `predict` and `fit` delete its arrays.
            model = unshared(model)
        leaves = flatten(model).arrays
        uses, fused = self._final_uses(model)
        rows = (
            _describe(
                paths,
                leaves[first],
                uses[first] or self._uses[first],
                outcomes.get(paths[0], Outcome(None, note=self._notes[paths[0]])),
                is_used=bool(uses[first]),
            )
            for first, paths in sorted(self._paths.items())
        )
        counts = tuple(collections.Counter(fused).items())
        return Quantized(model, Report((*rows, *self.closed_over), counts, self._fuse))

    def _final_uses(self, model: Any) -> tuple[Mapping[int, list[Use]], Sequence[str]]:
        """Replays the example as it will really run, and returns its uses and its fusions."""
        arrays = flatten(model).arrays
        sources = {
            i: first for i, first in enumerate(self._firsts) if isinstance(arrays[i], Packed)
        }
        # The model's first call will warn for itself.
        with fusing(self._fuse), warnings.catch_warnings(action="ignore"):
            leaves = {source: arrays[source] for source in sources.values()}
            found = _replay_abstractly((model, *self._example), sources, leaves)
        return _by_source(found), found.fusions


def _check_model(model: Any, call: Any) -> None:
    skeleton, arrays, _ = flatten(model)
    if isinstance(model, Quantized):
        raise UsageError("This model is quantized already. Start from the float model.")
    for leaf in skeleton.leaves:
        if leaf and isinstance(leaf[1], nnx.object_types()):
            raise UsageError(
                f"{leaf[0].__name__} hides its weights from JAX. Define it without pytree=False."
            )
    if not arrays:
        _refuse_foreign(model)
        raise UsageError(
            f"This {type(model).__name__} holds no arrays that JAX can see. Pass a pytree such as "
            "an NNX or Equinox module, or partial(f, params), or partial(module.apply, variables)."
        )
    if call is None and not callable(model):
        raise UsageError(
            f"A {type(model).__name__} cannot be called. Pass partial(f, params), or give `call=`."
        )
    if any(isinstance(array, jax.ShapeDtypeStruct) or is_traced(array) for array in arrays):
        raise UsageError(
            "quantize() needs the weights' values. Call it on a real model, outside jit."
        )


def _refuse_foreign(model: Any) -> None:
    function = getattr(model, "func", model)  # It may be in a partial, or own a bound method.
    parts = getattr(function, "__self__", function), *jax.tree.leaves(model)
    for kind in (kind for part in parts for kind in type(part).__mro__):
        if found := _FOREIGN.get(kind.__module__.partition(".")[0]):
            raise UsageError(
                f"bitfold quantizes JAX models, and cannot trace {found[0]}. For a Hugging Face "
                "model, pass its hub name or the folder from save_pretrained() to "
                f"bitfold.models.quantize. Convert any other to a JAX function, as {found[1]} "
                "does, and pass partial(f, params). See the manual's page PyTorch and ONNX."
            )


def _is_matrix(array: Any) -> bool:
    return array.ndim >= 2 and 0 not in array.shape and not isinstance(array, jax.Ref)


def _apply(model: Any, call: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return call(model, *args, **kwargs)


def _replay_abstractly(
    example: tuple[Any, ...], sources: Mapping[int, int], leaves: Mapping[int, Leaf]
) -> Weights:
    """Returns the record of a replay. The model comes first, so its arrays keep their indices."""
    skeleton, arrays, _ = flatten((_apply, example, {}))
    weights = Weights(leaves)

    def run(leaves: Mapping[int, Leaf], others: Sequence[Any]) -> None:
        weights.leaves = leaves
        tracing.run(skeleton, others, weights, sources)

    others = [None if index in sources else array for index, array in enumerate(arrays)]
    jax.eval_shape(run, leaves, others)
    return weights


def _by_source(weights: Weights) -> dict[int, list[Use]]:
    uses = collections.defaultdict(list)
    for source, use in weights.uses:
        uses[source].append(use)
    return uses


def _abstract(weight: Any) -> AbstractWeight:
    dtype = jax.dtypes.canonicalize_dtype(weight.dtype)
    return AbstractWeight(tuple(weight.shape), dtype, meshes.sharding_of(weight))


def _axes_or_reason(weight: Any, uses: Sequence[Use]) -> tuple[tuple[int, ...] | None, str]:
    if isinstance(weight, Packed):
        return None, ""
    if not _is_matrix(weight):
        return None, "not a matrix"
    if not uses:
        return None, "not used by the example call"
    if OVERWRITE in uses:
        return None, str(OVERWRITE.against_packing)
    if (axes := choose_axes(uses, weight.shape)) is None:
        reasons = (use.against_packing or "not used as a matrix or a table" for use in uses)
        return None, "; ".join(dict.fromkeys(reasons))
    return axes, ""


def _describe(
    paths: Sequence[str], leaf: Any, uses: Sequence[Use], outcome: Outcome, is_used: bool
) -> Weight:
    format, axes = (leaf.format, leaf.axes) if isinstance(leaf, Packed) else (None, ())
    notes = [outcome.note, spelling(leaf) if isinstance(leaf, Tiered) else ""]
    misses = dict.fromkeys(filter(None, (use.miss(axes) for use in uses)))
    if format and is_used and misses:
        notes.insert(0, "dequantized: " + "; ".join(misses))
    # A loop that reads one layer's bias is not worth calling a lookup.
    kinds = dict.fromkeys(use.kind for use in uses if format or not use.against_packing)
    return Weight(
        path=paths[0],
        shape=tuple(leaf.shape),
        format=format,
        bytes=int(leaf.nbytes),
        dtype=leaf.dtype.name,
        axes=tuple(axes),
        uses=tuple(kinds),
        note="; ".join(filter(None, notes)),
        aliases=tuple(paths[1:]),
        error=outcome.error,
    )
