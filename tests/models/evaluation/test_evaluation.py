import jax
import numpy as np
import pytest
import tokenizers

from bitfold import models
from bitfold.models.compress import corpus

from ..checkpoints import TEXT, random_ids, sentencepiece_tokenizer


@pytest.mark.parametrize("context", [37, 150])
def test_scores_are_those_of_the_second_half_of_each_chunk(lm, int4, context):
    ids = np.reshape(lm.tokenizer.encode(TEXT)[: 3 * context], (3, context))
    packed, exact = (
        np.concatenate([jax.nn.log_softmax(model(row[None])) for row in ids])[:, context // 2 : -1]
        for model in (int4, lm)
    )
    targets = ids[:, context // 2 + 1 :, None]
    scores = models.evaluate(int4, TEXT, lm, chunks=3, context=context)
    assert vars(scores) == pytest.approx(
        {
            "perplexity": np.exp(-np.take_along_axis(packed, targets, -1).mean()),
            "reference_perplexity": np.exp(-np.take_along_axis(exact, targets, -1).mean()),
            "kl": (np.exp(exact) * (exact - packed)).sum(-1).mean(),
            "top1": (exact.argmax(-1) == packed.argmax(-1)).mean(),
            "tokens": targets.size,
            "chunks": 3,
        },
        rel=1e-3,
    )


def test_a_model_does_not_diverge_from_itself(lm):
    scores = models.evaluate(lm, random_ids(100), lm, context=37)
    assert (scores.kl, scores.top1, scores.chunks) == (0, 1, 2)


def test_only_the_start_of_a_long_text_counts(lm):
    long = models.evaluate(lm, TEXT * 2000, chunks=2, context=37)
    assert long == models.evaluate(lm, TEXT, chunks=2, context=37)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_each_chunk_begins_with_the_start_token_and_the_text_has_no_others(folder, template):
    backend = tokenizers.Tokenizer.from_str(sentencepiece_tokenizer())
    marks = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=marks
    )
    backend.save(str(folder / "tokenizer.json"))
    lm, text = models.load(folder), "the cat </s> " * 20
    ids = [0, *lm.tokenizer.encode(text, special=False)]
    assert min(ids[1:]) > 2
    chunks = np.reshape(ids[:74], (2, 37))
    chunks[:, 0] = 0
    odds = np.take_along_axis(jax.nn.log_softmax(lm(chunks))[:, 18:-1], chunks[:, 19:, None], -1)
    for given in (text, ids):
        perplexity = models.evaluate(lm, given, chunks=2, context=37).perplexity
        assert perplexity == pytest.approx(np.exp(-odds.mean()), rel=1e-4)
    (folder / "text").write_text(text)
    assert corpus.from_file(lm, folder / "text").tolist() == [ids]


def test_a_reference_with_another_tokenizer_is_refused(lm, folder):
    (folder / "tokenizer.json").write_text(sentencepiece_tokenizer(), "utf-8")
    with pytest.raises(ValueError, match="different vocabularies"):
        models.evaluate(lm, TEXT, models.load(folder))


@pytest.mark.slow
def test_smollm_keeps_its_quality_on_text_sampled_from_it():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lm = models.load(name)
    options = {"max_tokens": 256, "temperature": 0.8, "seed": 0, "stop_ids": (), "raw": True}
    texts = models.generate_batch(lm, ["The history of"] * 8, **options)
    ids = [id for text in texts for id in text.ids]
    int4 = models.quantize(name, "int4")
    assert int4.weight_bytes <= 91e6
    assert models.evaluate(int4, ids, lm, context=256).kl < 0.2
    assert models.evaluate(models.quantize(name, "int8"), ids, lm, context=256).kl < 0.005
