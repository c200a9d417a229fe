"""A graph from a stored model. The public operations build it, and so they check it."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from graphkit import ir, ops
from graphkit.cntk_files.decoding import DTYPES, Refused, UnreadArray
from graphkit.cntk_files.idioms import recognised
from graphkit.cntk_files.model import Builder, Leaf, Model, Node, Unsupported
from graphkit.cntk_files.operators import builder_for
from graphkit.graph.function import Function
from graphkit.graph.nodes import GraphNode, Variable, as_dynamic_axes, serial_numbers

#: How deep blocks may lie in blocks. Copying one recurses into its body.
MAX_NESTING = 50


def build(model: Model, builders: Callable[[Node], Builder] = builder_for) -> Function:
    """The model's function, with values of its own."""
    return _Building(recognised(model), builders).function()


class _Building:
    """Everything that can be unsupported is looked at before any node is built."""

    def __init__(self, model: Model, builders: Callable[[Node], Builder]) -> None:
        self._model, self._builder_for = model, builders
        self._scopes = _scopes(model)
        self._builders: dict[Node, Builder] = {}
        self._leaves: dict[str, Variable] = {}
        self._serials = _serials(model)
        serial_numbers.skip_past(max(self._serials.values(), default=0))
        nodes = [node for scope in self._scopes.values() for node in scope]
        used = {uid for node in nodes for uid in node.inputs if model.producer(uid) is None}
        used -= {uid for node in nodes if node.body for uid in node.body.placeholders}
        if missing := used - model.leaves.keys():
            raise ValueError(f"it uses the variable {min(missing)!r}, which is not in it")
        unsupported: Counter[str] = Counter()
        parts: list[Leaf | Node] = [*[model.leaves[uid] for uid in sorted(used)], *nodes]
        for part in parts:
            try:
                self._prepare(part)
            except Unsupported as error:
                unsupported[str(error)] += 1
        if unsupported:
            items = [f"{x} ({count} times)" if count > 1 else x for x, count in unsupported.items()]
            raise Refused(f"uses what graphkit does not have: {'; '.join(sorted(items))}")

    def _prepare(self, part: Leaf | Node) -> None:
        if isinstance(part, Leaf):
            self._leaves[part.uid] = leaf = _leaf(part)
            self._keep_uid(leaf, part.uid)
        elif part.body is None:
            self._builders[part] = self._builder_for(part)

    def _keep_uid(self, item: Variable | GraphNode, uid: str) -> None:
        item.serial = self._serials.get(uid, item.serial)

    def function(self) -> Function:
        """Build the bodies of the blocks, innermost first, and then the graph around them."""
        for block in reversed(self._scopes):
            if block is not None:
                self._builders[block] = self._block(block)
        return self._graph(self._scopes[None], {})

    def _block(self, node: Node) -> Builder:
        assert node.body is not None
        op_name, leaves = node.body.op_name, self._model.leaves
        placeholders = {
            uid: ops.placeholder(name=leaves[uid].fields.get("name", "") if uid in leaves else "")
            for uid in node.body.placeholders
        }
        body = self._graph(self._scopes[node], placeholders)
        return lambda *arguments, name: ops.as_block(
            body, list(zip(placeholders.values(), arguments, strict=True)), op_name, name
        )

    def _graph(self, nodes: list[Node], arguments: dict[str, Variable]) -> Function:
        """On a cycle, an operand that is not built yet has a placeholder until it is."""
        variables, gaps = dict(arguments), {}

        def operand(uid: str) -> Variable:
            if uid not in variables and self._model.producer(uid):
                variables[uid] = gaps[uid] = ops.placeholder()
            return variables[uid] if uid in variables else self._leaves[uid]

        for node in nodes:
            function = self._builders[node](*map(operand, node.inputs), name=node.name)
            self._keep_uid(function.root_node, node.uid)
            function.custom_attributes.update(node.attributes.get("customAttributes", {}))
            variables |= {f"{node.uid}_Output_{k}": x for k, x in enumerate(function.outputs)}
        if missing := [uid for uid, gap in gaps.items() if variables[uid] is gap]:
            raise ValueError(f"it uses the output {missing[0]!r}, which its node does not have")
        filled = {gap: variables[uid] for uid, gap in gaps.items()}
        try:
            return function.replace_placeholders(filled) if filled else function
        except ir.ShapeError:
            raise
        except ValueError as error:
            raise ValueError("it has a cycle that passes through no delay") from error


def _scopes(model: Model) -> dict[Node | None, list[Node]]:
    """The nodes of the outer graph (None) and of each block, operands first. Outer ones lead."""

    def operands(node: Node) -> list[Node]:
        if node.op == "Combine" and node is not root:
            raise ValueError(f"{node.uid!r} has no outputs of its own")
        return [found for uid in node.inputs if (found := model.producer(uid))]

    scopes: dict[Node | None, list[Node]] = {}
    seen: set[Node] = set()
    pending: list[tuple[Node | None, str, int]] = [(None, model.root, 0)]
    while pending:
        block, root_uid, depth = pending.pop()
        if depth > MAX_NESTING:
            raise Refused(f"has blocks that nest more than {MAX_NESTING} deep")
        root = model.nodes[root_uid]
        scopes[block] = nodes = ir.postorder([root], operands)
        # Otherwise a block could contain itself, or a small file unfold to a vast graph.
        if not seen.isdisjoint(nodes):
            raise ValueError("a node lies both inside a block and outside it")
        seen.update(nodes)
        pending += [(node, node.body.root, depth + 1) for node in nodes if node.body]
    return scopes


def _serials(model: Model) -> dict[str, int]:
    """The number that ends each uid, if no other uid has it."""
    matches = [re.fullmatch(r"[A-Za-z]+(\d{1,15})", uid) for uid in (*model.leaves, *model.nodes)]
    numbers = {match[0]: int(match[1]) for match in matches if match}
    counts = Counter(numbers.values())
    return {uid: number for uid, number in numbers.items() if counts[number] == 1}


def _leaf(leaf: Leaf) -> Variable:
    fields = leaf.fields
    name, shape, axes = fields.get("name", ""), fields["shape"], fields["dynamic_axis"][::-1]
    if isinstance(value := fields.get("value"), UnreadArray):
        raise Unsupported(f"a {leaf.kind} with {value.kind} values")
    try:
        as_dynamic_axes(axes)
    except ValueError:
        raise Unsupported(f"a variable with the dynamic axes {axes}") from None
    if leaf.kind == "Placeholder":
        return ops.placeholder(shape, axes, name)
    if (dtype := DTYPES.get(fields["data_type"])) is None:
        raise Unsupported(f"a variable of the data type number {fields['data_type']}")
    if leaf.kind == "Input":
        flags = fields["needs_gradient"], fields["is_sparse"]
        return ops.input_variable(shape, dtype, *flags, axes, name)
    if not isinstance(value, np.ndarray) or value.shape != shape:
        raise ValueError(f"{leaf.uid!r} has no value of its shape {shape}")
    if leaf.kind == "Parameter":
        return ops.parameter(init=value, dtype=dtype, name=name)
    return ops.constant(value, dtype=dtype, name=name)
