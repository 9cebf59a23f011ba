"""Runs dots that share an input as one kernel call, with a norm before them and epilogues after."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bitfold import meshes
from bitfold._compat.jaxprs import Equation
from bitfold.formats.layout import TILE
from bitfold.ops import fused
from bitfold.ops.spans import Span
from bitfold.transform.fusion.compact import Getter
from bitfold.transform.fusion.epilogue_pattern import (
    EpilogueMatch,
    bare_product,
    find_epilogue,
    find_gate,
)
from bitfold.transform.fusion.graph import Node, Region
from bitfold.transform.fusion.norm_pattern import NormMatch, find_products
from bitfold.transform.fusion.regions import Dot, Regions, any_equation
from bitfold.transform.fusion.siblings import MAX_FUSED, is_cheap
from bitfold.transform.fusion.split_pattern import find_parts
from bitfold.transform.rules.products import factor, merge
from bitfold.transform.views import packed
from bitfold.transform.views.uses import product_use
from bitfold.transform.views.view import Unsupported


class _Sibling(NamedTuple):
    """One span of the call: a dot or a part of one, with its epilogue."""

    product: packed.KernelCall
    match: EpilogueMatch

    @property
    def span(self) -> Span:
        return self.product.span.replace(dtype=self.match.nodes[-1].dtype)


def run_norm_with_dots(regions: Regions, match: NormMatch) -> bool:
    """Runs a norm in the call of the dots that read it, if nothing else does."""
    longer, sides = find_products(match) or (match, {})
    first = min(sides, key=lambda node: node.position, default=None)
    if not first or not first.eqn or first.eqn is not first.owner or len(sides) > MAX_FUSED:
        return False
    dots = list(regions.host.weighted_dots(first.eqn, sides[first]))
    if {eqn for eqn, _, _ in dots} != {node.eqn for node in sides}:
        return False
    with first.eqn.context():
        return run_dots(regions, longer, dots)


def run_dots(regions: Regions, x: jax.Array | NormMatch, dots: Sequence[Dot]) -> bool:
    """Runs the dots if the kernel can do more than multiply, and returns whether it did."""
    with regions.axes(automatic=True):
        dots = [(eqn, side, meshes.as_seen_here(view)) for eqn, side, view in dots]
        siblings, norm = _plan(regions, dots), x if isinstance(x, NormMatch) else None
        if not siblings or (norm and not all(each.product.is_in_order for each in siblings)):
            return False
        gate, matches = _gate(siblings), [sibling.match for sibling in siblings]
        nodes = [node for each in (norm, *matches) if each for node in each.nodes]
        ends = [match.nodes[-1] for match in matches]
        chained = (
            _chained(regions, siblings[0], gate or ends[0]) if gate or len(ends) == 1 else None
        )
        whole = [*nodes, gate] if gate else nodes
        if not (chained and (region := regions.find([*whole, *chained[1].match.nodes]))):
            chained, region = None, regions.find(whole) if gate else None
        if not region and (norm or any(match.parts for match in matches)):
            gate, region = None, regions.find(nodes, ends)
        if region:
            _run(regions, region, x, dots, siblings, gate, chained)
    return bool(region)


def _plan(regions: Regions, dots: Sequence[Dot]) -> list[_Sibling] | None:
    """Gives each dot, or each of its parts, the longest epilogue whose equations are free."""
    # A sibling's epilogue must not wait for another product, which might be of this call.
    allows = _is_quick if len(dots) > 1 else any_equation
    siblings, claimed = [], {eqn for eqn, _, _ in dots}
    for eqn, side, view in dots:
        if not (found := _longest(regions, (eqn, side, view), allows, claimed - {eqn})):
            return None
        siblings += found[0]
        claimed |= found[1].eqns
    return siblings


def _longest(
    regions: Regions, dot: Dot, allows: Callable[[Equation], bool], claimed: set[Equation]
) -> tuple[list[_Sibling], Region] | None:
    eqn, side, view = dot
    node, roles = regions.graph[eqn.outputs[0]], factor(eqn, side)
    if not node.is_float or not node.inputs[0].size:
        return None
    view = view.group(*roles)
    whole = packed.direct_product(regions.host.weights.leaf(view), view)
    first = len(node.shape) - len(roles.free) if side else len(roles.batch)
    columns = range(first, first + len(roles.free))
    bare = bare_product(node, [d for d in range(len(node.shape)) if d not in columns], columns)
    if not whole:
        return None
    shape, dtype = (bare.matrix.shape[0], whole.weight.depth), node.inputs[1 - side].dtype
    if not fused.can_multiply(shape, dtype, whole.span):
        return None
    for siblings in _candidates(whole, bare):
        nodes = [node for _, match in siblings for node in match.nodes]
        ends = [match.nodes[-1] for _, match in siblings]
        region = regions.find(nodes, ends, allows, given=[eqn.inputs[1 - side]])
        if region and region.eqns.isdisjoint(claimed):
            return siblings, region
    return None


def _candidates(whole: packed.KernelCall, bare: EpilogueMatch) -> Iterator[list[_Sibling]]:
    """Yields the ways to run one dot, from the one that does the most."""
    parts = find_parts(bare)
    products = [product for part in parts if (product := _part_of(whole, part))]
    # A device that holds some of a weight's columns would compute every part in full.
    if parts and len(products) == len(parts) and not meshes.mesh_of(whole.weight):
        yield [*map(_Sibling, products, (find_epilogue(part)[0] for part in parts))]
        yield [*map(_Sibling, products, parts)]
    for match in find_epilogue(bare):
        yield [_Sibling(whole, match)]


def _part_of(whole: packed.KernelCall, part: EpilogueMatch) -> packed.KernelCall | None:
    try:
        view = whole.view.window(2, part.start, part.matrix.shape[1])
    except Unsupported:
        return None
    return packed.direct_product(whole.weight, view)


def _gate(siblings: Sequence[_Sibling]) -> Node | None:
    """Returns the product of two siblings, as in a gated MLP."""
    if len(siblings) != 2 or siblings[0].product.feed_key != siblings[1].product.feed_key:
        return None
    first, second = (sibling.match for sibling in siblings)
    # Threads could not share out the columns of two parts that lie differently in their tiles.
    return None if ((first.start or 0) - (second.start or 0)) % TILE else find_gate(first, second)


def _chained(regions: Regions, first: _Sibling, end: Node) -> tuple[Dot, _Sibling] | None:
    """Returns the dot that alone reads a product's `end`, if the same call should run it."""
    rows, columns = first.match.matrix.shape
    node = end.only_reader
    if not node or node.op != "dot" or not node.eqn or node.eqn is not node.owner:
        return None
    side = node.inputs.index(end)
    roles = factor(node.eqn, side)
    orders = (move.options["order"] for move in first.match.moves if move.op == "transpose")
    reads_rows = not roles.batch and roles.summed == (len(end.shape) - 1,)
    reads_rows &= end.shape[-1] == columns and all(list(o) == sorted(o) for o in orders)
    if not reads_rows or end.dtype != jnp.float32 or not fused.can_chain(rows, first.product.span):
        return None
    dots = [
        (e, s, meshes.as_seen_here(w)) for e, s, w in regions.host.weighted_dots(node.eqn, side)
    ]
    siblings = _plan(regions, dots) if len(dots) == 1 else None
    if not siblings or len(siblings) > 1 or not siblings[0].product.is_in_order:
        return None
    return dots[0], siblings[0]


def _run(
    regions: Regions,
    region: Region,
    x: jax.Array | NormMatch,
    dots: Sequence[Dot],
    siblings: Sequence[_Sibling],
    gate: Node | None,
    chained: tuple[Dot, _Sibling] | None,
) -> None:
    regions.claim(region)
    for eqn, side, view in [*dots, chained[0]] if chained else dots:
        regions.host.weights.record(view, product_use("matmul", view.group(*factor(eqn, side))))
    get, before = regions.getter(), [x.description] if isinstance(x, NormMatch) else []
    if gate or chained:
        call = sorted(siblings, key=lambda each: len(each.match.parts))  # A gate comes second.
        steps = [*before, "gated matmul" if gate else "matmul", *call[-1].match.parts]
        last, links = chained[1] if chained else call[-1], []
        if chained:
            steps += "matmul", *last.match.parts
            links.append(fused.Link(last.span, last.match.epilogue(get)))
        (y,) = _multiply(x, dots[0], call, get, is_gated=bool(gate), chained=links)
        end = gate if gate and not chained else last.match.nodes[-1]
        return regions.finish(region, {end: last.match.result(y)}, " + ".join(steps))
    ends = {}
    for key in dict.fromkeys(sibling.product.feed_key for sibling in siblings):
        call = [sibling for sibling in siblings if sibling.product.feed_key == key]
        for (_, match), y in zip(call, _multiply(x, dots[0], call, get), strict=True):
            ends[match.nodes[-1]] = match.result(y)
    # The parts of one dot are named once, if they take the same steps.
    names = dict.fromkeys(
        (m.nodes[0], " + ".join([*before, "matmul", *m.parts])) for _, m in siblings
    )
    regions.finish(region, ends, *(name for _, name in names if name != "matmul"))


def _multiply(
    x: jax.Array | NormMatch,
    dot: Dot,
    call: Sequence[_Sibling],
    get: Getter,
    is_gated: bool = False,
    chained: Sequence[fused.Link] = (),
) -> list[jax.Array]:
    if isinstance(x, NormMatch):
        rows, norm = x.operands(get)
    else:
        batch, summed, free = factor(dot[0], 1 - dot[1])
        x = merge(lax.stop_gradient(jnp.asarray(meshes.as_seen_here(x))), batch, free, summed)
        rows, norm = call[0].product.feed(x)[0], None
    spans = tuple(sibling.span for sibling in call)
    epilogues = [sibling.match.epilogue(get) for sibling in call]
    return fused.matmul(rows, spans, epilogues, is_gated=is_gated, norm=norm, chained=chained)


def _is_quick(eqn: Equation) -> bool:
    return is_cheap(eqn) or eqn.in_numpy is not None
