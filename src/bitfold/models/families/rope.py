"""Rotary position embeddings (Su et al., 2021), with the scalings that transformers defines."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.protocol import Positions
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_MAX_HEAD_SIZE = 4096

Rotation = tuple[jax.Array, jax.Array]


class Yarn(NamedTuple):
    """YaRN's (Peng et al., 2023) settings, for a model with the default betas and amplitude."""

    factor: float
    original_context: int
    truncates: bool


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary positions: pair `i` of a head of size H turns by `base**(-2i/H) / divisors[i]`.

    As in transformers, feature `i` is paired with feature `i + H / 2`. If there are too few
    divisors, H is twice their number, and the rest of a head stays as it is.

    Attributes:
      context: For a kind whose angles change with the length, the most tokens before they do.
      long_divisors: LongRoPE's, for all tokens of a sequence that is longer.
      growth: Dynamic RoPE's factor, by which the base of a longer sequence grows with it.
      yarn: YaRN's settings, if they alone determine `divisors` and `amplitude`.
    """

    kind: str
    base: float
    divisors: tuple[float, ...]
    amplitude: float = 1.0
    context: int | None = None
    long_divisors: tuple[float, ...] = ()
    growth: float | None = None
    yarn: Yarn | None = None

    @staticmethod
    def read(
        settings: Settings, head_size: int, may_be_partial: bool = False, harmless: str = ""
    ) -> "Rope":
        """Reads `rope_parameters`, or its older spellings. `harmless` is as in `Settings`."""
        if head_size % 2 or head_size > _MAX_HEAD_SIZE:
            raise InputError(
                f"{CONFIG} gives heads of size {head_size}, and RoPE needs an even size, "
                f"of at most {_MAX_HEAD_SIZE}."
            )
        return _read(settings, head_size, may_be_partial, harmless)

    def rotation(self, positions: Positions) -> Rotation:
        """Returns cosines and sines for each half of a head, `[2, B, T, 1, H / 2]`."""
        frequencies = self._frequencies(positions.lengths[:, None])
        angles = positions.ids.astype(jnp.float32)[..., None, None] * frequencies[:, None, None]
        cos, sin = self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)
        # Without the barrier, XLA would compute them again inside each layer.
        return jax.lax.optimization_barrier((jnp.stack([cos, cos]), jnp.stack([-sin, sin])))

    def _frequencies(self, lengths: jax.Array) -> jax.Array | np.ndarray:
        """Returns `[B or 1, H / 2]`, for sequences of `lengths` `[B, 1]`."""
        pairs = len(self.divisors)
        plain = _plain_frequencies(self.base, pairs)[None]
        short = (plain / self.divisors).astype(np.float32)
        if self.context is None:
            return short
        if self.growth is None:
            long = (plain / self.long_divisors).astype(np.float32)
        else:  # The base grows so that the lowest frequency is slowed by `stretch`.
            stretch = 1 + self.growth * (lengths.astype(jnp.float32) / self.context - 1)
            long = short * stretch ** -np.linspace(0, 1, pairs, dtype=np.float32)[None]
        return jnp.where(lengths > self.context, long, short)

    @staticmethod
    def apply(x: jax.Array, rotation: Rotation) -> jax.Array:
        """Rotates queries or keys `[B, T, heads, H]`."""
        cos, sin = rotation
        *halves, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        # XLA vectorizes a concatenation, but not a flip or a roll.
        turned = [halves[i] * cos[i] + halves[1 - i] * sin[i] for i in (0, 1)]
        return jnp.concatenate([*turned, rest], -1)


def read_ropes(
    settings: Settings,
    head_size: int | Mapping[str, int],
    usual: Mapping[str, tuple[float, dict[str, Any]]],
) -> list[Rope]:
    """Reads a `Rope` for each layer type, given the base and the scaling that older files imply."""
    sizes = dict.fromkeys(usual, head_size) if isinstance(head_size, int) else head_size
    by_type = settings.section("rope_parameters", {})

    def read(layer_type: str, base: float, scaling: dict[str, Any]) -> Rope:
        values = {
            "rope_parameters": by_type.get(layer_type, dict, {"rope_type": "default"}) | scaling,
            "rope_theta": base,
            "max_position_embeddings": settings.size("max_position_embeddings"),
        }
        return Rope.read(Settings(values), sizes[layer_type])

    ropes = [read(layer_type, *implied) for layer_type, implied in usual.items()]
    by_type.refuse_unknown("")
    return ropes


def _plain_frequencies(base: float, pairs: int) -> np.ndarray:
    return base ** (-np.arange(pairs) / pairs)


def _read(settings: Settings, head_size: int, may_be_partial: bool, harmless: str) -> Rope:
    # Old files have `rope_scaling`, which wins, and keep some of its keys at the top level.
    old, new = settings.section("rope_scaling", {}), settings.section("rope_parameters", {})
    rope = old if old.values else new
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise InputError(f"{CONFIG} has rope_parameters by layer type. Only one set is supported.")
    outer = [key for key in ("rope_theta", "partial_rotary_factor") if settings.has(key)]
    rope = rope.with_defaults(
        {key: settings.values[key] for key in outer} | {"rope_type": rope.values.get("type")}
    )
    # For this key alone, transformers lets the top level win.
    key, longest = "original_max_position_embeddings", settings.size("max_position_embeddings")
    is_proportional = rope.values["rope_type"] == "proportional"
    if not may_be_partial and not is_proportional:
        rope.require("partial_rotary_factor", 1.0)
    pairs = int(head_size * rope.number("partial_rotary_factor", 1)) // 2
    if not 0 < 2 * pairs <= head_size:
        raise InputError(f"{CONFIG} has a partial_rotary_factor that fits no head. Correct it.")
    result = _scaled_rope(rope, pairs, settings.number(key, rope.number(key, longest)), longest)
    if is_proportional:  # It has a whole head's frequencies, but the slowest pairs stand still.
        still = (math.inf,) * (head_size // 2 - pairs)
        result = dataclasses.replace(result, divisors=result.divisors + still)
    rope.warn_of_unknown(f"type factor finetuned mscale mscale_all_dim {harmless}")
    return result


def _scaled_rope(rope: Settings, pairs: int, context: float, longest: int) -> Rope:
    """`context` is the length that the model was trained on before it was scaled to `longest`."""
    kinds = "default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"
    kind = rope.choice("rope_type", kinds, "default")
    if (base := rope.number("rope_theta", 10000.0)) <= 1:
        raise InputError(f"{CONFIG} has rope_theta = {base}, which must be above 1. Correct it.")
    if kind == "default":
        return Rope(kind, base, (1.0,) * pairs)
    if kind == "dynamic":  # Within its context, it is the default one.
        return Rope("default", base, (1.0,) * pairs, context=longest, growth=rope.number("factor"))
    if kind == "proportional":
        return Rope(kind, base, (rope.number("factor", 1),) * pairs)
    if kind == "longrope":
        short, long = rope.numbers("short_factor"), rope.numbers("long_factor")
        if not len(short) == len(long) == pairs:
            raise InputError(f"{CONFIG} needs a short_factor and a long_factor of {pairs} numbers.")
        growth = math.log(max(rope.number("factor", longest / context), 1), max(context, 2))
        amplitude = rope.number("attention_factor", math.sqrt(1 + growth))
        if short == long:
            return Rope(kind, base, short, amplitude)
        return Rope(kind, base, short, amplitude, int(context), long)
    factor = rope.number("factor")
    if kind == "linear":
        return Rope(kind, base, (factor,) * pairs)

    # Both slow the low frequencies by `factor`, keep the high ones, and blend in between.
    amplitude, yarn = 1.0, None
    if kind == "llama3":
        turns = context * _plain_frequencies(base, pairs) / (2 * math.pi)
        bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        slowed = np.interp(turns, bounds, (1, 0))
    else:
        bounds = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
        low, high = (pairs * math.log(context / (2 * math.pi * turns), base) for turns in bounds)
        if truncates := rope.get("truncate", bool, True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - low) / ((high - low) or 1e-3), 0, 1)
        amplitude = rope.number("attention_factor", _yarn_amplitude(rope, factor))
        if bounds == (32, 1) and amplitude == _yarn_amplitude(Settings({}), factor):
            yarn = Yarn(factor, int(context), truncates)
    divisors = tuple((1 / (slowed / factor + 1 - slowed)).tolist())
    return Rope(kind, base, divisors, amplitude, yarn=yarn)


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
