"""Language models, and text and image encoders, from Hugging Face folders, float or quantized."""

from bitfold.models.encoders import ImageEncoder, TextEncoder, classify, embed
from bitfold.models.evaluation import Evaluation, evaluate
from bitfold.models.export import (
    export_compressed_tensors,
    export_gguf,
    export_savedmodel,
    export_stablehlo,
)
from bitfold.models.folders import load, save
from bitfold.models.generation import Completion, Stream, generate, generate_batch, stream
from bitfold.models.model import LanguageModel
from bitfold.models.parallel import shard
from bitfold.models.quantization import quantize
from bitfold.models.timing import Speed, bench, time_decode, time_prefill
from bitfold.models.tokenizer import Tokenizer
from bitfold.models.tuning import tune

__all__ = [
    "Completion",
    "Evaluation",
    "ImageEncoder",
    "LanguageModel",
    "Speed",
    "Stream",
    "TextEncoder",
    "Tokenizer",
    "bench",
    "classify",
    "embed",
    "evaluate",
    "export_compressed_tensors",
    "export_gguf",
    "export_savedmodel",
    "export_stablehlo",
    "generate",
    "generate_batch",
    "load",
    "quantize",
    "save",
    "shard",
    "stream",
    "time_decode",
    "time_prefill",
    "tune",
]
