"""The structures and inputs that go with the stored files."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

GRIDS = (*(f"int{bits}" for bits in range(2, 9)), "ternary", "nl4", "bell4", "nf4", "fp8")
SUFFIXES = "g64", "g8", "row", "asym", "scaled", "rotated", "g64/asym/rotated"
FORMATS = (*GRIDS, "mxfp4", "nvfp4", *(f"int3/{suffix}" for suffix in SUFFIXES))
ACTIVATIONS = "float", "half", "int8", "int8/row"
FIXED_ACTIVATIONS = "int4", "int8/fixed"
TRELLISES = [f"trellis{bits}{suffix}" for bits in range(2, 6) for suffix in ("", "/row/rotated")]
K_QUANTS = "int4/affine", "int5/affine", "int6/g16"

LANGUAGE_MODELS = "llama", "int4", "gpt2", "int4.gguf", "compressed", "default", "experts"
PROMPT = "the cat sat on"
TEXTS = ["The cat sat under the tree.", "a dog"]
IMAGES = list(np.random.default_rng(0).integers(0, 256, (2, 30, 40, 3), np.uint8))
X = np.random.default_rng(1).normal(size=(3, 72)).astype(np.float32)


def _normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def matrices(names):
    """A model with a matrix of each name."""
    weights = {name: _normal(seed, 72, 17) for seed, name in enumerate(names)}
    return jax.tree_util.Partial(lambda w, x: {name: x @ w[name] for name in w}, weights)


def assorted():
    """A model with a stack, a tied table, a convolution, a key and arrays that stay as they are."""
    table = _normal(0, 20, 72)
    weights = {
        "stack": _normal(1, 2, 72, 72).astype(jnp.bfloat16),
        "table": table,
        "head": table,
        "kernel": _normal(2, 3, 72, 16),
        "bias": _normal(3, 72).astype(jnp.float8_e4m3fn),
        "ids": jnp.array([4, 0, 19]),
        "key": jax.random.key(7),
    }

    def run(w, x):
        x = x + w["table"][w["ids"]] + w["bias"].astype("f4") + jax.random.uniform(w["key"], [72])
        x = jax.lax.scan(lambda x, layer: (jnp.tanh(x @ layer / 8), None), x, w["stack"])[0]
        layout = "NWC", "WIO", "NWC"
        y = jax.lax.conv_general_dilated(x[None], w["kernel"], [1], "SAME", None, None, layout)
        return {"logits": x @ w["head"].T, "features": y}

    return jax.tree_util.Partial(run, weights)


TREES = {
    "formats": lambda: matrices(FORMATS),
    "activations": lambda: matrices(ACTIVATIONS),
    "fixed": lambda: matrices(FIXED_ACTIVATIONS),
    "assorted": assorted,
    "trellises": lambda: matrices(TRELLISES),
    "k_quants": lambda: matrices(K_QUANTS),
}


def keras_model():
    """A new model, whose Normalization layer has not been adapted."""
    import keras
    from keras import layers

    steps = layers.Normalization(), layers.Dense(32), layers.BatchNormalization(), layers.Dense(17)
    return keras.Sequential([keras.Input((72,)), *steps])


def nnx_model(seed=0):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(
        nnx.Linear(72, 32, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(32, 17, rngs=rngs),
    )
    model(X + seed)  # This moves the running statistics.
    model.eval()
    return model


MODULES = {"keras": keras_model, "nnx": nnx_model}


def decoded(model):
    """The float values of a quantized model's packed weights, by path."""
    found = jax.tree.leaves_with_path(model, is_leaf=lambda w: hasattr(w, "dequantize"))
    packed = {path[-1].key: w for path, w in found if hasattr(w, "dequantize")}
    return jax.jit(lambda ws: {name: w.dequantize(np.float32) for name, w in ws.items()})(packed)
