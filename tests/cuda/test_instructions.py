"""At full bandwidth, an H100 can issue about five instructions for each 4-bit weight."""

import re
import shutil

import pytest

from benchmarks import instructions

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


@pytest.fixture(scope="module")
def kernels():
    return instructions.kernels("sm_90")


def test_every_codec_has_one_loop_for_a_row(kernels):
    source = (instructions.SOURCES / "levels.h").read_text("utf-8")
    codecs = {name.lower(): 1 for name in re.findall(r"case Codec::k(\w+)", source)}
    assert {codec: len(loops) for codec, loops in kernels["ByRow"].loops.items()} == codecs


@pytest.mark.parametrize(("codec", "most"), [("int4", 1.2), ("trellis4", 3)])
def test_a_row_takes_few_instructions_for_a_weight(kernels, codec, most):
    assert 0.5 < kernels["ByRow"].loops[codec][0] <= most


def test_nothing_spills(kernels):
    assert not [name for name, kernel in kernels.items() if kernel.spilled_bytes]
