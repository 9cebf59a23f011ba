"""Loads the CUDA kernels, if this machine can run them."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from bitfold.errors import InputError
from bitfold.ops.backends import native

_MODULE = "bitfold._cuda"
OPS = (  # As `Op` in kernels/cuda/handlers/handle.h.
    "matmul",
    "prepare",
    "unpack",
    "nearest",
    "lookup",
    "sample",
    "choose_experts",
    "group_picks",
    "feedback",
    "paged_attention",
)
_AMPERE = 8
_NEWER_DRIVER = (
    "Update NVIDIA's driver (CUDA 13 needs 580), or install bitfold from source with an nvcc that "
    "is no newer than the driver."
)
_RESTART = "CUDA cannot recover from that, so start the program again with BITFOLD_KERNELS=jax."
_REMEDIES = {  # By the words of `cudaGetErrorString`.
    "driver version is insufficient": _NEWER_DRIVER,
    "unsupported toolchain": _NEWER_DRIVER,
    "no kernel image is available": "Install bitfold from source, with CUDAARCHS=native.",
    "an illegal": _RESTART,
    "misaligned address": _RESTART,
    "out of memory": "Leave some of the GPU's memory free, with XLA_PYTHON_CLIENT_MEM_FRACTION.",
}


class Unusable(InputError):
    """Why the kernels cannot run here, and what would help."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"bitfold cannot use its CUDA kernels, because {self.cause}. {self.remedy}"


# Each runs kernels and raises if they are wrong. They need the ops, so `bitfold.ops` adds them.
checks: list[Callable[[], None]] = []
checking = jax.make_user_context(False)  # While true, the ops use the kernels unchecked.


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the kernels and checks them, or raises `Unusable`."""
    _check_devices()
    if (spec := importlib.util.find_spec(_MODULE)) is None:
        raise Unusable(
            "they were not built",
            "Install bitfold's Linux wheel, or install from source with g++ on this machine.",
        )
    try:
        loaded = native.register(spec.origin, OPS, "_cuda", "CUDA")
        # JAX's contexts belong to a thread, so a new one is outside any trace or mesh of the user.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_run_checks).result()
    except Exception as error:
        raise _diagnosis(error) from error
    return loaded


def _check_devices() -> None:
    if (platform := jax.default_backend()) != "gpu":
        raise Unusable(
            f"JAX runs on the {platform}", "That needs an NVIDIA GPU, and bitfold's `cuda` extra."
        )
    for device in jax.local_devices():
        # NVIDIA's is a version such as "9.0", and AMD's a name such as "gfx942".
        major = getattr(device, "compute_capability", "").partition(".")[0]
        if not major.isdigit() or int(major) < _AMPERE:
            raise Unusable(
                f"the {device.device_kind} is not an NVIDIA GPU of Ampere or later",
                "If the machine also has one, choose it with CUDA_VISIBLE_DEVICES.",
            )


def _run_checks() -> None:
    with checking(True), jax.disable_jit(False):
        for check in checks:
            check()


def _diagnosis(error: Exception) -> Unusable:
    message = str(error).partition("\n")[0].rstrip(".")
    remedy = next(
        (_REMEDIES[known] for known in _REMEDIES if known in message), "Please report it."
    )
    return Unusable(f"they failed their check on first use ({message})", remedy)
