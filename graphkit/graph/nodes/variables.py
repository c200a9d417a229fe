"""The edges of a graph, and their types."""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, FreeDimension, InferredDimension
from graphkit.backends.buffer import Buffer
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.data import as_dtype
from graphkit.graph.nodes.pickling import Wiring, output_of
from graphkit.graph.operators import Operators
from graphkit.ir import Shape, ShapeError

if TYPE_CHECKING:
    from graphkit.graph.nodes.node import GraphNode

BATCH_AXIS = Axis.default_batch_axis()
DEFAULT_DTYPE: Any = default_override_or(np.float32)


class _NoLength(int):
    """What a shape has in place of a length. It can be told from a user's own -1, -2 or -3."""


#: How CNTK reports a shape of which not even the rank is known.
UNKNOWN_SHAPE: tuple[int, ...] = (_NoLength(-2),)
_FREE, _INFERRED = _NoLength(FreeDimension), _NoLength(InferredDimension)


class _SerialNumbers:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def __next__(self) -> int:
        return next(self._numbers)

    def skip_past(self, number: int) -> None:
        """Leave the numbers up to this one to a graph that is being loaded."""
        self._numbers = itertools.count(max(next(self), number + 1))


#: Numbers the variables and the nodes in the order they are made.
serial_numbers = _SerialNumbers()


class Type(NamedTuple):
    """What is known of a variable; None where nothing is. A free length is a symbolic size."""

    shape: Shape | None
    dtype: np.dtype | None
    axes: tuple[Axis, ...] | None

    @property
    def has_shape(self) -> bool:
        """Whether every length is known or free."""
        return self.shape is not None and InferredDimension not in self.shape

    @property
    def has_layout(self) -> bool:
        """Whether the shape and the dynamic axes are known, as those of a placeholder can be."""
        return self.has_shape and self.axes is not None

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to infer."""
        return self.has_shape and self.dtype is not None and self.axes is not None


UNKNOWN = Type(None, None, None)


def require_known(number: Any) -> None:
    """Refuse what a shape has in place of a length, which would count as a negative number."""
    if isinstance(number, _NoLength) and number == FreeDimension:
        raise ShapeError(
            "a free length comes with the data, so Python cannot count with it. In the graph, "
            "C.reduce_sum(C.ones_like(x), axis) is the length, and C.cumsum counts along it."
        )
    if isinstance(number, _NoLength):
        raise ShapeError(
            "a shape was read before it was known, as that of a traced function's argument is. "
            "Pass the length in, give the argument a type, or call the function on a variable."
        )


def as_shape(shape: Any) -> tuple[int, ...]:
    """A user's shape, which may be a single number, as a tuple."""
    try:
        lengths = tuple(map(_whole, shape if np.iterable(shape) else [shape]))
    except TypeError:
        problem = f"a shape is an integer or a tuple of integers, not {shape!r}."
        if isinstance(shape, (tuple, list)) and any(length is None for length in shape):
            problem += (
                " Leave out the batch axis. For another length that varies, use C.FreeDimension."
            )
        raise TypeError(problem) from None
    if any(length < 0 and length not in (InferredDimension, FreeDimension) for length in lengths):
        raise ShapeError(f"the shape {lengths} has a negative length.")
    return lengths


def _whole(length: Any) -> int:
    if isinstance(length, _NoLength) and length in (_FREE, _INFERRED):
        return int(length)
    require_known(length)
    is_whole_float = isinstance(length, (float, np.floating)) and float(length).is_integer()
    return int(length) if is_whole_float else operator.index(length)


def as_dynamic_axes(axes: Any) -> tuple[Axis, ...] | None:
    """A user's dynamic axes as a tuple, or None for unknown ones."""
    found = (axes,) if isinstance(axes, Axis) else tuple(axes)
    if found == Axis.unknown_dynamic_axes():
        return None
    is_sequence = len(found) == 2 and isinstance(found[1], Axis) and found[1].is_sequence_axis
    if found[:1] not in ((), (BATCH_AXIS,)) or (len(found) > 1 and not is_sequence):
        raise ValueError(
            f"the dynamic axes {list(found)} are not supported: use none, the batch axis, or the "
            "batch axis and then one sequence axis."
        )
    return found


def default_dtype(dtype: Any = DEFAULT_DTYPE) -> np.dtype:
    """The dtype that the user gave, or that of the `default_options` in force."""
    if dtype is True or (type(dtype) is int and dtype == 1):  # CNTK's number for float32
        dtype = np.float32
    return as_dtype(get_default_override(None, dtype=DEFAULT_DTYPE if dtype is None else dtype))


class Edge:
    """Internal: all that the graph knows of a variable. `Variable` adds what users see."""

    #: Counts the changes that can settle unknown types, so that those are inferred again only then.
    edits = 0

    kind = "Input"
    #: For an output, the node that computes it.
    producer: GraphNode | None = None
    #: For a placeholder inside a block, the variable outside that it stands for.
    binding: Variable | None = None
    #: For a parameter or a constant whose shape is known, its value.
    buffer: Buffer | None = None
    is_from_constants = False
    #: Whether a derivative is taken for it, so that it must not be merged with an equal value.
    is_distinct = False
    #: Whether it is an argument of a body, and one that is being traced. A copy would not be one.
    is_argument = is_open_argument = False
    #: Whether an index is computed from it, so that its whole numbers must not be rounded.
    is_index = False
    #: How many first axes of length 1 it has only because a loop's state gained them from a window
    #: of steps. CNTK infers the weights of later layers before it knows of those.
    gained_axes = 0
    #: Set for a number written among operands of unknown dtype, which keeps all its digits.
    awaits_dtype = False
    #: For integers written in a formula, those integers. Among other integers they stay such.
    integers: np.ndarray | None = None
    #: For a constant, a whole number that it was given, and that its dtype rounded.
    rounded: int | None = None

    def _declare(self, shape: Any, dtype: Any, axes: Any, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, not {name!r}.")
        self.serial, self.given_name = next(serial_numbers), name
        self.carries_gradient = self.is_declared_sparse = False
        if shape is not None and FreeDimension in shape:
            shape = tuple(
                ir.symbol(f"free{self.serial}_{axis}") if length == FreeDimension else length
                for axis, length in enumerate(shape)
            )
        self.known = Type(shape, dtype, axes)

    def resolved(self) -> Variable:
        """The variable itself, or what it stands for outside its blocks."""
        variable: Edge = self
        while variable.binding is not None:
            variable = variable.binding
        return variable  # type: ignore[return-value]

    def known_now(self) -> Type:
        """The type, brought up to date."""
        variable = self.resolved()
        if variable.producer is not None:
            variable.producer.refresh()
        return variable.known

    def settle(self, shape: Any) -> None:
        """Fill in the inferred lengths of a leaf."""
        self.known = self.known._replace(shape=shape)
        Edge.edits += 1


class Variable(Edge, Operators):
    """A value in a graph. Called directly, this makes an input, as `input_variable` does."""

    def __init__(
        self,
        shape: Any = None,
        dtype: Any = None,
        needs_gradient: bool = False,
        is_sparse: bool = False,
        dynamic_axes: Any = (BATCH_AXIS,),
        name: str = "",
    ) -> None:
        axes = as_dynamic_axes((BATCH_AXIS,) if dynamic_axes is None else dynamic_axes)
        if axes is None:
            raise ValueError("an input needs known dynamic axes; use placeholder for unknown ones.")
        self._declare(as_shape(() if shape is None else shape), default_dtype(dtype), axes, name)
        self.carries_gradient, self.is_declared_sparse = bool(needs_gradient), bool(is_sparse)
        if needs_gradient or is_sparse:
            require_float(self, "that is sparse" if is_sparse else "that needs a gradient")

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.producer is None:
            return super().__reduce_ex__(protocol)
        return output_of, (Wiring(self.producer), self.producer.outputs.index(self))

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("producer", "binding")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        serial_numbers.skip_past(self.serial)

    def __copy__(self) -> Variable:
        return self

    def __bool__(self) -> bool:
        if self.producer is not None and self.producer.as_python_sees_it is not None:
            return self.producer.as_python_sees_it
        if self.producer is not None and self.producer.gives_truth_values:
            raise TypeError(
                f"the result of {self.producer.op_name} is not known until the graph runs, so "
                "Python cannot branch on it. Choose with C.element_select, or call eval first."
            )
        return True

    def __repr__(self) -> str:
        shape, _, axes = self.known_now()
        marks = {InferredDimension: "?", FreeDimension: "*"}
        lengths = "???" if shape is None else " x ".join(marks.get(n, str(n)) for n in self.shape)
        short = {BATCH_AXIS: "#", Axis.default_dynamic_axis(): "*"}
        dynamic = "???" if axes is None else ", ".join(short.get(x, x.name) for x in axes)
        return f"{self.kind}('{self.name or self.uid}', [{dynamic}], [{lengths}])"

    def as_string(self) -> str:
        """The same as `repr`."""
        return repr(self)

    @property
    def name(self) -> str:
        """The name that the user gave it, or ''."""
        return self.given_name

    @property
    def uid(self) -> str:
        """An identifier that nothing made later in this process has. A saved model keeps it."""
        if self.producer is not None:
            return f"{self.producer.uid}_Output_{self.producer.outputs.index(self)}"
        return f"{self.kind}{self.serial}"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample: without the dynamic axes."""
        shape = self.known_now().shape
        if shape is None:
            return UNKNOWN_SHAPE
        return tuple([(n if n >= 0 else _INFERRED) if isinstance(n, int) else _FREE for n in shape])

    @property
    def dtype(self) -> type | None:
        """The type of its elements, such as np.float32; None while it is unknown."""
        dtype = self.known_now().dtype
        return None if dtype is None else dtype.type

    @property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        """The axes whose lengths come with the data."""
        axes = self.known_now().axes
        return Axis.unknown_dynamic_axes() if axes is None else axes

    @property
    def needs_gradient(self) -> bool:
        """Whether a gradient can be asked for, or flows through it."""
        self.known_now()
        return self.resolved().carries_gradient

    @property
    def is_sparse(self) -> bool:
        """Whether it was declared sparse."""
        return self.is_declared_sparse

    @property
    def owner(self) -> Any:
        """For an output, the function that computes it."""
        return None if self.producer is None else self.producer.handle

    @property
    def is_input(self) -> bool:
        """Whether it is fed with data."""
        return self.kind == "Input"

    @property
    def is_output(self) -> bool:
        """Whether a function computes it."""
        return self.kind == "Output"

    @property
    def is_placeholder(self) -> bool:
        """Whether it is a gap, to be filled with another variable."""
        return self.kind == "Placeholder"

    @property
    def is_parameter(self) -> bool:
        """Whether it is a `Parameter`."""
        return self.kind == "Parameter"

    @property
    def is_constant(self) -> bool:
        """Whether it is a `Constant`."""
        return self.kind == "Constant"

    def has_batch_axis(self) -> bool:
        """Whether it has a value for each sample."""
        return BATCH_AXIS in self.dynamic_axes

    def has_sequence_axis(self) -> bool:
        """Whether it has a value for each step of a sequence."""
        return len(self.dynamic_axes) > 1

    def as_parameter(self) -> Any:
        """The variable itself, if it is a parameter."""
        if not self.is_parameter:
            raise TypeError(f"{self!r} is not a Parameter.")
        return self

    def as_constant(self) -> Any:
        """The variable itself, if it is a constant."""
        if not self.is_constant:
            raise TypeError(f"{self!r} is not a Constant.")
        return self


def require_float(variable: Variable, why: str) -> None:
    """Refuse integers and truth values."""
    if not ir.is_float(dtype := np.dtype(variable.dtype)):
        raise ValueError(f"a variable {why} must have a float dtype, not {dtype}.")


def new_variable(kind: str, type: Type, name: str = "") -> Variable:
    """An "Input", an "Output" or a "Placeholder", whose type need not be known."""
    variable = Variable.__new__(Variable)
    variable._declare(*type, name)
    variable.kind = kind
    return variable


def new_placeholder(name: str = "", type: Type = UNKNOWN) -> Variable:
    """A gap in a graph."""
    return new_variable("Placeholder", type, name)
