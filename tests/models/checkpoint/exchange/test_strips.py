"""Imports and exports work a strip at a time, so their scratch does not grow with a tensor."""

import tracemalloc

import gguf
import jax
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import bitfold
from bitfold import models
from bitfold.formats import strips
from bitfold.io.gguf.block_types import Stored
from bitfold.io.gguf.writing import Tensor, write_gguf

from .foreign import quantize_folder
from .test_k_quants import random_rows

COLUMNS, DEPTH = 4100, 512


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr(strips, "_MAX_WEIGHTS", 2**14)


def scratch_of(call):
    """Returns the result, and the peak of NumPy's memory beyond what the result keeps."""
    call()  # Compiling takes memory too.
    tracemalloc.start()
    try:
        result = call()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return result, peak - kept


@pytest.mark.parametrize("kind", [Type.Q6_K, Type.Q4_K, Type.Q4_1, Type.Q3_K])
def test_a_large_gguf_tensor_is_decoded_in_less_scratch_than_its_size(kind):
    if kind == Type.Q3_K:  # Small bytes make scales that are small and finite.
        rows = np.random.default_rng(0).integers(4, 32, (COLUMNS, 220), np.uint8)
    else:
        rows = random_rows(kind, COLUMNS, DEPTH)
    w, scratch = scratch_of(Stored(kind, rows).decode)
    assert scratch < rows.nbytes / 2
    expected = gguf.dequantize(rows, kind).T
    np.testing.assert_allclose(w.dequantize(), expected, atol=abs(expected).max() / 200)


def test_one_strip_with_float_zero_points_decides_for_all():
    rows = np.zeros((64, DEPTH // 32, 10), np.float16)
    rows[..., :2] = 1, -3
    rows[-1, -1, 1] = -2.5
    w = Stored(Type.Q4_1, data := rows.view(np.uint8).reshape(64, -1)).decode()
    np.testing.assert_array_equal(w.dequantize(), gguf.dequantize(data, Type.Q4_1).T)


@pytest.mark.parametrize("format", ["int4", None])
def test_a_large_stack_is_written_in_any_order_in_little_scratch(format, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, DEPTH, COLUMNS // 2)).astype(np.float32)
    w, order = bitfold.pack(values, format, 1) if format else values, rng.permutation(COLUMNS // 2)
    path, tensors = tmp_path / "m.gguf", [Tensor(("a", "b"), "w", w, order)]
    _, scratch = scratch_of(
        lambda: write_gguf(path, gguf.GGUFWriter(None, "llama"), tensors, overwrite=True)
    )
    assert scratch < w.nbytes / 2
    parts = [gguf.dequantize(t.data, t.tensor_type).mT for t in gguf.GGUFReader(path).tensors]
    expected = np.asarray(w.dequantize() if format else w)[..., order]
    np.testing.assert_array_equal(np.concatenate(parts, -1), expected)


@pytest.mark.filterwarnings("ignore:.*went out in float16", "ignore:.*not held exactly")
@pytest.mark.parametrize(("method", "shuffled"), [("awq", False), ("gptq", False), ("gptq", True)])
def test_folders_come_in_and_go_out_alike_in_strips(folder, method, shuffled, monkeypatch):
    quantize_folder(folder, method, shuffled=shuffled)
    monkeypatch.setattr(strips, "_MAX_WEIGHTS", 2**21)
    whole = models.load(folder)
    models.export_compressed_tensors(folder / "whole", whole)
    monkeypatch.setattr(strips, "_MAX_WEIGHTS", 1)
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(m)) for m in (models.load(folder), whole))
    )
    models.export_compressed_tensors(folder / "cut", whole)
    a, b = (models.load(folder / name) for name in ("whole", "cut"))
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(m)) for m in (a, b)))
