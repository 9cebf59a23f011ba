"""Walks a traced program, following where each value comes from."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bitfold.audit import origins
from bitfold.audit.faults import LONG_SUM, Faults, Widening, is_half, is_wide
from bitfold.audit.origins import GENERATED, Origin
from bitfold.audit.results import Product, Source
from bitfold.audit.sources import is_cast_by_hand, is_in_own_op, source_of
from bitfold.ops.activations import MODES
from bitfold.transform.jaxprs import Frame, Program, Step, Var, is_literal, literal_value

_PRODUCTS = {"dot": "matmul", "ragged_dot": "matmul", "convolution": "convolution"}
_KEEP_A_TOTAL = "add", "cast", "identity", "reshape", "select"


class _Total(NamedTuple):
    """A carry of a scan, and the last step that added to it."""

    carry: Hashable
    added: tuple[Hashable, Source] | None = None


@dataclasses.dataclass(frozen=True)
class _Value:
    origin: Origin | None = None
    widening: Widening | None = None
    # The products, widened by hand, that it comes from. If it feeds a softmax, they were meant.
    scores: frozenset[Hashable] = frozenset()
    peaks: frozenset[Hashable] = frozenset()  # Those whose maximum it comes from, as in a softmax.
    totals: frozenset[_Total] = frozenset()  # The carries that it is, with something added.
    is_scale: bool = False  # Of a packed weight: it is float16 only to be small.
    constant: Any = None  # The array, if the program holds it.


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a step is: its index in each call around it, from the outermost."""

    path: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()
    is_backward: bool = False

    def enter(self, step: Step, *path: int) -> "_Place":
        return _Place(
            (*self.path, *path), (step, *self.steps), self.is_backward or step.is_backward
        )

    @functools.cached_property
    def frames(self) -> list[Frame]:
        return [frame for step in self.steps for frame in step.frames()]

    @functools.cached_property
    def source(self) -> Source:
        return source_of(self.frames)


class Walk:
    """What a program shows before it is compiled.

    Attributes:
      products: Each with its label in the compiled program.
      weights: For each input that is a weight, its name and the line that first uses it.
    """

    def __init__(self, program: Program, inputs: Sequence[Origin]) -> None:
        self.products: dict[Hashable, tuple[Product, str | None]] = {}
        self._weights: dict[int, tuple[str, Source]] = {}
        self._data: set[int] = set()
        self.faults, self._inputs = Faults(), inputs
        operands = [_Value(origin, is_scale=origin.is_qarray) for origin in inputs]
        self._run(program, operands, _Place(), 0)
        self.weights = {leaf: use for leaf, use in self._weights.items() if leaf not in self._data}

    def _run(
        self, program: Program, operands: Sequence[_Value], call: _Place, branch: int
    ) -> list[_Value]:
        values = dict(zip(program.inputs, operands, strict=True))
        values |= {var: _held(array) for var, array in program.constants().items()}

        def get(var: Var) -> _Value:
            return _held(literal_value(var)) if is_literal(var) else values.get(var, _Value())

        for index, step in enumerate(program.steps()):
            run = self._call if step.bodies() else self._step
            results = run(step, list(map(get, step.inputs)), call.enter(step, branch, index))
            values.update(zip(step.outputs, results, strict=True))
        return list(map(get, program.outputs))

    def _call(self, step: Step, given: list[_Value], place: _Place) -> list[_Value]:
        carried = slice(0, 0)
        if step.op == "while":
            carried = slice(len(given) - len(step.outputs), len(given))
        elif step.op == "scan":
            start, carries, length = (step.options[k] for k in ("constants", "carries", "length"))
            carried = slice(start, start + carries)
            given[carried.stop :] = [
                dataclasses.replace(value, origin=origins.one_layer(value.origin, length))
                for value in given[carried.stop :]
            ]
            given[carried] = [
                dataclasses.replace(value, totals=value.totals | {_Total((place.path, index))})
                for index, value in enumerate(given[carried])
            ]

        def run_bodies() -> list[_Value]:
            found = [
                self._run(body, [given[index] for index in indices], place, branch)
                for branch, (body, indices) in enumerate(step.bodies())
            ]
            if len(found) == 1 and len(found[0]) == len(step.outputs):
                return found[0]
            branches = [each for each in found if len(each) == len(step.outputs)]
            return list(map(_combine, zip(*branches, strict=True))) or [_Value()] * len(
                step.outputs
            )

        results = run_bodies()
        if step.op == "scan":
            self._check_totals(step, results, place)
        again = list(map(_combine, zip(given[carried], results, strict=False)))
        if [value.widening for value in again] == [value.widening for value in given[carried]]:
            return results
        given[carried] = again  # What one turn widens, the next multiplies.
        return run_bodies()

    def _step(self, step: Step, given: list[_Value], place: _Place) -> list[_Value]:
        for value in given:
            if value.constant is not None:
                self.faults.check_constant(value.constant, place.source)
        if step.op in _PRODUCTS:
            return [self._product(step, given, place)]
        if step.op == "foreign" and step.options["target"].startswith("bitfold_matmul"):
            self._kernel(step, given, place)
            return [_Value()] * len(step.outputs)
        if step.op == "sum" and not place.is_backward:
            dtype = step.outputs[0].aval.dtype
            self.faults.check_sum(place.path, dtype, step.options["terms"], place.source)
        elif step.op == "exp":
            for key in given[0].peaks:
                self.faults.excuse_widened(key)
        elif step.op == "gather" and given[0].origin and given[0].origin.standing:
            self._note_weight(given[0].origin, place)

        sizes = (math.prod(getattr(var.aval, "shape", ())) for var in step.inputs)
        origin = origins.merged([v.origin for v, n in zip(given, sizes, strict=True) if n != 1])
        value = _combine(given)
        value = dataclasses.replace(
            value,
            origin=origin,
            peaks=value.scores if step.op == "max" else value.peaks,
            totals=_totals_after(step, value.totals, place),
        )
        if step.op == "cast" and is_half(aval := step.inputs[0].aval) and not value.is_scale:
            widening = Widening(place.source, aval.dtype.name, is_cast_by_hand(step.frames()))
            value = dataclasses.replace(value, widening=widening)
        if origin and origin.is_qarray and step.outputs:
            self.faults.check_unpacked(origin, step.outputs[0].aval, place.source)
        return [_held_as(value, var.aval) for var in step.outputs]

    def _product(self, step: Step, given: list[_Value], place: _Place) -> _Value:
        avals, arithmetic = [var.aval for var in step.inputs[:2]], step.arithmetic()
        total = arithmetic.accumulator or step.outputs[0].aval.dtype
        operands = tuple(aval.dtype.name for aval in avals)
        product = Product(_PRODUCTS[step.op or ""], operands, total.name, place.source)
        self.products[place.path] = product, step.label
        # Unless they are told otherwise, back ends sum products of floats in float32.
        if arithmetic.accumulator or jnp.issubdtype(total, jnp.integer):
            most = 1 if total.itemsize == 1 else LONG_SUM
            self.faults.check_sum(place.path, total, arithmetic.terms, place.source, most)
        side = origins.weight_side(given[0].origin, given[1].origin)
        if side is not None and (weight := given[side].origin):
            self._note_weight(weight, place)
            self._note_data(given[1 - side].origin)
            self.faults.check_unpacked(weight, avals[side], place.source)

        causes = [value.widening for value in given[:2] if value.widening]
        halves = [Widening(place.source, a.dtype.name, False) for a in avals if is_half(a)]
        cause = _first_accident(causes or halves)
        by_hand = cause is not None and cause.by_hand
        if cause and (wide := next(filter(is_wide, avals), None)):
            is_meant = (by_hand and arithmetic.is_highest) or is_in_own_op(place.frames)
            if not is_meant and not place.is_backward:  # Its faults are those of the forward pass.
                self.faults.widened(place.path, cause, product.kind, wide.dtype.name, place.source)
        widening = cause if is_wide(step.outputs[0].aval) else None
        return _Value(widening=widening, scores=frozenset([place.path] * by_hand))

    def _kernel(self, step: Step, given: list[_Value], place: _Place) -> None:
        is_float = MODES[int(step.options["attributes"].get("rounding", 0))] == "float"
        inputs = step.inputs[0].aval.dtype.name if is_float else "int8"
        self._note_data(given[0].origin)
        for index, (value, var) in enumerate(zip(given, step.inputs, strict=True)):
            known = value.origin if value.origin and value.origin.is_qarray else None
            if known:
                self._note_weight(known, place)
            if var.aval.dtype == np.uint32:  # A weight's codes.
                format = (known and known.packed) or "packed"
                total = "float32" if is_float or format.startswith("fp8") else "int32"
                product = Product("packed matmul", (inputs, format), total, place.source)
                self.products[*place.path, index] = product, None

    def _note_weight(self, origin: Origin, place: _Place) -> None:
        for leaf in origin.leaves:
            self._weights.setdefault(leaf, (self._inputs[leaf].name, place.source))

    def _note_data(self, origin: Origin | None) -> None:
        """An input that a weight multiplies is no weight, even where it is used like one."""
        if origin and not origin.is_model:
            self._data |= {i for i in origin.leaves if self._inputs[i].standing == origin.standing}

    def _check_totals(self, scan: Step, results: list[_Value], place: _Place) -> None:
        for index, (value, var) in enumerate(zip(results, scan.outputs, strict=True)):
            for carry, added in value.totals:
                if added and carry == (place.path, index):
                    key, source = added
                    self.faults.check_sum(key, var.aval.dtype, scan.options["length"], source)


def _totals_after(step: Step, totals: frozenset[_Total], place: _Place) -> frozenset[_Total]:
    if step.op not in _KEEP_A_TOTAL or place.is_backward:
        return frozenset()
    if step.op != "add":
        return totals
    return frozenset(_Total(total.carry, (place.path, place.source)) for total in totals)


def _held_as(value: _Value, aval: Any) -> _Value:
    """Forgets what does not hold for a value of this type."""
    if not is_wide(aval):
        value = dataclasses.replace(value, widening=None, scores=frozenset(), peaks=frozenset())
    return dataclasses.replace(value, is_scale=value.is_scale and is_half(aval))


def _held(array: Any) -> _Value:
    return (
        _Value(origins.of_constant(array), constant=array) if np.ndim(array) else _Value(GENERATED)
    )


def _combine(values: Sequence[_Value]) -> _Value:
    return _Value(
        origins.merged([value.origin for value in values]),
        _first_accident([value.widening for value in values if value.widening]),
        frozenset().union(*(value.scores for value in values)),
        frozenset().union(*(value.peaks for value in values)),
        frozenset().union(*(value.totals for value in values)),
        any(value.is_scale for value in values),
    )


def _first_accident(widenings: Sequence[Widening]) -> Widening | None:
    return min(widenings, key=lambda widening: widening.by_hand, default=None)
