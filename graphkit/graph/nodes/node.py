"""The nodes of a graph, and the inference of their outputs' types."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph import upward
from graphkit.graph.nodes.cycles import components
from graphkit.graph.nodes.variables import (
    UNKNOWN,
    Edge,
    Type,
    Variable,
    new_variable,
    serial_numbers,
)
from graphkit.graph.user_lines import user_line

_STORED = ("Parameter", "Constant")


class CloneMethod(enum.Enum):
    """What a clone does with parameters and constants."""

    #: It uses the same ones, so training either graph changes both.
    share = "share"
    #: It gets copies.
    clone = "clone"
    #: It gets copies, and the parameters become constants.
    freeze = "freeze"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"a clone's method is 'share', 'clone' or 'freeze', not {value!r}.")


class GraphNode:
    """Something applied to variables: an operation, a block or a user function."""

    op_name: str
    gives_truth_values = False
    #: For `x == 0` and `x != 0`, the answer that `if` and `in` get: a variable is not a number.
    as_python_sees_it: bool | None = None
    #: By how many steps it delays its first input: 1 for `past_value`, -1 for `future_value`.
    delay = 0
    #: How many of its last inputs are the results of a body, which it lowers itself.
    body_results = 0
    #: Whether each output is just its one source, as that of a block is.
    only_groups = False

    def __init__(self, inputs: Sequence[Variable], name: str, output_count: int) -> None:
        self.inputs = list(inputs)
        self.name = name
        self.attributes: dict[str, Any] = {}
        self.custom_attributes: dict[str, Any] = {}
        self.origin = user_line()
        self.serial = next(serial_numbers)
        self.outputs = [new_variable("Output", UNKNOWN, name) for _ in range(output_count)]
        for output in self.outputs:
            output.producer = self
        self._inferred_at: int | None = -1  # None once the types are settled

    @property
    def uid(self) -> str:
        """An identifier that is unique in this process."""
        return f"{self.op_name}{self.serial}"

    @property
    def label(self) -> str:
        """What the user called to make it."""
        return self.op_name

    @functools.cached_property
    def handle(self) -> Any:
        """The node as a `Function`."""
        return upward.function_for_node(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its links, which a `Wiring` restores."""
        state = {k: x for k, x in vars(self).items() if k not in ("inputs", "outputs", "handle")}
        if self._inferred_at is not None:
            state["_inferred_at"] = -1
        own = [x.__getstate__() for x in self.outputs if x.producer is self]
        return _unlinked, (type(self), own), state

    def listed_inputs(self, for_arguments: bool) -> Sequence[Variable]:
        """The inputs in the order in which CNTK lists arguments, or else parameters."""
        return self.inputs

    def sources(self, output: Variable) -> Sequence[Variable]:
        """The variables that an output is computed from."""
        return self.inputs

    def passes_gradient(self, output: Variable) -> bool:
        """Whether an output needs a gradient if one of its sources does."""
        return True

    def replace_inputs(self, inputs: Sequence[Variable]) -> None:
        """Rewire the node in place."""
        self.inputs = list(inputs)
        self.forget_types()

    def set_attribute(self, name: str, value: Any) -> None:
        """Change one of the few options that need not be fixed."""
        raise ValueError(f"{self.label} has no attribute {name!r} that can be changed.")

    def forget_types(self) -> None:
        """Have the outputs' types inferred again."""
        self._inferred_at = -1

    def output_types(self) -> Sequence[Type]:
        """Infer the outputs' types from those of the inputs, which are up to date."""
        raise NotImplementedError

    def guess_types(self, like: Type) -> Sequence[Type]:
        """`output_types` on a cycle, where the inputs' are guesses or unknown. It settles nothing.

        `like` has the dtype and dynamic axes of the cycle.
        """
        return self.output_types()

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        """The same kind of node on the clones of its inputs."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Bring the outputs' types up to date, and before them those they depend on."""
        while self._is_stale():  # inferring can settle a parameter that earlier nodes wait for
            for group in components([self], GraphNode._stale_dependencies):
                if len(group) > 1:
                    _infer_together(group)
                else:
                    group[0]._infer()

    def _is_stale(self) -> bool:
        return self._inferred_at is not None and self._inferred_at != Edge.edits

    def _stale_dependencies(self) -> list[GraphNode]:
        sources = [source for output in self.outputs for source in self.sources(output)]
        owners = [variable.resolved().producer for variable in (*self.inputs, *sources)]
        return [owner for owner in owners if owner is not None and owner._is_stale()]

    def _infer(self) -> None:
        edits = Edge.edits
        self._retype()
        self._inferred_at = None if all(x.known.is_settled for x in self.outputs) else edits

    def _retype(self) -> bool:
        with self.explaining_errors():
            return self._take_types(self.output_types())

    def _take_types(self, types: Sequence[Type]) -> bool:
        """Returns whether anything changed."""
        before = [(output.known, output.carries_gradient) for output in self.outputs]
        for output, type in zip(self.outputs, types, strict=True):
            sources = [source.resolved() for source in self.sources(output)]
            output.known = type
            is_reached = any(source.carries_gradient for source in sources)
            output.carries_gradient = is_reached and self.passes_gradient(output)
            if gained := max([source.gained_axes for source in sources], default=0):
                output.gained_axes = min(gained, _leading_ones(type))
            output.is_from_constants = bool(sources) and all(x.is_from_constants for x in sources)
        return before != [(output.known, output.carries_gradient) for output in self.outputs]

    @contextmanager
    def explaining_errors(self, operands: Sequence[Any] = ()) -> Iterator[None]:
        """Turn a `ShapeError` of "problem, newline, cure" into one in the user's terms."""
        try:
            yield
        except ir.ShapeError as error:
            problem, _, cure = str(error).partition("\n")
            shapes = [operand.shape for operand in operands] or [x.shape for x in self.inputs]
            lines = [f"{self.label} ({self.origin}) {problem}"]
            lines += [_describe(x, shape) for x, shape in zip(self.inputs, shapes, strict=True)]
            raise ir.ShapeError("\n  ".join([*lines, cure] if cure else lines)) from None


def _unlinked(kind: type[GraphNode], outputs: list[dict[str, Any]]) -> GraphNode:
    node = kind.__new__(kind)
    node.inputs = []
    node.outputs = node.inputs if kind is Combine else [Variable.__new__(Variable) for _ in outputs]
    for output, state in zip(node.outputs, outputs, strict=True):
        output.__setstate__(state | {"producer": node})
    return node


def _infer_together(nodes: list[GraphNode]) -> None:
    """Infer nodes that depend on each other. Of a block's outputs, only some may be on a cycle."""
    owners = {output: node for node in nodes for output in node.outputs}
    edits = Edge.edits
    for node in nodes:
        node._inferred_at = None  # so that asking for a type does not start all this again
    try:
        for group in components(owners, lambda x: [y for y in _operands_of(x) if y in owners]):
            if len(group) > 1:
                _infer_cycle({output: owners[output] for output in group})
            else:
                owners[group[0]]._retype()
    except Exception:
        for node in nodes:
            node.forget_types()
        raise
    is_settled = all(output.known.is_settled for output in owners)
    for node in nodes:
        node._inferred_at = None if is_settled else edits


def _infer_cycle(owners: dict[Variable, GraphNode]) -> None:
    """Guess types round the cycle until they stay the same, then infer them until they do."""
    outside = [(node, y) for x, node in owners.items() for y in _operands_of(x) if y not in owners]
    sequences = [x.known for node, x in outside if len(x.known.axes or ()) > 1 and not node.delay]
    for output, node in owners.items():
        # What a delay had before the cycle was closed is the best first guess.
        output.known = Type(output.known.shape if node.delay else None, None, None)
    sequences.sort(key=lambda type: type.dtype is None or not ir.is_float(type.dtype))
    if not all(x.known.has_layout or behind_blocks(x).kind in _STORED for _, x in outside):
        return
    if not sequences:
        if batched := [x for node, x in outside if x.known.axes and not node.delay]:
            origin = next(node.origin for node in owners.values() if node.delay)
            raise ir.ShapeError(
                f"a recurrence ({origin}) needs a sequence to step along.\n"
                f"  {_describe(batched[0], batched[0].shape)}\n"
                "  Declare its input with C.sequence.input_variable."
            )
        return
    nodes, rounds = list(owners.values()), range(len(owners) + 2)
    for _ in rounds:
        if not [x for x in nodes if x._take_types(x.guess_types(sequences[0]))]:
            break
    for _ in rounds:
        if not [x for x in nodes if x._retype()]:
            return _mark_gained_axes(owners, outside)
    with next(node for node in nodes if node.delay).explaining_errors():
        raise ir.ShapeError("is in a loop whose state changes shape with each step.")


def _mark_gained_axes(cycle: Iterable[Variable], outside: list[tuple[GraphNode, Variable]]) -> None:
    """Axes are gained if neither the steps nor the initial states have them, but a window does."""
    own, most = 1, 0
    for node, x in outside:
        rank, dynamic = len(x.known.shape or ()), len(x.known.axes or ())
        own = max(own, rank - x.gained_axes) if node.delay or dynamic > 1 else own
        most = max(most, rank) if dynamic else most
    for x in cycle:
        if (rank := len(x.known.shape or ())) <= most:
            x.gained_axes = max(min(rank - own, _leading_ones(x.known)), 0)


def _leading_ones(type: Type) -> int:
    """The last axis does not count."""
    before_last = (type.shape or ())[:-1]
    return next((k for k, length in enumerate(before_last) if length != 1), len(before_last))


def _operands_of(variable: Variable) -> list[Variable]:
    return [source.resolved() for source in sources_of(variable)]


def subject_of(variable: Variable) -> str:
    """A variable in a message: by its name, and by the user's line that computes it."""
    variable = variable.resolved()
    if (owner := variable.producer) is None:
        kind = variable.kind.lower()
        return f"the {kind} {variable.name!r}" if variable.name else f"an unnamed {kind}"
    named = f" named {variable.name!r}" if variable.name else ""
    return f"the result of {owner.label}{named} ({owner.origin})"


def _describe(variable: Variable, shape: ir.Shape) -> str:
    variable = variable.resolved()
    subject = repr(variable.name) if variable.name else subject_of(variable)
    lengths = tuple(length if isinstance(length, int) else -3 for length in shape)
    axes = variable.known.axes or ()
    names = [
        "batch",
        *["sequence" if x == Axis.default_dynamic_axis() else x.name for x in axes[1:]],
    ]
    dynamic = f"[{', '.join(names)}] " if axes else ""
    return f"{subject} is {dynamic}{lengths}, {variable.known.dtype}."


def sources_of(variable: Variable) -> Sequence[Variable]:
    """What a variable is computed from, looking into and out of blocks."""
    if variable.binding is not None:
        return [variable.binding]
    return () if variable.producer is None else variable.producer.sources(variable)


def behind_blocks(variable: Variable) -> Variable:
    """The variable that it is, past any blocks that only hand it in or out."""
    while variable.binding is not None or (variable.producer and variable.producer.only_groups):
        (variable,) = sources_of(variable)
    return variable


def outer_sources(variable: Variable) -> Sequence[Variable]:
    """What must be lowered before a variable is: not a body that its node encloses."""
    sources, owner = sources_of(variable), variable.producer
    return sources[: -owner.body_results] if owner is not None and owner.body_results else sources


def undelayed_sources(variable: Variable) -> Sequence[Variable]:
    """What a variable needs of the current step."""
    sources = outer_sources(variable)
    return sources[1:] if variable.producer is not None and variable.producer.delay else sources


def inputs_in_scope(variable: Variable) -> Sequence[Variable]:
    """The inputs of its node. Inside a body that is being traced, an argument has none."""
    return (
        () if variable.producer is None or variable.is_open_argument else variable.producer.inputs
    )


def nodes_under(variables: Iterable[Variable]) -> list[GraphNode]:
    """The nodes that compute `variables`, each after its inputs. Blocks are not entered."""

    def owners(items: Iterable[Variable]) -> list[GraphNode]:
        return [variable.producer for variable in items if variable.producer is not None]

    return ir.postorder(owners(variables), lambda node: owners(node.inputs))


def leaves_under(variables: Iterable[Variable], for_arguments: bool = True) -> list[Variable]:
    """The variables that nothing computes, in CNTK's order."""

    def children(variable: Variable) -> Sequence[Variable]:
        return () if variable.producer is None else variable.producer.listed_inputs(for_arguments)

    roots = sorted(variables, key=lambda variable: variable.producer is not None)
    return [variable for variable in ir.postorder(roots, children) if variable.producer is None]


def needed_inputs(variables: Iterable[Variable]) -> list[Variable]:
    """The inputs that must be fed to compute `variables`."""
    leaves = [x for x in ir.postorder(variables, sources_of) if x.producer is x.binding is None]
    if gaps := [leaf for leaf in leaves if leaf.is_placeholder]:
        raise ValueError(
            f"the function still has placeholders: {gaps}. Apply it to input variables first, or "
            "declare them with update_signature."
        )
    return [leaf for leaf in leaves if leaf.is_input]


def inputs_under(variables: Sequence[Variable]) -> list[Variable]:
    """Every input that the user may name in the data for `variables`."""
    return [leaf for leaf in leaves_under(variables) if leaf.is_input]


class Combine(GraphNode):
    """Several variables as one function. Its outputs are its inputs themselves."""

    op_name = "Combine"

    def __init__(self, inputs: Sequence[Variable], name: str) -> None:
        super().__init__(inputs, name, 0)
        self.outputs = self.inputs

    def replace_inputs(self, inputs: Sequence[Variable]) -> None:
        self.inputs = self.outputs = list(inputs)

    def refresh(self) -> None:
        for variable in self.inputs:
            variable.known_now()

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        return Combine(inputs, self.name)
