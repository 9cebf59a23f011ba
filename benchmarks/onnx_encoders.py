"""Encoders in ONNX Runtime's int8, quantized in the way that its manual advises for each kind."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from benchmarks import checkpoints
from bitfold import models
from bitfold.models import Encoder

Inputs = tuple[np.ndarray, ...]  # As the encoder takes them.
Session = Callable[[dict[str, np.ndarray]], np.ndarray]  # Takes what `feed` returns.


class _Exported(torch.nn.Module):
    """Gives what bitfold's encoder does: logits, or else the mean state with a length of 1."""

    def __init__(self, name: str, encoder: Encoder) -> None:
        super().__init__()
        self.is_text = isinstance(encoder, models.TextEncoder)
        kind = (
            transformers.AutoModel if self.is_text else transformers.AutoModelForImageClassification
        )
        self.model = kind.from_pretrained(name, attn_implementation="eager")

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        if not self.is_text:
            return self.model(*inputs).logits
        ids, mask, segments = inputs
        states = self.model(input_ids=ids, attention_mask=mask, token_type_ids=segments)[0]
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Inputs]) -> None:
        self._feeds = map(feed, batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def feed(inputs: Inputs) -> dict[str, np.ndarray]:
    """Lays inputs out as transformers takes them."""
    arrays = (x.transpose(0, 3, 1, 2).copy() if x.ndim == 4 else x.astype(np.int64) for x in inputs)
    return {f"input{index}": x for index, x in enumerate(arrays)}


def is_transformer(encoder: Encoder) -> bool:
    return hasattr(encoder.config, "heads")


def int8_session(
    name: str, encoder: Encoder, calibration: Iterable[Inputs], work: Path, threads: int
) -> Session:
    """A transformer is fused and rounds its activations as it runs. A convnet is calibrated."""
    path = work / f"{checkpoints.short_name(name)}-int8.onnx"
    if not path.exists():
        exported = path.with_suffix(".float.onnx")
        export(name, encoder, exported)
        if is_transformer(encoder):
            kind = "bert" if isinstance(encoder, models.TextEncoder) else "vit"
            sizes = encoder.config.heads, encoder.config.hidden_size
            optimizer.optimize_model(str(exported), kind, *sizes).save_model_to_file(str(exported))
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            products = ["MatMul", "Gemm", "Attention"]
            quantization.quantize_dynamic(
                exported, path, products, per_channel=True, extra_options=options
            )
        else:
            quantization.quant_pre_process(exported, exported, skip_symbolic_shape=True)
            quantization.quantize_static(
                exported,
                path,
                _Samples(calibration),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)
    return lambda inputs: session.run(None, inputs)[0]


def export(name: str, encoder: Encoder, path: Path) -> None:
    example = feed(encoder.example)
    is_text = isinstance(encoder, models.TextEncoder)
    open_axes = {0: "batch", 1: "tokens"} if is_text else {0: "batch"}
    with warnings.catch_warnings(action="ignore"):  # That this exporter is the older one.
        torch.onnx.export(
            _Exported(name, encoder).eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_axes=dict.fromkeys(example, open_axes),
            opset_version=17,
            dynamo=False,
        )
