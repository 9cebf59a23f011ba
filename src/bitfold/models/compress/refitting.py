"""Rounds a quantized language model's layers again, so that each makes up for those before it.

Calibration rounds every matrix as if its inputs were exact. Here the quantized model and the
original run side by side, and before a matrix is rounded, it is given the least-squares change that
brings its outputs back to the original's. This is close to QEP (Arai and Ichikawa, 2025), but an
output projection also corrects the error that the residual stream already holds.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.models import network
from bitfold.models.compress import corpus
from bitfold.models.compress.layerwise import layerwise_statistics
from bitfold.models.families.building_blocks import Params, linear, scope
from bitfold.models.families.gpt2 import Gpt2
from bitfold.models.families.granite import Granite
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import Attention, GatedMlp
from bitfold.models.families.protocol import DecoderFamily, Sublayer
from bitfold.models.language_model import LanguageModel
from bitfold.ptq.encoding import encode_all
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.statistics import StackStatistics, moved
from bitfold.transform.planning import Plan, Target

BATCH = 4  # Sequences.
# The share of the least-squares change that is made. All of it would shrink every layer's outputs.
_SHARE = 0.5
_SHRINKAGE = 6.0  # The covariance shrinks toward its diagonal by this times features / rows.

Sums = tuple[jax.Array, jax.Array]  # The sums of `x.T @ x` and of `x.T @ error`.


class _Section(NamedTuple):
    """One sublayer of a kind of layer."""

    config: Llama | Gpt2
    layer: int
    sublayer: Sublayer


def can_refit(config: DecoderFamily) -> bool:
    """Whether every layer is attention and a dense MLP, whose results join the stream unchanged."""
    if not isinstance(config, Llama | Gpt2) or isinstance(config, Granite):
        return False
    return all(isinstance(part, Attention | GatedMlp) for part in (*config.attention, *config.mlp))


def refit(original: LanguageModel, params: Params, ids: np.ndarray, done: int) -> Iterator[Params]:
    """Yields all of `params` after each layer but the first `done`, which are refitted already."""
    config, params = cast(Llama | Gpt2, original.config), dict(params)
    found = _statistics(original, ids[: corpus.SEQUENCES])
    embed = jax.jit(functools.partial(network.run, functools.partial(network.embed_alone, config)))
    batches = ids[: len(ids) // BATCH * BATCH].reshape(-1, BATCH, ids.shape[1])
    ours, theirs = (
        [embed(outer, batch) for batch in batches]
        for outer in (network.outside_layers(config, each) for each in (params, original.params))
    )
    for index, first in enumerate(network.first_of_each_kind(config)):
        prefix = config.layer_prefix(index)
        own, true, statistics = (scope(each, prefix) for each in (params, original.params, found))
        for sublayer in config.sublayers:
            section = _Section(config, first, sublayer)
            if index < done:
                _advance(section, true, theirs)
            else:
                _refit_sublayer(section, own, true, statistics, ours, theirs)
            _advance(section, own, ours)
        if index >= done:
            params |= {prefix + name: w for name, w in own.items()}
            yield dict(params)


def _statistics(original: LanguageModel, ids: np.ndarray) -> dict[str, StackStatistics]:
    plan = Plan(original, None, original.example, {})
    with layerwise_statistics(plan, original.config, ids, StepCounter()) as source:
        sweep = source.sweep(list(plan.targets))
        return {p: moved(own, to_device=False) for found in sweep for p, own in found.items()}


def _refit_sublayer(
    section: _Section,
    own: Params,
    true: Params,
    found: dict[str, StackStatistics],
    ours: list[jax.Array],
    theirs: list[jax.Array],
) -> None:
    """Replaces the sublayer's weights in `own`, and moves the original's states past it."""
    names = [f"{name}.weight" for name in section.sublayer.inputs]
    output = f"{section.sublayer.output}.weight"
    rows, floats = len(ours) * ours[0][..., 0].size, _in_float(own)
    pairs = zip(ours, theirs, strict=True)
    inputs, change = _solve((_input_sums(section, floats, true, *pair) for pair in pairs), rows)
    own |= _round({n: true[n] + jnp.matmul(change, true[n]) for n in names}, own, found, inputs)

    floats = _in_float(own | {output: true[output]})
    _advance(section, true, theirs)
    pairs = zip(ours, theirs, strict=True)
    inputs, change = _solve((_output_sums(section, floats, *pair) for pair in pairs), rows)
    own |= _round({output: true[output] + change}, own, found, inputs)


def _solve(sums: Iterable[Sums], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs' covariance, and a share of the matrix that predicts errors from them."""
    import scipy.linalg  # Slow to import.

    add: Callable[[Any, Any], Any] = functools.partial(jax.tree.map, np.add)
    inputs, errors = functools.reduce(add, map(jax.device_get, sums))
    if not (np.isfinite(inputs).all() and np.isfinite(errors).all()):
        raise InputError("The models' activations are not finite. Check their weights.")
    energy = np.diag(inputs).astype(np.float64)
    ridge = energy * (_SHRINKAGE * len(energy) / rows + 1e-4) + 1e-4 * np.median(energy) + 1e-30
    change = scipy.linalg.cho_solve(scipy.linalg.cho_factor(inputs + np.diag(ridge)), errors)
    return inputs, (_SHARE * change).astype(np.float32)


def _round(
    weights: Params, old: Params, found: dict[str, StackStatistics], inputs: np.ndarray
) -> Params:
    """Packs weights as the `old` ones are. Those in float or tiers, or with fixed steps, stay."""
    formats = {
        name: w.format
        for name in weights
        if type(w := old[name]) is QArray and not w.format.fixed_bits
    }
    for statistics in (each for name in formats for each in found[name].values()):
        statistics.blend_inputs(inputs)
    targets = {name: Target(weights[name].astype(old[name].dtype), (0,)) for name in formats}
    return {name: o.packed for name, o in encode_all(targets, formats, "gptq", found).items()}


def _in_float(params: Params) -> Params:
    """Dequantizes, so that layers share their compiled programs whatever their formats."""
    return {name: w.dequantize() if isinstance(w, QArray) else w for name, w in params.items()}


def _advance(section: _Section, params: Params, states: list[jax.Array]) -> None:
    floats = _in_float(params)
    for index, x in enumerate(states):
        states[index] = _run(section, floats, x)[1].block_until_ready()


def _inputs(section: _Section, params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns what the sublayer's input projections multiply, and what its output one does."""
    config, layer, sublayer = section
    is_mlp = sublayer == config.mlp[layer].names
    h = config.norm(params, config.block_norms[is_mlp], x)
    if is_mlp:
        return h, config.mlp[layer].inner(params, h)
    positions = network.whole_sequences(config, layer, x)
    return h, config.attention[layer].inner(params, h, None, positions)[0]


@jax.jit(static_argnums=0)
def _run(section: _Section, params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the output projection's input, and the states after it."""
    _, inner = _inputs(section, params, x)
    return inner, x + linear(params, section.sublayer.output, inner)


@jax.jit(static_argnums=0)
def _input_sums(section: _Section, own: Params, true: Params, ours: Any, theirs: Any) -> Sums:
    x = _inputs(section, own, ours)[0]
    return _sums(x, _inputs(section, true, theirs)[0] - x)


@jax.jit(static_argnums=0)
def _output_sums(section: _Section, own: Params, ours: jax.Array, wanted: jax.Array) -> Sums:
    x, states = _run(section, own, ours)
    # A norm follows, so an error counts by the size of its state. A few states are huge.
    power = jnp.mean(wanted * wanted, -1, keepdims=True)
    weights = jax.lax.rsqrt(power + section.config.norm.epsilon)
    return _sums(x * weights, (wanted - states) * weights)


def _sums(x: jax.Array, error: jax.Array) -> Sums:
    x, error = jax.lax.collapse(x, 0, 2), jax.lax.collapse(error, 0, 2)
    return x.T @ x, x.T @ error
