"""JAX's experimental interfaces to its runtime: callbacks, processes, caches and others."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import core, util
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.compilation_cache.compilation_cache import reset_cache

UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# XLA's CPU compiler spreads even small loops over its threads, which then wait for the kernels'.
SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def call_on_host(function: Callable[..., None], *operands: Any) -> None:
    """Calls `function` when the program runs, with NumPy arrays that last only for the call."""

    def receive(*operands: Any) -> None:
        function(*jax.tree.map(np.asarray, operands))

    if jax.default_backend() != "cpu":
        jax.debug.callback(receive, *operands)
        return
    # On a CPU, debug.callback copies its operands in XLA's pool, and can deadlock on one thread.
    nothing = jax.ShapeDtypeStruct((), np.float32)
    buffer_callback(
        lambda _, __, *operands: receive(*operands),
        nothing,
        has_side_effect=True,
        vmap_method="sequential",
    )(*operands)


def clearable_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `functools.lru_cache`, but as large as JAX's own, and emptied by `jax.clear_caches`."""
    return util.cache(trace_context_in_key=False)(function)


def untuned_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """As `jax.jit`, for a program that runs too briefly to repay autotuning. It cannot be nested.

    XLA's GPU compiler would compile and time dozens of kernels for each new shape of matmul, and
    might choose another on the next run. With these options it calls cuBLAS.
    """
    return jax.jit(compiler_options=UNTUNED, **options)


def is_outermost() -> bool:
    """Whether no transformation is tracing, so that a program may have its own compiler options."""
    return core.trace_state_clean()


def has_fused_attention(keys: jax.Array) -> bool:
    """Whether cuDNN attends to such keys on this GPU. JAX's own checks miss some limits."""
    if keys.dtype.name not in ("bfloat16", "float16"):
        return False
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    try:
        version = cudnn.check_cudnn_version()
    except RuntimeError:
        return False
    if version in (91000, 91001):  # cuDNN's front end refuses these, for their bugs.
        return False
    is_hopper, is_ampere = map(cudnn.check_compute_capability, ("9.0", "8.0"))
    return is_ampere and keys.shape[-1] % 8 == 0 and keys.shape[-1] <= (256 if is_hopper else 128)


def gather_from_processes(x: jax.Array) -> np.ndarray:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(x, tiled=True)


def broadcast_from_first_process(flag: bool) -> bool:
    from jax.experimental import multihost_utils

    return bool(multihost_utils.broadcast_one_to_all(np.int32(flag)))


@contextlib.contextmanager
def compilation_cache(folder: Path, max_bytes: int, min_seconds: float) -> Iterator[None]:
    """Within the block, JAX keeps the programs that take `min_seconds` to compile in `folder`."""
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": max_bytes,
        "jax_persistent_cache_min_compile_time_secs": min_seconds,
    }
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        reset_cache()


def to_tensorflow(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    from jax.experimental import jax2tf  # It imports TensorFlow.

    return jax2tf.convert(function, **options)
