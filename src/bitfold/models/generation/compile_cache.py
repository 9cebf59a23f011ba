"""Compiled programs that can be kept on disk between runs.

JAX's persistent cache is keyed by the lowered program, so a run still traces and lowers it, which
makes a start about a quarter slower. This one is keyed by what the program is made from.
"""

import contextlib
import functools
import hashlib
import os
import platform
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes, ops
from bitfold._compat.runtime import dump_executable, has_compilation_cache, load_executable
from bitfold.io import atomic_file

_MOST_PROGRAMS = 64
_folder: Path | None = None


def keep_programs(folder: Path | None) -> None:
    """Keeps compiled programs in `folder`, whose files will be run; None keeps them in memory only.

    This is for the command line, where JAX's settings come from the environment alone. If those
    turn on JAX's own cache, that is used instead: a program from it cannot be stored again.
    """
    global _folder
    _folder = None if has_compilation_cache() else folder


class CachedJit:
    """`jax.jit` for a function of static configs and then arrays, which donates any `cache`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        donated = {"cache"} & set(function.__annotations__)
        self.jitted = jax.jit(
            _on_any_mesh(function), static_argnums=0, donate_argnames=tuple(donated)
        )
        self._loaded: dict[Any, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, config: Any, *args: Any) -> Any:
        # The key covers bitfold's own source, and would miss an edit to a user's family.
        is_own = all(type(c).__module__.startswith("bitfold.") for c in jax.tree.leaves(config))
        if _folder is None or not is_own:
            return self.jitted(config, *args)
        leaves, tree = jax.tree.flatten(args)
        signature = config, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with self._lock:
            program = self._loaded.get(signature)
            if program is None:
                key = repr((self._name, signature, _environment())).encode()
                path = _folder / f"{hashlib.sha256(key).hexdigest()}.program"
                program = _read(path) or _write(path, self.jitted.lower(config, *args).compile())
                self._loaded[signature] = program
        return program(*args)


def _on_any_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """On explicit axes, results are replicated, but for a cache, which stays as it came."""

    @functools.wraps(function)
    def run(config: Any, params: Any, *args: Any) -> Any:
        def specs(results: Any) -> Any:
            known = {x.shape: meshes.axes_of(x) for x in jax.tree.leaves(args)}
            return jax.tree.map(lambda y: PartitionSpec(*known.get(y.shape, ())), results)

        return meshes.automatically(functools.partial(function, config), specs, params, *args)

    return run


@functools.cache
def _environment() -> Any:
    """Everything but the arguments that can change what is compiled."""
    package = Path(__file__).parents[2]
    sources = {str(file): file.stat() for file in sorted(package.rglob("*.py"))}
    variables = sorted(os.environ.items())
    return (
        [(name, each.st_size, each.st_mtime_ns) for name, each in sources.items()],
        [(name, value) for name, value in variables if name.startswith(("JAX", "XLA", "BITFOLD"))],
        (platform.python_version(), jax.__version__, jaxlib.__version__),
        # Machines with different processors can share a home folder.
        (platform.node(), np.show_config(mode="dicts")["SIMD Extensions"]),
        [device.device_kind for device in jax.devices()],
        (ops.kernels(), ops.threads()),
    )


def _read(path: Path) -> jax.stages.Compiled | None:
    try:
        data, folder = path.read_bytes(), path.parent.stat()
    except OSError:
        return None
    if folder.st_uid != os.getuid() or folder.st_mode & stat.S_IWOTH:
        return None  # Someone else could have put code there.
    digest, payload = data[:32], data[32:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the least recently used programs are removed first
    return load_executable(payload)


def _write(path: Path, program: jax.stages.Compiled) -> jax.stages.Compiled:
    payload = dump_executable(program)
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next run time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_file(path) as temporary:
            temporary.write_bytes(hashlib.sha256(payload).digest() + payload)
        kept = sorted(path.parent.glob("*.program"), key=lambda file: file.stat().st_mtime)
        for file in kept[:-_MOST_PROGRAMS]:
            file.unlink()
    return program
