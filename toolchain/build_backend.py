"""scikit-build-core's build backend, which also brings the compilers that the machine lacks."""

import os
import re
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_ZIG = "ziglang>=0.17,<0.18"  # Zig's own package holds clang, a linker and the C++ library.
# What a later nvcc builds would need a later driver than JAX does.
_NVCC = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compilers()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compilers()


def _compilers() -> list[str]:
    # Without Xcode's tools, macOS has a `c++` that fails.
    has_own = any(_output(f"{name} --version") for name in ("c++", "g++", "clang++"))
    if not has_own and "CXX" not in os.environ:
        return [_ZIG]  # nvcc cannot use it.
    return [_NVCC] if _wants_cuda() and not _has_nvcc() else []


def _wants_cuda() -> bool:
    """BITFOLD_CUDA=ON asks for the kernels even with no GPU, as in building a wheel or an image."""
    if choice := os.environ.get("BITFOLD_CUDA"):
        return sys.platform == "linux" and choice.upper() in ("ON", "1", "TRUE", "YES")
    return sys.platform == "linux" and "GPU" in _output("nvidia-smi --list-gpus")


def _has_nvcc() -> bool:
    release = re.search(r"release (\d+)", _output("nvcc --version"))
    return "CUDACXX" in os.environ or (release is not None and int(release[1]) >= 12)


def _output(command: str) -> str:
    """Returns what a command prints, or nothing if it fails or does not exist."""
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    return "" if done.returncode else done.stdout
