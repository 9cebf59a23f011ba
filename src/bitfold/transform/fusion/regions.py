"""Takes equations from the interpreter, and gives it a kernel's results with their derivatives."""

import collections
import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from bitfold import meshes
from bitfold._compat.jaxprs import Equation, Program, Var, type_of
from bitfold._compat.tracers import fusing
from bitfold.transform.fusion.compact import Getter
from bitfold.transform.fusion.graph import Graph, Node, Region
from bitfold.transform.fusion.siblings import DotIndex
from bitfold.transform.hooks.hooked import Hooked
from bitfold.transform.rules.calls import Replay, jvp_of
from bitfold.transform.views.view import Value, View
from bitfold.transform.views.weights import Weights, conform

_PRODUCTS = ("dot", "ragged_dot", "convolution", "gather")

Dot = tuple[Equation, int, View]  # With the side and the view of its weight.


class Host(Protocol):
    """What the interpreter lets fusion see and do."""

    weights: Weights
    program: Program
    eqns: list[Equation]
    values: dict[Var, Value]
    done: set[Equation]

    @property
    def dots(self) -> DotIndex: ...

    def run_eqn(self, eqn: Equation) -> None: ...

    def finish(self, eqn: Equation, results: Sequence[Value]) -> None: ...

    def value_ahead(self, var: Var) -> Value | None: ...

    def weighted_dots(self, eqn: Equation, side: int) -> Iterator[Dot]: ...


def any_equation(eqn: Equation) -> bool:
    return True


class Regions:
    """A fusion calls `find`, `claim`, `getter` for its operands, and then `finish`."""

    def __init__(self, host: Host, replay: Replay) -> None:
        self.host, self._replay = host, replay
        mesh = meshes.explicit_mesh((list(host.values.values()), host.weights.leaves))
        self._mesh = mesh if mesh is not None and mesh.size > 1 else None

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.host.program, self.host.eqns)

    def axes(self, *, automatic: bool) -> contextlib.AbstractContextManager[Any]:
        """Makes explicit mesh axes automatic, as a fusion regroups axes freely, or undoes that."""
        if self._mesh is None:
            return contextlib.nullcontext()
        mesh = meshes.with_automatic_axes(self._mesh) if automatic else self._mesh
        return jax.sharding.use_abstract_mesh(mesh)

    def find(
        self,
        nodes: Sequence[Node],
        ends: Sequence[Node] = (),
        allows: Callable[[Equation], bool] = any_equation,
        given: Container[Var] = (),
    ) -> Region | None:
        """Returns the nodes' equations, if they are free and what they read can be had now.

        Args:
            ends: The nodes that the kernel gives, by default the last.
            allows: Says which other equations may run early.
            given: Inputs that need not be computed.
        """
        host, region = self.host, self.graph.region(nodes, ends or nodes[-1:])
        if not region or not host.done.isdisjoint(region.eqns):
            return None
        # A call in the region may do more than these nodes, but must leave products to the rules.
        if any(self._products[eqn].difference(nodes) for eqn in region.live):
            return None
        needed = [var for var in region.inputs if var not in given]
        early = host.dots.prerequisites(needed, host.values, allows)
        is_free = (
            early is not None and host.done.isdisjoint(early) and region.eqns.isdisjoint(early)
        )
        return region if is_free else None

    def claim(self, region: Region) -> None:
        """Marks the equations as done, and runs those that they wait for."""
        host = self.host
        host.done.update(region.eqns)
        for eqn in host.dots.prerequisites(region.inputs, host.values, any_equation) or ():
            host.run_eqn(eqn)

    def getter(self, given: Mapping[Node, jax.Array] | None = None) -> Getter:
        """Gives the values of nodes, without derivatives, and computes those inside calls."""
        host = self.host

        @functools.cache
        def get(node: Node) -> jax.Array:
            if given and node in given:
                return given[node]
            if node.var in host.values:
                value = host.weights.as_array(host.values[node.var], node.var, _reader(node))
            elif node.eqn is None:
                value = node.constant
            else:
                value = node.eqn.bind(*map(get, node.inputs))[node.index]
            return lax.stop_gradient(jnp.asarray(value, node.dtype))

        def as_seen_here(node: Node) -> jax.Array:
            with self.axes(automatic=False):
                value = get(node)
            return meshes.as_seen_here(value)

        return as_seen_here

    def finish(self, region: Region, ends: Mapping[Node, jax.Array], *names: str) -> None:
        """Sets the region's results, given the kernel's. The `names` go into the report."""
        host = self.host
        with self.axes(automatic=False):
            get = self.getter({node: self._sharded_as(node, y) for node, y in ends.items()})
            results = [conform(get(self.graph[var]), var) for var in region.outputs]
            operands = [host.values[var] for var in region.inputs]
            leaves = host.weights.leaves_of(operands)
            results = _as_unfused(self._replay, region.program, results, leaves, operands)
        host.values.update(zip(region.outputs, results, strict=True))
        for var in region.outputs:
            self.graph[var].seal()
        host.weights.fusions += names

    def _sharded_as(self, node: Node, y: jax.Array) -> jax.Array:
        if self._mesh is None or not node.eqn:
            return y
        spec = type_of(node.eqn.outputs[node.index]).sharding.spec
        return jax.sharding.reshard(y, meshes.explicit_part(self._mesh, spec))

    @functools.cached_property
    def _products(self) -> dict[Equation | None, set[Node]]:
        """The nodes that could read a weight, by their owner."""
        found = collections.defaultdict(set)
        for node in self.graph.nodes:
            if node.op in _PRODUCTS:
                found[node.owner].add(node)
        return found


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_unfused(
    replay: Replay, program: Program, results: list[jax.Array], leaves: Any, operands: Any
) -> list[jax.Array]:
    """Returns `results`. If they are differentiated, `program` computes them instead."""
    return results


@functools.partial(_as_unfused.defjvp, symbolic_zeros=True)
def _(replay: Replay, program: Program, primals: Any, tangents: Any) -> Any:
    def unfused(weights: Weights, operands: Sequence[Value]) -> list[Value]:
        with fusing(False):
            return replay(weights, program, operands)

    return jvp_of(unfused, primals[1:], tangents[1:], lambda leaf: isinstance(leaf, Hooked))


def _reader(node: Node) -> str:
    return next((reader.eqn.name for reader in node.readers if reader and reader.eqn), "return")
