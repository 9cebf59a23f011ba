"""T5 and BART compute and generate as in transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

import bitfold
from bitfold import models
from bitfold.cli import main
from bitfold.errors import InputError
from bitfold.models.families import t5

from ..checkpoints import TEXT, edit_json, edit_tensors
from ..encoder_decoder_checkpoints import KINDS, VOCABULARY, write_encoder_decoder

PROMPTS = [TEXT[:9], TEXT[20:130], TEXT[200:240]]
ARTICLE = (
    "summarize: The lighthouse on the northern cape was built in 1874, after three ships had been "
    "lost there in one winter. Its keepers lived beside it until 1962, when the lamp was made "
    "automatic. Last spring the town bought the building, and it will open as a museum in June."
)
REAL = "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"
GREEDY = {"num_beams": 1, "do_sample": False, "min_length": 0, "no_repeat_ngram_size": 0}


def their_tokens(theirs, model, text, count):
    ids = torch.tensor([model.tokenizer.encode(text)])
    new = count + len(model.opening) - 1
    found = theirs.generate(ids, max_new_tokens=new, forced_eos_token_id=None, **GREEDY)[0]
    return [id for id in found[len(model.opening) :].tolist() if id != theirs.config.eos_token_id]


@pytest.mark.filterwarnings("error::UserWarning:tests")
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_greedy_tokens_are_transformers(kind, tmp_path):
    theirs, model = write_encoder_decoder(tmp_path, kind), models.load(tmp_path)
    rng = np.random.default_rng(0)
    ids, source = (rng.integers(3, VOCABULARY, (2, length)) for length in (30, 45))
    mask = np.arange(45) < np.c_[[45, 7]]
    expected = theirs(*map(torch.tensor, (source, mask, ids))).logits
    np.testing.assert_allclose(model(ids, source, mask), expected, atol=2e-4)

    completions = models.generate_batch(model, PROMPTS, max_tokens=40)
    assert [each.ids for each in completions] == [
        their_tokens(theirs, model, p, 40) for p in PROMPTS
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_weights_give_transformers_tokens_and_keep_their_quality(name):
    theirs, model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), models.load(name)
    source = transformers.AutoTokenizer.from_pretrained(name)(ARTICLE).input_ids
    assert model.tokenizer.encode(ARTICLE) == source
    expected = their_tokens(theirs, model, ARTICLE, 30)
    assert models.generate(model, ARTICLE, max_tokens=30).ids == expected
    ids = np.array([[*model.opening, *expected]])
    with torch.no_grad():
        logits = theirs(torch.tensor([source]), decoder_input_ids=torch.tensor(ids)).logits
    np.testing.assert_allclose(model(ids, [source]), logits, atol=2e-3)
    packed = models.quantize(name, "int8")
    p, q = (jax.nn.log_softmax(each(ids, [source])) for each in (model, packed))
    assert (np.exp(p) * (p - q)).sum(-1).mean() < 0.01
    assert models.generate(packed, ARTICLE, max_tokens=5).ids == expected[:5]


@pytest.mark.parametrize(("count", "reach"), [(16, 128), (32, 128), (4, 20), (64, 256)])
def test_the_buckets_are_transformers(count, reach):
    distances = np.arange(2 * reach)
    theirs = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = theirs(-torch.tensor(distances), False, count, reach)
    np.testing.assert_array_equal(t5._buckets(distances, count, reach), expected)


@pytest.mark.parametrize(
    "recipe", ["int8", "a text", pytest.param("its own text", marks=pytest.mark.slow)]
)
def test_a_quantized_model_is_close_and_is_saved(t5_folder, recipe, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT, "utf-8")
    format = "int8" if recipe == "int8" else bitfold.Budget(8)
    calibration = tmp_path / "notes.txt" if recipe == "a text" else None
    models.save(tmp_path / "q", models.quantize(t5_folder, format, calibration=calibration))
    packed, original = models.load(tmp_path / "q"), models.load(t5_folder)
    assert 0 < models.evaluate(packed, TEXT, original, chunks=2, context=64).kl < 0.01
    assert not [w.path for w in bitfold.report(packed).weights if "dequantized" in w.note]
    alone = models.generate(packed, PROMPTS[1], max_tokens=20)
    assert models.generate_batch(packed, PROMPTS, max_tokens=20)[1] == alone
    assert models.generate(packed, PROMPTS[1], max_tokens=20, drafts=True) == alone


def test_the_first_half_of_a_chunk_is_the_source(tmp_path):
    theirs, model = write_encoder_decoder(tmp_path, "bart"), models.load(tmp_path)
    ids = [0, *range(10, 29)]
    inputs = torch.tensor([[*ids[:10], 2]]), None, torch.tensor([[2, 0, *ids[10:-1]]])
    loss = torch.nn.functional.cross_entropy(theirs(*inputs).logits[0, 2:], torch.tensor(ids[11:]))
    found = models.evaluate(model, ids, context=20)
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)


def test_the_commands_generate_and_measure(t5_folder, capsys):
    assert main(["generate", str(t5_folder), PROMPTS[0], "--max-tokens", "5", "--json"]) == 0
    expected = models.generate(models.load(t5_folder), PROMPTS[0], max_tokens=5).text
    assert json.loads(capsys.readouterr().out)["text"] == expected
    assert main(["bench", str(t5_folder), "--prompt-tokens", "8", "--new-tokens", "2"]) == 0
    assert main(["inspect", str(t5_folder)]) == 0


@pytest.mark.devices
def test_a_sharded_model_generates_alike(t5_folder):
    model = models.load(t5_folder)
    sharded = models.shard(model, jax.make_mesh((2,), ("model",)))
    expected, found = (models.generate_batch(m, PROMPTS, max_tokens=9) for m in (model, sharded))
    assert found == expected


def test_what_cannot_run_is_refused(t5_folder, tmp_path):
    model = models.load(t5_folder)
    with pytest.raises(InputError, match="encoder reads at most 2048"):
        models.generate(model, [5] * 2049)
    for call in (
        lambda: models.embed(model, ["Hello"]),
        lambda: models.export_gguf(tmp_path / "file.gguf", t5_folder),
        lambda: models.export_stablehlo(tmp_path / "file.hlo", t5_folder),
    ):
        with pytest.raises(InputError, match="needs a decoder alone"):
            call()

    write_encoder_decoder(tmp_path, "bart")
    edit_tensors(tmp_path, lambda tensors: tensors["final_logits_bias"].__iadd__(1))
    with pytest.raises(InputError, match="final_logits_bias"):
        models.load(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BartForSequenceClassification"])
    with pytest.raises(InputError, match="only the model ForConditionalGeneration"):
        models.load(tmp_path)
