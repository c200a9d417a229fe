"""How an operation is defined: once, as a function from tensors to tensors.

    @operation("Tanh")
    def tanh(x: Node) -> Node:
        return ir.tanh(x)

gives the public `tanh(x, name='')`. Parameters annotated `Tensor` are operands. If they are
annotated `Node`, the operation is elementwise: the operands arrive ready to broadcast. Every other
parameter is an attribute, except that one called `context` receives a `Context` and is hidden from
the user. A definition reports bad shapes as `ShapeError("problem\\ncure")`, and the user's line and
the operands are added to that.

Saved models know this operation as "Tanh/tanh", and its attributes by their names. So neither may
be renamed, and a new attribute needs a default that keeps the old meaning.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit.axis import InferredDimension
from graphkit.graph.arrays import own_dtype
from graphkit.graph.dtypes import Takes
from graphkit.graph.function import Function
from graphkit.graph.operands import as_operands
from graphkit.graph.primitive import OPERATIONS, Operation, Primitive, Settle
from graphkit.graph.variables import Constant, Variable
from graphkit.ir import Shape

#: In CNTK, the other operations of one operand make a NumPy array a constant of the default dtype.
_KEEP_DTYPE_OF_ARRAY = ("floor", "ceil", "round", "stop_gradient", "cast")
_NONE = slice(0)


def settle_by_broadcasting(*shapes: Shape, **attributes: Any) -> list[Shape]:
    """An inferred length takes that of the other operands on its axis, counted from the right."""

    def settled(axis: int) -> Any:
        others = [shape[axis] for shape in shapes if len(shape) >= -axis]
        known = [length for length in others if length != InferredDimension]
        return next(
            (length for length in known if length != 1), known[0] if known else InferredDimension
        )

    return [
        tuple(settled(k) if n == InferredDimension else n for k, n in enumerate(shape, -len(shape)))
        for shape in shapes
    ]


def operation(
    op_name: str,
    *,
    settle: Settle | None = None,
    output_count: int | Callable[..., int] = 1,
    gives_truth_values: bool = False,
    right_first: str = "never",
    associative: bool = False,
    delay_sign: int = 0,
    guess: Callable[..., Shape | None] | None = None,
    encloses: bool = False,
    differentiates: bool = False,
    takes: Takes = Takes.FLOATS,
    indices: slice = _NONE,
    as_they_are: slice = _NONE,
) -> Callable[[Callable[..., Any]], Callable[..., Function]]:
    """Make the public function for a definition. `op_name` is CNTK's name for the node.

    An `associative` operation takes any number of operands, and folds them from the left.
    """

    def define(definition: Callable[..., Any]) -> Callable[..., Function]:
        parameters = dict(inspect.signature(definition).parameters)
        takes_context = parameters.pop("context", None) is not None
        operands = [x for x in parameters.values() if x.annotation in ("Tensor", "Node")]
        is_variadic = any(operand.kind == operand.VAR_POSITIONAL for operand in operands)
        is_elementwise = any(operand.annotation == "Node" for operand in operands)
        described = Operation(
            op_name,
            definition,
            tuple(operand.name for operand in operands),
            is_variadic,
            is_elementwise,
            takes_context,
            settle or (settle_by_broadcasting if is_elementwise else None),
            output_count,
            gives_truth_values,
            right_first,
            delay_sign,
            guess,
            inspect.Signature([x for x in parameters.values() if x not in operands]),
            encloses,
            differentiates,
            takes,
            indices,
            as_they_are,
        )
        if OPERATIONS.setdefault(described.key, described) is not described:
            raise ValueError(f"there is already an operation {described.key!r}; rename this one.")
        kind = (
            inspect.Parameter.KEYWORD_ONLY
            if is_variadic
            else inspect.Parameter.POSITIONAL_OR_KEYWORD
        )
        name = inspect.Parameter("name", kind, default="")
        signature = inspect.Signature(
            [*[x.replace(annotation=x.empty) for x in parameters.values()], name]
        )

        @functools.wraps(definition, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def public(*args: Any, **kwargs: Any) -> Function:
            while associative and len(args) > 2 and not isinstance(args[2], str):
                args = (public(*args[:2]), *args[2:])
            return _build(described, signature, args, kwargs)

        public.__signature__ = signature  # type: ignore[attr-defined]
        return public

    return define


def _build(operation: Operation, signature: inspect.Signature, args: Any, kwargs: Any) -> Function:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"{operation.definition.__name__.lstrip('_')}{signature}: {error}"
        ) from None
    bound.apply_defaults()
    given = bound.arguments
    name, operands = given.pop("name"), [given.pop(key) for key in operation.operand_names]
    operands = list(operands[0]) if operation.is_variadic else operands
    if (
        len(operands) == 1
        and own_dtype(operands[0])
        and operation.key.split("/")[-1] not in _KEEP_DTYPE_OF_ARRAY
    ):
        operands = [Constant(operands[0])]
    inputs = as_operands(operands)
    attributes = {key: _frozen(value) for key, value in given.items()}
    node = Primitive(operation, inputs, attributes, name)
    node.refresh()
    return Function._around(node)


def _frozen(attribute: Any) -> Any:
    """Operations are lowered later, so they must not see later changes to the user's lists."""
    if isinstance(attribute, (np.ndarray, np.generic)):
        attribute = attribute.tolist()
    if isinstance(attribute, (Variable, Function)):
        raise TypeError(f"expected a number or an option, but got the symbolic {attribute!r}.")
    return (
        tuple(map(_frozen, attribute)) if isinstance(attribute, (list, tuple, range)) else attribute
    )
