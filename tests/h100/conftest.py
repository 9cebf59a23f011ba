"""Compiles for an H100, with XLA's own GPU compiler and no device. `.ci/h100` runs these tests."""

import functools
import importlib.util
import os

import jax
import pytest
from jax.experimental import topologies

from bitfold.ops.backends import cuda, native

from ..models.checkpoints import write_checkpoint

# From NVIDIA's description of the H100 SXM, and of compute capability 9.0.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@pytest.fixture(scope="session")
def gpus():
    """Two devices that can be compiled for."""
    if os.environ.get("BITFOLD_TEST_H100") != "1":
        pytest.skip("run by .ci/h100")
    jax.devices()  # It finds the plugin.
    pair = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x2")
    return pair.devices


@functools.cache
def cuda_library():
    return native.register(
        importlib.util.find_spec("bitfold._cuda").origin, cuda.OPS, "_cuda", "CUDA"
    )


@pytest.fixture
def plain(gpus, monkeypatch):
    """Has bitfold choose as it does on a GPU with no kernels."""
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()


@pytest.fixture
def kernels(plain, monkeypatch):
    monkeypatch.setattr(cuda, "library", cuda_library)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")


@pytest.fixture(params=["plain", "kernels"])
def either(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(family, **settings):
        return write_checkpoint(tmp_path_factory.mktemp(family), family, **settings)

    return write
