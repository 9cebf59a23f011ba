"""The peers, each set up in its fastest way."""

import functools
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from bitfold import QArray

Matmuls = Callable[[np.ndarray], np.ndarray]


class LlamaCpp:
    """Times llama.cpp as `llama-bench` does: `llama_decode` alone, with no sampling."""

    def __init__(self, gguf: Path, threads: int, context: int, flash_attention: bool) -> None:
        import llama_cpp  # It takes minutes to install, and most parts do without it.

        self._llama = llama_cpp.Llama(
            str(gguf),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )
        self._memory = llama_cpp.llama_get_memory(self._llama.ctx)
        self._ids = np.random.default_rng(0).integers(self._llama.n_vocab(), size=context).tolist()
        self._filled = 0

    @classmethod
    def runners(cls, gguf: Path, threads: int, context: int) -> list["LlamaCpp"]:
        """Which of llama.cpp's two kinds of attention is faster depends on the task."""
        return [cls(gguf, threads, context, flash) for flash in (False, True)]

    def time_prefill(self, tokens: int) -> float:
        self._fill(0)
        start = time.perf_counter()
        self._fill(tokens)
        return time.perf_counter() - start

    def time_decode(self, tokens: int, context: int) -> float:
        self._fill(context)
        start = time.perf_counter()
        for step in range(1, tokens + 1):
            self._fill(context + step)
        return time.perf_counter() - start

    def _fill(self, tokens: int) -> None:
        """Cuts or extends the cache to this many tokens."""
        import llama_cpp

        if tokens < self._filled and not llama_cpp.llama_memory_seq_rm(self._memory, 0, tokens, -1):
            llama_cpp.llama_memory_clear(self._memory, True)  # A recurrent state cannot be cut.
            self._filled = 0
        for start in range(self._filled, tokens, self._llama.n_batch):
            ids = self._ids[start : min(tokens, start + self._llama.n_batch)]
            array = (llama_cpp.llama_token * len(ids))(*ids)  # The batch only points to it.
            batch = llama_cpp.llama_batch_get_one(array, len(ids))
            if llama_cpp.llama_decode(self._llama.ctx, batch) != 0:
                raise RuntimeError("llama_decode failed.")
        self._filled = tokens


def onnx_matmuls(chain: list[QArray], threads: int) -> Matmuls:
    """Chains MatMulNBits, with int8 activations, over square int4 weights."""
    nodes, weights = [], []
    for i, w in enumerate(chain):
        codes, scales, _ = map(np.asarray, w.unpack())
        group = w.format.group or w.depth
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(w.columns, -1, group // 2)
        options = {
            "K": w.depth,
            "N": w.columns,
            "bits": 4,
            "block_size": group,
            "accuracy_level": 4,
        }
        inputs = [f"x{i}", f"codes{i}", f"scales{i}"]
        nodes.append(
            onnx.helper.make_node(
                "MatMulNBits", inputs, [f"x{i + 1}"], domain="com.microsoft", **options
            )
        )
        weights.append(onnx.numpy_helper.from_array(packed, inputs[1]))
        weights.append(onnx.numpy_helper.from_array(scales.astype(np.float32), inputs[2]))
    x, y = (
        onnx.helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, ["rows", w.depth])
        for i in (0, len(chain))
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "matmuls", [x], [y], weights),
        opset_imports=[
            onnx.helper.make_opsetid("", 21),
            onnx.helper.make_opsetid("com.microsoft", 1),
        ],
        ir_version=10,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda x: session.run(None, {"x0": x})[0]


def torch_bf16_matmuls(weights: list[np.ndarray], threads: int) -> Matmuls:
    torch.set_num_threads(threads)
    halves = [torch.from_numpy(w.T.copy()).bfloat16() for w in weights]

    @torch.inference_mode()
    def run(x: np.ndarray) -> np.ndarray:
        start = torch.from_numpy(x).bfloat16()
        return functools.reduce(torch.nn.functional.linear, halves, start).float().numpy()

    return run


def torch_int8_matmuls(weights: list[np.ndarray], threads: int) -> Matmuls:
    """Chains PyTorch's dynamic int8 linear layer over square weights."""
    torch.set_num_threads(threads)
    layers = [torch.nn.Linear(*w.shape, bias=False) for w in weights]
    for layer, w in zip(layers, weights, strict=True):
        layer.weight.data = torch.from_numpy(w.T.copy())
    with warnings.catch_warnings(action="ignore"):  # That this interface is deprecated.
        chain = torch.ao.quantization.quantize_dynamic(
            torch.nn.Sequential(*layers), dtype=torch.qint8
        )
    return torch.inference_mode()(lambda x: chain(torch.from_numpy(x)).numpy())
