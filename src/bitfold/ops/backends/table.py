"""The back ends, the kernels that each has, and the choice among them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from bitfold._compat.tracers import exporting
from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK
from bitfold.formats.levels import LEVEL_SETS
from bitfold.ops.backends import (
    cpu,
    cuda,
    delta_chunks,
    native,
    reference,
    xla_attention,
    xla_products,
)


class Kernel(NamedTuple):
    """`run` takes the arguments of the operation's definition in `reference`.

    `obstacle` is given the weight's format, or the size of a head or a code, and returns the
    reason why the kernel cannot handle it, or None.
    """

    run: Callable[..., Any]
    obstacle: Callable[[Any], str | None] = lambda _: None


def _fastest_activations(format: Format) -> str:
    if is_for_accelerator():
        return "half"
    if lacks_kernels():
        return "float"
    # Rotation leaves no outliers, and one scale lets the kernels sum a wide group as integers.
    is_wide = format.group is None or format.group > BLOCK
    return "int8/row" if format.channels == "rotated" and is_wide else "int8"


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """An operation that is missing from `kernels` runs in plain JAX."""

    name: str
    kernels: Mapping[str, Kernel]
    auto_activations: Callable[[Format], str] = _fastest_activations  # What "auto" means here.
    load: Callable[[], object] = lambda: None  # Raises if this machine cannot run it.
    is_for_cpu: bool = False  # Programs traced for it run only on a CPU.


REFERENCE = Backend(
    "jax",
    {
        "matmul": Kernel(xla_products.matmul),
        "lookup": Kernel(reference.lookup),
        "attention": Kernel(xla_attention.attention),
        "nearest": Kernel(reference.nearest),
        "depthwise": Kernel(reference.depthwise),
        "normalize": Kernel(reference.normalize),
        "edited_attention": Kernel(reference.edited_attention),
        "delta_rule": Kernel(delta_chunks.delta_rule),
        "round_to_trellis": Kernel(reference.round_to_trellis),
        "add_outer_products": Kernel(reference.add_outer_products),
    },
)

# `attention` uses these in place of `REFERENCE` for the calls that cuDNN supports.
CUDNN, CAUSAL_CUDNN = (
    Backend("jax", {"attention": Kernel(functools.partial(xla_attention.by_cudnn, causal))})
    for causal in (False, True)
)

_CUDA = Backend(
    "cuda",
    {
        "matmul": Kernel(cuda.matmul, native.format_obstacle),
        "nearest": Kernel(cuda.nearest, cuda.code_obstacle),
    },
    lambda _: "half",
    cuda.library,
)


@functools.cache
def _cpu(instruction_set: str) -> Backend:
    kernels = {
        "matmul": Kernel(cpu.matmul, native.format_obstacle),
        "lookup": Kernel(cpu.lookup, native.format_obstacle),
        "attention": Kernel(cpu.attention, cpu.head_obstacle),
        "nearest": Kernel(cpu.nearest),
        "convolution": Kernel(cpu.convolution, native.format_obstacle),
        "depthwise": Kernel(cpu.depthwise),
        "normalize": Kernel(cpu.normalize),
        "edited_attention": Kernel(cpu.edited_attention, cpu.head_obstacle),
        "delta_rule": Kernel(cpu.delta_rule),
        "round_to_trellis": Kernel(cpu.round_to_trellis),
        "add_outer_products": Kernel(cpu.add_outer_products),
    }
    on_this_set = {
        op: each._replace(run=functools.partial(each.run, instruction_set))
        for op, each in kernels.items()
    }
    return Backend(instruction_set, on_this_set, is_for_cpu=True)


BY_NAME = {backend.name: backend for backend in (REFERENCE, _CUDA)}  # All but the CPU's.


def current() -> Backend:
    """Returns the back end that BITFOLD_KERNELS names, or else the fastest default one."""
    if exporting.value:
        return REFERENCE
    if not (name := os.environ.get("BITFOLD_KERNELS", "").strip().lower()):
        if jax.default_backend() != "cpu":
            return REFERENCE
        if not cpu.is_built():
            _warn_not_built()
            return REFERENCE
        return _cpu(cpu.fastest_set())
    if name in BY_NAME:
        BY_NAME[name].load()
        return BY_NAME[name]
    if name not in cpu.instruction_sets() and not (name == cpu.AMX_STAND_IN and cpu.is_built()):
        known = ", ".join(cpu.instruction_sets()) or "no kernels"
        raise InputError(f"BITFOLD_KERNELS is {name!r}, but this machine runs {known} and jax.")
    return _cpu(name)


def choose(op: str, subject: Any, warn_as: object = None) -> Backend:
    """Returns the back end that runs `op` on a `subject`, which is what `Kernel.obstacle` takes.

    Falls back to plain JAX if the kernel cannot handle it, with a warning that names `warn_as`.
    """
    backend = current()
    if op not in backend.kernels:
        return REFERENCE
    if (obstacle := backend.kernels[op].obstacle(subject)) and warn_as:
        warn(f"{warn_as} runs slowly, in plain JAX: {obstacle}.")
    return REFERENCE if obstacle else backend


def is_for_accelerator() -> bool:
    """Whether what is being traced will run on a GPU or TPU. An export may run anywhere."""
    return jax.default_backend() != "cpu" and not exporting.value


def lacks_kernels() -> bool:
    """Whether XLA has to do without kernels, and so is fastest with float activations."""
    return exporting.value or not cpu.is_built()


def activation_mode(format: Format) -> str:
    """Returns how the format's activations are rounded, with "auto" resolved for this back end."""
    if format.fixed_bits:
        return "fixed"
    is_auto = format.activations == "auto"
    return current().auto_activations(format) if is_auto else format.activations


def kernels() -> str:
    """Names the path in use: an instruction set, "cuda", or "jax" for the plain definitions."""
    return current().name


def kernel_for(format: Format) -> str:
    """Describes, for a report, the kernel and activation mode that this format runs with."""
    backend = current()
    reason = _why_no_kernels() if backend is REFERENCE else None
    if reason := reason or backend.kernels["matmul"].obstacle(format):
        return f"plain JAX: {reason}"
    mode = activation_mode(format)
    is_float = LEVEL_SETS[format.grid].is_float8 and mode not in ("float", "half")
    name = format.activations if format.fixed_bits else mode
    return f"{backend.name}, {name} activations{', in float arithmetic' * is_float}"


def _why_no_kernels() -> str:
    by_platform = {
        "cpu": "BITFOLD_KERNELS=jax" if cpu.is_built() else "no kernels were built",
        "gpu": "the CUDA kernels are used only with BITFOLD_KERNELS=cuda",
    }
    return by_platform.get(jax.default_backend(), "no kernel for this device")


@functools.cache
def _warn_not_built() -> None:
    warn(
        "bitfold was installed without its kernels, so it is on the slow path: models are smaller, "
        "but run in plain JAX. Unset CXX or name a working C++17 compiler in it, and install "
        "bitfold again."
    )
