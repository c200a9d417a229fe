"""Internal: from the user's graph to a program of the IR."""

from graphkit.graph.lower.context import Context
from graphkit.graph.lower.definition import (
    OPERATIONS,
    AsItIs,
    Indices,
    NodeAsItIs,
    Operation,
    Role,
    settle_by_broadcasting,
)
from graphkit.graph.lower.inputs import Feed
from graphkit.graph.lower.lowering import Computation, Lowering, Question, new_random_stream
from graphkit.graph.lower.operation_node import OperationNode
from graphkit.graph.lower.recurrence import advance, delayed, turn_of
from graphkit.graph.lower.sparse_rows import is_mostly_sparse, looked_up
from graphkit.graph.lower.statistics import BodyLoop, Statistics
from graphkit.graph.lower.tensor import (
    BATCH,
    MAX_RANK,
    Steps,
    Tensor,
    align,
    broadcast_together,
    common_size,
    filler,
    per_step,
    repeated_along,
    share_dynamic_axes,
    static_index,
    take_steps,
)
