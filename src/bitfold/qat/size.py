"""Keeps the widths that `StepRange` quantizers learn within a size, around an Optax optimizer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bitfold._compat import nnx
from bitfold.errors import InputError
from bitfold.qat.quantizers import StepRange
from bitfold.transform.pytrees.trees import dotted

if TYPE_CHECKING:
    import optax  # Slow to import.

Quantizers = dict[str, StepRange]  # By path.


def sizes(model: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the bits of each weight and bias, and of each activation, that has a `StepRange`."""
    found = _find(model).values()
    weights, activations = (
        jnp.array([q.size() for q in found if q.activation == kind]) for kind in (False, True)
    )
    return weights, activations


def size_penalty(
    weight_sizes: Sequence[float] | jax.Array,
    activation_sizes: Sequence[float] | jax.Array = (),
    *,
    weight_budget: float | None = None,
    activation_budget: float | None = None,
    mode: str = "sum",
    unit: float = 8000.0,
    weight_lambda: float = 1e-4,
    activation_lambda: float = 1e-4,
    strength: ArrayLike = 1.0,
) -> jax.Array:
    """Returns `strength` times the sum of `lambda * excess**2` over the budgets that are given.

    Sizes are in bits, and budgets in units of `unit` bits: kilobytes by default. The activations
    count by their "sum", or by their "max", as `mode` says. This is Uhlich et al.'s (2020) penalty.
    """
    if mode not in ("sum", "max"):
        raise InputError(f"Unknown mode {mode!r}. Use sum or max.")
    weights, activations = (jnp.asarray(x, jnp.float32) for x in (weight_sizes, activation_sizes))
    total = activations.sum()
    if mode == "max":  # In a tie, each maximum gets the whole gradient.
        fixed = jax.lax.stop_gradient(activations)
        largest = fixed.max(initial=0)
        total = largest + jnp.where(fixed == largest, activations - fixed, 0).sum()
    terms = (
        (weights.sum(), weight_budget, weight_lambda),
        (total, activation_budget, activation_lambda),
    )
    excess = (
        factor * jnp.square(jax.nn.relu(size / unit - budget))
        for size, budget, factor in terms
        if budget is not None
    )
    return jnp.multiply(strength, sum(excess, jnp.float32(0)))


def penalize_size(
    model: Any, strength: float | Callable[[jax.Array], ArrayLike] = 1.0, **options: Any
) -> "optax.GradientTransformation":
    """Adds the gradient of `size_penalty`, with these `options`. Chain it before the optimizer.

    `model` is the calibrated pytree whose parameters will be trained. `strength` may be a schedule.
    """
    import optax

    size_penalty(*sizes(model), **options)  # Checks the options.
    if all(options.get(f"{kind}_budget") is None for kind in ("weight", "activation")):
        raise InputError("A size penalty needs a weight_budget or an activation_budget.")
    templates = _find(model)

    def update(gradients: Any, count: Any, params: Any = None) -> tuple[Any, Any]:
        now = strength(count) if callable(strength) else strength
        extra = jax.grad(lambda found: size_penalty(*sizes(found), strength=now, **options))(
            _read(templates, params)
        )
        summed = jax.tree.map(jnp.add, _read(templates, gradients), extra)
        return _write(summed, gradients), optax.safe_increment(count)

    return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), update)


def constrain(
    optimizer: "optax.GradientTransformation", model: Any
) -> "optax.GradientTransformationExtraArgs":
    """Wraps an optimizer so that the steps and ranges of the calibrated `model` stay sound.

    Their gradients are clipped to the size of the step, and each update ends as `projected` does.
    """
    import optax

    templates, inner = _find(model), optax.with_extra_args_support(optimizer)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        before = _read(templates, params)
        clipped = {
            path: jax.tree.map(lambda g, q=before[path]: jnp.clip(g, -q.step, q.step), own)
            for path, own in _read(templates, gradients).items()
        }
        updates, state = inner.update(_write(clipped, gradients), state, params, **extra)
        moved = jax.tree.map(jnp.add, before, _read(templates, updates))
        after = {path: quantizer.projected() for path, quantizer in moved.items()}
        return _write(jax.tree.map(jnp.subtract, after, before), updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _path(keys: Sequence[Any]) -> str:
    """Is the same in an NNX module as in its state, whether or not that holds variables."""
    return dotted(keys).removesuffix(".value")


def _find(model: Any) -> Quantizers:
    nodes = jax.tree.leaves_with_path(model, lambda node: isinstance(node, StepRange))
    found = {_path(keys): nnx.values(node) for keys, node in nodes if isinstance(node, StepRange)}
    if not found:
        raise InputError("This model has no StepRange quantizer, so it learns no widths.")
    for quantizer in found.values():
        quantizer.width()  # Refuses one that is not calibrated.
    return found


def _fields(path: str) -> dict[str, str]:
    return {name: f"{path}.{name}".lstrip(".") for name in ("step", "range")}


def _read(templates: Quantizers, tree: Any) -> Quantizers:
    """Returns the quantizers with their arrays from a tree of parameters, gradients or updates."""
    leaves = {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}
    try:
        return {
            path: dataclasses.replace(q, **{name: leaves[at] for name, at in _fields(path).items()})
            for path, q in templates.items()
        }
    except KeyError as error:
        raise InputError(
            f"The parameters lack {error}. Pass params to update(), laid out as the model is."
        ) from None


def _write(found: Quantizers, tree: Any) -> Any:
    new = {at: getattr(q, name) for path, q in found.items() for name, at in _fields(path).items()}
    return jax.tree.map_with_path(lambda keys, leaf: new.get(_path(keys), leaf), tree)
