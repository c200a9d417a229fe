"""A new graph from the entries of a file. Types are inferred again, which checks the entries."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, InferredDimension
from graphkit.formats.archive import Unusable
from graphkit.formats.describing import Entry, Item, uid_pattern
from graphkit.graph.data import as_dtype
from graphkit.graph.function import Function, as_function
from graphkit.graph.lower import (
    OPERATIONS,
    Lowering,
    Operation,
    OperationNode,
    Tensor,
    new_random_stream,
)
from graphkit.graph.nodes import (
    UNKNOWN,
    Block,
    Combine,
    Constant,
    GraphNode,
    Parameter,
    Stored,
    Type,
    Variable,
    as_dynamic_axes,
    as_shape,
    leaves_under,
    new_placeholder,
    new_variable,
    replace_placeholders,
    serial_numbers,
)
from graphkit.graph.saving import DESERIALIZERS
from graphkit.graph.user_function import UserFunction, user_function
from graphkit.initializer import Initializer
from graphkit.ir.sizes import Polynomial

#: The fields that building passes on as they are, so that nothing else would check them.
_FIELD_TYPES = {
    "serial": int,
    "opset": int,
    "op_name": str,
    "name": str,
    "needs_gradient": bool,
    "is_sparse": bool,
}
#: What an option cannot be, by its annotation. Users may have given it anything else that works.
_NEVER_OPTIONS: dict[Any, tuple[type, ...]] = {int: (float, str), float: (str,)}


def build(document: dict[str, Any]) -> Function:
    """The function that `Listing.document` describes."""
    builder = _Builder(document["entries"])
    signature = document["signature"] and [
        builder.variables[k, n] for k, n in document["signature"]
    ]
    return as_function(builder.nodes[document["root"]], signature)


class _Loaded(OperationNode):
    """No public function has checked its options, and shapes may be known only after loading."""

    is_loaded = True

    def run_definition(self, operands: list[Tensor], lowering: Lowering | None) -> Sequence[Tensor]:
        try:
            results = super().run_definition(operands, lowering)
            if all(isinstance(x.node.op, ir.Input) for x in operands):  # as when types are inferred
                _require_whole_lengths(results)
            return results
        except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
            raise ir.ShapeError(
                f"cannot work with the options that its file has, {self.attributes!r:.200}: "
                f"{error!r}"
            ) from error


def _require_whole_lengths(results: Sequence[Tensor]) -> None:
    for node in ir.toposort(x.node for x in results):
        if not all(isinstance(length, (int, Polynomial)) for length in node.shape):
            raise TypeError(f"{node.shape} is not a shape")


class _Builder:
    def __init__(self, entries: list[Entry]) -> None:
        self.nodes: dict[int, GraphNode] = {}
        self.variables: dict[tuple[int, int], Variable] = {}
        #: On a cycle, an input that is not built yet has a placeholder until it is.
        self._gaps: dict[Variable, tuple[int, int]] = {}
        for entry in entries:
            _require_plain_fields(entry)
        serial_numbers.skip_past(max(entry["serial"] for entry in entries))
        self._new_uids: dict[str, str] = {}
        for entry in entries:
            if entry.get("names_an_axis"):
                self._renumber(entry)
        for position, entry in enumerate(entries):
            self._add(position, entry)
        filled = {gap: self.variables[reference] for gap, reference in self._gaps.items()}
        replace_placeholders(Combine(list(self.variables.values()), ""), filled)

    def _renumber(self, entry: Entry) -> None:
        """Axes are equal if their names are, so two graphs must not name one after the same uid."""
        prefix = entry["uid"].removesuffix(str(entry["serial"]))
        entry["serial"] = next(serial_numbers)
        self._new_uids[entry["uid"]] = f"{prefix}{entry['serial']}"

    def _add(self, position: int, entry: Entry) -> None:
        item = self._item(entry, [self._input(k, n) for k, n in entry.get("inputs", ())])
        item.serial = entry["serial"]
        if isinstance(item, Variable):
            self.variables[position, 0] = item
            return
        self.nodes[position] = item
        item.custom_attributes = dict(entry.get("custom_attributes", {}))
        if not isinstance(item, Combine):
            for place, name in zip(range(len(item.outputs)), entry["output_names"], strict=True):
                self.variables[position, place] = item.outputs[place]
                item.outputs[place].given_name = name

    def _input(self, position: int, place: int) -> Variable:
        if (variable := self.variables.get((position, place))) is None:
            variable = new_placeholder()
            self._gaps[variable] = position, place
        return variable

    def _item(self, entry: Entry, inputs: list[Variable]) -> Item:
        match entry["kind"]:
            case "Input" | "Placeholder":
                return self._open_leaf(entry)
            case "Parameter" | "Constant":
                return _stored(entry)
            case "Argument":
                argument = new_placeholder(entry["name"])
                (argument.binding,) = inputs
                return argument
            case "Operation":
                return self._operation(entry, inputs)
            case "Block":
                return self._block(entry, inputs)
            case "Combine":
                if not inputs:
                    raise ValueError("it has a function without outputs")
                return Combine(inputs, entry["name"])
            case "OnnxNode":
                from graphkit.onnx.reading.node import OnnxNode

                return OnnxNode.from_entry(entry, inputs)
            case "UserFunction":
                return user_node(entry, inputs)
        raise Unusable(f"has a node of the unknown kind {entry['kind']!r}; upgrade graphkit")

    def _open_leaf(self, entry: Entry) -> Variable:
        shape, dtype, axes = entry["shape"], entry["dtype"], entry["dynamic_axes"]
        type = Type(
            None if shape is None else as_shape(shape),
            None if dtype is None else as_dtype(dtype),
            None if axes is None else as_dynamic_axes(self._with_new_uids(axes)),
        )
        if entry["kind"] == "Input" and any(part is None for part in type):
            raise ValueError(f"the input {entry['name']!r} lacks its shape, dtype or axes")
        leaf = new_variable(entry["kind"], type, entry["name"])
        leaf.carries_gradient, leaf.is_declared_sparse = entry["needs_gradient"], entry["is_sparse"]
        return leaf

    def _operation(self, entry: Entry, inputs: list[Variable]) -> GraphNode:
        key, saved = entry["key"], entry["attributes"]
        operation = OPERATIONS.get(key)
        if operation is None or saved.keys() - operation.options.parameters.keys():
            raise Unusable(
                f"uses the operation {key!r} with the options {list(saved)}, which this release "
                "does not have; upgrade graphkit"
            )
        if not operation.is_variadic and len(inputs) != len(operation.operands):
            raise ValueError(f"{key} has {len(inputs)} operands")
        given = operation.options.bind(**{k: self._with_new_uids(v) for k, v in saved.items()})
        given.apply_defaults()  # for the options that are newer than the file
        _check_options(operation, given.arguments, len(entry["output_names"]))
        node = _Loaded(operation, inputs, dict(given.arguments), entry["name"])
        if "random_state" in entry:
            node.random_stream = new_random_stream(0)
            node.random_stream.edit()[:] = entry["random_state"]
        if "state_shape" in entry:
            node.outputs[0].known = UNKNOWN._replace(shape=as_shape(entry["state_shape"]))
        return node

    def _block(self, entry: Entry, inputs: list[Variable]) -> GraphNode:
        block = Block.__new__(Block)  # its constructor would copy the body, and lose the uids
        block.op_name, block.body = entry["op_name"], self.nodes[entry["body"]]
        block.placeholders = [self.variables[k, n] for k, n in entry["arguments"]]
        GraphNode.__init__(block, inputs, entry["name"], len(block.body.outputs))
        own = inputs[: len(inputs) - len(block.placeholders)]
        if set(leaves_under(block.body.outputs)).difference(own, block.placeholders, self._gaps):
            raise ValueError(f"the block {block.op_name} uses a variable that it is not given")
        return block

    def _with_new_uids(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._with_new_uids, value))
        if not (self._new_uids and isinstance(value, Axis) and value.is_sequence_axis):
            return value
        pattern = "|".join(map(uid_pattern, self._new_uids))
        name = re.sub(pattern, lambda found: self._new_uids[found[0]], value.name)
        return Axis(name, value.is_ordered)


def _require_plain_fields(entry: Entry) -> None:
    fields = [(key, entry[key], kind) for key, kind in _FIELD_TYPES.items() if key in entry]
    fields += [("output name", name, str) for name in entry.get("output_names", ())]
    for key, value, kind in fields:
        if not isinstance(value, kind):
            raise ValueError(f"it has {value!r:.40} for a node's {key}")


def _check_options(operation: Operation, attributes: dict[str, Any], outputs: int) -> None:
    """Some become lengths, dtypes or numbers of outputs without passing through the definition."""
    for key, value in attributes.items():
        declared = operation.options.parameters[key].annotation
        declared = next((x for x in _NEVER_OPTIONS if declared in (x, x | None)), None)
        if declared is int and isinstance(value, float) and value.is_integer():
            attributes[key] = int(value)
        elif isinstance(value, _NEVER_OPTIONS.get(declared, ())):
            raise ValueError(f"{operation.key} has {value!r:.40} for its {key}")
        elif key == "dtype" and value is not None:
            attributes[key] = as_dtype(value)
    if callable(count := operation.output_count) and count(**attributes) != outputs:
        raise ValueError(f"the options of {operation.key} do not fit its {outputs} outputs")


def _stored(entry: Entry) -> Stored:
    init = Initializer(**entry["initializer"]) if "initializer" in entry else entry["value"]
    shape = as_shape(entry["shape"])
    # Otherwise a number or an initializer would fill it, however large.
    if InferredDimension not in shape and getattr(init, "shape", None) != shape:
        raise ValueError(f"the {entry['kind']} {entry['name']!r} has no value of its shape {shape}")
    if entry["kind"] == "Parameter":
        return Parameter(shape, init, entry["dtype"], name=entry["name"])
    constant = Constant(init, shape, entry["dtype"], name=entry["name"])
    constant.awaits_dtype = entry.get("awaits_dtype", False)
    if "integers" in entry:
        constant.integers = np.reshape(entry["integers"], shape)
        if constant.integers.dtype.kind not in "biu":
            raise ValueError(f"the constant {entry['name']!r} has integers that are none")
    return constant


def user_node(entry: Entry, inputs: Sequence[Variable]) -> GraphNode:
    """The node of a saved user function."""
    deserialize = DESERIALIZERS.get(entry["op_name"]) or _deserializer_of_class(entry)
    try:
        user = deserialize(inputs, entry["name"], entry["state"])
        return user_function(
            user if isinstance(user, UserFunction) else user.root_function
        ).root_node
    except Exception as error:
        raise Unusable(f"has a {entry['class']} that failed to deserialize: {error!r}") from error


def _deserializer_of_class(entry: Entry) -> Callable[..., Any]:
    """Only classes that already exist are looked at: a file never causes an import."""
    classes = ir.postorder([UserFunction], type.__subclasses__)
    named = [x for x in classes if x.__qualname__ == entry["class"]]
    # The module may differ: a script's is __main__ only while it is the one that is run.
    found = [x for x in named if x.__module__ == entry["module"]] or named
    if len({x.__module__ for x in found}) != 1:
        raise Unusable(
            f"has the user function {entry['module']}.{entry['class']}. Import or define that "
            f"class first, or call Function.register_udf_deserialize_callback({entry['op_name']!r},"
            " callback)"
        )
    return found[-1].deserialize  # a notebook may have defined it several times
