"""The families that read their config.json as Llama does, and lie in GGUF as it does."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import ACTIVATIONS
from bitfold.models.families.capabilities import GgufHeader, GgufLayout, SupportsGguf
from bitfold.models.families.llama_base import ATTENTION, MLP, LlamaBase, read_biases, read_sizes
from bitfold.models.families.rope import Rope
from bitfold.models.metadata.settings import Settings

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
DIVISORS = "rope_freqs.weight"  # GGUF's tensor for the kinds of RoPE below.
_BY_FREQUENCY = "llama3", "longrope"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaLike(LlamaBase, SupportsGguf):
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # transformers' own.
    rope_may_be_partial: ClassVar[bool] = False
    gguf_architecture = "llama"
    gguf_activations: ClassVar[tuple[str, ...]] = "silu", "swish"
    gguf_rope_kinds: ClassVar[tuple[str, ...]] = ("default", "linear", *_BY_FREQUENCY)
    # Whether llama.cpp's RoPE turns neighbours, where transformers pairs a head's two halves.
    gguf_interleaves_heads: ClassVar[bool] = True
    gguf_holds_windows: ClassVar[bool] = False
    gguf_holds_long_rope: ClassVar[bool] = False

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
            "rope": cls._read_rope(settings, sizes["head_size"]),
            "attention_scales": (sizes["head_size"] ** -0.5,) * sizes["layers"],
            "biased": cls._read_biases(settings),
        }

    @classmethod
    def _read_rope(cls, settings: Settings, head_size: int) -> Rope:
        return Rope.read(settings, head_size, cls.rope_may_be_partial)

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        return (None,) * layers

    @staticmethod
    def _read_biases(settings: Settings) -> tuple[str, ...]:
        in_attention = read_biases(settings, "attention_bias", ATTENTION)
        return in_attention + read_biases(settings, "mlp_bias", MLP)

    def gguf_obstacle(self) -> str | None:
        is_usual = self.rope.yarn if self.rope.kind == "yarn" else self.rope.amplitude == 1
        if self.rope.kind not in self.gguf_rope_kinds or not is_usual:
            held = f"{', '.join(self.gguf_rope_kinds)}, with no attention_factor or betas"
            return f"{self.rope.kind} RoPE: the export holds {held}"
        return self._gguf_obstacle(*self.gguf_activations)

    def gguf_changes(self) -> list[str]:
        return [
            f"llama.cpp has no {feature} for this family, so the file's context is {limit} tokens "
            f"instead of {self.context}"
            for feature, limit in self._gguf_limits().items()
            if limit < self.context
        ]

    def to_gguf(self) -> GgufHeader:
        header = self._gguf_sizes() | {
            "context_length": min([self.context, *self._gguf_limits().values()]),
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.dimension_count": 2 * len(self.rope.divisors),
            "rope.freq_base": self.rope.base,
        }
        if self.rope.kind == "linear":
            header |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.rope.divisors[0]}
        if yarn := self.rope.yarn:
            header["rope.scaling.type"] = "yarn"
            header["rope.scaling.factor"] = yarn.factor
            header["rope.scaling.original_context_length"] = yarn.original_context
            header["rope.scaling.yarn_truncate"] = yarn.truncates
        return header

    def _gguf_limits(self) -> dict[str, int]:
        """Returns the features that GGUF lacks, each with the length past which it matters."""
        limits = {}
        if any(self.windows) and not self.gguf_holds_windows:
            limits["sliding window"] = min(filter(None, self.windows))
        if self.rope.context and not (self.rope.long_divisors and self.gguf_holds_long_rope):
            limits["RoPE that changes with the length"] = self.rope.context
        return limits

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        has_divisors = self.rope.kind in _BY_FREQUENCY
        return {DIVISORS: np.array(self.rope.divisors, np.float32)} if has_divisors else {}

    def gguf_layout(self, name: str, shape: tuple[int, ...]) -> GgufLayout:
        if self.norms_add_one and name.endswith("norm.weight"):
            return GgufLayout(conversions=(lambda w: w + 1, lambda w: w - 1))
        if self.gguf_interleaves_heads and name.startswith(ATTENTION.inputs[:2]):
            halves = np.arange(shape[-1]).reshape(-1, 2, self.head_size // 2)
            return GgufLayout(outputs=halves.mT.ravel())
        return GgufLayout()

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        hidden, heads = header.size("embedding_length"), header.size("attention.head_count")
        head_size = header.size("attention.key_length", hidden // heads)
        header.require("attention.value_length", head_size)
        turned = header.size("rope.dimension_count", head_size)
        rope = _rope_from_gguf(header, tensors, turned // 2)
        if turned != head_size:
            if not cls.rope_may_be_partial:
                raise InputError("Its RoPE turns only a part of each head, which is not supported.")
            rope["partial_rotary_factor"] = share_of(head_size, turned)
        return {
            "architectures": [f"{cls.__name__}ForCausalLM"],
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": header.size("attention.head_count_kv", heads),
            "head_dim": head_size,
            "num_hidden_layers": header.layer_count("block_count") - _further_layers(header),
            "intermediate_size": header.size("feed_forward_length"),
            "max_position_embeddings": header.size("context_length"),
            "rms_norm_eps": header.number("attention.layer_norm_rms_epsilon"),
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "rope_parameters": rope,
        }


def all_but_every(period: int, layers: int) -> tuple[bool, ...]:
    """Marks all layers but the last of each `period`."""
    return tuple((index + 1) % period > 0 for index in range(layers))


def windows_to_gguf(windows: Sequence[int | None], period: int | None) -> GgufHeader:
    """Without a pattern, llama.cpp takes all layers to slide but the last of each `period`."""
    slides = tuple(map(bool, windows))
    header: GgufHeader = {_WINDOW: max(window or 0 for window in windows)}
    if not period or slides != all_but_every(period, len(windows)):
        header[_PATTERN] = list(slides)
    return header


def windows_from_gguf(header: Settings, layers: int, period: int) -> dict[str, Any]:
    slides = header.get(_PATTERN, (int, np.ndarray), period)
    if isinstance(slides, int):  # For llama.cpp, 0 means that all layers slide.
        slides = all_but_every(slides or layers + 1, layers)
    window = header.get(_WINDOW, int, 0) or None
    types = [f"{'sliding' if window and each else 'full'}_attention" for each in slides]
    return {"sliding_window": window, "layer_types": types}


def share_of(head_size: int, turned: int) -> float:
    """Returns a partial_rotary_factor. Readers round its product with the head's size down."""
    share = turned / head_size
    return math.nextafter(share, 1) if share * head_size < turned else share


def read_divisors(tensors: Mapping[str, Any], name: str, pairs: int) -> list[float]:
    """Reads a GGUF tensor that has a divisor for each of RoPE's frequencies."""
    if name not in tensors or not tensors[name].is_float or tensors[name].shape != (pairs,):
        raise InputError(f"Its {name} must be {pairs} floats.")
    return list(map(float, tensors[name].decode()[0]))


def _further_layers(header: Settings) -> int:
    """The last blocks may only predict further tokens."""
    return max(int(header.get("nextn_predict_layers", int, 0)), 0)


def _rope_from_gguf(header: Settings, tensors: Mapping[str, Any], pairs: int) -> dict[str, Any]:
    # With no type, llama.cpp scales linearly by any factor that it finds.
    kind = header.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    old_factor = header.get("rope.scale_linear", float, 0.0) or 1.0
    factor = header.get("rope.scaling.factor", float, 0.0) or old_factor
    kind = "default" if kind == "none" or factor == 1 else kind
    context = header.size("rope.scaling.original_context_length", header.size("context_length"))
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": header.number("rope.freq_base", 1e4)}
    if DIVISORS not in tensors:
        rope |= {} if kind == "default" else {"factor": factor}
        return rope | ({"original_max_position_embeddings": context} if kind == "yarn" else {})
    if kind != "default":
        raise InputError(f"It has {DIVISORS} beside {kind} scaling, which is not supported.")
    # Llama 3's scaling comes as a divisor for each frequency, which is what longrope can state.
    factors = read_divisors(tensors, DIVISORS, pairs)
    return rope | {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }
