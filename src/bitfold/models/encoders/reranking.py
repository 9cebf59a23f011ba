"""Scores documents against a query with a cross-encoder, as sentence-transformers does."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bitfold.errors import InputError
from bitfold.models.base import Model
from bitfold.models.encoders.batching import run_batches
from bitfold.models.encoders.encoder import TextEncoder
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Tanh": np.tanh,
}


def is_reranker(model: Model) -> bool:
    is_text = isinstance(model, TextEncoder)
    return is_text and model.config.task == "classify" and len(model.config.labels) == 1


class Reranker:
    """Called on encoded pairs, it returns the score of each."""

    def __init__(self, model: Model) -> None:
        if not is_reranker(model):
            raise InputError(
                "This model is no reranker, which is a text encoder whose classification head has "
                "one label. Give one such as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        assert isinstance(model, TextEncoder)
        self.model, self._activation = model, _read_activation(model.side_files)

    def __call__(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        if not rows:
            return np.zeros(0, np.float32)
        return self._activation(run_batches(self.model, rows)[:, 0])


def _read_activation(side_files: Mapping[str, bytes]) -> Callable[[np.ndarray], np.ndarray]:
    """Looks where each version of sentence-transformers has stored it, the newest first."""
    config = Settings.parse(side_files, files.CONFIG)
    places = [
        (config.section("sentence_transformers", {}), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    saved = Settings.parse(side_files, files.SENTENCE_MODEL)
    if files.MODULES in side_files and saved.values.get("model_type") == "CrossEncoder":
        if len(files.parse_json(side_files[files.MODULES], files.MODULES, list)) > 1:
            raise InputError(f"{files.MODULES} lists steps after the head, which is not supported.")
        places.insert(0, (saved, "activation_fn"))
    for settings, key in places:
        if settings.has(key):
            module, _, name = (path := settings.get(key, str)).rpartition(".")
            if not module.startswith("torch.nn") or name not in _ACTIVATIONS:
                raise InputError(
                    f"{settings.file} has {key} = {path!r}, which is not supported. "
                    f"Supported: torch.nn's {', '.join(_ACTIVATIONS)}."
                )
            return _ACTIVATIONS[name]
    return _ACTIVATIONS["Sigmoid"]
