import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import bitfold
from bitfold import models
from bitfold._compat.partitioning import on_one_device
from bitfold.models.checkpoint.hub import locate
from bitfold.models.encoders import encoder
from bitfold.models.inputs.samples import invent_images
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import current

from ..checkpoints import edit_json, edit_tensors, write_checkpoint
from ..encoder_checkpoints import add_pooling, random_images, write_encoder

TEXTS = ["The Cat sat on the mat, under a tree.", "dog", "Café 日本 " + "the cat ran. " * 20]
# Padding at the end, at the start and nowhere.
MASK = np.array([[1] * 4 + [0] * 7, [0] * 2 + [1] * 9, [1] * 11])
IDS, SEGMENTS = (np.random.default_rng(0).integers(0, high, MASK.shape) for high in (60, 2))


def run(reference, *args, **kwargs):
    import torch

    return reference(*map(torch.tensor, args), **jax.tree.map(torch.tensor, kwargs))


def dequantized(model):
    packed = {name: w for name, w in model.params.items() if isinstance(w, bitfold.QArray)}
    floats = {name: w.dequantize(np.float32) for name, w in packed.items()}
    return dataclasses.replace(model, params=model.params | floats)


@pytest.fixture
def folder(sentence_folder, tmp_path):
    return shutil.copytree(sentence_folder, tmp_path / "model")


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_text_states_agree_with_transformers_and_are_zero_on_padding(family, tmp_path):
    reference = write_encoder(tmp_path, family)
    segments = {"token_type_ids": SEGMENTS} if family == "bert" else {}
    expected = run(reference, IDS, attention_mask=MASK, **segments).last_hidden_state.numpy()
    encoder = models.load(tmp_path)
    states = encoder(IDS, MASK, SEGMENTS)
    np.testing.assert_allclose(states, expected * MASK[..., None], atol=1e-4)
    np.testing.assert_array_equal(encoder(np.where(MASK, IDS, -7), MASK, SEGMENTS), states)
    assert not encoder.gives_logits


RECENT = [
    ("roberta", {}),
    ("xlm-roberta", {"pad_token_id": 3}),
    ("mpnet", {}),
    ("modernbert", {}),
    (
        "modernbert",
        dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
        | {"classifier_pooling": "mean"},
    ),
]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("family", "settings"), RECENT)
def test_long_texts_agree_with_transformers_and_survive_packing(family, settings, tmp_path):
    reference = write_encoder(tmp_path, family, max_position_embeddings=144, **settings)
    mask = np.arange(140) < np.c_[[140, 17]]
    mask[1, :3] = False
    ids = np.random.default_rng(0).integers(4, 60, mask.shape)
    ids = np.where(mask, ids, reference.config.pad_token_id)
    expected = (
        run(reference, ids, attention_mask=mask * 1).last_hidden_state.numpy() * mask[..., None]
    )
    np.testing.assert_allclose(models.load(tmp_path)(ids, mask), expected, atol=1e-4)
    if not settings:
        models.save(tmp_path / "small", models.quantize(tmp_path, "int8"))
        np.testing.assert_allclose(models.load(tmp_path / "small")(ids, mask), expected, atol=0.15)


@pytest.mark.parametrize("has_head", [True, False])
def test_a_decoder_embeds_by_its_last_token(has_head, tmp_path):
    import transformers

    write_checkpoint(tmp_path, "qwen3", head_dim=16)
    body = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    if not has_head:
        body.save_pretrained(tmp_path)
        add_pooling(tmp_path, pooling_mode_lasttoken=True)
    model, texts = models.load(tmp_path), ["the cat sat on the mat", "a dog"]
    states = [run(body, [model.tokenizer.encode(text)]).last_hidden_state[0, -1] for text in texts]
    expected = [state if has_head else state / state.norm() for state in states]
    np.testing.assert_allclose(models.embed(model, texts), np.stack(expected), atol=1e-4)
    models.save(tmp_path / "small", models.quantize(tmp_path, "int8"))
    small = models.load(tmp_path / "small")
    assert isinstance(small, models.LanguageModel if has_head else models.TextEncoder)
    np.testing.assert_allclose(models.embed(small, texts), np.stack(expected), atol=0.15)
    if not has_head:  # Padding may come first.
        ids, mask, _ = model.preprocess(texts)
        np.testing.assert_allclose(
            model(np.roll(ids, 3, 1), np.roll(mask, 3, 1)), np.stack(expected), atol=1e-4
        )


@pytest.mark.parametrize(("family", "settings"), [("bert", {}), ("distilbert", {}), *RECENT[::2]])
def test_text_logits_agree_with_transformers(family, settings, tmp_path):
    reference = write_encoder(tmp_path, family, "AutoModelForSequenceClassification", **settings)
    encoder, mask = models.load(tmp_path), -np.sort(-MASK)
    expected = run(reference, IDS, attention_mask=mask).logits
    np.testing.assert_allclose(encoder(IDS, mask), expected, atol=1e-4)
    assert not encoder(IDS, 0 * mask).any()
    assert encoder.gives_logits
    assert encoder.labels == ("no", "maybe", "yes")


def test_a_pretraining_checkpoint_with_old_names_loads_as_its_body(tmp_path):
    def as_first_released(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old] = tensors.pop(name)

    reference = write_encoder(tmp_path, "bert", "AutoModelForMaskedLM")
    edit_tensors(tmp_path, as_first_released)
    encoder = models.load(tmp_path)
    ids, mask, _ = encoder.preprocess(TEXTS[:1])
    expected = run(reference.bert, ids[mask][None]).last_hidden_state.mean(1)
    np.testing.assert_allclose(models.embed(encoder, TEXTS[:1]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("vit", True, {}),
        ("vit", False, {"qkv_bias": False}),
        ("resnet", True, {}),
        ("resnet", True, {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}),
        ("resnet", False, {"layer_type": "basic", "embedding_size": 32}),
    ],
)
def test_image_encoders_agree_with_transformers(family, head, settings, tmp_path):
    auto = "AutoModelForImageClassification" if head else "AutoModel"
    reference = write_encoder(tmp_path, family, auto, **settings)
    pixels = np.random.default_rng(0).standard_normal((2, 24, 32, 3), np.float32)
    outputs = run(reference, pixels.transpose(0, 3, 1, 2))
    if head:
        expected = outputs.logits
    else:
        states = outputs.last_hidden_state
        expected = states[:, 0] if family == "vit" else states.mean((2, 3))
    np.testing.assert_allclose(models.load(tmp_path)(pixels), expected, atol=1e-4, rtol=1e-4)


def test_pooling_follows_the_folder(folder):
    flags = "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"
    add_pooling(folder, ["Pooling"], **{f"pooling_mode_{flag}": True for flag in flags})
    joined = models.load(folder)(IDS, MASK)
    add_pooling(folder, pooling_mode="max")
    normalized = models.load(folder)(IDS, MASK)
    (folder / "modules.json").unlink()
    states = np.asarray(models.load(folder)(IDS, MASK))
    total, count = states.sum(1), MASK.sum(1, keepdims=True)
    most = np.where(MASK[..., None], states, -np.inf).max(1)
    first, ranks = states[[0, 1, 2], MASK.argmax(1)], (MASK.cumsum(1) * MASK)[..., None]
    weighted = (states * ranks).sum(1) / ranks.sum(1)
    expected = np.hstack([first, most, total / count, total / count**0.5, weighted])
    np.testing.assert_allclose(joined, expected, atol=1e-5)
    np.testing.assert_allclose(normalized, most / np.linalg.norm(most, axis=1)[:, None], atol=1e-5)


@pytest.mark.parametrize("lowercase", [True, False])
def test_texts_and_pairs_are_tokenized_as_by_transformers(folder, lowercase):
    import transformers

    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lowercase}))
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    from_pieces = models.load(folder)
    reference.save_pretrained(folder)
    for each in (from_pieces, models.load(folder)):
        for texts in (TEXTS, [(TEXTS[1], TEXTS[2]), (TEXTS[0], "")]):
            expected = reference(texts, padding=True, truncation=True, max_length=24)
            names = "input_ids", "attention_mask", "token_type_ids"
            np.testing.assert_array_equal(each.preprocess(texts), [expected[n] for n in names])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 20}),
        ("ViT", {"size": {"height": 20, "width": 28}, "do_normalize": False}),
        ("DeiT", {"size": 20, "crop_size": 17, "do_rescale": False}),
        ("ConvNext", {"size": 21, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1]}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "resample": 2}),
    ],
)
def test_images_become_the_pixels_that_transformers_makes(resnet_folder, tmp_path, kind, settings):
    import transformers

    folder = shutil.copytree(resnet_folder, tmp_path / "model")
    named = settings | {"feature_extractor_type": f"{kind}FeatureExtractor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(named))
    arrays = random_images((31, 50), (45, 33), (9, 9))
    images = [Image.fromarray(array) for array in arrays]
    images[2] = images[2].convert("L")
    images[2].save(tmp_path / "grey.png")
    reference = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    expected = np.array(reference([image.convert("RGB") for image in images])["pixel_values"])
    pixels = models.load(folder).preprocess([arrays[0], images[1], tmp_path / "grey.png"])
    np.testing.assert_allclose(pixels, expected.transpose(0, 2, 3, 1), atol=1e-5)


@pytest.mark.slow
def test_classify_keeps_the_order_of_images(resnet_folder):
    encoder, images = models.load(resnet_folder), random_images(*[(30, 40)] * 7)
    best = encoder(encoder.preprocess(images)).argmax(1)
    assert models.classify(encoder, images) == [encoder.labels[id] for id in best]


@pytest.mark.filterwarnings("error::UserWarning")  # Such as a weight that misses its kernel.
@pytest.mark.parametrize("family", ["distilbert", "vit", "resnet"])
def test_a_quantized_encoder_computes_its_dequantized_weights_and_reloads(family, tmp_path):
    task = "Sequence" if family == "distilbert" else "Image"
    auto = f"AutoModelFor{task}Classification"
    shape = {"hidden_sizes": [64], "depths": [1]} if family == "resnet" else {}
    reference = write_encoder(tmp_path / "float", family, auto, **shape)
    reference.bfloat16().save_pretrained(tmp_path / "float")
    packed = models.quantize(tmp_path / "float", bitfold.Format("int4", activations="float"))
    shutil.rmtree(tmp_path / "float")
    assert packed.bits_per_weight < 16
    inputs = next(packed.calibration_batches())
    np.testing.assert_allclose(packed(*inputs), dequantized(packed)(*inputs), atol=3e-4, rtol=1e-4)
    models.save(tmp_path / "out", packed)
    again = models.load(tmp_path / "out")
    np.testing.assert_array_equal(again(*next(again.calibration_batches())), packed(*inputs))


@pytest.mark.parametrize("batch", [8, 11])
def test_a_large_batch_goes_in_slices_with_the_same_results(sentence_folder, monkeypatch, batch):
    if current().library != "cpu":
        pytest.skip("only the CPU kernels gain by slices")
    model, ids = models.quantize(sentence_folder, "int8"), np.arange(batch * 5).reshape(-1, 5) % 9
    monkeypatch.setattr(encoder, "_SLICE_TOKENS", 20 / cpu.threads())
    with on_one_device(True):
        assert "scan" in str(jax.make_jaxpr(model.__call__)(ids))
        expected = np.concatenate([model(row[None]) for row in ids])
        np.testing.assert_allclose(model(ids), expected, atol=1e-6)


def test_folded_batch_norms_follow_edits_and_have_gradients(resnet_folder):
    model, pixels = models.load(resnet_folder), np.ones((1, 32, 32, 3), np.float32)
    before = jax.jit(lambda x: model(x))(pixels)
    np.testing.assert_allclose(model(pixels), before, atol=1e-5)
    name = next(name for name in model.params if name.endswith("running_mean"))
    assert jax.grad(lambda model: model(pixels).sum())(model).params[name].any()
    model.params[name] = model.params[name] - 1
    assert not np.allclose(model(pixels), before)


@pytest.mark.devices
def test_a_call_under_a_mesh_does_not_tie_later_calls_to_it(sentence_folder):
    model, ids = models.load(sentence_folder), np.arange(5)[None]
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        expected = model(ids)
    np.testing.assert_allclose(model(jax.device_put(ids, jax.devices()[1])), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:1 of 3 texts were cut")
def test_the_general_quantize_takes_an_encoder(sentence_folder, tmp_path):
    encoder = models.load(sentence_folder)
    packed = bitfold.quantize(encoder, "int8", *encoder.example)
    weights = bitfold.report(packed).weights
    assert [w.path for w in weights] == list(encoder.params)
    assert tuple(w.path for w in weights if w.uses == ("lookup",)) == encoder.tables
    embeddings = packed(*packed.preprocess(TEXTS))
    np.testing.assert_allclose(embeddings, models.embed(encoder, TEXTS), atol=0.02)
    models.save(tmp_path / "out", packed)
    again = models.embed(models.load(tmp_path / "out"), TEXTS)
    np.testing.assert_array_equal(again, models.embed(packed, TEXTS))


@pytest.mark.parametrize("count", [3, 5000])
def test_calibration_texts_have_one_shape_and_span_the_file(sentence_folder, tmp_path, count):
    encoder = models.load(sentence_folder)
    lines = ["cat " * (1 + i % 9) + "\n" for i in range(count - count // 3)] + ["dog"] * (
        count // 3
    )
    (tmp_path / "texts").write_text("\n".join(lines))
    batches = np.array(list(encoder.calibration_batches(tmp_path / "texts")))
    ids, mask = batches[:, 0], batches[:, 1]
    assert ids[0].size == 512
    assert mask[..., 0].sum() == min(count, 16384 // ids.shape[2])
    dogs = (ids == encoder.tokenizer.encode("dog")[1]).sum()
    assert dogs / mask[..., 0].sum() == pytest.approx(1 / 3, abs=0.01)


def test_invented_texts_are_seeded_sentences(sentence_folder):
    encoder = models.load(sentence_folder)
    first, second = (np.array(list(encoder.calibration_batches())) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    ids, mask = first[:, 0].reshape(-1, first.shape[-1]), first[:, 1].reshape(-1, first.shape[-1])
    ends = np.stack([ids[:, 0], ids[np.arange(len(ids)), mask.sum(1) - 1]], axis=1)
    assert (ends == encoder.tokenizer.encode("")).all()
    assert 8000 < mask.sum() < mask.size <= 16384


@pytest.mark.parametrize(("count", "batches", "size"), [(3, 3, 1), (70, 32, 2)])
def test_calibration_images_have_one_shape(resnet_folder, tmp_path, count, batches, size):
    (tmp_path / "labels.tsv").touch()
    for i in range(count):
        Image.new("L", (20 + i, 30), 255 * i // (count - 1)).save(tmp_path / f"{i:02}.PNG")
    pixels = np.array(list(models.load(resnet_folder).calibration_batches(tmp_path)))
    assert pixels.shape == (batches, 1, size, 28, 28, 3)
    assert (pixels.min(), pixels.max()) == pytest.approx((-1, 1))


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", {"architectures": ["BertForMultipleChoice"]}, "head is not supported"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "no tensor classif"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_attention_heads": 5}, "num_attention_heads"),
        ("config.json", {"intermediate_size": 64}, r"dense.weight has shape \(80, 48\)"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
    ],
)
def test_a_folder_that_cannot_be_followed_is_refused(folder, file, settings, message):
    edit_json(folder / file, **settings)
    with pytest.raises(ValueError, match=message):
        models.load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modality_config": {"text": {}, "message": {}}}, "chat template"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "processing_kwargs"),
    ],
)
def test_texts_are_refused_if_the_folder_prepares_them_another_way(folder, settings, message):
    edit_json(folder / "sentence_bert_config.json", **settings)
    encoder = models.load(folder)
    with pytest.raises(ValueError, match=message):
        models.embed(encoder, ["cat"])


@pytest.mark.parametrize(
    "settings", [{"do_pad": True}, {"size": {"shortest_edge": 28, "longest_edge": 30}}]
)
def test_images_are_refused_if_the_folder_sizes_them_another_way(resnet_folder, tmp_path, settings):
    folder = shutil.copytree(resnet_folder, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", **settings)
    with pytest.raises(ValueError, match=r"do_pad|longest_edge"):
        models.load(folder).preprocess(random_images((30, 40)))


def test_lowercasing_keeps_special_tokens(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    expected = models.load(folder).preprocess(["cat [SEP] dog"])
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    np.testing.assert_array_equal(models.load(folder).preprocess(["Cat [SEP] DOG"]), expected)


def test_a_prompt_is_left_out_whole_where_no_token_ends_a_text(tmp_path):
    write_checkpoint(tmp_path, "gpt2")
    add_pooling(tmp_path, ["Pooling"], pooling_mode="cls", include_prompt=False)
    prompts = {"prompts": {"query": "the cat"}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    first, empty = models.embed(models.load(tmp_path), [". the mat", ""])
    (tmp_path / "modules.json").unlink()
    np.testing.assert_allclose(
        first, models.embed(models.load(tmp_path), ["the cat."])[0], atol=1e-5
    )
    assert not empty.any()


def test_embed_keeps_the_order_and_counts_the_texts_that_it_cuts(sentence_folder):
    encoder, texts = models.load(sentence_folder), ["cat " * 23, "dog", "cat " * 22]
    expected = np.tile(encoder(*encoder.preprocess([*texts, ""]))[:3], (12, 1))
    with pytest.warns(UserWarning, match="12 of 36 texts were cut .* 24 tokens"):
        np.testing.assert_allclose(models.embed(encoder, texts * 12), expected, atol=1e-5)


def test_a_step_after_pooling_is_not_dropped_in_silence(folder):
    add_pooling(folder, ["Pooling", "Dense"], pooling_mode="mean")
    with pytest.raises(ValueError, match="Dense"):
        models.load(folder)


def test_bad_inputs_are_named(sentence_folder, resnet_folder, lm, tmp_path):
    text, image = models.load(sentence_folder), models.load(resnet_folder)
    (tmp_path / "cat.jpg").write_text("a cat")
    (tmp_path / "empty").mkdir()
    for call, message in [
        (lambda: text(IDS, MASK[:, :5]), "one shape"),
        (lambda: text(np.zeros((1, 41), int)), "context holds 40"),
        (lambda: text.preprocess("cat"), "a list"),
        (lambda: models.embed(text, [None]), "Expected text"),
        (lambda: models.embed(text, []), "one or more"),
        (lambda: models.classify(text, TEXTS), "no labels"),
        (lambda: models.classify(lm, TEXTS), "LanguageModel"),
        (lambda: next(text.calibration_batches(tmp_path)), "is a folder"),
        (lambda: image(np.zeros((1, 3, 28, 28), np.float32)), r"height, width, 3\]"),
        (lambda: image(np.zeros((1, 28, 28, 3), np.uint8)), "must be floats"),
        (lambda: models.classify(image, [tmp_path / "cat.jpg"]), "cat.jpg is damaged"),
        (lambda: models.embed(image, []), "classification head"),
        (lambda: next(image.calibration_batches(tmp_path / "empty")), "no images"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "AutoModelForSequenceClassification",
        ),
        ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
        ("FacebookAI/roberta-base", "AutoModel"),
        ("FacebookAI/xlm-roberta-base", "AutoModel"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
    ],
)
def test_real_encoders_agree_with_transformers(name, auto):
    import transformers

    encoder, folder = models.load(name), locate(name)
    reference = getattr(transformers, auto).from_pretrained(folder).requires_grad_(False)
    if isinstance(encoder, models.ImageEncoder):
        kind = "ViT" if encoder.config.family == "vit" else "ConvNext"
        processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
        images = [Image.fromarray(array) for array in random_images((200, 300))]
        outputs = reference(**processor(images, return_tensors="pt"))
        actual = encoder(encoder.preprocess(images))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
        outputs, actual = reference(**inputs), encoder(*encoder.preprocess(TEXTS))
    if encoder.labels:
        expected = outputs.logits
    elif not encoder.config.pooling:
        actual = actual[:, : inputs["input_ids"].shape[1]]
        expected = outputs.last_hidden_state * inputs["attention_mask"][..., None]
    else:
        total = (outputs.last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        expected = total / total.norm(dim=1, keepdim=True)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_inputs_that_mean_nothing_are_an_error(sentence_folder, resnet_folder):
    bert, ids = models.load(sentence_folder), np.array([[2, 9, 999]])
    assert np.isfinite(bert(ids, ids < 999)).all()
    assert np.isnan(jax.jit(lambda ids: bert(ids))(ids)).all()
    with pytest.raises(ValueError, match="token id 999"):
        bert(ids)
    with pytest.raises(ValueError, match="segment id 2"):
        bert(ids % 9, None, ids % 9)
    with pytest.raises(ValueError, match="not finite"):
        models.load(resnet_folder)(np.full((1, 28, 28, 3), np.nan, np.float32))


def test_the_older_names_of_the_sentence_config_are_read(sentence_folder, tmp_path):
    folder = shutil.copytree(sentence_folder, tmp_path / "old")
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    models.save(tmp_path / "int8", models.quantize(folder, "int8"))
    assert models.load(tmp_path / "int8").preprocess.max_tokens == 24


def test_normalizing_another_output_is_refused(sentence_folder, tmp_path):
    folder = shutil.copytree(sentence_folder, tmp_path / "tokens")
    (folder / "2_Normalize").mkdir()
    (folder / "2_Normalize/config.json").write_text('{"module_input_name": "token_embeddings"}')
    with pytest.raises(ValueError, match=r"2_Normalize.*module_input_name"):
        models.load(folder)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForImageClassification"])
def test_dinov2_agrees_with_transformers_on_images_of_any_size(auto, tmp_path):
    reference, model = write_encoder(tmp_path, "dinov2", auto), models.load(tmp_path)
    packed = models.quantize(tmp_path, "int8")
    for size in (40, 40), (27, 72):
        pixels = np.random.default_rng(0).standard_normal((2, *size, 3), np.float32)
        expected = run(reference, pixels.transpose(0, 3, 1, 2))[0 if model.labels else 1]
        np.testing.assert_allclose(model(pixels), expected, atol=1e-4)
    np.testing.assert_allclose(packed(pixels), expected, atol=0.1)
    with pytest.raises(ValueError, match="must hold a patch"):
        model(pixels[:, :7])


@pytest.mark.slow
def test_real_dinov2_agrees_with_transformers():
    import transformers

    name, images = "facebook/dinov2-small", list(invent_images(2))
    images[1] = images[1][:190]
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    reference = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    expected = reference(**processor(images, return_tensors="pt")).pooler_output.numpy()
    np.testing.assert_allclose(models.embed(models.load(name), images), expected, atol=2e-3)
    found = models.embed(models.quantize(name, "int8"), images)
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.slow
def test_real_modernbert_agrees_with_transformers():
    import transformers

    # On a text that repeats, the model magnifies any rounding: transformers' bfloat16 is 20% off.
    name = "answerdotai/ModernBERT-base"
    text = """
        The harbour town woke slowly that winter. Fishermen mended their nets beside the old customs
        house, while gulls argued over scraps on the quay. At the bakery, Marta had been working
        since four, and the smell of rye bread drifted up the narrow street toward the school. Her
        brother drove the only bus, which left for the railway station twice a day unless snow
        closed the pass. Nobody could remember a year with so little ice in the bay. Some blamed
        the new power plant farther along the coast; others said that their grandparents had told
        of warm spells just as strange. In February a survey ship arrived with six scientists, who
        lowered instruments into the water and spent their evenings comparing charts at the inn.
        They found that a current from the south had shifted by almost forty kilometres, bringing
        mackerel and jellyfish where cod used to spawn. The council met to discuss what this meant
        for the cannery, its largest employer. After three hours of debate, the members agreed to
        buy different equipment, apply for a regional grant, and invite the researchers back in
        autumn. Children, meanwhile, were mostly disappointed that they could not skate, and built
        a raft from empty barrels instead. It sank within minutes, close enough to shore that
        everyone waded home laughing, wet to the waist and late for supper.
    """
    text = " ".join(text.split())
    ids = transformers.AutoTokenizer.from_pretrained(name)([text]).input_ids
    reference = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    expected, model = run(reference, np.array(ids)).last_hidden_state.numpy(), models.load(name)
    assert model.preprocess([text], len(ids[0])).ids.tolist() == ids and len(ids[0]) > 256
    np.testing.assert_allclose(model(ids), expected, atol=5e-3)
    found = models.quantize(name, "int8")(ids)
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
