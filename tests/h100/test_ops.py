import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import bitfold
from bitfold import matmul
from bitfold.formats.shards import leaf_specs
from bitfold.ops.backends.pages import Placement, page_shapes
from bitfold.ops.paged_attention import paged_attention

from .programs import HADAMARD, Compiled, array, packed

pytestmark = pytest.mark.slow
DEPTH, COLUMNS = 4096, 14336
SIZE = DEPTH * COLUMNS
HALF_BYTES = 2 * SIZE


@pytest.fixture
def compiled(gpus):
    return functools.partial(Compiled, device=gpus[0])


def chain(x, weights):
    return functools.reduce(matmul, weights, x)


@pytest.mark.parametrize(
    "format", ["int4/g128", "int3/asym", "int8", "nvfp4", "int4/affine", "trellis5/row/rotated"]
)
def test_one_row_is_summed_as_it_is_unpacked(plain, compiled, format):
    program = compiled(matmul, array(1, DEPTH), packed(format, DEPTH, COLUMNS))
    assert program.scratch < HALF_BYTES / 25


@pytest.mark.parametrize("rows", [2, 16, 100, 256, 2048, 8192])
def test_more_rows_meet_one_copy_in_their_own_type(plain, compiled, rows):
    program = compiled(matmul, array(rows, DEPTH), packed("int4/g128", DEPTH, COLUMNS))
    assert program.scratch <= 1.1 * HALF_BYTES
    assert program.products() == {"bf16"} and program.largest("f32") < SIZE / 10


@pytest.mark.parametrize(
    ("format", "dtype", "product"),
    [
        ("int4", jnp.float16, "f16"),
        ("trellis4/row/rotated", jnp.float32, "bf16"),
        ("int4/activations=float", jnp.float32, "f32"),
    ],
)
def test_the_format_and_the_activations_decide_the_type(plain, compiled, format, dtype, product):
    program = compiled(matmul, array(16, DEPTH, dtype=dtype), packed(format, DEPTH, COLUMNS))
    assert program.products(without=HADAMARD) == {product}


def test_a_loop_over_layers_and_siblings_unpacks_one_matrix_at_a_time(plain, compiled):
    def model(layers, x):
        def step(_, x):
            for gate, up, down in layers:
                x += ((x @ gate) * (x @ up)) @ down
            return x

        return jax.lax.fori_loop(0, 9, step, x)

    wide, deep = packed("int4", DEPTH, COLUMNS), packed("int4", COLUMNS, DEPTH)
    program = compiled(bitfold.intercept(model), [(wide, wide, deep)] * 3, array(16, DEPTH))
    assert program.scratch < 1.2 * HALF_BYTES and program.products() == {"bf16"}


def test_an_export_is_as_lean(plain, compiled, monkeypatch, tmp_path):
    monkeypatch.undo()  # It is made on a CPU.
    w = bitfold.pack(jax.random.normal(jax.random.key(0), (1024, 4096), jnp.bfloat16), "int4")
    bitfold.export_stablehlo(
        tmp_path / "file", lambda x: matmul(x, w), jnp.ones((2, 1024), w.dtype)
    )
    exported = jax.export.deserialize(bytearray((tmp_path / "file").read_bytes()))
    assert compiled(exported.call, array(1, 1024)).scratch < w.size / 5
    program = compiled(exported.call, array(16, 1024))
    assert program.scratch < 2.5 * w.size and program.products() == {"bf16"}


def test_a_mapped_row_is_multiplied_with_the_others(plain, compiled):
    mapped = jax.vmap(matmul, (0, None))
    program = compiled(mapped, array(2048, DEPTH), packed("int4/g128", DEPTH, COLUMNS))
    assert program.scratch <= 1.1 * HALF_BYTES and program.products() == {"bf16"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_gradients_unpack_one_matrix_at_a_time_in_half_precision(either, compiled, dtype):
    weights = [packed("int4", DEPTH, COLUMNS), packed("int4", COLUMNS, DEPTH)] * 2
    gradient = jax.grad(lambda x, ws: jnp.square(chain(x, ws)).sum())
    program = compiled(gradient, array(16, DEPTH, dtype=dtype), weights)
    assert program.scratch < 1.2 * HALF_BYTES and program.products() == {"bf16"}


@pytest.mark.parametrize("format", ["int8", "trellis4/row/rotated"])
def test_a_lookup_unpacks_its_rows_alone(either, compiled, format):
    table = packed(format, 128256, DEPTH, axis=1)
    assert compiled(bitfold.lookup, table, array(16, dtype=jnp.int32)).scratch < 2e6


def test_one_token_reads_its_experts_alone(either, compiled):
    picked = bitfold.intercept(lambda w, x, ids: jnp.einsum("ri,rio->ro", x, w[ids]))
    w = packed("int4", 8, DEPTH, COLUMNS, axis=1)
    program = compiled(picked, w, array(2, DEPTH), array(2, dtype=jnp.int32))
    assert program.scratch < HALF_BYTES / 25
    assert len(program.launches()) == (either == "kernels")


def test_many_tokens_meet_one_expert_at_a_time(either, compiled):
    w = packed("int4", 8, DEPTH, COLUMNS, axis=1)
    ragged = bitfold.intercept(lambda w, x, sizes: jax.lax.ragged_dot(x, w, sizes))
    program = compiled(ragged, w, array(128, DEPTH), array(8, dtype=jnp.int32))
    results = 4 * 128 * COLUMNS  # The kernel has these in float32, and as many partial sums.
    assert program.scratch < (1.5 * HALF_BYTES if either == "plain" else 2.1 * results)
    assert program.products() <= {"bf16"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8])
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (1, 4), (3, 1), (3, 4)])
def test_attention_copies_no_cache(plain, compiled, dtype, batch, queries):
    def attend(q, k, v, key_range, scales):
        options = dict(key_scale=scales, value_scale=scales) if dtype == jnp.int8 else {}
        return bitfold.attention(q, k, v, key_range=key_range, **options)

    cache = array(batch, 8192, 8, 128, dtype=dtype)
    scales, ranges = array(*cache.shape[:3], dtype="f4"), array(batch, queries, 2, dtype="i4")
    program = compiled(attend, array(batch, queries, 32, 128), cache, cache, ranges, scales)
    assert program.scratch < cache.size * 0.6  # Of what the keys take in int8.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (16, 16), (256, 16)])
def test_paged_attention_copies_no_pool(plain, compiled, dtype, tokens, sequences):
    def attend(pages, q, k, placement, positions):
        y, pages = paged_attention(q, k, k, pages, placement, positions, scale=1)
        return paged_attention(y, None, None, pages, placement, positions, scale=1)

    pages = page_shapes(2**15, 8, 128, dtype)
    q, k = array(tokens, 32, 128), array(tokens, 8, 128)
    placement = Placement(
        *(array(*s, dtype="i4") for s in [(sequences, 8192), [tokens], [sequences]])
    )
    program = compiled(attend, pages, q, k, placement, placement.sequences, donate_argnums=0)
    assert program.scratch < pages.data.size / 8
    assert dtype == jnp.int8 or program.products() <= {"bf16"}


def test_long_attention_holds_a_block_of_scores_and_multiplies_in_bfloat16(plain, compiled):
    q, k = array(1, 8192, 32, 128), array(1, 8192, 8, 128)
    program = compiled(lambda q, k, v: bitfold.attention(q, k, v, causal=True), q, k, k)
    assert program.products() == {"bf16"} and program.scratch < 32 * 8192**2 / 5


@pytest.mark.parametrize("format", ["int4/g128", "trellis4/row/rotated"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("rows", [1, 4, 128])
def test_a_few_rows_take_one_call_and_nothing_else(kernels, compiled, format, dtype, rows):
    program = compiled(matmul, array(rows, DEPTH, dtype=dtype), packed(format, DEPTH, COLUMNS))
    assert program.all_launches() == program.launches("matmul") and len(program.launches()) == 1
    assert program.scratch < (1e4 if rows == 1 else 0.15 * HALF_BYTES)


def test_siblings_of_any_formats_share_a_call(kernels, compiled):
    weights = [packed(f"{g}/row/rotated", DEPTH, 1024) for g in ("trellis3", "trellis5", "int8")]
    siblings = bitfold.intercept(lambda ws, x: [x @ w for w in ws])
    program = compiled(siblings, weights, array(64, DEPTH))
    assert program.all_launches() == program.launches("matmul") and len(program.launches()) == 1


@pytest.mark.parametrize(
    ("format", "product"),
    [("int4/g128", "bf16"), ("int6/g128/rotated", "bf16"), ("trellis4/row/rotated", "s8")],
)
def test_thousands_of_rows_go_to_xlas_product(kernels, compiled, format, product):
    rows = 2048
    program = compiled(matmul, array(rows, DEPTH), packed(format, DEPTH, COLUMNS))
    assert len(program.launches("unpack")) == 1 and program.products() == {product}
    assert len(program.all_launches()) <= 4 and not program.largest_copy()
    sums = 4 * rows * COLUMNS * (product == "s8")
    assert program.scratch <= 1.2 * HALF_BYTES / (2 if sums else 1) + sums


def test_a_loop_over_thousands_of_rows_unpacks_one_matrix_at_a_time(kernels, compiled):
    def model(weights, x):
        return jax.lax.fori_loop(0, 9, lambda _, x: chain(x, weights), x)

    weights = [packed("int4", DEPTH, COLUMNS), packed("int4", COLUMNS, DEPTH)] * 3
    assert compiled(model, weights, array(256, DEPTH)).scratch < 1.2 * HALF_BYTES


def test_a_half_precision_block_needs_no_launch_of_xlas(kernels, compiled):
    def block(w, x):
        wide = x.astype(jnp.float32)
        normal = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * w["gain"]
        hidden = jax.nn.gelu(normal.astype(x.dtype) @ w["up"] + w["bias"])
        return x + hidden @ w["down"]

    w = {"up": packed("int4", DEPTH, COLUMNS), "down": packed("int4", COLUMNS, DEPTH)}
    w |= {"gain": array(DEPTH), "bias": array(COLUMNS)}
    program = compiled(bitfold.intercept(block), w, array(64, DEPTH))
    assert program.all_launches() == program.launches("matmul") and len(program.launches()) == 2


@pytest.mark.devices
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_on_a_mesh_each_device_multiplies_its_own_part(either, gpus, rows, with_gradient):
    mesh = jax.sharding.Mesh(gpus, "d")

    def placed(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    wide, deep = packed("int4", DEPTH, COLUMNS), packed("int4", COLUMNS, DEPTH)
    weights = [
        jax.tree.map(placed, wide, leaf_specs(wide, (), "d", None)),
        jax.tree.map(placed, deep, leaf_specs(deep, (), None, "d")),
    ]
    function = jax.grad(lambda *a: jnp.square(chain(*a)).sum()) if with_gradient else chain
    program = Compiled(function, placed(array(rows, DEPTH), P()), weights)
    assert "all-gather" not in program.text and "all-reduce" in program.text
    assert program.scratch < 0.6 * HALF_BYTES and program.products() <= {"bf16"}
    assert len(program.launches("matmul")) == 2 * (either == "kernels")
