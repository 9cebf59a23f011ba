"""The quantizers give the numbers of the project that they follow."""

import jax
import jax.numpy as jnp

from bitfold import vq

from ..conformance import cases


def check(case, function, *names):
    def objective(arrays):
        result = function(**arrays, paddings=case["paddings"])
        cotangent = case["cotangent"] if "cotangent" in case.arrays else 1
        return jnp.sum(result.vectors * cotangent) + result.loss, result

    gradients, result = jax.jit(jax.grad(objective, has_aux=True))({n: case[n] for n in names})
    found = {f"grad_{name}": gradient for name, gradient in gradients.items()}
    found |= result._asdict() | result.usage._asdict() | result.extras
    case.check_all(found)
    assert {"ids", "vectors", "perplexity"} <= case.arrays.keys()
    return gradients


@cases("vq", "nearest")
def test_nearest(case):
    ids = vq.nearest(case["x"], case["codebook"], case.settings["metric"])
    case.check_all({"ids": ids, "vectors": vq.decode(ids, case["codebook"])})


@cases("vq", "random")
def test_random_projection(case):
    metric = "dot" if case.settings["normalize_codebook"] else "l2"

    def function(**arrays):
        return vq.random_projection(**arrays, **case.take("normalize_inputs"), metric=metric)

    gradients = check(case, function, "x", "projection", "codebook")
    assert not any(gradient.any() for gradient in gradients.values())


@cases("vq", "kmeans", where=lambda name: "quirk" not in name)
def test_quantize(case):
    settings = case.take("beta", "normalize_inputs", "normalize_codebook")
    check(case, lambda **arrays: vq.quantize(**arrays, **settings), "x", "codebook")


@cases("vq", "gumbel")
def test_gumbel(case):
    sampling = {"noise": case.get("gumbel"), **case.take("temperature")}
    sampling = sampling if case.settings["training"] else {}
    check(case, lambda **arrays: vq.gumbel(**arrays, **sampling), "x", "kernel", "bias", "codebook")
