"""Tiny random encoder-decoders of text, written by transformers."""

import pytest
import tokenizers

from .checkpoints import TEXT

VOCABULARY = 300
_T5 = {
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 96,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_heads": 4,
}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
_T5 |= {"decoder_start_token_id": 1, "pad_token_id": 1, "eos_token_id": 2, "n_positions": 96}
_SIZES = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
_BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in _SIZES.items()}
_BART |= {"d_model": 64, "max_position_embeddings": 96, "forced_eos_token_id": None}
KINDS = {
    "t5": ("t5", _T5),
    "flan": (
        "t5",
        _T5
        | {
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
            "num_layers": 3,
        },
    ),
    "bart": ("bart", _BART | {"scale_embedding": True}),
}


def write_encoder_decoder(folder, kind):
    """Returns the PyTorch model that it saved."""
    import torch
    import transformers

    family, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
    for name, weight in model.named_parameters():
        deviation = 1 if "relative" in name else 0.1 if family == "t5" else 0.2
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), deviation)
    model.generation_config.forced_bos_token_id = 0 if kind == "bart" else None
    model.save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>"]
    tokenizer.train_from_iterator([TEXT], VOCABULARY, special_tokens=special, show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>" if kind == "bart" else "$A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@pytest.fixture(scope="session")
def t5_folder(tmp_path_factory):
    write_encoder_decoder(folder := tmp_path_factory.mktemp("t5"), "flan")
    return folder
