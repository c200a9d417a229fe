"""The arrays that a program is fed.

Each variable has one array, and after those come the extra ones: the other operands of sparse
variables, then the lengths on each sequence axis. Sequences are padded by repeating their last
step.
"""

from collections.abc import Collection, Sequence

import numpy as np

from graphkit import ir
from graphkit.axis import FreeDimension
from graphkit.graph.lower.tensor import BATCH
from graphkit.graph.nodes import Variable
from graphkit.ir import INT64, TensorType


class Feed:
    """The arrays for `variables`. Symbols are numbered by position, so that like graphs match.

    The sparse variables that are `in_pieces` become `SparseInPieces`, and the others `Sparse`.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        keeps_sparse: bool = True,
        in_pieces: Collection[Variable] = (),
    ) -> None:
        self.variables, self.in_pieces = list(variables), frozenset(in_pieces)
        self.sparse = [x for x in variables if keeps_sparse and _stays_sparse(x)]
        self.axes = list(
            dict.fromkeys(x.dynamic_axes[1] for x in variables if x.has_sequence_axis())
        )
        self.types = [
            TensorType(self._shape(k, x), np.dtype(x.dtype)) for k, x in enumerate(variables)
        ]
        for variable in self.sparse:
            shape, dtype = self.types[slot := self.variables.index(variable)]
            if variable in self.in_pieces:
                self.types[slot] = TensorType((*shape[:-1], 1), INT64)
                pieces = (ir.symbol(f"pieces{slot}"), shape[-1])
                self.types += [TensorType(pieces, INT64), TensorType(pieces, dtype)]
                shape = pieces[:1]
            self.types.append(TensorType(shape, INT64))
        self.types += [TensorType((ir.symbol(BATCH),), INT64) for _ in self.axes]

    def _shape(self, slot: int, variable: Variable) -> ir.Shape:
        names = [
            BATCH if x.is_batch_axis else f"steps{self.axes.index(x)}"
            for x in variable.dynamic_axes
        ]
        static = [
            ir.symbol(f"free{slot}_{axis}") if length == FreeDimension else length
            for axis, length in enumerate(variable.shape)
        ]
        if variable in self.sparse:
            static[-1] = ir.symbol(f"nonzeros{slot}")
        return (*map(ir.symbol, names), *static)


def _stays_sparse(variable: Variable) -> bool:
    has_rows = bool(variable.shape) and min(variable.shape) > 0 and variable.has_batch_axis()
    return variable.is_sparse and has_rows and not variable.needs_gradient
