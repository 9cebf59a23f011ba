"""Exports a language model as GGUF, in the names and conventions that llama.cpp expects."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np

from bitfold.formats import QArray
from bitfold.io.gguf import Tensor, write_gguf
from bitfold.models import gpt2
from bitfold.models.config import Config
from bitfold.models.gguf_vocabulary import add_vocabulary
from bitfold.models.model import LanguageModel
from bitfold.models.network import family_of

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}


def write_model(
    path: str | os.PathLike[str], lm: LanguageModel, progress: Callable[[int, int], None] | None
) -> None:
    if feature := _missing_feature(lm.config):
        raise ValueError(f"This {lm.config.family} model cannot be exported with {feature}.")
    target = Path(path)
    if target.is_file() and target.stat().st_size:
        with target.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise FileExistsError(f"{path} exists and is not GGUF. Choose another path.")

    def describe(writer: gguf.GGUFWriter) -> None:
        _add_shape(writer, lm.config)
        add_vocabulary(writer, lm.tokenizer, lm.config.vocabulary)

    architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[lm.config.family]]
    write_gguf(path, architecture, describe, list(_tensors(lm)), progress)


def _missing_feature(config: Config) -> str | None:
    """Names a setting that llama.cpp would ignore or refuse."""
    family = config.family
    activations = ("gelu_new", "gelu_pytorch_tanh") if family == "gpt2" else ("silu", "swish")
    rope_kinds = ("default", "linear") if "qwen" in family else ("default", "linear", "llama3")
    if config.activation not in activations:
        return f"the activation {config.activation}: llama.cpp always uses {activations[0]}"
    if set(config.attention_scales) != {config.head_size**-0.5}:
        return "its scaling of attention: llama.cpp has no setting for it"
    if config.rope and config.rope.kind not in rope_kinds:
        return f"{config.rope.kind} RoPE: the export holds {', '.join(rope_kinds)}"
    if family == "qwen2" and config.heads * config.head_size != config.width:
        return "a head_dim of its own: llama.cpp derives it from the hidden size"
    if family == "qwen3" and config.biased:
        return "attention_bias: llama.cpp has no output bias for it"
    return None


def _add_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config.layers)
    # llama.cpp has no sliding window for these families, and within one there is no difference.
    writer.add_context_length(min([config.context, *filter(None, config.windows)]))
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    if config.rope is None:
        writer.add_layer_norm_eps(config.epsilon)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope.base)
    if config.rope.kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope.divisors[0])


def _tensors(lm: LanguageModel) -> Iterator[Tensor]:
    config, family = lm.config, family_of(lm.config)
    architecture = _ARCHITECTURES[config.family]
    names = gguf.get_tensor_name_map(architecture, config.layers)
    for source, w in lm.params.items():
        if source in (config.table, config.head):
            name = "token_embd.weight" if source == config.table else "output.weight"
        else:
            usual = family.PREFIX + source.removeprefix(config.prefix)
            name = str(names.get_name(usual, try_suffixes=(".weight", ".bias")))
        order = None
        if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Its RoPE turns neighbours, where transformers pairs a head's two halves.
            order = np.arange(w.shape[-1]).reshape(-1, 2, config.head_size // 2).mT.ravel()
        if source.endswith(gpt2.POSITIONS) and isinstance(w, QArray):
            w = w.dequantize(np.float32)
        half = w.ndim == 2 and not source.endswith(gpt2.POSITIONS)
        float_type = gguf.GGMLQuantizationType.F16 if half else gguf.GGMLQuantizationType.F32
        yield Tensor(name, source, w, order, float_type)
    if config.rope and config.rope.kind == "llama3":
        yield Tensor("rope_freqs.weight", "RoPE", np.array(config.rope.divisors, np.float32))
