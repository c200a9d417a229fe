"""Internal: the user's data as minibatches for an exported file."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkit.graph.function import Function
from graphkit.graph.nodes import Variable
from graphkit.graph.run import Feeder, match_keys
from graphkit.ir import is_float

#: Calibration holds all inner values of this many samples at once.
_MAX_SAMPLES = 32


def minibatches(data: Any, inputs: Sequence[Variable]) -> Iterator[Any]:
    """The data itself if it is one minibatch, and otherwise its items."""
    if isinstance(data, (str, bytes, os.PathLike)):
        raise TypeError("quantize takes a model, then its data or None, and then a file's name.")
    if isinstance(data, (list, tuple)):
        rank = max((len(x.dynamic_axes) + len(x.shape) for x in inputs), default=0)
        are_many = all(isinstance(x, Mapping) for x in data) or _depth(data) > rank
    else:
        is_one = isinstance(data, Mapping) or hasattr(data, "shape")
        are_many = isinstance(data, Iterable) and not is_one
    return iter(data if are_many else [data])


def _depth(data: Any) -> int:
    if isinstance(data, (list, tuple)):
        return 1 + (_depth(data[0]) if data else 0)
    return len(getattr(data, "shape", ()))


def laid_out(
    minibatch: Any, model: Function, inputs: Sequence[Variable]
) -> Iterator[list[np.ndarray]]:
    """Arrays for the file's inputs, a few samples at a time."""
    feed, keys = match_keys(minibatch, inputs, model.arguments)
    arrays, _ = Feeder(inputs, keeps_sparse=False).arrays([feed[key] for key in keys])
    arrays = [np.array(x) for x in arrays]  # a generator may fill the same memory again
    for variable, array in zip(inputs, arrays, strict=False):
        if is_float(array.dtype) and np.isnan(array).any():
            raise ValueError(f"the data for {variable!r} has a NaN, so it shows no range.")
    if not inputs or not all(x.dynamic_axes for x in inputs):
        yield arrays
        return
    for start in range(0, len(arrays[0]), _MAX_SAMPLES):
        yield [x[start : start + _MAX_SAMPLES] for x in arrays]


def unpadded(arrays: Sequence[np.ndarray], inputs: Sequence[Variable]) -> dict[Variable, Any]:
    """What `laid_out` gave, as data for `eval` again."""
    axes = dict.fromkeys(x.dynamic_axes for x in inputs if x.has_sequence_axis())
    lengths = dict(zip(axes, arrays[len(inputs) :], strict=True))
    return {
        x: _cut(array, lengths[x.dynamic_axes], x.name) if x.has_sequence_axis() else array
        for x, array in zip(inputs, arrays, strict=False)
    }


def read_npz(path: Path, inputs: Sequence[Variable]) -> dict[Variable, Any]:
    """An array for each input by its name or uid. `NAME_lengths` cuts padded sequences short."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not an .npz file of numbers: {error}") from None
    names = {x: x.name if x.name in arrays else x.uid for x in inputs}
    if len(inputs) == len(arrays) == 1:
        names = dict(zip(inputs, arrays, strict=True))
    known = {*names.values(), *[f"{names[x]}_lengths" for x in inputs if x.has_sequence_axis()]}
    if unknown := [name for name in arrays if name not in known]:
        wanted = ", ".join(x.name or x.uid for x in inputs)
        raise ValueError(f"{path} has {unknown[0]!r}, but the model's inputs are {wanted}.")

    data: dict[Variable, Any] = {x: arrays[name] for x, name in names.items() if name in arrays}
    # One array of lengths serves all inputs on its axis, as in an exported file.
    keys = {x: f"{names[x]}_lengths" for x in data if x.has_sequence_axis()}
    on_axis = {x.dynamic_axes: key for x, key in keys.items() if key in arrays}
    for x, own in keys.items():
        if key := own if own in arrays else on_axis.get(x.dynamic_axes):
            data[x] = _cut(data[x], arrays[key], key)
    return data


def _cut(padded: np.ndarray, lengths: np.ndarray, name: str) -> list[np.ndarray]:
    is_list = lengths.dtype.kind in "iu" and padded.ndim > 1 and lengths.shape == padded.shape[:1]
    if not is_list or ((lengths < 1) | (lengths > padded.shape[1])).any():
        raise ValueError(
            f"{name!r} needs an integer for each sequence, from 1 to its padded length."
        )
    return [steps[:length] for steps, length in zip(padded, lengths, strict=True)]
