import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub import constants

from bitfold import models, qat
from bitfold.models.checkpoint.hub import locate

from ...hub import COMMIT, NAME, serving
from ..checkpoints import edit_json, random_ids
from ..encoder_checkpoints import add_pooling, write_encoder
from .test_folders import shard

IDS = random_ids(1, 37)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving(folder) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hub.cached = lambda name: list(tmp_path.glob(f"cache/*/snapshots/*/{name}"))
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield hub


def fetch_as_transformers_would(*files):
    for file in ("config.json", "model.safetensors", *files):
        huggingface_hub.hf_hub_download(NAME, file)


@pytest.mark.parametrize("absent", [404, 403])
def test_the_hub_is_asked_once_and_only_for_the_files_needed(hub, lm, absent):
    shard(hub.folder)
    hub.absent = absent
    loaded = models.load(NAME)
    np.testing.assert_array_equal(loaded(IDS), lm(IDS))
    assert loaded.tokenizer == lm.tokenizer and not hub.cached("consolidated.safetensors")
    hub.requests.clear()
    assert models.load(NAME).tokenizer == lm.tokenizer and hub.requests == []
    hub.go_offline()
    assert models.load(NAME).tokenizer == lm.tokenizer


def test_a_quantized_folder_comes_from_the_hub(hub, int4, int4_folder):
    hub.folder = int4_folder
    np.testing.assert_array_equal(models.load(NAME)(IDS), int4(IDS))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer_config.json"])
def test_an_interrupted_download_is_completed(hub, lm, file):
    models.load(NAME)
    hub.cached(file)[0].unlink()
    assert models.load(NAME).tokenizer == lm.tokenizer


def test_a_failing_hub_is_not_taken_for_a_missing_file(hub, lm):
    hub.statuses["tokenizer_config.json"] = 400
    with pytest.raises(OSError, match="did not give it"):
        models.load(NAME)
    hub.statuses.clear()
    assert models.load(NAME).tokenizer == lm.tokenizer


def test_a_snapshot_without_its_pooling_is_completed_or_offline_refused(
    hub, sentence_folder, monkeypatch
):
    hub.folder = sentence_folder
    fetch_as_transformers_would("vocab.txt")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"may lack modules\.json"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        models.load(NAME)
    np.testing.assert_allclose(np.linalg.norm(models.embed(models.load(NAME), ["a cat"])), 1, 1e-5)


def test_a_hub_that_has_lost_the_model_is_not_asked_what_it_lacks(hub, sentence_folder, tmp_path):
    hub.folder = sentence_folder
    fetch_as_transformers_would("vocab.txt")
    hub.folder = tmp_path / "nothing"
    with pytest.raises(OSError, match=r"may lack modules\.json"):
        models.load(NAME)


def test_offline_a_partial_copy_is_refused_with_the_files_that_it_may_lack(hub):
    fetch_as_transformers_would("tokenizer.json")
    hub.go_offline()
    with pytest.raises(OSError, match=r"may lack .*tokenizer_config\.json") as refusal:
        models.load(NAME)
    assert models.load(str(refusal.value).split()[-1][:-1]).config.layers == 2


def test_offline_a_decoder_that_embeds_needs_its_sentence_files(hub):
    add_pooling(hub.folder, pooling_mode="lasttoken")
    (hub.folder / "config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    (locate(NAME) / "config_sentence_transformers.json").unlink()
    hub.go_offline()
    with pytest.raises(OSError, match=r"may lack config_sentence_transformers\.json"):
        models.load(NAME)


def test_a_cached_decoder_is_asked_once_for_the_files_that_few_have(hub, monkeypatch):
    add_pooling(hub.folder, pooling_mode="lasttoken")
    (hub.folder / "sentence_bert_config.json").rename(hub.folder / "sentence_xlnet_config.json")
    folder = locate(NAME)
    for name in ("modules.json", "sentence_xlnet_config.json"):
        (folder / name).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate(NAME) == folder
    assert {"modules.json", "sentence_bert_config.json"} <= models.load(NAME).side_files.keys()
    hub.requests.clear()
    assert locate(NAME) == folder and hub.requests == []


def test_an_adapter_that_the_cache_lacks_is_noticed(hub):
    (locate(NAME).parents[1] / ".bitfold_absent" / COMMIT / "adapter_config.json").unlink()
    (hub.folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="PEFT adapter"):
        models.load(NAME)


def test_offline_a_classifier_needs_no_pooling(hub, tmp_path):
    hub.folder = tmp_path / "classifier"
    write_encoder(hub.folder, "bert", "AutoModelForSequenceClassification")
    (locate(NAME).parents[1] / ".bitfold_absent" / COMMIT / "modules.json").unlink()
    hub.go_offline()
    assert models.load(NAME).labels


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ("", "adapter_config.json", "PEFT adapter.*--lora"),
        ("config.json model.safetensors", "adapter_config.json", "PEFT adapter"),
        ("config.json model.safetensors", "model_index.json", "diffusers pipeline"),
        ("model.safetensors", "pytorch_model.bin", "pickles.*save_pretrained"),
        ("model.safetensors", "onnx/model.onnx", "ONNX export"),
        ("", "config.json", "no model_type.*timm"),
    ],
)
def test_another_kind_of_checkpoint_is_named_before_its_weights_download(
    hub, removed, added, message
):
    for name in removed.split():
        (hub.folder / name).unlink()
    (hub.folder / added).parent.mkdir(exist_ok=True)
    (hub.folder / added).write_text('{"architecture": "resnet18"}')
    for model in (NAME, hub.folder):
        with pytest.raises(ValueError, match=message):
            models.load(model)
    assert not hub.cached("model.safetensors")


GGUF = f"{NAME}-GGUF"
SPLIT = [f"Q6_K/tiny-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.fixture
def gguf_hub(hub, tmp_path):
    hub.folder, hub.lists = tmp_path / "gguf", True
    (hub.folder / "Q6_K").mkdir(parents=True)
    names = [f"tiny-{tag}.gguf" for tag in ("BF16", "Q4_K_M", "Q4_K_M_L", "f16")]
    for name in (*names, *SPLIT, "mmproj-F16.gguf", "odd.gguf"):
        (hub.folder / name).write_text(name)
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    return hub


@pytest.mark.parametrize(
    ("tag", "files", "lists"),
    [
        (":q4_k_m", ["tiny-Q4_K_M.gguf"], True),
        (":F16", ["tiny-f16.gguf"], True),
        (":Q6_K", SPLIT, True),
        ("", ["tiny-Q4_K_M.gguf"], True),
        ("", ["tiny-Q4_K_M.gguf"], False),
        (":F16", ["tiny-f16.gguf"], False),
        (":odd.gguf", ["odd.gguf"], False),
    ],
)
def test_a_tag_downloads_only_its_gguf_files_and_works_offline(gguf_hub, tag, files, lists):
    gguf_hub.lists = lists
    assert (path := locate(GGUF + tag)).read_text() == files[0]
    assert sorted(file.read_text() for file in gguf_hub.cached("**/*.gguf")) == files
    gguf_hub.go_offline()
    assert locate(GGUF + tag) == path


def test_a_missing_tag_or_part_is_refused(gguf_hub):
    with pytest.raises(FileNotFoundError, match=r"no GGUF file for Q4_K .*tiny-Q4_K_M\.gguf"):
        locate(f"{GGUF}:Q4_K")
    locate(f"{GGUF}:Q6_K")
    gguf_hub.cached(SPLIT[1])[0].unlink()
    gguf_hub.go_offline()
    for tag in ("Q6_K", "F16"):
        with pytest.raises(OSError, match="Check the name, the connection"):
            locate(f"{GGUF}:{tag}")


def test_an_unsupported_hub_model_is_refused_before_its_weights_download(hub):
    edit_json(hub.folder / "config.json", model_type="xlnet")
    with pytest.raises(ValueError, match="xlnet"):
        models.load(NAME)
    assert not hub.cached("model.safetensors")


def test_a_model_that_is_nowhere_is_named(hub):
    shutil.rmtree(hub.folder)
    with pytest.raises(OSError, match=f"{NAME} is not a folder.*404"):
        models.load(NAME)


@pytest.mark.parametrize("name", ["./missing", "/no/such/folder", "a/b/c", "my model"])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="no folder"):
        models.load(name)
    assert hub.requests == []


def test_an_adapter_is_downloaded_by_name_and_then_opens_offline(hub, lm, tmp_path):
    factors = qat.lora_factors(jax.random.key(0), lm, 2, lambda name: "0.mlp.up" in name)
    factors = {name: x + 0.1 for name, x in factors.items()}
    with pytest.raises(FileNotFoundError, match="an adapter on the hub"):
        models.load_lora(lm, "owner/other")
    models.save_lora(folder := tmp_path / "adapter", lm, factors)
    hub.folder, expected = folder, qat.with_lora(lm, factors)(IDS)
    np.testing.assert_array_equal(models.load_lora(lm, NAME)(IDS), expected)
    hub.go_offline()
    np.testing.assert_array_equal(models.load_lora(lm, NAME)(IDS), expected)
