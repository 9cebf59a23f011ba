import os
import subprocess
import sys

import pytest

from bitfold.ops.backends.dispatch import kernels

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MATMUL = """
import numpy as np
y = bitfold.matmul(np.ones((4, 512), "f"), bitfold.pack(np.ones((512, 512), "f"), "int4"))
assert (y == 512).all()
"""


def python(code, **env):
    env = {**os.environ, **env}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
@linux_only
def test_importing_starts_nothing_so_a_forked_child_works():
    result = python(f"""
import os, sys, jax
before = len(os.listdir("/proc/self/task"))
import bitfold
assert len(os.listdir("/proc/self/task")) == before
assert not {{"flax", "tokenizers", "huggingface_hub", "typer", "torch"}} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 1)  # Refused once a back end has started.
if os.fork() == 0:
    exec({MATMUL!r})
    os._exit(0)
assert os.wait()[1] == 0
""")
    assert result.returncode == 0, result.stderr


@linux_only
def test_threads_follow_the_affinity_mask():
    pin = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})"
    result = python(
        f"{pin}; import bitfold; print(bitfold.ops.backends.cpu.threads())", BITFOLD_THREADS=""
    )
    assert result.stdout == "1\n"


def test_the_thread_count_can_be_set():
    result = python(
        f"import bitfold{MATMUL}print(bitfold.ops.backends.cpu.threads())", BITFOLD_THREADS="7"
    )
    assert result.stdout == "7\n"


@pytest.mark.slow
@pytest.mark.parametrize("count", ["0", "many"])
def test_a_bad_thread_count_is_refused(count):
    result = python("import bitfold; bitfold.ops.backends.cpu.threads()", BITFOLD_THREADS=count)
    assert f"BITFOLD_THREADS is '{count}'" in result.stderr


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "mmx")
    with pytest.raises(ValueError, match="portable and jax"):
        kernels()


def test_jobs_are_timed_only_on_request():
    result = python(f"""
import bitfold
from bitfold.ops.backends.cpu import time_jobs
{MATMUL}
assert time_jobs(on=True) == 0
{MATMUL}
assert time_jobs(on=False) > 0
""")
    assert result.returncode == 0, result.stderr
