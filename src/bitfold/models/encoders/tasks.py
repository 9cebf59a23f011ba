"""What encoders are used for, on any number of inputs."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError, UsageError
from bitfold.formats.layout import next_power_of_two
from bitfold.models.base import Model
from bitfold.models.encoders import spans
from bitfold.models.encoders.batching import run_batches
from bitfold.models.encoders.decoder_states import DecoderStates
from bitfold.models.encoders.encoder import Encoder, ImageEncoder, TextEncoder
from bitfold.models.encoders.pooling import with_pooling
from bitfold.models.encoders.reranking import Reranker, is_reranker
from bitfold.models.encoders.spans import Span
from bitfold.models.inputs.texts import Text
from bitfold.models.language_model import LanguageModel, unwrap_decoder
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
    if isinstance(unwrapped(encoder), LanguageModel):
        lm = unwrap_decoder(encoder)
        states = with_pooling(DecoderStates.of(lm.config), lm.side_files)
        params = {name: lm.params[name] for name in states.shapes()}
        encoder = TextEncoder(states, params, lm.tokenizer)
    model = _unwrap(encoder)
    if model.labels:
        raise InputError(f"This model has a classification head. {_advice(model)}")
    if isinstance(model, TextEncoder) and not model.config.pooling:
        config = dataclasses.replace(model.config, pooling=("mean",))
        model = dataclasses.replace(model, config=config)
    return model


def classify(encoder: Model | Quantized, inputs: Iterable[Any]) -> list[str]:
    """Returns the likeliest label of each text, pair of texts, or image."""
    model = _unwrap(encoder)
    if len(model.labels) < 2 or model.config.task != "classify":
        raise InputError(
            f"This model has no labels to choose among for a whole input. {_advice(model)}"
        )
    return [model.labels[id] for id in _run_in_batches(model, inputs).argmax(axis=1)]


def rerank(model: Model | Quantized, query: str, documents: Iterable[str]) -> np.ndarray:
    """Returns a cross-encoder's score for each document, in their order. Higher is more relevant.

    A score is the sigmoid of the model's logit, unless its folder names another activation. A
    pair over the model's length limit is truncated, the longer text first, and a warning counts
    such pairs.
    """
    reranker = Reranker(_unwrap(model))
    is_list = isinstance(documents, Iterable) and not isinstance(documents, str | Mapping)
    texts = [query, *documents] if is_list else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UsageError("rerank takes a text as the query, and a list of texts as the documents.")
    return reranker(_encoded(reranker.model, [(query, document) for document in texts[1:]]))


def tag(model: Model | Quantized, texts: Iterable[str]) -> list[list[Span]]:
    """Returns the labelled spans of each text, such as its named entities.

    A word has the label of its first token. Neighbours with one label join, unless a prefix such as
    `B-` parts them, and the label `O` is left out. A long text is read in windows that overlap.
    """
    encoder = _with_task(model, "tag")
    if isinstance(texts, str):
        raise UsageError('tag takes a list of texts, such as ["Ada lives in London."].')
    return spans.tagged(encoder, list(texts))


def answer(model: Model | Quantized, question: str, text: str) -> Span:
    """Returns the span of `text`, of up to 30 tokens, that is likeliest to answer the question.

    A long text is read in windows that overlap. Without an answer, the score is usually low.
    """
    encoder = _with_task(model, "answer")
    if not (isinstance(question, str) and isinstance(text, str)):
        raise UsageError("answer takes a question and a text, both as strings.")
    return spans.answer(encoder, question, text)


def _with_task(model: Model | Quantized, task: str) -> TextEncoder:
    if not isinstance(encoder := _unwrap(model), TextEncoder) or encoder.config.task != task:
        raise InputError(f"This model has no head to {task} with. {_advice(encoder)}")
    return encoder


def _advice(model: Encoder) -> str:
    task = "rerank" if is_reranker(model) else model.config.task if model.labels else "embed"
    is_regression = task == "classify" and len(model.labels) == 1
    return "Call the model." if is_regression else f"Use {task}, or call the model."


def _encoded(model: TextEncoder, texts: Sequence[Text]) -> list[np.ndarray]:
    rows, cut = model.preprocess.encode_all(texts)
    if cut:
        warn(f"{model.preprocess.describe_cut(cut, len(texts))} Split them to use all of each.")
    return rows


def _unwrap(encoder: Model | Quantized) -> Encoder:
    model = unwrapped(encoder)
    if not isinstance(model, Encoder):
        raise UsageError(f"Expected a text or image encoder, not {type(model).__name__}.")
    return model


def _run_in_batches(model: Encoder, inputs: Iterable[Any]) -> np.ndarray:
    if isinstance(inputs, str | os.PathLike) or not (inputs := list(inputs)):
        raise UsageError("Expected a list of one or more texts or images.")
    if isinstance(model, TextEncoder):
        return run_batches(model, _encoded(model, inputs))
    assert isinstance(model, ImageEncoder)
    preprocess, results = model.preprocess, []
    for start in range(0, len(inputs), _IMAGES_AT_ONCE):
        pixels = preprocess(inputs[start : start + _IMAGES_AT_ONCE])
        rows = next_power_of_two(len(pixels))  # Few shapes are compiled.
        results.append(np.asarray(model(np.resize(pixels, (rows, *pixels.shape[1:])))))
    return np.concatenate(results)[: len(inputs)]
