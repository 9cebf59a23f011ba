"""What a release stored opens whole, and computes what it did then."""

import shutil

import jax
import numpy as np
import pytest

import bitfold
from bitfold import models, qat

from . import samples
from .surface import FILES


@pytest.fixture(scope="module")
def outputs():
    return {name: y for file in FILES.glob("outputs*.npz") for name, y in np.load(file).items()}


def assert_close(found, expected):
    """Back ends may round activations differently, which moves a result by about 1%."""
    assert np.shape(found) == expected.shape
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore:.*runs slowly")
@pytest.mark.parametrize("name", samples.TREES)
def test_a_saved_model_has_the_same_weights_and_outputs(name, outputs):
    model = bitfold.load(FILES / f"{name}.safetensors", like=samples.TREES[name]())
    found = {f"{name} holds {key}": w for key, w in samples.decoded(model).items()}
    for key, w in found.items():
        np.testing.assert_allclose(w, outputs[key], atol=1e-5, err_msg=key)
    for key, y in model(samples.X).items():
        assert_close(found.setdefault(f"{name} gives {key}", y), outputs[f"{name} gives {key}"])
    assert set(found) == {key for key in outputs if key.startswith(f"{name} ")}


@pytest.mark.parametrize(("name", "part"), [("formats", str), ("fixed", lambda f: f.activations)])
def test_a_saved_model_has_its_report(name, part):
    model = bitfold.load(FILES / f"{name}.safetensors", like=samples.TREES[name]())
    weights = bitfold.report(model).weights
    assert [part(weight.format) for weight in weights] == [weight.path for weight in weights] != []


@pytest.mark.parametrize("name", samples.MODULES)
def test_a_saved_module_has_its_own_statistics_and_not_those_of_like(name, outputs):
    model = bitfold.load(FILES / f"{name}.safetensors", like=samples.MODULES[name]())
    assert_close(model(samples.X), outputs[name])


def test_orbax_restores_a_quantized_model(outputs):
    import orbax.checkpoint as ocp

    like = bitfold.load(FILES / "trellises.safetensors", like=samples.TREES["trellises"]())
    with ocp.StandardCheckpointer() as checkpointer:
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, like)
        restored = checkpointer.restore(FILES / "orbax", shapes)
    for name, y in restored(samples.X).items():
        assert_close(y, outputs[f"trellises gives {name}"])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", samples.LANGUAGE_MODELS)
def test_a_language_model_gives_the_same_ids_and_logits(name, outputs):
    lm = models.load(FILES / name)
    ids = lm.tokenizer.encode(samples.PROMPT)
    assert ids == outputs[f"{name} ids"].tolist()
    assert_close(lm([ids]), outputs[f"{name} logits"])


def test_lora_factors_still_fit_their_model(outputs):
    adapted = qat.with_lora(models.load(FILES / "default"), dict(np.load(FILES / "lora.npz")))
    assert_close(adapted(outputs["default ids"][None]), outputs["lora logits"])


def test_tuning_resumes_from_its_state(outputs, tmp_path):
    state = shutil.copy(FILES / "int4.tuning", tmp_path)
    pair = models.load(FILES / "int4"), models.load(FILES / "original")
    tuned = models.tune(*pair, text=FILES / "text", steps=2, state=state, progress=pytest.fail)
    assert_close(tuned(outputs["int4 ids"][None]), outputs["tuned logits"])


@pytest.mark.filterwarnings("error::UserWarning")
def test_encoders_give_the_same_results(outputs):
    bert, resnet = models.load(FILES / "bert"), models.load(FILES / "resnet")
    assert_close(models.embed(bert, samples.TEXTS), outputs["bert embeddings"])
    assert_close(resnet(resnet.preprocess(samples.IMAGES)), outputs["resnet logits"])
    assert resnet.labels == ("no", "maybe", "yes")
