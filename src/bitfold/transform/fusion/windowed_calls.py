"""Runs a convolution or a max pooling with its epilogue, and with the convolutions that follow."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from bitfold import meshes
from bitfold.ops import fused
from bitfold.transform.fusion.epilogue_pattern import EpilogueMatch, bare_product, find_epilogue
from bitfold.transform.fusion.graph import Node, Region
from bitfold.transform.fusion.kernel_calls import WindowedCall, convolution_call, max_pool_call
from bitfold.transform.fusion.regions import Regions
from bitfold.transform.views.view import Value, View


class _Layer(NamedTuple):
    """The `region` also has the layers before this one in its chain, whose `nodes` come first."""

    call: WindowedCall
    match: EpilogueMatch
    nodes: Sequence[Node]
    region: Region


def run_windowed(regions: Regions, node: Node, operands: Sequence[Value]) -> bool:
    """Runs the node if a kernel can, and returns whether one did."""
    if isinstance(operands[0], View) or not _has_floats(node):
        return False
    if node.op == "max_pool":
        call = max_pool_call(node)
    else:
        call = convolution_call(regions.host.weights, node, operands[1])
    if not call or not (layer := _with_epilogue(regions, node, call, ())):
        return False
    layers = [layer]
    while len(layers) < fused.MAX_LINKS and (layer := _next_layer(regions, layers[-1])):
        layers.append(layer)
    _, last, _, region = layers[-1]
    regions.claim(region)
    get = regions.getter()
    links = [each.call.link(each.match.epilogue(get)) for each in layers[1:] if each.call.link]
    y = last.result(call.run(get, layers[0].match.epilogue(get), *links))
    steps = (step for each in layers for step in (each.call.name, *each.match.parts))
    regions.finish(region, {last.nodes[-1]: y}, " + ".join(steps))
    return True


def _has_floats(node: Node) -> bool:
    return all(x.is_float and x.size for x in (node, *node.inputs))


def _with_epilogue(
    regions: Regions, node: Node, call: WindowedCall, before: Sequence[Node]
) -> _Layer | None:
    bare = bare_product(node, call.rows, [call.channels])
    for match in [bare] if node.op == "max_pool" else find_epilogue(bare):
        if region := regions.find(nodes := [*before, *match.nodes]):
            return _Layer(call, match, nodes, region)
    return None


def _next_layer(regions: Regions, layer: _Layer) -> _Layer | None:
    """Returns the convolution that alone reads a layer's result, if the same call should run it."""
    first, end = layer.match.nodes[0], layer.match.nodes[-1]
    if not layer.call.link or end.dtype != jnp.float32 or len(layer.match.moves) > 2:
        return None
    pad = reader if (reader := end.only_reader) and reader.op == "pad" else None
    node = (pad or end).only_reader
    if not node or node.op != "convolution" or not node.eqn or node.eqn is not node.owner:
        return None
    if node.options["numbers"].lhs_spec != first.options["numbers"].out_spec:
        return None
    w = meshes.as_seen_here(regions.host.value_ahead(node.eqn.inputs[1]))
    if not isinstance(w, View) or not _has_floats(node):
        return None
    call = convolution_call(regions.host.weights, node, w)
    if not call or call.chains_from is not end:
        return None
    return _with_epilogue(regions, node, call, [*layer.nodes, pad] if pad else layer.nodes)
