"""The readers of convolutions and poolings. `operators` says what a reader is."""

import math
from functools import partial
from typing import Any

from graphkit import ops
from graphkit.cntk_files.model import Attributes, Builder, Unsupported
from graphkit.graph.function import Function
from graphkit.ops.nn.windows import per_axis


def convolution(stored: Attributes) -> Builder:
    """A convolution, a transposed one or one along a sequence. The operand has a channel axis."""
    options = _placement(stored) | {
        "dilation": stored.get("dilation", (1,)),
        "sharing": stored["sharing"][::-1],
    }
    if not all(stored["sharing"]):
        raise Unsupported("Convolution without shared filters")
    groups, is_sequential = stored.get("groups", 1), stored.get("sequential", False)
    if stored["transpose"]:
        if groups != 1:
            raise Unsupported("transposed Convolution with groups")
        if _has_margins(stored):
            return partial(_transposed_inside_margins, stored, options)
        return partial(ops.convolution_transpose, output_shape=stored.get("outputShape"), **options)
    convolve = partial(ops.convolution, groups=groups, sequential=is_sequential, **options)
    return lambda filters, x, name: convolve(filters, _with_margins(x, stored, 0), name=name)


def _transposed_inside_margins(
    stored: Attributes, options: dict[str, Any], filters: Any, x: Any, name: str
) -> Function:
    """The transpose of padding an operand is cutting the margins off the result."""
    margins, shape = _margins(stored, len(x.shape)), stored.get("outputShape", (0,))
    if shape != (0,):
        shape = tuple(n + sum(margin) for n, margin in zip(shape, margins, strict=True))
    whole = ops.convolution_transpose(filters, x, output_shape=shape, **options)
    begins, ends = [before for before, _ in margins], [-after for _, after in margins]
    return ops.slice(whole, range(len(margins)), begins, ends, name=name)


def pooling(stored: Attributes) -> Builder:
    """A maximum or average pooling."""
    kind, counts_padding = stored["poolingType"], stored.get("includePad", False)
    pool = partial(
        ops.pooling,
        pooling_type=kind,
        pooling_window_shape=stored["poolingWindowShape"],
        ceil_out_dim=stored.get("ceilOutDim", False),
        include_pad=counts_padding,
        **_placement(stored),
    )
    if kind == ops.MAX_POOLING:
        return lambda x, name: pool(_with_margins(x, stored, -math.inf), name=name)
    if counts_padding or not _has_margins(stored):
        return lambda x, name: pool(_with_margins(x, stored, 0), name=name)

    def average_inside(x: Any, name: str) -> Function:
        total, share = [pool(_with_margins(y, stored, 0)) for y in (x, ops.ones_like(x))]
        return ops.element_divide(total, share, name=name)

    return average_inside


def unpooling(stored: Attributes) -> Builder:
    """The reverse of a maximum pooling."""
    if _has_margins(stored):
        raise Unsupported("Unpooling with explicit padding")
    return partial(
        ops.unpooling,
        unpooling_type=stored["poolingType"],
        unpooling_window_shape=stored["unpoolingWindowShape"],
        **_placement(stored),
    )


def _placement(stored: Attributes) -> dict[str, Any]:
    return {"strides": stored["strides"], "auto_padding": tuple(stored["autoPadding"][::-1])}


def _has_margins(stored: Attributes) -> bool:
    """Python cannot ask for these, but models from BrainScript, Caffe and ONNX have them."""
    return any(stored["lowerPad"] + stored["upperPad"])


def _with_margins(x: Any, stored: Attributes, fill: float) -> Any:
    if not _has_margins(stored):
        return x
    return ops.pad(x, _margins(stored, len(x.shape)), constant_value=fill)


def _margins(stored: Attributes, rank: int) -> list[tuple[int, int]]:
    """The explicit padding, which counts on the axes that are not padded automatically."""
    options = stored["lowerPad"], stored["upperPad"], _placement(stored)["auto_padding"]
    rows = zip(*[per_axis(option, rank, "the padding") for option in options], strict=True)
    return [(0, 0) if is_automatic else (before, after) for before, after, is_automatic in rows]
