"""A program as a graph of values, with its small calls opened: `jnp.where` and `relu` are calls."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.jaxprs import Equation, Program, Var, is_literal, literal_value, type_of
from bitfold._compat.tracers import is_traced
from bitfold.transform.rules import rearrange

_MAX_OPENED = 48  # Equations in a call that is opened.
MOVES = ("transpose", "reshape")
REDUCTIONS = ("all", "any", "max", "sum")


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value. `op` and `options` are its equation's, and None and nothing for an input.

    Attributes:
      owner: The program's own equation that computes it, which may be a call around `eqn`.
      var: The program's variable for it, unless it is inside a call.
      readers: The live nodes that read it, with None for the program's result.
    """

    shape: tuple[int, ...]
    dtype: Any
    op: str | None = None
    inputs: Sequence["Node"] = ()
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    eqn: Equation | None = None
    owner: Equation | None = None
    var: Var | None = None
    constant: Any = None
    position: int = -1
    index: int = 0  # Among the results of `eqn`.
    readers: list["Node | None"] = dataclasses.field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def only_reader(self) -> "Node | None":
        return self.readers[0] if len(self.readers) == 1 else None

    @property
    def is_elementwise(self) -> bool:
        return self.eqn is not None and self.eqn.in_numpy is not None

    @property
    def is_float(self) -> bool:
        """Whether it has a float type that the kernels' float32 can stand for."""
        return self.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)

    @functools.cached_property
    def scalar(self) -> np.ndarray | None:
        """The value of every element, if that is known and the same."""
        if self.dtype is None or not _is_number(self.dtype):
            return None
        if self.constant is not None:
            is_known = self.size == 1 and not is_traced(self.constant)
            return self._rounded(self.constant) if is_known else None
        if self.op in (*MOVES, "broadcast"):
            return self.inputs[0].scalar
        if self.eqn and self.eqn.in_numpy and all(x.is_scalar for x in self.inputs):
            with np.errstate(all="ignore"):
                return self._rounded(self.eqn.in_numpy(*(x.scalar for x in self.inputs)))
        return None

    def _rounded(self, value: Any) -> np.ndarray:
        exact = np.asarray(value).astype(self.dtype).reshape(())
        return exact.astype(np.float32) if self.is_float else exact

    @property
    def is_scalar(self) -> bool:
        return self.scalar is not None

    def cast_matters(self, source: Any) -> bool:
        """Whether this cast changes more than a kernel may, which has values of type `source`.

        Kernels compute in float32. They may omit a rounding to bfloat16, unless the model casts
        back, and so wants the rounding.
        """
        given = self.inputs[0].dtype
        if not self.is_float and self.dtype != jnp.complex64:
            return True
        may_overflow = self.dtype == jnp.float16 and jnp.float16 not in (source, given)
        return may_overflow or given.itemsize < min(self.dtype.itemsize, source.itemsize)

    def seal(self) -> None:
        """Forgets how it was computed, since the values before it do not exist."""
        self.op, self.inputs, self.eqn = None, (), None


class Graph:
    def __init__(self, program: Program, eqns: Sequence[Equation]) -> None:
        self.nodes: list[Node] = []
        self._eqns, self._places = eqns, {eqn: place for place, eqn in enumerate(eqns)}
        self._by_var = {var: _node(var) for var in program.inputs}
        results = self._add(program, eqns, self._by_var, None)
        for var, node in self._by_var.items():
            node.var = node.var or var
        for node in results:
            node.readers.append(None)
        for node in reversed(self.nodes):
            if node.readers or (node.eqn and node.eqn.has_effects):
                for operand in dict.fromkeys(node.inputs):
                    operand.readers.append(node)
        self._readers = readers_of(eqns, program.outputs)

    def __getitem__(self, var: Var) -> Node:
        return _node(var, literal_value(var)) if is_literal(var) else self._by_var[var]

    def region(self, nodes: Sequence[Node], ends: Sequence[Node]) -> "Region | None":
        """Returns the equations behind some nodes, if only those of the `ends` are read outside."""
        owners, lasts = ({node.owner for node in some} for some in (nodes, ends))
        found: set[Equation] = set()
        pending = list(owners)
        while pending:
            if (eqn := pending.pop()) is None or eqn.has_effects:
                return None
            if eqn not in owners and any(self[var].readers for var in eqn.outputs):
                return None
            if eqn not in found and eqn not in lasts:
                pending += (reader for var in eqn.outputs for reader in self._readers[var])
            found.add(eqn)
        live = sorted(found & owners, key=self._places.__getitem__)
        made = {var: eqn for eqn in live for var in eqn.outputs}
        inputs = dict.fromkeys(var for eqn in live for var in eqn.inputs if not is_literal(var))
        outputs = [var for var in made if not found.issuperset(self._readers[var])]
        # A call's other results can be computed from the ends, but a split's cannot.
        is_lost = any(self[var].eqn is made[var] and self[var] not in ends for var in outputs)
        if live[-1] not in lasts or not outputs or is_lost:
            return None
        return Region(found, live, [var for var in inputs if var not in made], outputs)

    def _add(
        self, program: Program, eqns: Iterable[Equation], nodes: dict[Var, Node], call: Any
    ) -> list[Node]:
        def get(var: Var) -> Node:
            return _node(var, literal_value(var)) if is_literal(var) else nodes[var]

        nodes.update({var: _node(var, value) for var, value in program.constants().items()})
        for eqn in eqns:
            inputs = list(map(get, eqn.inputs))
            if _is_opened(eqn):
                body = eqn.options["body"]
                inner = dict(zip(body.inputs, inputs, strict=True))
                results = self._add(body, body.eqns(), inner, call or eqn)
            else:
                results = [self._result(eqn, var, inputs, call or eqn) for var in eqn.outputs]
                if not results:
                    self.nodes.append(Node((), None, None, inputs, eqn=eqn, owner=call or eqn))
            nodes.update(zip(eqn.outputs, results, strict=True))
        return list(map(get, program.outputs))

    def _result(self, eqn: Equation, var: Var, inputs: Sequence[Node], owner: Equation) -> Node:
        node = _node(var)
        node.op, node.options, node.inputs = eqn.op, eqn.options, inputs
        node.eqn, node.owner, node.position = eqn, owner, len(self.nodes)
        node.index = list(eqn.outputs).index(var)
        if node.op == "broadcast" and node.size == inputs[0].size:
            is_ordered = list(node.options["places"]) == sorted(node.options["places"])
            node.op = "reshape" if is_ordered else node.op
        elif node.op == "reshape" and node.options["order"] is not None:
            node.op = None
        self.nodes.append(node)
        _ = node.scalar  # Found in the program's order, it needs no deep recursion.
        return node


@dataclasses.dataclass(frozen=True)
class Region:
    """Equations that one kernel call replaces. Those that are not `live` have unused results."""

    eqns: set[Equation]
    live: Sequence[Equation]
    inputs: Sequence[Var]
    outputs: Sequence[Var]

    @property
    def program(self) -> Program:
        return Program.of(self.live, self.inputs, self.outputs)


def readers_of(
    eqns: Sequence[Equation], outputs: Sequence[Var]
) -> dict[Var, list[Equation | None]]:
    """Lists an equation each time that it reads a variable, and None for the program's result."""
    readers = collections.defaultdict(list)
    for reader, variables in [*((eqn, eqn.inputs) for eqn in eqns), (None, outputs)]:
        for var in itertools.filterfalse(is_literal, variables):
            readers[var].append(reader)
    return readers


def wraps_one_operation(call: Equation) -> bool:
    """Whether a call is one product or pooling, with any scale and bias, or only rearranges arrays.

    Converters jit each operation. Kept as a call, it would hide its product from the steps around.
    """
    if not _is_opened(call):
        return False
    steps = [eqn.op for eqn in nested(call) if eqn.op != "jit" and eqn.op not in rearrange.RULES]
    main = [op for op in steps if op not in ("add", "mul", "pad")]
    return not steps or main in (["dot"], ["convolution"], ["max_pool"])


def _is_opened(eqn: Equation) -> bool:
    if eqn.op not in ("jit", "custom_derivative") or eqn.has_effects:
        return False
    return next((False for count, _ in enumerate(nested(eqn)) if count == _MAX_OPENED), True)


def nested(eqn: Equation) -> Iterator[Equation]:
    """Yields the equations inside a call or a loop, at any depth."""
    for body, _ in eqn.bodies():
        for inner in body.eqns():
            yield inner
            yield from nested(inner)


def _node(var: Var, constant: Any = None) -> Node:
    aval = type_of(var)
    return Node(getattr(aval, "shape", ()), getattr(aval, "dtype", None), constant=constant)


def _is_number(dtype: Any) -> bool:
    return not jax.dtypes.issubdtype(dtype, jax.dtypes.extended) and dtype.kind != "c"
