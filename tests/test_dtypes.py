"""Every public function keeps half precision, and Python's scalars never widen it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bitfold
from bitfold import layers, nn, qat, sharding, vq

KEY = jax.random.key(0)
IDS = np.arange(8, dtype=np.int32)


def linear(w):
    return functools.partial(lambda w, x: 0.5 * (x @ w) + 1.0, w)


def calibrated(quantizer, x):
    return quantizer.calibrate(x)(x, KEY)


def scheme():
    return qat.Scheme(weight=qat.LSQ(bits=4), input=qat.LSQ(bits=4, activation=True))


def new(layer, *args, **options):
    return layer(*args, rngs=nnx.Rngs(0), **options)


def started(layer, x):
    nn.calibrate(layer, x)
    return layer(x)


def pool(x, shift):
    return shift(x).mean((1, 2))


# Each is given `x` [8, 64] and `w` [64, 64], and Python scalars wherever it takes a number.
KEEP = {
    "attention": lambda x, w: bitfold.attention(
        *[x.reshape(1, 8, 2, 32)] * 3, scale=0.3, dropout_rate=0.1, dropout_key=KEY
    ),
    "intercept": lambda x, w: bitfold.intercept(lambda w, x: linear(w)(x))(
        bitfold.pack(w, "int4"), x
    ),
    "lookup": lambda x, w: (
        bitfold.lookup(w, IDS, 0),
        bitfold.lookup(bitfold.pack(w, "int4", 1), IDS),
    ),
    "matmul": lambda x, w: (bitfold.matmul(x, w), bitfold.matmul(x, bitfold.pack(w, "nl4"))),
    "pack": lambda x, w: bitfold.pack(w, "int3/rotated").dequantize(),
    "temporal_shift": lambda x, w: bitfold.temporal_shift(x.reshape(4, 2, 2, 32), 2, 0.25),
    "layers.Head": lambda x, w: layers.Head(soft_cap=30.0).logits(x, w, w[0]),
    "layers.embed": lambda x, w: [
        layers.embed(w, IDS, style=s, scale=True) for s in ("index", "matmul")
    ],
    "layers.over_frames": lambda x, w: layers.over_frames(pool, x.reshape(2, 2, 2, 2, 32)),
    "layers.project": lambda x, w: layers.project(x, w),
    "layers.self_attention": lambda x, w: layers.self_attention(
        x[None], [w.reshape(64, 2, 32)] * 3, dropout_rate=0.1, dropout_key=KEY
    ),
    "qat.DuQ": lambda x, w: calibrated(qat.DuQ(bits=4), x),
    "qat.LSQ": lambda x, w: calibrated(qat.LSQ(bits=4, grad_scale=0.1), x),
    "qat.StepRange": lambda x, w: calibrated(qat.StepRange(bits=4), x),
    "qat.Uniform": lambda x, w: calibrated(qat.Uniform(bits=4, percentile=99.0), x),
    "qat.conv": lambda x, w: qat.conv(scheme().calibrate(x[None], w[None]), x[None], w[None]),
    "qat.dense": lambda x, w: qat.dense(scheme().calibrate(x, w), x, w, w[0]),
    "qat.pruning_masks": lambda x, w: qat.pruning_masks([w], 0.5),
    "qat.round": lambda x, w: qat.round(x, "ewgs", 0.005, 1.0),
    "sharding.constrain": lambda x, w: sharding.constrain(x, None),
    "sharding.constrain_stages": lambda x, w: sharding.constrain_stages(x),
    "vq.FSQ": lambda x, w: vq.FSQ([5, 4])(x[:, :2]).vectors,
    "vq.LFQ": lambda x, w: vq.LFQ(4, beta=0.25)(x[:, :4]).vectors,
    "vq.decode": lambda x, w: vq.decode(IDS, w),
    "vq.gumbel": lambda x, w: vq.gumbel(x, w, w[0], w, temperature=0.5, key=KEY).vectors,
    "vq.kmeans": lambda x, w: vq.kmeans(KEY, w, 4, 2),
    "vq.quantize": lambda x, w: (
        vq.quantize(x, w, beta=0.25, normalize_inputs=True, rotate=True).vectors
    ),
    "vq.random_projection": lambda x, w: vq.random_projection(x, w, w).vectors,
    "vq.residual": lambda x, w: (
        vq.residual([lambda x, paddings: vq.quantize(x, w, beta=0.25)] * 2, x).vectors
    ),
    "vq.MovingAverages": lambda x, w: vq.MovingAverages.create(KEY, w)(x, beta=0.25).vectors,
    "nn.Embedding": lambda x, w: nn.Embedding(64, 64, table=w, scale=True)(IDS),
    "nn.GumbelVQ": lambda x, w: new(nn.GumbelVQ, 64, 8, 4, temperature=0.5)(x).vectors,
    "nn.KMeansVQ": lambda x, w: new(nn.KMeansVQ, 8, 64, beta=0.25)(x).vectors,
    "nn.MovingAverageVQ": lambda x, w: new(nn.MovingAverageVQ, 4, 64, beta=0.25)(x).vectors,
    "nn.OverFrames": lambda x, w: nn.OverFrames(pool)(x.reshape(2, 2, 2, 2, 32)),
    "nn.Projection": lambda x, w: new(nn.Projection, 64, 8)(x),
    "nn.QuantConv": lambda x, w: started(
        new(nn.QuantConv, 64, 8, (3,), scheme(), dtype=x.dtype), x[None]
    ),
    "nn.QuantDense": lambda x, w: started(new(nn.QuantDense, 64, 8, scheme(), dtype=x.dtype), x),
    "nn.RandomProjectionVQ": lambda x, w: new(nn.RandomProjectionVQ, 64, 8, 4)(x).vectors,
    "nn.ResidualVQ": lambda x, w: nn.ResidualVQ([new(nn.KMeansVQ, 8, 64, beta=0.25)])(x).vectors,
    "nn.SelfAttention": lambda x, w: new(nn.SelfAttention, 64, 2, dtype=x.dtype)(x[None]),
    "nn.TiedSoftmax": lambda x, w: nn.TiedSoftmax(64, 64, table=w).logits(x),
}
# These give ids, masks, or statistics and losses that need the precision.
OTHERS = {
    "bernoulli": (bool, lambda x, w: bitfold.bernoulli(KEY, x)),
    "cross_entropy": ("float32", lambda x, w: bitfold.cross_entropy(x, w, IDS, 30.0, 0.1)),
    "layers.Loss": ("float32", lambda x, w: layers.Head(z_weight=0.1).loss(x, w, IDS).mean),
    "qat.find_range": ("float32", lambda x, w: qat.find_range(x)),
    "vq.nearest": ("int32", lambda x, w: vq.nearest(x, w)),
}
# Those that make a model, which the last test calls, and those that compute with no activations.
REST = """
    quantize trainable awq gptq rtn save load shard qat.trainable qat.with_lora qat.lora_factors
    qat.merge_lora quantize_linen
    compare dequantize Audit Cause Comparison Method Report Student Weight
    Budget Format QArray Quantized audit report export_savedmodel export_stablehlo
    qat.Scheme qat.constrain qat.penalize_size qat.size_penalty qat.sizes vq.Result vq.Usage
    sharding.partition_spec sharding.shard nn.calibrate nn.deploy nn.prune layers sharding vq
""".split()  # noqa: SIM905


def test_every_public_name_is_accounted_for():
    modules = bitfold, layers, nn, qat, sharding, vq
    names = {f"{m.__name__}.{n}".removeprefix("bitfold.") for m in modules for n in m.__all__}
    assert names == {*KEEP, *OTHERS, *REST}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", [*KEEP, *OTHERS])
def test_a_function_gives_the_dtype_that_it_should(name, dtype):
    expected, f = OTHERS.get(name) or (dtype, KEEP[name])
    results = jax.eval_shape(f, *(jax.ShapeDtypeStruct((n, 64), dtype) for n in (8, 64)))
    assert {y.dtype for y in jax.tree.leaves(results)} == {jnp.dtype(expected)}


def test_quantized_models_keep_bfloat16(tmp_path):
    rng = np.random.default_rng(0)
    x, w = jnp.asarray(rng.normal(size=(2, 64, 64)), jnp.bfloat16)
    qmodel = bitfold.quantize(linear(w), "int4", x, method=bitfold.gptq([x]))
    student = bitfold.trainable(linear(w), "int4", x, activations="int4")
    adapted = qat.with_lora(qmodel, qat.lora_factors(KEY, qmodel), 2.0)
    bitfold.save(tmp_path / "q", qmodel)
    loaded = bitfold.load(tmp_path / "q", linear(w))
    for model in qmodel, student, bitfold.quantize(student), adapted, loaded:
        assert jax.eval_shape(lambda x: model(x), x).dtype == jnp.bfloat16  # noqa: B023
