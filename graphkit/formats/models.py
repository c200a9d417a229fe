"""Saving, loading and restoring a model."""

from __future__ import annotations

from graphkit import cntk_files
from graphkit.files import FileName, replacing, user_path
from graphkit.formats import archive
from graphkit.formats.building import build
from graphkit.formats.describing import Listing
from graphkit.formats.restoring import restorer
from graphkit.graph.callers import warn
from graphkit.graph.function import Function


def save(function: Function, filename: FileName, use_external_files: bool = False) -> None:
    """Write a model. External files get round ONNX's limit on size, and this format has none."""
    if user_path(filename).suffix.lower() == ".onnx":
        warn(
            f"{filename} will be in graphkit's own format, which no ONNX runtime reads. "
            "For ONNX, pass format=C.ModelFormat.ONNX."
        )
    with replacing(filename) as path:
        archive.write(path, "model", Listing(function).document())


def load(source: archive.Source) -> Function:
    """A new graph with values of its own, from a file of graphkit's or of CNTK's."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        if cntk_files.is_cntk_file(bytes(source[:8])):
            return cntk_files.load(bytes(source))
    elif (path := user_path(source)).is_file():
        with path.open("rb") as file:
            if cntk_files.is_cntk_file(file.peek(8)):
                return cntk_files.load(file.read(), str(source))
    with archive.read(source, "model") as document:
        return build(document)


def restore(function: Function, source: archive.Source) -> None:
    """Overwrite all of a graph's values, or none."""
    listing = Listing(function)
    with archive.read(source, "model") as document:
        restorer(listing, document)()
