import os
import subprocess
import sys

import pytest

from leaqi_torch.corpus.outputs import remove_leftovers, replace_atomically

KILLED_WRITER = """
import os, pathlib, sys
from leaqi_torch.corpus import outputs

target, moment = pathlib.Path(sys.argv[1]), sys.argv[2]
rename = pathlib.Path.rename
if moment == "between renames":
    outputs._exchange_directories = lambda *_: False
    pathlib.Path.rename = lambda *paths: (rename(*paths), os._exit(9))
outputs._remove_scratch = lambda _: os._exit(9)
with outputs.replace_atomically(target) as draft:
    draft.mkdir()
    (draft / "version").write_text("new")
    if moment == "while writing":
        os._exit(9)
"""


@pytest.mark.parametrize(
    ("moment", "expected"),
    [("while writing", "old"), ("between renames", "old"), ("after the exchange", "new")],
)
def test_a_kill_leaves_one_version_and_the_next_write_cleans_up(write, tmp_path, moment, expected):
    target = write("export/version", "old").parent
    write(".leaqi-notes/mine", "not ours")
    assert subprocess.call([sys.executable, "-c", KILLED_WRITER, target, moment]) == 9
    with replace_atomically(tmp_path / "other") as draft:
        draft.write_text("")
    assert (target / "version").read_text() == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == [".leaqi-notes", "export", "other"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs renameat2")
def test_a_directory_is_replaced_without_being_renamed_away(write, monkeypatch):
    target = write("export/version", "old").parent
    monkeypatch.setattr(type(target), "rename", lambda *_: pytest.fail("renamed"))
    with replace_atomically(target) as draft:
        draft.mkdir()
    assert not any(target.iterdir())


def test_a_running_writer_keeps_its_scratch_directory(tmp_path):
    with replace_atomically(tmp_path / "out") as draft:
        draft.write_text("kept")
        remove_leftovers(tmp_path)
    assert (tmp_path / "out").read_text() == "kept"


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_the_umask_decides_modes(tmp_path, umask):
    previous = os.umask(umask)
    try:
        with replace_atomically(tmp_path / "out") as draft:
            draft.mkdir()
            (draft / "weights").touch(0o600)
    finally:
        os.umask(previous)
    assert (tmp_path / "out" / "weights").stat().st_mode & 0o777 == 0o666 & ~umask
