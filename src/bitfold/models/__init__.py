"""Language models, and text and image encoders, from Hugging Face folders, float or quantized."""

from bitfold.models import families
from bitfold.models.base import Model
from bitfold.models.checkpoint.export import (
    export_compressed_tensors,
    export_gguf,
    export_savedmodel,
    export_stablehlo,
)
from bitfold.models.checkpoint.folders import load, save
from bitfold.models.checkpoint.lora import load_lora, save_lora
from bitfold.models.compress.lora_training import train_lora
from bitfold.models.compress.recipes import quantize
from bitfold.models.compress.tuning import tune
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.encoders.encoder import Encoder, ImageEncoder, TextEncoder
from bitfold.models.encoders.spans import Span
from bitfold.models.encoders.tasks import answer, classify, embed, rerank, tag
from bitfold.models.evaluation.quality import Evaluation, evaluate
from bitfold.models.evaluation.speed import Speed, bench, time_decode, time_prefill
from bitfold.models.generation.completions import (
    Completion,
    Stream,
    generate,
    generate_batch,
    stream,
)
from bitfold.models.generation.jobs import Logprobs
from bitfold.models.inputs.texts import Tokens
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.language_model import LanguageModel, shard
from bitfold.models.speech.transcription import Segment, Transcription, transcribe

__all__ = [
    "Completion",
    "Encoder",
    "EncoderDecoder",
    "Evaluation",
    "ImageEncoder",
    "LanguageModel",
    "Logprobs",
    "Model",
    "Segment",
    "Span",
    "Speed",
    "Stream",
    "TextEncoder",
    "Tokenizer",
    "Tokens",
    "Transcription",
    "answer",
    "bench",
    "classify",
    "embed",
    "evaluate",
    "export_compressed_tensors",
    "export_gguf",
    "export_savedmodel",
    "export_stablehlo",
    "families",
    "generate",
    "generate_batch",
    "load",
    "load_lora",
    "quantize",
    "rerank",
    "save",
    "save_lora",
    "shard",
    "stream",
    "tag",
    "time_decode",
    "time_prefill",
    "train_lora",
    "transcribe",
    "tune",
]
