"""The element types in what JAX's primitives and bitfold's operations are lowered to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bitfold
from bitfold.testing import assert_lowering

ELEMENTS = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}
FLOATS = "bfloat16", "float16", "float32", "float64"
SIGNED, UNSIGNED = ([f"{kind}{bits}" for bits in (8, 16, 32, 64)] for kind in ("int", "uint"))
SHAPES = (2, 3), (), (4, 0, 1)


def cast(dtype):
    return lambda x: lax.convert_element_type(x, dtype)


def bitcast(dtype):
    return lambda x: lax.bitcast_convert_type(x, dtype)


UNARY = {
    "cbrt": lax.cbrt,
    "cosine": lax.cos,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "floor": lax.floor,
    "log_plus_one": lax.log1p,
    "reduce_precision": lambda x: lax.reduce_precision(x, 2, 2),
    "rsqrt": lax.rsqrt,
    "sine": lax.sin,
    "sqrt": lax.sqrt,
    "tan": lax.tan,
    "tanh": lax.tanh,
}
NUMBERS = *FLOATS, *SIGNED, *UNSIGNED
# What is on the line, the function, its operands' count and dtypes, and any other result's dtype.
# The facts are those that JAX's own FileCheck and jax2tf tests state.
PRIMITIVES = [
    *((name, f, 1, FLOATS, None) for name, f in UNARY.items()),
    ("abs", lax.abs, 1, (*FLOATS, *SIGNED), None),
    ("add", lax.add, 2, (*NUMBERS, "complex64", "complex128"), None),
    ("multiply", lambda x: x * 2, 1, NUMBERS, None),
    ("multiply", lambda x: x * 2.0, 1, FLOATS, None),
    ("maximum", lax.max, 2, NUMBERS, None),
    ("and", lax.bitwise_and, 2, ("bool", *SIGNED, *UNSIGNED), None),
    ("clamp", lax.clamp, 3, NUMBERS, None),
    ("compare{{.*}}LT{{.*}} FLOAT", lax.lt, 2, FLOATS, "bool"),
    ("compare{{.*}}LT{{.*}} SIGNED", lax.lt, 2, SIGNED, "bool"),
    ("compare{{.*}}LT{{.*}} UNSIGNED", lax.lt, 2, UNSIGNED, "bool"),
    ("compare{{.*}}NE{{.*}} FLOAT", cast(bool), 1, FLOATS, "bool"),
    ("convert", cast("float32"), 1, ("bool", "int8", "bfloat16", "float16"), "float32"),
    ("real", cast("float32"), 1, ["complex64"], "float32"),
    ("bitcast_convert", bitcast("uint16"), 1, ("bfloat16", "float16", "int16"), "uint16"),
]


def tensor(shape, dtype):
    return f"tensor<{'x'.join([*map(str, shape), ELEMENTS[dtype]])}>"


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    ("op", "f", "count", "dtypes", "result"), PRIMITIVES, ids=[p[0] for p in PRIMITIVES]
)
def test_a_primitive_gives_its_element_type(op, f, count, dtypes, result):
    for dtype in dtypes:
        for shape in SHAPES:
            checks = f"""
                CHECK-LABEL: TEST: {f.__name__} {dtype}[{",".join(map(str, shape))}]
                CHECK: stablehlo.{op}
                CHECK-SAME: {tensor(shape, result or dtype)}
            """
            with jax.enable_x64(dtype.endswith(("64", "128"))):
                assert_lowering(f, *[jax.ShapeDtypeStruct(shape, dtype)] * count, checks=checks)


@functools.cache
def packed(dtype, axis):
    return bitfold.pack(np.ones((64, 64), jnp.dtype(dtype)), "int4", axis)


def temporal_shift(x):
    return bitfold.temporal_shift(x, 2)


def operations(dtype):
    """For each: the call, the kernel that it reaches, and its result's shape and dtype."""
    x, table = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((8, 64), (64, 64)))
    heads, ids = jax.ShapeDtypeStruct((1, 8, 2, 32), dtype), jax.ShapeDtypeStruct((8,), "int32")
    video = jax.ShapeDtypeStruct((4, 2, 2, 8), dtype)
    stored = "float32" if dtype == "float64" else dtype
    return {
        "matmul": ((bitfold.matmul, x, packed(stored, 0)), True, (8, 64), dtype),
        "lookup": ((bitfold.lookup, packed(stored, 1), ids), True, (8, 64), stored),
        "attention": ((bitfold.attention, heads, heads, heads), True, heads.shape, dtype),
        "nearest": ((bitfold.vq.nearest, x, table), True, (8,), "int32"),
        "cross_entropy": ((bitfold.cross_entropy, x, table, ids), False, (8,), "float32"),
        "temporal_shift": ((temporal_shift, video), False, video.shape, dtype),
        "bernoulli": ((bitfold.bernoulli, jax.random.key(0), x), False, x.shape, "bool"),
    }


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", operations("float32"))
def test_an_operation_reaches_its_kernel_and_gives_its_type(name, dtype):
    (f, *args), has_kernel, shape, result = operations(dtype)[name]
    if has_kernel:
        inside = (
            f"CHECK-NOT: dot_general\nCHECK: custom_call @bitfold_{name}\nCHECK-NOT: dot_general"
        )
    else:
        inside = "CHECK-NOT: custom_call @bitfold"
    checks = f"""
        CHECK-LABEL: TEST: {name}
        CHECK: func.func public @main
        CHECK-SAME: -> ({tensor(shape, result)}
        {inside}
    """

    @functools.wraps(f)
    def on_one_device(*args):  # With several, a partitioned call would hide the kernel.
        mesh = jax.sharding.Mesh(jax.devices()[:1], "one")
        return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(*args)

    with jax.enable_x64(dtype == "float64"):
        assert_lowering(on_one_device, *args, checks=checks)
