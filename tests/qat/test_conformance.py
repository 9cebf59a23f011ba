"""The functions and layers give the numbers of the projects that they follow."""

import dataclasses

import jax
import numpy as np
import optax
from flax import nnx

from bitfold import nn, qat
from bitfold._compat.nnx import values

from ..conformance import cases

KINDS = {"static": qat.Uniform, "lsq": qat.LSQ, "step_range": qat.StepRange, "duq": qat.DuQ}


def quantizer(settings):
    kind = KINDS[settings["kind"]]
    given = settings | {"grad_scale": settings.get("g_scale")}
    if kind is qat.DuQ:
        del given["calibration"]
    return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given})


def named(tree, prefix=""):
    names = lambda keys: "_".join(key.name for key in keys)  # noqa: E731
    return {prefix + names(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


@jax.jit(static_argnums=0)
def value_and_gradients(function, cotangent, *args):
    y, backward = jax.vjp(function, *args)
    return y, backward(cotangent)


@cases("qat", "surrogates")
def test_surrogates(case):
    rule, scale, alpha = case.take("rule", "g_scale", "alpha").values()
    y, (grad,) = value_and_gradients(
        lambda x: qat.round(x, rule, scale, alpha), case["cotangent"], case["x"]
    )
    case.check_all({"y": y, "grad_x": grad})


@cases("qat", "calibration")
def test_calibration(case):
    method, axes = case.take("calibration", "axes").values()
    case.check("range", qat.find_range(case["x"], method, axes, **case.take("bits", "percentile")))


@cases("qat", "quantizers")
def test_quantizers(case):
    x, offered = case["x"], case.take("max_abs").values()
    started = quantizer(case.settings).calibrate(x, *offered)
    q = dataclasses.replace(
        started, **{k: case[k].reshape(v.shape) for k, v in named(started).items()}
    )
    y, (grad, grad_x) = value_and_gradients(lambda q, x: q(x), case["cotangent"], q, x)
    found = {"y": y, "grad_x": grad_x} | named(started, "initial_") | named(grad, "grad_")
    if isinstance(q, qat.StepRange):
        size, grad = jax.jit(jax.value_and_grad(qat.StepRange.size))(q)
        found |= {"size_bits": size} | named(grad, "size_grad_")
    case.check_all(found)


@cases("qat", "penalty", where=lambda name: name != "projection")
def test_penalty(case):
    options = {k: v for k, v in case.settings.items() if k not in ("rtol", "atol")}
    value, (weights, activations) = jax.value_and_grad(qat.size_penalty, (0, 1))(
        case["weight_sizes"], case["activation_sizes"], **options
    )
    case.check_all(
        {"penalty": value, "grad_weight_sizes": weights, "grad_activation_sizes": activations}
    )


@cases("qat", "penalty", where=lambda name: name == "projection")
def test_projection(case):
    q = qat.StepRange(step=case["step"], range=case["range"])
    gradients = dataclasses.replace(q, step=case["grad_step"], range=case["grad_range"])
    # An optimizer that stands still, and keeps the gradients that it is given as its state.
    spy = optax.GradientTransformation(lambda _: None, lambda g, *_: (optax.tree.zeros_like(g), g))
    updates, seen = qat.constrain(spy, q).update(gradients, None, q)
    for name, actual in (named(seen, "clipped_grad_") | named(q.projected(), "projected_")).items():
        case.check(name, actual)
    for name, moved in named(optax.apply_updates(q, updates), "projected_").items():
        np.testing.assert_allclose(moved, case[name], rtol=1e-6, atol=1e-7)


@cases("qat", "dense", "conv")
def test_layers(case):
    settings, x, kernel, bias = case.settings, case["x"], case["kernel"], case.get("bias")
    signs = {"input": {"signed": settings["signed_input"]}}
    scheme = qat.Scheme(
        **{role: quantizer(s | signs.get(role, {})) for role, s in settings["quantizers"].items()},
        **case.take("bits", "backward", "noise"),
        grad_scale=settings["g_scale"],
        packable=False,
    )
    common = {"use_bias": bias is not None, "precision": "highest", "rngs": nnx.Rngs(0)}
    if kernel.ndim == 2:
        layer = nn.QuantDense(*kernel.shape, scheme, **common)
    else:
        options = case.take("strides", "padding", "groups")
        options["kernel_dilation"] = settings["kernel_dilation"] or 1
        sizes = x.shape[-1], kernel.shape[-1], kernel.shape[:-2]
        layer = nn.QuantConv(*sizes, scheme, **options, **common)
    layer.kernel[...] = kernel
    if bias is not None:
        layer.bias[...] = bias
    draws = {site: case[f"uniform_{site}"] for site in settings.get("noise", ())}
    nn.calibrate(layer, x, draws)

    y, (grad, grad_x) = value_and_gradients(lambda m, x: m(x, draws), case["cotangent"], layer, x)
    found = {"y": y, "grad_x": grad_x} | named(values(layer.scheme))
    found |= named(values(grad.scheme), "grad_") | {"grad_kernel": grad.kernel[...]}
    case.check_all(found | ({} if bias is None else {"grad_bias": grad.bias[...]}))
