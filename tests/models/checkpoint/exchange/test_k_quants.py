import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from bitfold import models
from bitfold.io.gguf.block_types import Stored
from bitfold.ops.matmul import kernel_for

from ...checkpoints import random_ids, write_checkpoint
from .foreign import rewrite_gguf

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HALVES = {  # Where a block has its float16 numbers.
    Type.Q4_1: slice(0, 4),
    Type.Q5_1: slice(0, 4),
    Type.Q4_K: slice(0, 4),
    Type.Q5_K: slice(0, 4),
    Type.Q6_K: slice(208, 210),
}


def random_rows(kind, *shape, size=1e-3):
    """Every byte is random, but for scales of about this size, a few of which are zero."""
    rng, (weights, block_bytes) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // weights, block_bytes), dtype="u1")
    halves = blocks[..., HALVES[kind]].view(np.float16)
    halves[:] = size * rng.normal(size=halves.shape) * (rng.random(halves.shape) > 0.1)
    return blocks.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("size", [1e-3, 3e-7])
@pytest.mark.parametrize("kind", HALVES)
def test_they_run_on_the_kernels_at_about_their_size_and_mean_what_gguf_says(kind, size):
    rows = random_rows(kind, 2, 32, 512, size=size)
    w = Stored(kind, rows).decode()
    assert not Stored(kind, rows).becomes_int8 and w.nbytes < 1.12 * rows.nbytes
    assert "plain JAX" not in kernel_for(w.format)
    expected = gguf.dequantize(rows, kind).reshape(2, 32, -1, 32)
    error = np.asarray(w.dequantize()).mT.reshape(expected.shape) - expected
    assert (abs(error) <= 2**-9 * abs(expected).max(-1, keepdims=True)).all()


@pytest.mark.parametrize("kind", HALVES)
def test_scales_that_are_not_finite_are_refused(kind):
    for byte in range(HALVES[kind].start + 1, HALVES[kind].stop, 2):
        rows = random_rows(kind, 2, 256)
        rows[1, byte] = 0x7E
        with pytest.raises(ValueError, match="not finite"):
            Stored(kind, rows).decode()


@pytest.mark.slow
def test_such_a_model_is_saved_and_exported_again(tmp_path):
    models.export_gguf(tmp_path / "a.gguf", write_checkpoint(tmp_path, intermediate_size=256))
    tensors = {
        f"blk.{layer}.ffn_down.weight": (random_rows(kind, 96, 256, size=1e-4), kind)
        for layer, kind in enumerate([Type.Q5_K, Type.Q6_K])
    }
    lm = models.load(rewrite_gguf(tmp_path / "a.gguf", tmp_path / "b.gguf", {}, tensors))
    models.save(tmp_path / "saved", lm)
    ids = random_ids(1, 9)
    np.testing.assert_array_equal(models.load(tmp_path / "saved")(ids), lm(ids))

    with pytest.warns(UserWarning, match="no int6/g16, so 1 of the weights"):
        models.export_gguf(tmp_path / "c.gguf", lm)
    with pytest.warns(UserWarning, match="so 2 of the weights|in float16"):
        models.export_compressed_tensors(tmp_path / "d", lm)
    for path in ("c.gguf", "d"):
        again = models.load(tmp_path / path)
        for name in (name for name in lm.params if "down_proj" in name):
            expected = lm.params[name].dequantize()
            found = again.params[name].dequantize()
            np.testing.assert_allclose(found, expected, atol=abs(expected).max() / 150)
