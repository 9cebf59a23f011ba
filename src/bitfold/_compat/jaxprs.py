"""Reads jaxprs: their structure, the names and parameters of primitives, and how to bind one.

Other files see only `Program` and `Equation`, whose options are the same in every JAX release.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.interpreters import partial_eval

from bitfold._compat import elementwise

Var = Any  # A variable or a literal. `type_of` gives its shape and dtype.
LABEL = re.compile(r"bitfold_product_\d+")  # See `Program.labelled`.


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Arithmetic(NamedTuple):
    """How a product sums: its number of terms, and the precision that the program asks for."""

    terms: int
    accumulator: np.dtype | None
    is_highest: bool


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr, open or closed. Two are equal if they are the same object."""

    jaxpr: Any

    @property
    def _open(self) -> Any:
        return getattr(self.jaxpr, "jaxpr", self.jaxpr)

    @property
    def inputs(self) -> Sequence[Var]:
        return self._open.invars

    @property
    def outputs(self) -> Sequence[Var]:
        return self._open.outvars

    def constants(self) -> dict[Var, Any]:
        return dict(zip(self._open.constvars, getattr(self.jaxpr, "consts", ()), strict=True))

    def eqns(self) -> list["Equation"]:
        return [Equation(equation) for equation in self._open.eqns]

    def run(self, constants: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        """Evaluates the program, with these in place of the values of its `constants`."""
        return jax.core.eval_jaxpr(self._open, constants, *operands)

    @staticmethod
    def of(eqns: Sequence["Equation"], inputs: Sequence[Var], outputs: Sequence[Var]) -> "Program":
        """Returns a part of another program, which can be read but not `run`."""
        own = [eqn._equation for eqn in eqns]
        return Program(SimpleNamespace(constvars=(), invars=inputs, outvars=outputs, eqns=own))

    def inlined(self, chosen: Callable[["Equation"], bool]) -> "Program":
        """Replaces the chosen `jit`s by their bodies. The result can be read but not `run`."""
        eqns, constants = [], self.constants()

        def add(program: Program, names: dict[Var, Var], call: Any) -> list[Var]:
            def get(var: Var) -> Var:
                return var if is_literal(var) else names.get(var, var)

            if call:  # One body may be called many times, so each copy gets variables of its own.
                names |= {var: type(var)(var.aval) for var in program.constants()}
                constants.update({names[var]: x for var, x in program.constants().items()})
            for eqn in program.eqns():
                own, inputs = eqn._equation, list(map(get, eqn.inputs))
                if call:
                    stack = call.source_info.name_stack + own.source_info.name_stack
                    outputs = [type(var)(var.aval) for var in eqn.outputs]
                    source = own.source_info.replace(name_stack=stack)
                    own = own.replace(outvars=outputs, source_info=source)
                if eqn.op == "jit" and _is_plain_call(own) and chosen(eqn):
                    body = eqn.options["body"]
                    outputs = add(body, dict(zip(body.inputs, inputs, strict=True)), own)
                else:
                    outputs = own.outvars
                    eqns.append(own if inputs == own.invars else own.replace(invars=inputs))
                names.update(zip(eqn.outputs, outputs, strict=True))
            return list(map(get, program.outputs))

        outputs = add(self, {}, None)
        parts = {"constvars": list(constants), "consts": list(constants.values()), "eqns": eqns}
        return Program(SimpleNamespace(invars=self.inputs, outvars=outputs, **parts))

    def pruned(self) -> "Program":
        """Drops the equations whose results are not used, at any depth."""
        live, _ = partial_eval.dce_jaxpr(self._open, True, instantiate=True)
        return Program(ClosedJaxpr(live, list(self.constants().values())))

    def labelled(self) -> "Program":
        """Drops unused equations, and gives each product a `label` that survives compilation."""
        numbers, done = itertools.count(), {}

        def in_parameter(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(in_parameter, value))
            if not isinstance(value, Jaxpr | ClosedJaxpr):
                return value
            if id(value) not in done:  # Layers share a body, and should still compile once.
                inner: Any = getattr(value, "jaxpr", value)
                new = inner.replace(eqns=list(map(in_equation, inner.eqns)))
                done[id(value)] = new if inner is value else value.replace(jaxpr=new)
            return done[id(value)]

        def in_equation(equation: Any) -> Any:
            source = equation.source_info
            if Equation(equation).op in ("dot", "ragged_dot", "convolution"):
                names = source.name_stack.extend(f"bitfold_product_{next(numbers)}")
                source = source.replace(name_stack=names)
            params = {name: in_parameter(value) for name, value in equation.params.items()}
            return equation.replace(params=params, source_info=source)

        live = self.pruned()._open
        return Program(ClosedJaxpr(in_parameter(live), list(self.constants().values())))


class Equation:
    """One equation. `op` names its kind, or is None if no rule knows it."""

    def __init__(self, equation: Any) -> None:
        self._equation = equation
        self.name: str = equation.primitive.name
        self.inputs: Sequence[Var] = equation.invars
        self.outputs: Sequence[Var] = equation.outvars
        self.has_effects = bool(equation.effects)
        self.op, self._read = _OPS.get(self.name, (None, _NOTHING))

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of the rule."""
        return self._read(self._equation, **self._equation.params)

    @property
    def in_numpy(self) -> Callable[..., Any] | None:
        """The same function of NumPy scalars, if the equation is elementwise."""
        return elementwise.in_numpy(self.name, self._equation.params)

    @property
    def label(self) -> str | None:
        return next(iter(LABEL.findall(str(self._equation.source_info.name_stack))), None)

    @property
    def function(self) -> str | None:
        """The name of the function that a `jit` or a custom derivative calls."""
        if self.op == "custom_derivative":
            return self.options["body"]._open.debug_info.func_name
        return self._equation.params.get("name") if self.op == "jit" else None

    @property
    def is_backward(self) -> bool:
        return "transpose(" in str(self._equation.source_info.name_stack)

    @property
    def is_explicit_cast(self) -> bool:
        """Whether a cast was asked for, as with `astype`, rather than made by type promotion."""
        in_jax = (f for f in self.frames() if f.file.startswith(jax.__path__[0] + os.sep))
        return any(frame.function in ("astype", "asarray", "array") for frame in in_jax)

    def frames(self) -> list[Frame]:
        """The Python calls that made the equation, from the innermost to the start of its trace."""
        traceback = self._equation.source_info.traceback
        frames = traceback.frames if traceback else ()
        return [Frame(frame.file_name, frame.line_num, frame.function_name) for frame in frames]

    def bodies(self) -> list[tuple[Program, Sequence[int]]]:
        """The programs that it calls, each with the places of its operands among the equation's."""
        count = len(self.inputs)
        if self.op == "while":
            return [(self.options["body"], range(self.options["test_constants"], count))]
        if self.name.startswith(("reduce", "scatter", "select_and")):
            return []  # Their bodies only combine two elements.
        programs = [Program(jaxpr) for jaxpr in _jaxprs_in(self._equation.params.values())]
        return [
            (p, range(count - len(p.inputs), count)) for p in programs if len(p.inputs) <= count
        ]

    def bodies_here(self) -> list[tuple[Program, Sequence[int]]]:
        """As `bodies`, less the branches that are for other platforms than JAX's default."""
        if self.op != "cond" or not (platforms := self.options["platforms"]):
            return self.bodies()
        here = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
        pairs = zip(self.bodies(), platforms, strict=True)
        return [body for body, names in pairs if not names or here in names][:1]

    def arithmetic(self) -> Arithmetic:
        """For a dot or a convolution."""
        params, shape = self._equation.params, self.inputs[1].aval.shape
        if self.op == "convolution":
            summed = params["dimension_numbers"].rhs_spec[1:]
        else:
            numbers = self.options["numbers"]
            summed = getattr(numbers, "dot_dimension_numbers", numbers)[0][1]
        precision = params["precision"]
        total = getattr(precision, "accumulation_type", None)
        is_highest = precision in (lax.Precision.HIGHEST, (lax.Precision.HIGHEST,) * 2)
        terms = math.prod(shape[dim] for dim in summed)
        return Arithmetic(terms, None if total is None else np.dtype(total), is_highest)

    def bind(self, *operands: Any) -> list[Any]:
        """Runs the equation as it was traced."""
        primitive, params = self._equation.primitive, self._equation.params
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Restores the settings, source lines and named scopes that the equation was traced in."""
        source = self._equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        settings = self._equation.ctx.manager
        with source_info_util.user_context(source.traceback, name_stack=names), settings:
            yield


def type_of(var: Var) -> Any:
    return var.aval


def is_literal(var: Var) -> bool:
    return isinstance(var, Literal)


def literal_value(var: Var) -> Any:
    return var.val


def _is_plain_call(equation: Any) -> bool:
    """Whether a `jit` does nothing but run its body."""
    params = equation.params
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    is_placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    has_settings = equation.ctx.xla_metadata or getattr(equation.ctx, "compute_type", None)
    return not (is_placed or has_settings or equation.effects)


def _jaxprs_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) in (tuple, list):
            yield from _jaxprs_in(value)
        elif isinstance(value, (Jaxpr, ClosedJaxpr)):
            yield value


def _take(**names: str) -> Callable[..., dict[str, Any]]:
    """Reads each option from the parameter named."""
    return lambda _, **params: {option: params[name] for option, name in names.items()}


_NOTHING = _take()


def _reshape(equation: Any, dimensions: Any, **_: Any) -> dict[str, Any]:
    order = dimensions if equation.primitive.name == "reshape" else None  # Else it is a squeeze.
    return {"shape": equation.outvars[0].aval.shape, "order": order}


def _slice(equation: Any, start_indices: Any, strides: Any, **_: Any) -> dict[str, Any]:
    strides = strides or (1,) * len(start_indices)
    return {"starts": start_indices, "sizes": equation.outvars[0].aval.shape, "strides": strides}


def _gather(
    equation: Any, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> dict[str, Any]:
    fills = {"FILL_OR_DROP": fill_value, "ONE_HOT": 0.0}
    return {"numbers": dimension_numbers, "sizes": slice_sizes, "fill": fills.get(mode.name)}


def _call(equation: Any, **params: Any) -> dict[str, Any]:
    return {"body": Program(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"])}


def _remat(equation: Any, jaxpr: Any, prevent_cse: Any, policy: Any, **_: Any) -> dict[str, Any]:
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    return {"body": Program(jaxpr), "prevent_cse": prevent_cse, "policy": policy}


def _scan(
    equation: Any, jaxpr: Any, length: int, reverse: bool, unroll: int, **_: Any
) -> dict[str, Any]:
    # Releases count operands in different ways, but a scanned value always loses an axis inside.
    def unscanned(outside: Sequence[Var], inside: Sequence[Var]) -> int:
        ranks = [[getattr(var.aval, "ndim", None) for var in side] for side in (outside, inside)]
        return sum(a == b for a, b in zip(*ranks, strict=True))

    body = Program(jaxpr)
    carries = unscanned(equation.outvars, body.outputs)
    return {
        "body": body,
        "constants": unscanned(equation.invars, body.inputs) - carries,
        "carries": carries,
        "length": length,
        "reverse": reverse,
        "unroll": unroll,
    }


def _while(equation: Any, **params: Any) -> dict[str, Any]:
    return {
        "test": Program(params["cond_jaxpr"]),
        "body": Program(params["body_jaxpr"]),
        "test_constants": params["cond_nconsts"],
        "body_constants": params["body_nconsts"],
    }


def _cond(equation: Any, branches: Any, branches_platforms: Any = None, **_: Any) -> dict[str, Any]:
    return {"branches": [Program(branch) for branch in branches], "platforms": branches_platforms}


def _shard_map(equation: Any, jaxpr: Any, **params: Any) -> dict[str, Any]:
    kept = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return {"body": Program(jaxpr), "axis_names": params["newly_manual_axes"], **kept}


def _sum(equation: Any, **params: Any) -> dict[str, Any]:
    given, result = equation.invars[0].aval, equation.outvars[0].aval
    if "axis" in params:
        return {"terms": given.shape[params["axis"]]}
    if "window_dimensions" in params:
        return {"terms": math.prod(params["window_dimensions"])}
    given = equation.invars[-1].aval  # A scatter's updates, which may fall unevenly.
    return {"terms": given.size // max(result.size, 1)}


def _reduction(equation: Any, axes: Any, **_: Any) -> dict[str, Any]:
    return {"axes": tuple(axes), **_sum(equation)}


def _foreign(equation: Any, target_name: str, attributes: Any, **_: Any) -> dict[str, Any]:
    values = {name: getattr(value, "val", value) for name, value in attributes}  # Arrays are boxed.
    return {"target": target_name, "attributes": values}


_RAGGED_DOT = _take(numbers="ragged_dot_dimension_numbers", offset="group_offset")

_CONVOLUTION = _take(
    strides="window_strides",
    padding="padding",
    input_dilation="lhs_dilation",
    kernel_dilation="rhs_dilation",
    numbers="dimension_numbers",
    groups="feature_group_count",
    batch_groups="batch_group_count",
)

_POOL = _take(
    sizes="window_dimensions",
    strides="window_strides",
    padding="padding",
    input_dilation="base_dilation",
    dilation="window_dilation",
)

_IDENTITIES = "copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"

# Keyed by name, so that a primitive which a release lacks costs nothing.
_OPS: dict[str, tuple[str | None, Callable[..., dict[str, Any]]]] = {
    **dict.fromkeys(_IDENTITIES, ("identity", _NOTHING)),
    "stop_gradient": ("stop_gradient", _NOTHING),
    "convert_element_type": ("cast", _take(dtype="new_dtype")),
    "transpose": ("transpose", _take(order="permutation")),
    "reshape": ("reshape", _reshape),
    "squeeze": ("reshape", _reshape),
    "broadcast_in_dim": ("broadcast", _take(shape="shape", places="broadcast_dimensions")),
    "rev": ("reverse", _take(dims="dimensions")),
    "slice": ("slice", _slice),
    "split": ("split", _take(dim="axis", sizes="sizes")),
    "unstack": ("unstack", _take(dim="axis")),
    "dynamic_slice": ("dynamic_slice", _take(sizes="slice_sizes")),
    "gather": ("gather", _gather),
    "select_n": ("select", _NOTHING),
    "concatenate": ("concatenate", _take(dim="dimension")),
    "dot_general": ("dot", _take(numbers="dimension_numbers")),
    "ragged_dot_general": ("ragged_dot", _RAGGED_DOT),
    "conv_general_dilated": ("convolution", _CONVOLUTION),
    "jit": ("jit", _call),
    "closed_call": ("jit", _call),
    "remat2": ("remat", _remat),
    "custom_jvp_call": ("custom_derivative", _call),
    "custom_vjp_call": ("custom_derivative", _call),
    "scan": ("scan", _scan),
    "while": ("while", _while),
    "cond": ("cond", _cond),
    "shard_map": ("shard_map", _shard_map),
    # Only fusion and the audit know these.
    **{name: (name, _NOTHING) for name in ("add", "sub", "mul", "div", "exp", "tanh")},
    "integer_pow": ("power", _take(exponent="y")),
    "optimization_barrier": ("barrier", _NOTHING),
    "iota": ("iota", _take(dim="dimension")),
    "pad": ("pad", _take(margins="padding_config")),
    "reduce_max": ("max", _reduction),
    "reduce_and": ("all", _reduction),
    "reduce_or": ("any", _reduction),
    "reduce_sum": ("sum", _reduction),
    "reduce_window_max": ("max_pool", _POOL),
    "ffi_call": ("foreign", _foreign),
    **dict.fromkeys(("cumsum", "reduce_window_sum", "scatter-add"), ("sum", _sum)),
}
