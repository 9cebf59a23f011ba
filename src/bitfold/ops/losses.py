"""Losses over a vocabulary, which never hold more than a block of the logits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.ops.chunking import map_columns, map_rows
from bitfold.ops.lookup import check_table, transposed
from bitfold.ops.matmul import matmul, product_spec

_LOGITS_AT_ONCE = 3 * 2**20  # Not a power of two: such strides cause cache conflicts.
_MIN_TOKENS, _MIN_POSITIONS = 256, 128  # Per block. Smaller matmuls are slow.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """The operands of logits, not yet multiplied. `multiply` gets a packed table as `[M, V]`."""

    x: jax.Array
    table: Any
    bias: jax.Array | None = None
    axis: int = dataclasses.field(default=0, metadata=_STATIC)  # The table's vocabulary axis.
    soft_cap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    abs_cap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    multiply: Callable[..., jax.Array] = dataclasses.field(default=matmul, metadata=_STATIC)

    @property
    def vocabulary(self) -> int:
        return self.table.shape[self.axis]

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.table, jax.Array | np.ndarray)

    def checked(self) -> "Logits":
        check_table(self.table, self.axis)
        x, width = jnp.asarray(self.x), self.table.shape[1 - self.axis]
        if x.shape[-1:] != (width,) or not self.vocabulary:
            raise InputError(f"The table {self.table.shape} needs x [..., {width}], not {x.shape}.")
        if not all(jnp.issubdtype(each.dtype, jnp.floating) for each in (x, self.table)):
            raise UsageError(f"x and the table must be floats, not {x.dtype}, {self.table.dtype}.")
        if self.bias is not None and np.shape(self.bias) != (self.vocabulary,):
            raise InputError(f"bias must be [{self.vocabulary}], not {np.shape(self.bias)}.")
        for name in ("soft_cap", "abs_cap"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"{name} is {getattr(self, name)}. Give a positive one, or None.")
        return dataclasses.replace(self, x=x)

    def raw(self) -> jax.Array:
        """Returns float32 `[..., vocabulary]`, before the caps."""
        spec = product_spec(self.x, self.table, self.axis)
        return meshes.automatically(Logits._product, spec, self)

    def capped(self, raw: jax.Array) -> jax.Array:
        logits = soft_capped(raw, self.soft_cap)
        return jnp.clip(logits, -self.abs_cap, self.abs_cap) if self.abs_cap else logits

    def _product(self) -> jax.Array:
        if self.is_packed:
            table = self.table if self.axis else transposed(self.table)
            y = self.multiply(self.x.astype(jnp.float32), table)
        else:
            summed = [self.x.ndim - 1], [1 - self.axis]
            y = jnp.tensordot(self.x, self.table, summed, preferred_element_type=jnp.float32)
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias.astype(jnp.float32), y.shape)


def soft_capped(logits: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(logits / cap) if cap else logits


class Summary(NamedTuple):
    """What losses need to know of each position's logits `l`, with its target `t`."""

    best: jax.Array  # max(l), with no gradient.
    argmax: jax.Array
    spread: jax.Array  # sum(exp(l - best))
    total: jax.Array  # sum(l)
    score: jax.Array  # sum(t * l)
    lead: jax.Array  # sum(exp(l - best) * (l - the first model's l))
    mass: Any = None  # sum(t)

    @property
    def normalizer(self) -> jax.Array:
        return self.best + jnp.log(self.spread)

    def cross_entropy(self, on_target: float = 1, on_all: float = 0, count: int = 0) -> jax.Array:
        """Returns the loss for the target `on_target * t + on_all`, over `count` classes."""
        loss = on_target * (self.mass * self.normalizer - self.score)
        return loss + on_all * (count * self.normalizer - self.total) if on_all else loss

    def divergence(self, first: "Summary") -> jax.Array:
        """Returns KL(this model || the first one)."""
        return self.lead / self.spread - (self.normalizer - first.normalizer)


def check_smoothing(smoothing: float) -> None:
    if not 0 <= smoothing <= 1:
        raise InputError(f"smoothing is {smoothing}. Give a share from 0 to 1.")


def summarize(models: Sequence[Logits], targets: jax.Array | None = None) -> list[Summary]:
    """Summarizes logits for the same positions. Targets are ids, or a distribution `[..., V]`."""
    spec = PartitionSpec(*meshes.axes_of(models[0].x)[:-1])
    return meshes.automatically(_summarize, spec, list(models), targets)


def _summarize(models: list[Logits], targets: jax.Array | None) -> list[Summary]:
    *lead, _ = models[0].x.shape
    positions, vocabulary = math.prod(lead), models[0].vocabulary
    xs = [model.x.reshape(positions, model.x.shape[-1]) for model in models]
    if targets is not None:
        targets = lax.stop_gradient(targets).reshape(positions, *targets.shape[len(lead) :])
        targets = targets.astype(jnp.int32) if targets.dtype == jnp.uint32 else targets

    if any(model.is_packed for model in models):
        # A packed table has no gradient to sum over blocks, and is fastest in one piece.
        def of_rows(rows: Any) -> list[Summary]:
            own = [dataclasses.replace(m, x=x) for m, x in zip(models, rows[0], strict=True)]
            return _of_block(own, rows[1], jnp.arange(vocabulary, dtype=jnp.int32), True)

        found = map_rows(of_rows, (xs, targets), max(_MIN_POSITIONS, _LOGITS_AT_ONCE // vocabulary))
    else:
        found = _by_columns(models, xs, targets)
    if targets is not None:
        mass = targets.sum(1) if targets.ndim == 2 else (targets >= 0) & (targets < vocabulary)
        found = [summary._replace(mass=mass.astype(jnp.float32)) for summary in found]
    return jax.tree.map(lambda part: part.reshape(lead), found)


def _by_columns(models: list[Logits], xs: list[jax.Array], targets: Any) -> list[Summary]:
    ids, distribution = (None, targets) if np.ndim(targets) == 2 else (targets, None)
    arrays, structure = jax.tree.flatten(([(m.table, m.bias) for m in models], distribution))
    axes = [axis for m in models for axis in ([m.axis] if m.bias is None else [m.axis, 0])]
    axes += [] if distribution is None else [1]
    settings = [(dataclasses.replace(m, x=None, table=None, bias=None), m.x.dtype) for m in models]  # type: ignore[arg-type]

    def of_columns(shared: Any, blocks: list[jax.Array], *tokens: Any) -> list[Summary]:
        (xs, ids), (weights, distribution) = shared, jax.tree.unflatten(structure, blocks)
        own = [
            dataclasses.replace(model, x=x.astype(dtype), table=table, bias=bias)
            for (model, dtype), x, (table, bias) in zip(settings, xs, weights, strict=True)
        ]
        return _of_block(own, ids if distribution is None else distribution, *tokens)

    xs = [x.astype(jnp.float32) for x in xs]  # Gradients of `x` are summed over blocks.
    size = min(_LOGITS_AT_ONCE // max(1, len(xs[0])), models[0].vocabulary // 16)
    return list(
        map(_merge, map_columns(of_columns, (xs, ids), arrays, axes, max(_MIN_TOKENS, size)))
    )


def _of_block(models: list[Logits], targets: Any, tokens: jax.Array, counted: Any) -> list[Summary]:
    """Summarizes the logits `[positions, len(tokens)]` of those `tokens` that are `counted`."""
    each = [model.capped(model.raw()) for model in models]
    tokens, counted = (jnp.broadcast_to(row, each[0].shape) for row in (tokens, counted))

    def summary(logits: jax.Array) -> Summary:
        real = jnp.where(counted, logits, -jnp.inf)
        best = lax.stop_gradient(real).max(-1, initial=np.finfo(np.float32).min)
        weights = jnp.exp(real - best[:, None])
        score = lead = jnp.zeros_like(best)
        if np.ndim(targets) == 1:
            score = jnp.where(counted & (tokens == targets[:, None]), logits, 0).sum(-1)
        elif targets is not None:
            score = (targets * jnp.where(counted & (targets != 0), logits, 0)).sum(-1)
        if logits is not each[0]:
            lead = (weights * (logits - each[0])).sum(-1)
        argmax = jnp.where(real == best[:, None], tokens, np.iinfo(np.int32).max).min(-1)
        total = jnp.where(counted, logits, 0).sum(-1)
        return Summary(best, argmax, weights.sum(-1), total, score, lead)

    return list(map(summary, each))


def _merge(blocks: Summary) -> Summary:
    best = lax.stop_gradient(blocks.best)
    highest = best.max(0, keepdims=True)
    factors, add = jnp.exp(best - highest), functools.partial(jnp.sum, axis=0)
    return Summary(
        best=highest[0],
        argmax=jnp.where(best == highest, blocks.argmax, np.iinfo(np.int32).max).min(0),
        spread=add(blocks.spread * factors),
        total=add(blocks.total),
        score=add(blocks.score),
        lead=add(blocks.lead * factors),
    )
