import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from bitfold import models

from ...hub import NAME, serving
from ..checkpoints import edit_json, random_ids
from ..encoder_checkpoints import write_encoder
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


def test_offline_a_language_model_names_the_files_that_it_may_lack(hub):
    fetch_as_transformers_would("tokenizer.json")
    hub.go_offline()
    with pytest.warns(UserWarning, match=r"may lack .*tokenizer_config\.json"):
        assert models.load(NAME).config.layers == 2


def test_offline_a_classifier_needs_no_pooling(hub, tmp_path):
    hub.folder = tmp_path / "classifier"
    write_encoder(hub.folder, "bert", "AutoModelForSequenceClassification")
    fetch_as_transformers_would("vocab.txt")
    hub.go_offline()
    with pytest.warns(UserWarning, match="may lack"):
        assert models.load(NAME).labels


def test_an_unsupported_hub_model_is_refused_before_its_weights_download(hub):
    edit_json(hub.folder / "config.json", model_type="t5")
    with pytest.raises(ValueError, match="t5"):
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
