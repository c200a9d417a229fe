"""Which results CNTK gives as sparse matrices, and the conversion to those."""

from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.data import Value, wrap
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import Variable, behind_blocks

#: These only pick or move the rows of their first operand.
_KEEP_ROWS = ("NoOp", "Sequence::Slice", "Sequence::Gather", "ReconcileDynamicAxis")


def is_sparse_result(variable: Variable) -> bool:
    """Whether it is sparse, and is a matrix or a list of them. CSR has no other rank."""
    axes = min(len(variable.dynamic_axes), 1) + len(variable.shape)
    if axes != 2 or variable.dtype is None or ir.is_half(np.dtype(variable.dtype)):
        return False
    while True:
        variable = behind_blocks(variable)
        if not isinstance(node := variable.producer, OperationNode):
            return variable.is_sparse
        if node.op_name not in _KEEP_ROWS:
            return node.op_name == "RandomSample" or bool(node.attributes.get("sparse_output"))
        variable = node.inputs[0]


def as_sparse(result: Any, as_numpy: bool) -> Any:
    """A dense result as a CSR matrix, or one for each sequence, or a `Value` of those."""
    from scipy.sparse import csr_matrix

    value = wrap(result, as_numpy=False)
    sparse = Value.from_rows(csr_matrix(value.contents), value.lengths)
    return sparse.contents if as_numpy and value.lengths is None else wrap(sparse, as_numpy)
