"""The edges of a graph: inputs, placeholders, parameters, constants and outputs."""

from __future__ import annotations

import itertools
import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, FreeDimension, InferredDimension
from graphkit.backends import aligned_empty, on_host
from graphkit.backends.interface import TooLarge
from graphkit.default_options import default_override_or, get_default_override
from graphkit.device import require_device
from graphkit.graph.arrays import DataFor, as_array, as_dtype, as_numbers, rounded_whole_number
from graphkit.graph.collecting import make_room
from graphkit.graph.operators import Operators
from graphkit.graph.pausing import alone_with, paused_state
from graphkit.graph.pickling import Wiring, output_of
from graphkit.graph.snapshots import Snapshot
from graphkit.graph.tensor import BATCH_AXIS
from graphkit.initializer import Initializer, resolve_seed
from graphkit.ir import Shape, ShapeError

if TYPE_CHECKING:
    from graphkit.graph.apply import Apply
    from graphkit.graph.function import Function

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
        raise TypeError(f"a shape is an integer or a tuple of integers, not {shape!r}.") from None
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
    return as_dtype(get_default_override(None, dtype=DEFAULT_DTYPE if dtype is None else dtype))


class Variable(Operators):
    """A value in a graph. Called directly, this makes an input, as `input_variable` does."""

    #: Counts the changes that can settle unknown types, so that those are inferred again only then.
    _edits = 0

    _kind = "Input"
    #: For an output, the node that computes it.
    _owner: Apply | None = None
    #: For a placeholder inside a block, the variable outside that it stands for.
    _binding: Variable | None = None
    _is_from_constants = False
    #: Whether a derivative is taken for it, so that it must not be merged with an equal value.
    _is_distinct = False
    #: Whether an index is computed from it, so that its whole numbers must not be rounded.
    _is_index = False
    #: Set for a number written among operands of unknown dtype, which keeps all its digits.
    _awaits_dtype = False
    #: For integers written in a formula, those integers. Among other integers they stay such.
    _integers: np.ndarray | None = None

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
        self._needs_gradient, self._is_sparse = bool(needs_gradient), bool(is_sparse)
        if needs_gradient or is_sparse:
            _require_float(self, "that is sparse" if is_sparse else "that needs a gradient")

    def _declare(self, shape: Any, dtype: Any, axes: Any, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, not {name!r}.")
        self._serial, self._name = next(serial_numbers), name
        self._needs_gradient = self._is_sparse = False
        if shape is not None and FreeDimension in shape:
            shape = tuple(
                ir.symbol(f"free{self._serial}_{axis}") if length == FreeDimension else length
                for axis, length in enumerate(shape)
            )
        self._type = Type(shape, dtype, axes)

    @classmethod
    def _of_kind(cls, kind: str, type: Type, name: str = "") -> Variable:
        variable = cls.__new__(cls)
        variable._declare(*type, name)
        variable._kind = kind
        return variable

    def _resolved(self) -> Variable:
        """The variable itself, or what it stands for outside its blocks."""
        variable = self
        while variable._binding is not None:
            variable = variable._binding
        return variable

    def _known(self) -> Type:
        """The type, brought up to date."""
        variable = self._resolved()
        if variable._owner is not None:
            variable._owner.refresh()
        return variable._type

    def _settle(self, shape: Any) -> None:
        """Fill in the inferred lengths of a leaf."""
        self._type = self._type._replace(shape=shape)
        Variable._edits += 1

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._owner is None:
            return super().__reduce_ex__(protocol)
        return output_of, (Wiring(self._owner), self._owner.outputs.index(self))

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("_owner", "_binding")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        serial_numbers.skip_past(self._serial)

    def __copy__(self) -> Variable:
        return self

    def __bool__(self) -> bool:
        if self._owner is not None and self._owner.as_python_sees_it is not None:
            return self._owner.as_python_sees_it
        if self._owner is not None and self._owner.gives_truth_values:
            raise TypeError(
                f"the result of {self._owner.op_name} is not known until the graph runs, so Python "
                "cannot branch on it. Choose with C.element_select, or call eval first."
            )
        return True

    def __repr__(self) -> str:
        shape, _, axes = self._known()
        marks = {InferredDimension: "?", FreeDimension: "*"}
        lengths = "???" if shape is None else " x ".join(marks.get(n, str(n)) for n in self.shape)
        short = {BATCH_AXIS: "#", Axis.default_dynamic_axis(): "*"}
        dynamic = "???" if axes is None else ", ".join(short.get(x, x.name) for x in axes)
        return f"{self._kind}('{self.name or self.uid}', [{dynamic}], [{lengths}])"

    def as_string(self) -> str:
        """The same as `repr`."""
        return repr(self)

    @property
    def name(self) -> str:
        """The name that the user gave it, or ''."""
        return self._name

    @property
    def uid(self) -> str:
        """An identifier that nothing made later in this process has. A saved model keeps it."""
        if self._owner is not None:
            return f"{self._owner.uid}_Output_{self._owner.outputs.index(self)}"
        return f"{self._kind}{self._serial}"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample: without the dynamic axes."""
        shape = self._known().shape
        if shape is None:
            return UNKNOWN_SHAPE
        return tuple([(n if n >= 0 else _INFERRED) if isinstance(n, int) else _FREE for n in shape])

    @property
    def dtype(self) -> type | None:
        """The type of its elements, such as np.float32; None while it is unknown."""
        dtype = self._known().dtype
        return None if dtype is None else dtype.type

    @property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        """The axes whose lengths come with the data."""
        axes = self._known().axes
        return Axis.unknown_dynamic_axes() if axes is None else axes

    @property
    def needs_gradient(self) -> bool:
        """Whether a gradient can be asked for, or flows through it."""
        self._known()
        return self._resolved()._needs_gradient

    @property
    def is_sparse(self) -> bool:
        """Whether it was declared sparse."""
        return self._is_sparse

    @property
    def owner(self) -> Function | None:
        """For an output, the function that computes it."""
        return None if self._owner is None else self._owner.handle

    @property
    def is_input(self) -> bool:
        """Whether it is fed with data."""
        return self._kind == "Input"

    @property
    def is_output(self) -> bool:
        """Whether a function computes it."""
        return self._kind == "Output"

    @property
    def is_placeholder(self) -> bool:
        """Whether it is a gap, to be filled with another variable."""
        return self._kind == "Placeholder"

    @property
    def is_parameter(self) -> bool:
        """Whether it is a `Parameter`."""
        return self._kind == "Parameter"

    @property
    def is_constant(self) -> bool:
        """Whether it is a `Constant`."""
        return self._kind == "Constant"

    def has_batch_axis(self) -> bool:
        """Whether it has a value for each sample."""
        return BATCH_AXIS in self.dynamic_axes

    def has_sequence_axis(self) -> bool:
        """Whether it has a value for each step of a sequence."""
        return len(self.dynamic_axes) > 1

    def as_parameter(self) -> Parameter:
        """The variable itself, if it is a parameter."""
        if not isinstance(self, Parameter):
            raise TypeError(f"{self!r} is not a Parameter.")
        return self

    def as_constant(self) -> Constant:
        """The variable itself, if it is a constant."""
        if not isinstance(self, Constant):
            raise TypeError(f"{self!r} is not a Constant.")
        return self


def _require_float(variable: Variable, why: str) -> None:
    if (dtype := np.dtype(variable.dtype)).kind != "f":
        raise ValueError(f"a variable {why} must have a float dtype, not {dtype}.")


class Stored(Variable):
    """Internal: a variable that holds its value. Compiled programs use `_array` in place."""

    _array: np.ndarray | None = None

    def _hold(self, shape: Any, init: Any, dtype: np.dtype, name: str) -> None:
        what = f"the value of a {self._kind}"
        shape = None if shape is None else as_shape(shape)
        if shape is not None and FreeDimension in shape:
            raise ShapeError(f"a {self._kind} cannot have a free length; use InferredDimension.")
        if isinstance(init, Initializer):
            if shape is None:
                raise ShapeError(f"a {self._kind} needs a shape to draw its values for.")
            # Fixed now, so that a clone made before the shape is known draws the same values.
            self._init: Any = init._replace(seed=resolve_seed(init.seed))
        else:
            self._init = as_array(init, dtype, what)
            if self._init.ndim or shape is None:
                if shape is not None and not fits(self._init.shape, shape):
                    raise ShapeError(f"{what} has shape {self._init.shape}, but shape={shape}.")
                shape = self._init.shape
        self._declare(shape, dtype, (), name)
        if self._type.has_shape:
            self._allocate(shape)

    def _allocate(self, shape: tuple[int, ...]) -> None:
        assert self._type.dtype is not None
        make_room(math.prod(shape) * self._type.dtype.itemsize)
        try:
            array, init = aligned_empty(shape, self._type.dtype), self._init
            array[...] = init.draw(shape) if isinstance(init, Initializer) else init
        except MemoryError:
            subject = f"the {self._kind.lower()} {self.name or self.uid!r}"
            raise MemoryError(TooLarge(shape, self._type.dtype).about(subject)) from None
        self._array, self._init = array, None

    def _settle(self, shape: Any) -> None:
        if InferredDimension not in shape:
            self._allocate(shape)
        super()._settle(shape)

    def _storage(self) -> np.ndarray:
        if self._array is None:
            raise ShapeError(
                f"the shape of {self!r} is not known yet. Apply its layer to an input first, or "
                "give it a full shape."
            )
        return on_host(self._array)

    def __getstate__(self) -> dict[str, Any]:
        state = paused_state([self])
        if self._array is not None:
            on_host(self._array)
        state.update(super().__getstate__())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._array is not None:  # it may arrive unaligned, or in memory that is read-only
            self._init = self._array
            self._allocate(self._array.shape)

    @property
    def value(self) -> np.ndarray:
        """A copy of the value. To change it, assign an array of the same shape, or a number.

        Assigning to a part, as in `w.value[0] = 5`, changes it too.
        """
        return Snapshot.of(self.asarray(), self.set_value)

    @value.setter
    def value(self, new: Any) -> None:
        assert self._type.dtype is not None
        array = as_array(new, self._type.dtype, DataFor(self, "the value of"))
        if array.ndim and not (
            fits(array.shape, self.shape) or (array.size, self.shape) == (1, ())
        ):
            raise ShapeError(f"cannot give {self!r} a value of shape {array.shape}.")
        if self._array is None and array.ndim:
            self._settle(array.shape)
        array = array.reshape(()) if array.size == 1 else array
        alone_with(self._array, lambda: np.copyto(self._storage(), array))

    def set_value(self, value: Any) -> None:
        """The same as assigning to `value`."""
        self.value = value

    def asarray(self) -> np.ndarray:
        """A copy of the value."""
        return alone_with(self._array, lambda: self._storage().copy())


def fits(actual: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether a shape is the declared one, in which lengths may still be inferred."""
    pairs = zip(actual, declared, strict=False)
    return len(actual) == len(declared) and all(b in (a, InferredDimension) for a, b in pairs)


class Parameter(Stored):
    """A trainable value. `init` is a number, an array or an initializer, and by default 0."""

    _kind = "Parameter"

    def __init__(
        self,
        shape: Any = None,
        init: Any = None,
        dtype: Any = DEFAULT_DTYPE,
        device: Any = None,
        name: str = "",
    ) -> None:
        require_device(device)
        self._hold(shape, 0 if init is None else init, default_dtype(dtype), name)
        _require_float(self, "that is trained")
        self._needs_gradient = True


class Constant(Stored):
    """A value that is not trained. Changing it takes effect without compiling anything."""

    _kind = "Constant"
    _is_from_constants = True
    #: A whole number that it was given, and that its dtype rounded.
    _rounded: int | None = None

    def __init__(
        self,
        value: Any = None,
        shape: Any = None,
        dtype: Any = DEFAULT_DTYPE,
        device: Any = None,
        name: str = "",
    ) -> None:
        require_device(device)
        if value is None:
            raise ValueError("a Constant needs a value.")
        dtype = default_dtype(dtype)
        if not isinstance(value, Initializer):
            value = as_numbers(value, "the value of a Constant")
            self._rounded = rounded_whole_number(value, dtype)
        self._hold(shape, value, dtype, name)
        if isinstance(value, Initializer):
            _require_float(self, "that an initializer fills")

    def _adopt(self, dtype: np.dtype) -> None:
        if dtype == self._type.dtype and not self._awaits_dtype:
            return
        written = self._storage() if self._integers is None else self._integers
        self._array = as_array(written, dtype, "a constant").copy()
        self._rounded = rounded_whole_number(written, dtype)
        self._type, self._awaits_dtype = self._type._replace(dtype=dtype), False


def new_placeholder(name: str = "", type: Type = UNKNOWN) -> Variable:
    """A gap in a graph."""
    return Variable._of_kind("Placeholder", type, name)


def copy_of(variable: Variable, kind: str = "") -> Variable:
    """A new leaf like `variable`, or for a stored one a new "Parameter" or "Constant"."""
    if not isinstance(variable, Stored):
        shape, dtype, axes = variable._type
        if shape is not None:  # free lengths get symbols of their own
            shape = tuple(n if isinstance(n, int) else FreeDimension for n in shape)
        copy = Variable._of_kind(variable._kind, Type(shape, dtype, axes), variable.name)
        copy._needs_gradient, copy._is_sparse = variable._needs_gradient, variable._is_sparse
        return copy
    init = variable._init if variable._array is None else variable._storage()
    if (kind or variable._kind) == "Parameter":
        return Parameter(variable.shape, init, variable.dtype, name=variable.name)
    constant = Constant(init, variable.shape, variable.dtype, name=variable.name)
    if isinstance(variable, Constant):
        constant._awaits_dtype, constant._integers = variable._awaits_dtype, variable._integers
        constant._rounded = variable._rounded
    return constant
