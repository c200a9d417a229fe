"""The operations that graphs are built from, a module for each family."""

from graphkit.graph.operators import IMPLEMENTATIONS as _OPERATORS
from graphkit.ops import arithmetic as _arithmetic
from graphkit.ops import functions
from graphkit.ops import logic as _logic
from graphkit.ops import products as _products
from graphkit.ops import slicing as _slicing
from graphkit.ops.activations import *
from graphkit.ops.arithmetic import *
from graphkit.ops.attention import *
from graphkit.ops.control import *
from graphkit.ops.convolutions import *
from graphkit.ops.counting import *
from graphkit.ops.ctc import *
from graphkit.ops.declarations import *
from graphkit.ops.derivatives import *
from graphkit.ops.error_function import *
from graphkit.ops.formulas import *
from graphkit.ops.functions import *
from graphkit.ops.indexing import *
from graphkit.ops.kernels import *
from graphkit.ops.logic import *
from graphkit.ops.noise import *
from graphkit.ops.normalization import *
from graphkit.ops.poolings import *
from graphkit.ops.products import *
from graphkit.ops.reductions import *
from graphkit.ops.regions import *
from graphkit.ops.rnn_stack import *
from graphkit.ops.sampling import *
from graphkit.ops.scattering import *
from graphkit.ops.sequence import to_sequence, to_sequence_like
from graphkit.ops.shapes import *
from graphkit.ops.slicing import *
from graphkit.ops.structure import *

_OPERATORS.update(
    {
        "+": _arithmetic.plus,
        "-": _arithmetic.minus,
        "*": _arithmetic.element_times,
        "/": _arithmetic.element_divide,
        "**": _arithmetic.power_operator,
        "%": _arithmetic.remainder,
        "//": _arithmetic.floor_divide,
        "&": _logic.bitwise_and,
        "|": _logic.bitwise_or,
        "^": _logic.bitwise_xor,
        "~": _logic.bitwise_not,
        "==": _logic.equality_operator,
        "!=": lambda x, numbers: _logic.equality_operator(x, numbers, is_equal=False),
        "neg": _arithmetic.negate,
        "abs": _arithmetic.abs,
        "@": _products.times,
        "<": _logic.less,
        "<=": _logic.less_equal,
        ">": _logic.greater,
        ">=": _logic.greater_equal,
        "[]": _slicing.subscript,
    }
)
