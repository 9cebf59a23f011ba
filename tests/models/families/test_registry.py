"""Families of a user's own, written against the public protocol alone."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import bitfold
from bitfold import models
from bitfold.models import families
from bitfold.models.families import registry
from bitfold.models.generation.completions import Request
from bitfold.models.generation.engine import Engine

from ..checkpoints import TEXT, byte_level_tokenizer, random_ids

HIDDEN, EXPERTS, VOCABULARY = 64, 3, 300


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(families.DecoderFamily):
    """Each layer keeps a decaying sum of its inputs, and mixes a stack of experts."""

    decay: float

    @classmethod
    def read(cls, settings):
        sizes = {"layers": 2, "hidden_size": HIDDEN, "vocabulary": VOCABULARY, "context": 2048}
        return cls(**sizes, tied=True, decay=settings.number("decay"))

    def body_shapes(self):
        block = {"mix.weight": (HIDDEN, HIDDEN), "experts": (EXPERTS, HIDDEN, HIDDEN)}
        return {f"layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}

    def initial_state(self, index, capacity, dtype):
        return {"sum": np.ones((1, HIDDEN), np.float32)}

    def block(self, index, params, x, state, positions):
        def step(total, token):
            value, is_real = token
            total = jnp.where(is_real[:, None], self.decay * total + value, total)
            return total, total

        start = jnp.ones_like(x[:, 0]) if state is None else state["sum"]
        values = families.linear(params, "mix", x).swapaxes(0, 1)
        total, totals = jax.lax.scan(step, start, (values, positions.mask.T))
        y = jnp.einsum("tbh,ehk->btek", jnp.tanh(totals), params["experts"])
        return x + y.mean(2) / (1 + index), state and {"sum": total}

    def final_norm(self, params, x):
        return x


class OwnCache(Recurrent):
    """Each token adds the mean of its sequence's values so far. It writes padding too."""

    def initial_state(self, index, capacity, dtype):
        return np.zeros((1, capacity, HIDDEN), np.float32)

    def block(self, index, params, x, state, positions):
        values = families.linear(params, "mix", x)
        if state is not None:
            write = jax.vmap(lambda *each: jax.lax.dynamic_update_slice_in_dim(*each, axis=0))
            values = state = write(state, values, positions.ids[:, 0])
        seen = jnp.arange(values.shape[1])[None, None] <= positions.ids[..., None]
        sums = jnp.where(seen[..., None], values[:, None], 0).sum(2)
        return x + sums / seen.sum(2, keepdims=True), state


class Forgetful(Recurrent):
    def initial_state(self, index, capacity, dtype):
        return families.empty_kv_cache(8, 1, HIDDEN, dtype)

    def block(self, index, params, x, state, positions):
        return families.attend(*[x[:, :, None]] * 3, state, positions.ids, window=9)


class MeanOfWords(families.TextEncoderFamily):
    embeddings = ("words",)

    @classmethod
    def read(cls, settings):
        return cls(layers=1, hidden_size=HIDDEN, vocabulary=VOCABULARY, context=32)

    def shapes(self):
        return {"words": (HIDDEN, VOCABULARY), "dense.weight": (HIDDEN, HIDDEN)}

    def hidden_states(self, params, ids, mask, segments):
        return families.linear(params, "dense", families.embed(params["words"], ids))


class MeanOfPixels(families.ImageEncoderFamily):
    @classmethod
    def read(cls, settings):
        return cls(layers=1, hidden_size=HIDDEN, image=(8, 8))

    def shapes(self):
        return {"dense.weight": (192, HIDDEN)}

    def forward(self, params, pixels):
        return families.linear(params, "dense", pixels.reshape(len(pixels), -1))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Registers a family, and writes a checkpoint for it. Returns the folder and the tensors."""
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))

    def write(family, **settings):
        families.register("mine", family)
        values, rng = {"model_type": "mine", **settings}, np.random.default_rng(0)
        shapes = family.read(families.Settings(values)).bind({}).shapes()
        tensors = {name: rng.normal(0, 0.15, shape).astype("f4") for name, shape in shapes.items()}
        stored = {name: w.T.copy() if w.ndim == 2 else w for name, w in tensors.items()}
        (folder := tmp_path / "mine").mkdir()
        safetensors.numpy.save_file(stored, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(values))
        (folder / "tokenizer.json").write_text(byte_level_tokenizer(), "utf-8")
        return folder, tensors

    return write


def test_a_state_that_is_no_kv_cache_survives_padding_and_batching(write):
    lm = models.load(write(Recurrent, decay=0.9)[0])
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 37, 508)]
    completions = models.generate_batch(lm, prompts, max_tokens=8, stop_ids=(), cache="int8")
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = lm([prompt + completion.ids])[0, len(prompt) - 1 : -1]
        assert completion.ids == logits.argmax(-1).tolist()


def test_a_familys_own_kv_cache_is_served_within_the_memory_limit(write):
    lm = models.load(write(OwnCache, decay=1)[0])
    engine = Engine.serving(lm, 2, 3e6)
    prompts = [random_ids(length, seed=length).tolist() for length in (3, 600, 610)]
    jobs = Request(lm, prompts, max_tokens=20).jobs
    list(engine.run(jobs))
    assert engine.context == 1024
    for prompt, job in zip(prompts, jobs, strict=True):
        logits = lm([np.resize(prompt + job.ids, 630).tolist()])[0, len(prompt) - 1 :][:20]
        assert job.ids == logits.argmax(-1).tolist()


def test_a_cache_that_keeps_less_than_attention_sees_is_refused(write):
    with pytest.raises(ValueError, match="keeps 8 tokens"):
        models.generate(models.load(write(Forgetful, decay=1)[0]), [5])


def test_stacked_experts_are_found_calibrated_packed_and_saved(write, tmp_path):
    folder, _ = write(Recurrent, decay=0.5)
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    plain, calibrated = (
        models.quantize(folder, "int3", **options)
        for options in ({}, {"method": "gptq", "calibration": text})
    )
    experts = calibrated.params["layers.1.experts"]
    assert (experts.format.grid, experts.stack, experts.axes) == ("int3", (EXPERTS,), (1,))
    models.save(tmp_path / "out", calibrated)
    before, after = (
        models.evaluate(lm, TEXT, models.load(folder), chunks=2, context=64).kl
        for lm in (plain, models.load(tmp_path / "out"))
    )
    assert after < 0.9 * before


def test_a_text_encoder_is_pooled_and_quantized(write):
    folder, tensors = write(MeanOfWords)
    encoder = models.quantize(folder, "int8", activations="float")
    ids = encoder.tokenizer.encode("the cat sat")
    expected = tensors["words"].T[ids].mean(0) @ tensors["dense.weight"]
    np.testing.assert_allclose(models.embed(encoder, ["the cat sat"])[0], expected, atol=3e-3)
    assert [row.uses for row in bitfold.report(encoder).weights] == [("lookup",), ("matmul",)]


def test_an_image_encoder_is_quantized(write):
    folder, tensors = write(MeanOfPixels)
    pixels = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
    encoder = models.quantize(folder, "int8", activations="float")
    expected = pixels.reshape(2, -1) @ tensors["dense.weight"]
    np.testing.assert_allclose(encoder(pixels), expected, atol=0.03)
    assert encoder.bits_per_weight == 8.5


def test_a_key_that_a_family_does_not_read_is_named(write):
    with pytest.warns(UserWarning, match="has squash, which bitfold does not apply"):
        models.load(write(Recurrent, decay=0.5, squash=True)[0])


def test_mistakes_name_their_cause(write, folder):
    with pytest.raises(TypeError, match="subclass of DecoderFamily"):
        families.register("mine", dict)
    with pytest.raises(TypeError, match="lacks forward, read, shapes"):
        families.register("mine", families.ImageEncoderFamily)
    (folder / "config.json").write_text('{"model_type": "mine"}')
    with pytest.raises(ValueError, match=r"'mine', which is not supported.*families\.register"):
        models.load(folder)
