"""Reading a file that may come from anyone."""

from __future__ import annotations

import functools

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from graphkit.files import FileName, user_path
from graphkit.graph.function import Function
from graphkit.ir import ShapeError
from graphkit.onnx.reading.call import Unsupported
from graphkit.onnx.reading.interpreter import nodes_in
from graphkit.onnx.reading.model import to_function

#: Functions that call each other twice can make a small file stand for a vast graph.
_MAX_INLINED_NODES = 10**6


def load(source: FileName | bytes) -> Function:
    """The function in a file, or in its bytes."""
    what = "the data" if isinstance(source, bytes) else str(source)
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
        else:  # onnx refuses external data from outside the model's folder
            model = onnx.load_model(user_path(source), format="protobuf")
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
        return to_function(with_functions_inlined(model))
    except (Unsupported, ShapeError):
        raise
    except (
        DecodeError,
        onnx.checker.ValidationError,
        ValueError,
        TypeError,
        LookupError,
        RuntimeError,
    ) as error:
        raise ValueError(f"{what} is not a valid ONNX model: {error}") from None


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without local functions."""
    bodies = {(x.domain, x.name, x.overload): x.node for x in model.functions}
    if not bodies:
        return model

    @functools.cache
    def size(key: tuple[str, str, str] | None) -> int:
        nodes = nodes_in(model.graph.node if key is None else bodies[key])
        called = [(x.domain, x.op_type, x.overload) for x in nodes]
        return sum(size(x) if x in bodies else 1 for x in called)

    try:
        count = size(None)
    except RecursionError:
        raise ValueError("its functions call themselves") from None
    if count > _MAX_INLINED_NODES:
        raise Unsupported(f"the model's functions stand for over {_MAX_INLINED_NODES:,} nodes.")
    return onnx.inliner.inline_local_functions(model)
