import os

import pytest

from shadegrad.core.files import replacing


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "kept"
    with replacing(path) as file:
        file.write(b"first")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"second")
        raise KeyboardInterrupt
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"first", [path])


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"), replacing(path):
        pass
    assert path.is_fifo()
