"""A tiny random Whisper whose window is one second, and sound files to give it."""

import json

import numpy as np
import pytest
import tokenizers

from bitfold import models
from bitfold.models.speech.calibration import babble

from .checkpoints import TEXT

RATE = 16_000
MARKS = "endoftext startoftranscript en de ja translate transcribe startoflm startofprev nospeech"
WORDS = 290
END, START, EN, DE, JA, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH = range(WORDS, WORDS + 10)
NO_TIMESTAMPS, ZERO, VOCABULARY = WORDS + 10, WORDS + 11, WORDS + 11 + 51
GENERATION = {
    "begin_suppress_tokens": [220, END],
    "decoder_start_token_id": START,
    "eos_token_id": END,
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": EN, "<|de|>": DE, "<|ja|>": JA},
    "max_initial_timestamp_index": 5,
    "max_length": 40,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "pad_token_id": END,
    "suppress_tokens": [*range(1, 200, 3), START, *range(TRANSLATE, NO_TIMESTAMPS)],
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
}


def write_whisper(folder):
    import torch
    import transformers

    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), END),
        vocab_size=VOCABULARY,
        d_model=64,
        num_mel_bins=20,
        max_source_positions=50,
        max_target_positions=40,
        decoder_start_token_id=START,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], WORDS, show_progress=False)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in [*MARKS.split(), "notimestamps"]])
    tokenizer.add_tokens([f"<|{tick / 50:.2f}|>" for tick in range(51)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    return folder


def speech(seconds, seed=0):
    return babble(int(seconds * RATE), seed)


def write_sound(path, samples, rate=RATE, codec=None):
    """`samples` are `[n]` or `[n, 2]`."""
    import av

    layout = "mono" if samples.ndim == 1 else "stereo"
    codecs = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3", ".m4a": "aac", ".ogg": "libopus"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec or codecs[path.suffix], rate, layout=layout)
        for start in range(0, len(samples), 1000):
            piece = samples[start : start + 1000].astype(np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(piece, "flt", layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def whisper(whisper_folder):
    return models.load(whisper_folder)
