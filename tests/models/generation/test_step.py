"""What the compiled step consists of, and the memory that it works on."""

import collections
import re

import pytest

from bitfold import models
from bitfold.models.generation import programs
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.memory import sequence_bytes
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.backends.native import kernel_calls

from ..checkpoints import write_checkpoint
from ..families.test_decoders import VARIANTS

needs_kernels = pytest.mark.skipif(kernels() == "jax", reason="plain JAX is in use")


def compiled(lm, tokens, slots=1):
    arguments = Engine(lm, slots, lm.config.context).idle_arguments(tokens)
    return programs.step.lower(lm.config, lm.params, *arguments).compile()


def operations(lm, tokens):
    """Counts the custom calls, fusions and copies, but not what lies inside a fusion."""
    text = compiled(lm, tokens).as_text()
    fused = set(re.findall(r" fusion\(.*calls=%([\w.-]+)", text))
    bodies = re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    outer = "".join(body for name, body in bodies if name not in fused)
    return collections.Counter(re.findall(r" (custom-call|fusion|copy)\(", outer))


@needs_kernels
@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("llama", 1),
        ("qwen3", 32),
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in ("qwen2", "phi3", "granite")),
    ],
)
def test_a_dense_layer_is_five_kernel_calls_and_nothing_else(family, tokens, tmp_path):
    def count(layers):
        folder = write_checkpoint(
            tmp_path / str(layers), family, num_hidden_layers=layers, pad_token_id=0
        )
        return operations(models.quantize(folder, "int4"), tokens)

    one, three = count(1), count(3)
    assert three - one == {"custom-call": 2 * 5}
    assert one.total() <= 5 + 40


@needs_kernels
def test_every_matrix_reaches_a_kernel_once_a_token(int4):
    before = kernel_calls()
    models.generate(int4, [5], max_tokens=10, stop_ids=())
    # In each of 2 layers: Q, K and V together, the output, gate and up together, and down.
    calls = kernel_calls() - before
    assert (calls["matmul"], calls["lookup"], calls["paged_attention"]) == (10 * 9, 10, 10 * 2)


@needs_kernels
@pytest.mark.parametrize(
    ("read", "batch"), [(models.load, 1), (lambda folder: models.quantize(folder, "int4"), 2)]
)
def test_decoding_copies_neither_weights_nor_cache(read, batch, tmp_path):
    lm = read(write_checkpoint(tmp_path, vocab_size=2048, intermediate_size=1024))
    smallest_copy = min(sequence_bytes(lm, 2048, "float16") // 2, 4 * 96 * 1024)
    assert compiled(lm, batch, batch).memory_analysis().temp_size_in_bytes < smallest_copy


@needs_kernels
def test_by_default_115_kilobytes_a_token_give_a_context_over_30_000(tmp_path):
    sizes = {"num_hidden_layers": 28, "head_dim": 128, "max_position_embeddings": 40960}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 32}
    lm = models.load(write_checkpoint(tmp_path, "qwen3", **sizes))
    assert sequence_bytes(lm, 32, "float16") == 32 * 114_688
    assert Engine.serving(lm, 16, 4e9, cache="float16").context == 34_848


def test_sliding_layers_leave_the_memory_to_the_others(tmp_path):
    lm = models.load(write_checkpoint(tmp_path, "ministral", **VARIANTS["ministral"]))
    whole = sequence_bytes(lm, lm.config.context, "float32")
    limits = Engine.serving(lm, 1, whole).scheduler.limits
    assert limits.context == lm.config.context == 32 * limits.pages[0]
    assert min(limits.pages.values()) == 10  # The window, a chunk, and a page that both straddle.
