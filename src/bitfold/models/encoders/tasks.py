"""Embeds or classifies any number of texts or images."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError, UsageError
from bitfold.formats.layout import next_power_of_two
from bitfold.models.base import Model
from bitfold.models.encoders.decoder_states import DecoderStates
from bitfold.models.encoders.encoder import Encoder, ImageEncoder, TextEncoder
from bitfold.models.encoders.pooling import with_pooling
from bitfold.models.inputs.texts import Text
from bitfold.models.language_model import LanguageModel
from bitfold.transform.wrappers.quantized import Quantized, unwrapped

_IMAGES_AT_ONCE = 4


def embed(encoder: Model | Quantized, inputs: Iterable[Any]) -> np.ndarray:
    """Returns a vector for each text or image, as `[inputs, features]`.

    A text's states are pooled and normalized as its sentence-transformers folder says, and
    otherwise averaged. A language model gives its last token's instead. Texts over the model's
    length limit are truncated, and a warning counts them.
    """
    return _run_in_batches(as_embedder(encoder), inputs)


def as_embedder(encoder: Model | Quantized) -> Encoder:
    """Returns an encoder whose call gives one vector for each input."""
    if isinstance(lm := unwrapped(encoder), LanguageModel):
        states = with_pooling(DecoderStates.of(lm.config), lm.side_files)
        params = {name: lm.params[name] for name in states.shapes()}
        encoder = TextEncoder(states, params, lm.tokenizer)
    model = _unwrap(encoder)
    if model.labels:
        raise InputError("This model has a classification head. Use classify, or call the model.")
    if isinstance(model, TextEncoder) and not model.config.pooling:
        config = dataclasses.replace(model.config, pooling=("mean",))
        model = dataclasses.replace(model, config=config)
    return model


def classify(encoder: Model | Quantized, inputs: Iterable[Any]) -> list[str]:
    """Returns the likeliest label of each text, pair of texts, or image."""
    model = _unwrap(encoder)
    if len(model.labels) < 2:
        raise InputError("This model has no labels to choose among. Use embed, or call the model.")
    return [model.labels[id] for id in _run_in_batches(model, inputs).argmax(axis=1)]


def run_on_texts(model: TextEncoder, texts: Sequence[Text]) -> tuple[np.ndarray, int]:
    """Returns the model's output for each text, in order, and how many texts were truncated."""
    preprocess, order, results = model.preprocess, [], []
    rows, cut = preprocess.encode_all(texts)
    for indices, tokens in preprocess.batches(rows):
        order += indices
        results.append(np.asarray(model(*tokens))[: len(indices)])
    return np.concatenate(results)[np.argsort(order)], cut


def _unwrap(encoder: Model | Quantized) -> Encoder:
    model = unwrapped(encoder)
    if not isinstance(model, Encoder):
        raise UsageError(f"Expected a text or image encoder, not {type(model).__name__}.")
    return model


def _run_in_batches(model: Encoder, inputs: Iterable[Any]) -> np.ndarray:
    if isinstance(inputs, str | os.PathLike) or not (inputs := list(inputs)):
        raise UsageError("Expected a list of one or more texts or images.")
    if isinstance(model, TextEncoder):
        outputs, cut = run_on_texts(model, inputs)
        if cut:
            warn(
                f"{model.preprocess.describe_cut(cut, len(inputs))} Split them to use all of each."
            )
        return outputs
    assert isinstance(model, ImageEncoder)
    preprocess, results = model.preprocess, []
    for start in range(0, len(inputs), _IMAGES_AT_ONCE):
        pixels = preprocess(inputs[start : start + _IMAGES_AT_ONCE])
        rows = next_power_of_two(len(pixels))  # Few shapes are compiled.
        results.append(np.asarray(model(np.resize(pixels, (rows, *pixels.shape[1:])))))
    return np.concatenate(results)[: len(inputs)]
