"""Decides which Python floats among a call's arguments are traced.

A model may refuse a traced float, or may accept it and compute something else: by testing its type,
by printing it into a string, or by subtracting it from a close number. So the call is traced both
ways, and a float stays static unless the two programs agree.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bitfold._compat.jaxprs import Program, Var, is_literal, literal_value, type_of
from bitfold._compat.tracers import eagerly, is_traced
from bitfold.transform import tracing
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.trees import OPEN_FLOAT, Skeleton

_MAX_SEARCHED = 8  # Of more floats than this, all are traced or none.
_TOLERANCE = 1e-3  # For a model's own arithmetic on a float, in float32 rather than Python's.


class _Known(NamedTuple):
    """A value that depends on no array among the call's arguments."""

    value: Any
    is_from_floats: bool = False


def opened(skeleton: Skeleton, start: int = 0) -> tuple[Skeleton, list[float]]:
    """Takes the floats out of a skeleton's leaves, from the leaf `start` on."""
    leaves = skeleton.leaves
    places = [i for i in range(start, len(leaves)) if (leaf := leaves[i]) and leaf[0] is float]
    if not places:
        return skeleton, []
    blank: list[Any] = list(leaves)
    values = [blank[place][1] for place in places]
    for place in places:
        blank[place] = OPEN_FLOAT
    return Skeleton(skeleton.structure, tuple(blank), skeleton.snapshots, skeleton.masked), values


def fits_float32(value: float) -> bool:
    return value == 0 or 1e-37 < abs(value) < 1e38


def traceable(call: Skeleton, arrays: Sequence[Any], values: Sequence[float]) -> list[bool]:
    """For each open float of a flattened `(function, args, kwargs)`, whether it can be traced."""
    abstract = [tracing.float_type(x) if isinstance(x, Packed) else x for x in arrays]
    settings = _settings(call, arrays)
    candidates = [i for i in range(len(values)) if i not in settings]

    def agrees(traced: Sequence[int]) -> bool:
        probes = [_fractional(x) if i in traced else x for i, x in enumerate(values)]
        partly = call.with_floats([None if i in traced else x for i, x in enumerate(probes)])
        try:
            with warnings.catch_warnings(action="ignore"), eagerly():
                return _agree(partly, abstract, [probes[i] for i in traced])
        except Exception:  # Models refuse a tracer in any way. A real fault will be raised again.
            return False

    if not candidates or agrees(candidates):
        traced = candidates
    else:
        traced = []
        for index in candidates if 1 < len(candidates) <= _MAX_SEARCHED else ():
            traced += [index] if agrees([*traced, index]) else []
    return [index in traced for index in range(len(values))]


def _fractional(value: float) -> float:
    """A whole number would hide a cast to an integer. 0 and 1 stay in [0, 1], as a rate must."""
    return value + (-0.3 if value > 0 else 0.3) if value.is_integer() else value


def _settings(call: Skeleton, arrays: Sequence[Any]) -> set[int]:
    """Returns the open floats that are in a model, passed as an argument. Fusion needs them."""
    supply = iter(arrays)
    kinds = iter([next(supply) if leaf is None else leaf for leaf in call.leaves])
    function, args, kwargs = call.structure.children()
    is_setting: list[bool] = []
    for argument in (function, *args.children(), *kwargs.children()):
        leaves = [next(kinds) for _ in range(argument.num_leaves)]
        is_model = any(isinstance(leaf, Packed) for leaf in leaves)
        is_setting += [is_model for leaf in leaves if leaf is OPEN_FLOAT]
    return {index for index, flag in enumerate(is_setting) if flag}


def _agree(call: Skeleton, arrays: Sequence[Any], values: Sequence[float]) -> bool:
    """Whether the call is the same with its open floats traced as with these values in them."""
    traced, static = (
        tracing.trace(call, arrays, values),
        tracing.trace(call.with_floats(values), arrays),
    )
    if traced.structure != static.structure:
        return False

    def operands(values: Sequence[Any]) -> list[tuple[Any, Any]] | None:
        inputs = [None] * len(arrays)
        ours = list(_outline(traced.program, [*inputs, *(_Known(x, True) for x in values)]))
        theirs = list(_outline(static.program, inputs))
        if [kind for kind, _ in ours] != [kind for kind, _ in theirs]:
            return None
        pairs = ((a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True) if a and b)
        return [(a.value, b.value) for a, b in pairs if a.is_from_floats or _are_unequal(a, b)]

    pairs = jax.jit(operands)(values)  # XLA computes only what is compared.
    return pairs is not None and all(_is_close(*pair) for pair in pairs)


def _outline(program: Program, inputs: Sequence[_Known | None]) -> Iterator[tuple[Any, Any]]:
    """Describes each operand of the equations that read arrays, and gives its value if known.

    A loop's body is seen as in its first step.
    """
    known: dict[Var, _Known | None] = {var: _Known(x) for var, x in program.constants().items()}
    for var, given in zip(program.inputs, inputs, strict=True):
        known[var] = given if given and np.shape(given.value) == type_of(var).shape else None

    def get(var: Var) -> Any:
        return _Known(literal_value(var)) if is_literal(var) else known.get(var)

    def described(reader: str, variables: Sequence[Var]) -> Iterator[tuple[Any, Any]]:
        return (((reader, type_of(v).shape, type_of(v).dtype), get(v)) for v in variables)

    for eqn in program.eqns():
        operands = list(map(get, eqn.inputs))
        if all(operands) and not eqn.has_effects:
            is_from_floats = any(operand.is_from_floats for operand in operands)
            results = eqn.bind(*(operand.value for operand in operands))
            known |= {
                v: _Known(x, is_from_floats) for v, x in zip(eqn.outputs, results, strict=True)
            }
        elif bodies := eqn.bodies():
            for body, places in bodies:
                yield from _outline(body, [operands[place] for place in places])
        else:
            yield from described(eqn.name, eqn.inputs)
    yield from described("return", program.outputs)


def _are_unequal(*constants: _Known) -> bool:
    """Whether two numbers that are written in the programs differ."""
    a, b = (each.value for each in constants)
    return not (is_traced(a) or is_traced(b) or np.ndim(a)) and bool(a != b)


def _is_close(actual: Any, expected: Any) -> bool:
    actual, expected = np.asarray(actual, np.complex128), np.asarray(expected, np.complex128)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=_TOLERANCE * size, equal_nan=True)
