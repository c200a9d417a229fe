"""The operations that graphs are built from, a folder for each family."""

from inspect import ismodule as _ismodule

from graphkit.graph import upward as _upward
from graphkit.ops import functions, sequence
from graphkit.ops.control.applying import *
from graphkit.ops.control.derivatives import *
from graphkit.ops.control.loops import *
from graphkit.ops.control.mapping import *
from graphkit.ops.control.numba_ops import *
from graphkit.ops.formulas import tracing as _formulas
from graphkit.ops.formulas.tracing import *
from graphkit.ops.functions import *
from graphkit.ops.math import arithmetic as _arithmetic
from graphkit.ops.math import logic as _logic
from graphkit.ops.math import products as _products
from graphkit.ops.math.activations import *
from graphkit.ops.math.angles import *
from graphkit.ops.math.arithmetic import *
from graphkit.ops.math.contraction import *
from graphkit.ops.math.error_function import *
from graphkit.ops.math.fourier import *
from graphkit.ops.math.gamma_function import *
from graphkit.ops.math.linear_systems import *
from graphkit.ops.math.logic import *
from graphkit.ops.math.products import *
from graphkit.ops.math.reductions import *
from graphkit.ops.nn.attention import *
from graphkit.ops.nn.convolutions import *
from graphkit.ops.nn.noise import *
from graphkit.ops.nn.normalization import *
from graphkit.ops.nn.poolings import *
from graphkit.ops.nn.regions import *
from graphkit.ops.nn.resizing import *
from graphkit.ops.nn.rotary import *
from graphkit.ops.nn.sampling import *
from graphkit.ops.sequence.ctc import *
from graphkit.ops.sequence.rnn_stack import *
from graphkit.ops.sequence.steps import to_sequence, to_sequence_like
from graphkit.ops.tensor.counting import *
from graphkit.ops.tensor.declarations import *
from graphkit.ops.tensor.indexing import *
from graphkit.ops.tensor.scattering import *
from graphkit.ops.tensor.shapes import *
from graphkit.ops.tensor.slicing import *
from graphkit.ops.tensor.sorting import *
from graphkit.ops.tensor.structure import *

_upward.operators = {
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
    "[]": _formulas.subscript,
}

# Not the folders: after `from graphkit import *`, `math` must still be Python's.
__all__ = [name for name, x in globals().items() if name[0] != "_" and not _ismodule(x)]
__all__ += ["functions", "sequence"]
