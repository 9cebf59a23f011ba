import jax
import numpy as np
import pytest

from bitfold.ops.backends import cpu
from bitfold.ops.routing import ROUTE, route, sum_rows, take_rows


def operands(tokens, depth=300, experts=37):
    rng = np.random.default_rng(0)
    x, w, bias = (
        rng.normal(size=s).astype("f4") for s in ((tokens, depth), (depth, experts), experts)
    )
    return x, w / np.float32(depth**0.5), bias


def compiled(x, w, bias, chosen=3, normalized=True):
    return jax.jit(lambda *arrays: route(*arrays, chosen, normalized))(x, w, bias)


@pytest.mark.parametrize(
    ("tokens", "experts", "chosen", "normalized"), [(1, 5, 5, True), (39, 37, 3, False)]
)
def test_every_path_picks_the_best_experts_and_groups_the_picks(
    path, tokens, experts, chosen, normalized
):
    x, w, bias = operands(tokens, experts=experts)
    routes = compiled(x, w, None if normalized else bias, chosen, normalized)
    logits = x.astype("f8") @ w + (0 if normalized else bias)
    ids = np.argsort(-logits)[:, :chosen]
    masses = np.take_along_axis(np.exp(logits), ids, 1)
    totals = (masses if normalized else np.exp(logits)).sum(1, keepdims=True)
    np.testing.assert_array_equal(routes.ids, ids)
    np.testing.assert_allclose(routes.weights, masses / totals, rtol=1e-5)
    order = np.argsort(ids.ravel(), kind="stable")
    np.testing.assert_array_equal(np.ravel(routes.places), np.argsort(order))
    np.testing.assert_array_equal(routes.token_at, order // chosen)
    np.testing.assert_array_equal(routes.expert_at, ids.ravel()[order])
    np.testing.assert_array_equal(routes.sizes, np.bincount(ids.ravel(), minlength=experts))


def test_ties_go_to_the_first_expert_and_nan_reaches_the_weights(path):
    logits = np.array([[1, 2, 2, 2, 0], [0, 1, np.nan, 3, 2], [-np.inf] * 5], "f4")
    for bias, expected in zip(logits, [[1, 2], [2, 3], [0, 1]], strict=True):
        routes = compiled(np.ones((1, 1), "f4"), np.zeros((1, 5), "f4"), bias, 2)
        assert routes.ids.tolist() == [expected]
        assert np.isnan(routes.weights).all() != np.isfinite(bias).all()


def test_a_tokens_weights_do_not_depend_on_its_batch(against_definition):
    x, w, bias = operands(23, 700)
    (together, alone), _ = against_definition(
        lambda: (compiled(x, w, bias), compiled(x[2:3], w, bias))
    )
    np.testing.assert_array_equal(together.weights[2:3], alone.weights)


def test_every_path_sums_rows_and_clamps_their_indices(path):
    x, _, _ = operands(9, 1031)
    rng = np.random.default_rng(1)
    indices, weights = rng.integers(-2, 12, (13, 3), "i4"), rng.normal(size=(13, 3)).astype("f4")
    sums, taken = jax.jit(lambda x: (sum_rows(x, indices, weights), take_rows(x, indices[:, 0])))(x)
    rows = x[indices.clip(0, 8)]
    np.testing.assert_allclose(sums, np.einsum("stw,st->sw", rows, weights), atol=1e-5)
    np.testing.assert_array_equal(taken, rows[:, 0])


def test_the_kernels_map_and_differentiate_as_the_definitions_do(monkeypatch):
    x, w, bias = operands(4)

    def run():
        def total(x, w):
            routes = route(x, w, bias, 3, False)
            rows = take_rows(x, routes.token_at) * routes.expert_at[:, None].astype(x.dtype)
            return (sum_rows(rows, routes.places, routes.weights) ** 2).mean()

        mapped = jax.jit(jax.vmap(total, (0, None)))(np.stack([x, 2 * x]), w)
        return mapped, *jax.jit(jax.grad(total, (0, 1)))(x, w)

    found = run()
    monkeypatch.setenv("BITFOLD_KERNELS", "reference")
    for ours, expected in zip(found, run(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("depth", "chosen"), [(7, 2), (8, 6), (8, 0)])
def test_operands_that_do_not_fit_are_refused(depth, chosen):
    shapes = [(2, chosen)] * 3 + [(2 * chosen,)] * 2 + [(5,)]
    types = list(map(jax.ShapeDtypeStruct, shapes, ("i4", "f4", "i4", "i4", "i4", "i4")))
    x, w = np.ones((2, depth), "f4"), np.ones((8, 5), "f4")
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        jax.block_until_ready(cpu.call("route", "portable", types, x, w, normalized=np.True_))


@pytest.mark.parametrize(("rows", "width", "terms"), [(0, 4, 2), (3, 5, 2), (3, 4, 1)])
def test_a_sum_of_rows_that_do_not_fit_is_refused(rows, width, terms):
    arrays = np.ones((rows, width), "f4"), np.zeros((2, 2), "i4"), np.ones((2, terms), "f4")
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        jax.block_until_ready(cpu.call("sum_rows", "portable", [(2, 4)], *arrays))


@pytest.mark.slow  # That tier has XLA's optimizer on.
def test_the_definition_picks_distinct_experts_however_xla_rounds_the_logits():
    """XLA copies `x @ w + bias * factor` into its readers, and rounds some copies only once."""

    @jax.jit
    def routes(x, w, bias, factor):
        return ROUTE.reference(2, True, x, w, bias * factor)

    found = routes(*operands(512, depth=4, experts=4), np.full(4, 1.002, "f4"))
    assert (np.sort(found.places, axis=None) == np.arange(2 * 512)).all()
    assert (found.ids[:, 0] != found.ids[:, 1]).all() and np.isfinite(found.weights).all()
