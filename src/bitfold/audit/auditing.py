"""Traces and compiles a call, and puts together what each stage shows."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from bitfold._compat.hlo import HloModule
from bitfold._compat.jaxprs import Program
from bitfold.audit import origins
from bitfold.audit.findings import ALL_GATHER, Audit, Finding
from bitfold.audit.walk import Walk
from bitfold.errors import UsageError
from bitfold.transform.pytrees.trees import as_pytree, flatten


def audit(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
    """Traces and compiles `f(*args, **kwargs)` without running it, and reports on its precision.

    The result has the operand and accumulator types of each matmul and convolution, and `findings`,
    each with its line of source: half precision that was widened into a float32 product, long sums
    in a narrow type, weights unpacked in full, large constants, and all-gathers of weights.

    `f` is any JAX function or model. Arguments that are not arrays are static, and a
    `jax.ShapeDtypeStruct` can stand for an array. The arrays of a model, a bound method or a
    `functools.partial` count as arguments, and those that a function closes over as constants.
    """
    if not callable(f):
        raise UsageError(f"audit needs a function or a callable model, not {type(f).__name__}.")
    function = as_pytree(f)
    skeleton, arrays, _ = flatten((function, args, kwargs))

    def call(*arrays: Any) -> list[Any]:
        function, args, kwargs = tree = skeleton.build(arrays)
        results = flatten(function(*args, **kwargs)).arrays
        # What the call assigns to a module is a result too.
        given = set(map(id, arrays))
        return results + [array for array in flatten(tree).arrays if id(array) not in given]

    program = Program(jax.make_jaxpr(call)(*arrays)).labelled()
    named = [*zip(_names(f, len(args)), args, strict=True), *sorted(kwargs.items())]
    walk = Walk(program, origins.of_arguments(function, named, arrays))

    # As arguments, its constants take no time to compile. They follow the others.
    run = jax.jit(lambda leaves, constants: program.run(constants, leaves), keep_unused=True)
    lowered = run.lower(jax.tree.leaves(arrays), list(program.constants().values()))
    module = HloModule(lowered.compile().as_text() or "")
    types = module.products()
    products = [
        dataclasses.replace(p, compiled=types.get(label or ""))
        for p, label in walk.products.values()
    ]
    return Audit(products, _grouped([*walk.faults.findings, *_gathers(module, walk)]))


def _names(f: Callable[..., Any], count: int) -> Sequence[str]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.signature(f).parameters.values() if inspect.isfunction(f) else ()
    names = [parameter.name for parameter in parameters if parameter.kind in kinds]
    return [*names, *(f"args[{index}]" for index in range(len(names), count))][:count]


def _gathers(module: HloModule, walk: Walk) -> Iterator[Finding]:
    gathered = (leaves for leaves in module.gathered() if leaves <= walk.weights.keys())
    for name, source in dict.fromkeys(walk.weights[min(leaves)] for leaves in gathered):
        message = (
            f"the weight {name} is gathered from all its devices on every call. Shard it and the "
            "activations on different mesh axes, or replicate it."
        )
        yield Finding(ALL_GATHER, source, message)


def _grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Keeps one finding of each kind for each line."""
    groups: dict[Any, list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.source), []).append(finding)
    return [dataclasses.replace(group[0], count=len(group)) for group in groups.values()]
