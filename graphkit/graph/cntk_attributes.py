"""An operation's options under the keys that CNTK has for them."""

from collections.abc import Callable
from typing import Any

from graphkit.axis import Axis
from graphkit.graph.lower import OperationNode

#: Any other name only changes to camel case.
_KEYS = {
    "seed": "rngSeed",
    "keepdims": "reductionKeepDimensions",
    "unpooling_type": "poolingType",
    "num_classes": "numClass",
    "k": "numItems",
    "subPen": "SubstitutionPenalty",
    "delPen": "DeletionPenalty",
    "insPen": "InsertionPenalty",
    "squashInputs": "SquashInputs",
    "tokensToIgnore": "TokensToIgnore",
    "constant_value": "paddingConstantValue",
    "padding_value": "sequenceUnpackPaddingValue",
}
_REDUCTIONS = {"reduce_log_sum_exp": "LogSum", "argmax": "Argmax", "argmin": "Argmin"}

Options = dict[str, Any]


def with_cntk_keys(node: OperationNode) -> Options:
    """Its attributes under both names. Where those are one, an axis stays as the user gave it."""
    own = node.attributes
    renamed = {_KEYS.get(key, _camel_case(key)): x for key, x in own.items()}
    is_known = all(x.known_now().has_shape for x in node.inputs)
    derive = _DERIVED.get(node.op_name) if is_known else None
    return renamed | own | (derive(node, own) if derive else {})


def _camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))


def _listed(option: Any, count: int = 0) -> tuple[Any, ...]:
    entries = option if isinstance(option, tuple) else (option,)
    return entries[:1] * (count - len(entries)) + entries


def _axis(axis: Any, rank: int | None = None) -> Any:
    """CNTK counts static axes from the last."""
    if axis is None or (isinstance(axis, Axis) and axis._index is None):
        return Axis.all_static_axes() if axis is None else axis
    index = -1 - (axis.static_axis_index() if isinstance(axis, Axis) else axis)
    return "ordered", "static", index % rank if rank else index


def _convolution(node: OperationNode, own: Options) -> Options:
    kernel = node.inputs[0].shape[1:]
    rank = len(kernel)
    return {
        "strides": _listed(own["strides"], rank),
        "dilation": _listed(own["dilation"], rank),
        "sharing": list(_listed(own["sharing"], rank)),
        "autoPadding": list(_listed(own["auto_padding"], rank)),
        "kernelShape": kernel,
        "lowerPad": (0,) * rank,
        "upperPad": (0,) * rank,
        "outputShape": own.get("output_shape") or (0,),
        "transpose": "output_shape" in own,
    }


def _pooling(node: OperationNode, own: Options) -> Options:
    window = next(key for key in own if key.endswith("window_shape"))
    return {
        _camel_case(window): _listed(own[window]),
        "strides": _listed(own["strides"]),
        "autoPadding": list(_listed(own["auto_padding"])),
        "lowerPad": (0,),
        "upperPad": (0,),
    }


def _reduction(node: OperationNode, own: Options) -> Options:
    return {
        "reductionOpName": _REDUCTIONS.get(node.label, node.label.split("_")[-1].capitalize()),
        "reductionKeepDimensions": own.get("keepdims", True),
        "axisVec": [_axis(x) for x in _listed(own["axis"])],
    }


def _slice(node: OperationNode, own: Options) -> Options:
    if "begin_index" not in own:
        return {}
    axes, strides = _listed(own["axis"]), own["strides"] or 1
    return {
        "sliceStrides": strides,
        "axisVec": [_axis(x, len(node.inputs[0].shape)) for x in axes],
        "beginIndexVec": list(_listed(own["begin_index"])),
        "endIndexVec": list(_listed(own["end_index"])),
        "sliceStridesVec": list(_listed(strides, len(axes))),
    }


def _transpose(node: OperationNode, own: Options) -> Options:
    order = own.get("perm") or ()
    return {"axisVec": [_axis(x, len(order)) for x in order[::-1]]} if order else {}


def _pad(node: OperationNode, own: Options) -> Options:
    heads, feet = [[pair[side] for pair in own["pattern"][::-1]] for side in (0, 1)]
    return {"paddingMode": own["mode"], "paddingHead": heads, "paddingFoot": feet}


def _one_hot(node: OperationNode, own: Options) -> Options:
    return {"oneHotOutputSparse": own["sparse_output"], "onehotAxis": _axis(own["axis"])}


_DERIVED: dict[str, Callable[[OperationNode, Options], Options]] = {
    "Convolution": _convolution,
    "Crop": lambda _, own: {"offset": [own["offset_x"], own["offset_y"]]} if own else {},
    "OneHotOp": _one_hot,
    "Pad": _pad,
    "Pooling": _pooling,
    "ReduceElements": _reduction,
    "Reshape": lambda _, own: {"newShape": _listed(own["shape"])},
    "SELU": lambda _, own: {"gamma": own["scale"]},
    "Slice": _slice,
    "TransposeAxes": _transpose,
    "Unpooling": _pooling,
    "UnpackSequenceOp": lambda x, _: {"sequenceUnpackSuppressMaskOutput": len(x.outputs) == 1},
}
