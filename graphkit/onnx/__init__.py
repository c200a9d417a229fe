"""ONNX files, through `Function.save` and `Function.load` with `format=C.ModelFormat.ONNX`.

The module `backend` is for ONNX's own test suite. Importing onnx takes longer than importing all of
graphkit, so nothing here does until it is used.
"""

from typing import Any

from graphkit.graph.formats import READERS, WRITERS, ModelFormat

__all__: list[str] = []


def _save(*arguments: Any, **options: Any) -> None:
    from graphkit.onnx.writing.export import save

    save(*arguments, **options)


def _load(source: Any) -> Any:
    from graphkit.onnx.reading.loading import load

    return load(source)


WRITERS[ModelFormat.ONNX], READERS[ModelFormat.ONNX] = _save, _load
