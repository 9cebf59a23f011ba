import collections
import dataclasses
import functools
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bitfold
from bitfold.ops.backends.native import kernel_calls

from ..conformance import cases

EXACT = {"activations": "float"}
CONSUMERS = {
    "stablehlo": """
import jax
f = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read())).call
""",
    "savedmodel": """
sys.modules["jax"] = None
import tensorflow as tf
f = tf.saved_model.load(sys.argv[1])
""",
}


def normal(*shape):
    return np.random.normal(size=shape).astype(np.float32) / 4  # conftest.py seeds it.


def run_alone(kind, path, *args):
    """Runs an export in a process that cannot import bitfold."""
    np.savez(inputs := path.with_name("inputs.npz"), *args)
    code = f"""
import sys, numpy as np
sys.modules["bitfold"] = None
{CONSUMERS[kind]}
y = np.asarray(f(*np.load(sys.argv[2]).values()))
np.savez(sys.argv[2], y=y.astype("f4"), dtype=y.dtype.name)
"""
    done = subprocess.run(
        [sys.executable, "-c", code, path, inputs], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return np.load(inputs)["y"].astype(jnp.dtype(str(np.load(inputs)["dtype"])))


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@dataclasses.dataclass
class Runtime:
    kind: str
    path: object

    def export(self, model, *args, **options):
        getattr(bitfold, f"export_{self.kind}")(self.path, model, *args, **options)
        if self.kind == "stablehlo":
            return jax.export.deserialize(bytearray(self.path.read_bytes())).call
        import tensorflow as tf

        loaded = tf.saved_model.load(self.path)
        return lambda *x: jax.tree.map(np.asarray, loaded(*jax.tree.map(np.asarray, x)))


@pytest.fixture(params=["stablehlo", pytest.param("savedmodel", marks=pytest.mark.slow)])
def runtime(request, tmp_path):
    return Runtime(request.param, tmp_path / "exported")


@pytest.mark.slow
def test_an_export_runs_without_bitfold_and_stays_packed(runtime):
    mlp = eqx.nn.MLP(512, 10, 1024, 2, key=jax.random.key(0))
    qmodel, x = bitfold.quantize(mlp, "int4", normal(512)), normal(7, 512)
    runtime.export(jax.vmap(qmodel), x[:2])
    unrounded = bitfold.quantize(mlp, "int4", x[0], **EXACT)
    np.testing.assert_allclose(
        run_alone(runtime.kind, runtime.path, x), jax.vmap(unrounded)(x), atol=1e-5
    )
    packed = sum(w.nbytes for w in jax.tree.leaves(eqx.filter(qmodel, eqx.is_array)))
    assert packed < size_of(runtime.path) < 1.2 * packed


@pytest.mark.parametrize(("wrap", "rows"), [(lambda f: f, 1), (jax.jit, 1), (jax.vmap, 16)])
def test_the_compiler_does_not_keep_unpacked_weights(wrap, rows, tmp_path):
    w, x = bitfold.pack(normal(2048, 4096), "int4"), normal(rows, 2048)
    exported = Runtime("stablehlo", tmp_path / "exported").export(
        wrap(lambda x: bitfold.matmul(x, w)), x
    )
    compiled = jax.jit(exported).lower(x).compile()
    assert "f32[4096,2048]" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < w.size * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "activations"),
    [("int3/g64/asym", "float"), ("trellis4/row/rotated", "int8/row"), ("nvfp4", "int8")],
)
def test_lookups_convolutions_and_experts_take_any_batch(runtime, format, activations):
    def model(p, ids, image):
        x = p["table"][ids] + p["positions"][: ids.shape[1]]
        x = jnp.einsum("btk,btkn->btn", x, p["experts"][ids % 3])
        y = jax.lax.conv(image, p["filters"], (1, 1), "SAME").mean((2, 3))
        return {"logits": (x + y[:, None]) @ p["table"].T}

    shapes = {"table": (50, 64), "positions": (9, 64), "experts": (3, 64, 64)}
    params = {name: normal(*s) for name, s in (shapes | {"filters": (64, 8, 3, 3)}).items()}
    ids, image = np.random.randint(0, 50, (5, 4), np.int32), normal(5, 8, 6, 6)
    qmodel = bitfold.quantize(
        functools.partial(model, params), format, ids, image, activations=activations
    )
    sizes = {"shapes": ["batch, tokens", "batch, ..."], "constraints": ["tokens <= 9"]}
    expected = qmodel(ids, image)["logits"]  # Its kernel calls are in JAX's caches now.
    exported = runtime.export(qmodel, ids[:2, :3], image[:2], **sizes)
    np.testing.assert_allclose(exported(ids, image)["logits"], expected, atol=2e-3)
    before = kernel_calls().total()
    jax.block_until_ready(qmodel(ids, image))
    assert kernel_calls().total() > before


def test_a_trained_model_keeps_its_fixed_steps(runtime):
    x = normal(6, 64)
    student = bitfold.trainable(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "int2", x, activations="int3")
    qmodel = bitfold.quantize(student)
    np.testing.assert_allclose(runtime.export(qmodel, x[:1])(x), qmodel(x), atol=1e-5)


def test_a_module_may_assign_to_itself_and_return_a_class(runtime):
    class Counting(nnx.Linear):
        def __call__(self, x):
            self.calls[...] += 1
            return [collections.namedtuple("Result", "y extra")(super().__call__(x), None)]

    model, x = Counting(64, 8, rngs=nnx.Rngs(0)), normal(3, 64)
    model.calls = nnx.BatchStat(jnp.zeros(()))
    qmodel = bitfold.quantize(model, "int4", x, **EXACT)
    np.testing.assert_allclose(runtime.export(qmodel, x)(x)[0]["y"], qmodel(x)[0].y, atol=1e-5)


@pytest.mark.parametrize("flag", [True, "mean", None])
def test_a_flag_is_no_input(flag, tmp_path):
    with pytest.raises(TypeError, match="Bind it"):
        bitfold.export_stablehlo(tmp_path / "f", lambda x, flag: x, normal(3), flag)


@cases("io", "bf16_constants")
def test_bfloat16_constants_survive(runtime, case):
    is_scalar = case.settings["constant"] == "python scalar"
    constant = float(case["constant"]) if is_scalar else case["constant"].astype(jnp.bfloat16)

    def f(x):
        return jax.jit(lambda x: x.astype(jnp.bfloat16) * constant)(x)

    for y in f(case["x"]), runtime.export(f, case["x"], shapes=None)(case["x"]):
        assert y.dtype == jnp.bfloat16
        case.check("y", y)


def test_a_model_of_one_example_is_told_about_vmap(runtime):
    qmodel = bitfold.quantize(eqx.nn.Linear(64, 8, key=jax.random.key(0)), "int4", normal(64))
    with pytest.raises(TypeError, match=r"jax.vmap\(model\)"):
        runtime.export(qmodel, normal(64))
    assert not any(runtime.path.parent.iterdir())
    assert runtime.export(qmodel, normal(64), shapes=None)(normal(64)).shape == (8,)


def test_a_file_is_replaced_only_with_overwrite(tmp_path):
    bitfold.export_stablehlo(path := tmp_path / "f", jnp.sin, normal(3))
    first = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bitfold.export_stablehlo(path, jnp.cos, normal(3))
    assert path.read_bytes() == first
    bitfold.export_stablehlo(path, jnp.cos, normal(3), overwrite=True)
    assert path.read_bytes() != first


def test_a_savedmodel_without_tensorflow_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorflow"):
        bitfold.export_savedmodel(tmp_path / "m", jnp.sin, normal(3))


@pytest.mark.slow
def test_a_savedmodel_has_a_serving_signature(tmp_path):
    import tensorflow as tf

    bitfold.export_savedmodel(
        tmp_path / "m", lambda d: (d["a"] + d["b"], -d["a"]), {"a": normal(1), "b": normal(1)}
    )
    loaded = tf.saved_model.load(tmp_path / "m")
    served = loaded.signatures["serving_default"](input_0=tf.ones(3), input_1=tf.ones(3))
    assert {k: v.numpy().tolist() for k, v in served.items()} == {
        "output_0": [2] * 3,
        "output_1": [-1] * 3,
    }
