"""Whisper computes and decodes as in transformers."""

import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import bitfold
from bitfold import models
from bitfold.errors import InputError
from bitfold.models.compress.recipes import default_budget
from bitfold.models.inputs.spectrograms import LogMel
from bitfold.models.speech import tokens as special
from bitfold.models.speech.transcription import SLOTS, Transcriber
from bitfold.ops.sampling import Rows

from ..checkpoints import edit_json
from ..speech_checkpoints import (
    DE,
    END,
    GENERATION,
    NO_TIMESTAMPS,
    RATE,
    START,
    TRANSLATE,
    VOCABULARY,
    ZERO,
    speech,
    write_sound,
)


def original(folder):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    return model, lambda x: extractor(x, sampling_rate=RATE, return_tensors="pt").input_features


def decoded(model, sounds, slots=1, **options):
    transcriber = Transcriber(model, **options)
    jobs = [transcriber.job(sound, 0) for sound in sounds]
    list(transcriber.engine(slots).run(jobs))
    return [job.ids for job in jobs]


@pytest.mark.parametrize("samples", [1, 7000, RATE - 500, RATE - 100, RATE])
@pytest.mark.parametrize("mels", [20, 128])
def test_the_features_are_transformers(samples, mels):
    extractor, x = transformers.WhisperFeatureExtractor(mels, chunk_length=1), speech(1)[:samples]
    expected = extractor(x, sampling_rate=RATE).input_features[0].T
    np.testing.assert_allclose(LogMel(100, mels)(x), expected, atol=2e-4)


@pytest.mark.parametrize(
    "name", [None, pytest.param("openai/whisper-tiny", marks=pytest.mark.slow)]
)
def test_logits_and_greedy_tokens_are_transformers(whisper_folder, name):
    model, (theirs, features_of) = (
        models.load(name or whisper_folder),
        original(name or whisper_folder),
    )
    sounds = [speech(5 if name else 0.8, seed) for seed in range(2)]
    features, ids = features_of(sounds), np.array([[START, 5, 9, 200], [START, 7, 7, 3]])
    with torch.no_grad():
        expected = theirs(features, decoder_input_ids=torch.tensor(ids)).logits
    np.testing.assert_allclose(model(ids, features.numpy().swapaxes(1, 2)), expected, atol=1e-3)

    settings = {}, {"language": "de", "task": "translate"}
    for options, timestamps in zip(settings, (False, True), strict=True):
        for sound, ids in zip(
            sounds, decoded(model, sounds, timestamps=timestamps, **options), strict=True
        ):
            expected = theirs.generate(
                features_of(sound),
                return_timestamps=timestamps,
                force_unique_generate_call=True,
                max_new_tokens=30,
                **options,
            )[0, 1:].tolist()
            assert [*ids, theirs.config.eos_token_id][: len(expected)] == expected


def test_the_rules_of_timestamps_are_transformers(whisper):
    rng, count, start = np.random.default_rng(0), 400, 3
    is_stamp = rng.random((count, 12)) < 0.5
    stamps = np.sort(rng.integers(ZERO, VOCABULARY, is_stamp.shape), axis=1)
    history = np.where(is_stamp, stamps, rng.integers(END, size=is_stamp.shape)).astype(np.int32)
    history[:, start], lengths = ZERO, rng.integers(start + 1, 13, count, dtype=np.int32)
    logits = (3 * rng.normal(size=(count, VOCABULARY))).astype(np.float32)
    logits[:, ZERO:] += rng.normal(size=(count, 1))
    allowed = np.full((count, -(-VOCABULARY // 32)), 2**32 - 1, np.uint32)
    rows = Rows(None, None, np.arange(count), lengths, np.ones(count, np.int32), None, allowed)
    words = jax.jit(lambda rules: rules(logits, rows, history))(special.Tokens.of(whisper).rules())
    bits = np.unpackbits(np.asarray(words).view(np.uint8), axis=1, bitorder="little")

    config = transformers.GenerationConfig(**GENERATION)
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=start)
    logits[:, GENERATION["suppress_tokens"]] = -np.inf
    for own, row, length, scores in zip(bits, history, lengths, logits, strict=True):
        expected = theirs(torch.tensor(row[None, :length]), torch.tensor(scores[None]))[0]
        np.testing.assert_array_equal(own[:VOCABULARY], expected.isfinite())


def test_a_window_has_the_same_tokens_among_others(whisper):
    sounds = [speech(0.3 + 0.07 * seed, seed) for seed in range(SLOTS + 2)]
    alone = decoded(whisper, sounds)
    assert decoded(whisper, sounds, SLOTS) == alone and len(set(map(tuple, alone))) > 2


def test_the_folders_own_language_and_task_are_followed(whisper_folder, tmp_path):
    folder = shutil.copytree(whisper_folder, tmp_path / "tuned")
    for changes in (
        {"forced_decoder_ids": [[1, DE], [2, TRANSLATE]]},
        {"forced_decoder_ids": None, "language": "German", "task": "translate"},
    ):
        edit_json(folder / "generation_config.json", **changes)
        assert decoded(models.load(folder), [speech(1)])[0][:2] == [DE, TRANSLATE]

    edit_json(folder / "generation_config.json", ["language", "task"], is_multilingual=False)
    english = models.load(folder)
    assert decoded(english, [speech(1)], timestamps=False)[0][0] == NO_TIMESTAMPS
    assert models.transcribe(english, speech(1)).language == "en"
    with pytest.raises(InputError, match=r"no language 'de'\. Use en"):
        models.transcribe(english, speech(1), "de")
    with pytest.raises(InputError, match="tasks are transcribe, not 'translate'"):
        models.transcribe(english, speech(1), task="translate")


def test_languages_have_transformers_names():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert special._CODES == TO_LANGUAGE_CODE


@pytest.mark.parametrize(
    "recipe",
    ["int8", "recordings", pytest.param("invented speech", marks=pytest.mark.slow)],
)
def test_a_quantized_model_is_close_and_is_saved(whisper, whisper_folder, recipe, tmp_path):
    write_sound(tmp_path / "sound.flac", speech(3))
    format = "int8" if recipe == "int8" else bitfold.Budget(8)
    calibration = tmp_path if recipe == "recordings" else None
    models.save(tmp_path / "q", models.quantize(whisper_folder, format, calibration=calibration))
    packed, inputs = (
        models.load(tmp_path / "q"),
        ([[START, 5, 9]], LogMel(100, 20)(speech(1, 99))[None]),
    )
    error = np.linalg.norm(packed(*inputs) - whisper(*inputs)) / np.linalg.norm(whisper(*inputs))
    assert 0 < error < 0.15 and packed.weight_bytes < 0.4 * whisper.weight_bytes
    assert not [w.path for w in bitfold.report(packed).weights if "dequantized" in w.note]
    assert models.transcribe(packed, speech(1)).segments


@pytest.mark.devices
def test_a_sharded_model_transcribes_alike(whisper):
    sharded = models.shard(whisper, jax.make_mesh((2,), ("model",)))
    assert models.transcribe(sharded, speech(2)) == models.transcribe(whisper, speech(2))


def test_what_needs_a_decoder_alone_says_so(whisper, whisper_folder, llama_folder, tmp_path):
    for call in (
        lambda: models.generate(whisper, "Hello"),
        lambda: models.evaluate(whisper, "Hello"),
        lambda: models.embed(whisper, ["Hello"]),
        lambda: models.export_gguf(tmp_path / "file.gguf", whisper_folder),
    ):
        with pytest.raises(InputError, match="with transcribe"):
            call()
    with pytest.raises(InputError, match=r"needs a speech model.*not llama"):
        models.transcribe(models.load(llama_folder), speech(1))
    with pytest.raises(InputError, match=r"floats \[batch, 100, 20\]"):
        whisper([[START]], np.zeros((1, 20, 100), np.float32))


def test_speech_gets_more_bits_by_default(whisper, llama_folder):
    assert default_budget(whisper) == bitfold.Budget(5.5)
    assert default_budget(models.load(llama_folder)) == bitfold.Budget(4.7)
