import contextlib
import os
import pathlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from bitfold import meshes

from ..models.checkpoints import gpt2_folder, int4_folder, llama_folder  # noqa: F401


class Cluster:
    """All devices as a mesh of `data` by `model`. With two, the first axis has size 1."""

    def __init__(self, kind):
        self.shards = max(2, jax.device_count() // 2)
        shape = jax.device_count() // self.shards, self.shards
        devices = np.reshape(jax.devices(), shape[::-1]).T  # So that `model` spans processes.
        self.mesh = jax.sharding.Mesh(devices, ("data", "model"), (kind, kind))
        self.rng = np.random.default_rng(0)

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32) / 4

    def put(self, x, *spec):
        return meshes.put(x, jax.NamedSharding(self.mesh, jax.P(*spec)))

    def active(self, is_active=True):
        return jax.set_mesh(self.mesh) if is_active else contextlib.nullcontext()

    def run(self, function, *args, most=0):
        """Returns the results, having checked that no gather has more than `most` elements."""
        compiled = jax.jit(function).lower(*args).compile()
        for line in compiled.as_text().splitlines():
            if moved := re.search(r"= (.*?) (all-\w+|all-to-all|collective-permute)\(", line):
                assert "u32" not in moved[1], line
                for shape in re.findall(r"\[([\d,]+)\]", moved[1]) * (moved[2] == "all-gather"):
                    assert np.prod(list(map(int, shape.split(",")))) <= most, line
        return compiled(*args)

    def close(self, actual, expected, tolerance=1e-5):
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            a, b = meshes.to_host(a), meshes.to_host(b)
            assert a.shape == b.shape
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max())

    def share(self, tree):
        """The part of its bytes that one device holds."""
        leaves = jax.tree.leaves(tree)
        return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def cluster(request):
    return Cluster(request.param)


@pytest.fixture
def common_path(tmp_path, request):
    """A folder that every process sees."""
    folder = pathlib.Path(os.environ.get("BITFOLD_TEST_FOLDER", tmp_path)) / request.node.name
    folder.mkdir(exist_ok=True)
    return folder
