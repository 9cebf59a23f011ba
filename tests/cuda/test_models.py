import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.ops.sampling import Sampling

from ..models.checkpoints import TEXT, random_ids, reference_logits, write_checkpoint
from ..models.encoder_decoder_checkpoints import write_encoder_decoder
from ..models.families.test_decoders import VARIANTS
from ..ops.test_matmul import assert_close, normal


@pytest.mark.slow
def test_a_model_runs_in_a_loop_with_int8_activations(path):
    def model(ws, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, ws)[0]

    ws, x = normal(3, 64, 64).astype(jnp.bfloat16), normal(2, 64).astype(jnp.bfloat16)
    qmodel = bitfold.quantize(functools.partial(model, jnp.asarray(ws)), "int8/rotated", x)
    assert_close(np.float32(qmodel(x)), np.float32(model(ws, x)), 0.03)
    assert "cuda, int8 activations" in str(bitfold.report(qmodel))
    assert [each.operands for each in bitfold.audit(qmodel, x).products] == [
        ("int8", "int8/rotated")
    ]


@pytest.mark.parametrize(
    ("format", "dtype", "activations"),
    [
        ("int4", "bfloat16", "bfloat16"),
        ("int4/rotated", "float32", "bfloat16"),
        ("int4", "float16", "float16"),
        ("int8/row/rotated", "bfloat16", "int8"),
    ],
)
def test_the_audit_does_not_blame_the_kernel_that_unpacks(path, format, dtype, activations):
    def model(w, x):
        return x @ jnp.tanh(x @ w).T

    w, x = bitfold.pack(normal(64, 64).astype(dtype), format), normal(130, 64).astype(dtype)
    audit = bitfold.audit(bitfold.intercept(model), w, x)
    assert [(each.kind, *each.operands) for each in audit.products] == [
        ("packed matmul", activations, format),
        ("matmul", dtype, dtype),
    ]
    assert audit.findings == []


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 70])
def test_a_fused_block_is_mapped_checkpointed_and_differentiated(path, rows):
    def block(up, bias, down, x):
        return x + jax.nn.gelu(jax.nn.standardize(x) @ up + bias) @ down

    def gradients(model):
        loss = jax.checkpoint(lambda x: jnp.square(model(x)).sum())
        return jax.jit(jax.vmap(jax.grad(loss)))(x)

    x, params = normal(2, rows, 64), (normal(64, 96) / 8, normal(96), normal(96, 64) / 8)
    qmodel = bitfold.quantize(functools.partial(block, *params), "int8", x[0])
    assert dict(bitfold.report(qmodel).fused) == {
        "layer norm + matmul + bias + tanh_gelu": 1,
        "matmul + residual": 1,
    }
    assert_close(gradients(qmodel), gradients(bitfold.dequantize(qmodel)), 0.03)


def test_a_symbolic_batch_steps_down_with_a_warning(path):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), jnp.float32)
    run = functools.partial(bitfold.matmul, w=bitfold.pack(normal(64, 32), "int4"))
    with pytest.warns(UserWarning, match="symbolic size runs slowly"):
        exported = jax.export.export(jax.jit(run))(x)
    assert_close(exported.call(x := normal(3, 64)), run(x), 1e-4)


@pytest.mark.slow
def test_a_language_model_is_calibrated_scored_and_run(path, tmp_path):
    shape = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path / "model", **shape)
    (tmp_path / "text").write_text(TEXT[:400], "utf-8")
    lm = models.quantize(folder, "int6/rotated", method="gptq", calibration=tmp_path / "text")
    assert models.evaluate(lm, TEXT, models.load(folder), chunks=1, context=32).kl < 0.01
    assert len(models.generate(lm, "the cat", max_tokens=3, stop_ids=()).ids) == 3
    assert models.bench(lm, 4, 2).decode_tokens_per_s > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "format"),
    [
        ("llama", "int8/rotated"),
        ("llama-biases-wide-heads", "int8/row"),
        ("qwen3-layer-types-bias", "int8"),
        ("gemma3_text", "int8"),
        ("gemma4_text-sharing", "int8"),
        ("gpt2", "int8"),
        ("phi3-partial-longrope", "int8"),
        ("qwen3_5_text", "int8"),
        ("mixtral", "int8/rotated"),
        ("gpt_oss", "int8"),
    ],
)
def test_the_engine_is_as_close_to_transformers_as_the_definitions(
    path, monkeypatch, tmp_path, variant, format
):
    """Two prompts share a step of prefill. They then decode together, until one goes on alone."""
    folder = write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant])
    lm = models.quantize(folder, format)
    jobs = [
        Job(random_ids(length, seed=length), new, Sampling.of(1), seed=0, top=5)
        for length, new in ((29, 7), (3, 4))
    ]
    list(Engine.for_jobs(lm, jobs).run(jobs))
    assert [len(job.logprobs) for job in jobs] == [7, 4]

    monkeypatch.setenv("BITFOLD_KERNELS", "reference")
    ids = np.int32([np.resize(job.tokens(0, job.length), 36) for job in jobs])
    original, defined = (
        np.asarray(jax.nn.log_softmax(x)) for x in (reference_logits(folder, ids), lm(ids))
    )
    found = {
        (row, position, id): logprob
        for row, job in enumerate(jobs)
        for position, each in enumerate(job.logprobs, len(job.prompt) - 1)
        for id, logprob in [(each.id, each.logprob), *each.top]
    }
    ours = np.mean([abs(logprob - original[place]) for place, logprob in found.items()])
    rounding = np.mean([abs(defined[place] - original[place]) for place in found])
    assert ours < 2 * rounding < 0.3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Attention runs slowly")  # T5's decoder adds a bias.
@pytest.mark.parametrize("kind", ["bart", "flan"])
def test_an_encoder_decoder_reads_its_sources(against_definition, kind, tmp_path):
    write_encoder_decoder(tmp_path, kind)
    model, prompts = models.load(tmp_path), [list(range(5, 45)), [7, 8, 9]]

    def logprobs():
        answers = models.generate_batch(model, prompts, max_tokens=4, logprobs=0, stop_ids=())
        return [[each.logprob for each in answer.logprobs] for answer in answers]

    np.testing.assert_allclose(*against_definition(logprobs), atol=1e-3)
