import functools
import re

import jax
import pytest
from jax.experimental import topologies

import bitfold
from bitfold import models
from bitfold.models.generation import programs
from bitfold.models.generation.engine import Engine

from .conftest import H100
from .programs import HADAMARD, Compiled

pytestmark = pytest.mark.slow
WIDTH = 1024
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": SHAPE,
    "qwen3": SHAPE,
    "gemma3_text": SHAPE | {"head_dim": 128, "sliding_window": 64},
    "mixtral": SHAPE | EXPERTS,
    "gpt2": {"n_embd": WIDTH, "n_positions": 512},
}
RECIPES = {
    "int4": ["int4/g128"],
    "default": ["trellis4/row/rotated", "trellis5/row/rotated", "int6/g128/rotated"],
}


@pytest.fixture
def step(gpus, checkpoint):
    def compile_step(family, formats, tokens, layers=2, slots=1, device=gpus[0], **options):
        """Compiles the engine's prefill or decoding, with each of the `formats` in turn."""
        depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": layers}
        lm = models.load(checkpoint(family, **FAMILIES[family], **depth))

        def pack(params):
            names = [name for name, w in params.items() if w.ndim > 1 and min(w.shape[-2:]) > 8]
            return params | {
                name: bitfold.pack(params[name], formats[i % len(formats)], params[name].ndim - 2)
                for i, name in enumerate(names)
            }

        lm = type(lm)(lm.config, jax.eval_shape(pack, lm.params), lm.tokenizer)
        arguments = Engine(lm, slots, 512, top=0).idle_arguments(tokens)
        run = functools.partial(programs.step, lm.config)
        return Compiled(run, lm.params, *arguments, device=device, donate_argnums=1, **options)

    return compile_step


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_unpacks_no_matrix_and_copies_no_cache(either, step, family):
    """Unpacked, a `WIDTH` x `WIDTH` projection has `2 * WIDTH**2` bytes in bfloat16.

    The plain path fuses a row's terms into their sum if the matrix is larger, as test_ops.py shows.
    Up to this size XLA writes them out, one matrix at a time: a float32 for every four weights.
    """
    program = step(family, ["trellis4/row/rotated", "int4"], 1)
    terms, activations = WIDTH**2, 12 * 4 * 2 * WIDTH  # A dozen float32 rows of the MLP.
    assert program.scratch < (terms + activations if either == "plain" else 0.8 * WIDTH**2)
    assert program.largest_copy() < 64 * 2 * 128  # The keys of the smallest cache, Gemma's window.


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_prefill_multiplies_in_bfloat16(plain, step, family):
    program = step(family, ["trellis4/row/rotated", "int4"], 32)
    # The router of four experts stays in float, and has as many numbers as a rotation.
    assert program.products(without=HADAMARD) == {"bf16"}
    assert program.largest("f32") < WIDTH**2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tokens", "products"), [(32, set()), (512, {"bf16", "s8"})])
def test_only_a_long_prefill_unpacks_matrices_for_xla(kernels, step, family, tokens, products):
    program = step(family, ["trellis4/row/rotated", "int4"], tokens)
    assert program.products(without=HADAMARD) == products
    assert not program.control_flow()


def kernel_launches(program):
    """Counts XLA's launches, and each of those that a handler makes."""
    scratch = (each for each in program.launches("matmul") if "u8" in dict(each.arrays))
    in_two = program.launches("paged_attention") + program.launches("sample")
    return len(program.all_launches()) + len(in_two) + 2 * len(list(scratch))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("family", "launches"),
    [
        ("llama", 6),  # Four matmuls, and two for attention.
        ("qwen3", 6),
        ("gpt2", 6),
        ("gemma3_text", 10),  # Two for the norm after each sublayer.
        ("mixtral", 14),  # Its MLP has five to route, two matmuls, and three around those.
    ],
)
def test_the_launches_of_a_decoding_layer(kernels, step, family, launches, recipe):
    two, five = (kernel_launches(step(family, RECIPES[recipe], 1, layers)) for layers in (2, 5))
    assert five - two <= 3 * launches
    assert two <= 2 * launches + 30


@pytest.mark.parametrize(
    ("family", "slots"), [("llama", 1), ("llama", 8), ("mixtral", 1), ("mixtral", 8)]
)
def test_a_decoding_step_is_one_cuda_graph(kernels, step, tmp_path, family, slots):
    # XLA records custom calls only from CUDA 12.3 on.
    versions = 'driver_version: "13.0.0" runtime_version: "13.0.0"'
    card = H100.replace("gpu_device_info {", "gpu_device_info { " + versions)
    [device] = topologies.get_topology_desc(
        "h100", "cuda", target_config=card, topology="1x1x1"
    ).devices
    options = {"compiler_options": {"xla_dump_to": str(tmp_path)}}
    program = step(family, RECIPES["default"], slots, slots=slots, device=device, **options)
    assert [each.opcode for each in program.control_flow()] == ["while"]
    [thunks] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    body = thunks.read_text().split("body:")[1]
    assert re.findall(r"^ {4}\d+: (\w+)", body, re.MULTILINE) == ["kCommandBuffer"]
