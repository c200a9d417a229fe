"""The builders that fit a node's weights and settings to the shape of its operand.

Inside a recurrence that shape is not known yet, so there they are taken as they are stored.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from graphkit import ops
from graphkit.axis import Axis
from graphkit.cntk_files import operators
from graphkit.cntk_files.model import Attributes, Builder, Model, Node, Unsupported
from graphkit.graph.function import Function
from graphkit.graph.nodes import UNKNOWN_SHAPE, Stored, Variable

_ALL_STATIC_AXES, _ALL_AXES, _SEQUENCE_AXIS, _BATCH_AXIS = 0, -1, -2, -3


class Fitting:
    """The builders for one model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first_on_axis: dict[str, Function] = {}
        self._fitted: dict[Variable, Variable] = {}
        #: The variables that some node needs in their stored shape.
        self._fixed = {
            uid
            for node in model.nodes.values()
            for uid in node.inputs[node.op in ("Times", "Convolution") :]
        }
        self._builders: dict[str, Callable[..., Function]] = {
            "Convolution": self._convolution,
            "Pooling": _pooling,
            "ReduceElements": _reduction,
            "Times": self._times,
            "Unpooling": _pooling,
        }

    def builder_for(self, node: Node) -> Builder:
        """Like `operators.builder_for`."""
        if node.op == "Unsupported":
            raise Unsupported(node.attributes["what"].strip())
        if node.op == "PerDimMeanVarNormalization":
            return ops.per_dim_mean_variance_normalize
        if node.op in ("Mean", "InvStdDev"):
            return partial(_statistic, node)
        if node.op == "SequenceGather" and node.attributes["scaling"] is None:
            return partial(self._gather, node)
        if node.op not in self._builders:
            return operators.builder_for(node)
        _with(node, _provisional(node.attributes))  # so that what is unsupported shows now
        return partial(self._builders[node.op], node)

    def _gather(self, node: Node, x: Variable, condition: Variable, *, name: str) -> Function:
        """In a file the result's axis goes by a name, and in graphkit by the condition."""
        index = self._model.producer(self._model.nodes[node.uid].inputs[1])
        where = index and self._model.producer(index.inputs[1])
        assert where is not None
        gather = partial(_with(node, {}), x, condition)
        result = gather(name=name)
        first = self._first_on_axis.setdefault(where.attributes["axis_name"], result)
        if first.output.dynamic_axes == result.output.dynamic_axes:
            return result
        return ops.reconcile_dynamic_axes(gather(name=""), first, name=name)

    def _weights(self, node: Node, weights: Variable, shape: tuple[int, ...]) -> Any:
        """A matrix of weights in another shape. As in CNTK, a parameter itself takes that shape."""
        if isinstance(weights, Stored) and node.inputs[0] not in self._fixed:
            if weights not in self._fitted:
                is_reshaped = len(weights.shape) == 2 and weights.shape != shape
                self._fitted[weights] = _reshaped(weights, shape) if is_reshaped else weights
            weights = self._fitted[weights]
        return weights if weights.shape in (shape, UNKNOWN_SHAPE) else ops.reshape(weights, shape)

    def _times(self, node: Node, weights: Variable, x: Variable, *, name: str) -> Function:
        """A matrix may multiply several of the operand's last axes at once."""
        shape = weights.shape
        if node.attributes["outputRank"] == 1 and len(shape) == 2 and _is_known(x):
            sizes = [*itertools.accumulate(x.shape[::-1], operator.mul)]
            if shape[0] in sizes:
                shape = (*x.shape[-sizes.index(shape[0]) - 1 :], shape[1])
        fitted = self._weights(node, weights, shape)
        if () in (shape, x.shape):
            return ops.element_times(fitted, x, name=name)
        return _with(node, {})(fitted, x, name=name)

    def _convolution(self, node: Node, filters: Variable, x: Variable, *, name: str) -> Function:
        stored, kernel = node.attributes, node.attributes["kernel"]
        maps = math.prod(stored["maps"])
        if _is_known(x):
            beyond = x.shape[::-1][len(kernel) :]
        else:
            channels = math.prod(filters.shape) // (maps * math.prod(kernel))
            beyond = (channels,) if len(kernel) == 2 and len(filters.shape) != 3 else ()
        geometry = _completed(stored, beyond)
        fitted = self._weights(node, filters, (maps, *geometry["kernel"]))
        if stored["transpose"] or not _has_known_axes(x) or _spans_channels(geometry, x.shape[0]):
            return _with(node, geometry)(fitted, x, name=name)
        groups, rest = divmod(x.shape[0], geometry["kernel"][0])
        if stored["may_have_groups"] and groups > 1 and rest == maps % groups == 0:
            return _with(node, geometry | {"groups": groups})(fitted, x, name=name)
        # It slides along the channels too. So all of the operand becomes one channel.
        geometry = _completed(stored, (*beyond, 1))
        fitted = ops.reshape(fitted, (maps, *geometry["kernel"]))
        result = _with(node, geometry)(fitted, ops.reshape(x, (1, *x.shape)), name="")
        return ops.reshape(result, -1, 0, 2, name=name)


def _with(node: Node, attributes: Attributes) -> Builder:
    """Version 2's builder, with some other attributes."""
    return operators.builder_for(replace(node, attributes=node.attributes | attributes))


def _provisional(stored: Attributes) -> Attributes:
    """The attributes that depend on the operand, as for any one."""
    return _completed(stored, ()) if "kernel" in stored else {"axisVec": [-1]}


def _is_known(x: Variable) -> bool:
    return min(x.shape, default=0) >= 0


def _has_known_axes(x: Variable) -> bool:
    return bool(x.shape) and _is_known(x)


def _reshaped(weights: Stored, shape: tuple[int, ...]) -> Variable:
    values = weights.storage().read()
    if values.size != math.prod(shape):
        raise ValueError(f"{weights.name!r} has {values.size} values, but needs the shape {shape}")
    if weights.is_parameter:
        made: Variable = ops.parameter(init=values.reshape(shape), name=weights.name)
    else:
        made = ops.constant(values.reshape(shape), name=weights.name)
    made.serial = weights.serial
    return made


def _completed(stored: Attributes, beyond: tuple[int, ...]) -> Attributes:
    """A geometry with an entry for each axis. `beyond` is the window on the further ones."""
    rank, count = len(stored["kernel"]), len(beyond)

    def entries(key: str, further: tuple[Any, ...]) -> tuple[Any, ...]:
        given = stored.get(key, (1,))
        return (given + given[-1:] * rank)[:rank] + further

    kernel = entries("kernel", beyond)[::-1]
    return {
        "kernel": kernel,
        "poolingWindowShape": kernel,
        "unpoolingWindowShape": kernel,
        "strides": entries("strides", beyond)[::-1],
        "dilation": entries("dilation", (1,) * count)[::-1],
        "lowerPad": entries("lowerPad", (0,) * count)[::-1],
        "upperPad": entries("upperPad", (0,) * count)[::-1],
        "autoPadding": entries("autoPadding", (False,) * count),
        "sharing": entries("sharing", (True,) * count),
    }


def _spans_channels(geometry: Attributes, channels: int) -> bool:
    """Whether there is one window on the axis of the channels, which covers just them."""
    if geometry["kernel"][0] != channels:
        return False
    if geometry["autoPadding"][-1]:
        return geometry["strides"][0] >= channels
    return geometry["lowerPad"][0] == geometry["upperPad"][0] == 0


def _pooling(node: Node, *operands: Variable, name: str) -> Function:
    x, stored = operands[-1], node.attributes
    count = len(x.shape) - len(stored["kernel"]) if _is_known(x) else 0
    return _with(node, _completed(stored, (1,) * count))(*operands, name=name)


def _reduction(node: Node, x: Variable, *, name: str) -> Function:
    """As in CNTK, a reduction of all static axes keeps them, whatever the file says."""
    axes: list[Any] = []
    keeps = node.attributes["reductionKeepDimensions"]
    for axis in node.attributes["axes"]:
        if axis == _ALL_STATIC_AXES:
            axes += range(len(x.shape)) if _has_known_axes(x) else [Axis.all_static_axes()]
            keeps = True
        elif axis == _ALL_AXES:
            axes.append(Axis.all_axes())
        elif axis == _SEQUENCE_AXIS and x.has_sequence_axis():
            axes.append(x.dynamic_axes[1])
        elif axis == _BATCH_AXIS:
            axes.append(Axis.default_batch_axis())
        elif axis > 0:
            axes.append(-axis)
        else:
            raise ValueError(f"the node {name!r} reduces an axis that its operand does not have")
    return _with(node, {"axisVec": axes, "reductionKeepDimensions": keeps})(x, name=name)


def _statistic(node: Node, x: Variable, *, name: str) -> Function:
    """A mean or an inverse deviation of the training data. It is a constant now."""
    values = node.attributes["value"]
    if values.size != math.prod(x.shape):
        raise ValueError(f"{name!r} has {values.size} values for a sample of shape {x.shape}")
    return ops.combine(ops.constant(values.reshape(x.shape), name=name))
