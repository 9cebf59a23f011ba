import os

import pytest

from bitfold.io import atomic_file, atomic_folder


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_file_changes_only_when_its_write_ends_well(tmp_path):
    path = tmp_path / "new" / "file"
    with atomic_file(path) as draft:
        draft.write_text("old")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), listing(tmp_path)) == ("old", ["new", "new/file"])


def test_a_folder_is_replaced_only_on_request_and_only_whole(tmp_path):
    path = tmp_path / "model"
    path.mkdir()
    with atomic_folder(path) as draft:
        (draft / "old").touch()
    with pytest.raises(FileExistsError, match="not empty"), atomic_folder(path):
        pass
    with pytest.raises(RuntimeError), atomic_folder(path, overwrite=True) as draft:
        (draft / "half").touch()
        raise RuntimeError
    assert listing(tmp_path) == ["model", "model/old"]
    with atomic_folder(path, overwrite=True) as draft:
        (draft / "new").touch()
    assert listing(tmp_path) == ["model", "model/new"]


def test_targets_of_the_wrong_kind_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError), atomic_file(tmp_path):
        pass
    with pytest.raises(NotADirectoryError), atomic_folder("file", overwrite=True):
        pass
    with pytest.raises(OSError, match="Cannot write"), atomic_file("file/inside"):
        pass
    with pytest.raises(OSError, match="working directory"), atomic_folder(".", overwrite=True):
        pass
    assert listing(tmp_path) == ["file"]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a pipe"), atomic_file(tmp_path / "pipe"):
        pass
    assert (tmp_path / "pipe").is_fifo()


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with atomic_file("~draft/file") as draft:
        draft.write_text("kept")
    assert (tmp_path / "~draft/file").read_text() == "kept"
