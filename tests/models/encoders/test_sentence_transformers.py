"""Each setting of a sentence-transformers folder gives that library's embeddings and scores."""

import json

import numpy as np
import pytest
import tokenizers

from bitfold import models

from ..checkpoints import edit_json, write_checkpoint
from ..encoder_checkpoints import write_encoder, write_reranker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*texts were cut")]

MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
TEXTS = ["The Cat sat", "  a DOG ran \n", "cat [SEP] <|end|> ΟΔΟΣ", "the cat ran on the mat " * 9]
# The family, and the special tokens around a decoder's text. Only the folder's end token is named.
NETWORKS = [
    ("bert", None),
    ("llama", "$A"),
    ("llama", "<|start|> $A"),
    ("llama", "$A <|start|>"),
    ("qwen3", "$A <|end|>"),
]
# Those of the transformer, of its tokenizer, of the pooling and of the whole model.
PROMPT = {"prompts": {"query": "The cat, ", "other": "a"}, "default_prompt_name": "query"}
SETTINGS = {
    "plain": ({}, {}, {}, {}),
    "prompt": ({}, {}, {}, PROMPT | {"truncate_dim": 250}),
    "unpooled prompt": ({"do_lower_case": True}, {}, {"include_prompt": False}, PROMPT),
    "left": (
        {"max_seq_length": 12},
        {"padding_side": "left", "truncation_side": "left"},
        {"include_prompt": False},
        PROMPT,
    ),
}


def write_network(folder, family, template, settings):
    if family == "bert":
        write_encoder(folder, family)
        settings = settings | {"do_lower_case": False}
    else:
        write_checkpoint(folder, family, head_dim=16)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("<|start|>", 0), ("<|end|>", 1)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = settings | dict.fromkeys(["eos_token", "pad_token"], "<|end|>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize(("family", "template"), NETWORKS)
def test_a_saved_folder_embeds_as_in_the_library(family, template, case, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer, tokenizer, pooling, whole = SETTINGS[case]
    write_network(tmp_path / "network", family, template, tokenizer)
    network = modules.Transformer(str(tmp_path / "network"), max_seq_length=32)
    steps = [network, modules.Pooling(network.get_embedding_dimension(), MODES, **pooling)]
    steps += [modules.Normalize()] * (case == "prompt")
    SentenceTransformer(modules=steps, **whole).save(folder := str(tmp_path / "saved"))
    edit_json(tmp_path / "saved" / "sentence_bert_config.json", **transformer)
    # One at a time, since with left padding the library's results depend on the batch.
    expected = SentenceTransformer(folder).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(models.embed(models.load(folder), TEXTS), expected, atol=2e-4)


@pytest.mark.parametrize("activation", [None, "Identity", "Tanh"])
@pytest.mark.parametrize(
    ("family", "tokenizer"),
    [
        ("bert", {}),
        ("bert", {"truncation_side": "left"}),
        ("bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("distilbert", {}),
        ("modernbert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
@pytest.mark.filterwarnings("error:.*bitfold does not apply")
def test_a_saved_cross_encoder_scores_as_in_the_library(family, tokenizer, activation, tmp_path):
    import torch
    import transformers
    from sentence_transformers import CrossEncoder

    write_reranker(network := tmp_path / "network", family)
    transformers.BertTokenizer.from_pretrained(network).save_pretrained(network)
    edit_json(network / "tokenizer_config.json", **tokenizer)
    folder = str(network)
    if activation:
        settings = PROMPT | {"activation_fn": getattr(torch.nn, activation)(), "max_length": 20}
        CrossEncoder(folder, **settings).save(folder := str(tmp_path / "saved"))
    model, reference = models.load(folder), CrossEncoder(folder)
    for query in TEXTS[::3]:
        expected = reference.predict([(query, each) for each in [*TEXTS, ""]])
        np.testing.assert_allclose(models.rerank(model, query, [*TEXTS, ""]), expected, atol=2e-5)


def test_a_real_reranker_scores_as_in_the_library_and_keeps_its_ranking_when_quantized():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    documents = ["Berlin has 3.5 million inhabitants.", "Berlin is known for its museums.", *TEXTS]
    documents.append("Many people live in Paris. " * 200)
    pairs, model = [(query, each) for each in documents], models.load(name)
    expected = CrossEncoder(name).predict(pairs)
    np.testing.assert_allclose(models.rerank(model, query, documents), expected, atol=1e-3)
    np.testing.assert_allclose(model(*model.preprocess(pairs)[:2])[:, 0], expected, atol=1e-3)
    scores = models.rerank(models.quantize(name, "int8"), query, documents)
    np.testing.assert_allclose(scores, expected, atol=0.3)
