import errno
import os
import pathlib
import subprocess
import sys

import pytest

from bitfold.io.atomic import atomic_file, atomic_folder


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
    (path / "notes").touch()
    with atomic_folder(path, overwrite=True, stale=["old"]) as draft:
        (draft / "new").touch()
    assert listing(path) == ["new", "notes"]


def test_a_file_is_kept_without_overwrite_even_if_it_appears_during_the_write(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FileExistsError, match="--overwrite"), atomic_file(path, overwrite=False):
        path.write_text("theirs")
    with pytest.raises(FileExistsError, match="overwrite=True"), atomic_file(path, False):
        pytest.fail("No work should begin.")
    assert path.read_text() == "theirs"


def test_a_subfolder_with_the_name_of_a_new_file_is_kept(tmp_path):
    (tmp_path / "name").mkdir()
    (tmp_path / "name/notes").touch()
    with pytest.raises(OSError), atomic_folder(tmp_path, overwrite=True) as draft:
        (draft / "a").touch()
        (draft / "name").write_text("larger")
    assert listing(tmp_path) == ["name", "name/notes"]


def test_targets_of_the_wrong_kind_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError), atomic_file(tmp_path):
        pass
    with pytest.raises(NotADirectoryError), atomic_folder("file", overwrite=True):
        pass
    with pytest.raises(OSError, match="Cannot write"), atomic_file("file/inside"):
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


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder that cannot be renamed, and which nothing can be renamed into from outside."""
    (path := tmp_path / "mount").mkdir()
    (path / "lost+found").mkdir()

    def refusing(rename):
        def run(source, target):
            source, target = pathlib.Path(source), pathlib.Path(target)
            if path in (source, target):
                raise OSError(errno.EBUSY, "Device or resource busy")
            if source.is_relative_to(path) != target.is_relative_to(path):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            rename(source, target)

        return run

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return path


def test_a_mount_point_is_filled_and_refilled_whole(mount, tmp_path, monkeypatch):
    def write(*names):
        with atomic_folder(mount, overwrite=names != ("old",), stale=["old"]) as draft:
            for name in names:
                (draft / name).write_text(name)

    def interrupted(source, target, rename=pathlib.Path.rename):
        if source.name == "last" and target.parent == mount:
            raise KeyboardInterrupt
        rename(source, target)

    write("old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pathlib.Path, "rename", interrupted)
        write("a", "last")
    assert listing(tmp_path) == ["mount", "mount/lost+found", "mount/old"]
    write("new")
    assert listing(tmp_path) == ["mount", "mount/lost+found", "mount/new"]


@pytest.mark.slow
def test_a_later_write_removes_the_drafts_of_the_dead_and_spares_the_living(tmp_path):
    program = (
        "import os, sys; from bitfold.io.atomic import atomic_folder\n"
        "with atomic_folder(sys.argv[1]) as new: (new / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    with atomic_file(tmp_path / "living") as draft:
        assert subprocess.run([sys.executable, "-c", program, tmp_path / "dead"]).returncode == -9
        assert len(list(tmp_path.rglob("half"))) == 1
        with atomic_file(tmp_path / "later"):
            draft.write_text("kept")
    assert listing(tmp_path) == ["later", "living"] and (tmp_path / "living").read_text() == "kept"


def test_another_users_draft_is_no_obstacle(tmp_path, monkeypatch):
    (theirs := tmp_path / ".bitfold-00000000.partial").mkdir()

    def stat(path, stat=os.stat, **options):
        if pathlib.Path(path).parent == theirs:
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    with atomic_file(tmp_path / "file") as draft:
        draft.write_text("kept")
    assert sorted(os.listdir(tmp_path)) == [theirs.name, "file"]
