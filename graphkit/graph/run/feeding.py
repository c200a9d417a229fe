"""The user's data, checked and converted to the arrays that a program takes."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, InferredDimension
from graphkit.backends.cuda import devices
from graphkit.graph.data import DataFor, Value, as_array, is_sparse, padded, split_starts
from graphkit.graph.lower import BATCH, Feed
from graphkit.graph.nodes import Variable, as_variable, is_symbolic
from graphkit.graph.run.nonzeros import Nonzeros
from graphkit.ir import ShapeError

_BATCH = ir.symbol(BATCH)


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


class Minibatch(NamedTuple):
    """Data that has been checked and converted, but not yet padded."""

    #: For each variable, all its samples or steps in a row: an array, or `Nonzeros`.
    rows: list[Any]
    #: For each sequence axis, the lengths, and the longest or at least 1.
    lengths: dict[Axis, tuple[np.ndarray, int]]
    #: Which sequences continue, if any do.
    continues: np.ndarray | None
    #: The sparse variables whose rows had better be cut into pieces.
    uneven: list[Variable]


class Feeder(Feed):
    """Converts the user's data."""

    def __init__(
        self,
        variables: Sequence[Variable],
        keeps_sparse: bool = True,
        in_pieces: Collection[Variable] = (),
    ) -> None:
        super().__init__(variables, keeps_sparse, in_pieces)
        self._is_plain = [not (x.has_sequence_axis() or x in self.sparse) for x in variables]
        self._axis_of = [x.dynamic_axes[1] if x.has_sequence_axis() else None for x in variables]
        self._places = [
            (str(length), slot, axis)
            for slot, (shape, _) in enumerate(self.types)
            for axis, length in enumerate(shape)
            if not isinstance(length, int) and (slot < len(variables) or shape[0] != _BATCH)
        ]

    def arrays(self, given: Sequence[Any]) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The arrays for the variables' data, and which sequences continue, if any do."""
        minibatch = self.converted(given)
        return self.laid_out(minibatch), minibatch.continues

    def converted(self, given: Sequence[Any]) -> Minibatch:
        """The variables' data, checked."""
        main: list[Any] = []
        lengths: dict[Axis, tuple[np.ndarray, int]] = {}
        continues, uneven = None, []
        for variable, data, is_plain in zip(self.variables, given, self._is_plain, strict=True):
            if is_plain and type(data) is np.ndarray:
                main.append(_dense(variable, data))
                continue
            if is_on_device := devices.holds(data):
                rows, own, starts = _rows_on_device(variable, data)
            else:
                rows, own, starts = _rows(variable, data)
            if variable in self.sparse:
                main.append(_nonzeros(variable, rows))
                uneven += [variable] if main[-1].is_uneven else []
            elif is_on_device and not isinstance(rows, np.ndarray):
                main.append(_in_shape(variable, rows))
            else:
                main.append(_dense(variable, rows))
            if own is not None:
                if (axis := variable.dynamic_axes[1]) in lengths:
                    self._require_same_lengths(variable, own, lengths[axis][0])
                else:
                    lengths[axis] = own, own.max(initial=1)
                if starts is not None and not starts.all():
                    continues = ~starts
        return Minibatch(main, lengths, continues, uneven)

    def laid_out(self, minibatch: Minibatch) -> list[np.ndarray]:
        """The arrays that the program takes."""
        if not (self.axes or self.sparse):
            return minibatch.rows
        main, extra = [], []
        for variable, rows, axis in zip(self.variables, minibatch.rows, self._axis_of, strict=True):
            if variable in self.in_pieces:
                firsts, *pieces = rows.in_pieces()
                parts = [firsts]
            else:
                parts, pieces = rows.filled_up() if type(rows) is Nonzeros else [rows], []
            if axis is not None:
                parts = [padded(part, *minibatch.lengths[axis]) for part in parts]
            main.append(parts[0])
            extra += parts[1:] + pieces
        return [*main, *extra, *[own for own, _ in minibatch.lengths.values()]]

    def _require_same_lengths(self, second: Variable, b: np.ndarray, a: np.ndarray) -> None:
        if len(a) == len(b) and not (a != b).any():
            return
        first = self.variables[self._axis_of.index(second.dynamic_axes[1])]
        if len(a) != len(b):
            raise _different_counts([(first, len(a)), (second, len(b))])
        k = (a != b).argmax()
        raise ShapeError(
            f"sequence {k} has {a[k]} steps in {first!r} and {b[k]} in {second!r}, but they share "
            "an axis. Give one its own, with sequence_axis=C.Axis('name')."
        )

    def sizes(self, arrays: Sequence[np.ndarray]) -> dict[str, int]:
        """The value of each size symbol."""
        sizes: dict[str, int] = {}
        for name, slot, axis in self._places:
            if sizes.setdefault(name, arrays[slot].shape[axis]) != arrays[slot].shape[axis]:
                pairs = zip(self.variables, arrays, strict=False)
                raise _different_counts([(x, len(rows)) for x, rows in pairs if x.has_batch_axis()])
        return sizes


def _different_counts(counts: list[tuple[Variable, int]]) -> ShapeError:
    listed = ", ".join(f"{variable!r} has {count}" for variable, count in counts)
    return ShapeError(f"all inputs need the same number of samples: {listed}.")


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


def _rows_on_device(
    variable: Variable, data: Any
) -> tuple[Any, np.ndarray | None, np.ndarray | None]:
    """`_rows` for data on a GPU. It stays there, unless its numbers need to be looked at."""
    array, dtype = devices.wrapped(data), np.dtype(variable.dtype)
    if variable.has_sequence_axis():
        is_regular = array.ndim == len(variable.shape) + 2
    else:
        is_regular = not isinstance(data, Value) or data.lengths is None
    is_on_gpu = not isinstance(array, np.ndarray) and array.size
    if not (is_on_gpu and is_regular and _needs_no_check(variable, array.dtype)):
        return _rows(variable, data if isinstance(data, Value) else np.asarray(array))
    array = devices.cast(array, dtype)
    if not variable.has_sequence_axis():
        return array, None, None
    count, steps, *sample = array.shape
    return array.reshape((count * steps, *sample)), np.full(count, steps), None


def _needs_no_check(variable: Variable, given: np.dtype) -> bool:
    """Whether any numbers of that dtype will do for a variable."""
    dtype = np.dtype(variable.dtype)
    if variable.is_sparse or given == dtype:
        return not variable.is_sparse
    may_round = ir.is_float(dtype) and not variable.is_index
    is_exact = given.itemsize < dtype.itemsize and np.can_cast(given, dtype)
    return (given.kind in "biu" or ir.is_float(given)) and (may_round or is_exact)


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
    problem = f"the data for {variable!r} has shape {found}, where ({wanted}) is needed."
    return ShapeError(problem + (_likely_cure(variable.shape, found[1:]) if rows else ""))


def _likely_cure(wanted: tuple[int, ...], sample: tuple[int, ...]) -> str:
    """Advice for the usual reasons why a sample has another shape, or nothing."""
    if min(wanted, default=0) < 1:
        return ""
    if len(sample) == 3 and wanted == (sample[2], *sample[:2]):
        return " Images have their channels first: use np.moveaxis(data, -1, -3)."
    if math.prod(sample) == math.prod(wanted) and sorted(sample) != sorted(wanted):
        return f" If its values are in the right order, use data.reshape{(-1, *wanted)}."
    if len(wanted) == 1 and sample in ((), (1,)):
        return f" If these are class numbers, feed np.eye({wanted[0]})[numbers], or use C.one_hot."
    return ""


def _nonzeros(variable: Variable, rows: Any) -> Nonzeros:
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
    found = found.astype(variable.dtype, copy=False)
    return Nonzeros(found, columns, counts.reshape(-1, *between), int(counts.max(initial=1)))
