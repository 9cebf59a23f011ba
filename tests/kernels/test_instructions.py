"""At full bandwidth, an H100 can issue about five instructions for each 4-bit weight."""

import re
import shutil
import subprocess
import sys

import pytest

from .test_builds import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


@pytest.fixture(scope="module")
def tables():
    """The command's two tables, each by its rows' names and then its columns'."""
    command = [sys.executable, "-m", "benchmarks.instructions", "sm_90"]
    output = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")

    def read(table):
        head, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
        return {row[0]: dict(zip(head, row, strict=True)) for row in rows}

    return [read(table) for table in output.split("\n\n")]


def test_every_codec_has_one_loop_for_a_row(tables):
    source = (ROOT / "kernels/cuda/levels.h").read_text("utf-8")
    assert set(tables[0]) == {name.lower() for name in re.findall(r"case Codec::k(\w+)", source)}
    assert all(float(row["ByRow"]) > 0.5 for row in tables[0].values())


@pytest.mark.parametrize(("codec", "most"), [("int4", 1.2), ("trellis4", 3)])
def test_a_row_takes_few_instructions_for_a_weight(tables, codec, most):
    assert float(tables[0][codec]["ByRow"]) <= most


def test_only_the_search_spills(tables):
    """That kernel was timed on a card as it is. With more registers, half as many would run."""
    assert [name for name, row in tables[1].items() if row["Spilled bytes"] != "0"] == [
        "FindNearest"
    ]
