"""Heads that label each token, and the spans of text that they give."""

import numpy as np
import pytest
import torch
import transformers

from bitfold import models
from bitfold.errors import InputError, UsageError
from bitfold.models.encoders import spans

from ..encoder_checkpoints import PIECES, write_encoder

HEADS = {"tag": "AutoModelForTokenClassification", "answer": "AutoModelForQuestionAnswering"}
TAGS = {"id2label": dict(enumerate(["O", "B-PET", "I-PET", "B-PLACE"]))}
FILLER = "It rained for most of the day, and nothing else happened. " * 70


def headed(folder, task, family="bert"):
    labels = TAGS if task == "tag" else {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}
    return write_encoder(folder, family, HEADS[task], **labels), models.load(folder)


def scripted(monkeypatch, logits_of):
    """Replaces the network by logits for some words, and 0 for all others."""
    table = np.zeros((len(PIECES), len(next(iter(logits_of.values())))))
    for word, logits in logits_of.items():
        table[PIECES.index(word)] = logits

    def outputs_of(model, rows):
        assert max(map(len, rows), default=0) <= model.config.context
        return [table[row[:, 0]] for row in rows]

    monkeypatch.setattr(spans, "outputs_of", outputs_of)


@pytest.mark.parametrize("task", HEADS)
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet", "modernbert"])
def test_the_logits_are_transformers(family, task, tmp_path):
    theirs, model = headed(tmp_path, task, family)
    ids, mask = np.random.default_rng(0).integers(5, 60, (2, 9)), np.arange(9) < np.c_[[9, 4]]
    found = theirs(torch.tensor(ids), attention_mask=torch.tensor(mask * 1))
    expected = found.logits if task == "tag" else torch.stack(found[:2], -1)
    np.testing.assert_allclose(model(ids, mask), expected.numpy() * mask[..., None], atol=1e-4)


def test_tags_join_into_spans_of_the_users_text_however_long(tmp_path, monkeypatch):
    _, model = headed(tmp_path, "tag")
    scripted(monkeypatch, {"cat": [0, 9, 0, 0], "dog": [0, 0, 9, 0], "cafe": [0, 0, 0, 9]})
    text = "日 The CAT  dog, cat cat in a Café"
    short, empty, long = models.tag(model, [text, " ", f"{text}. " * 30])
    expected = [("CAT  dog", "PET"), ("cat", "PET"), ("cat", "PET"), ("Café", "PLACE")]
    assert [(text[span.start : span.end], span.label) for span in short] == expected
    assert [(span.text, span.label) for span in long] == expected * 30
    assert empty == [] and short[0].score == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("before", [0, 10, 21, 22, 23, 200])
def test_an_answer_is_found_in_any_window(tmp_path, monkeypatch, before):
    _, model = headed(tmp_path, "answer")
    scripted(monkeypatch, {"under": [9, 0], "tree": [0, 9]})
    text = "the " * before + "Under the tree, " + "dog " * 50
    found = models.answer(model, "under tree", text)
    assert (found.text, found.start, found.end) == ("Under the tree", 4 * before, 4 * before + 14)
    assert found.score > 0.9


@pytest.mark.parametrize("task", HEADS)
def test_a_quantized_head_is_saved_and_others_refuse_it(task, tmp_path):
    _, model = headed(tmp_path / "float", task)
    models.save(tmp_path / "q", models.quantize(tmp_path / "float", "int8"))
    packed, text = models.load(tmp_path / "q"), "The cat sat on the mat. " * 9
    tokens = model.preprocess([text])
    np.testing.assert_allclose(packed(*tokens), model(*tokens), atol=0.1)
    found = models.tag(packed, [text])[0] if task == "tag" else [models.answer(packed, "a", text)]
    assert found and all(span.text == text[span.start : span.end] for span in found)
    for call in models.classify, models.embed:
        with pytest.raises(InputError, match=f"Use {task}"):
            call(model, [text])


def test_bad_inputs_are_named(tmp_path, sentence_folder):
    _, model = headed(tmp_path / "answer", "answer")
    for question, text, cause in ("", "a", "question is empty"), ("a", " ", "text is empty"):
        with pytest.raises(InputError, match=cause):
            models.answer(model, question, text)
    with pytest.raises(InputError, match="question has 30 tokens"):
        models.answer(model, "cat " * 30, "dog")
    with pytest.raises(UsageError, match="list of texts"):
        models.tag(headed(tmp_path / "tag", "tag")[1], "cat")
    with pytest.raises(InputError, match=r"no head to tag with\. Use embed"):
        models.tag(models.load(sentence_folder), ["cat"])


@pytest.mark.slow
def test_real_entities_are_those_of_transformers_pipeline():
    name, text = "dslim/bert-base-NER", "Émilie du Châtelet left Paris for the Acme Corporation."
    theirs = transformers.pipeline("token-classification", name, aggregation_strategy="first")(text)
    expected = [(each["start"], each["end"], each["entity_group"]) for each in theirs]
    for model in models.load(name), models.quantize(name, "int8"):
        short, long = models.tag(model, [text, FILLER + text])
        assert [(span.start, span.end, span.label) for span in short] == expected
        assert [span.text for span in long] == [span.text for span in short]


@pytest.mark.slow
def test_real_weights_answer_from_a_long_text():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    text = f"{FILLER}The lighthouse was built by Thomas Stevenson in 1874. {FILLER}"
    for model in models.load(name), models.quantize(name):
        assert models.answer(model, "Who built the lighthouse?", text).text == "Thomas Stevenson"
