"""Saving, loading and restoring a model."""

import re

from graphkit import cntk_files
from graphkit.files import FileName, replacing, user_path
from graphkit.formats import archive
from graphkit.formats.building import build
from graphkit.formats.describing import Listing
from graphkit.formats.restoring import as_saved, restorer
from graphkit.graph import upward
from graphkit.graph.data import Pause, StepLock
from graphkit.graph.function import Function


def save(function: Function, filename: FileName) -> None:
    """Write a model."""
    listing = Listing(function)
    with replacing(filename) as path, Pause(listing.items):
        archive.write(path, "model", listing.document())


def load(source: archive.Source) -> Function:
    """A new graph with values of its own."""
    return load_any(source)[1]


def load_any(source: archive.Source) -> tuple[str, Function]:
    """The name of the format, which the first bytes tell, and the model."""
    subject, file = archive.opened(source)
    with file:
        start = file.read(10)
        file.seek(0)
        if cntk_files.is_cntk_file(start):
            return "CNTK", cntk_files.load(file.read(), subject)
        if isinstance(source, (bytes, bytearray, memoryview)) or not user_path(source).is_file():
            source = file.read()  # a pipe can be read only once
    if re.match(archive.ONNX_START, start) and not re.match(archive.SAFETENSORS_START, start):
        return "ONNX", upward.load_onnx(source)
    with archive.read(source, "model") as document:
        return "graphkit", build(document)


def restore(function: Function, source: archive.Source) -> None:
    """Overwrite all of a graph's values, or none."""
    listing = Listing(function)
    with archive.read(source, "model") as document:
        restore_values = restorer(as_saved(listing, document), document)
    with StepLock(listing.items).step(), Pause(listing.items):  # neither read nor trained meanwhile
        restore_values()
