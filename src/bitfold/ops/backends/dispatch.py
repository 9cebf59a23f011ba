"""Which back end is in use, and how an operation chooses among its implementations."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from bitfold._compat.deferred import on_cuda
from bitfold._compat.tracers import exporting
from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK
from bitfold.ops.backends import cpu, cuda, cuda_products

# Given the back end and then a call's arguments, says why an implementation cannot take the call.
# It may read shapes and dtypes but no values, because an array may be a `ShapeDtypeStruct`.
Obstacle = Callable[..., str | None]
_PLATFORMS = "cpu", "cuda", "default"  # As `lax.platform_dependent` names them.
ACCELERATORS = _PLATFORMS[1:]


class Backend(NamedTuple):
    """What a program is traced for. Pass it to `jit` as a static argument, since it may change."""

    name: str  # An instruction set, "cuda", "jax" for no kernels, or "reference" for definitions.
    platform: str | None  # "cpu", "gpu" or "tpu". None for an export, which may run anywhere.
    library: str | None = None  # Whose kernels are in use: "cpu" or "cuda".

    @property
    def is_accelerator(self) -> bool:
        return self.platform not in ("cpu", None)

    @property
    def why_no_kernels(self) -> str:
        chosen = f"BITFOLD_KERNELS={self.name}"
        if self.platform == "gpu":
            return chosen if _requested() else f"no CUDA kernels, because {_why_no_cuda()}"
        by_platform: dict[str | None, str] = {
            None: "an export has no kernels",
            "cpu": chosen if cpu.is_built() else "no kernels were built",
        }
        return by_platform.get(self.platform, "no kernel for this device")


_CUDA = Backend("cuda", "gpu", "cuda")


class Implementation(NamedTuple):
    """One way to run an `Op`. `cpu_kernel`, `cuda_kernel` and `xla` make them."""

    run: Callable[..., Any]
    obstacle: Obstacle
    library: str | None = None
    platforms: tuple[str, ...] = ()  # Without a library: those of `_PLATFORMS` that it is for.


def _none(*_: Any) -> None:
    return None


def cpu_kernel(run: Callable[..., Any], obstacle: Obstacle = _none) -> Implementation:
    """`run` is given the instruction set before the call's arguments."""
    return Implementation(run, obstacle, "cpu")


def cuda_kernel(run: Callable[..., Any], obstacle: Obstacle = _none) -> Implementation:
    return Implementation(run, obstacle, "cuda")


def xla(run: Any, obstacle: Obstacle = _none, on: tuple[str, ...] = _PLATFORMS) -> Implementation:
    """JAX code that is faster than the reference, `on` some platforms."""
    return Implementation(run, obstacle, platforms=on)


class Op:
    """An operation: its implementations, fastest first, and its definition in plain JAX.

    All take the same arguments, and give results of the same shapes and dtypes.
    """

    def __init__(self, *implementations: Implementation, reference: Callable[..., Any]) -> None:
        self.implementations, self.reference = implementations, reference

    def __call__(self, backend: Backend, *args: Any) -> Any:
        """Runs the first implementation that takes the call."""
        kernel = self.kernel(backend, *args)
        if backend.library == "cpu":
            if kernel:
                return kernel.run(backend.name, *args)
            return self._in_jax("cpu", backend, *args)(*args)
        # Otherwise the choice waits until the program is lowered, when its platform is certain.
        # Even a machine with a GPU runs some programs on its CPU.
        if kernel:
            return on_cuda(kernel.run, self._in_jax("cpu", backend, *args), *args)
        if self.kernels(backend) and _has_open_size(args):
            warn_slow("A call with a symbolic size", "set BITFOLD_KERNELS=jax to export it")
        runs = {platform: self._in_jax(platform, backend, *args) for platform in _PLATFORMS}
        branches = {
            platform: lambda run=run: run(*args)
            for platform, run in runs.items()
            if platform == "default" or run is not runs["default"]
        }
        return jax.lax.platform_dependent(**branches) if len(branches) > 1 else runs["cpu"](*args)

    def kernel(self, backend: Backend, *args: Any) -> Implementation | None:
        """Returns the first of the back end's kernels that takes the call, if any does."""
        if backend.library == "cuda" and _has_open_size(args):  # Sizes decide what is launched.
            return None
        return next((k for k in self.kernels(backend) if not k.obstacle(backend, *args)), None)

    def kernels(self, backend: Backend) -> list[Implementation]:
        """Returns the implementations that are in the back end's library of kernels."""
        return [k for k in self.implementations if k.library and k.library == backend.library]

    def warn_if_slow(self, subject: object, backend: Backend, *args: Any) -> None:
        """Warns if the back end has kernels for this operation, but none takes the call."""
        reasons = [kernel.obstacle(backend, *args) for kernel in self.kernels(backend)]
        if reasons and all(reasons):
            warn_slow(subject, reasons[-1])

    def _in_jax(self, platform: str, backend: Backend, *args: Any) -> Callable[..., Any]:
        for each in () if backend.name == "reference" else self.implementations:
            if platform in each.platforms and not each.obstacle(backend, *args):
                return each.run
        return self.reference


def _has_open_size(args: Any) -> bool:
    sizes = (size for x in jax.tree.leaves(args) for size in getattr(x, "shape", ()))
    return any(map(jax.export.is_symbolic_dim, sizes))


def with_definition(kernel: Callable[..., Any], definition: Callable[..., Any]) -> Any:
    """Returns `kernel`, but `definition` runs if it is differentiated or given a packed weight."""

    @jax.custom_jvp
    def kernel_with_definition(*operands: Any) -> Any:  # The replay knows it by this name.
        return kernel(*operands)

    kernel_with_definition.defjvp(functools.partial(jax.jvp, definition))
    return kernel_with_definition


def warn_slow(subject: object, obstacle: str | None) -> None:
    warn(f"{subject} runs slowly, in plain JAX: {obstacle}.")


def current() -> Backend:
    """Returns the back end that BITFOLD_KERNELS names, or else the fastest default one."""
    if exporting.value:
        return Backend("jax", None)
    if cuda.checking.value:
        return _CUDA
    name, platform = _requested(), jax.default_backend()
    if not name and platform == "cpu":
        name = cpu.fastest_set()
    if not name and platform == "gpu" and not _why_no_cuda():
        return _CUDA
    if name in ("", "jax", "reference"):
        return Backend(name or "jax", platform)
    if name == "cuda":
        cuda.library()
        return _CUDA
    if name not in cpu.instruction_sets() and not (name == cpu.AMX_STAND_IN and cpu.is_built()):
        known = ", ".join(cpu.instruction_sets()) or "no kernels"
        raise InputError(f"BITFOLD_KERNELS is {name!r}, but this machine runs {known} and jax.")
    return Backend(name, "cpu", "cpu")


def _requested() -> str:
    return os.environ.get("BITFOLD_KERNELS", "").strip().lower()


@functools.cache
def _why_no_cuda() -> str | None:
    """Returns why the CUDA kernels are unusable, if they are. Warns of that once."""
    try:
        cuda.library()
    except cuda.Unusable as error:
        warn(
            f"{error} Until then it steps down to plain JAX, and is slower. "
            "BITFOLD_KERNELS=jax does so without this check and warning."
        )
        return error.cause
    return None


def kernels() -> str:
    """Names the path in use: an instruction set, "cuda", or "jax" for plain JAX."""
    return current().name


def activation_mode(format: Format, backend: Backend | None = None) -> str:
    """Returns how the format's activations are rounded, with "auto" resolved for the back end."""
    if format.fixed_bits:
        return "fixed"
    if format.activations != "auto":
        return format.activations
    backend = backend or current()
    if backend.is_accelerator:
        if backend.library != "cuda" or cuda_products.format_obstacle(format, "int8"):
            return "half"
    elif backend.platform is None or not cpu.is_built():  # XLA alone is fastest in float.
        return "float"
    # Rotation leaves no outliers, and one scale lets the kernels sum a wide group as integers.
    is_wide = format.group is None or format.group > BLOCK
    return "int8/row" if format.channels == "rotated" and is_wide else "int8"
