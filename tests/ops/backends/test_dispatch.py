"""An operation runs the first of its implementations that takes the whole call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold.ops.backends.dispatch import (
    ACCELERATORS,
    Backend,
    Op,
    cpu_kernel,
    cuda_kernel,
    kernels,
    xla,
)

CPU, CUDA = Backend("avx2", "cpu", "cpu"), Backend("cuda", "gpu", "cuda")


def up_to(rows):
    return lambda backend, x: f"there are over {rows} rows" if len(x) > rows else None


OP = Op(
    cpu_kernel(lambda instruction_set, x: x + len(instruction_set), up_to(2)),
    cuda_kernel(lambda x: x + 10, up_to(1)),
    cuda_kernel(lambda x: x + 20, up_to(2)),
    xla(jnp.sin, on=ACCELERATORS),
    xla(jnp.cos, up_to(3)),
    reference=jnp.negative,
)


@pytest.mark.parametrize(
    ("backend", "rows", "expected"),
    [
        (CPU, 2, 4),
        (CPU, 3, 1),
        (CPU, 4, 0),
        (CUDA, 1, 1),  # On a CPU.
        (Backend("jax", "cpu"), 1, 1),
        (Backend("reference", "cpu"), 1, 0),
    ],
)
def test_the_first_without_an_obstacle_runs(backend, rows, expected):
    np.testing.assert_array_equal(OP(backend, jnp.zeros(rows)), [expected] * rows)


@pytest.mark.parametrize(("platform", "step"), [("cpu", "cos"), ("cuda", "sin"), ("tpu", "sin")])
def test_without_kernels_each_platform_gets_its_own_code(platform, step):
    traced = jax.jit(lambda x: OP(Backend("jax", None), x)).trace(jnp.zeros(1))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert [name for name in ("sin", "cos") if f"stablehlo.{name}" in text] == [step]


@pytest.mark.parametrize(
    ("rows", "step"), [(1, "<1.000000e+01>"), (2, "<2.000000e+01>"), (3, "sine")]
)
def test_a_cuda_kernel_is_lowered_only_for_cuda(rows, step):
    traced = jax.jit(lambda x: OP(CUDA, x)).trace(jnp.zeros(rows))
    on_cuda, on_cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "cpu"))
    assert step in on_cuda and "cosine" not in on_cuda
    assert "cosine" in on_cpu and "stablehlo.add" not in on_cpu


def test_what_stands_in_for_a_cuda_kernel_is_traced_only_for_a_cpu():
    traces = []

    def definition(name, pair):
        traces.append(name)
        return {name: pair[0] * pair[1]}

    op = Op(cuda_kernel(lambda name, pair: {name: pair[0] + pair[1]}), reference=definition)
    run, x = jax.jit(lambda x: op(CUDA, "y", (x, 3))), jnp.arange(2.0)
    with jax.checking_leaks():
        run.trace(x).lower(lowering_platforms=("cuda",))
    assert traces == []
    for each in (run, jax.vmap(run)):
        np.testing.assert_array_equal(each(x)["y"], [0, 3])


@pytest.mark.filterwarnings("error")
def test_only_a_call_that_no_kernel_takes_is_warned_of():
    OP.warn_if_slow("It", CUDA, np.zeros(2))
    OP.warn_if_slow("It", Backend("jax", "gpu"), np.zeros(3))
    with pytest.warns(UserWarning, match="It runs slowly, in plain JAX: there are over 2 rows"):
        OP.warn_if_slow("It", CUDA, np.zeros(3))


def test_the_reference_is_the_same_program_on_every_platform(monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "reference")
    w, x = bitfold.pack(np.ones((64, 32), np.float32), "int4", activations="half"), jnp.ones(64)
    program = jax.make_jaxpr(lambda q: (bitfold.matmul(x, w), bitfold.attention(q, q, q)))
    text = str(program(jnp.ones((3, 2, 8), jnp.bfloat16)))
    assert kernels() == "reference"
    assert "platform_index" not in text and "ffi_call" not in text
