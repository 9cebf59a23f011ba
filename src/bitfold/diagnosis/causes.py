"""Finds the weights that a model's error comes from, by quantizing one at a time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.diagnosis.outputs import Example, Outputs, relative_error
from bitfold.errors import InputError
from bitfold.formats.packing import as_matrices
from bitfold.formats.qarray import QArray, from_matrices
from bitfold.ops.spans import Span, dot_columns
from bitfold.progress_bars import progress_bar
from bitfold.transform.hooks.hooked import Hooked, refuse_hooks, take_span
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, places
from bitfold.transform.wrappers.quantized import unwrapped


@dataclasses.dataclass(frozen=True)
class Cause:
    """One weight that costs quality.

    Attributes:
      path: As in the report.
      kind: "weight" if its own rounding does most of the harm, or else "activations".
      error: The relative RMS error of the outputs if only this weight is quantized.
      remedy: What to do about it.
    """

    path: str
    kind: str
    error: float
    remedy: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Switched(Hooked):
    """Runs on the kernel or else on `values`. The choice is data, so it is compiled once."""

    values: jax.Array  # float32 [flat columns, depth]
    uses_kernel: jax.Array

    @staticmethod
    def of(weight: QArray, values: Any) -> "_Switched":
        padding = (0, 0), (0, weight.pitch - weight.columns), (0, 0)
        flat = np.pad(as_matrices(np.asarray(values, np.float32), weight.axes), padding)
        return _Switched(weight, jnp.asarray(flat.reshape(-1, weight.depth)), jnp.asarray(False))

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        plain = dot_columns(x.astype(jnp.float32), take_span(self.values, span), sizes)
        return jnp.where(self.uses_kernel, y, plain)

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.where(self.uses_kernel, columns, self.values[ids])

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        matrices = self.values.reshape(-1, self.pitch, self.depth)[:, : self.columns]
        return jnp.where(self.uses_kernel, values, from_matrices(matrices, self.weight))


def find_causes(
    qmodel: Any, model: Any, example: Example, expected: Outputs, count: int
) -> tuple[Cause, ...]:
    """Returns the `count` worst weights, worst first. It runs the model once for each weight."""
    quantized = unwrapped(qmodel)
    refuse_hooks(quantized, "Find causes without them.")
    (skeleton, arrays, _), paths = flatten(quantized), [place.path for place in places(quantized)]
    originals, firsts = flatten(as_pytree(model)).arrays, first_occurrences(arrays)
    if [x.shape for x in originals] != [x.shape for x in arrays]:
        raise InputError("The models' weights differ in shape. Pass the model that was quantized.")
    switched = {
        i: _Switched.of(arrays[i], originals[i]) for i in firsts if isinstance(arrays[i], QArray)
    }

    def error_with(index: int, weight: _Switched) -> float:
        own = switched | {index: weight}
        trial = skeleton.build([own.get(first, arrays[first]) for first in firsts])
        return relative_error(example.outputs(trial), expected)

    errors = {}
    with progress_bar("Finding causes") as progress:
        for index, weight in switched.items():
            on_kernel = dataclasses.replace(weight, uses_kernel=jnp.asarray(True))
            errors[index] = error_with(index, on_kernel)
            progress(len(errors), len(switched))

    def cause(index: int) -> Cause:
        w = arrays[index]
        rounded = error_with(index, _Switched.of(w, w.dequantize()))
        kind = "weight" if rounded**2 >= errors[index] ** 2 / 2 else "activations"
        return Cause(paths[index], kind, errors[index], _remedy(w, kind))

    return tuple(map(cause, sorted(errors, key=errors.__getitem__, reverse=True)[:count]))


def _remedy(w: QArray, kind: str) -> str:
    if kind == "weight":
        return 'give it "int8", or leave it in float' if w.format.bits < 8 else "leave it in float"
    calibrate = "calibrate, with method=bitfold.gptq(batches), or " * (w.format.channels == "plain")
    return f'its inputs have outliers: {calibrate}give it activations="float"'
