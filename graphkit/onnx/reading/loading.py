"""Reading a file that may come from anyone."""

import functools
from collections import Counter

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
_LFS_START = b"version https://git-lfs"
_LFS_ADVICE = "it is a Git LFS pointer; fetch the file with `git lfs pull`"


def load(source: FileName | bytes) -> Function:
    """The function in a file, or in its bytes."""
    what = "the data" if isinstance(source, bytes) else str(source)
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
            if files := _weight_files(model):  # onnx would take any from the working folder
                raise Unsupported(f"the model's weights are in {files[0]!r}; load it by its name.")
        else:  # onnx refuses external data from outside the model's folder
            path = user_path(source)
            model = onnx.load_model(path, format="protobuf", load_external_data=False)
            if all((path.resolve().parent / x).exists() for x in _weight_files(model)):
                path = path.resolve()  # saving through a link puts them beside the file itself
            onnx.load_external_data_for_model(model, str(path.absolute().parent))
        model = with_functions_inlined(model)
        _require_well_formed(model)
        return to_function(model, "follow")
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
        problem = _LFS_ADVICE if _start_of(source).startswith(_LFS_START) else error
        raise ValueError(f"{what} is not a valid ONNX model: {problem}") from None


def _weight_files(model: onnx.ModelProto) -> list[str]:
    external = [x for x in model.graph.initializer if x.data_location == x.EXTERNAL]
    return [x.value for tensor in external for x in tensor.external_data if x.key == "location"]


def _start_of(source: FileName | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    with user_path(source).open("rb") as file:
        return file.read(len(_LFS_START))


def _require_well_formed(model: onnx.ModelProto) -> None:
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
        if onnx.defs.has(*key):
            schema = onnx.defs.get_schema(*key)
            if not schema.min_input <= len(node.input) <= schema.max_input:
                raise ValueError(f"{node.op_type} cannot take {len(node.input)} inputs")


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
