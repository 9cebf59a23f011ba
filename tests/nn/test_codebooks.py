import jax
import numpy as np
import optax
from flax import nnx

from bitfold import nn

X = np.random.default_rng(0).normal(size=(8, 32, 4)).astype(np.float32)


def test_residual_stages_learn_each_in_its_own_way_and_decode():
    rngs = nnx.Rngs(0)
    first = nn.MovingAverageVQ(8, 2, groups=2, beta=0.25, rngs=rngs)
    model = nn.ResidualVQ([first, nn.KMeansVQ(8, 2, groups=2, beta=0.25, rngs=rngs)])
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: m(X).loss)(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(30)]
    model.eval()
    counts, result = first.counts[...], model(X)
    assert losses[-1] < 0.85 * losses[0] and (first.counts[...] == counts).all()
    assert result.ids.shape == (8, 32, 2, 2) and (model.encode(X) == result.ids).all()
    np.testing.assert_array_equal(model.decode(result.ids), result.vectors)
    coarse, fine = (
        np.square(model.decode(result.ids[..., :n]).ravel() - X.ravel()) for n in (1, 2)
    )
    assert fine.mean() < 0.5 * coarse.mean() < 0.15
    assert (jax.grad(lambda x: model(x).vectors.sum())(X) == 1).all()


def test_a_gumbel_layer_samples_on_a_schedule_until_evaluation():
    layer = nn.GumbelVQ(4, 16, 3, groups=2, temperature=lambda n: 2 * 0.5**n, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(X))
    first, second = call(layer), call(layer)
    assert (second.extras["step"], second.extras["temperature"]) == (1, 1)
    assert (first.ids != second.ids).any() and first.extras["probs"].shape == (8, 32, 2, 16)
    layer = nnx.view(layer, deterministic=True)
    assert (call(layer).ids == layer.encode(X)).all() and layer.step[...] == 2
    assert 0.9 < np.abs(layer.kernel[...]).max() / (6 / 36) ** 0.5 <= 1


def test_a_random_projection_has_nothing_to_train():
    layer = nn.RandomProjectionVQ(4, 64, 16, rngs=nnx.Rngs(0))
    assert not jax.tree.leaves(nnx.state(layer, nnx.Param))
    np.testing.assert_allclose(np.linalg.norm(layer(X).vectors, axis=-1), 1, rtol=1e-5)
