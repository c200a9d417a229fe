"""`Operation`: a definition, and what the graph needs to know besides."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, get_args

from graphkit.axis import InferredDimension
from graphkit.graph.lower.tensor import Tensor
from graphkit.graph.nodes import Takes
from graphkit.ir import Node, Shape

#: An operand that keeps its dtype, whatever the others have.
AsItIs: TypeAlias = Annotated[Tensor, "as it is"]
#: The same, for an elementwise operation.
NodeAsItIs: TypeAlias = Annotated[Node, "as it is"]
#: An operand that holds positions. It keeps its dtype too, and is never rounded.
Indices: TypeAlias = Annotated[Tensor, "indices"]


class Role(enum.Enum):
    """What an operation is to the graph around it."""

    PLAIN = enum.auto()
    #: It delays its first operand, by the attribute `offset`. A cycle may pass through it.
    LOOKS_BACK = enum.auto()
    LOOKS_AHEAD = enum.auto()
    #: It has a body: see `graph.bodies`. Attributes count the `bound` inputs and the `results`.
    ENCLOSES = enum.auto()
    #: It takes derivatives for its first inputs, as many as its attribute `variables` says.
    DIFFERENTIATES = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A function from tensors to tensors. The fields after it are the options of `@operation`."""

    #: Its name in saved models: CNTK's name for the node, a slash, and its name in messages.
    key: str
    definition: Callable[..., Any]
    takes: Takes = Takes.FLOATS
    role: Role = Role.PLAIN
    #: A number, or a function of the attributes.
    output_count: int | Callable[..., int] = 1
    #: From the operands' shapes, some with inferred lengths, and the attributes, to better shapes.
    settle: Callable[..., Sequence[Shape]] | None = None
    #: From the operands' shapes, some None, and the attributes, to the likely shape of the result.
    guess: Callable[..., Shape | None] | None = None
    #: Whether CNTK visits the second operand first: never, for "parameters", or "always".
    right_first: str = "never"
    #: By CNTK's name for it, each attribute that `set_attribute` can change, and a check of it.
    adjustable: Mapping[str, tuple[str, Callable[[Any], None]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _operation_for, (self.key,)

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Those of the definition."""
        return inspect.signature(self.definition, eval_str=True).parameters

    @functools.cached_property
    def operands(self) -> list[inspect.Parameter]:
        """The parameters that get tensors. The last may stand for any number of them."""
        return [x for x in self.parameters.values() if _class_of(x) in (Tensor, Node)]

    @functools.cached_property
    def options(self) -> inspect.Signature:
        """The attributes, with their defaults."""
        others = [x for x in self.parameters.values() if x not in self.operands]
        return inspect.Signature([x for x in others if x.name != "context"])

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether its operands are nodes, which arrive ready to broadcast."""
        return Node in map(_class_of, self.operands)

    @functools.cached_property
    def is_variadic(self) -> bool:
        """Whether the number of operands is open."""
        return any(x.kind == x.VAR_POSITIONAL for x in self.operands)

    @property
    def takes_context(self) -> bool:
        """Whether it does more than compute a value."""
        return "context" in self.parameters

    def positions_of(self, kinds: Sequence[Any], count: int) -> list[int]:
        """Which of `count` operands have one of these annotations."""
        last = len(self.operands) - 1
        return [k for k in range(count) if self.operands[min(k, last)].annotation in kinds]


def _class_of(parameter: inspect.Parameter) -> Any:
    is_marked = parameter.annotation in (AsItIs, NodeAsItIs, Indices)
    return get_args(parameter.annotation)[0] if is_marked else parameter.annotation


#: Every operation, by its key.
OPERATIONS: dict[str, Operation] = {}


def _operation_for(key: str) -> Operation:
    return OPERATIONS[key]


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
