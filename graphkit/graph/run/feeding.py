"""The user's data, checked and converted to the arrays that a program takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, InferredDimension
from graphkit.backends.cuda import devices
from graphkit.graph.data import DataFor, Value, as_array, is_sparse, padded, split_starts
from graphkit.graph.lower import Feed
from graphkit.graph.nodes import Variable, as_variable, is_symbolic
from graphkit.ir import INT64, ShapeError


def match_keys(
    arguments: Any, needed: Sequence[Variable], known: Sequence[Variable]
) -> tuple[Mapping[Any, Any], list[Any]]:
    """The data as a mapping, and its key for each needed input. Names are looked up in `known`."""
    data, starts = split_starts(arguments)
    if isinstance(data, Mapping) and starts is not None:
        arguments = {key: (item, starts) for key, item in data.items()}
    elif arguments is None:
        arguments = {}
    elif not isinstance(arguments, Mapping):
        candidates = needed if len(needed) == 1 else known
        if len(candidates) != 1:
            raise ValueError(
                f"the function has {len(known)} inputs, {list(known)}, so its data must be a dict "
                "from variables or their names to arrays."
            )
        arguments = {candidates[0]: arguments}
    keys: dict[Variable, Any] = {}
    for key in arguments:
        variable = _variable_for(key, known)
        if variable in keys:
            raise ValueError(f"the data for {variable!r} is given twice.")
        keys[variable] = key
    if missing := [variable for variable in needed if variable not in keys]:
        hint = " The data has a key that is not an input of this function; a clone has new inputs."
        has_strangers = not keys.keys() <= set(known)
        raise ValueError(
            f"there is no data for {', '.join(map(repr, missing))}.{hint * has_strangers}"
        )
    return arguments, [keys[variable] for variable in needed]


def _variable_for(key: Any, known: Sequence[Variable]) -> Variable:
    if is_symbolic(key):
        variable = as_variable(key)
        if not (variable.is_input or variable.is_placeholder):
            raise ValueError(f"only inputs can be fed, and {variable!r} is not one.")
        return variable
    named = [variable for variable in known if variable.name == key]
    if len(named) != 1:
        problem = "several inputs are" if named else "no input is"
        raise ValueError(f"{problem} named {key!r}; the inputs are {list(known)}.")
    return named[0]


def settle_from_data(variable: Variable, data: Any) -> None:
    """Give an input's inferred lengths those of its first data."""
    if InferredDimension in variable.shape:
        actual = _dense(variable, _rows(variable, data)[0]).shape[variable.has_batch_axis() :]
        pairs = zip(variable.known_now().shape or (), actual, strict=True)
        variable.settle(tuple(new if old == InferredDimension else old for old, new in pairs))


class Feeder(Feed):
    """Converts the user's data."""

    def __init__(self, variables: Sequence[Variable], keeps_sparse: bool = True) -> None:
        super().__init__(variables, keeps_sparse)
        self._is_plain = [not (x.has_sequence_axis() or x in self.sparse) for x in variables]
        self._places = [
            (str(length), slot, axis)
            for slot, (shape, _) in enumerate(self.types[: len(variables)])
            for axis, length in enumerate(shape)
            if not isinstance(length, int)
        ]

    def arrays(self, given: Sequence[Any]) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The arrays for the variables' data, and which sequences continue, if any do."""
        main, indices, continues = [], [], None
        lengths: dict[Axis, tuple[Variable, np.ndarray]] = {}
        for variable, data, is_plain in zip(self.variables, given, self._is_plain, strict=True):
            if is_plain and type(data) is np.ndarray:
                main.append(_dense(variable, data))
                continue
            if devices.holds(data):
                data = devices.wrapped(data)
                if is_plain and data.dtype == variable.known.dtype:
                    main.append(_in_shape(variable, data))
                    continue
                data = np.asarray(data)
            rows, own, starts = _rows(variable, data)
            parts = (
                _nonzeros(variable, rows) if variable in self.sparse else [_dense(variable, rows)]
            )
            if own is not None:
                first, agreed = lengths.setdefault(variable.dynamic_axes[1], (variable, own))
                _require_same_lengths(first, agreed, variable, own)
                parts = [padded(part, own, own.max(initial=1)) for part in parts]
                if starts is not None and not starts.all():
                    continues = ~starts
            main.append(parts[0])
            indices += parts[1:]
        return [*main, *indices, *[own for _, own in lengths.values()]], continues

    def sizes(self, arrays: Sequence[np.ndarray]) -> dict[str, int]:
        """The value of each size symbol."""
        sizes: dict[str, int] = {}
        for name, slot, axis in self._places:
            if sizes.setdefault(name, arrays[slot].shape[axis]) != arrays[slot].shape[axis]:
                pairs = zip(self.variables, arrays, strict=False)
                counts = [f"{x!r} has {len(array)}" for x, array in pairs if x.has_batch_axis()]
                raise ShapeError(
                    f"all inputs need the same number of samples: {', '.join(counts)}."
                )
        return sizes


def _rows(variable: Variable, data: Any) -> tuple[Any, np.ndarray | None, np.ndarray | None]:
    """All samples or steps, the lengths if the variable has sequences, and their starts."""
    value = Value.for_variable(variable, data)
    rows, lengths, shape = value.contents, value.lengths, variable.shape
    if is_sparse(rows) and rows.ndim == 1:  # a row of one of SciPy's arrays is a lone sample
        rows = rows.reshape(1, -1)
    if lengths is not None and not variable.has_sequence_axis():
        if (lengths != 1).any():
            raise ShapeError(
                f"the data for {variable!r} has sequences of up to {lengths.max()} steps. "
                "Declare it with C.sequence.input_variable."
            )
        lengths = None
    if lengths is not None and not lengths.all():
        raise ShapeError(f"sequence {lengths.argmin()} of the data for {variable!r} is empty.")
    is_flat = rows.ndim == 2 and rows.shape[1] == math.prod(shape) and min(shape, default=0) >= 0
    if is_flat and value.lengths is not None and not is_sparse(rows):  # as readers give them
        rows = rows.reshape(len(rows), *shape)
    elif value.lengths is not None and not len(value.lengths):
        rows = np.zeros((0, *[1 if length < 0 else length for length in shape]))
    return rows, lengths, value.starts


def _dense(variable: Variable, data: Any) -> np.ndarray:
    """`data` with the variable's dtype, and its shape behind one axis of samples or steps."""
    dtype, shape = variable.known.dtype, variable.shape
    assert dtype is not None
    array = data
    if type(data) is not np.ndarray or data.dtype != dtype:
        array = as_array(data, dtype, DataFor(variable))
        if is_sparse(data) and len(shape) > 1 and array.shape[1] == math.prod(shape):
            array = array.reshape(len(array), *shape)
    return _in_shape(variable, array)


def _in_shape(variable: Variable, array: np.ndarray) -> np.ndarray:
    shape = variable.shape
    split = max(array.ndim - len(shape), 0)
    leading, sample = array.shape[:split], array.shape[split:]
    fits = sample == shape or (
        len(sample) == len(shape)
        and all(n < 0 or n == m for n, m in zip(shape, sample, strict=True))
    )
    # A lone sample gains a batch axis, and axes of length 1 after the batch axis are dropped.
    batch = (leading or (1,))[:1] if variable.known.axes else ()
    if not fits or any(length != 1 for length in leading[len(batch) :]):
        raise _wrong_shape(variable, array.shape)
    return array if leading == batch else array.reshape(batch + sample)


def _wrong_shape(variable: Variable, found: tuple[int, ...]) -> ShapeError:
    rows = ["steps" if variable.has_sequence_axis() else "samples"] * variable.has_batch_axis()
    wanted = ", ".join(rows + ["any" if n < 0 else str(n) for n in variable.shape])
    return ShapeError(f"the data for {variable!r} has shape {found}, where ({wanted}) is needed.")


def _nonzeros(variable: Variable, rows: Any) -> list[np.ndarray]:
    """The values and the indices of each row's nonzeros, filled up with zeros to equal counts."""
    *between, width = variable.shape
    if is_sparse(rows):
        if (
            rows.ndim != 2
            or rows.shape[1] not in (width, math.prod(variable.shape))
            or (math.prod(rows.shape) % math.prod(variable.shape))
        ):
            raise _wrong_shape(variable, rows.shape)
        matrix = (rows if rows.shape[1] == width else rows.reshape(-1, width)).tocsr()
        counts, stored = np.diff(matrix.indptr), slice(matrix.indptr[-1])
        columns, found = matrix.indices[stored], matrix.data[stored]
        if len(columns) and not 0 <= columns.min() <= columns.max() < width:
            raise ir.index_error(columns.min() if columns.min() < 0 else columns.max(), width)
    else:
        flat = _dense(variable, rows).reshape(-1, width)
        places, columns = np.nonzero(flat)
        counts, found = np.bincount(places, minlength=len(flat)), flat[places, columns]
    is_used = np.arange(counts.max(initial=1)) < counts[:, None]
    values, indices = np.zeros(is_used.shape, variable.dtype), np.zeros(is_used.shape, INT64)
    values[is_used], indices[is_used] = found, columns
    return [part.reshape(-1, *between, is_used.shape[1]) for part in (values, indices)]


def _require_same_lengths(first: Variable, a: np.ndarray, second: Variable, b: np.ndarray) -> None:
    if len(a) == len(b) and (a != b).any():
        k = (a != b).argmax()
        raise ShapeError(
            f"sequence {k} has {a[k]} steps in {first!r} and {b[k]} in {second!r}, but they share "
            "an axis. Give one its own, with sequence_axis=C.Axis('name')."
        )
