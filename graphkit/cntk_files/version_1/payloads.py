"""The settings that follow a node's name, for each type of node and each version of the format.

They get the names and the form that they have in version 2: see `operators`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit.axis import Axis, InferredDimension
from graphkit.cntk_files.decoding import DTYPES
from graphkit.cntk_files.model import Attributes
from graphkit.cntk_files.version_1.stream import MAX_RANK, Stream
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed

PRECISIONS: dict[str, np.dtype] = {
    "float": np.dtype("<f4"),
    "double": np.dtype("<f8"),
    "half": np.dtype("<f2"),
}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

_CHANNELS_FIRST = 1
_MAX_IGNORED_TOKENS = 10**6


class Source(Stream):
    """A stream, with the file's version and the precision of the node that is being read."""

    version = 1
    dtype = PRECISIONS["float"]

    def since(self, version: int, code: str, otherwise: Any) -> Any:
        """A number that files have from this version on."""
        return self.number(code) if self.version >= version else otherwise

    def element(self) -> float:
        """A number in the node's precision."""
        return self.number(self.dtype.char)


def _input(file: Source) -> Attributes:
    rows, _ = file.numbers("QQ")
    shape = file.old_shape()
    axes = [file.text() for _ in range(file.count("I", 1))] if file.version >= 8 else []
    return {
        "shape": (rows,) if rows and rows != math.prod(shape) else shape[::-1],
        "axis_name": axes[0] if axes else "",
        "needs_gradient": file.since(10, "f", 0) != 0,
    }


def _parameter(file: Source) -> Attributes:
    if file.version >= 3:
        is_learned, shape = file.number("f") != 0, file.shape()
    else:
        is_learned, rows, columns = file.numbers("?QQ")
        shape = (rows, columns) if rows else file.old_shape() + (columns,) * (columns > 1)
    values = file.matrix()
    if values.size != math.prod(shape):
        raise ValueError(f"a parameter of shape {shape[::-1]} has {values.size} values")
    return {"is_learned": is_learned, "value": values.reshape(shape[::-1])}


def _statistic(file: Source) -> Attributes:
    is_computed, values = file.number("?"), file.matrix()
    return {"value": values} if is_computed else {"problem": "that was never computed"}


def _times(file: Source) -> Attributes:
    return {"outputRank": file.since(3, "Q", 1), "inferInputRankToMap": file.since(12, "i", -1)}


def _static(*axes: int) -> Attributes:
    """The file counts axes from 1, starting at Python's last. So its axis 2 is Python's -2."""
    return {} if min(axes, default=1) > 0 else {"problem": "along an axis that is not static"}


def _transposition(file: Source) -> Attributes:
    first, second = file.numbers("ii") if file.version >= 3 else (1, 2)
    if file.version >= 25 and first == second == 0:
        return {"axisVec": [-axis - 1 for axis in file.list_of("Q")]}
    return {"axis1": -first, "axis2": -second} | _within_rank(first, second)


def _within_rank(*axes: int) -> Attributes:
    """For ops that add the axes that their operand lacks."""
    if max(axes) > MAX_RANK:
        raise ValueError(f"a node works along the axis {max(axes):,}")
    return _static(*axes)


def _reshape(file: Source) -> Attributes:
    begin, end = file.numbers("ii")
    return {
        "beginAxis": -max(begin, 1),
        "endAxis": -end if end > 0 else Axis.new_leading_axis(),
        "newShape": tuple(length or InferredDimension for length in file.shape()[::-1]),
    }


def _slice(file: Source) -> Attributes:
    count = file.count("i", MAX_RANK) if file.version >= 22 else 1
    rows = [
        (*file.numbers("qq"), file.since(3, "i", 1), file.since(27, "i", 1)) for _ in range(count)
    ]
    return {
        "beginIndexVec": [begin for begin, *_ in rows],
        "endIndexVec": [begin + length for begin, length, *_ in rows],
        "axisVec": [-axis for *_, axis, _ in rows],
        "sliceStridesVec": [stride for *_, stride in rows],
    } | _static(*[axis for *_, axis, _ in rows])


def _splice(file: Source) -> Attributes:
    axis = file.since(3, "i", 1)
    return {"axis": -axis} | _within_rank(axis)


def _reduction(file: Source) -> Attributes:
    axes = file.list_of("i", count_code="i") if file.version >= 27 else file.numbers("i")
    name = file.text()
    return {
        "axes": axes,
        "reductionOpName": "Sum" if name == "Plus" else name,
        "reductionKeepDimensions": file.since(24, "?", True),
    }


def _delay(file: Source) -> Attributes:
    offset = file.number("i")
    _ = file.shape() if file.version >= 4 else file.numbers("QQ")
    return {"offset": offset, "initial_state": file.element() if file.version >= 2 else 0.1}


def _random_state(file: Source) -> Attributes:
    if file.version < 16:
        return {"rngSeed": SentinelValueForAutoSelectRandomSeed}
    # Version 16 has a C long, which on Windows is short. What follows tells.
    is_short = file.version == 16 and Stream(file.data, file.position + 12).is_at(
        "ENodeList", *PRECISIONS
    )
    return {"rngSeed": file.numbers("IQ" if is_short else "QQ")[0]}


def _sampling(file: Source) -> Attributes:
    return _fields(allowDuplicates="?", numSamples="Q")(file) | _random_state(file)


def _layout(layout: int) -> Attributes:
    return {} if layout == _CHANNELS_FIRST else {"problem": "in the legacy (HWC) image layout"}


def _geometry(file: Source) -> Attributes:
    """The lists stay in the file's order, and may be short. `fitting` completes them."""
    stored: Attributes = {"kernel": file.shape(), "maps": file.shape(), "strides": file.shape()}
    stored |= {"sharing": file.list_of("?"), "autoPadding": file.list_of("?")}
    stored |= {"lowerPad": file.shape(), "upperPad": file.shape()}
    kind, layout, _ = file.numbers("iiQ")
    stored |= {"poolingType": kind - 1, "transpose": file.since(9, "?", False)}
    stored["outputShape"] = file.shape()[::-1] if file.version >= 20 else (0,)
    stored |= {"ceilOutDim": file.since(21, "?", False), "includePad": file.since(23, "?", False)}
    return stored | _layout(layout)


def _plain_geometry(kernel: Any, strides: Any, is_padded: bool, layout: int) -> Attributes:
    stored = {"kernel": kernel, "strides": strides, "autoPadding": (is_padded,), "sharing": (True,)}
    return stored | {"lowerPad": (0,), "upperPad": (0,), "transpose": False} | _layout(layout)


def _convolution(file: Source) -> Attributes:
    if file.version < 5:
        kernel, strides = file.numbers("QQ"), file.numbers("QQ")
        maps, layout, is_padded, _ = file.numbers("II?Q")
        return _plain_geometry(kernel, strides, is_padded, layout) | {"maps": (maps,)}
    stored = _geometry(file)
    if file.number("?"):  # it is two-dimensional, so its lists say nothing about the channels
        for key in ("kernel", "strides", "sharing", "autoPadding", "lowerPad", "upperPad"):
            stored[key] = stored[key][:2]
    return stored | {"dilation": file.shape() if file.version >= 18 else (1,)}


def _old_pooling(kind: int) -> Callable[[Source], Attributes]:
    def read(file: Source) -> Attributes:
        width, layout, height = file.numbers("IIQ")
        geometry = _plain_geometry((width, height), file.numbers("QQ"), False, layout)
        return geometry | {"poolingType": kind}

    return read


def _roi_pooling(file: Source) -> Attributes:
    return {
        "roiOutputShape": file.shape()[::-1],
        "poolingType": file.since(26, "i", 1) - 1,
        "spatialScale": file.since(26, "d", 1 / 16),
    }


def _batch_normalization(file: Source) -> Attributes:
    if file.version >= 6:
        codes = "?ddi?d?" if file.version == 19 else "?ddiQd?"
        is_spatial, time_constant, blend, layout, _, epsilon, _ = file.numbers(codes)
    else:
        revision, _, _, is_spatial, time_constant = file.numbers("ii??d")
        time_constant, blend = time_constant if revision >= 0x10004 else 0, 0
        layout = file.numbers("iQ")[0] if revision >= 0x10002 else _CHANNELS_FIRST
        epsilon = file.numbers("d?")[0] if revision >= 0x10003 else 0
    return {
        "spatial": is_spatial,
        "normalizationTimeConstant": time_constant,
        "blendTimeConstant": blend,
        "epsilon": epsilon,
    } | (_layout(layout) if is_spatial else {})


_OLD_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_RELU": "rnnReLU", "RNN_TANH": "rnnTanh"}


def _rnn_stack(file: Source) -> Attributes:
    (directions, layers, size), cell = file.numbers("QQQ"), file.text()
    stored = {"bidirectional": bool(directions), "numLayers": layers, "hiddenSize": size}
    problem = {} if file.since(14, "i", -1) == -1 else {"problem": "along a static axis"}
    return stored | {"recurrentOp": _OLD_CELLS.get(cell, cell)} | problem


def _crop(file: Source) -> Attributes:
    """Offsets that are still to be worked out are the largest double."""
    offsets = file.numbers("dd")
    return {"offset": [*map(int, offsets)]} if all(0 <= x < 2**32 for x in offsets) else {}


def _edit_distance(file: Source) -> Attributes:
    penalties = _fields(SubstitutionPenalty="f", DeletionPenalty="f", InsertionPenalty="f")(file)
    squashes, ignored = file.number("?"), file.list_of("Q", _MAX_IGNORED_TOKENS)
    return penalties | {"SquashInputs": squashes, "TokensToIgnore": ignored}


def _fields(**codes: str) -> Callable[[Source], Attributes]:
    return lambda file: {key: file.number(code) for key, code in codes.items()}


PAYLOADS: dict[str, Callable[[Source], Attributes]] = {
    "AveragePooling": _old_pooling(1),
    "BatchNormalization": _batch_normalization,
    "Cast": lambda file: {"newDataType": DTYPE_NUMBERS[file.dtype]},
    "Convolution": _convolution,
    "Crop": _crop,
    "Dropout": lambda file: _random_state(file) | {"dropoutRate": 0.0},
    "EditDistanceError": _edit_distance,
    "ForwardBackward": _fields(DelayConstraint="i", BlankTokenId="Q"),
    "FutureValue": _delay,
    "InputValue": _input,
    "InvStdDev": _statistic,
    "LearnableParameter": _parameter,
    "MaxPooling": _old_pooling(0),
    "MaxUnpooling": lambda file: _geometry(file) | {"poolingType": 0},
    "Mean": _statistic,
    "OptimizedRNNStack": _rnn_stack,
    "PastValue": _delay,
    "Pooling": _geometry,
    "ROIPooling": _roi_pooling,
    "RandomSample": _sampling,
    "RandomSampleInclusionFrequency": _sampling,
    "ReduceElements": _reduction,
    "Reshape": _reshape,
    "RowStack": _splice,
    "Slice": _slice,
    "SparseInputValue": _input,
    "SumColumnElements": lambda file: {
        "axes": (1,),
        "reductionOpName": "Sum",
        "reductionKeepDimensions": True,
    },
    "Times": _times,
    "ToSequence": lambda file: {"sequenceAxis": file.text()},
    "TransposeDimensions": _transposition,
    "TransposeTimes": _times,
    "UnpackSequence": lambda file: {
        "sequenceUnpackPaddingValue": file.element(),
        "sequenceUnpackSuppressMaskOutput": file.number("?"),
    },
    "Where": lambda file: {"axis_name": file.text() if file.version >= 11 else "WhereNodeAxis"},
}
