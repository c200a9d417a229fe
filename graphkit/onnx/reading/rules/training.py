"""Dropout and batch normalisation, which do one thing in training and another in evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph import upward
from graphkit.graph.lower import Steps, Tensor
from graphkit.graph.nodes import BATCH_AXIS
from graphkit.ir import BOOL, INT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, rule
from graphkit.onnx.reading.rules.convolutions import per_channel
from graphkit.onnx.reading.rules.normalization import standardized
from graphkit.onnx.training import (
    NATIVE_NORMALIZATION,
    Averaging,
    KeepingTraining,
    RunningNormalization,
    real_rows,
)


@rule("Dropout")
def _dropout(
    call: Call,
    x: Node,
    given_ratio: Node | None = None,
    given_mode: Node | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Node]:
    scope, mask_type = call.scope, BOOL if call.opset >= 10 else x.dtype
    rate = ir.literal(ratio, x.dtype) if given_ratio is None else ir.cast(given_ratio, x.dtype)
    rate = ir.reshape(rate, ())
    in_file = False if given_mode is None else scope.known.value(given_mode)
    if given_mode is not None and in_file is None:  # the caller feeds it
        rate = ir.select(ir.reshape(given_mode, ()), rate, 0)
    elif not {"follow": scope.lowering.is_training, "frozen": False, "file": in_file}[scope.mode]:
        kept = scope.lowering.idle_dropout(x, rate) if scope.mode == "follow" else x
        return [kept, ir.full(x.shape, 1, mask_type)]
    is_kept = scope.random_uniform(x.shape, x.dtype, seed) >= rate
    return [x * ir.cast(is_kept, x.dtype) / (1 - rate), ir.cast(is_kept, mask_type)]


class _Statistics:
    """A node's running mean, variance and count, as its operands 3, 4 and 5.

    An operand that is a constant of the graph is updated in place. Any other only gives the first
    value, and the node keeps the later ones itself. This is also the `Context` of the native op.
    """

    is_training = True

    def __init__(self, call: Call, inputs: Sequence[Node], count: float | None) -> None:
        self._scope, self._lowering = call.scope, call.scope.lowering
        self._first = {3: inputs[3], 4: inputs[4]}
        if count is not None:
            self._first[5] = ir.literal(count, ir.FLOAT64)
        self._arrays: dict[int, Buffer] = {}
        #: For each array of the node's own, whether training has written it.
        self._flags: dict[int, Buffer] = {}
        for position, first in self._first.items():
            if first in self._scope.stored and inputs.count(first) == 1:
                self._arrays[position] = self._scope.stored[first]
            else:
                key = " ".join([call.node.output[0], *call.node.input[1:], str(position)])
                own = Buffer(np.zeros(call.numbers(first.shape), first.dtype))
                self._arrays[position] = self._scope.statistics.setdefault(key, own)
                flag = Buffer(np.zeros((), np.int64))
                self._flags[position] = self._scope.statistics.setdefault(f"{key} is set", flag)

    def count(self) -> float:
        """The running count at this moment."""
        return float(self._arrays[5].read() if self._flags[5].read() else self._first[5].op.value)

    def latest_operand(self, position: int) -> Node:
        lowering, first, array = self._lowering, self._first[position], self._arrays[position]
        if position not in self._flags:
            return lowering.latest(array) if lowering.is_training else first
        if isinstance(lowering, KeepingTraining):
            return lowering.read(array) if self._flags[position].read() else first
        return ir.select(lowering.latest(self._flags[position]) > 0, lowering.latest(array), first)

    def overwrite_operand(self, position: int, value: Node) -> None:
        if self._lowering.step is not None:
            raise ShapeError(
                "cannot update the statistics of a BatchNormalization inside a loop or a branch.\n"
                'Freeze them with C.onnx.with_mode(model, "frozen").'
            )
        before, is_wanted = self.latest_operand(position), self._scope.is_wanted
        value = ir.reshape(ir.cast(value, before.dtype), before.shape)
        value = value if is_wanted is None else ir.select(is_wanted, value, before)
        self._lowering.write(self._arrays[position], value)
        if position in self._flags:
            self._lowering.write(self._flags[position], ir.literal(1, INT64))

    def sum_over_ranks(self, *nodes: Node) -> Sequence[Node]:
        return upward.sum_over_ranks(self._lowering, nodes)


@rule("BatchNormalization")
def _batch_normalization(
    call: Call,
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Node]:
    if call.opset < 14 and call.output_count > 1:
        raise Unsupported("trains as it did before opset 14")
    mode, lowering, running = call.scope.mode, call.scope.lowering, [mean, variance]
    averaging = Averaging.read(call.node.doc_string)
    if all(map(call.scope.is_fixed, running)):
        count = averaging.running_count if averaging else None
        statistics = _Statistics(call, [x, scale, bias, mean, variance], count)
        running = [statistics.latest_operand(position) for position in (3, 4)]
        averaging = averaging and averaging._replace(running_count=statistics.count())
    else:  # they are fed or computed, as where a layer normalisation is written with this operator
        mode = "file"
    images = ir.expand_dims(x, 1) if x.rank == 1 else x
    if not spatial and scale.size != images.shape[1]:  # each pixel has statistics of its own
        images = ir.reshape(x, (x.shape[0], ir.product(x.shape[1:])))
    factor, offset = per_channel(scale, images), per_channel(bias, images)

    if not {"follow": lowering.is_training, "frozen": False, "file": training_mode}[mode]:
        note = _FROZEN.text() if mode != "follow" else averaging.text() if averaging else ""
        vectors = [ir.cast(vector, x.dtype) for vector in (scale, bias, *running)]
        flat = [ir.reshape(vector, images.shape[1:2]) for vector in vectors]
        op = RunningNormalization(epsilon, momentum, note)
        y = (op if isinstance(lowering, KeepingTraining) else op.expand)(images, *flat)
        return [ir.reshape(y, x.shape), *running]
    if averaging and mode == "follow":
        return [_as_native(x, factor, offset, statistics, averaging, epsilon)]

    axes = (0, *range(2, images.rank))
    standard, *seen = standardized(images, axes, epsilon)
    size = ir.size_value(ir.product(images.shape[axis] for axis in axes), x.dtype)
    if mode == "follow":  # unbiased, as in graphkit's own layers and in PyTorch's
        seen[1] = seen[1] * size / ir.maximum(size - 1, 1)
    for k, old in enumerate(running):
        new = old * momentum + ir.reshape(ir.cast(seen[k], old.dtype), old.shape) * (1 - momentum)
        # A mean takes one element, and a variance two.
        running[k] = ir.select(size > k, new, old) if mode == "follow" else new
        if mode == "follow":
            statistics.overwrite_operand(3 + k, running[k])
    return [ir.reshape(standard * factor + offset, x.shape), *running]


#: With these, `batch_normalization` only ever uses its running statistics, and leaves them alone.
_FROZEN = Averaging(np.inf, np.inf, sync=False, running_count=1)


def _as_native(
    x: Node, scale: Node, bias: Node, context: Any, averaging: Averaging, epsilon: float
) -> Node:
    """A training step of the `batch_normalization` that the node was written from."""
    operand = Tensor(x, (BATCH_AXIS,))
    if (is_real := real_rows(x)) is not None:  # each row is a sequence of one step, or of none
        operand = Tensor(ir.expand_dims(x, 1), (BATCH_AXIS, Steps("row", ir.cast(is_real, INT64))))
    running = [Tensor(ir.cast(context.latest_operand(k), x.dtype)) for k in (3, 4, 5)]
    result = NATIVE_NORMALIZATION.definition(
        operand,
        Tensor(scale),
        Tensor(bias),
        *running,
        spatial=True,
        normalization_time_constant=averaging.normalization_time_constant,
        blend_time_constant=averaging.blend_time_constant,
        epsilon=epsilon,
        sync=averaging.sync,
        context=context,
    )
    return ir.reshape(result.node, x.shape)
