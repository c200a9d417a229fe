"""ONNX files: `model.save(path, format=C.ModelFormat.ONNX)`.

`export` lowers the graph; `operators`, `windows` and `loops` spell the IR's ops in ONNX; and
`builder` keeps the names.
"""

from typing import Any

from graphkit.graph.formats import WRITERS, ModelFormat

__all__: list[str] = []


def _save(*arguments: Any) -> None:
    from graphkit.onnx.export import save  # importing onnx takes longer than all of graphkit

    save(*arguments)


WRITERS[ModelFormat.ONNX] = _save
