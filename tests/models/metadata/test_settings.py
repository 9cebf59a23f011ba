"""A setting is applied as its owner applies it, or it is named."""

import json
import shutil

import numpy as np
import pytest

from bitfold import models

from ..checkpoints import edit_json, random_ids, reference_logits, write_checkpoint
from ..encoder_checkpoints import add_pooling, random_images, write_encoder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LONG = "The cat sat under the tree, a dog ran on the mat. " * 3


@pytest.fixture
def sentences(sentence_folder, tmp_path):
    return shutil.copytree(sentence_folder, tmp_path / "sentences")


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_every_key_that_transformers_writes_is_known(family, tmp_path):
    import transformers

    write_checkpoint(tmp_path, family)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert models.load(tmp_path).config.family == family


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"logit_softcapping": 30.0}),
        ("config.json", {"rope_interleaved": True}),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}),
        ("generation_config.json", {"repetition_penalty": 1.1}),
        ("tokenizer_config.json", {"fix_spacing": True}),
    ],
)
def test_an_unknown_key_of_a_language_model_is_named(folder, file, settings):
    edit_json(folder / file, **settings)
    with pytest.warns(UserWarning, match=f"{file} has {next(iter(settings))}"):
        models.stream(models.load(folder), "cat")


def test_an_unknown_key_of_rope_is_named(folder):
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 1e4, "mrope_section": [2]})
    with pytest.warns(UserWarning, match="mrope_section"):
        models.load(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 8},
        {"attention_chunk_size": 8},
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
    ],
)
def test_a_key_that_only_transformers_would_apply_is_refused(folder, settings):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(ValueError, match=f"has {next(iter(settings))} = "):
        models.load(folder)


def test_a_window_as_long_as_the_context_changes_nothing(folder, lm):
    edit_json(folder / "config.json", sliding_window=lm.config.context)
    assert models.load(folder).config == lm.config


def test_an_alias_that_contradicts_gpt2s_own_key_is_refused(gpt2_folder, tmp_path):
    copy = shutil.copytree(gpt2_folder, tmp_path / "copy")
    edit_json(copy / "config.json", num_attention_heads=4)
    assert models.load(copy).config.heads == 4
    edit_json(copy / "config.json", num_attention_heads=2)
    with pytest.raises(ValueError, match="num_attention_heads = 2"):
        models.load(copy)


@pytest.mark.parametrize("file", ["config.json", "config_sentence_transformers.json"])
def test_an_unknown_key_of_a_text_encoder_is_named(sentences, file):
    (sentences / "config_sentence_transformers.json").write_text("{}")
    edit_json(sentences / file, whitening=True)
    with pytest.warns(UserWarning, match=f"{file} has whitening"):
        models.load(sentences).preprocess(["a"])


def test_an_unknown_step_of_an_image_processor_is_named(resnet_folder, tmp_path):
    copy = shutil.copytree(resnet_folder, tmp_path / "copy")
    edit_json(copy / "preprocessor_config.json", do_flip_channel_order=True)
    with pytest.warns(UserWarning, match="do_flip_channel_order"):
        models.load(copy).preprocess(random_images((30, 30)))


def test_attention_of_the_other_direction_is_refused(folder, sentences):
    for model, is_causal in ((folder, False), (sentences, True)):
        edit_json(model / "config.json", is_causal=is_causal)
        with pytest.raises(ValueError, match="is_causal"):
            models.load(model)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_the_original_context_at_the_top_level_wins_as_in_transformers(folder, rope):
    rope = rope | {"rope_theta": 1e4, "original_max_position_embeddings": 512}
    edit_json(folder / "config.json", rope_parameters=rope, original_max_position_embeddings=32)
    ids = random_ids(1, 37)
    np.testing.assert_allclose(models.load(folder)(ids), reference_logits(folder, ids), atol=3e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_sentence_folder_has_its_length_prompt_and_size(tmp_path, include_prompt):
    import torch
    import transformers

    network = write_encoder(tmp_path / "a", "bert")
    add_pooling(tmp_path / "a", pooling_mode="mean", include_prompt=include_prompt)
    settings = {
        "sentence_bert_config.json": {"do_lower_case": True},
        "tokenizer_config.json": {"model_max_length": 16, "do_lower_case": False},
        "config_sentence_transformers.json": {
            "prompts": {"query": "Cat, "},
            "default_prompt_name": "query",
            "truncate_dim": 20,
        },
    }
    for name, values in settings.items():
        (tmp_path / "a" / name).write_text(json.dumps(values))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    tokens = tokenizer(f"cat, {LONG.lower()}", truncation=True, return_tensors="pt")
    states = network(**tokens).last_hidden_state[0, 0 if include_prompt else 3 :]
    expected = torch.nn.functional.normalize(states.mean(0), dim=0)[None, :20]
    models.save(tmp_path / "b", models.quantize(tmp_path / "a", "int8"))
    for name, tolerance in ("a", 1e-5), ("b", 0.01):
        with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
            vectors = models.embed(models.load(tmp_path / name), [LONG])
        np.testing.assert_allclose(vectors, expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mean", "cls", "max"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_embeddings_are_those_of_sentence_transformers(tmp_path, mode, include_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    write_encoder(tmp_path / "bert", "bert")
    (tmp_path / "bert/tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    steps = [
        modules.Transformer(str(tmp_path / "bert"), max_seq_length=16, do_lower_case=True),
        modules.Pooling(48, mode, include_prompt=include_prompt),
        modules.Normalize(),
    ]
    prompt = {"prompts": {"query": "cat, "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, truncate_dim=20, **prompt).save(str(tmp_path / "saved"))
    texts = [LONG, "Cat", "a dog"]
    expected = SentenceTransformer(str(tmp_path / "saved")).encode(texts)
    with pytest.warns(UserWarning, match="1 of 3 texts were cut"):
        vectors = models.embed(models.load(tmp_path / "saved"), texts)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
