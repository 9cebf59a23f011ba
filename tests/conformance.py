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
        np.testing.assert_allclose(actual, expected, err_msg=name, **self.take("rtol", "atol"))

    def check_all(self, found):
        """Checks what was found, and that it covers every expected output and gradient."""
        assert {name for name in self.arrays if "grad_" in name or name == "y"} <= found.keys()
        for name in found.keys() & self.arrays.keys():
            self.check(name, found[name])


def cases(part, *files, where=lambda name: True):
    found = []
    for file in files:
        data = np.load(pathlib.Path(__file__).parent / part / "conformance" / f"{part}_{file}.npz")
        for name, settings in json.loads(str(data["config"]))["cases"].items():
            arrays = {k.partition("/")[2]: data[k] for k in data if k.startswith(f"{name}/")}
            if where(name):
                found.append(pytest.param(Case(settings, arrays), id=f"{file}-{name}"))
    return pytest.mark.parametrize("case", found)
