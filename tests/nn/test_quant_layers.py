import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bitfold
from bitfold import nn, qat
from bitfold.ops.backends.native import kernel_calls

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(0).normal(size=(4, 9, 3)).astype(np.float32)


class Network(nnx.Module):
    def __init__(self, weight, **options):
        first, second = (
            qat.Scheme(weight=weight, input=qat.LSQ(signed=signed), bias=qat.Uniform(), bits=4)
            for signed in (True, False)
        )
        self.conv = nn.QuantConv(3, 16, 3, first, kernel_dilation=2, rngs=nnx.Rngs(0), **options)
        self.dense = nn.QuantDense(16, 5, second, rngs=nnx.Rngs(1), **options)

    def __call__(self, x):
        return self.dense(nnx.relu(self.conv(x)))


def test_layers_train_with_nnx_and_deploy_as_they_trained(tmp_path):
    model = Network(qat.StepRange(calibration="max"))
    with pytest.raises(ValueError, match=r"bitfold\.nn\.calibrate"):
        model(X)
    nn.calibrate(model, X)
    nn.prune(model, 0.25)
    penalty = qat.penalize_size(model, weight_budget=0.1)
    chain = optax.chain(penalty, qat.constrain(optax.adam(1e-2), model))
    optimizer, start = nnx.Optimizer(model, chain, wrt=nnx.Param), nnx.clone(model)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(X) - 1).mean())(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < 0.5 * losses[0]
    assert model.dense.scheme.weight.range[...] != start.dense.scheme.weight.range[...]
    assert model.dense.scheme.bias.range[...] == start.dense.scheme.bias.range[...]

    deployed, calls = nn.deploy(model, X), kernel_calls()["matmul"]
    np.testing.assert_allclose(deployed(X), model(X), atol=1e-5)
    assert kernel_calls()["matmul"] == calls + 2
    kernel = deployed.model.dense.kernel.get_value()
    assert kernel.format.activations == "int4" and kernel.shape == (16, 5)
    assert not kernel.dequantize()[model.dense.mask[...] == 0].any()
    bitfold.save(tmp_path / "model", deployed)
    np.testing.assert_array_equal(bitfold.load(tmp_path / "model", deployed)(X), deployed(X))


def test_a_layer_keeps_its_dtype_and_pads_for_a_dilated_window():
    model = Network(qat.DuQ(), dtype=jnp.bfloat16)
    nn.calibrate(model, X)
    y = nnx.jit(lambda m: m(X))(model)
    assert (y.shape, y.dtype) == ((4, 9, 5), jnp.bfloat16)
    assert jax.eval_shape(model, X[0]).shape == (9, 5)
    with pytest.raises(ValueError, match="groups must divide 3 inputs"):
        nn.QuantConv(3, 4, 3, qat.Scheme(), groups=2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("rate", [3e-3, 3e-2])
@pytest.mark.parametrize("kind", [qat.Uniform, qat.LSQ, qat.DuQ])
def test_a_bias_that_starts_at_zero_is_learned(kind, rate):
    layer = nn.QuantDense(256, 4, qat.Scheme(bias=kind(), bits=8), rngs=nnx.Rngs(0))
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    adam = optax.adam(optax.cosine_decay_schedule(rate, 800))

    def bias(params):
        return nnx.merge(graph, params, rest)(jnp.zeros((1, 256)))

    def step(carry, _):
        gradients = jax.grad(lambda params: jnp.square(bias(params) - 0.5).mean())(carry[0])
        updates, state = adam.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), length=800)
    np.testing.assert_allclose(bias(params), 0.5, atol=0.02)


@pytest.mark.parametrize("kind", [qat.Uniform, qat.LSQ, qat.DuQ])
def test_a_kernel_of_zeros_has_room_for_ordinary_weights(kind):
    quantizer = qat.Scheme(weight=kind()).calibrate(None, jnp.zeros((64, 4))).weight
    np.testing.assert_allclose(quantizer(jnp.full((64, 4), 0.25)), 0.25, atol=0.01)
