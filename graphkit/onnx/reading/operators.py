"""What ONNX and the rules say of an operator: whether it can run, on what, and how."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.ir import Node, ShapeError
from graphkit.onnx.reading import rules  # noqa: F401 (it fills RULES)
from graphkit.onnx.reading.call import RULES, Unsupported, dtype_of
from graphkit.onnx.reading.graphs import operator_of
from graphkit.onnx.reading.narrow_types import NARROW_TYPES
from graphkit.onnx.reading.rules.unofficial import UNOFFICIAL
from graphkit.onnx.reading.standard import has_schema, protos, schema_of
from graphkit.onnx.reading.tensors import array_of, element_type_of
from graphkit.onnx.reading.values import Narrow, Value

_KINDS = {"(float": "f", "(double": "f", "(int": "i", "(uint": "u", "(bool": "b"}
_ATTRIBUTES: dict[int, Callable[[Any], Any]] = {
    protos.AttributeProto.FLOAT: lambda x: x.f,
    protos.AttributeProto.INT: lambda x: x.i,
    protos.AttributeProto.STRING: lambda x: x.s.decode(),
    protos.AttributeProto.TENSOR: lambda x: array_of(x.t),
    protos.AttributeProto.GRAPH: lambda x: x.g,
    protos.AttributeProto.TYPE_PROTO: lambda x: x.tp,
    protos.AttributeProto.FLOATS: lambda x: list(x.floats),
    protos.AttributeProto.INTS: lambda x: list(x.ints),
    protos.AttributeProto.STRINGS: lambda x: [item.decode() for item in x.strings],
}


@functools.lru_cache(1024)
def schema_for(operator: str, opset: int, domain: str) -> Any:
    """That of the opset, or in another domain the newest. None if ONNX has none."""
    key = (operator, opset, "") if domain in ("", "ai.onnx") else (operator, domain)
    return schema_of(*key) if has_schema(*key) else None


def has_narrow_type(node: protos.NodeProto, inputs: Sequence[Value | None]) -> bool:
    """Whether an input has one, or the result is to."""
    wanted = [x.i for x in node.attribute if x.name == "output_dtype"]
    return any(isinstance(x, Narrow) for x in inputs) or any(x in NARROW_TYPES for x in wanted)


def obstacle(node: protos.NodeProto, opset: int) -> str | None:
    """Why a node cannot be run, as far as that shows without its inputs."""
    operator, schema = operator_of(node), schema_for(node.op_type, opset, node.domain)
    if operator == node.op_type and schema is None and operator not in UNOFFICIAL:
        return f"is not an operator of opset {opset}"
    if operator not in RULES:
        if schema is None:
            return f"is from the domain {node.domain!r}, and is not implemented"
        has_definition = schema.has_function or schema.has_context_dependent_function
        return None if has_definition else "is not implemented"
    if unknown := [x.name for x in node.attribute if x.name not in RULES[operator].attributes]:
        is_text = unknown[0].endswith("_strings")
        return f"has the attribute {unknown[0]!r}{', and strings are not supported' * is_text}"
    try:
        for attribute in node.attribute:
            if attribute.type == attribute.TENSOR:
                dtype_of(attribute.t.data_type)
    except Unsupported as error:
        return str(error)
    return None


def require_allowed_types(operator: str, opset: int, inputs: Sequence[Value | None]) -> None:
    """Rules trust a flag to be boolean, a count to be an integer, and so on."""
    if schema_for(operator, opset, "") is None:
        return
    for position, x in enumerate(inputs):
        if isinstance(x, Node) and _kind_of(x.dtype) not in _allowed_kinds(
            operator, opset, position
        ):
            raise ShapeError(
                f"has {x.dtype} for input {position} of {operator}, which ONNX forbids."
            )


def require_whole_numbers(node: protos.NodeProto, opset: int) -> None:
    """A float in the place of an axis or a length might fail only when the model runs."""
    for x in node.attribute:
        if x.type in (x.FLOAT, x.FLOATS) and x.name in _integer_attributes(
            node.op_type, opset, node.domain
        ):
            raise ShapeError(f"has a float for the attribute {x.name!r}, which takes integers.")


@functools.lru_cache(1024)
def _integer_attributes(operator: str, opset: int, domain: str) -> set[str]:
    schema = schema_for(operator, opset, domain)
    declared = schema.attributes.items() if schema else ()
    return {name for name, x in declared if x.type.name in ("INT", "INTS")}


def _kind_of(dtype: np.dtype) -> str:
    return "f" if ir.is_float(dtype) else dtype.kind


@functools.cache
def _allowed_kinds(operator: str, opset: int, position: int) -> set[str]:
    """NumPy's letters for them. Exporters often used a type before ONNX allowed it."""
    kinds = set()
    for schema in (schema_of(operator, opset), schema_of(operator)):
        for formal in schema.inputs[position : position + 1] or schema.inputs[-1:]:
            kinds |= {k for name, k in _KINDS.items() if any(name in x for x in formal.types)}
            if formal.type_str == "Tind":  # a clone may get its indices from graphkit's own ops
                kinds.add("f")
    return kinds


def attributes_of(node: protos.NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values."""
    return {x.name: _attribute(x) for x in node.attribute}


def _attribute(attribute: protos.AttributeProto) -> Any:
    if attribute.ref_attr_name or attribute.type not in _ATTRIBUTES:
        raise ShapeError(f"has no usable value for the attribute {attribute.name!r}.")
    return _ATTRIBUTES[attribute.type](attribute)


def definition_of(
    schema: Any, node: protos.NodeProto, inputs: list[Node | None], opset: int
) -> protos.FunctionProto:
    """The function that ONNX defines the node by."""
    versions = schema.all_function_opset_versions
    version = max([x for x in versions if x <= opset], default=min(versions))
    if version in schema.function_opset_versions:
        return protos.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [b"" if x is None else _type(x).SerializeToString() for x in inputs]
    build = schema.get_context_dependent_function_with_opset_version
    body = protos.FunctionProto.FromString(build(version, node.SerializeToString(), types))
    if not body.node:
        raise Unsupported("has inputs or attributes for which ONNX gives no definition")
    return body


def _type(node: Node) -> protos.TypeProto:
    dims = [{"dim_value": n} if isinstance(n, int) else {"dim_param": str(n)} for n in node.shape]
    tensor: Any = {"elem_type": element_type_of(node.dtype), "shape": {"dim": dims}}
    return protos.TypeProto(tensor_type=tensor)


def fill_in(node: protos.NodeProto, given: dict[str, protos.AttributeProto]) -> None:
    """Replace the attributes that refer to those of the caller."""
    for attribute in [x for x in node.attribute if x.ref_attr_name]:
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            node.attribute.remove(attribute)
