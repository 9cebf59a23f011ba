"""Every Python block and command of the docs runs, and so does every example."""

import importlib
import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from bitfold.cli import main

from .models.checkpoints import TEXT, llama_folder  # noqa: F401
from .models.encoder_checkpoints import sentence_folder  # noqa: F401

ROOT = pathlib.Path(__file__).parent.parent
# These download models, or train some.
SLOW = (
    "calibration",
    "encoders",
    "language-models",
    "lora",
    "replies",
    "speech",
    "training",
    "vector-quantization",
)
MARKS = {f"{name}.md": pytest.mark.slow for name in SLOW} | {"sharding.md": pytest.mark.devices}
MARKS["pytorch-and-onnx.md"] = [pytest.mark.slow, pytest.mark.libraries]
PAGES = [
    pytest.param(page, id=page.name, marks=MARKS.get(page.name, []))
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", [page.values[0] for page in PAGES], ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [page.values[0] for page in PAGES], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, llama_folder, sentence_folder, tmp_path, monkeypatch):  # noqa: F811
    """Tiny models stand in for the named ones. test_packaging.py does the installing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "notes.txt").write_text(TEXT, "utf-8")
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for index, line in enumerate(re.findall(r"(?:^|&& )bitfold (.*)", "".join(blocks), re.M)):
        for pattern, stand_in in {
            r"\bMODEL\b|HuggingFaceTB/\S+": llama_folder,
            r"sentence-transformers/\S+": sentence_folder,
            r"^demo$": f"demo {llama_folder}",
            r"\bDIR\b": f"folder{index}",
            r"--minutes \d+": "--steps 2",
        }.items():
            line = re.sub(pattern, str(stand_in), line)
        assert main(shlex.split(line, comments=True)) == 0, line


def test_the_first_page_and_the_sites_menu_list_every_page():
    pages = {page.name for page in ROOT.glob("docs/*.md")} - {"index.md"}
    for listing in ("docs/index.md", "mkdocs.yml"):
        assert pages <= set(re.findall(r"[\w-]+\.md", (ROOT / listing).read_text("utf-8")))


def listed_names():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    lists = re.findall(r"^::: (\S+)\s+options:\s+members: \[(.*?)\]", text, re.M | re.S)
    return {f"{package}.{name}" for package, names in lists for name in re.findall(r"\w+", names)}


def test_the_api_reference_lists_each_exported_name_and_no_other():
    packages = {name.rpartition(".")[0] for name in listed_names()}
    exported = {f"{p}.{name}" for p in packages for name in importlib.import_module(p).__all__}
    assert listed_names() == exported - (packages - {"bitfold.audit"})  # That is a function too.


@pytest.mark.slow
def test_the_site_builds_and_its_api_reference_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    html = (tmp_path / "api" / "index.html").read_text("utf-8")
    assert listed_names() - set(re.findall(r'id="([\w.]+)"', html)) <= {"bitfold.audit"}


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
