"""The variables that hold their value: parameters and constants."""

from typing import Any

import numpy as np

from graphkit.axis import FreeDimension, InferredDimension
from graphkit.backends.allocation import TooLarge
from graphkit.backends.buffer import Buffer
from graphkit.device import require_device
from graphkit.graph.data import (
    DataFor,
    Snapshot,
    alone_with,
    as_array,
    as_numbers,
    paused_state,
    rounded_whole_number,
)
from graphkit.graph.nodes.variables import (
    DEFAULT_DTYPE,
    Type,
    Variable,
    as_shape,
    default_dtype,
    new_variable,
    require_float,
)
from graphkit.initializer import Initializer, resolve_seed
from graphkit.ir import ShapeError


class Stored(Variable):
    """What `Parameter` and `Constant` share. Compiled programs use the value in place."""

    @classmethod
    def holding(cls, buffer: Buffer, name: str) -> "Stored":
        """Internal: one whose value is this very buffer, for a loader that has filled it."""
        variable = cls.__new__(cls)
        variable._declare(buffer.shape, buffer.dtype, (), name)
        variable.buffer, variable.initial = buffer, None
        variable.carries_gradient = cls.kind == "Parameter"
        return variable

    def _hold(self, shape: Any, init: Any, dtype: np.dtype, name: str) -> None:
        what = f"the value of a {self.kind}"
        shape = None if shape is None else as_shape(shape)
        if shape is not None and FreeDimension in shape:
            raise ShapeError(f"a {self.kind} cannot have a free length; use InferredDimension.")
        if isinstance(init, Initializer):
            if shape is None:
                raise ShapeError(f"a {self.kind} needs a shape to draw its values for.")
            # Fixed now, so that a clone made before the shape is known draws the same values.
            self.initial: Any = init._replace(seed=resolve_seed(init.seed))
        else:
            self.initial = as_array(init, dtype, what)
            if self.initial.ndim or shape is None:
                if shape is not None and not _fits_but_for_ones(self.initial.shape, shape):
                    raise ShapeError(f"{what} has shape {self.initial.shape}, but shape={shape}.")
                shape = self.initial.shape
        self._declare(shape, dtype, (), name)
        if self.known.has_shape:
            self._allocate(shape)

    def _allocate(self, shape: tuple[int, ...]) -> None:
        assert self.known.dtype is not None
        try:
            buffer, init = Buffer.empty(shape, self.known.dtype), self.initial
            buffer.edit()[...] = init.draw(shape) if isinstance(init, Initializer) else init
        except MemoryError:
            subject = f"the {self.kind.lower()} {self.name or self.uid!r}"
            raise MemoryError(TooLarge(shape, self.known.dtype).about(subject)) from None
        self.buffer, self.initial = buffer, None

    def settle(self, shape: Any) -> None:
        if InferredDimension not in shape:
            self._allocate(shape)
        super().settle(shape)

    def storage(self) -> Buffer:
        """Internal: the buffer, or an error if there is none yet."""
        if self.buffer is None:
            raise ShapeError(
                f"the shape of {self!r} is not known yet. Apply its layer to an input first, or "
                "give it a full shape."
            )
        return self.buffer

    def __getstate__(self) -> dict[str, Any]:
        state = paused_state([self])
        state.update(super().__getstate__())
        return state

    @property
    def value(self) -> np.ndarray:
        """A copy of the value. To change it, assign an array of the same shape, or a number.

        Assigning to a part, as in `w.value[0] = 5`, changes it too.
        """
        return Snapshot.of(self.asarray(), self.set_value)

    @value.setter
    def value(self, new: Any) -> None:
        assert self.known.dtype is not None
        array = as_array(new, self.known.dtype, DataFor(self, "the value of"))
        if array.ndim and not (
            fits(array.shape, self.shape) or (array.size, self.shape) == (1, ())
        ):
            raise ShapeError(f"cannot give {self!r} a value of shape {array.shape}.")
        if self.buffer is None and array.ndim:
            self.settle(array.shape)
        array = array.reshape(()) if array.size == 1 else array
        alone_with(self.buffer, lambda: self.storage().write(array))

    def set_value(self, value: Any) -> None:
        """The same as assigning to `value`."""
        self.value = value

    def asarray(self) -> np.ndarray:
        """A copy of the value."""
        return alone_with(self.buffer, lambda: self.storage().read().copy())


def fits(actual: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether a shape is the declared one, in which lengths may still be inferred."""
    pairs = zip(actual, declared, strict=False)
    return len(actual) == len(declared) and all(b in (a, InferredDimension) for a, b in pairs)


def _fits_but_for_ones(actual: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """As in CNTK, an array that differs only by axes of length 1 keeps its own shape."""
    squeezed = [tuple(n for n in shape if n != 1) for shape in (actual, declared)]
    return fits(actual, declared) or fits(*squeezed)


class Parameter(Stored):
    """A trainable value. `init` is a number, an array or an initializer, and by default 0."""

    kind = "Parameter"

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
        require_float(self, "that is trained")
        self.carries_gradient = True


class Constant(Stored):
    """A value that is not trained. Changing it takes effect without compiling anything."""

    kind = "Constant"
    is_from_constants = True

    def __init__(
        self,
        value: Any = None,
        shape: Any = None,
        dtype: Any = DEFAULT_DTYPE,
        device: Any = None,
        name: str = "",
    ) -> None:
        require_device(device)
        if value is None and shape is None:
            raise ValueError("a Constant needs a value, or a shape to fill with zeros.")
        value = 0 if value is None else value
        dtype = default_dtype(dtype)
        if not isinstance(value, Initializer):
            value = as_numbers(value, "the value of a Constant")
            self.rounded = rounded_whole_number(value, dtype)
        self._hold(shape, value, dtype, name)
        if isinstance(value, Initializer):
            require_float(self, "that an initializer fills")

    def adopt(self, dtype: np.dtype) -> None:
        """Internal: take the dtype of the operands that it meets."""
        if dtype == self.known.dtype and not self.awaits_dtype:
            return
        written = self.storage().read() if self.integers is None else self.integers
        self.buffer = Buffer(as_array(written, dtype, "a constant"))
        self.rounded = rounded_whole_number(written, dtype)
        self.known, self.awaits_dtype = self.known._replace(dtype=dtype), False


def copy_of(variable: Variable, kind: str = "") -> Variable:
    """A new leaf like `variable`, or for a stored one a new "Parameter" or "Constant"."""
    if not isinstance(variable, Stored):
        shape, dtype, axes = variable.known
        if shape is not None:  # free lengths get symbols of their own
            shape = tuple(n if isinstance(n, int) else FreeDimension for n in shape)
        copy = new_variable(variable.kind, Type(shape, dtype, axes), variable.name)
        copy.carries_gradient, copy.is_declared_sparse = (
            variable.carries_gradient,
            variable.is_declared_sparse,
        )
        return copy
    init = variable.initial if variable.buffer is None else variable.storage().read()
    if (kind or variable.kind) == "Parameter":
        return Parameter(variable.shape, init, variable.dtype, name=variable.name)
    constant = Constant(init, variable.shape, variable.dtype, name=variable.name)
    if isinstance(variable, Constant):
        constant.awaits_dtype, constant.integers = variable.awaits_dtype, variable.integers
        constant.rounded = variable.rounded
    return constant
