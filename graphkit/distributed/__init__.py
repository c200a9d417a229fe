"""Training and computing on several processes, which `mpiexec -n N python script.py` starts."""

from graphkit.distributed import propagation as _propagation
from graphkit.distributed.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from graphkit.distributed.communicator import Communicator, WorkerDescriptor, mpi_communicator
from graphkit.distributed.layouts import (
    Partial,
    Replicated,
    Split,
    from_local,
    layout_of,
    to_layout,
    to_local,
)
from graphkit.distributed.learners import (
    DistributedLearner,
    block_momentum_distributed_learner,
    data_parallel_distributed_learner,
)
from graphkit.distributed.split_models import SplitDense, split_parameter

__all__ = [
    "Communicator",
    "DistributedLearner",
    "Partial",
    "Replicated",
    "Split",
    "SplitDense",
    "WorkerDescriptor",
    "all_gather",
    "all_reduce",
    "block_momentum_distributed_learner",
    "broadcast",
    "data_parallel_distributed_learner",
    "from_local",
    "layout_of",
    "mpi_communicator",
    "reduce_scatter",
    "split_parameter",
    "to_layout",
    "to_local",
]
