"""The tests beside this one, in an emulator that is built with AddressSanitizer and UBSan."""

import os
import pathlib
import subprocess
import sys

import pytest

from ..kernels.test_builds import ROOT, SANITIZE, build
from .conftest import HAS_GPU

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(HAS_GPU or sys.platform != "linux", reason="needs the emulator"),
]

HERE = pathlib.Path(__file__).parent
# Its children, such as the one that renders chat templates, have too little memory for a sanitizer.
PYTEST = "import os, sys, pytest; del os.environ['LD_PRELOAD']; sys.exit(pytest.main())"
MISBEHAVE = """
import os, sys, jax.numpy as jnp
from bitfold.ops.backends import native
native.register(os.environ["BITFOLD_EMULATOR"], ["fault"], "_cuda", "cpu")
native.call("bitfold_fault_cuda", [(7,)], jnp.ones(7), fault=sys.argv[1])[0].block_until_ready()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with the sanitized emulator."""
    emulator = build(tmp_path_factory.mktemp("sanitized"), "emulator", f"{SANITIZE} -g1") + ".so"
    # The sanitizer must load first, and must find the C++ library then to follow exceptions.
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    env = os.environ | {
        "BITFOLD_EMULATOR": emulator,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    env.pop("XLA_FLAGS", None)  # Only the C++ is under test, so let XLA compile quickly.
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], env=env, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", ""),
        ("operand", "heap-buffer-overflow"),
        ("result", "heap-buffer-overflow"),
        ("shared", "heap-buffer-overflow"),
        ("alignment", "misaligned address"),
        ("change", "a kernel has changed an operand"),
    ],
)
def test_a_fault_of_one_element_is_seen(python, fault, report):
    done = python("-c", MISBEHAVE, fault)
    assert report in done.stderr and bool(done.returncode) == bool(report), done.stderr


@pytest.mark.parametrize(
    "name", sorted(path.name for path in HERE.glob("test_*.py") if not path.samefile(__file__))
)
def test_the_kernels_pass_under_the_sanitizers(python, name):
    # Capturing at the level of files would swallow a sanitizer's report.
    done = python("-c", PYTEST, "-xq", "--capture=sys", "-m", "slow or not slow", HERE / name)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]
