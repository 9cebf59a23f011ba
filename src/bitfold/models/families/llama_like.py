"""The families that read their config.json as Llama does, and lie in GGUF as it does."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from bitfold.caller import warn
from bitfold.models.families.building_blocks import ACTIVATIONS
from bitfold.models.families.capabilities import GgufHeader, SupportsGguf
from bitfold.models.families.llama_base import ATTENTION, MLP, LlamaBase, read_biases, read_sizes
from bitfold.models.families.rope import Rope
from bitfold.models.metadata.settings import Settings

_DIVISORS = "rope_freqs.weight"  # GGUF's tensor for the kinds of RoPE below.
_BY_FREQUENCY = "llama3", "longrope"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaLike(LlamaBase, SupportsGguf):
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # transformers' own.
    gguf_architecture = "llama"
    gguf_rope_kinds: ClassVar[tuple[str, ...]] = ("default", "linear", *_BY_FREQUENCY)
    # Whether llama.cpp's RoPE turns neighbours, where transformers pairs a head's two halves.
    gguf_interleaves_heads: ClassVar[bool] = True

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls(**cls._read_fields(settings.with_defaults(cls.defaults)))

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        sizes = read_sizes(settings)
        return sizes | {
            "activation": settings.choice("hidden_act", ACTIVATIONS, "silu"),
            "tied": settings.get("tie_word_embeddings", bool, False),
            "windows": cls._read_windows(settings, sizes["layers"]),
            "rope": Rope.read(settings, sizes["head_size"]),
            "attention_scales": (sizes["head_size"] ** -0.5,) * sizes["layers"],
            "biased": cls._read_biases(settings),
        }

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        return (None,) * layers

    @staticmethod
    def _read_biases(settings: Settings) -> tuple[str, ...]:
        in_attention = read_biases(settings, "attention_bias", ATTENTION)
        return in_attention + read_biases(settings, "mlp_bias", MLP)

    def gguf_obstacle(self) -> str | None:
        if self.rope.kind not in self.gguf_rope_kinds or self.rope.amplitude != 1:
            held = f"{', '.join(self.gguf_rope_kinds)}, with no attention_factor"
            return f"{self.rope.kind} RoPE: the export holds {held}"
        return self._gguf_obstacle("silu", "swish")

    def to_gguf(self) -> GgufHeader:
        # llama.cpp has no sliding window for this architecture. Within one, that changes nothing.
        if (context := min([self.context, *filter(None, self.windows)])) < self.context:
            message = f"GGUF has no sliding window, so the file's context is {context}."
            warn(message)
        header = self._gguf_sizes() | {
            "context_length": context,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope.base,
        }
        if self.rope.kind == "linear":
            header |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.rope.divisors[0]}
        return header

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        has_divisors = self.rope.kind in _BY_FREQUENCY
        return {_DIVISORS: np.array(self.rope.divisors, np.float32)} if has_divisors else {}

    def gguf_output_order(self, name: str, outputs: int) -> np.ndarray | None:
        if not self.gguf_interleaves_heads or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return None
        return np.arange(outputs).reshape(-1, 2, self.head_size // 2).mT.ravel()

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        hidden, heads = header.size("embedding_length"), header.size("attention.head_count")
        head_size = header.size("attention.key_length", hidden // heads)
        header.require("attention.value_length", head_size)
        if header.size("rope.dimension_count", head_size) != head_size:
            raise ValueError("Its RoPE turns only a part of each head, which is not supported.")
        return {
            "architectures": [f"{cls.__name__}ForCausalLM"],
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": header.size("attention.head_count_kv", heads),
            "head_dim": head_size,
            "num_hidden_layers": header.layer_count("block_count"),
            "intermediate_size": header.size("feed_forward_length"),
            "max_position_embeddings": header.size("context_length"),
            "rms_norm_eps": header.number("attention.layer_norm_rms_epsilon"),
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "rope_parameters": _rope_from_gguf(header, tensors.get(_DIVISORS), head_size // 2),
        }


def _rope_from_gguf(header: Settings, divisors: Any, pairs: int) -> dict[str, Any]:
    # With no type, llama.cpp scales linearly by any factor that it finds.
    kind = header.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    old_factor = header.get("rope.scale_linear", float, 0.0) or 1.0
    factor = header.get("rope.scaling.factor", float, 0.0) or old_factor
    kind = "default" if kind == "none" or factor == 1 else kind
    context = header.size("rope.scaling.original_context_length", header.size("context_length"))
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": header.number("rope.freq_base", 1e4)}
    if divisors is None:
        rope |= {} if kind == "default" else {"factor": factor}
        return rope | ({"original_max_position_embeddings": context} if kind == "yarn" else {})
    if kind != "default" or not divisors.is_float or divisors.decode()[0].shape != (pairs,):
        raise ValueError(f"Its {_DIVISORS} must be {pairs} floats, with no other scaling.")
    # Llama 3's scaling comes as a divisor for each frequency, which is what longrope can state.
    factors = np.asarray(divisors.decode()[0], np.float64).tolist()
    return rope | {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }
