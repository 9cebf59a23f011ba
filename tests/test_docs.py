"""Every Python block of the docs runs, and so does every example."""

import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parent.parent
DOWNLOADS = {"encoders.md", "language-models.md"}
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in DOWNLOADS else [])
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
