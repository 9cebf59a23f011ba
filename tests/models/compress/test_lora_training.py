import json

import jax
import numpy as np
import optax
import pytest

from bitfold import models, qat
from bitfold.errors import InputError

from ..checkpoints import write_checkpoint
from ..families.test_decoders import VARIANTS

SHORT = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "the dog sat"}]
LONG = [*SHORT, {"role": "user", "content": "and then"}, {"role": "assistant", "content": "ran"}]


def losses_of(lm, examples, **options):
    losses = []
    factors = models.train_lora(lm, examples, on_step=lambda _, x: losses.append(x), **options)
    return factors, losses


def token_losses(lm, prompt, answer):
    ids = np.array([prompt + answer])
    every = optax.softmax_cross_entropy_with_integer_labels(lm(ids[:, :-1]), ids[:, 1:])
    return every[0, -len(answer) :].tolist()


def test_the_loss_counts_each_answer_with_its_stop_token_and_all_of_a_text(lm, tmp_path):
    records = {"messages": LONG}, {"text": "a <|end|> mat"}, {"text": " "}
    (path := tmp_path / "a.jsonl").write_text(
        "\r\n\r\n".join(map(json.dumps, records)), "utf-8-sig"
    )
    encode, chat = lm.tokenizer.encode, lm.tokenizer.encode_chat
    first, *rest = encode("a <|end|> mat", special=False)
    expected = token_losses(lm, [first], rest + encode("<|end|>"))
    for turn in (1, 3):
        expected += token_losses(lm, chat(LONG[:turn]), encode(LONG[turn]["content"] + "<|end|>"))
    _, losses = losses_of(lm, path, epochs=1, where=lambda name: "down" in name)
    assert losses == pytest.approx([np.mean(expected)], rel=1e-4)


def test_a_quantized_model_learns_an_answer_and_repeats_with_its_seed(int4):
    factors, losses = losses_of(int4, [{"messages": SHORT}], epochs=25, learning_rate=0.01)
    assert len(factors) == 2 * 7 * int4.config.layers
    completion = models.generate(qat.with_lora(int4, factors), SHORT[:1], max_tokens=20)
    assert completion.text == "the dog sat"
    assert losses_of(int4, [{"messages": SHORT}], epochs=2, learning_rate=0.01)[1] == losses[:2]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "no examples"),
        ([{"text": "a"}, {"prompt": "a"}], 'Example 2 .*"messages"'),
        ([{"messages": SHORT[:1]}], "Example 1 .* no answer"),
        ([{"messages": [SHORT[0], SHORT[1] | {"weight": 0}]}], "Example 1 .* no answer"),
        ([{"messages": [SHORT[0], SHORT[1] | {"weight": 0.5}]}], "Example 1 .* weight 0.5"),
        ([{"messages": [SHORT[0], SHORT[1] | {"content": 7}]}], "Example 1 .* Each message"),
        ([{"text": "cat " * 3000}], "Example 1 .* context holds 2048"),
    ],
)
def test_examples_that_cannot_be_learned_are_refused_before_any_step(int4, examples, message):
    with pytest.raises(InputError, match=message):
        models.train_lora(int4, examples, on_step=pytest.fail)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["gpt2", "gemma4_text-experts", "gpt_oss", "phi3-window", "qwen3_5_text"]
)
def test_other_families_and_their_tables_train_as_their_whole_models_would(variant, tmp_path):
    write_checkpoint(tmp_path, variant.partition("-")[0], **VARIANTS[variant])
    lm, text = models.quantize(tmp_path, "int4", activations="float"), "the cat sat on the mat"
    ids = np.array([lm.tokenizer.encode(text + "<|end|>")])

    def loss(factors):
        logits = qat.with_lora(lm, factors)(ids[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(qat.lora_factors(jax.random.key(0), lm))
    factors, losses = losses_of(lm, [{"text": text}], epochs=1, where=bool)
    assert losses == pytest.approx([float(value)], rel=1e-3)
    for name, gradient in gradients.items():  # Adam's first step has the gradient's signs.
        is_clear = abs(gradient) > 1e-2 * abs(gradient).max()
        assert (np.sign(factors[name]) == -np.sign(gradient))[is_clear].all(), name
