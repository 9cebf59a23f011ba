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


def test_help_imports_no_jax_and_a_subpackage_hides_no_function():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_star_imports_every_public_name():
    exec("from bitfold import *", names := {})
    assert names.keys() - {"__builtins__"} == set(bitfold.__all__)
