"""The package imports its parts on first use, and its names are the same in any order."""

import subprocess
import sys

import bitfold

HELP = """
import sys, bitfold
from bitfold.cli import main
from bitfold.cli.commands import COMMANDS

assert set(bitfold.__all__) < set(dir(bitfold)) and not hasattr(bitfold, "absent")
assert not any(main([*command, "--help"]) for command in [[], *zip(COMMANDS)])
assert main(["generate", "--absent"]) == 2
assert not {"jax", "numpy"} & sys.modules.keys()

from bitfold.audit import Finding
assert callable(bitfold.audit) and bitfold.errors.InputError and bitfold.qat.trainable
"""

THREADS = """
import bitfold
from concurrent.futures import ThreadPoolExecutor

names = ["matmul", "attention", "load", "quantize", "lookup", "vq", "qat", "models"]
assert all(ThreadPoolExecutor(len(names)).map(lambda name: getattr(bitfold, name), names))
"""


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_imports_no_jax_and_a_subpackage_hides_no_function():
    run(HELP)


def test_threads_may_all_be_the_first_to_use_the_package():
    run(THREADS)


def test_a_star_imports_every_public_name():
    exec("from bitfold import *", names := {})
    assert names.keys() - {"__builtins__"} == set(bitfold.__all__)
