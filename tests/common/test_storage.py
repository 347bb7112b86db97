import os

import pytest

from ccdd.common import storage
from ccdd.common.storage import atomic_write, write_text


def test_two_writers_of_one_file_both_finish_and_the_last_wins(tmp_path):
    path = tmp_path / "result.json"
    with atomic_write(path) as slow:
        slow.write(b"the slow ")
        slow.flush()
        write_text(path, "the quick writer, whose text is longer")
        assert path.read_text() == "the quick writer, whose text is longer"
        slow.write(b"writer")
    assert path.read_text() == "the slow writer"
    assert os.listdir(tmp_path) == ["result.json"]


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    path = tmp_path / ("é" * 127)  # as long as a name can be
    write_text(path, "earlier")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_what_killed_writers_left_is_removed_and_other_files_stay(tmp_path):
    for name in (".a.ckpt.0123.partial", "b.partial"):
        (tmp_path / name).touch()
    storage.remove_partial_files(tmp_path)
    assert os.listdir(tmp_path) == ["b.partial"]
