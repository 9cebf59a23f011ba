"""The kernels are the default on a GPU that passes their check. Any other steps down."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold.errors import InputError
from bitfold.ops import cuda_check
from bitfold.ops.backends import cuda, dispatch, native
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.matmul import kernel_for

from ..models.checkpoints import write_checkpoint
from .conftest import HAS_GPU

PLATFORM_DEPENDENT = jax.lax.platform_dependent  # Before a fixture replaces it.


@pytest.fixture
def first_use(monkeypatch):
    """A process that has not yet chosen its kernels, on a machine that seems to have a GPU."""
    monkeypatch.delenv("BITFOLD_KERNELS", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    caches = cuda.library, dispatch._why_no_cuda
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def card(first_use, emulator, as_on_a_gpu, monkeypatch):
    if emulator:
        emulator.emulate_limits(4, 99 << 10)
        monkeypatch.setattr(cuda, "_check_devices", lambda: None)
        monkeypatch.setattr(cuda, "_MODULE", "bitfold")
        monkeypatch.setattr(native, "register", lambda *_: emulator)


def assert_steps_down(monkeypatch, cause, remedy):
    with pytest.warns(UserWarning, match=f"{cause}.*{remedy}.*plain JAX") as warnings:
        assert kernels() == kernels() == "jax"
    assert len(warnings) == 1 and warnings[0].filename == __file__
    assert cause in kernel_for(bitfold.Format("int4"))
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    with pytest.raises(InputError, match=f"{cause}.*{remedy}"):
        kernels()


@pytest.mark.filterwarnings("error")
def test_the_first_use_may_be_deep_in_a_trace(card):
    names, before = [], native.kernel_calls()

    def function(x):
        names.append(kernels())
        return x

    mesh, rows = jax.make_mesh((1,), ("rows",)), jax.P("rows")
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"), jax.numpy_rank_promotion("raise"):
        x = jax.ShapeDtypeStruct((2, 1), jnp.float32, sharding=rows)
        jax.eval_shape(jax.shard_map(jax.vmap(function), out_specs=rows), x)
    assert names == ["cuda"]
    assert set(native.kernel_calls() - before) >= set(cuda.OPS) - {"nearest"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("jax_enable_x64", True),
        ("jax_disable_jit", True),
        ("jax_debug_nans", True),
        ("jax_numpy_dtype_promotion", "strict"),
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_transfer_guard", "disallow"),
    ],
)
def test_no_setting_of_the_whole_process_fails_the_check(card, setting, value):
    before = jax.config.values[setting]
    jax.config.update(setting, value)
    try:
        assert kernels() == "cuda"
    finally:
        jax.config.update(setting, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "name"), [("matmul", "int8 matmul"), ("paged_attention", "paged attention")]
)
def test_one_wrong_number_fails_the_check(card, monkeypatch, function, name):
    right = getattr(cuda_check, function)

    def spoiled(*args, **options):
        return jax.tree.map(lambda y: y.at[..., -1].set(0), right(*args, **options))

    monkeypatch.setattr(cuda_check, function, spoiled)
    assert_steps_down(monkeypatch, name, "report")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("CUDA driver version is insufficient for CUDA runtime version", "Update NVIDIA's driver"),
        ("the provided PTX was compiled with an unsupported toolchain", "Update NVIDIA's driver"),
        ("no kernel image is available for execution on the device", "CUDAARCHS=native"),
        ("an illegal memory access was encountered", "start the program again"),
    ],
)
def test_an_error_of_cuda_is_given_its_remedy(card, monkeypatch, error, remedy):
    def fail():
        raise jax.errors.JaxRuntimeError(f"INTERNAL: {error}.\nMore.")

    monkeypatch.setattr(cuda, "checks", [fail])
    assert_steps_down(monkeypatch, error, remedy)


@pytest.mark.parametrize(
    ("kind", "capability", "cause", "remedy"),
    [
        ("Tesla T4", "7.5", "Tesla T4 is not an NVIDIA GPU of Ampere", "CUDA_VISIBLE_DEVICES"),
        ("AMD Instinct MI300X", "gfx942", "MI300X is not an NVIDIA GPU", "CUDA_VISIBLE_DEVICES"),
        ("NVIDIA B200", "10.0", "not built", "install from source"),
    ],
)
def test_another_card_or_build_steps_down(first_use, monkeypatch, kind, capability, cause, remedy):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(cuda, "_MODULE", "bitfold._absent")
    assert_steps_down(monkeypatch, cause, remedy)


@pytest.mark.filterwarnings("error")
def test_plain_jax_may_be_chosen_with_no_check(first_use, monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")
    assert kernel_for(bitfold.Format("int4")) == "plain JAX: BITFOLD_KERNELS=jax"


def test_a_program_on_the_cpu_gets_no_cuda_kernel(monkeypatch):
    monkeypatch.setattr(cuda, "library", lambda: None)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    monkeypatch.setattr(jax.lax, "platform_dependent", PLATFORM_DEPENDENT)
    x = np.ones((3, 96), np.float32)
    w = jax.device_put(bitfold.pack(x.T, "int4"), jax.devices("cpu")[0])
    before = native.kernel_calls()
    np.testing.assert_allclose(bitfold.matmul(x, w), np.full((3, 3), 96), 0.01)
    assert native.kernel_calls() == before


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_asking_for_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        kernels()


@pytest.mark.slow
def test_a_language_model_runs_on_the_cpu_of_a_machine_with_a_gpu(monkeypatch, tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral", num_local_experts=4)
    lm = bitfold.models.quantize(folder, "int8/rotated")
    lm = jax.device_put(lm, jax.devices("cpu")[0])
    expected = bitfold.models.generate(lm, "the cat", max_tokens=2, stop_ids=())
    monkeypatch.setattr(cuda, "library", lambda: None)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    monkeypatch.setattr(jax.lax, "platform_dependent", PLATFORM_DEPENDENT)
    jax.clear_caches()
    before = native.kernel_calls()
    with jax.default_device(jax.devices("cpu")[0]):
        assert bitfold.models.generate(lm, "the cat", max_tokens=2, stop_ids=()).ids == expected.ids
    assert native.kernel_calls() == before
