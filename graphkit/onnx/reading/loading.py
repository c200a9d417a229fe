"""Reading a file that may come from anyone."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphkit.files import FileName, user_path
from graphkit.graph.function import Function
from graphkit.ir import ShapeError
from graphkit.onnx.reading.call import Unsupported
from graphkit.onnx.reading.graphs import nodes_in
from graphkit.onnx.reading.model import to_function
from graphkit.onnx.reading.standard import has_schema, protos, schema_of
from graphkit.onnx.reading.weights import NeedsName, Weights, lift_external_tensors, mapped
from graphkit.onnx.reading.wire import structure_of

#: Functions that call each other twice can make a small file stand for a vast graph.
_MAX_INLINED_NODES = 10**6
_LFS_START = b"version https://git-lfs"
_LFS_ADVICE = "it is a Git LFS pointer; fetch the file with `git lfs pull`"


def load(source: FileName | bytes) -> Function:
    """The function in a file, or in its bytes. Nothing of it refers to either afterwards."""
    if isinstance(source, bytes):
        return _from_data(source, None, "the data")
    with mapped(path := user_path(source)) as data:
        return _from_data(data, path, str(source))


def _from_data(data: Any, path: Path | None, what: str) -> Function:
    try:
        model = with_functions_inlined(structure_of(data))
        _require_well_formed(model)
        with Weights(data, path) as weights:
            lift_external_tensors(model.graph, weights)
            return to_function(model, "follow", weights=weights)
    except (Unsupported, ShapeError, NeedsName):
        raise
    except (DecodeError, ValueError, TypeError, LookupError, RuntimeError) as error:
        problem = _LFS_ADVICE if data[: len(_LFS_START)] == _LFS_START else error
        raise ValueError(f"{what} is not a valid ONNX model: {problem}") from None


def _require_well_formed(model: protos.ModelProto) -> None:
    """Faults that would otherwise go unnoticed. onnx's checker is too strict for real files."""
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    if not model.opset_import:  # it comes after the graph, so the file may have been cut
        raise ValueError("it names no opset")
    given = {x.name for x in (*model.graph.input, *model.graph.initializer)}
    names = Counter([*given, *[name for node in model.graph.node for name in node.output if name]])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"it defines {repeated[0]!r} twice")
    opsets = {x.domain: x.version for x in model.opset_import}
    for node in nodes_in(model.graph.node):
        key = node.op_type, opsets.get(node.domain, 0), node.domain
        if has_schema(*key):
            schema = schema_of(*key)
            if not schema.min_input <= len(node.input) <= schema.max_input:
                raise ValueError(f"{node.op_type} cannot take {len(node.input)} inputs")


def with_functions_inlined(model: protos.ModelProto) -> protos.ModelProto:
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
    import onnx.inliner  # slow, and few models need it

    try:
        return onnx.inliner.inline_local_functions(model)
    except onnx.checker.ValidationError as error:
        raise ValueError(str(error)) from None
