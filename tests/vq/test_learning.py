"""k-means, and codebooks of moving averages."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from bitfold import vq

KEY = jax.random.key(0)
CENTRES = np.float32([[3, 3], [3, -3], [-3, 3], [-3, -3]])
NOISE = 0.1 * np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
X = CENTRES.repeat(16, 0) + NOISE  # Each half has clusters of its own.


def assert_finds_the_clusters(codes, offset=0):
    means = X.reshape(4, 16, 2).mean(1) + offset
    np.testing.assert_allclose(vq.decode(vq.nearest(means, codes), codes), means, atol=2e-3)


@jax.jit
def step(state, x, paddings=None):
    state = state.start(x, paddings)
    result = state(x, paddings, beta=0.25)
    return state.update(x, result.ids), result.loss


def test_kmeans_finds_clusters_anywhere_and_leaves_out_nan():
    assert_finds_the_clusters(vq.kmeans(KEY, X, 4))
    assert_finds_the_clusters(vq.kmeans(KEY, X + 1e4, 4), 1e4)
    spoiled = np.where(np.arange(64)[:, None] < 16, np.nan, X)
    assert np.abs(vq.kmeans(KEY, spoiled, 4)[:, None] - X[16:]).sum(-1).min(1).max() < 0.2
    assert_finds_the_clusters(vq.kmeans(KEY, X * 1e18, 4) / 1e18)
    assert (vq.kmeans(KEY, np.ones_like(X), 4) == 1).all()


def test_seeds_have_the_distribution_of_kmeans_plus_plus():
    x, trials = np.float32([0, 1, 3, 4.5]), 3000
    expected = np.zeros(4)
    for order in itertools.permutations(range(4), 3):
        chance = 1 / 4
        for count in (1, 2):
            distances = np.square(x[:, None] - x[list(order[:count])]).min(1)
            chance *= distances[order[count]] / distances.sum()
        expected[6 - sum(order)] += chance
    run = jax.vmap(lambda key: vq.kmeans(key, x[:, None], 3, iterations=0))
    codes = np.asarray(run(jax.random.split(KEY, trials)))[..., 0]
    # The point that is left out has pulled its neighbour's seed halfway.
    assert np.setdiff1d(codes, x).tolist() == [0.5, 3.75]
    assert abs((codes == 0.5).sum() / trials - expected[:2].sum()) < 0.03


@pytest.mark.devices
def test_kmeans_of_sharded_points_is_that_of_all():
    mesh = jax.make_mesh((2,), ("data",))
    sharded = jax.device_put(X, jax.NamedSharding(mesh, P("data")))
    np.testing.assert_allclose(vq.kmeans(KEY, sharded, 4), vq.kmeans(KEY, X, 4), atol=1e-5)


def test_updates_follow_the_moving_averages_of_counts_and_sums():
    state = vq.MovingAverages.create(KEY, CENTRES, kmeans_iterations=None, decay=0.8)
    counts, sums = 16, 16 * CENTRES
    for x in (X, X + 0.5, X - 0.2):
        state, _ = step(state, x)
        counts, sums = 0.8 * counts + 0.2 * 16, 0.8 * sums + 0.2 * x.reshape(4, 16, 2).sum(1)
    np.testing.assert_allclose(state.counts, np.full(4, counts), rtol=1e-5)
    np.testing.assert_allclose(state.codebook, sums / counts, rtol=1e-5)


def test_a_dead_code_comes_back_for_good():
    codes = np.float32([[3, 3], [3, -3], [-3, 0], [1000, 1000]])
    state = vq.MovingAverages.create(KEY, codes, kmeans_iterations=None, decay=0.8)
    state, _ = step(state, X)
    for _ in range(3):
        state, _ = step(state, X)
        assert np.abs(state.codebook[3] - X).sum(1).min() < 0.2
    assert len(np.unique(vq.nearest(X, state.codebook))) == 4


def test_small_batches_do_not_kill_codes_in_even_use():
    state = vq.MovingAverages.create(KEY, X, kmeans_iterations=None)
    batches = X[np.random.default_rng(0).integers(64, size=(300, 2))]
    np.testing.assert_array_equal(jax.lax.scan(step, state, batches)[0].codebook, X)


@pytest.mark.devices
def test_an_explicit_mesh_gives_what_one_device_does():
    mesh, state = jax.make_mesh((2,), ("data",)), vq.MovingAverages.create(KEY, CENTRES)
    sharded = jax.device_put(X, jax.NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        found = step(jax.device_get(state), sharded)
    for ours, expected in zip(*map(jax.tree.leaves, (found, step(state, X))), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5)
    assert state(sharded, beta=1).vectors.sharding.shard_shape(X.shape) == (32, 2)


@pytest.mark.devices
def test_devices_keep_one_codebook_and_it_is_that_of_the_whole_batch():
    def train(state):
        def run(x):
            now, _ = step(state, x)
            now = jax.tree.map(lambda a: a.at[0].set(1000) if a.ndim == 2 else a, now)
            now, _ = jax.lax.scan(lambda now, _: step(now, x), now, length=3)
            return now.codebook[None], now.counts[None]

        return run

    alone, shared = (
        vq.MovingAverages.create(KEY, 0 * CENTRES, axis_name=a) for a in (None, "data")
    )
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    found = jax.jit(
        jax.shard_map(train(shared), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    )(X)
    assert np.abs(found[0]).max() < 4
    for (first, second), expected in zip(
        map(np.asarray, found), jax.jit(train(alone))(X), strict=True
    ):
        np.testing.assert_array_equal(first, second)
        np.testing.assert_allclose(first, expected[0], rtol=1e-5)


@pytest.mark.slow
def test_padding_may_hold_anything_and_alone_it_moves_nothing():
    fresh = vq.MovingAverages.create(KEY, np.ones((5, 2, 1)))
    paddings = np.arange(64) % 3 == 0
    results = [
        step(fresh, np.where(paddings[:, None], np.float32(fill), X), paddings)
        for fill in (0, 1e6, np.nan)
    ]
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])
    for state in (fresh, results[0][0]):
        after, loss = step(state, np.nan * X, np.ones(64, bool))
        assert (
            loss == 0
            and (after.codebook == state.codebook).all()
            and (after.counts == state.counts).all()
        )


@pytest.mark.slow
def test_cosine_codes_keep_their_length_and_ignore_that_of_inputs():
    state, loss = step(vq.MovingAverages.create(KEY, NOISE[:4], cosine=True), 100 * X)
    np.testing.assert_allclose(jnp.abs(state.codebook), 0.5**0.5, atol=0.02)
    np.testing.assert_allclose(jnp.linalg.norm(state.codebook, axis=1), 1, atol=1e-6)
    assert loss < 1e-3


def test_mistakes_name_their_cause():
    mistakes = {
        "65 clusters of 64 points": lambda: vq.kmeans(KEY, X, 65),
        "k must be an integer": lambda: vq.kmeans(KEY, X, 0),
        r"use x\[:, None\]": lambda: vq.kmeans(KEY, X[:, 0], 2),
        "decay must be": lambda: vq.MovingAverages.create(KEY, X, decay=1),
        r"needs ids \(64,\)": lambda: vq.MovingAverages.create(KEY, X).update(X, np.zeros(3, int)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
