"""Translates between a network's settings and its architecture's keys in a GGUF header.

Keys are without the architecture's name. GGUF holds RoPE's divisors as tensors, not as keys.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.io.gguf.block_types import Stored
from bitfold.models.checkpoint.exchange.gguf_architectures import (
    ARCHITECTURES,
    Gemma,
    architecture_of,
    attention_of,
    context_limits,
    experts_of,
    gemma3_scalar,
)
from bitfold.models.families.gemma3 import Gemma3
from bitfold.models.families.gemma4 import Gemma4
from bitfold.models.families.gpt_oss import GptOss
from bitfold.models.families.granite import Granite
from bitfold.models.families.phi3 import Phi3
from bitfold.models.families.qwen3_5 import LAYER_TYPES, Qwen35, Qwen35Moe
from bitfold.models.families.rope import Rope
from bitfold.models.families.transformer_decoder import TransformerDecoder, all_but_every
from bitfold.models.metadata.settings import Settings

Values = dict[str, Any]  # Of a header, or of a config.json.
Tensors = Mapping[str, Stored]

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_EXPERT_SIZE, _SHARED_SIZE = "expert_feed_forward_length", "expert_shared_feed_forward_length"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_DIVISORS, _SOFT_CAP = "rope_freqs.weight", "final_logit_softcapping"
_GEMMA_PERIOD, _GPT_OSS_PERIOD = 6, 2  # llama.cpp's, for a header with no pattern of windows.
_STILL = 1e30  # The divisor of a pair that RoPE does not turn.
# These tables are by the names in config.json.
_PHI3_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
_GRANITE_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}


def write_header(config: TransformerDecoder) -> Values:
    attention, mlp = attention_of(config), config.mlp[0]
    header: Values = {
        "block_count": config.layers,
        "context_length": min([config.context, *context_limits(config).values()]),
        "embedding_length": config.hidden_size,
        "feed_forward_length": (mlp.shared if isinstance(config, Qwen35Moe) else mlp).size,
        "attention.head_count": attention.heads,
    }
    if not (rope := attention.rope):  # GPT-2.
        return header | {"attention.layer_norm_epsilon": config.norm.epsilon}
    header |= {
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": config.norm.epsilon,
        "rope.dimension_count": 2 * len(rope.divisors),
        "rope.freq_base": rope.base,
    }
    if rope.kind == "linear":
        header |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.divisors[0]}
    if yarn := rope.yarn:
        header |= {"rope.scaling.type": "yarn", "rope.scaling.factor": yarn.factor}
        header[_ORIGINAL_CONTEXT] = yarn.original_context
        header["rope.scaling.yarn_truncate"] = yarn.truncates
    if experts := experts_of(config):
        header |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        if architecture_of(config).expert_size:
            header[_EXPERT_SIZE] = experts.size
    match config:
        case Granite():
            values = vars(config) | {"attention_multiplier": attention.scale}
            header |= {key: values[name] for name, key in _GRANITE_MULTIPLIERS.items()}
        case Phi3():
            header[_WINDOW] = config.windows[0] or 0
            header[_ORIGINAL_CONTEXT] = rope.context or config.context
            header["rope.scaling.attn_factor"] = rope.amplitude
        case GptOss():
            header |= _write_windows(config.windows, _GPT_OSS_PERIOD)
        case Gemma3() | Gemma4():
            header |= _write_gemma(config)
        case Qwen35():
            header |= _write_qwen35(config, rope)
    return header


def rope_tensors(config: TransformerDecoder) -> dict[str, np.ndarray]:
    rope = attention_of(config).rope
    if rope and rope.kind == "longrope" and isinstance(config, Phi3):
        factors = np.array([rope.divisors, rope.long_divisors or rope.divisors], np.float32)
        return dict(zip(_PHI3_FACTORS.values(), factors, strict=True))
    if rope and (rope.kind in ("llama3", "longrope") or isinstance(config, Gemma4)):
        return {_DIVISORS: np.minimum(rope.divisors, _STILL).astype(np.float32)}
    return {}


def read_header(family: type, header: Settings, tensors: Tensors) -> Values:
    """Undoes `write_header` and `rope_tensors`: returns the keys of a config.json."""
    if (name := ARCHITECTURES[family].name) in ("gpt2", "gemma4"):
        return _read_gpt2(header) if name == "gpt2" else _read_gemma4(header, tensors)
    values = _read_llama(family, header, tensors)
    layers, head_size = values["num_hidden_layers"], values["head_dim"]
    match name:
        case "smollm3" if header.has(key := "attention.rope_pattern"):
            values["no_rope_layers"] = header.get(key, np.ndarray).astype(int).tolist()
        case "granite" | "granitemoe":
            header.require("rope.scaling.finetuned", True)  # To llama.cpp, false means no RoPE.
            for own, key in _GRANITE_MULTIPLIERS.items():
                values[own] = header.number(key, head_size**-0.5 if key == "attention.scale" else 1)
        case "phi3":
            values |= _read_phi3(header, tensors, values)
        case "qwen3moe":
            values["norm_topk_prob"] = True
        case "qwen35" | "qwen35moe":
            values |= _read_qwen35(header, values)
        case "gemma3":
            sizes = layers, values["hidden_size"] // values["num_attention_heads"], head_size
            values |= _read_gemma(header, values) | {"query_pre_attn_scalar": gemma3_scalar(*sizes)}
        case "gpt-oss":
            values |= _read_windows(header, layers, _GPT_OSS_PERIOD)
            # Older files do not say, and the published models do not truncate.
            truncates = header.get("rope.scaling.yarn_truncate", bool, False)
            if values["rope_parameters"]["rope_type"] == "yarn":
                values["rope_parameters"]["truncate"] = truncates
    return values


def _read_gpt2(header: Settings) -> Values:
    header.require("attention.head_count_kv", heads := header.size("attention.head_count"))
    return {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": header.size("embedding_length"),
        "n_head": heads,
        "n_layer": header.layer_count("block_count"),
        "n_inner": header.size("feed_forward_length"),
        "n_positions": header.size("context_length"),
        "layer_norm_epsilon": header.number("attention.layer_norm_epsilon"),
    }


def _read_llama(family: Any, header: Settings, tensors: Tensors) -> Values:
    """Reads the keys that all architectures but GPT-2 have."""
    hidden, heads = header.size("embedding_length"), header.size("attention.head_count")
    head_size = header.size("attention.key_length", hidden // heads)
    header.require("attention.value_length", head_size)
    turned = header.size("rope.dimension_count", head_size)
    rope = _read_rope(header, tensors, turned // 2)
    if turned != head_size:
        if not issubclass(family, Phi3 | Qwen35):
            raise InputError("Its RoPE turns only a part of each head, which is not supported.")
        rope["partial_rotary_factor"] = _share_of(head_size, turned)
    predictors = max(int(header.get("nextn_predict_layers", int, 0)), 0)  # Of further tokens.
    values = {
        "architectures": [f"{family.__name__.replace('Qwen35', 'Qwen3_5')}ForCausalLM"],
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": header.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "num_hidden_layers": header.layer_count("block_count") - predictors,
        "intermediate_size": header.size("feed_forward_length", header.values.get(_SHARED_SIZE)),
        "max_position_embeddings": header.size("context_length"),
        "rms_norm_eps": header.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": rope,
    }
    if header.get("expert_count", int, 0) > 0:
        values["num_local_experts"] = header.size("expert_count")
        values["num_experts_per_tok"] = header.size("expert_used_count")
        if key := ARCHITECTURES[family].expert_size:
            values[key] = header.size(_EXPERT_SIZE)
    return values


def _read_rope(header: Settings, tensors: Tensors, pairs: int) -> Values:
    # With no type, llama.cpp scales linearly by any factor that it finds.
    kind = header.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    old_factor = header.get("rope.scale_linear", float, 0.0) or 1.0
    factor = header.get("rope.scaling.factor", float, 0.0) or old_factor
    kind = "default" if kind == "none" or factor == 1 else kind
    context = header.size(_ORIGINAL_CONTEXT, header.size("context_length"))
    rope: Values = {"rope_type": kind, "rope_theta": header.number("rope.freq_base", 1e4)}
    if _DIVISORS not in tensors:
        rope |= {} if kind == "default" else {"factor": factor}
        return rope | ({"original_max_position_embeddings": context} if kind == "yarn" else {})
    if kind != "default":
        raise InputError(f"It has {_DIVISORS} beside {kind} scaling, which is not supported.")
    # Llama 3's scaling comes as a divisor for each frequency, which is what longrope can state.
    factors = _read_divisors(tensors, _DIVISORS, pairs)
    return rope | {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def _read_divisors(tensors: Tensors, name: str, pairs: int) -> list[float]:
    if name not in tensors or not tensors[name].is_float or tensors[name].shape != (pairs,):
        raise InputError(f"Its {name} must be {pairs} floats.")
    return np.asarray(tensors[name].decode(), float).tolist()


def _share_of(head_size: int, turned: int) -> float:
    """Returns a partial_rotary_factor. Readers round its product with the head's size down."""
    share = turned / head_size
    return math.nextafter(share, 1) if share * head_size < turned else share


def _write_windows(windows: Sequence[int | None], period: int | None) -> Values:
    """Without a pattern, llama.cpp takes all layers to slide but the last of each `period`."""
    slides = tuple(map(bool, windows))
    header: Values = {_WINDOW: max(window or 0 for window in windows)}
    if not period or slides != all_but_every(period, len(windows)):
        header[_PATTERN] = list(slides)
    return header


def _read_windows(header: Settings, layers: int, period: int) -> Values:
    slides = header.get(_PATTERN, (int, np.ndarray), period)
    if isinstance(slides, int):  # For llama.cpp, 0 means that all layers slide.
        slides = all_but_every(slides or layers + 1, layers)
    window = header.get(_WINDOW, int, 0) or None
    types = [f"{'sliding' if window and each else 'full'}_attention" for each in slides]
    return {"sliding_window": window, "layer_types": types}


def _read_phi3(header: Settings, tensors: Tensors, values: Values) -> Values:
    rope, context = values["rope_parameters"], values["max_position_embeddings"]
    if tensors.keys() & _PHI3_FACTORS.values():
        if rope["rope_type"] != "default":
            raise InputError("It has LongRoPE beside other scaling, which is not supported.")
        pairs = header.size("rope.dimension_count", values["head_dim"]) // 2
        rope |= {key: _read_divisors(tensors, name, pairs) for key, name in _PHI3_FACTORS.items()}
        rope["rope_type"] = "longrope"
        rope["attention_factor"] = header.number("rope.scaling.attn_factor", 1)
    return {
        "original_max_position_embeddings": header.size(_ORIGINAL_CONTEXT, context),
        "sliding_window": header.get(_WINDOW, int, 0) or None,
    }


def _write_qwen35(config: Qwen35, rope: Rope) -> Values:
    net, pairs = config.recurrent, len(rope.divisors)
    recurs = [part == net for part in config.attention]
    return {
        "ssm.group_count": net.key_heads,
        "ssm.state_size": net.key_size,
        "ssm.time_step_rank": net.value_heads,
        "ssm.inner_size": net.value_heads * net.value_size,
        "ssm.conv_kernel": net.taps,
        "attention.recurrent_layers": recurs,
        # Older versions of llama.cpp read only this.
        "full_attention_interval": [*recurs, False].index(False) + 1,
        # The pairs go to three axes in turn, which all have the position of a token of text.
        "rope.dimension_sections": [len(range(axis, pairs, 3)) for axis in range(3)] + [0],
    } | ({_SHARED_SIZE: config.mlp[0].shared.size} if isinstance(config, Qwen35Moe) else {})


def _read_qwen35(header: Settings, values: Values) -> Values:
    size, value_heads = header.size("ssm.state_size"), header.size("ssm.time_step_rank")
    header.require("ssm.inner_size", value_heads * size)
    header.ignore("rope.dimension_sections")
    layers, has_experts = values["num_hidden_layers"], "num_local_experts" in values
    usual = np.array(all_but_every(header.size("full_attention_interval", 4), layers))
    recurs = header.get("attention.recurrent_layers", np.ndarray, usual)[:layers]
    return {
        "linear_num_key_heads": header.size("ssm.group_count"),
        "linear_key_head_dim": size,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": size,
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "layer_types": [LAYER_TYPES[bool(each)] for each in recurs],
        # Where the header gives no share, RoPE turns the whole head.
        "rope_parameters": {"partial_rotary_factor": 1.0} | values["rope_parameters"],
    } | ({"shared_expert_intermediate_size": header.size(_SHARED_SIZE)} if has_experts else {})


def _write_gemma(config: Gemma) -> Values:
    full, local = attention_of(config), attention_of(config, slides=True)
    header: Values = {"rope.freq_base_swa": local.rope and local.rope.base}
    if not isinstance(config, Gemma4):
        soft_cap = {_SOFT_CAP: config.soft_cap} if config.soft_cap else {}
        return header | _write_windows(config.windows, _GEMMA_PERIOD) | soft_cap
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        header |= {key: full.head_size, f"{key}_swa": local.head_size}
    return header | {
        **_write_windows(config.windows, None),
        "attention.head_count_kv": [part.kv_heads for part in config.attention],
        "attention.shared_kv_layers": sum(part.borrows for part in config.attention),
        "embedding_length_per_layer_input": config.layer_input_size,
        "feed_forward_length": [part.size for part in config.mlp],
        _SOFT_CAP: config.soft_cap or 0.0,
    }


def _read_gemma(header: Settings, values: Values) -> Values:
    full = values["rope_parameters"]
    local = {"rope_type": "default", "rope_theta": header.number("rope.freq_base_swa", 1e4)}
    return _read_windows(header, values["num_hidden_layers"], _GEMMA_PERIOD) | {
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        _SOFT_CAP: header.get(_SOFT_CAP, float, 0.0) or None,
    }


def _read_gemma4(header: Settings, tensors: Tensors) -> Values:
    layers = header.layer_count("block_count")
    kv_heads = _for_each_layer(header, "attention.head_count_kv", layers)
    inner = _for_each_layer(header, "feed_forward_length", layers)
    # The last layer is a full one. Any other sizes that differ by layer show in the tensors.
    last = {"attention.head_count_kv": kv_heads[-1], "feed_forward_length": inner[-1]}
    given = {_SOFT_CAP: 30.0} | header.values | last  # That is llama.cpp's default.
    header = dataclasses.replace(header, values=given)
    values = _read_llama(Gemma4, header, tensors)
    values["rope_parameters"] = _as_proportional(values["rope_parameters"])
    values |= _read_gemma(header, values)
    size, types = header.size("attention.key_length_swa"), values["layer_types"]
    header.require("attention.value_length_swa", size)
    header.require("rope.dimension_count_swa", size)
    header.ignore(_EXPERT_SIZE)
    if len(types) != layers or types[-1] != "full_attention":
        raise InputError(f"It needs a pattern of {layers} windows that ends in a full layer.")
    full = [index for index, each in enumerate(types) if each == "full_attention"]
    changes = {"head_dim": values["head_dim"], "num_key_value_heads": kv_heads[-1]}
    has_keys, has_values = (f"blk.{full[0]}.attn_{x}.weight" in tensors for x in "kv")
    if chosen := values.pop("num_experts_per_tok", None):
        values |= {"enable_moe_block": True, "top_k_experts": chosen}
    return values | {
        "head_dim": size,
        "num_key_value_heads": kv_heads[min({*range(layers)} - {*full}, default=0)],
        "per_layer_config": dict.fromkeys(map(str, full), changes),
        "attention_k_eq_v": has_keys and not has_values,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": len(tensors["token_embd.weight"].rows),
    }


def _for_each_layer(header: Settings, key: str, layers: int) -> tuple[int, ...]:
    """Reads a size of which GGUF has one for all layers, or one for each."""
    value = header.get(key, (int, np.ndarray))
    sizes = [value] * layers if isinstance(value, int) else value.tolist()
    if len(sizes) != layers:
        raise InputError(f"It has {layers} layers, but {len(sizes)} of their {key}.")
    return Settings({key: sizes}, header.file).sizes(key)


def _as_proportional(rope: Values) -> Values:
    """Returns the settings of a RoPE from GGUF's divisors, in their usual form if they have it."""
    divisors = rope.get("short_factor", [])
    turned = [each for each in divisors if each < _STILL / 2]
    if len(set(turned)) != 1 or divisors[: len(turned)] != turned:
        return rope
    share = _share_of(2 * len(divisors), 2 * len(turned))
    own = {"rope_type": "proportional", "partial_rotary_factor": share, "factor": turned[0]}
    return own | {"rope_theta": rope["rope_theta"]}
