import copy
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import bitfold
from bitfold.errors import InputError, UsageError
from bitfold.formats.stored import from_stored, to_stored
from bitfold.formats.tiers import Tiered

RNG = np.random.default_rng(0)
TIERS = (48, "int7/g128/rotated"), (16, "trellis4/row/rotated"), (37, "trellis3/row/rotated")
X = RNG.standard_normal((20, 64), np.float32)


def tiered(axis=0):
    def tier(columns, format):
        w = RNG.standard_normal((64, columns), np.float32)
        return bitfold.pack(w.T if axis else w, format, axis, activations="float")

    return Tiered([tier(*each) for each in TIERS], jnp.asarray(3 * X[:3]))


def in_numpy(w):
    parts = [np.moveaxis(tier.dequantize(), w.axes[0], 1) + mean for _, tier, mean in w.parts()]
    return np.moveaxis(np.concatenate(parts), 1, w.axes[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_it_is_a_packed_array_of_its_tiers_and_their_means(axis):
    w = tiered(axis)
    assert isinstance(w, bitfold.QArray) and (w.columns, w.depth, w.axes) == (101, 64, (axis,))
    assert w.nbytes == sum(tier.nbytes for tier in w.tiers) + 3 * 64 * 4
    assert "48 x int7/g128/rotated + 16 x trellis4" in repr(w)
    np.testing.assert_allclose(copy.deepcopy(w).dequantize(), in_numpy(w), atol=1e-6)
    with pytest.raises(UsageError, match="each of its tiers"):
        w.unpack()


def test_a_product_and_its_gradient_are_those_of_the_floats():
    def loss(w, x):
        return jnp.sin(bitfold.matmul(x, w) / 9).sum()

    w = tiered()
    np.testing.assert_allclose(bitfold.matmul(X, w), X @ in_numpy(w), atol=1e-3)
    found, expected = (jax.grad(loss, 1)(each, X) for each in (w, in_numpy(w)))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_lookup_finds_each_tier_and_nothing_outside():
    table, ids = tiered(axis=1), np.array([[0, 47, 48, 63], [64, 100, 101, -1]])
    expected = bitfold.lookup(in_numpy(table), ids)
    np.testing.assert_allclose(bitfold.lookup(table, ids), expected, atol=1e-5)
    found, wanted = (bitfold.cross_entropy(X[:4], t, ids[0]) for t in (table, in_numpy(table)))
    np.testing.assert_allclose(found, wanted, atol=1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_may_use_it_as_a_tied_table_or_in_part():
    def tied(w, ids):
        return jax.vmap(lambda ids: jnp.take(w, ids, axis=0) @ w.T)(ids)

    def part(w, x):
        return x @ w[40:70].T

    w, ids = tiered(axis=1), np.array([[3, 50], [99, 64]])
    np.testing.assert_allclose(bitfold.intercept(tied)(w, ids), tied(in_numpy(w), ids), atol=1e-2)
    with pytest.warns(UserWarning, match="part of a tiered matrix"):
        np.testing.assert_allclose(bitfold.intercept(part)(w, X), part(in_numpy(w), X), atol=1e-3)


def test_a_file_holds_it_in_version_2(tmp_path):
    model, path = functools.partial(lambda w, x: x @ w, tiered()), tmp_path / "file"
    bitfold.save(path, qmodel := bitfold.quantize(model, "int4", X))
    like = functools.partial(model.func, np.zeros((64, 101), np.float32))
    np.testing.assert_array_equal(bitfold.load(path, like=like)(X), qmodel(X))
    with safetensors.safe_open(path, "np") as file:
        assert json.loads(file.metadata()["bitfold"])["version"] == 2


def test_damaged_tiers_are_refused():
    arrays, description = to_stored(tiered())
    for means in (arrays["means"][:2], arrays["means"] * np.nan):
        with pytest.raises(InputError, match="means"):
            from_stored(arrays | {"means": means}, description)
    description["tiers"][1]["dtype"] = "bfloat16"
    with pytest.raises(InputError, match="not parts of one matrix"):
        from_stored(arrays, description)


def test_an_audit_finds_it_unpacked_and_a_stack_is_refused():
    w = tiered()
    assert "unpacked" in repr(bitfold.audit(lambda x, w: x @ w.dequantize(), X, w))
    with pytest.raises(UsageError, match="cannot be stacked"):
        bitfold.matmul(X, jax.tree.map(lambda x: jnp.stack([x, x]), w))
