import ctypes
import importlib.util
import os
import shutil

import pytest

from bitfold.ops.backends import cuda
from bitfold.ops.backends.dispatch import kernels

from .conftest import HAS_GPU

pytestmark = pytest.mark.slow


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_asking_for_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        kernels()


@pytest.mark.skipif(not shutil.which("nvcc") or "BITFOLD_CUDA" in os.environ, reason="needs nvcc")
def test_the_build_has_compiled_the_kernels():
    library = ctypes.CDLL(importlib.util.find_spec("bitfold._cuda").origin)
    assert all(hasattr(library, f"bitfold_{op}_cuda") for op in cuda.OPS)
