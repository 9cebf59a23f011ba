"""A mixture of gated MLPs, of which each token meets the few that a router chooses."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold._compat.tracers import replaying
from bitfold.errors import InputError
from bitfold.io.joined import JoinedArray
from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes
from bitfold.models.families.parts import read_activation
from bitfold.models.families.protocol import Sublayer
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings
from bitfold.ops.backends.dispatch import current
from bitfold.ops.ragged import ragged_dot
from bitfold.ops.routing import Routes, route, sum_rows, take_rows

ROUTER, ROUTER_BIAS = "mlp.gate.weight", "mlp.gate.bias"
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"  # [experts, inputs, outputs]
BIAS = "_bias"  # Added to either name, it names any biases, [experts, outputs].
EXPERTS = Sublayer((GATE_UP,), DOWN)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """`count` MLPs of this inner `size`, of which a token meets `chosen`."""

    count: int
    chosen: int
    size: int
    activation: str
    normalized: bool = True  # The weights of the chosen ones add up to 1.
    biased: bool = False

    @classmethod
    def read(
        cls,
        settings: Settings,
        size: str = "intermediate_size",
        chosen: str = "num_experts_per_tok",
        **given: Any,
    ) -> Self:
        """`size` and `chosen` are those fields' keys. The count has either of two."""
        count = "num_local_experts" if settings.has("num_local_experts") else "num_experts"
        total, met = settings.size(count), settings.size(chosen)
        if met > total:
            raise InputError(f"{CONFIG} has a {chosen} above {count}. Correct it.")
        settings.ignore("num_experts router_aux_loss_coef router_jitter_noise")
        if "activation" not in given:
            given["activation"] = read_activation(settings)
        return cls(count=total, chosen=met, size=settings.size(size), **given)

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return (ROUTER, GATE_UP + BIAS, DOWN + BIAS) if self.biased else (ROUTER,)

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {
            ROUTER: (hidden, self.count),
            GATE_UP: (self.count, hidden, 2 * self.size),
            DOWN: (self.count, self.size, hidden),
        }
        if self.biased:
            shapes |= {name + BIAS: (self.count, shapes[name][-1]) for name in (GATE_UP, DOWN)}
            shapes[ROUTER_BIAS] = (self.count,)
        return shapes

    def __call__(self, params: Params, h: jax.Array) -> jax.Array:
        return self.mix(params, h, self.route(params, h))

    def gating(self, y: jax.Array) -> jax.Array:
        """Maps the outputs of `GATE_UP` to the inputs of `DOWN`."""
        gate, up = jnp.split(y, 2, axis=-1)
        return ACTIVATIONS[self.activation](gate) * up

    def route(self, params: Params, h: jax.Array) -> Routes:
        x = h.reshape(-1, h.shape[-1])
        return route(x, params[ROUTER], params.get(ROUTER_BIAS), self.chosen, self.normalized)

    def mix(self, params: Params, h: jax.Array, routes: Routes) -> jax.Array:
        """Returns for each token the weighted sum of its experts' results."""
        ids, weights, places, token_at, expert_at, sizes = routes
        if not (is_grouped := _is_worth_grouping(ids.size, self.count)):
            places = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
            token_at, expert_at = places.ravel() // self.chosen, ids.ravel()

        def project(name: str, x: jax.Array) -> jax.Array:
            if is_grouped:
                y = _ragged_dot(x, params[name], sizes)
            else:
                y = jnp.einsum("ri,rio->ro", x, params[name][expert_at].astype(jnp.float32))
            return y + take_rows(params[name + BIAS], expert_at) if self.biased else y

        x = take_rows(h.reshape(-1, h.shape[-1]), token_at)
        y = project(DOWN, self.gating(project(GATE_UP, x)))
        return sum_rows(y, places, weights).reshape(h.shape)


def _is_worth_grouping(picks: int, experts: int) -> bool:
    """The CPU's kernels skip idle experts. Elsewhere, a few picks had better gather their own."""
    has_kernels = replaying.value and current().library == "cpu"
    return has_kernels or jax.export.is_symbolic_dim(picks) or picks > experts


def _ragged_dot(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    if replaying.value:  # It knows this primitive, and gives it to the kernels.
        return lax.ragged_dot(x, w.astype(jnp.float32), sizes)
    return ragged_dot(x, w, sizes)


def stack_experts(
    tensors: Params, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> Params:
    """Makes `GATE_UP` and `DOWN` of PyTorch's stacks, or of each expert's matrices `names`."""
    found: dict[str, dict[tuple[int, str], Any]] = {}
    others = {}
    for name, w in tensors.items():
        if match := re.fullmatch(rf"(.*\.)mlp\.experts\.(\d+)\.({'|'.join(names)})\.weight", name):
            found.setdefault(match[1], {})[int(match[2]), match[3]] = w
        else:
            is_stack = name.endswith((GATE_UP, DOWN)) and np.ndim(w) == 3
            others[name] = w.swapaxes(1, 2) if is_stack else w
    for layer, parts in found.items():
        others[layer + GATE_UP] = _stack(layer, parts, names[:2])
        others[layer + DOWN] = _stack(layer, parts, names[2:])
    return others


def _stack(layer: str, parts: Mapping[tuple[int, str], Any], names: Sequence[str]) -> JoinedArray:
    experts = range(len({expert for expert, _ in parts}))
    matrices = [[parts.get((expert, name)) for name in names] for expert in experts]
    flat: list[Any] = [w for own in matrices for w in own]
    if (
        not all(isinstance(w, np.ndarray) and w.ndim == 2 for w in flat)
        or len({(w.shape, w.dtype) for w in flat}) > 1
    ):
        raise InputError(
            f"Each expert of {layer.rstrip('.')} needs float matrices {' and '.join(names)}, all "
            "of one shape and type. Use the float checkpoint, whole."
        )
    return JoinedArray(matrices)
