"""Every reader notices a file that changes after it was opened."""

import base64
import os

import pytest

import graphkit as C
from tests.io.helpers import X, write
from tests.io.test_cbf import cbf_bytes
from tests.io.test_image_files import BMP, STREAMS, zipped
from tests.systems.marks import posix_only


def image_list(path):
    (path.parent / "a").write_bytes(BMP)
    return C.io.ImageDeserializer(path, STREAMS)


def archive(path):
    return C.io.ImageDeserializer(write(path.parent, f"{path}@/a\t0\n"), STREAMS)


READERS = {
    "ctf": (b"|x 12\n" * 1000, lambda path: C.io.CTFDeserializer(path, X)),
    "cbf": (cbf_bytes(), C.io.CBFDeserializer),
    "image list": (b".../a\t0\n", image_list),
    "base64": (
        b"0\t" + base64.b64encode(BMP),
        lambda path: C.io.Base64ImageDeserializer(path, STREAMS),
    ),
    "archive": (zipped(BMP * 9), archive),
}


def edit_in_the_same_tick(path, data):
    status = path.stat()
    path.write_bytes(data[:3] + b"9" + data[4:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_the_end_later(path, data):
    path.write_bytes(data[:-2] + b"9" + data[-1:])
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**10))


CHANGES = {
    "longer": lambda path, data: path.write_bytes(data[:4] + data),
    "shorter": lambda path, data: path.write_bytes(data[:-2]),
    "deleted": lambda path, data: path.unlink(),
    "same tick": edit_in_the_same_tick,
    "same size": edit_the_end_later,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reader", READERS)
def test_changed_file_is_refused(tmp_path, reader, change):
    data, make = READERS[reader]
    (path := tmp_path / "data.zip").write_bytes(data)
    source = C.io.MinibatchSource(make(path), max_sweeps=1, max_errors=9)
    CHANGES[change](path, data)
    with pytest.raises(ValueError, match=r"data\.zip has (changed|been .*deleted) since it was"):
        source.next_minibatch(1)


@pytest.mark.parametrize("reader", READERS)
def test_only_a_small_file_may_be_written_again_with_the_same_bytes(tmp_path, monkeypatch, reader):
    data, make = READERS[reader]
    (path := tmp_path / "data.zip").write_bytes(data)
    small = C.io.MinibatchSource(make(path))
    monkeypatch.setattr(C.io.watched, "_SMALL_BYTES", 1)
    large = C.io.MinibatchSource(make(path))
    os.utime(path, ns=(0, 0))
    assert small.next_minibatch(1)
    with pytest.raises(ValueError, match="has changed"):
        large.next_minibatch(1)


def test_change_during_a_read_is_refused(tmp_path):
    path = write(tmp_path, "1")
    with pytest.raises(ValueError, match="has changed"), C.io.watched.WatchedFile(path).open():
        path.write_text("22")


@posix_only("named pipes among files")
def test_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a plain file"):
        C.io.CTFDeserializer(tmp_path / "pipe", X)
