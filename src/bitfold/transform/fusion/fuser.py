"""Replaces runs of equations by kernel calls, and gives them the derivatives of the equations."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from bitfold import meshes
from bitfold._compat.jaxprs import Equation, Program, Var, type_of
from bitfold._compat.tracers import fusing
from bitfold.ops import fused
from bitfold.transform.fusion.attention_pattern import AttentionMatch, find_attention
from bitfold.transform.fusion.compact import Getter
from bitfold.transform.fusion.epilogue_pattern import EpilogueMatch, find_epilogue, find_gate
from bitfold.transform.fusion.graph import Graph, Node, Region, nested
from bitfold.transform.fusion.kernel_calls import convolution_call, max_pool_call
from bitfold.transform.fusion.norm_pattern import NormMatch, find_norm
from bitfold.transform.fusion.siblings import DotIndex, is_cheap
from bitfold.transform.hooks.hooked import Hooked
from bitfold.transform.rules.calls import Replay, jvp_of
from bitfold.transform.rules.products import Joined, factor, merge
from bitfold.transform.views import packed
from bitfold.transform.views.uses import product_use
from bitfold.transform.views.view import Value, View
from bitfold.transform.views.weights import Weights, conform

_FINDERS: dict[str | None, Callable[[Node], Any]] = {"dot": find_attention, "sum": find_norm}
_PRODUCTS = ("dot", "ragged_dot", "convolution", "gather")

Dot = tuple[Equation, int, View]  # With the side and the view of its weight.


class _Sibling(NamedTuple):
    """One of the dots that share an input, with its epilogue."""

    product: packed.KernelCall
    match: EpilogueMatch
    region: Region


class Host(Protocol):
    """What the interpreter lets a `Fuser` see and do."""

    weights: Weights
    program: Program
    eqns: list[Equation]
    values: dict[Var, Value]
    done: set[Equation]

    @property
    def dots(self) -> DotIndex: ...

    def run_eqn(self, eqn: Equation) -> None: ...


def can_fuse(program: Program, eqns: Sequence[Equation]) -> bool:
    if not fusing.value or not fused.has_kernels():
        return False
    variables = *program.inputs, *(var for eqn in eqns for var in eqn.outputs)
    sizes = (size for var in variables for size in getattr(type_of(var), "shape", ()))
    return all(isinstance(size, int) for size in sizes)  # An export may leave some open.


def holds_fusions(call: Equation) -> bool:
    """Whether a call or a loop that is given no weight is still worth entering."""
    inner = list(nested(call))
    if any(eqn.op == "max_pool" or _is_grouped(eqn) for eqn in inner):
        return True
    if sum(eqn.op == "dot" for eqn in inner) < 2:
        return False
    return any(
        any(find_attention(node) for node in Graph(body, body.eqns()).nodes if node.op == "dot")
        or any(map(holds_fusions, body.eqns()))
        for body, _ in call.bodies()
    )


def _any_equation(eqn: Equation) -> bool:
    return True


class Fuser:
    """A fusion runs at its first equation, after whatever else its later equations read.

    Its own steps run with any explicit mesh axes made automatic, since they regroup axes freely.
    """

    def __init__(self, host: Host, replay: Replay) -> None:
        self._host, self._replay = host, replay
        mesh = meshes.explicit_mesh((list(host.values.values()), host.weights.leaves))
        self._mesh = mesh if mesh is not None and mesh.size > 1 else None

    def run(self, eqn: Equation, operands: Sequence[Value]) -> bool:
        """Runs attention, a norm, a convolution or a pooling, if one starts here."""
        if eqn.op in ("convolution", "max_pool"):
            with self._axes(automatic=True):
                return self._windowed(eqn, meshes.as_seen_here(operands))
        if any(isinstance(operand, View | Joined) for operand in operands):
            return False
        with self._axes(automatic=True):
            return any(map(self._run_match, self._matches.get(eqn, ())))

    def run_dots(self, x: Value, dots: Sequence[Dot]) -> bool:
        """Runs dots that share `x`, if any has an epilogue or is a gate. Returns whether it did."""
        with self._axes(automatic=True):
            own = [(eqn, side, meshes.as_seen_here(view)) for eqn, side, view in dots]
            return self._run_dots(meshes.as_seen_here(x), own)

    def _axes(self, *, automatic: bool) -> contextlib.AbstractContextManager[Any]:
        if self._mesh is None:
            return contextlib.nullcontext()
        mesh = meshes.with_automatic_axes(self._mesh) if automatic else self._mesh
        return jax.sharding.use_abstract_mesh(mesh)

    def _run_dots(self, x: Value, dots: Sequence[Dot]) -> bool:
        weights, nodes = self._host.weights, [self._graph[eqn.outputs[0]] for eqn, _, _ in dots]
        if isinstance(x, View) or not all(n.is_float and n.inputs[0].size for n in nodes):
            return False
        views = [view.group(*factor(eqn, side)) for eqn, side, view in dots]
        products = [packed.direct_product(weights.leaf(view), view) for view in views]
        # A sibling's epilogue must not wait for another product, which might be of this call.
        allows = _is_quick if len(dots) > 1 else _any_equation
        siblings, claimed = [], {eqn for eqn, _, _ in dots}
        for node, product, (eqn, side, _) in zip(nodes, products, dots, strict=True):
            dims, count = range(len(node.shape)), len(factor(eqn, side).free)
            first = len(dims) - count if side else len(factor(eqn, side).batch)
            columns = dims[first : first + count]
            rows = [dim for dim in dims if dim not in columns]
            found = self._longest(find_epilogue(node, rows, columns), allows, claimed - {eqn})
            if not found or not product:
                return False
            shape = math.prod(node.shape[dim] for dim in rows), product.weight.depth
            if not fused.can_multiply(shape, product.span):
                return False
            siblings.append(_Sibling(product, *found))
            claimed.update(found[1].eqns)
        gated = self._gated(siblings)
        if not gated and not any(sibling.match.parts for sibling in siblings):
            return False

        self._claim([gated[1]] if gated else [sibling.region for sibling in siblings])
        batch, summed, free = factor(dots[0][0], 1 - dots[0][1])
        x = merge(lax.stop_gradient(jnp.asarray(x)), batch, free, summed)
        for view in views:
            weights.record(view, product_use("matmul", view))
        if gated:
            (gate, region), call = gated, sorted(siblings, key=lambda each: len(each.match.parts))
            (y,), gates = self._multiply(x, call, is_gated=True), call[1].match
            self._finish(region, gate, gates.result(y), " + ".join(["gated matmul", *gates.parts]))
            return True
        for key in dict.fromkeys(sibling.product.feed_key for sibling in siblings):
            call = [sibling for sibling in siblings if sibling.product.feed_key == key]
            for y, (_, match, region) in zip(self._multiply(x, call), call, strict=True):
                name = " + ".join(["matmul", *match.parts]) if match.parts else None
                self._finish(region, match.nodes[-1], match.result(y), name)
        return True

    def _gated(self, siblings: Sequence[_Sibling]) -> tuple[Node, Region] | None:
        """Returns the product of two siblings, as in a gated MLP, and the region of all three."""
        if len(siblings) != 2 or siblings[0].product.feed_key != siblings[1].product.feed_key:
            return None
        first, second = (sibling.match for sibling in siblings)
        gate = find_gate(first, second)
        region = gate and self._region([*first.nodes, *second.nodes, gate], _is_quick)
        return (gate, region) if gate and region else None

    def _multiply(
        self, x: jax.Array, call: Sequence[_Sibling], is_gated: bool = False
    ) -> list[jax.Array]:
        rows, get = call[0].product.feed(x)[0].astype(jnp.float32), self._getter()
        spans = tuple(sibling.product.span for sibling in call)
        epilogues = [sibling.match.epilogue(get) for sibling in call]
        return fused.matmul(rows, spans, epilogues, is_gated=is_gated)

    @functools.cached_property
    def _graph(self) -> Graph:
        return Graph(self._host.program, self._host.eqns)

    @functools.cached_property
    def _products(self) -> dict[Equation | None, set[Node]]:
        """The nodes that could read a weight, by their owner."""
        found = collections.defaultdict(set)
        for node in self._graph.nodes:
            if node.op in _PRODUCTS:
                found[node.owner].add(node)
        return found

    @functools.cached_property
    def _matches(self) -> dict[Equation | None, list[AttentionMatch | NormMatch]]:
        """Attention and norms, by their first equation."""
        found = collections.defaultdict(list)
        taken: set[Node] = set()
        for node in self._graph.nodes:
            find = _FINDERS.get(node.op)
            if find and node.readers and node not in taken and (match := find(node)):
                taken.update(match.nodes)
                # A call that holds all of attention is entered instead.
                if node.op != "dot" or node.owner is not match.nodes[-1].owner:
                    found[match.nodes[0].owner].append(match)
        return found

    def _run_match(self, match: AttentionMatch | NormMatch) -> bool:
        if not (region := self._region(match.nodes)):
            return False
        self._claim([region])
        if any(isinstance(self._host.values[var], View | Joined) for var in region.inputs):
            self._host.done.difference_update(region.eqns)  # No kernel would read that weight.
            return False
        self._finish(region, match.nodes[-1], match.run(self._getter()), match.description)
        return True

    def _windowed(self, eqn: Equation, operands: Sequence[Value]) -> bool:
        node = self._graph[eqn.outputs[0]]
        if isinstance(operands[0], View) or not all(
            x.is_float and x.size for x in (node, *node.inputs)
        ):
            return False
        if eqn.op == "max_pool":
            call = max_pool_call(node)
        else:
            call = convolution_call(self._host.weights, node, operands[1])
        matches = find_epilogue(node, call.rows, [call.channels]) if call else []
        found = self._longest(matches[-1:] if eqn.op == "max_pool" else matches)
        if not call or not found:
            return False
        match, region = found
        self._claim([region])
        y = call.run(get := self._getter(), match.epilogue(get))
        self._finish(
            region, match.nodes[-1], match.result(y), " + ".join([call.name, *match.parts])
        )
        return True

    def _longest(
        self,
        matches: Sequence[EpilogueMatch],
        allows: Callable[[Equation], bool] = _any_equation,
        claimed: Iterable[Equation] = (),
    ) -> tuple[EpilogueMatch, Region] | None:
        for match in matches:
            if (region := self._region(match.nodes, allows)) and region.eqns.isdisjoint(claimed):
                return match, region
        return None

    def _region(
        self, nodes: Sequence[Node], allows: Callable[[Equation], bool] = _any_equation
    ) -> Region | None:
        """Returns the nodes' equations, if they are free and what they read can be had now."""
        host, region = self._host, self._graph.region(nodes)
        if not region or not host.done.isdisjoint(region.eqns):
            return None
        # A call in the region may do more than these nodes, but must leave products to the rules.
        if any(self._products[eqn].difference(nodes) for eqn in region.live):
            return None
        early = host.dots.prerequisites(region.inputs, host.values, allows)
        return region if early is not None and host.done.isdisjoint(early) else None

    def _claim(self, regions: Sequence[Region]) -> None:
        host = self._host
        host.done.update(eqn for region in regions for eqn in region.eqns)
        inputs = [var for region in regions for var in region.inputs]
        for eqn in host.dots.prerequisites(inputs, host.values, _any_equation) or ():
            host.run_eqn(eqn)

    def _getter(self, given: dict[Node, jax.Array] | None = None) -> Getter:
        """Gives the values of nodes, without derivatives, and computes those inside calls."""
        host = self._host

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
            with self._axes(automatic=False):
                value = get(node)
            return meshes.as_seen_here(value)

        return as_seen_here

    def _finish(self, region: Region, node: Node, y: jax.Array, name: str | None) -> None:
        host = self._host
        with self._axes(automatic=False):
            if self._mesh is not None and node.eqn:
                spec = type_of(node.eqn.outputs[node.index]).sharding.spec
                y = jax.sharding.reshard(y, meshes.explicit_part(self._mesh, spec))
            get = self._getter({node: y})
            results = [conform(get(self._graph[var]), var) for var in region.outputs]
            operands = [host.values[var] for var in region.inputs]
            leaves = host.weights.leaves_of(operands)
            results = _as_unfused(self._replay, region.program, results, leaves, operands)
        host.values.update(zip(region.outputs, results, strict=True))
        for var in region.outputs:
            self._graph[var].seal()
        host.weights.fusions += [name] if name else []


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


def _is_grouped(eqn: Equation) -> bool:
    return eqn.op == "convolution" and eqn.options["groups"] > 1


def _is_quick(eqn: Equation) -> bool:
    return is_cheap(eqn) or eqn.in_numpy is not None
