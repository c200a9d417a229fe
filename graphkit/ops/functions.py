"""`Function` and its relatives."""

from collections.abc import Callable
from typing import Any

from graphkit.files import FileName
from graphkit.graph.function import Function
from graphkit.graph.nodes import CloneMethod
from graphkit.graph.saving import ModelFormat
from graphkit.graph.user_function import UserFunction

__all__ = [
    "BlockFunction",
    "CloneMethod",
    "Function",
    "ModelFormat",
    "UserFunction",
    "load_model",
    "typemap",
]


def BlockFunction(op_name: str, name: str) -> Callable[[Callable[..., Any]], Function]:
    """A decorator like `@Function`, whose graph looks like a single node of the kind `op_name`."""
    return lambda f: Function(f, make_block=True, op_name=op_name, name=name)


def load_model(
    model: FileName | bytes, device: Any = None, format: ModelFormat = ModelFormat.CNTKv2
) -> Function:
    """The same as `Function.load`.

    >>> C.plus(C.input_variable(2, name="x"), 1).save("successor.model")
    >>> C.load_model("successor.model").eval({"x": [[1, 2]]})
    array([[2., 3.]], dtype=float32)
    """
    return Function.load(model, device, format)


def typemap(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` itself. CNTK needs this decorator to wrap native results, and graphkit has none."""
    return f
