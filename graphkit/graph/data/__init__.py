"""Internal: numbers outside the graph: arrays, minibatches, and who may touch them when."""

from graphkit.graph.data.arrays import (
    DataFor,
    NDArrayView,
    as_array,
    as_dtype,
    as_numbers,
    by_position,
    exact_up_to,
    float_dtype,
    holding_dtype,
    is_sparse,
    own_dtype,
    require_unmasked,
    rounded_index,
    rounded_whole_number,
)
from graphkit.graph.data.device_values import sequences_of, wrap
from graphkit.graph.data.locks import Lock
from graphkit.graph.data.native_values import native_value
from graphkit.graph.data.pausing import (
    Pause,
    StepLock,
    alone_with,
    is_changed_by_steps,
    paused_state,
    pauses,
)
from graphkit.graph.data.snapshots import Snapshot
from graphkit.graph.data.values import Value, padded, split_starts
