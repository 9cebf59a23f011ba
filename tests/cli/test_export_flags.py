# ruff: noqa: F811
import pytest

from ..models.checkpoints import edit_json
from .test_commands import shell  # noqa: F401


@pytest.mark.filterwarnings("ignore:A GGUF export changes")
def test_export_needs_a_flag_to_change_a_model_or_replace_a_file(shell, folder, tmp_path):
    edit_json(folder / "generation_config.json", eos_token_id=[1, 5, 6, 7])
    args = "export", folder, "--format", "gguf", "--out", (out := tmp_path / "m.gguf")
    out.write_text("mine")
    assert "--allow-changes" in shell.error(*args, "--overwrite")
    assert "--overwrite" in shell.error(*args, "--allow-changes")
    assert out.read_text() == "mine"
    assert shell.json(*args, "--allow-changes", "--overwrite")["bytes"] == out.stat().st_size > 4


def test_plot_keeps_an_existing_picture(shell, llama_folder, tmp_path):
    (out := tmp_path / "a.svg").write_text("mine")
    assert "--overwrite" in shell.error("plot", llama_folder, "--out", out)
    assert out.read_text() == "mine"
