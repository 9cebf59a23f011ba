"""Replaces runs of equations by kernel calls."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from bitfold import meshes
from bitfold._compat.jaxprs import Equation, Program, type_of
from bitfold._compat.tracers import fusing
from bitfold.ops import fused
from bitfold.transform.fusion.attention_pattern import AttentionMatch, find_attention
from bitfold.transform.fusion.graph import Graph, Node, nested
from bitfold.transform.fusion.matmul_calls import run_dots, run_norm_with_dots
from bitfold.transform.fusion.norm_pattern import NormMatch, find_norm
from bitfold.transform.fusion.regions import Dot, Host, Regions
from bitfold.transform.fusion.windowed_calls import run_windowed
from bitfold.transform.rules import sums
from bitfold.transform.rules.calls import Replay
from bitfold.transform.rules.products import Joined
from bitfold.transform.rules.scan_inputs import stepwise_inputs
from bitfold.transform.views.view import Value, View

_FINDERS: dict[str | None, Callable[[Node], Any]] = {"dot": find_attention, "sum": find_norm}


def can_fuse(program: Program, eqns: Sequence[Equation]) -> bool:
    if not fusing.value or not fused.has_kernels():
        return False
    variables = *program.inputs, *(var for eqn in eqns for var in eqn.outputs)
    sizes = (size for var in variables for size in getattr(type_of(var), "shape", ()))
    return all(isinstance(size, int) for size in sizes)  # An export may leave some open.


def holds_fusions(call: Equation) -> bool:
    """Whether a call or a loop that is given no weight is still worth entering."""
    inner = list(nested(call))
    if any(eqn.op == "max_pool" or _is_grouped(eqn) for eqn in inner) or sums.holds_short_sums(
        call
    ):
        return True
    if sum(eqn.op == "dot" for eqn in inner) < 2:
        return False
    return any(
        any(find_attention(node) for node in Graph(body, body.eqns()).nodes if node.op == "dot")
        or any(map(holds_fusions, body.eqns()))
        for body, _ in call.bodies()
    )


class Fuser:
    """A fusion runs at its first equation, after whatever else its later equations read."""

    def __init__(self, host: Host, replay: Replay) -> None:
        self._host, self._regions = host, Regions(host, replay)

    def run(self, eqn: Equation, operands: Sequence[Value]) -> bool:
        """Runs attention, a norm, a convolution, a pooling or a short sum, if one starts here."""
        matches = self._matches.get(eqn, ())  # Found before any fusion seals a part of the graph.
        if eqn.op in ("convolution", "max_pool"):
            with self._regions.axes(automatic=True):
                node = self._regions.graph[eqn.outputs[0]]
                return run_windowed(self._regions, node, meshes.as_seen_here(operands))
        if any(isinstance(operand, View | Joined) for operand in operands):
            return False
        if any(map(self._run_match, matches)):
            return True
        # Terms that others read too, as in a softmax, are no part of the sum's loop.
        if is_short := sums.is_short_sum(eqn) and self._host.dots.readers[eqn.inputs[0]] == [eqn]:
            self._host.finish(eqn, [sums.short_sum(eqn, operands[0])])
        return is_short

    def stepwise_inputs(self, eqn: Equation) -> dict[int, Any]:
        """Returns the operands that a scan should compute a step at a time, by their places."""
        if eqn.op != "scan":
            return {}
        return stepwise_inputs(eqn, self._host.eqns, self._host.values, self._host.dots.readers)

    def run_dots(self, x: Value, dots: Sequence[Dot]) -> bool:
        """Runs dots that share `x`, if the kernel can do more than multiply."""
        return not isinstance(x, View) and run_dots(self._regions, x, dots)

    @functools.cached_property
    def _matches(self) -> dict[Equation | None, list[AttentionMatch | NormMatch]]:
        """Attention and norms, by their first equation."""
        found = collections.defaultdict(list)
        taken: set[Node] = set()
        for node in self._regions.graph.nodes:
            find = _FINDERS.get(node.op)
            if find and node.readers and node not in taken and (match := find(node)):
                taken.update(match.nodes)
                # A call that holds all of attention is entered instead.
                if node.op != "dot" or node.owner is not match.nodes[-1].owner:
                    found[match.nodes[0].owner].append(match)
        return found

    def _run_match(self, match: AttentionMatch | NormMatch) -> bool:
        regions = self._regions
        if isinstance(match, NormMatch):
            if run_norm_with_dots(regions, match):
                return True
            if not fused.can_normalize(match.x.shape, match.x.dtype, match.norm):
                return False
        if not (region := regions.find(match.nodes)):
            return False
        regions.claim(region)
        if any(isinstance(self._host.values[var], View | Joined) for var in region.inputs):
            self._host.done.difference_update(region.eqns)  # No kernel would read that weight.
            return False
        with regions.axes(automatic=True):
            y = match.run(regions.getter())
            regions.finish(region, {match.nodes[-1]: y}, match.description)
        return True


def _is_grouped(eqn: Equation) -> bool:
    return eqn.op == "convolution" and eqn.options["groups"] > 1
