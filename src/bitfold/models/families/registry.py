"""Finds the family of a `model_type`, and reads a config.json through it."""

import dataclasses
import inspect
import pkgutil
import re

from bitfold.errors import InputError, UsageError
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import (
    DecoderFamily,
    EncoderDecoderFamily,
    EncoderFamily,
    Family,
    ImageEncoderFamily,
    TextEncoderFamily,
)
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

# A built-in family is named by its file in this folder and its class, and imported on first use.
_FAMILIES: dict[str, str | type[Family]] = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "ministral": "mistral:Mistral",
    "mixtral": "mistral:Mixtral",
    "smollm3": "smollm3:SmolLM3",
    "granite": "granite:Granite",
    "granitemoe": "granite:GraniteMoe",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen3": "qwen:Qwen3",
    "qwen3_moe": "qwen:Qwen3Moe",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5:Qwen35Moe",
    "gemma3_text": "gemma3:Gemma3",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4_unified_text": "gemma4:Gemma4Unified",
    "gpt_oss": "gpt_oss:GptOss",
    "gpt2": "gpt2:Gpt2",
    "whisper": "whisper:Whisper",
    "t5": "t5:T5",
    "bart": "bart:Bart",
    "bert": "bert:Bert",
    "distilbert": "bert:DistilBert",
    "roberta": "roberta:Roberta",
    "xlm-roberta": "roberta:XlmRoberta",
    "mpnet": "roberta:MpNet",
    "modernbert": "modernbert:ModernBert",
    "vit": "vit:Vit",
    "dinov2": "dinov2:Dinov2",
    "resnet": "resnet:ResNet",
}

# The keys of any config.json that concern training, generation's defaults or bookkeeping.
_HARMLESS = """
    _* *_token_id *_token_ids *drop *dropout* *_version architectures attn_implementation
    cache_implementation chunk_size_feed_forward dtype experts_implementation
    finetuning_task gradient_checkpointing id2label initializer_*
    label2id output_* prefix problem_type return_dict task_specific_params tf_legacy_loss
    tie_encoder_decoder tie_word_embeddings tokenizer_class torch_dtype torchscript
    transformers.js_config unsloth_* use_bfloat16 use_cache vocab_size
    *_penalty bad_words_ids *suppress_tokens *no_repeat_ngram_size do_sample early_stopping
    m??_length num_beam* num_return_sequences remove_invalid_values return_dict_in_generate
    temperature top_? typical_p name_or_path use_flash_attention*
"""
# A bias that a family has no place for shows in the tensors, and is refused there.
_HARMLESS_IN_DECODERS = """
    attention_bias is_decoder is_llama_config max_window_layers mlp_bias n_ctx
    original_max_position_embeddings predict_special_tokens pretraining_tp reorder_and_upcast_attn
    summary_*
"""
# These concern heads and outputs that are not run, or how the position table was first filled.
_HARMLESS_IN_ENCODERS = """
    directionality encoder_stride num_labels out_features out_indices pooler_* sbert_ce_*
    sentence_transformers sinusoidal_pos_embds stage_names tie_weights_
"""

# The keys of a multimodal config.json that concern its language model.
_OF_THE_WHOLE = "bos_token_id eos_token_id pad_token_id quantization_config tie_word_embeddings"
# The endings of transformers' class names. A head for pretraining is dropped, as by `AutoModel`.
_TASKS = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "answer",
}
_BODIES = ("Model", "ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")


def register(model_type: str, family: type[Family]) -> None:
    """Makes `bitfold.models` read the folders whose config.json has this `model_type`.

    `family` subclasses `DecoderFamily`, `EncoderDecoderFamily`, `TextEncoderFamily` or
    `ImageEncoderFamily`, as a frozen dataclass. It replaces any family that had the name, for the
    rest of this process.
    """
    kinds = DecoderFamily, TextEncoderFamily, ImageEncoderFamily
    if not isinstance(model_type, str) or not (
        inspect.isclass(family) and issubclass(family, kinds)
    ):
        raise UsageError(
            "register takes a model_type and a subclass of DecoderFamily, TextEncoderFamily or "
            f"ImageEncoderFamily, not {model_type!r} and {family!r}."
        )
    if missing := sorted(family.__abstractmethods__):
        raise UsageError(f"{family.__name__} lacks {', '.join(missing)}. Define them.")
    _FAMILIES[model_type] = family


def text_model(settings: Settings) -> Settings:
    """Returns the config.json of a multimodal model's language model, and any other as it is."""
    if not settings.has("model_type"):
        raise InputError(
            f"{files.CONFIG} has no model_type, so it is another library's, such as timm's or "
            "diffusers'. bitfold.models reads transformers checkpoints: give the model's "
            "transformers version (such as microsoft/resnet-18), or give a JAX port of it to "
            "bitfold.quantize."
        )
    model_type = settings.get("model_type", str)
    if model_type in _FAMILIES or f"{model_type}_text" not in _FAMILIES:
        return settings
    text = settings.get("text_config", dict) | {"model_type": f"{model_type}_text"}
    text |= {key: settings.values[key] for key in _OF_THE_WHOLE.split() if settings.has(key)}
    classes = map(str, settings.get("architectures", list, []))
    alone = [name.replace("ForConditionalGeneration", "ForCausalLM") for name in classes]
    return Settings(text | {"architectures": alone})


def text_tensors(tensors: Params) -> Params:
    """Returns a multimodal checkpoint's language model, under the names that it has alone."""
    found = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(model\.)?language_model\.(model\.)?(.*)|(lm_head\..*)", name):
            rest = match[3] or match[4]
            found[rest if rest.startswith("lm_head.") else f"model.{rest}"] = tensor
    return found


def model_types() -> list[str]:
    return list(_FAMILIES)


def find_family(model_type: str) -> type[Family]:
    if model_type not in _FAMILIES:
        raise InputError(
            f"{files.CONFIG} has model_type = {model_type!r}, which is not supported. Supported: "
            f"{', '.join(_FAMILIES)}. In Python, bitfold.models.families.register adds others."
        )
    entry = _FAMILIES[model_type]
    return pkgutil.resolve_name(f"{__package__}.{entry}") if isinstance(entry, str) else entry


def parse_config(settings: Settings) -> Family:
    """Returns the network that a config.json describes, or refuses what cannot be run."""
    model_type = settings.get("model_type", str)
    family = find_family(model_type)
    settings.require("is_causal", issubclass(family, DecoderFamily))
    config = dataclasses.replace(family.read(settings), family=model_type)
    if isinstance(config, EncoderDecoderFamily):
        settings.require("is_encoder_decoder", True)
        _refuse_other_heads(settings)
        settings.ignore("forced_decoder_ids")  # Older generation settings.
    _refuse_unapplied(settings, config)
    if isinstance(config, EncoderFamily):
        labels, task = read_labels(settings), read_task(settings) or "classify"
        config = dataclasses.replace(config, labels=labels, task=task)
        settings.warn_of_unknown(_HARMLESS + _HARMLESS_IN_ENCODERS)
    else:
        unused = {"rope_interleaved": False, "use_mrope": False, "use_sliding_window": False}
        settings.warn_of_unknown(_HARMLESS + _HARMLESS_IN_DECODERS, **unused, n_special=0)
    return config


def _refuse_other_heads(settings: Settings) -> None:
    for name in map(str, settings.get("architectures", list, [])):
        if name.endswith(("Classification", "QuestionAnswering", "EncoderModel", "CausalLM")):
            raise InputError(
                f"{files.CONFIG} describes a {name}. Of an encoder-decoder, only the model "
                "ForConditionalGeneration is supported."
            )


def _refuse_unapplied(settings: Settings, config: Family) -> None:
    """Refuses the keys that transformers applies to any architecture, if the family did not."""
    window = settings.values.get("sliding_window")
    is_idle = isinstance(window, int) and not 0 < window < getattr(config, "context", 0)
    if is_idle or settings.values.get("use_sliding_window") is False:  # Nothing ever slides.
        settings.ignore("sliding_window")
    settings.require_unread(
        add_cross_attention=False,
        attention_chunk_size=None,
        is_encoder_decoder=False,
        layer_types=["full_attention"] * config.layers,
        per_layer_config=None,
        sliding_window=None,
        # In transformers, these override an architecture's own names, such as GPT-2's n_head.
        num_attention_heads=getattr(config, "heads", settings.values.get("num_attention_heads")),
        num_hidden_layers=config.layers,
    )


def read_task(settings: Settings) -> str | None:
    """Returns that of an encoder's head, if it has one."""
    architecture = str(next(iter(settings.get("architectures", list, [])), "Model"))
    if not architecture.endswith((*_BODIES, *_TASKS)):
        raise InputError(
            f"{files.CONFIG} describes a {architecture}, whose head is not supported. Supported: "
            "sequence, token and image classification, question answering, or no head."
        )
    return next((task for end, task in _TASKS.items() if architecture.endswith(end)), None)


def read_labels(settings: Settings) -> tuple[str, ...]:
    if (task := read_task(settings)) in (None, "answer"):
        return ("start", "end") if task else ()
    names = Settings(settings.get("id2label", dict, {}) or {"0": "LABEL_0", "1": "LABEL_1"})
    if names.values.keys() != set(map(str, range(len(names.values)))):
        raise InputError(f"{files.CONFIG} needs an id2label that counts from 0. Correct it.")
    return tuple(str(names.values[str(id)]) for id in range(len(names.values)))
