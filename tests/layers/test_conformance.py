"""The layers give the numbers of the projects that they come from."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bitfold
from bitfold import layers, nn

from ..conformance import cases


def with_gradients(function, case, *names):
    y, backward = jax.vjp(function, *(case[name] for name in names))
    gradients = backward(case["cotangent"].astype(y.dtype))
    return {"y": y} | {f"grad_{name}": g for name, g in zip(names, gradients, strict=True)}


@cases("layers", "attention")
def test_self_attention(case):
    names = [f"{p}_{kind}" for kind in ("kernel", "bias") for p in ("query", "key", "value")]
    options = case.take("dtype", "dropout_rate") | {"keep": case.get("keep")}
    mask = case.get("mask")

    def attend(x, *weights):
        return layers.self_attention(x, weights[:3], weights[3:] or None, mask, **options)

    found = with_gradients(attend, case, "x", *(name for name in names if name in case.arrays))
    assert found["y"].dtype == options["dtype"]
    if mask is None or mask.any(-1).all():
        return case.check_all(found)
    sees = np.asarray(mask.any(-1))
    assert not found["y"][~sees].any()
    case.check("y", np.where(sees[..., None, None], found["y"], case["y"]))


@cases("layers", "temporal_shift")
def test_temporal_shift(case):
    options = case.take("fraction", "round_to_bf16")
    frames, options["time_major"] = case.settings["num_frames"], "time" in case.settings["layout"]
    found = with_gradients(lambda x: bitfold.temporal_shift(x, frames, **options), case, "x")
    case.check_all(found)


@cases("layers", "embedding_lookup", where=lambda name: name != "index_out_of_range")
def test_embedding(case):
    def embed(table):
        style, scale = case.settings["style"], case.settings["scale_sqrt_depth"]
        return layers.embed(table, case["ids"], style=style, scale=scale)

    case.check_all(with_gradients(embed, case, "table"))


@cases("layers", "lookup_table")
def test_lookup_table(case):
    settings, ids = case.settings, case["ids"]
    options = {"padding_id": settings["pad_idx"]}
    if settings["level"] == "layer":
        options |= {"order": settings["output"], "id_axes": settings["ids_axes"]}
        start = case["initial_table"]
        layer = nn.Embedding(*start.shape, table=lambda *_: start, rngs=nnx.Rngs(0), **options)
        case.check("table", layer.table[...])
        case.check("y", layer(ids))
    elif settings["table_axes"] == "FV":
        options |= {"vocabulary_axis": 1, "order": ["feature", *range(ids.ndim)]}
    else:
        case.check_all(with_gradients(lambda t: bitfold.lookup(t, ids, **options), case, "table"))
    case.check_all(with_gradients(lambda t: layers.embed(t, ids, **options), case, "table"))


@cases("layers", "softmax_lingvo", "softmax_praxis")
def test_softmax(case):
    options = case.take("soft_cap", "abs_cap", "smoothing", "z_weight", "denominator")
    head = layers.Head(case.settings["head"], **options)
    targets = {name: case.get(f"target_{name}") for name in ("ids", "distribution")}
    targets |= case.take("training") | {"weights": case["weights"], "with_logits": True}

    def objective(x, table, bias):
        loss = head.loss(x, table, bias=bias, **targets)
        return loss.mean + loss.z_loss, loss

    inputs = case["x"], case["table"], case.get("bias")
    gradients, loss = jax.jit(jax.grad(objective, (0, 1, 2), has_aux=True))(*inputs)
    assert loss.argmax.dtype == jnp.int32
    named = dict(zip(("grad_x", "grad_table", "grad_bias"), gradients, strict=True))
    case.check_all(loss._asdict() | named)
