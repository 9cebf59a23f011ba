"""Walks a traced program, following where each value comes from."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bitfold._compat.jaxprs import Equation, Frame, Program, Var, is_literal, literal_value, type_of
from bitfold.audit import origins
from bitfold.audit.faults import LONG_SUM, Faults, Widening, is_half, is_wide
from bitfold.audit.findings import Product, Source
from bitfold.audit.origins import GENERATED, Origin
from bitfold.audit.sources import is_in_own_op, source_of
from bitfold.ops.activations import MODES

_PRODUCTS = {"dot": "matmul", "ragged_dot": "matmul", "convolution": "convolution"}
_KEEP_A_TOTAL = "add", "sub", "cast", "identity", "reshape", "select"


class _Total(NamedTuple):
    """A carry of a scan, and the last equation that added to it."""

    carry: Hashable
    added: tuple[Hashable, Source] | None = None


@dataclasses.dataclass(frozen=True)
class _Facts:
    origin: Origin | None = None
    widening: Widening | None = None
    # The explicitly widened products behind this value. Feeding a softmax, they are no finding.
    scores: frozenset[Hashable] = frozenset()
    peaks: frozenset[Hashable] = frozenset()  # Those of which it took a maximum, as a softmax does.
    totals: frozenset[_Total] = frozenset()  # The scan carries that it is a running sum of.
    is_scale: bool = False  # A packed weight's scales, which are float16 only to be small.
    unpacked: str | None = None  # The format of a weight that a kernel unpacked for XLA's product.
    constant: Any = None  # The array, if the program holds it.


@dataclasses.dataclass(frozen=True)
class _Site:
    """Where an equation is: its index in each call around it, from the outermost."""

    path: tuple[int, ...] = ()
    eqns: tuple[Equation, ...] = ()
    is_backward: bool = False

    def enter(self, eqn: Equation, *path: int) -> "_Site":
        return _Site((*self.path, *path), (eqn, *self.eqns), self.is_backward or eqn.is_backward)

    @functools.cached_property
    def frames(self) -> list[Frame]:
        return [frame for eqn in self.eqns for frame in eqn.frames()]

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
        operands = [_Facts(origin, is_scale=origin.is_qarray) for origin in inputs]
        self._run(program, operands, _Site(), 0)
        self.weights = {leaf: use for leaf, use in self._weights.items() if leaf not in self._data}

    def _run(
        self, program: Program, operands: Sequence[_Facts], call: _Site, branch: int
    ) -> list[_Facts]:
        values = dict(zip(program.inputs, operands, strict=True))
        values |= {var: _held(array) for var, array in program.constants().items()}

        def get(var: Var) -> _Facts:
            return _held(literal_value(var)) if is_literal(var) else values.get(var, _Facts())

        for index, eqn in enumerate(program.eqns()):
            run = self._call if eqn.bodies() and not _is_packed_matmul(eqn) else self._eqn
            results = run(eqn, list(map(get, eqn.inputs)), call.enter(eqn, branch, index))
            values.update(zip(eqn.outputs, results, strict=True))
        return list(map(get, program.outputs))

    def _call(self, eqn: Equation, given: list[_Facts], site: _Site) -> list[_Facts]:
        carried = slice(0, 0)
        if eqn.op == "while":
            carried = slice(len(given) - len(eqn.outputs), len(given))
        elif eqn.op == "scan":
            start, carries, length = (eqn.options[k] for k in ("constants", "carries", "length"))
            carried = slice(start, start + carries)
            given[carried.stop :] = [
                dataclasses.replace(value, origin=origins.one_layer(value.origin, length))
                for value in given[carried.stop :]
            ]
            given[carried] = [
                dataclasses.replace(value, totals=value.totals | {_Total((site.path, index))})
                for index, value in enumerate(given[carried])
            ]

        def run_bodies() -> list[_Facts]:
            found = [
                self._run(body, [given[index] for index in indices], site, branch)
                for branch, (body, indices) in enumerate(eqn.bodies_here())
            ]
            if len(found) == 1 and len(found[0]) == len(eqn.outputs):
                return found[0]
            branches = [each for each in found if len(each) == len(eqn.outputs)]
            return list(map(_combine, zip(*branches, strict=True))) or [_Facts()] * len(eqn.outputs)

        results = run_bodies()
        if eqn.op == "scan":
            self._check_totals(eqn, results, site)
        again = list(map(_combine, zip(given[carried], results, strict=False)))
        if [value.widening for value in again] == [value.widening for value in given[carried]]:
            return results
        given[carried] = again  # What one turn widens, the next multiplies.
        return run_bodies()

    def _eqn(self, eqn: Equation, given: list[_Facts], site: _Site) -> list[_Facts]:
        for value in given:
            if value.constant is not None:
                self.faults.check_constant(value.constant, site.source)
        if eqn.op == "barrier":
            return given
        if eqn.op in _PRODUCTS:
            return [self._product(eqn, given, site)]
        if _is_packed_matmul(eqn):
            self._kernel(eqn, given, site)
            return [_Facts()] * len(eqn.outputs)
        if _calls_kernel(eqn, "prepare"):  # It reads the weight only for its channel scales.
            return [_Facts(given[0].origin)] * len(eqn.outputs)
        if _calls_kernel(eqn, "unpack"):
            (format,) = self._packed_weights(eqn, given, site)
            return [_Facts(unpacked=format), *[_Facts()] * len(eqn.outputs[1:])]
        if eqn.op == "sum" and not site.is_backward:
            dtype = type_of(eqn.outputs[0]).dtype
            self.faults.check_sum(site.path, dtype, eqn.options["terms"], site.source)
        elif eqn.op == "exp":
            for key in given[0].peaks:
                self.faults.excuse_widened(key)
        elif eqn.op == "gather" and given[0].origin and given[0].origin.nesting:
            self._note_weight(given[0].origin, site)

        sizes = (math.prod(getattr(type_of(var), "shape", ())) for var in eqn.inputs)
        origin = origins.merged([v.origin for v, n in zip(given, sizes, strict=True) if n != 1])
        value = _combine(given)
        value = dataclasses.replace(
            value,
            origin=origin,
            peaks=value.scores if eqn.op == "max" else value.peaks,
            totals=_totals_after(eqn, value.totals, site),
        )
        if eqn.op == "cast" and is_half(aval := type_of(eqn.inputs[0])) and not value.is_scale:
            widening = Widening(site.source, aval.dtype.name, eqn.is_explicit_cast)
            value = dataclasses.replace(value, widening=widening)
        if origin and origin.is_qarray and eqn.outputs:
            self.faults.check_unpacked(origin, type_of(eqn.outputs[0]), site.source)
        return [_held_as(value, type_of(var)) for var in eqn.outputs]

    def _product(self, eqn: Equation, given: list[_Facts], site: _Site) -> _Facts:
        avals, arithmetic = [type_of(var) for var in eqn.inputs[:2]], eqn.arithmetic()
        total = arithmetic.accumulator or type_of(eqn.outputs[0]).dtype
        operands = tuple(aval.dtype.name for aval in avals)
        if format := given[1].unpacked:
            product = Product("packed matmul", (operands[0], format), total.name, site.source)
            self.products[site.path] = product, eqn.label
            self._note_data(given[0].origin)
            return _Facts()
        product = Product(_PRODUCTS[eqn.op or ""], operands, total.name, site.source)
        self.products[site.path] = product, eqn.label
        # Unless they are told otherwise, back ends sum products of floats in float32.
        if arithmetic.accumulator or jnp.issubdtype(total, jnp.integer):
            most = 1 if total.itemsize == 1 else LONG_SUM
            self.faults.check_sum(site.path, total, arithmetic.terms, site.source, most)
        side = origins.weight_side(given[0].origin, given[1].origin)
        if side is not None and (weight := given[side].origin):
            self._note_weight(weight, site)
            self._note_data(given[1 - side].origin)
            self.faults.check_unpacked(weight, avals[side], site.source)

        causes = [value.widening for value in given[:2] if value.widening]
        halves = [Widening(site.source, a.dtype.name, False) for a in avals if is_half(a)]
        cause = _first_accident(causes or halves)
        by_hand = cause is not None and cause.by_hand
        if cause and (wide := next(filter(is_wide, avals), None)):
            is_meant = (by_hand and arithmetic.is_highest) or is_in_own_op(site.frames)
            if not is_meant and not site.is_backward:  # A backward pass repeats the forward one's.
                self.faults.widened(site.path, cause, product.kind, wide.dtype.name, site.source)
        widening = cause if is_wide(type_of(eqn.outputs[0])) else None
        return _Facts(widening=widening, scores=frozenset([site.path] * by_hand))

    def _kernel(self, eqn: Equation, given: list[_Facts], site: _Site) -> None:
        plan = eqn.options.get("attributes", {}).get("plan")  # A kernel's starts with its mode.
        is_float = plan is None or MODES[plan[0]] == "float"
        inputs = type_of(eqn.inputs[0]).dtype.name if is_float else "int8"
        self._note_data(given[0].origin)
        for index, format in enumerate(self._packed_weights(eqn, given, site)):
            total = "float32" if is_float or format.startswith("fp8") else "int32"
            product = Product("packed matmul", (inputs, format), total, site.source)
            self.products[*site.path, index] = product, None

    def _packed_weights(self, kernel: Equation, given: list[_Facts], site: _Site) -> list[str]:
        """Notes the weights that a kernel reads, and returns their formats."""
        formats = []
        for value, var in zip(given, kernel.inputs, strict=True):
            known = value.origin if value.origin and value.origin.is_qarray else None
            if known:
                self._note_weight(known, site)
            if type_of(var).dtype == np.uint32:  # A weight's codes.
                formats.append((known and known.packed) or "packed")
        return formats

    def _note_weight(self, origin: Origin, site: _Site) -> None:
        for leaf in origin.leaves:
            self._weights.setdefault(leaf, (self._inputs[leaf].name, site.source))

    def _note_data(self, origin: Origin | None) -> None:
        """An input that a weight multiplies is no weight, even where it is used like one."""
        if origin and not origin.is_model:
            self._data |= {i for i in origin.leaves if self._inputs[i].nesting == origin.nesting}

    def _check_totals(self, scan: Equation, results: list[_Facts], site: _Site) -> None:
        for index, (value, var) in enumerate(zip(results, scan.outputs, strict=True)):
            for carry, added in value.totals:
                if added and carry == (site.path, index):
                    key, source = added
                    self.faults.check_sum(key, type_of(var).dtype, scan.options["length"], source)


def _is_packed_matmul(eqn: Equation) -> bool:
    # The function is in ops/backends/xla_products.py.
    return _calls_kernel(eqn, "matmul") or eqn.function == "multiply_rows"


def _calls_kernel(eqn: Equation, op: str) -> bool:
    return eqn.op == "foreign" and eqn.options["target"].startswith(f"bitfold_{op}")


def _totals_after(eqn: Equation, totals: frozenset[_Total], site: _Site) -> frozenset[_Total]:
    if eqn.op not in _KEEP_A_TOTAL or site.is_backward:
        return frozenset()
    if eqn.op not in ("add", "sub"):
        return totals
    return frozenset(_Total(total.carry, (site.path, site.source)) for total in totals)


def _held_as(value: _Facts, aval: Any) -> _Facts:
    """Forgets what does not hold for a value of this type."""
    if not is_wide(aval):
        value = dataclasses.replace(value, widening=None, scores=frozenset(), peaks=frozenset())
    return dataclasses.replace(value, is_scale=value.is_scale and is_half(aval))


def _held(array: Any) -> _Facts:
    return (
        _Facts(origins.of_constant(array), constant=array) if np.ndim(array) else _Facts(GENERATED)
    )


def _combine(values: Sequence[_Facts]) -> _Facts:
    return _Facts(
        origins.merged([value.origin for value in values]),
        _first_accident([value.widening for value in values if value.widening]),
        frozenset().union(*(value.scores for value in values)),
        frozenset().union(*(value.peaks for value in values)),
        frozenset().union(*(value.totals for value in values)),
        any(value.is_scale for value in values),
        next((value.unpacked for value in values if value.unpacked), None),
    )


def _first_accident(widenings: Sequence[Widening]) -> Widening | None:
    return min(widenings, key=lambda widening: widening.by_hand, default=None)
