"""ONNX files, through `Function.save` and `Function.load` with `format=C.ModelFormat.ONNX`.

The module `backend` is for ONNX's own test suite. Importing onnx takes longer than importing all of
graphkit, so nothing here does until it is used.
"""

from typing import Any

from graphkit.graph import upward
from graphkit.graph.function import Function
from graphkit.graph.nodes import sources_of
from graphkit.ir import postorder

__all__ = ["with_mode"]


def with_mode(model: Function, mode: str) -> Function:
    """A clone in which the imported `Dropout` and `BatchNormalization` nodes have another mode.

    In "follow", which `load_model` gives, they train when the model does. In "frozen", nothing is
    dropped, and the running statistics are used and left alone. In "file", they always do what the
    file says. The clone shares the model's inputs, parameters and statistics.
    """
    from graphkit.onnx.reading.call import MODES
    from graphkit.onnx.reading.node import OnnxNode

    if mode not in MODES:
        raise ValueError(f"a mode is 'follow', 'frozen' or 'file', not {mode!r}.")
    clone = model.clone("share", {x: x for x in model.arguments})
    for variable in postorder(clone.outputs, sources_of):
        if isinstance(variable.producer, OnnxNode):
            variable.producer.mode = mode
    return clone


def _save(*arguments: Any, **options: Any) -> None:
    from graphkit.onnx.writing.export import save

    save(*arguments, **options)


def _load(source: Any) -> Any:
    from graphkit.onnx.reading.loading import load

    return load(source)


upward.save_onnx, upward.load_onnx = _save, _load
