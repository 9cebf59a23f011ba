"""Follows the arguments and constants of a program, for as long as no product has consumed them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.format import weight_spelling
from bitfold.formats.tiers import Tiered
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.trees import places

_PART_OF_A_MODEL, _NO_INPUT = 1000, 1001


@dataclasses.dataclass(frozen=True)
class Origin:
    """Says that a value is made from stored arrays alone: rearranged, cast or scaled.

    Attributes:
      nesting: How deeply their argument is nested. The deeper, the likelier they are weights.
      leaves: Their places among the program's inputs.
      packed: For what is made from integer codes, their format.
      sizes: Then also the number of weights in one of their matrices, and in them all.
      is_qarray: The codes are known to be weights, as an image of bytes is not.
    """

    name: str
    nesting: int
    leaves: frozenset[int] = frozenset()
    packed: str | None = None
    sizes: tuple[int, int] = (0, 0)
    is_qarray: bool = False

    @property
    def is_model(self) -> bool:
        return self.nesting == _PART_OF_A_MODEL


GENERATED = Origin("", _NO_INPUT)  # By literals and iotas.


def of_arguments(function: Any, arguments: Sequence[tuple[str, Any]], arrays: Any) -> list[Origin]:
    """Returns an origin for each leaf of `arrays`, which are those of the other two, in order."""
    origins: list[Origin] = []
    found = iter(arrays)
    for label, tree in [("", function), *arguments]:
        is_module = not isinstance(tree, dict | list | tuple)
        for path, _ in places(tree):
            array, is_bare = next(found), not jax.tree_util.is_tree_node(type(tree))
            name = label if is_bare or tree is array else f"{label}.{path}".lstrip(".")
            nesting = 0 if is_bare else _PART_OF_A_MODEL if is_module else 1 + path.count(".")
            whole = _describe(name, nesting, array)
            for part in _of_leaves(whole, array):
                origins.append(dataclasses.replace(part, leaves=frozenset([len(origins)])))
    return origins


def _of_leaves(whole: Origin, array: Any) -> list[Origin]:
    """A QArray's codes come first, and so do those of each of its tiers."""
    parts = [dataclasses.replace(whole, packed=None, sizes=(0, 0))] * len(jax.tree.leaves(array))
    if not isinstance(weight := getattr(array, "weight", array), Tiered):
        return [whole, *parts[1:]]
    place = 0
    for tier in weight.tiers:
        format, sizes = weight_spelling(tier.format), (tier.size, tier.size)
        parts[place] = dataclasses.replace(whole, packed=format, sizes=sizes)
        place += len(jax.tree.leaves(tier))
    return parts


def _describe(name: str, nesting: int, array: Any) -> Origin:
    name, size, dtype = f"{name} {list(array.shape)}", math.prod(array.shape), array.dtype
    if isinstance(array, Packed):
        sizes = array.depth * array.columns, size
        return Origin(
            name,
            _PART_OF_A_MODEL,
            packed=weight_spelling(array.format),
            sizes=sizes,
            is_qarray=True,
        )
    is_number = jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)
    are_codes = is_number and (dtype.itemsize == 1 or dtype == np.uint32)
    is_image = dtype == np.uint8 and nesting != _PART_OF_A_MODEL
    if are_codes and len(array.shape) > 1 and not is_image:
        return Origin(name, nesting, packed=dtype.name, sizes=(size, size))
    return Origin(name, nesting)


def of_constant(array: Any) -> Origin:
    return _describe("constant", _PART_OF_A_MODEL, array)


def merged(origins: Sequence[Origin | None]) -> Origin | None:
    """Returns the origin of what is computed from these. Whatever touches data is data."""
    known = [origin for origin in origins if origin]
    if len(known) < len(origins):
        return None
    least = min(known, key=lambda o: (o.nesting, not o.packed), default=GENERATED)
    return dataclasses.replace(least, leaves=frozenset().union(*(o.leaves for o in known)))


def one_layer(origin: Origin | None, layers: int) -> Origin | None:
    """Returns the origin of what a loop sees of a stack."""
    if origin is None or not origin.packed:
        return origin
    size = origin.sizes[1] // max(layers, 1)
    return dataclasses.replace(origin, sizes=(min(origin.sizes[0], size), size))


def weight_side(left: Origin | None, right: Origin | None) -> int | None:
    """Returns which operand of a product is a weight, if either is."""
    priorities = [o.nesting if o and o.nesting != _NO_INPUT else -1 for o in (left, right)]
    return None if max(priorities) < 0 else int(priorities[1] >= priorities[0])
