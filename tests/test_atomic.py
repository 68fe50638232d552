import os

import pytest

import workbench as wb
from workbench.atomic import atomic_path, write_text


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    write_text(target := tmp_path / "notes", "old")
    with pytest.raises(wb.WorkbenchError, match="disk is full"), atomic_path(target):
        raise OSError("the disk is full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_private_file_stays_private(tmp_path):
    (target := tmp_path / "notes").touch(0o600)
    write_text(target, "new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(wb.WorkbenchError, match="not a regular file"):
        write_text(pipe, "text")
    assert pipe.is_fifo()
