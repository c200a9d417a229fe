"""How an operation is defined: once, as a function from tensors to tensors.

    @operation("Tanh/tanh")
    def tanh(x: Node) -> Node:
        return ir.tanh(x)

gives the public `tanh(x, name='')`. Parameters annotated `Tensor` are operands. If they are
annotated `Node`, the operation is elementwise: the operands arrive ready to broadcast. Every other
parameter is an attribute, except that one called `context` receives a `Context` and is hidden from
the user. A definition reports bad shapes as `ShapeError("problem\\ncure")`, and the user's line and
the operands are added to that.

Saved models know this operation by its key, "Tanh/tanh", and its attributes by their names. So
neither may change, and a new attribute needs a default that keeps the old meaning.
"""

import functools
import re
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from graphkit.graph.data import own_dtype
from graphkit.graph.function import Function, as_function
from graphkit.graph.lower import OPERATIONS, Operation, OperationNode
from graphkit.graph.nodes import Constant, Variable, as_operands

#: In CNTK, the other operations of one operand make a NumPy array a constant of the default dtype.
_KEEP_DTYPE_OF_ARRAY = ("floor", "ceil", "round", "stop_gradient", "cast")


def operation(
    key: str, *, associative: bool = False, **traits: Any
) -> Callable[[Callable[..., Any]], Callable[..., Function]]:
    """Make the public function for a definition. `traits` are fields of `Operation`.

    An `associative` operation takes any number of operands, and folds them from the left.
    """

    def define(definition: Callable[..., Any]) -> Callable[..., Function]:
        described = Operation(key, definition, **traits)
        if not re.fullmatch(r"[\w:]+/\w+", key):
            raise ValueError(f"an operation's key looks like 'Tanh/tanh', not like {key!r}.")
        if OPERATIONS.setdefault(key, described) is not described:
            raise ValueError(f"there is already an operation {key!r}; give this one another key.")
        shown = [x for x in described.parameters.values() if x.name != "context"]
        kind = Parameter.KEYWORD_ONLY if described.is_variadic else Parameter.POSITIONAL_OR_KEYWORD
        shown = [
            *[x.replace(annotation=x.empty) for x in shown],
            Parameter("name", kind, default=""),
        ]
        signature = Signature(shown)

        @functools.wraps(definition, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def public(*args: Any, **kwargs: Any) -> Function:
            while associative and len(args) > 2 and not isinstance(args[2], str):
                args = (public(*args[:2]), *args[2:])
            return _build(described, signature, args, kwargs)

        public.__signature__ = signature  # type: ignore[attr-defined]
        return public

    return define


def _build(operation: Operation, signature: Signature, args: Any, kwargs: Any) -> Function:
    label = operation.key.split("/")[1]
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{label}{signature}: {error}") from None
    bound.apply_defaults()
    given = bound.arguments
    name, operands = given.pop("name"), [given.pop(x.name) for x in operation.operands]
    operands += operands.pop() if operation.is_variadic else ()
    if len(operands) == 1 and own_dtype(operands[0]) and label not in _KEEP_DTYPE_OF_ARRAY:
        operands = [Constant(operands[0])]
    inputs = as_operands(operands)
    node = OperationNode(operation, inputs, {key: _frozen(x) for key, x in given.items()}, name)
    node.refresh()
    return as_function(node)


def _frozen(attribute: Any) -> Any:
    """Operations are lowered later, so they must not see later changes to the user's lists."""
    if isinstance(attribute, (np.ndarray, np.generic)):
        attribute = attribute.tolist()
    if isinstance(attribute, (Variable, Function)):
        raise TypeError(f"expected a number or an option, but got the symbolic {attribute!r}.")
    is_list = isinstance(attribute, (list, tuple, range))
    return tuple(map(_frozen, attribute)) if is_list else attribute
