"""Each setting of a sentence-transformers folder gives that library's embeddings."""

import json

import numpy as np
import pytest
import tokenizers

from bitfold import models

from ..checkpoints import edit_json, write_checkpoint
from ..encoder_checkpoints import write_encoder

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
