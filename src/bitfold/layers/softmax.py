"""The softmax head that shares its table with an embedding, in Lingvo's two conventions."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.ops.lookup import checked_ids
from bitfold.ops.losses import Logits, check_smoothing, summarize
from bitfold.sharding.annotations import Annotation, constrain, hashable

_CHOICES = {"convention": ("full", "gshard"), "denominator": (None, "weights", "positions")}


class Loss(NamedTuple):
    """Losses are float32. Train on `mean + z_loss`."""

    mean: jax.Array
    z_loss: jax.Array
    per_example: jax.Array  # [...]
    total: jax.Array
    total_weight: jax.Array
    argmax: jax.Array  # int32 [...]
    logits: jax.Array | None = None  # This and `log_probs`: [..., V] in x.dtype, if requested.
    log_probs: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Head:
    """Computes logits `[..., V]` and a loss from hidden states `[..., M]` and a table.

    Attributes:
      convention: "full" smooths only id targets, by `smoothing / (V - 1)` on each other class.
        "gshard" divides the states by `sqrt(M)`, and smooths any target by `smoothing / V`.
      soft_cap, abs_cap: Logits become `soft_cap * tanh(logits / soft_cap)`, and are then clipped.
      z_weight: The weight of the z-loss, `logsumexp(logits) ** 2`.
      denominator: What the mean divides by: "weights" (the default of "full") or "positions".
      smooth_in_evaluation: Whether to smooth when `training` is false. By default only "full" does.
      vocabulary_axis: 0 for a table `[V, M]`, or 1 for `[M, V]`.
      sharding: An annotation for the logits. In a loss, they are sharded as the table is.
    """

    convention: str = "full"
    _: dataclasses.KW_ONLY
    soft_cap: float | None = None
    abs_cap: float | None = None
    smoothing: float = 0.0
    z_weight: float = 0.0
    denominator: str | None = None
    smooth_in_evaluation: bool | None = None
    vocabulary_axis: int = 0
    sharding: Annotation = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sharding", hashable(self.sharding))
        check_smoothing(self.smoothing)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"Unknown {name} {getattr(self, name)!r}. Use one of {choices}.")

    def logits(
        self, x: jax.Array, table: jax.Array | QArray, bias: jax.Array | None = None
    ) -> jax.Array:
        """Returns the logits in the dtype of `x`."""
        logits = self._logits(x, table, bias)
        return self._capped(logits).astype(logits.x.dtype)

    def loss(
        self,
        x: jax.Array,
        table: jax.Array | QArray,
        ids: jax.Array | None = None,
        *,
        distribution: jax.Array | None = None,
        weights: jax.Array | None = None,
        bias: jax.Array | None = None,
        training: bool = True,
        with_logits: bool = False,
    ) -> Loss:
        """Returns the cross-entropy. The full logits are materialized only with `with_logits`.

        `ids` and `weights` are `[...]` or `[..., 1]`. A `distribution` `[..., V]` replaces the ids.
        """
        logits = self._logits(x, table, bias)
        lead = logits.x.shape[:-1]
        if distribution is not None:
            targets = jnp.asarray(distribution, jnp.float32)
            if targets.shape != (wanted := (*lead, logits.vocabulary)):
                raise InputError(f"distribution must have the shape {wanted}, not {targets.shape}.")
        elif ids is not None:
            targets = _by_position("ids", checked_ids(ids), lead)
        else:
            raise InputError("There are no targets. Pass ids or distribution.")
        if weights is not None:
            weights = _by_position("weights", jnp.asarray(weights, jnp.float32), lead)
        loss = self._loss(logits, targets, weights, training)
        if not with_logits:
            return loss
        capped, dtype = self._capped(logits), logits.x.dtype
        log_probs = jax.nn.log_softmax(capped)
        return loss._replace(logits=capped.astype(dtype), log_probs=log_probs.astype(dtype))

    def _logits(self, x: jax.Array, table: jax.Array | QArray, bias: jax.Array | None) -> Logits:
        logits = Logits(x, table, bias, self.vocabulary_axis, self.soft_cap, self.abs_cap).checked()
        if self.convention == "full":
            return logits
        return dataclasses.replace(logits, x=logits.x * logits.x.shape[-1] ** -0.5)

    def _capped(self, logits: Logits) -> jax.Array:
        return logits.capped(constrain(logits.raw(), self.sharding))

    @jax.jit(static_argnums=(0, 4))
    def _loss(
        self, logits: Logits, targets: jax.Array, weights: jax.Array | None, training: bool
    ) -> Loss:
        is_full, classes = self.convention == "full", logits.vocabulary
        always = is_full if self.smooth_in_evaluation is None else self.smooth_in_evaluation
        is_smooth = (training or always) and not (is_full and targets.ndim == logits.x.ndim)
        share = self.smoothing * is_smooth
        on_all = share / max(1, classes - is_full)
        (summary,) = summarize([logits], targets)
        losses = summary.cross_entropy(1 - share - on_all * is_full, on_all, classes)

        spec = PartitionSpec(*meshes.axes_of(losses))
        weights = jnp.ones_like(losses) if weights is None else weights
        weights = meshes.automatically(jnp.asarray, spec, weights)
        total, total_weight = (weights * jnp.where(weights != 0, losses, 0)).sum(), weights.sum()
        squares = (weights * jnp.square(jnp.where(weights != 0, summary.normalizer, 0))).sum()
        if (self.denominator or ("weights" if is_full else "positions")) == "weights":
            count = total_weight + 1e-6 * is_full
        else:
            count = jnp.float32(losses.size)
        z_loss = self.z_weight * _ratio(squares, total_weight if is_full else count)
        return Loss(_ratio(total, count), z_loss, losses, total, total_weight, summary.argmax)


def _by_position(name: str, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if values.shape not in (shape, (*shape, 1)):
        raise InputError(
            f"{name} must have the shape {shape} or {(*shape, 1)}, not {values.shape}."
        )
    return values.reshape(shape)


def _ratio(total: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(count != 0, total / jnp.where(count != 0, count, 1), 0)
