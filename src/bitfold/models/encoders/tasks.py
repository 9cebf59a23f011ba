"""Embeds or classifies any number of texts or images."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from bitfold.errors import InputError, UsageError
from bitfold.models.base import Model
from bitfold.models.encoders.decoder_states import DecoderStates
from bitfold.models.encoders.encoder import Encoder, TextEncoder
from bitfold.models.encoders.pooling import with_pooling
from bitfold.models.language_model import LanguageModel
from bitfold.transform import Quantized
from bitfold.transform.wrappers.quantized import unwrapped

_TEXTS_AT_ONCE, _IMAGES_AT_ONCE = 32, 4


def embed(encoder: Model | Quantized, inputs: Iterable[Any]) -> np.ndarray:
    """Returns a vector for each text or image, as `[inputs, features]`.

    A text's states are pooled and normalized as its sentence-transformers folder says, and
    otherwise averaged. A language model gives its last token's instead.
    """
    if isinstance(lm := unwrapped(encoder), LanguageModel):
        states = with_pooling(DecoderStates.of(lm.config), lm.side_files)
        encoder = TextEncoder(
            states, {name: lm.params[name] for name in states.shapes()}, lm.tokenizer
        )
    model = _unwrap(encoder)
    if model.labels:
        raise InputError("This model has a classification head. Use classify, or call the model.")
    if isinstance(model, TextEncoder) and not model.config.pooling:
        config = dataclasses.replace(model.config, pooling=("mean",))
        model = dataclasses.replace(model, config=config)
    return _run_in_batches(model, inputs)


def classify(encoder: Model | Quantized, inputs: Iterable[Any]) -> list[str]:
    """Returns the likeliest label of each text, pair of texts, or image."""
    model = _unwrap(encoder)
    if len(model.labels) < 2:
        raise InputError("This model has no labels to choose among. Use embed, or call the model.")
    return [model.labels[id] for id in _run_in_batches(model, inputs).argmax(axis=1)]


def _unwrap(encoder: Model | Quantized) -> Encoder:
    model = unwrapped(encoder)
    if not isinstance(model, Encoder):
        raise UsageError(f"Expected a text or image encoder, not {type(model).__name__}.")
    return model


def _run_in_batches(model: Encoder, inputs: Iterable[Any]) -> np.ndarray:
    if isinstance(inputs, str | os.PathLike) or not (inputs := list(inputs)):
        raise UsageError("Expected a list of one or more texts or images.")
    is_text, preprocess = isinstance(model, TextEncoder), model.preprocess
    size = _TEXTS_AT_ONCE if is_text else _IMAGES_AT_ONCE
    # Texts of like length share a batch, so that little of it is padding.
    order = np.argsort([len(str(item)) if is_text else 0 for item in inputs], kind="stable")
    results = []
    for start in range(0, len(order), size):
        chosen = order[start : start + size]
        rows = np.resize(chosen, 1 << (len(chosen) - 1).bit_length())  # Few shapes are compiled.
        batch = preprocess([inputs[row] for row in rows])
        results.append(np.asarray(model(*batch) if is_text else model(batch))[: len(chosen)])
    return np.concatenate(results)[np.argsort(order)]
