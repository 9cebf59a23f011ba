"""A model as a server offers it: with a service for each kind of request that it can answer."""

import time
from collections.abc import Callable
from typing import Any

from bitfold import models
from bitfold.errors import InputError
from bitfold.models.encoders.reranking import is_reranker
from bitfold.models.metadata import files
from bitfold.models.speech.transcription import is_speech_model, listener
from bitfold.serving.encoder_services import EmbeddingService, RerankService
from bitfold.serving.speech_service import SpeechService
from bitfold.serving.text_service import TextService

Service = TextService | EmbeddingService | RerankService | SpeechService


def generates_text(model: models.Model) -> bool:
    return isinstance(model, models.LanguageModel) and not is_speech_model(model)


class ServedModel:
    """`slots`, `memory` and `defaults` concern only a language model."""

    def __init__(
        self,
        name: str,
        model: models.Model,
        slots: int,
        queue: int,
        memory: float,
        defaults: dict[str, Any],
    ) -> None:
        self.name, self._created = name, int(time.time())
        self.services: list[Service] = []
        if is_speech_model(model):
            self.services.append(SpeechService(listener(model), queue))
        elif isinstance(model, models.LanguageModel):
            if files.MODULES in model.side_files:
                self.services.append(EmbeddingService(model, queue))
            self.services.append(TextService(model, slots, queue, memory, defaults))
        elif not isinstance(model, models.TextEncoder):
            raise InputError(
                f"{name} is an image model. Only those of text or speech can be served."
            )
        elif is_reranker(model):
            self.services.append(RerankService(model, queue))
        elif not model.labels:
            self.services.append(EmbeddingService(model, queue))
        else:
            raise InputError(
                f"{name} is a classifier. Only models that generate, embed or rerank can be served."
            )
        self.context = self.services[-1].context

    def service(self, kind: type[Service]) -> Any:
        """Returns its service of this kind, or None."""
        return next((each for each in self.services if isinstance(each, kind)), None)

    def warm_ups(self) -> list[Callable[[], object]]:
        return [call for service in self.services for call in service.warm_ups()]

    def describe(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "bitfold"}
