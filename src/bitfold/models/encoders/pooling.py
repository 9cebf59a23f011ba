"""The pooling that a sentence-transformers folder puts after a text encoder."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.protocol import TextEncoderFamily
from bitfold.models.inputs.texts import TextPreprocessor
from bitfold.models.inputs.tokenizer import Tokenizer, special_spellings
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

# sentence-transformers' pooling modes with their older flags, in the order that it joins them.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def with_pooling(config: TextEncoderFamily, side_files: Mapping[str, bytes]) -> TextEncoderFamily:
    """Adds the steps that a sentence-transformers folder puts after the network."""
    if files.MODULES not in side_files or config.labels:
        return config
    modules = files.parse_json(side_files[files.MODULES], files.MODULES, list)
    steps = [
        Settings(module if isinstance(module, dict) else {}, files.MODULES).get("type", str)
        for module in modules
    ]
    steps = [step.rpartition(".")[2] for step in steps]
    if steps[:2] != ["Transformer", "Pooling"] or steps[2:] not in ([], ["Normalize"]):
        raise InputError(
            f"{files.MODULES} lists {', '.join(steps)}. Only Transformer and Pooling, and then "
            "optionally Normalize, are supported."
        )
    Settings(modules[1], files.MODULES).require("path", files.POOLING.partition("/")[0])
    if files.POOLING not in side_files:
        raise FileNotFoundError(f"{files.MODULES} calls for {files.POOLING}. Restore the file.")
    pooling = Settings.parse(side_files, files.POOLING)
    flagged = [
        mode for mode, flag in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}", bool, False)
    ]
    modes = pooling.get("pooling_mode", (str, list), flagged or "mean")
    modes = [
        Settings({"pooling_mode": mode}, files.POOLING).choice("pooling_mode", _POOLINGS)
        for mode in ([modes] if isinstance(modes, str) else modes or [None])
    ]
    pools_prompt = pooling.get("include_prompt", bool, True)
    pooling.refuse_unknown("*embedding_dimension")
    usual = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
    Settings.parse(side_files, files.NORMALIZE).require_unread(**usual)

    model = Settings.parse(side_files, files.SENTENCE_MODEL)
    model.require("model_type", "SentenceTransformer")
    size = model.size("truncate_dim") if model.has("truncate_dim") else None
    skipped = 0 if pools_prompt else _prompt_length(Tokenizer(side_files), config.context)
    return dataclasses.replace(
        config,
        pooling=tuple(modes),
        normalized="Normalize" in steps,
        unpooled_tokens=skipped,
        embedding_size=size,
    )


def _prompt_length(tokenizer: Tokenizer, context: int) -> int:
    """Counts the default prompt's tokens, but for a last one that the folder names as special."""
    preprocess = TextPreprocessor.read(tokenizer, context)
    if not preprocess.prompt:
        return 0
    ids = preprocess.encode("", preprocess.max_tokens)[:, 0].tolist()
    named = list(tokenizer.named_tokens.values())
    settings = Settings.parse(tokenizer.files, files.TOKENIZER_CONFIG)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        named += settings.get(key, (list, dict), [])
    return len(ids) - any(special_spellings(tokenizer).get(id) in named for id in ids[-1:])


def pool(modes: tuple[str, ...], x: jax.Array, mask: jax.Array, skipped: int) -> jax.Array:
    """Reduces `[B, T, features]` over the tokens in `mask`, but for the first `skipped` of them.

    The modes' results are concatenated. A text with no token to pool gets zeros.
    """
    ranks = jnp.cumsum(mask, axis=1)[..., None]  # From 1, whichever side the padding is on.
    kept = mask[..., None] & (ranks > skipped)

    def reduce(mode: str) -> jax.Array:
        if mode in ("cls", "lasttoken"):
            index = jnp.argmax(kept if mode == "cls" else ranks, axis=1, keepdims=True)
            return jnp.take_along_axis(x, index, axis=1)[:, 0]
        if mode == "max":
            return jnp.max(x, axis=1, where=kept, initial=jnp.finfo(x.dtype).min)
        weights = jnp.where(kept, ranks if mode == "weightedmean" else 1, 0).astype(x.dtype)
        total = jnp.maximum(weights.sum(axis=1), 1)
        return (x * weights).sum(axis=1) / (jnp.sqrt(total) if "sqrt" in mode else total)

    return jnp.where(kept.any(axis=1), jnp.concatenate(list(map(reduce, modes)), axis=1), 0)
