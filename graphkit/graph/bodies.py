"""Tracing a Python callback into the body of a node, such as a loop.

A body is part of the ordinary graph, so it is cloned and saved like the rest. It starts at
arguments: nodes that pass on a value from outside, and so give it a type. The enclosing node has
those arguments as its first inputs and the body's results as its last. When it is lowered, it gives
the arguments other values, through `Context.enter`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphkit import ir
from graphkit.graph.function import Function, as_function
from graphkit.graph.lower import OperationNode, Role, Tensor, repeated_along
from graphkit.graph.nodes import (
    CloneMethod,
    Cloner,
    Combine,
    Stored,
    Takes,
    Variable,
    as_operands,
    serial_numbers,
    sources_of,
)
from graphkit.graph.operation import operation
from graphkit.graph.structures import is_leaf, rebuilt


@operation("Argument/argument", takes=Takes.A_MIX)
def _argument(*operands: Tensor) -> Tensor:
    return repeated_along(*operands)


def argument(value: Any, *like: Variable) -> Variable:
    """A new argument of the type of `value`, with any dynamic axes of `like` besides."""
    return _argument(value, *like).output


def functions_like(model: Any, node: Function) -> Any:
    """A function for each output of a node, in the structure of `model`."""
    if is_leaf(model):
        return node
    return rebuilt(model, [as_function(Combine([output], "")) for output in node.outputs])


def _origins(variable: Variable) -> Sequence[Variable]:
    """What a gradient flows on to. It passes a whole body, but from inside ends at an argument."""
    node = variable.producer
    if isinstance(node, OperationNode) and node.op_name in ("Argument", "StopGradient"):
        return ()
    bound = node.inputs[: node.attributes["bound"]] if node and node.body_results else []
    return [*sources_of(variable), *[sources_of(x)[0] for x in bound]]


def _check_derivative(node: Any, is_outside: Callable[[Variable], bool]) -> None:
    """What enters a body has no history there, so a derivative through it would come out as 0."""
    if not (isinstance(node, OperationNode) and node.operation.role is Role.DIFFERENTIATES):
        return
    count = node.attributes["variables"]
    wrt, values = set(node.inputs[:count]), node.inputs[count:][: node.attributes.get("values", 1)]
    reached = ir.postorder(values, lambda x: () if is_outside(x) else _origins(x))
    earlier = [y for x in reached if is_outside(x) for y in _origins(x)]
    if not wrt.isdisjoint(ir.postorder(earlier, _origins)):
        raise ValueError(
            f"{node.label} ({node.origin}) is inside a loop, branch, vmap or gradient rule, but "
            "part of the way from its variable to its value was built outside. Build that part "
            "inside too, or take the derivative outside. To hold the part constant, apply "
            "C.stop_gradient to it."
        )


class Body:
    """What some callbacks build from `arguments`. Make it before calling them."""

    def __init__(self, arguments: Sequence[Variable]) -> None:
        self.arguments = list(arguments)
        self._start = next(serial_numbers)
        self.results: list[Variable] = []
        self._captured: list[Variable] = []
        for variable in self.arguments:
            variable.is_argument = variable.is_open_argument = True

    def add(self, results: Sequence[Any]) -> list[Variable]:
        """Record results. Numbers and arrays among them become constants."""
        variables = as_operands([*self.arguments[:1], *results])[len(self.arguments[:1]) :]
        self.results += variables
        return variables

    def has_made(self, variable: Variable) -> bool:
        """Whether a variable is in, or the result of, a node that the callbacks built."""
        is_computed = variable.producer is not None or variable.binding is not None
        return is_computed and variable.serial >= self._start

    def close(self) -> None:
        """Have each value from outside enter through an argument too. Parameters need none."""

        def is_outside(variable: Variable) -> bool:
            return not self.has_made(variable)

        for variable in self.arguments:
            variable.is_open_argument = False
        reached = ir.postorder(self.results, lambda x: () if is_outside(x) else x.producer.inputs)  # type: ignore[union-attr]
        outside = [x for x in reached if is_outside(x) and not isinstance(x, Stored)]
        for variable in ir.postorder(
            self.results, lambda x: () if is_outside(x) else sources_of(x)
        ):
            if not is_outside(variable):
                _check_derivative(variable.producer, is_outside)
        entering = {x: argument(x) for x in outside if x not in self.arguments}
        self._captured = list(entering.values())
        self.substitute(entering)

    def substitute(self, substitutions: Mapping[Variable, Variable]) -> None:
        """Copy the body onto other arguments."""
        same = {x: x for x in self.bound}
        self.results = Cloner(CloneMethod.share, same | dict(substitutions)).all(self.results)
        self.arguments = [substitutions.get(x, x) for x in self.arguments]

    @property
    def bound(self) -> list[Variable]:
        """The arguments, then those for the values from outside."""
        return [*self.arguments, *self._captured]

    def enclosed_by(self, make: Callable[..., Any], *others: Any, **attributes: Any) -> Any:
        """The node of an operation that `encloses`. `others` are its inputs in between."""
        counts = {"bound": len(self.bound), "results": len(self.results)}
        return make(*self.bound, *others, *self.results, **counts, **attributes)
