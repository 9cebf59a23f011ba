"""The kernels, built in other ways: with sanitizers, and for Arm under qemu-user."""

import os
import pathlib
import platform
import shlex
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
OPS = "matmul", "lookup", "attention", "nearest", "fused"
SUITE = [ROOT / "tests" / "ops" / f"test_{op}.py" for op in OPS]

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


@pytest.mark.parametrize("check", ["once", "overlap", "sleep", "fork"])
def test_the_pool_passes_its_checks(pool_test, check):
    assert subprocess.run([pool_test, check]).returncode == 0


@pytest.mark.slow
def test_the_pool_has_no_data_race(tmp_path):
    program = build(tmp_path, "pool_test", "-O1 -g -fsanitize=thread")
    for check in ("once", "overlap", "sleep"):  # ThreadSanitizer cannot follow a threaded fork.
        assert subprocess.run([program, check]).returncode == 0


@pytest.mark.slow
def test_every_path_passes_the_suite_under_address_sanitizer(tmp_path):
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    assert run_suite(build(tmp_path, "runner", flags)) == 0


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the suite runs natively")
def test_neon_passes_the_suite_under_qemu(tmp_path):
    runner = build(
        tmp_path,
        "runner",
        "-O3 -static",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )

    def targets(cpu):
        return subprocess.check_output(["qemu-aarch64", "-cpu", cpu, runner], text=True).split()

    assert targets("cortex-a53") == ["portable"]
    assert targets("neoverse-n1") == ["neon", "portable"]
    assert run_suite("qemu-aarch64", "-cpu", "neoverse-n1", runner) == 0
