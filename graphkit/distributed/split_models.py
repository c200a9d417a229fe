"""Parameters and layers of which each rank holds only a part."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir, ops
from graphkit.distributed import agreement, job, transfers
from graphkit.distributed.layouts import Split, from_local
from graphkit.graph import upward
from graphkit.graph.function import Function
from graphkit.graph.lower import Lowering, OperationNode
from graphkit.graph.nodes import DEFAULT_DTYPE, Parameter, Stored, Variable, as_shape, sources_of
from graphkit.initializer import Initializer, glorot_uniform, resolve_seed
from graphkit.learners import Learner

_GLOROT = glorot_uniform()
_LAYING_OUT = ("FromLocal", "ToLayout")


def split_parameter(
    shape: Any, axis: int, init: Any = 0, dtype: Any = DEFAULT_DTYPE, name: str = ""
) -> Function:
    """A trainable value of `shape`, split along `axis`. Its one `Parameter` is this rank's part.

    `init` is a number, an array of the whole shape, or an initializer. With an initializer, each
    rank draws only its part, with the spread that the whole would have.
    """
    whole = as_shape(shape)
    if not -len(whole) <= axis < len(whole) or min(whole) < 1 or whole[axis] % job.size():
        raise ir.ShapeError(
            f"cannot split the shape {whole} along axis {axis} into equal parts for "
            f"{job.size()} ranks."
        )
    part: Any = ir.with_axis(whole, axis % len(whole), whole[axis] // job.size())
    if isinstance(init, Initializer):
        init = _for_part(init, whole, part)
    elif np.ndim(init):
        if np.shape(init) != whole:
            raise ir.ShapeError(f"init has shape {np.shape(init)}, but the whole shape is {whole}.")
        init = transfers.own_part(axis, np.asarray(init))
    return from_local(Parameter(part, init, dtype, name=name), Split(axis))


def _for_part(init: Initializer, whole: tuple[int, ...], part: tuple[int, ...]) -> Initializer:
    init = init._replace(seed=(resolve_seed(init.seed) + job.rank() * agreement.SEED_STEP) % 2**63)
    if not init.fan_weights:
        return init
    ratio = np.dot(init.fan_weights, init._fans(part)) / np.dot(init.fan_weights, init._fans(whole))
    return init._replace(scale=init.scale * math.sqrt(ratio))


def SplitDense(
    inputs: int,
    outputs: int,
    split: str = "outputs",
    activation: Any = None,
    init: Any = _GLOROT,
    init_bias: Any = 0,
    name: str = "",
) -> Function:
    """`activation(x @ W + b)`, with W split by its "outputs" or by its "inputs".

    The first kind gives a split result, which the second takes as it is. So a pair of them
    communicates once.
    """
    if split not in ("inputs", "outputs"):
        raise ValueError(f"split is 'inputs' or 'outputs', not {split!r}.")
    weights = split_parameter((inputs, outputs), int(split == "outputs"), init, name="W")
    offsets: Any
    if split == "outputs":
        offsets = split_parameter(outputs, 0, init_bias, name="b")
    else:
        offsets = Parameter(outputs, init_bias, name="b")

    @ops.BlockFunction("SplitDense", name)
    def dense(x: Any) -> Any:
        y = ops.times(x, weights) + offsets
        return y if activation is None else activation(y)

    return dense


def start_split_training(outputs: Sequence[Variable], learners: Sequence[Learner]) -> bool:
    """Internal: whether a graph has layouts.

    If so, whatever is replicated takes rank 0's values and random numbers.
    """
    if not job.is_started():
        return False
    reached = ir.postorder(outputs, sources_of)
    if not any(_op_name(x) in _LAYING_OUT for x in reached):
        return False
    parts = _parts(reached)
    for learner in learners:
        if (option := learner._spanning_option()) and not parts.isdisjoint(learner._parameters):
            raise ValueError(
                f"{option} needs whole gradients, but each rank has only a part of a split "
                "parameter. Give the split parameters a learner without it."
            )
    shared = [x for x in reached if x not in parts]
    agreement.follow_values([x for x in shared if isinstance(x, Stored)])
    nodes = dict.fromkeys(x.producer for x in shared)
    agreement.follow_seeds([x for x in nodes if isinstance(x, OperationNode)], apart=False)
    return True


def _require_same_data(lowering: Lowering) -> None:
    """Have each run of a program with layouts check that its replicated inputs really are."""
    if not (job.is_started() and any(_op_name(x) in _LAYING_OUT for x in lowering.tensors)):
        return
    reached = ir.postorder([x for x in lowering.tensors if not x.is_input], sources_of)
    own = _parts(reached)
    for variable in reached:  # what is computed from a rank's own values is its own too
        is_local = _op_name(variable) == "ToLocal" or not own.isdisjoint(sources_of(variable))
        if is_local and _op_name(variable) != "FromLocal":
            own.add(variable)
    used = [y for x in reached if x not in own for y in sources_of(x) if y not in own]
    if inputs := [x for x in dict.fromkeys(used) if x.is_input]:
        agreement.require_same_data(lowering, inputs)


def _parts(variables: Sequence[Variable]) -> set[Variable]:
    """Those that are given to `from_local`, and what they are computed from."""
    given = [y for x in variables if _op_name(x) == "FromLocal" for y in sources_of(x)]
    return set(ir.postorder(given, lambda x: () if _op_name(x) == "ToLocal" else sources_of(x)))


def _op_name(variable: Variable) -> str | None:
    return None if variable.producer is None else variable.producer.op_name


upward.require_same_data = _require_same_data
