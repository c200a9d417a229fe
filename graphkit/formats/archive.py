"""The container: a zip file with a header, one JSON document, and the document's arrays."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from graphkit.files import FileName, user_path
from graphkit.formats.encoding import decoded, encoded
from graphkit.version import __version__

#: Raise it when an older release would misread new files, and convert old documents in `read`.
VERSION = 1
_HEADER, _DOCUMENT = "graphkit.json", "document.json"

#: The name of a file, or its contents.
Source: TypeAlias = FileName | bytes | bytearray | memoryview

#: How other files begin that users may take for ours.
_STRANGERS = {
    rb"\Z": "is empty",
    rb"\x08[\x01\x02]\x12|ktnc|B\0C\0N\0": "was saved by CNTK, so only load_model can open it",
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": (
        "is an ONNX model; open it with load_model(..., format=C.ModelFormat.ONNX)"
    ),
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?!PK\x03\x04)": "was not saved by graphkit",
}


def write(path: Path, kind: str, document: Any) -> None:
    """Write a "model" or a "checkpoint". Equal documents give equal bytes."""
    header = {"kind": kind, "version": VERSION, "written_by": f"graphkit {__version__}"}
    with zipfile.ZipFile(path, "w") as archive:

        def store(array: np.ndarray) -> str:
            name = f"arrays/{len(archive.infolist()) - 1}.npy"
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
            return name

        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        text = json.dumps(encoded(document, store))
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text, zipfile.ZIP_DEFLATED)


@contextmanager
def read(source: Source, kind: str) -> Iterator[Any]:
    """The whole document. If reading or using it fails, the ValueError names the file."""
    subject, file = _opened(source)
    try:
        with file:
            document = _document(file, kind)
        yield document
    except Unusable as error:
        raise ValueError(f"{subject} {error}.") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{subject} is damaged or incomplete: {error!r}") from error


class Unusable(ValueError):
    """A file may be whole and still be of no use. The message goes on from the file's name."""


class MissingFileError(FileNotFoundError, ValueError):
    """Internal: Python programs expect the first of these, and CNTK programs the second."""


def _opened(source: Source) -> tuple[str, IO[bytes]]:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return "the data", io.BytesIO(source)
    try:
        return str(source), user_path(source).open("rb")
    except FileNotFoundError as error:
        raise MissingFileError(error.errno, error.strerror, error.filename) from None


def _document(file: IO[bytes], kind: str) -> Any:
    start = file.read(32)
    for pattern, problem in _STRANGERS.items():
        if re.match(pattern, start):
            raise Unusable(problem)
    with zipfile.ZipFile(file) as archive:
        if _HEADER not in archive.namelist():
            raise Unusable("is a zip file that was not saved by graphkit")
        header = json.loads(archive.read(_HEADER))
        if header["version"] not in range(1, VERSION + 1):
            raise Unusable(
                f"is in version {header['version']} of the format, and this release reads up to "
                f"{VERSION}; upgrade graphkit"
            )
        if header["kind"] != kind:
            raise Unusable(f"is a {header['kind']}, not a {kind}")

        def fetch(name: str) -> np.ndarray:
            # Reading a member to its end is what verifies its checksum.
            return np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)

        return json.loads(archive.read(_DOCUMENT), object_hook=lambda x: decoded(x, fetch))
