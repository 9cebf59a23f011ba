"""The pooling that a sentence-transformers folder puts after a text encoder."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import positions_of
from bitfold.models.families.protocol import TextEncoderFamily
from bitfold.models.inputs.texts import default_prompt
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

# sentence-transformers' names for the ways of pooling, new and old, in the order it joins them.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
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
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.values.items() if on is True]
    flagged = [mode for mode, flag in _POOLINGS.items() if flag in flags]
    flagged += [flag for flag in flags if flag == "weightedmean_tokens"]
    modes = pooling.get("pooling_mode", (str, list), flagged)
    modes = [
        Settings({"pooling_mode": mode}, files.POOLING).choice("pooling_mode", _POOLINGS)
        for mode in ([modes] if isinstance(modes, str) else modes or [None])
    ]
    prompt, unpooled = default_prompt(side_files), 0
    if not pooling.get("include_prompt", bool, True) and prompt:
        if Settings.parse(side_files, files.SENTENCE_CONFIG).get("do_lower_case", bool, False):
            prompt = prompt.lower()
        unpooled = len(Tokenizer(side_files).encode(prompt)) - 1  # Without the closing token.
    pooling.warn_of_unknown("pooling_mode_* *embedding_dimension")

    model = Settings.parse(side_files, files.SENTENCE_MODEL)
    size = model.size("truncate_dim") if model.has("truncate_dim") else None
    model.warn_of_unknown(
        "__version__ default_prompt_name prompts similarity_fn_name",
        model_type="SentenceTransformer",
    )
    return dataclasses.replace(
        config,
        pooling=tuple(modes),
        normalized="Normalize" in steps,
        unpooled_tokens=unpooled,
        embedding_size=size,
    )


def pool(mode: str, x: jax.Array, mask: jax.Array, first: int) -> jax.Array:
    """Reduces `[B, T, features]` over the tokens in `mask`, which start at `first`."""
    if mode == "cls":
        return jnp.take(x, first, axis=1, mode="clip")
    if mode == "lasttoken":
        last = jnp.max(jnp.where(mask, positions_of(mask), 0), axis=1)
        return jnp.take_along_axis(x, last[:, None, None], axis=1)[:, 0]
    if mode == "max":
        return jnp.max(x, axis=1, where=mask[..., None], initial=jnp.finfo(x.dtype).min)
    count = jnp.maximum(mask.sum(axis=1, keepdims=True, dtype=x.dtype), 1)
    return x.sum(axis=1, where=mask[..., None]) / (count if mode == "mean" else jnp.sqrt(count))
