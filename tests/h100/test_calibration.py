"""The programs of calibration and GPTQ, at the sizes of Llama 3's 8B and 70B models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import Format
from bitfold._compat.runtime import UNTUNED
from bitfold.formats.levels import LEVEL_SETS
from bitfold.models import network
from bitfold.models.compress import layerwise
from bitfold.models.families.building_blocks import scope
from bitfold.models.families.llama import Llama
from bitfold.models.metadata.settings import Settings
from bitfold.ptq import cholesky, device_sums, encoding, gptq
from bitfold.ptq.feedback import row_rounder
from bitfold.ptq.stand_in import STAND_IN
from bitfold.ptq.statistics import output_blocks, statistics_bytes
from bitfold.transform.planning import Target

from .programs import Compiled, array, packed

pytestmark = pytest.mark.slow

floats, ints = (functools.partial(array, dtype=dtype) for dtype in (jnp.float32, jnp.int32))
ROTATED = Format(channels="rotated")


def compiled(jitted, static, *args, device):
    """Also returns the bytes of its scratch and results."""
    function = functools.partial(jitted.__wrapped__, *static)
    program = Compiled(function, *args, device=device, compiler_options=UNTUNED)
    results = jax.tree.leaves(jax.eval_shape(function, *args))
    return program, program.scratch + sum(x.size * x.dtype.itemsize for x in results)


def assert_never_waits_for_the_host(program):
    assert "callback" not in program.text
    assert all("known_trip_count" in each.attributes for each in program.control_flow())


@pytest.mark.parametrize(("width", "inner"), [(4096, 14336), (8192, 28672)])
def test_a_layers_sums_fit_the_memory_that_is_set_aside(gpus, either, width, inner):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": width // 128}
    others = {"num_hidden_layers": 1, "num_key_value_heads": 8, "vocab_size": 1024}
    config = Llama.read(Settings(sizes | others | {"max_position_embeddings": 256}))
    recorder, shapes = device_sums.DeviceRecorder(), scope(config.shapes(), config.layer_prefix(0))
    params = {
        name: recorder.observe(packed(STAND_IN, *shape)) if len(shape) > 1 else floats(*shape)
        for name, shape in shapes.items()
    }
    x = floats(recorder.max_activations // (256 * inner), 256, width)
    bound = layerwise._block, config, network.first_of_each_kind(config)[0]
    program, size = compiled(
        layerwise._backward, [bound], params, (x, None), None, x, device=gpus[0]
    )
    assert_never_waits_for_the_host(program)
    sums = sum(statistics_bytes(Target(floats(*s), (0,))) for s in shapes.values() if len(s) > 1)
    assert sums + size <= device_sums._COPIES * sums


@pytest.mark.parametrize("depth", [14336, 28672])
def test_factoring_fits_the_memory_that_is_set_aside(gpus, plain, depth):
    hessian, scalar = floats(depth, depth), floats()
    rotate = functools.partial(encoding._both_sides_in_stored_basis.__wrapped__, format=ROTATED)
    rotation, first = compiled(
        jax.jit(rotate), [], hessian, array(depth, dtype=np.float16), device=gpus[0]
    )
    factoring, second = compiled(
        cholesky._on_device, [], hessian, ints(depth), scalar, scalar, scalar, device=gpus[0]
    )
    assert "solver_potrf" in factoring.text
    assert not factoring.control_flow() and not rotation.control_flow()
    one = 4 * depth**2  # The rotated Hessian is held while it is factored.
    assert max(first, one + second) <= encoding._HESSIAN_COPIES * one


@pytest.mark.parametrize(
    ("grid", "depth", "columns"),
    [("trellis4", 14336, 4096), ("int4", 8192, 8192), ("trellis3", 28672, 2048)],
)
def test_a_matrix_is_rounded_by_one_program_with_few_launches(gpus, kernels, grid, depth, columns):
    (blocks, size), scales = output_blocks(columns, depth), floats(columns, 1)
    program, total = compiled(
        gptq._piece_on_device,
        [ROTATED, size // 8],
        row_rounder(LEVEL_SETS[grid]),
        (array(columns, depth), array(depth, dtype=np.float16)),
        (scales, scales, ints(depth), floats(columns)),
        (ints(depth), ints(depth), floats(depth, depth)),
        (ints(blocks, size), ints(columns), [floats(size, size)] * blocks),
        device=gpus[0],
    )
    assert_never_waits_for_the_host(program)
    (kernel,) = program.launches("feedback")
    assert sum(each.computation == kernel.computation for each in program.all_launches()) <= 12
    assert total <= 4 * (depth**2 + encoding._PIECE_COPIES * depth * columns)
