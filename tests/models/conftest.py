import pytest

from bitfold import models

from .checkpoints import folder, gpt2_folder, int4_folder, llama_folder  # noqa: F401
from .encoder_checkpoints import reranker_folder, resnet_folder, sentence_folder  # noqa: F401
from .encoder_decoder_checkpoints import t5_folder  # noqa: F401
from .speech_checkpoints import whisper, whisper_folder  # noqa: F401


@pytest.fixture(scope="session")
def lm(llama_folder):  # noqa: F811
    return models.load(llama_folder)


@pytest.fixture(scope="session")
def int4(int4_folder):  # noqa: F811
    return models.load(int4_folder)
