"""Saving, loading and restoring a model."""

from __future__ import annotations

from graphkit.files import FileName, replacing
from graphkit.formats import archive
from graphkit.formats.building import build
from graphkit.formats.describing import Listing
from graphkit.formats.restoring import restorer
from graphkit.graph.function import Function


def save(function: Function, filename: FileName, use_external_files: bool = False) -> None:
    """Write a model. External files get round ONNX's limit on size, and this format has none."""
    with replacing(filename) as path:
        archive.write(path, "model", Listing(function).document())


def load(source: archive.Source) -> Function:
    """A new graph with values of its own."""
    with archive.read(source, "model") as document:
        return build(document)


def restore(function: Function, source: archive.Source) -> None:
    """Overwrite all of a graph's values, or none."""
    listing = Listing(function)
    with archive.read(source, "model") as document:
        restorer(listing, document)()
