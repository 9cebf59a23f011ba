"""Encoders in OpenVINO's static int8, quantized by NNCF and compiled for each input shape."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import nncf
import openvino

from benchmarks import checkpoints, onnx_encoders
from benchmarks.onnx_encoders import Inputs, Session
from bitfold.models import Encoder


def int8_session(
    name: str, encoder: Encoder, calibration: Iterable[Inputs], work: Path, threads: int
) -> Session:
    path = work / f"{checkpoints.short_name(name)}-int8.openvino.xml"
    if not path.exists():
        openvino.save_model(_quantize(name, encoder, calibration), path, compress_to_fp16=False)
    core = openvino.Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}

    @functools.cache
    def compiled(*shapes: tuple[int, ...]) -> openvino.InferRequest:
        model = core.read_model(path)
        model.reshape(dict(enumerate(map(list, shapes))))
        return core.compile_model(model, "CPU", settings).create_infer_request()

    return lambda feed: compiled(*(x.shape for x in feed.values())).infer(feed, True)[0]


def _quantize(name: str, encoder: Encoder, calibration: Iterable[Inputs]) -> openvino.Model:
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "float.onnx")
        onnx_encoders.export(name, encoder, exported)
        model = openvino.convert_model(exported)
    feeds = list(map(onnx_encoders.feed, calibration))
    kind = nncf.ModelType.TRANSFORMER if onnx_encoders.is_transformer(encoder) else None
    return nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds))
