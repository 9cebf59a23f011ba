"""Loads the CUDA kernels, and prepares their operands: tensor cores multiply half precision."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.layout import BLOCK
from bitfold.ops.activations import half_dtype, round_activations
from bitfold.ops.backends import native, xla_products
from bitfold.ops.spans import Span, Spans, in_stored_basis

_MODULE = "bitfold._cuda"
OPS = (  # As `Op` in kernels/cuda/handlers/handle.h.
    "matmul",
    "rotation",
    "nearest",
    "lookup",
    "sample",
    "choose_experts",
    "group_picks",
    "feedback",
    "paged_attention",
)
_MAX_SIBLINGS, _MAX_RAW_ROWS = 4, 8  # As in kernels/cuda/ops.h.
# The kernel unpacks a weight again for every 64 rows. Above this many, XLA unpacks it once.
_MAX_ROWS = 256
_TERMS = 3  # A float32 is split into this many bfloat16 terms.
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


def matmul(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """As `reference.matmul`. Weights that share an input share a launch."""
    batch, rows, _ = x.shape
    if not batch * rows:
        return [jnp.zeros((batch, rows, span.count), span.dtype) for span in spans]
    if len(groups := _launch_groups(x, spans)) > 1:
        return [y for group in groups for y in matmul(mode, x, sizes, group)]

    bare = tuple(map(Span.without_channel_scales, spans))
    is_raw = [x.dtype == np.float32 or span.weight.gains is not None for span in spans]
    if mode == "fixed":  # Such activations are small integers, and so exact.
        return _launch(mode, [_padded(x.astype(jnp.bfloat16))] * len(spans), sizes, bare)
    if mode != "half" and (mode != "float" or any(is_raw)):
        return _by_terms(mode, [_terms(mode, x, sizes, span) for span in spans], sizes, bare)
    if rows <= _MAX_RAW_ROWS:  # The matmul itself scales, rotates and rounds raw activations.
        return _launch(mode, [x if own else _padded(x) for own in is_raw], sizes, spans)
    return _launch(mode, _as_half(x, sizes, spans), sizes, bare)


def tall_matmul(mode: str, x: jax.Array, sizes: None, spans: Spans) -> list[jax.Array]:
    """As `matmul`. A kernel scales and rotates the activations, and XLA multiplies them."""
    xs = [own for group in _launch_groups(x, spans) for own in _as_half(x, None, group)]
    bare = tuple(map(Span.without_channel_scales, spans))
    return xla_products.in_turn(mode, [own[..., : x.shape[2]] for own in xs], None, bare)


def tall_obstacle(backend: Any, mode: str, x: jax.Array, sizes: Any, spans: Spans) -> str | None:
    if x.shape[1] <= _MAX_ROWS or not len(x) or sizes is not None or mode != "half":
        return f"unpacking pays only for over {_MAX_ROWS} rows of half precision"
    return native.matmul_obstacle(backend, mode, x, sizes, spans)


def _launch_groups(x: jax.Array, spans: Spans) -> list[Spans]:
    """Cuts spans into runs that can share a launch."""
    if len(spans) <= _MAX_SIBLINGS and len({half_dtype(x, span) for span in spans}) == 1:
        return [spans]
    middle = len(spans) // 2
    return _launch_groups(x, spans[:middle]) + _launch_groups(x, spans[middle:])


def _by_terms(
    mode: str, terms: Sequence[jax.Array], sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """As `_launch` on the results of `_terms`, with each row's terms added up."""
    batch, rows = terms[0].shape[0], terms[0].shape[1] // _TERMS
    wide = tuple(span.replace(dtype=np.dtype(np.float32)) for span in spans)
    ys = _launch(mode, terms, None if sizes is None else _TERMS * sizes.clip(0, rows), wide)
    return [
        y.reshape(batch, rows, _TERMS, span.count).sum(2).astype(span.dtype)
        for y, span in zip(ys, spans, strict=True)
    ]


def _launch(
    mode: str, xs: Sequence[jax.Array], sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """Multiplies each span by its own activations. See `MatmulHandler` in kernels/cuda/ffi.cc."""
    (batch, rows, _), bounds = xs[0].shape, None
    if sizes is not None:
        # A sum that saturates, since each size may be as large as int32 allows.
        ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes.clip(0, rows))
        bounds = jnp.pad(ends, (1, 0))
    ys = native.call(
        "bitfold_matmul_cuda",
        [jax.ShapeDtypeStruct((batch, rows, span.count), span.dtype) for span in spans],
        *jax.tree.leaves((list(zip(xs, spans, strict=True)), bounds)),
        depth=np.int64(spans[0].weight.depth),
        ragged=np.bool_(sizes is not None),
        whole_levels=np.bool_(mode not in ("float", "half")),
        **native.describe([span.weight for span in spans]),
    )
    if bounds is None:
        return ys
    # The kernel leaves the rows after the last run as it found them.
    return [jnp.where(jnp.arange(rows)[None, :, None] < bounds[-1], y, 0) for y in ys]


def _as_half(x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """Returns each span's `as_half`, in whole blocks. One launch serves all that have gains."""
    plain, rows = _padded(x.astype(half_dtype(x, spans[0]))), x.shape[1]
    scaled = [(span, gains) for span in spans if (gains := span.weight.gains) is not None]
    if not scaled:
        return [plain] * len(spans)
    results = native.call(
        "bitfold_rotation_cuda",
        [jax.ShapeDtypeStruct(plain.shape, jnp.bfloat16)] * len(scaled),
        x,
        *(span.for_rows(gains, sizes, rows) for span, gains in scaled),
        rotated=np.array([s.weight.format.channels == "rotated" for s, _ in scaled], np.int32),
    )
    return [plain if span.weight.gains is None else results.pop(0) for span in spans]


def _terms(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """Returns bfloat16 `[batch, rows * terms, whole blocks]`. A row is the sum of its terms."""
    rest, terms = in_stored_basis(x, sizes, span), []
    rest = rest if mode == "float" else jnp.multiply(*round_activations(rest, mode))
    for _ in range(_TERMS):
        terms.append(jax.lax.reduce_precision(rest, 8, 7))  # XLA would drop a cast and back.
        rest -= terms[-1]
    return _padded(jax.lax.collapse(jnp.stack(terms, 2), 1, 3).astype(jnp.bfloat16))


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % BLOCK)))
