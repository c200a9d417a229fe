"""The container: a zip file with a header, one JSON document, and the document's arrays."""

import io
import json
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from graphkit.files import FileName, user_path
from graphkit.formats.encoding import decoded, encoded
from graphkit.formats.learner_states import require_sound
from graphkit.version import __version__

#: Raise it when an older release would misread new files, and convert old documents in `read`.
VERSION = 1
_HEADER, _DOCUMENT = "graphkit.json", "document.json"

#: The name of a file, or its contents.
Source: TypeAlias = FileName | bytes | bytearray | memoryview

#: The tag of `ir_version` or, if a writer left that out, of the producer's name or the graph.
ONNX_START = rb"[\x08\x12\x3a]"
#: The size of a JSON header as a u64, and its start. The first byte can be that of an ONNX file.
SAFETENSORS_START = rb'(?s).{4}\0{4}\{"'
#: How other files begin that users may take for ours.
_STRANGERS = {
    rb"\Z": "is empty",
    SAFETENSORS_START: "holds only weights. Build the model, and then call C.load_weights",
    rb"\x08[\x01\x02]\x12|ktnc|B\0C\0N\0": "was saved by CNTK, so only load_model can open it",
    ONNX_START: "is an ONNX model, so only load_model can open it",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?!PK\x03\x04)": "was not saved by graphkit or CNTK, and is not ONNX",
}


def write(path: Path, kind: str, document: Any) -> None:
    """Write a "model" or a "checkpoint". Equal documents give equal bytes."""
    header = {"kind": kind, "version": VERSION, "written_by": f"graphkit {__version__}"}
    with zipfile.ZipFile(path, "w") as archive:

        def store(array: np.ndarray) -> str:
            name = f"arrays/{len(archive.infolist()) - 1}.npy"
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)
            return name

        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        text = json.dumps(encoded(document, store))
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text, zipfile.ZIP_DEFLATED)


@contextmanager
def read(source: Source, kind: str) -> Iterator[Any]:
    """The whole document. If reading or using it fails, the ValueError names the file."""
    subject, file = opened(source)
    try:
        with file:
            document = _document(file, kind)
        yield document
    except Unusable as error:
        raise ValueError(f"{subject} {error}.") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:
        problem = error if isinstance(error, (ValueError, zipfile.BadZipFile)) else repr(error)
        raise ValueError(f"{subject} is damaged or incomplete: {problem}") from error


class Unusable(ValueError):
    """A file may be whole and still be of no use. The message goes on from the file's name."""


class MissingFileError(FileNotFoundError, ValueError):
    """Internal: Python programs expect the first of these, and CNTK programs the second."""


def opened(source: Source) -> tuple[str, IO[bytes]]:
    """What a message calls it, and its contents."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return "the data", io.BytesIO(source)
    try:
        file = user_path(source).open("rb")
    except FileNotFoundError as error:
        raise MissingFileError(error.errno, error.strerror, error.filename) from None
    except PermissionError:
        if user_path(source).is_dir():  # as Windows reports it
            raise IsADirectoryError(f"{source} is a directory; give the name of a file.") from None
        raise
    if file.seekable():
        return str(source), file
    with file:  # a pipe
        return str(source), io.BytesIO(file.read())


def _document(file: IO[bytes], kind: str) -> Any:
    start = file.read(32)
    for pattern, problem in _STRANGERS.items():
        if re.match(pattern, start):
            raise Unusable(problem)
    with zipfile.ZipFile(file) as archive:
        if _HEADER not in archive.namelist():
            raise Unusable("is a zip file that was not saved by graphkit")
        members = _Members(archive, file.seek(0, io.SEEK_END))
        header = json.loads(members.take(_HEADER))
        if header["version"] not in range(1, VERSION + 1):
            raise Unusable(
                f"is in version {header['version']} of the format, and this release reads up to "
                f"{VERSION}; upgrade graphkit"
            )
        if header["kind"] != kind:
            raise Unusable(f"is a {header['kind']}, not a {kind}")
        text = members.take(_DOCUMENT)
        document = json.loads(text, object_hook=lambda x: decoded(x, members.array))
    for state in document.get("learners", ()):
        require_sound(state)
    return document


class _Members:
    """The parts of an archive of `size` bytes. No size that it states is taken on trust."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive, self._unread = archive, {x.filename: x for x in archive.infolist()}
        if sum(x.compress_size for x in self._unread.values()) > size:
            raise ValueError("its parts claim more bytes than it has")

    def take(self, name: str) -> bytes:
        """Each is read once at most, so that a small file cannot stand for any amount of data."""
        if (info := self._unread.pop(name, None)) is None:
            raise ValueError(f"its part {name!r} is missing, or is used twice")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"its part {name!r} is packed by a method other than deflate")
        with self._archive.open(info) as member:
            return member.read(info.file_size + 1)  # reaching its end verifies its checksum

    def array(self, name: str) -> np.ndarray:
        """The array in a part."""
        file, npy = io.BytesIO(data := self.take(name)), np.lib.format
        is_short = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(
            file
        )
        if not dtype.hasobject and math.prod(shape) * dtype.itemsize != len(data) - file.tell():
            raise ValueError(f"its part {name!r} is not of the size that its shape {shape} needs")
        return npy.read_array(io.BytesIO(data), allow_pickle=False)
