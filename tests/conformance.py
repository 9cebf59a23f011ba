"""Reads the numbers that other projects gave."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest


class Case:
    def __init__(self, settings, arrays):
        self.settings, self.arrays = settings, arrays

    def __getitem__(self, name):
        return jnp.asarray(self.arrays[name])

    def get(self, name):
        return self[name] if name in self.arrays else None

    def take(self, *names):
        return {name: self.settings[name] for name in names if name in self.settings}

    def check(self, name, actual):
        expected = self.arrays[name]
        actual = np.asarray(actual).reshape(expected.shape)
        slack = self.settings.get("scaled_atol", 0) * np.abs(expected).max(initial=0)
        rtol, atol = self.settings.get("rtol", 0), self.settings.get("atol", 0) + slack
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol, err_msg=name)

    def check_all(self, found):
        """Checks what was found, and that it covers every expected output and gradient."""
        assert {name for name in self.arrays if "grad_" in name or name == "y"} <= found.keys()
        for name in found.keys() & self.arrays.keys():
            self.check(name, found[name])


def cases(part, *files, where=lambda name: True):
    found = []
    for file in files:
        (path,) = (pathlib.Path(__file__).parent / part / "conformance").glob(f"*{file}.npz")
        data = np.load(path)
        for name, settings in json.loads(str(data["config"]))["cases"].items():
            arrays = {k.partition("/")[2]: data[k] for k in data if k.startswith(f"{name}/")}
            if where(name):
                found.append(pytest.param(Case(settings, arrays), id=f"{file}-{name}"))
    return pytest.mark.parametrize("case", found)
