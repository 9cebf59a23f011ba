"""Tiny random encoders, written by transformers."""

import json
import string

import numpy as np
import pytest

PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "日"),
    *("the", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "cafe", "Cat"),
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
_BLOCKS = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
}
_TEXT = {"vocab_size": len(PIECES), "max_position_embeddings": 40}
_SHAPES = {
    "bert": _BLOCKS | _TEXT,
    "distilbert": {"dim": 48, "hidden_dim": 80, "n_layers": 2, "n_heads": 3} | _TEXT,
    **dict.fromkeys(["roberta", "xlm-roberta", "mpnet"], _BLOCKS | _TEXT),
    "modernbert": _BLOCKS
    | _TEXT
    | {"num_hidden_layers": 4, "local_attention": 6}
    | dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 0),
    "vit": _BLOCKS | {"image_size": [24, 32], "patch_size": 8},
    "dinov2": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
    | {"image_size": 40, "patch_size": 8, "mlp_ratio": 2},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]},
}
_SIZES = {"vit": {"height": 24, "width": 32}, "dinov2": 230, "resnet": 28}


def write_encoder(folder, family, auto="AutoModel", **settings):
    """Returns the PyTorch model that it saved."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **(_SHAPES[family] | LABELS | settings))
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).eval()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():  # Biases start at 0 and norms at 1.
            is_gain = weight.ndim == 1 and name.endswith(("weight", "running_var"))
            weight.normal_(float(is_gain), 0.12)
    model.save_pretrained(folder)
    if family in _SIZES:
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": _SIZES[family]}))
    else:
        (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n", "utf-8")
    return model.requires_grad_(False)


def write_reranker(folder, family, **settings):
    auto = "AutoModelForSequenceClassification"
    return write_encoder(folder, family, auto, id2label={0: "LABEL_0"}, **settings)


def add_pooling(folder, steps=("Pooling", "Normalize"), **pooling):
    """Makes a sentence-transformers folder."""
    modules = [{"type": f"sentence_transformers.models.{step}"} for step in ("Transformer", *steps)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 24}))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


def random_images(*sizes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]


@pytest.fixture(scope="session")
def sentence_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences")
    write_encoder(folder, "bert")
    add_pooling(folder, pooling_mode_mean_tokens=True, pooling_mode_cls_token=False)
    return folder


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    write_reranker(folder := tmp_path_factory.mktemp("reranker"), "bert")
    return folder


@pytest.fixture(scope="session")
def resnet_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    write_encoder(folder, "resnet", "AutoModelForImageClassification")
    return folder
