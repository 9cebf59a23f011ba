import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

KEY = jax.random.key(0)
X, (G, B) = (np.random.default_rng(0).normal(1, size=s).astype("f") for s in [(21, 21), (2, 21)])


def centered(x):
    return x - x.mean(-1, keepdims=True)


NORMS = {
    "linen": lambda x: nn.LayerNorm().apply({"params": {"scale": G, "bias": B}}, x),
    "linen rms": lambda x: nn.RMSNorm().apply({"params": {"scale": G}}, x),
    "equinox": lambda x: jax.vmap(eqx.nn.LayerNorm(21))(x),
    "haiku": lambda x: hk.transform(lambda: hk.LayerNorm(-1, True, True)(x)).apply(
        {"layer_norm": {"scale": G, "offset": B}}, KEY
    ),
    "standardize": lambda x: jax.nn.standardize(x, epsilon=0.1),
    "by hand": lambda x: centered(x) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * (1 + G) + B + x,
}
NEAR_MISSES = {
    "epsilon outside": lambda x: centered(x) / (x.std(-1, keepdims=True) + 1e-5),
    "unbiased": lambda x: centered(x) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + 1e-5),
    "not centered": lambda x: x / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5),
    "by column": lambda x: jax.nn.standardize(x, axis=0),
    "broadcast the wrong way": lambda x: x * jax.lax.rsqrt(jnp.mean(x * x, -1) + 1e-5),
    "mean returned": lambda x: (m := x.mean(-1, keepdims=True)) + jax.nn.standardize(x, mean=m),
}


@pytest.mark.parametrize("name", NORMS | NEAR_MISSES)
def test_norms_reach_the_kernel_and_near_misses_do_not(bench, replayed, name):
    f = (NORMS | NEAR_MISSES)[name]
    actual, calls = replayed("norm", f, X)
    assert calls == (name in NORMS)
    bench.close(actual, f(jnp.asarray(X)), 1e-5)


@pytest.mark.parametrize(
    "after", [lambda y: y * G[:, None], lambda y: y.clip(-4, 4), jnp.nan_to_num]
)
def test_what_the_kernel_lacks_stays_outside(bench, replayed, after):
    x = X.copy()
    x[0, 0], x[1, 0] = 1e3, np.nan
    f = lambda x: after(jax.nn.standardize(x))  # noqa: E731
    bench.close(replayed("norm", f, x)[0], f(x), 1e-5)
