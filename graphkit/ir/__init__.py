"""Internal: the typed intermediate representation.

It has none of CNTK's habits. Every axis is explicit, a size is a number or an expression over
symbols, and nodes are immutable. This module gathers the names that graphs are built with.
"""

import typing

from graphkit.ir.attention import Attention, AttentionGradient, attention_weights
from graphkit.ir.autodiff import gradients, tangents
from graphkit.ir.batching import batched
from graphkit.ir.bodies import hole, with_gradient
from graphkit.ir.comparisons import (
    Stretch,
    broadcast_size,
    exact_comparisons,
    require_in_file,
    stretch,
)
from graphkit.ir.convolution import Convolution, FilterGradient, TransposedConvolution
from graphkit.ir.floats import (
    bfloat16,
    float_limits,
    is_bfloat16,
    is_float,
    is_half,
    is_number,
    named_dtype,
)
from graphkit.ir.loops import Final, Loop, Scan, Stacked
from graphkit.ir.node import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Composite,
    Node,
    Op,
    ShapeError,
    TensorType,
    one_of_each_kind,
    postorder,
    toposort,
)
from graphkit.ir.overwriting import Put, Unset
from graphkit.ir.pooling import AveragePool, MaxPool
from graphkit.ir.precision import PRECISIONS, Rounded, with_precision
from graphkit.ir.primitives.elementwise import (
    FUNCTIONS,
    Cast,
    Elementwise,
    absolute,
    broadcast_shapes,
    cast,
    cos,
    elementwise,
    equal,
    exp,
    expm1,
    floor,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    power,
    select,
    sign,
    size_value,
    sqrt,
    tanh,
)
from graphkit.ir.primitives.external import (
    HostCall,
    NativeCall,
    Part,
    RandomUniform,
    Result,
    results_of,
)
from graphkit.ir.primitives.indexing import (
    DOES_NOT_FIT,
    NUMBA_FAILED,
    UNFINISHED,
    Fail,
    Gather,
    ScatterAdd,
    ToIndex,
    TopIndices,
    failing_if,
    failure,
    index_error,
    take_along_axis,
)
from graphkit.ir.primitives.reductions import (
    MatMul,
    Reduce,
    TensorProduct,
    identity_of,
    matmul,
    reduce,
    reduce_mean,
    reduce_sum,
    sum_to,
    transpose_matrix,
)
from graphkit.ir.primitives.sources import Input, Iota, Literal, SizeValue, is_literal, literal
from graphkit.ir.primitives.views import (
    AssumeShape,
    Broadcast,
    Concatenate,
    Distinct,
    Pad,
    Reshape,
    Slice,
    Transpose,
    View,
    assume_shape,
    broadcast,
    broadcast_index,
    concatenate,
    expand_dims,
    flip,
    full,
    move_axis,
    narrow,
    pad,
    positions,
    reshape,
    transpose,
    with_axis,
)
from graphkit.ir.primitives.windows import Window, Windows, slide
from graphkit.ir.program import Program
from graphkit.ir.rewrite import substituted, with_sizes
from graphkit.ir.running_totals import RunningSum, running_total
from graphkit.ir.sizes import Shape, Size, product, symbol
from graphkit.ir.softmax import LogSoftmax, LogSumExp, Softmax, log_of_sum_of_exp
from graphkit.ir.sparse import Sparse

if typing.TYPE_CHECKING:
    BFLOAT16 = bfloat16()
else:

    def __getattr__(name: str) -> object:
        """`BFLOAT16` is slow to import. To test a dtype, use `is_bfloat16`."""
        if name == "BFLOAT16":
            return bfloat16()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
