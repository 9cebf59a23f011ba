"""Vector quantizers as layers.

Each is called with `x` `[..., I]` and `paddings` `[...]`, and returns a `vq.Result`. With `groups`,
a codebook is `[codes, groups, features]`, and ids and vectors have an axis of groups.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from bitfold import vq
from bitfold._compat.nnx import values
from bitfold.errors import InputError
from bitfold.nn.variables import Fixed
from bitfold.ops.lookup import checked_ids
from bitfold.vq.codes import check_count, unit


class _CodebookLayer(nnx.Module):
    codebook: nnx.Variable

    def encode(self, x: ArrayLike, paddings: ArrayLike | None = None) -> jax.Array:
        """Returns the ids that evaluation mode gives, and changes no state."""
        return self._evaluate(x, paddings).ids

    def decode(self, ids: ArrayLike) -> jax.Array:
        return vq.decode(ids, self.codebook[...])

    def __call__(self, x: ArrayLike, paddings: ArrayLike | None = None) -> vq.Result:
        return self._evaluate(x, paddings)

    def _evaluate(self, x: ArrayLike, paddings: ArrayLike | None) -> vq.Result:
        raise NotImplementedError


class RandomProjectionVQ(_CodebookLayer):
    """`vq.random_projection`, with a Xavier uniform projection and normal codes, both fixed."""

    def __init__(
        self,
        in_features: int,
        codes: int,
        features: int,
        *,
        groups: int | None = None,
        normalize_inputs: bool = True,
        normalize_codebook: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("in_features", in_features)
        shape = _shape(codes, groups, features)
        self.normalize_inputs, self.metric = normalize_inputs, "dot" if normalize_codebook else "l2"
        self.projection = Fixed(_xavier(rngs, in_features, math.prod(shape[1:])))
        codebook = jax.random.normal(rngs.params(), shape, jnp.float32)
        self.codebook = Fixed(unit(codebook) if normalize_codebook else codebook)

    def _evaluate(self, x: ArrayLike, paddings: ArrayLike | None) -> vq.Result:
        projection, codebook = values((self.projection, self.codebook))
        return vq.random_projection(
            x,
            projection,
            codebook,
            paddings,
            normalize_inputs=self.normalize_inputs,
            metric=self.metric,
        )


class KMeansVQ(_CodebookLayer):
    """`vq.quantize`, whose codebook is a parameter that the optimizer trains."""

    def __init__(
        self,
        codes: int,
        features: int,
        *,
        beta: float,
        groups: int | None = None,
        normalize_inputs: bool = False,
        normalize_codebook: bool = False,
        rotate: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.beta, self.rotate = beta, rotate
        self.normalize_inputs, self.normalize_codebook = normalize_inputs, normalize_codebook
        self.codebook = nnx.Param(_small_codes(rngs, _shape(codes, groups, features)))

    def decode(self, ids: ArrayLike) -> jax.Array:
        return unit(super().decode(ids)) if self.normalize_codebook else super().decode(ids)

    def _evaluate(self, x: ArrayLike, paddings: ArrayLike | None) -> vq.Result:
        names = "beta", "normalize_inputs", "normalize_codebook", "rotate"
        return vq.quantize(x, self.codebook[...], paddings, **{n: getattr(self, n) for n in names})


class MovingAverageVQ(_CodebookLayer):
    """`vq.MovingAverages`, with its `options`. It learns from each call until `eval()`."""

    def __init__(
        self,
        codes: int,
        features: int,
        *,
        beta: float,
        groups: int | None = None,
        rotate: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.beta, self.rotate, self.use_running_average = beta, rotate, False
        codebook = _small_codes(rngs, _shape(codes, groups, features))
        state = vq.MovingAverages.create(rngs.params(), codebook, **options)
        arrays, self._structure = jax.tree.flatten(state)
        self.codebook, self.counts, self.debts, self.key_data = map(nnx.BatchStat, arrays)

    def __call__(self, x: ArrayLike, paddings: ArrayLike | None = None) -> vq.Result:
        if self.use_running_average:
            return self._evaluate(x, paddings)
        state = self._state().start(x, paddings)
        result = state(x, paddings, beta=self.beta, rotate=self.rotate)
        arrays = jax.tree.leaves(state.update(x, result.ids))
        for variable, array in zip(self._variables(), arrays, strict=True):
            variable.set_value(array)
        return result

    def set_view(self, use_running_average: bool | None = None) -> None:
        """The hook through which `nnx.view` sets the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _evaluate(self, x: ArrayLike, paddings: ArrayLike | None) -> vq.Result:
        return self._state()(x, paddings, beta=self.beta, rotate=self.rotate)

    def _state(self) -> vq.MovingAverages:
        return jax.tree.unflatten(self._structure, values(self._variables()))

    def _variables(self) -> list[nnx.Variable]:
        return [self.codebook, self.counts, self.debts, self.key_data]


class GumbelVQ(_CodebookLayer):
    """`vq.gumbel`, which samples until `eval()`. `temperature` may be a function of the step."""

    def __init__(
        self,
        in_features: int,
        codes: int,
        features: int,
        *,
        temperature: float | Callable[[jax.Array], ArrayLike],
        groups: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("in_features", in_features)
        shape = _shape(codes, groups, features)
        choices = (*shape[1:-1], codes)
        self.temperature, self.deterministic = temperature, False
        kernel = _xavier(rngs, in_features, math.prod(choices)).reshape(-1, *choices)
        self.kernel, self.bias = nnx.Param(kernel), nnx.Param(jnp.zeros(choices, jnp.float32))
        self.codebook = nnx.Param(jax.random.uniform(rngs.params(), shape, jnp.float32, -1, 1))
        self.step, self.rngs = nnx.BatchStat(jnp.float32(0)), nnx.Rngs(rngs.params())

    def __call__(self, x: ArrayLike, paddings: ArrayLike | None = None) -> vq.Result:
        if self.deterministic:
            return self._evaluate(x, paddings)
        step = self.step[...]
        temperature = self.temperature(step) if callable(self.temperature) else self.temperature
        result = self._evaluate(x, paddings, temperature=temperature, key=self.rngs())
        self.step[...] = step + 1
        return result._replace(extras=result.extras | {"step": step})

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook through which `nnx.view` sets the mode."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _evaluate(self, x: ArrayLike, paddings: ArrayLike | None, **sampling: Any) -> vq.Result:
        kernel, bias, codebook = values((self.kernel, self.bias, self.codebook))
        return vq.gumbel(x, kernel, bias, codebook, paddings, **sampling)


class ResidualVQ(nnx.Module):
    """`vq.residual` over `KMeansVQ` or `MovingAverageVQ` layers. With groups, it is grouped RVQ."""

    def __init__(self, stages: Sequence[KMeansVQ | MovingAverageVQ]) -> None:
        if not stages or not all(isinstance(s, KMeansVQ | MovingAverageVQ) for s in stages):
            raise InputError("ResidualVQ needs a list of KMeansVQ or MovingAverageVQ layers.")
        self.stages = nnx.List(stages)

    def __call__(self, x: ArrayLike, paddings: ArrayLike | None = None) -> vq.Result:
        return vq.residual(list(self.stages), x, paddings)

    def encode(self, x: ArrayLike, paddings: ArrayLike | None = None) -> jax.Array:
        return vq.residual([stage._evaluate for stage in self.stages], x, paddings).ids

    def decode(self, ids: ArrayLike) -> jax.Array:
        """Takes the ids of all stages on the last axis, or the first few for a lower bit rate."""
        ids = checked_ids(ids)
        if not (ids.ndim and 1 <= ids.shape[-1] <= len(self.stages)):
            raise InputError(f"ids must end in 1 to {len(self.stages)} stages, not {ids.shape}.")
        first, *later = (self.stages[i].decode(ids[..., i]) for i in range(ids.shape[-1]))
        return sum(later, first)


def _shape(codes: int, groups: int | None, features: int) -> tuple[int, ...]:
    sizes = {"codes": codes, **({} if groups is None else {"groups": groups}), "features": features}
    for name, size in sizes.items():
        check_count(name, size)
    return tuple(sizes.values())


def _xavier(rngs: nnx.Rngs, inputs: int, outputs: int) -> jax.Array:
    return nnx.initializers.xavier_uniform()(rngs.params(), (inputs, outputs), jnp.float32)


def _small_codes(rngs: nnx.Rngs, shape: tuple[int, ...]) -> jax.Array:
    """Draws uniform codes whose norm, over all groups together, is about 1."""
    limit = math.sqrt(3 / math.prod(shape[1:]))
    return jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit)
