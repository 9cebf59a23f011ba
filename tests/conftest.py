import gc
import os
import pathlib
import random
import sys

import jax
import numpy as np
import pytest

# Tiny programs spend their time compiling, and these halve it. XLA_FLAGS= turns them off.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

os.environ["KERAS_BACKEND"] = "jax"

# Tracing makes many objects that JAX's caches keep, and each collection walks them.
gc.set_threshold(100_000)

# tests/sharding/test_clusters.py runs the tests beside it in two processes.
if address := os.environ.get("BITFOLD_TEST_COORDINATOR"):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(os.environ["BITFOLD_TEST_PROCESS"]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each has memory mappings of its own, and XLA crashes at Linux's limit of 65,530."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _forget_compilations():
    """Tests share packed weights, and together would look like one call that keeps compiling."""
    if recompiles := sys.modules.get("bitfold.transform.recompiles"):
        recompiles._histories.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("devices") and jax.device_count() < 2:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=2")


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    _seed_global_generators()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    _seed_global_generators()


def _seed_global_generators():
    """Keras draws weights and shuffles from these. No test may depend on which ran before it."""
    random.seed(0)
    np.random.seed(0)
