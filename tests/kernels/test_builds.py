"""The kernels, built in other ways: with sanitizers, and for Arm under qemu-user."""

import os
import pathlib
import platform
import shlex
import subprocess
import sys

import pytest

from bitfold.ops.backends import cpu

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
OPS = (
    "matmul",
    "lookup",
    "attention",
    "paged_attention",
    "delta_rule",
    "nearest",
    "fused",
    "routing",
    "sampling",
)
SUITE = [ROOT / "tests" / "ops" / f"test_{op}.py" for op in OPS]
SUITE += [
    ROOT / "tests/ops/backends" / f"test_{n}.py" for n in ("matrix_units", "trellis_rounding")
]
SANITIZE = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")


def build(folder, program, flags="", *options):
    options = [f"-DCMAKE_CXX_FLAGS={flags}", f"-DPython_EXECUTABLE={sys.executable}", *options]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DBITFOLD_TESTS=ON", *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", program, "--parallel", "2"], check=True)
    return str(folder / "tests" / "kernels" / program)


def run_suite(*runner):
    paths = os.pathsep.join([str(HERE), *sys.path])
    env = {**os.environ, "BITFOLD_RUNNER": shlex.join(runner), "PYTHONPATH": paths}
    env.pop("XLA_FLAGS", None)  # Only the C++ is on trial, so let XLA compile quickly.
    # The runner is reached by a callback, which XLA cannot make from a partitioned call.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "remote", "-k", "not sharded", *SUITE]
    return subprocess.run(command, env=env, cwd=ROOT).returncode


@pytest.fixture(scope="module")
def pool_test(tmp_path_factory):
    return build(tmp_path_factory.mktemp("pool"), "pool_test", "-O1")


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    return lambda program: build(folder, program, SANITIZE)


@pytest.mark.parametrize("check", ["once 4", "once 67", "all 67", "overlap 4", "sleep 4", "fork 4"])
def test_the_pool_passes_its_checks(pool_test, check):
    assert subprocess.run([pool_test, *check.split()]).returncode == 0


# For each CPU, its core and its capacity; a cgroup's quota; and the threads to use.
MACHINES = {
    "one core with two threads": ([(0, None)] * 2, None, 2),
    "a laptop's two kinds of core": (
        [(i // 2, 1024) for i in range(4)] + [(i, 600) for i in range(4, 12)],
        None,
        10,
    ),
    "a phone's little cores": ([(i, 1024 if i < 4 else 380) for i in range(8)], None, 4),
    "a server": ([(i % 64, None) for i in range(128)], None, 32),
    "a container": ([(i, None) for i in range(16)], "300000 100000", 3),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_default_is_a_thread_for_each_fast_core(pool_test, tmp_path, machine):
    cpus, quota, expected = MACHINES[machine]
    files = {"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/cpu.max": quota}
    for number, (core, capacity) in enumerate(cpus):
        siblings = ",".join(str(i) for i, (other, _) in enumerate(cpus) if other == core)
        folder = f"sys/devices/system/cpu/cpu{number}"
        files |= {f"{folder}/topology/thread_siblings_list": siblings}
        files |= {f"{folder}/cpu_capacity": capacity}
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    assert subprocess.run([pool_test, "default", str(len(cpus)), tmp_path]).returncode == expected


@pytest.mark.slow
def test_the_pool_has_no_data_race(tmp_path):
    program = build(tmp_path, "pool_test", "-O1 -g -fsanitize=thread")
    # ThreadSanitizer cannot follow a threaded fork.
    for check in ("once 4", "once 23", "all 23", "overlap 4", "sleep 4"):
        assert subprocess.run([program, *check.split()]).returncode == 0


@pytest.mark.slow
def test_every_path_passes_the_suite_under_address_sanitizer(sanitized):
    assert run_suite(sanitized("runner")) == 0


@pytest.mark.slow
@pytest.mark.skipif(cpu.instruction_sets()[:1] != ("avx512vnni",), reason="needs VNNI and no AMX")
def test_the_compiled_amx_path_gives_the_results_of_vnni(sanitized):
    assert subprocess.run([sanitized("amx_test")]).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the suite runs natively")
def test_arm_passes_the_suite_under_qemu(tmp_path):
    runner = build(
        tmp_path,
        "runner",
        "-O3 -static",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )

    def targets(model):
        return subprocess.check_output(["qemu-aarch64", "-cpu", model, runner], text=True).split()

    assert targets("cortex-a53") == ["portable"]
    assert targets("neoverse-n1") == ["neon", "portable"]
    assert targets("max,sve=off") == ["i8mm", "neon", "portable"]
    assert run_suite("qemu-aarch64", "-cpu", "max,sve=off", runner) == 0
