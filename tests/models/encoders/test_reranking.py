"""Cross-encoders: `rerank`, and the plain call on pairs."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers

from bitfold import models

from ..checkpoints import edit_json
from ..encoder_checkpoints import write_encoder, write_reranker

QUERY, DOCUMENTS = "the cat sat", ["a dog ran", "the cat sat on the mat " * 20, "", "tree"]
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"

pytestmark = pytest.mark.filterwarnings("ignore:.*texts were cut")


@pytest.fixture
def folder(reranker_folder, tmp_path):
    return shutil.copytree(reranker_folder, tmp_path / "model")


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_scores_are_the_sigmoid_of_transformers_logits_on_truncated_pairs(family, tmp_path):
    import transformers

    reference = write_reranker(tmp_path, family)
    transformers.BertTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path), models.load(tmp_path)
    options = {"padding": True, "truncation": True, "max_length": 40, "return_tensors": "pt"}
    for query in (QUERY, "a dog " * 30, "a dog " * 90):
        inputs = tokenizer(
            [query] * 4, DOCUMENTS, return_token_type_ids=family == "bert", **options
        )
        with pytest.warns(UserWarning, match="of 4 texts were cut"):
            scores = models.rerank(model, query, iter(DOCUMENTS))
        np.testing.assert_allclose(scores, reference(**inputs).logits.sigmoid()[:, 0], atol=1e-5)
    assert models.rerank(model, QUERY, []).shape == (0,)


def test_the_newest_record_of_the_activation_holds_and_survives_saving(folder, tmp_path):
    def scores(path=folder):
        return models.rerank(models.load(path), QUERY, DOCUMENTS)

    logits = np.log(scores() / (1 - scores()))
    edit_json(folder / "config.json", sbert_ce_default_activation_function=IDENTITY)
    np.testing.assert_allclose(scores(), logits, atol=1e-5)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": TANH})
    np.testing.assert_allclose(scores(), np.tanh(logits), atol=1e-5)
    saved = {"model_type": "CrossEncoder", "activation_fn": IDENTITY}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(saved))
    (folder / "modules.json").write_text('[{"type": "Transformer"}]')
    models.save(tmp_path / "small", models.quantize(folder, "int8"))
    np.testing.assert_allclose(scores(tmp_path / "small"), logits, atol=0.03)

    edit_json(folder / "config_sentence_transformers.json", activation_fn="mine.Sigmoid")
    with pytest.raises(ValueError, match=r"mine\.Sigmoid"):
        scores()
    (folder / "modules.json").write_text('[{"type": "Transformer"}, {"type": "Dense"}]')
    with pytest.raises(ValueError, match="steps after the head"):
        scores()


@pytest.mark.parametrize("labels", [1, 3])
def test_a_plain_call_finds_the_second_text_of_a_pair(labels, tmp_path):
    names = {index: str(index) for index in range(labels)}
    write_encoder(tmp_path, "bert", "AutoModelForSequenceClassification", id2label=names)
    model = models.load(tmp_path)
    ids, mask, segments = model.preprocess([*((QUERY, each) for each in DOCUMENTS), QUERY])
    expected = model(ids, mask, segments)
    assert np.abs(model(ids, mask, 0 * segments) - expected).max() > 1e-3
    np.testing.assert_array_equal(model(np.where(mask, ids, 3), mask * 1), expected)
    np.testing.assert_allclose(jax.jit(type(model).__call__)(model, ids, mask), expected, atol=1e-5)
    (tmp_path / "vocab.txt").unlink()
    np.testing.assert_array_equal(models.load(tmp_path)(ids, mask)[-1], expected[-1])


def test_a_tokenizer_that_gives_no_token_types_in_transformers_gives_none(folder):
    (folder / "tokenizer_config.json").write_text('{"model_input_names": ["input_ids"]}')
    model = models.load(folder)
    ids, mask, segments = model.preprocess([(QUERY, each) for each in DOCUMENTS])
    assert not segments.any()
    np.testing.assert_array_equal(model(ids, mask), model(ids, mask, segments))


def test_truncating_two_long_texts_does_not_cross_their_pieces(reranker_folder, monkeypatch):
    join, sizes = tokenizers.Tokenizer.post_process, []

    def counted(*args):
        sizes.append(len((encoding := join(*args)).overflowing))
        return encoding

    monkeypatch.setattr(tokenizers.Tokenizer, "post_process", counted)
    models.load(reranker_folder).preprocess([("cat " * 2000, "dog " * 2000)])
    assert sizes and max(sizes) < 16


def test_each_task_names_the_one_that_suits_the_model(reranker_folder, sentence_folder):
    reranker = models.load(reranker_folder)
    for call, message in [
        (lambda: models.embed(reranker, DOCUMENTS), "Use rerank"),
        (lambda: models.classify(reranker, DOCUMENTS), "Use rerank"),
        (lambda: models.rerank(models.load(sentence_folder), QUERY, DOCUMENTS), "no reranker"),
        (lambda: models.rerank(reranker, QUERY, "a dog"), "a list of texts"),
        (lambda: models.rerank(reranker, QUERY, [None]), "a list of texts"),
        (lambda: models.rerank(reranker, QUERY, None), "a list of texts"),
        (lambda: models.rerank(reranker, QUERY, {"id": "a dog"}), "a list of texts"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
