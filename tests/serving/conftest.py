from ..models.checkpoints import folder, int4_folder, llama_folder  # noqa: F401
from ..models.encoder_checkpoints import reranker_folder, sentence_folder  # noqa: F401
from ..models.encoder_decoder_checkpoints import t5_folder  # noqa: F401
from ..models.speech_checkpoints import whisper, whisper_folder  # noqa: F401
