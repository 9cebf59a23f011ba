"""llama.cpp's architecture for each family, and the networks that it would run differently."""

from collections.abc import Iterator
from typing import NamedTuple

from bitfold.errors import InputError
from bitfold.models.families.experts import Experts
from bitfold.models.families.gemma3 import Gemma3
from bitfold.models.families.gemma4 import Gemma4
from bitfold.models.families.gpt2 import Gpt2
from bitfold.models.families.gpt_oss import GptOss
from bitfold.models.families.granite import Granite, GraniteMoe
from bitfold.models.families.llama import Llama
from bitfold.models.families.mistral import Mixtral
from bitfold.models.families.parts import Attention, GatedMlp
from bitfold.models.families.phi3 import Phi3
from bitfold.models.families.protocol import Family
from bitfold.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from bitfold.models.families.qwen3_5 import Qwen35, Qwen35Moe
from bitfold.models.families.smollm3 import SmolLM3
from bitfold.models.families.transformer_decoder import TransformerDecoder, all_but_every

Gemma = Gemma3 | Gemma4
_NO_ROPE_PERIOD = 4  # In llama.cpp, every fourth layer of SmolLM3 has no RoPE.
_SWIGLU = {"alpha": 1.702, "limit": 7.0}  # Of gpt-oss's experts, in llama.cpp.


class Architecture(NamedTuple):
    name: str
    model_type: str  # What its files open as.
    rope_kinds: tuple[str, ...] = ("default", "linear")
    # Whether its RoPE turns neighbouring features, where transformers pairs a head's two halves.
    interleaves_heads: bool = False
    expert_size: str = ""  # config.json's key for expert_feed_forward_length, if it has that.


_LLAMA_ROPES, _MOE_SIZE = ("default", "linear", "llama3", "longrope"), "moe_intermediate_size"
ARCHITECTURES: dict[type[TransformerDecoder], Architecture] = {
    Llama: Architecture("llama", "llama", _LLAMA_ROPES, interleaves_heads=True),
    Mixtral: Architecture("llama", "mixtral", _LLAMA_ROPES, interleaves_heads=True),
    SmolLM3: Architecture("smollm3", "smollm3", interleaves_heads=True),
    Granite: Architecture("granite", "granite", _LLAMA_ROPES, interleaves_heads=True),
    GraniteMoe: Architecture("granitemoe", "granitemoe", _LLAMA_ROPES, interleaves_heads=True),
    Phi3: Architecture("phi3", "phi3", ("default", "longrope")),
    Qwen2: Architecture("qwen2", "qwen2"),
    Qwen3: Architecture("qwen3", "qwen3"),
    Qwen3Moe: Architecture("qwen3moe", "qwen3_moe", expert_size=_MOE_SIZE),
    Qwen35: Architecture("qwen35", "qwen3_5_text"),
    Qwen35Moe: Architecture("qwen35moe", "qwen3_5_moe_text", expert_size=_MOE_SIZE),
    Gemma3: Architecture("gemma3", "gemma3_text"),
    Gemma4: Architecture("gemma4", "gemma4_text", ("default", "proportional"), False, _MOE_SIZE),
    GptOss: Architecture(
        "gpt-oss", "gpt_oss", ("default", "linear", "yarn"), expert_size="intermediate_size"
    ),
    Gpt2: Architecture("gpt2", "gpt2"),
}


def architecture_of(config: Family) -> Architecture:
    for family in type(config).__mro__:
        if family in ARCHITECTURES:
            return ARCHITECTURES[family]
    raise InputError(f"A {config.family} model has no GGUF export. Choose another format.")


def attention_of(config: TransformerDecoder, slides: bool = False) -> Attention:
    """Returns the attention that a header describes, if possible with RoPE and of this kind."""
    parts = [config.full] if isinstance(config, Qwen35) else config.attention
    return min(parts, key=lambda part: (part.rope is None, bool(part.window) != slides))


def experts_of(config: TransformerDecoder) -> Experts | None:
    parts = [config.experts] if isinstance(config, Gemma4) else config.mlp
    return next((part for part in parts if isinstance(part, Experts)), None)


def unsupported_settings(config: TransformerDecoder) -> Iterator[str]:
    """Names the settings of a network that llama.cpp would ignore or refuse."""
    attention, mlp = attention_of(config), config.mlp[0]
    uses_gelu = isinstance(config, Gemma | Gpt2)
    activations = ("gelu_pytorch_tanh", "gelu_new") if uses_gelu else ("silu", "swish")
    if mlp.activation not in activations:
        yield f"the activation {mlp.activation} (llama.cpp always uses {activations[0]})"
    if rope := attention.rope:
        kinds = architecture_of(config).rope_kinds
        is_usual = rope.yarn if rope.kind == "yarn" else rope.amplitude == 1
        if rope.kind not in kinds:
            yield f"{rope.kind} RoPE (the export holds {', '.join(kinds)})"
        elif not is_usual and not isinstance(config, Phi3):
            yield "RoPE's attention_factor or betas"
    is_biased = attention.biased or mlp.biased
    if isinstance(config, Gemma | Qwen3 | Qwen3Moe | Qwen35 | SmolLM3) and is_biased:
        yield "attention_bias or mlp_bias"
    local = [part.rope for part in config.attention if isinstance(config, Gemma) and part.window]
    if any(rope.kind != "default" or rope.context for rope in local):
        yield "scaled RoPE in sliding layers"
    match config:
        case Gpt2() if {part.scale for part in config.attention} != {attention.head_size**-0.5}:
            yield "its scaling of attention"
        case Qwen2() | Phi3() if attention.heads * attention.head_size != config.hidden_size:
            yield "a head_dim other than hidden_size / num_attention_heads"
        case SmolLM3():
            has_rope = tuple(bool(part.rope) for part in config.attention)
            if has_rope != all_but_every(_NO_ROPE_PERIOD, config.layers):
                yield "its no_rope_layers"
        case Qwen3Moe() if any(isinstance(x, GatedMlp) or not x.normalized for x in config.mlp):
            yield "dense layers, or norm_topk_prob = false"
        case Qwen35() if config.recurrent.key_size != config.recurrent.value_size:
            yield "a linear_value_head_dim other than linear_key_head_dim"
        case GptOss():
            if config.tied or not attention.biased:
                yield "a tied head, or attention_bias = false"
            yield from (f"its swiglu_{key}" for key in _SWIGLU if getattr(mlp, key) != _SWIGLU[key])
        case Gemma3():
            share = config.hidden_size // attention.heads
            scalar = gemma3_scalar(config.layers, share, attention.head_size)
            if attention.scale != scalar**-0.5:
                yield f"its query_pre_attn_scalar (llama.cpp always uses {scalar} for these sizes)"
        case Gemma4():
            own = [part.window for part in config.attention if not part.borrows]
            if len(own) < 2 or (len(own) < config.layers and (not own[-2] or own[-1])):
                yield "its layer_types (llama.cpp shares keys from a sliding, then a full layer)"
            if config.layer_input_vocabulary not in (0, config.vocabulary):
                yield "a vocab_size_per_layer_input other than vocab_size"


def network_changes(config: TransformerDecoder) -> Iterator[str]:
    """Says how llama.cpp would run an export differently from this network."""
    for feature, limit in context_limits(config).items():
        if limit < config.context:
            yield (
                f"llama.cpp has no {feature} for this family, so the file's context is {limit} "
                f"tokens instead of {config.context}"
            )
    if isinstance(config, Phi3) and (window := config.windows[0]) and window < config.context:
        yield f"llama.cpp ignores its sliding window, and differs past {window} tokens"
    rope = attention_of(config).rope
    if isinstance(config, GptOss) and rope and rope.yarn and not rope.yarn.truncates:
        yield "llama.cpp ignores YaRN's truncate = false, so its RoPE angles differ"


def context_limits(config: TransformerDecoder) -> dict[str, int]:
    """Returns the features that GGUF lacks, each with the length past which it matters."""
    limits = {}
    if any(config.windows) and not isinstance(config, Gemma | GptOss | Phi3):
        limits["sliding window"] = min(filter(None, config.windows))
    rope = attention_of(config).rope
    if rope and rope.context and not (isinstance(config, Phi3) and rope.long_divisors):
        limits["RoPE that changes with the length"] = rope.context
    return limits


def gemma3_scalar(layers: int, features_per_head: int, head_size: int) -> int:
    """Returns llama.cpp's query_pre_attn_scalar. It knows the 27B model by its depth."""
    return features_per_head if layers == 62 else head_size
