"""Internal: making the ranks' copies of a model agree, and checking that their data does."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from graphkit import ir
from graphkit.distributed import job, transfers
from graphkit.graph.lower import Lowering, OperationNode
from graphkit.graph.nodes import Stored, Variable

#: Spreads the ranks' seeds far apart.
SEED_STEP = 0x1E3779B97F4A7C15


def follow_values(variables: Sequence[Stored]) -> list[Stored]:
    """Give parameters and constants rank 0's values. Returns those that had others."""
    known = [x for x in variables if x.buffer is not None]
    job.meet(f"the copying of a model with {job.described([x.storage().read() for x in known])}")
    changed = []
    for variable in known:
        values = job.sent_from(0, variable.storage().read().copy())  # in one order on all ranks
        if values.tobytes() != variable.storage().read().tobytes():
            variable.storage().write(values)
            changed.append(variable)
    return changed


def follow_seeds(nodes: Sequence[OperationNode], apart: bool) -> None:
    """Have nodes draw the random numbers of rank 0, or if `apart`, those of no other rank."""
    for node in nodes:
        node.choose_seed()
    streams = [node.random_stream.edit() for node in nodes if node.random_stream is not None]
    job.meet(f"the copying of {len(streams)} random seeds")
    for stream in streams:
        job.sent_from(0, stream)
        stream += np.array([SEED_STEP, 0]) * (job.rank() if apart else 0)


def require_same_data(lowering: Lowering, inputs: Sequence[Variable]) -> None:
    """Have each run of a program fail if the ranks were fed different values for these inputs."""
    nodes = [lowering.tensors[x].node for x in inputs if x in lowering.tensors]
    nodes = [y for x in nodes for y in (x.inputs if isinstance(x.op, ir.Sparse) else [x])]
    transfers.called(lowering, [_compare], nodes, [])


def _compare(*arrays: np.ndarray) -> list[np.ndarray]:
    if not are_same(arrays, "the check of a minibatch"):
        raise ValueError(
            "a model with layouts needs the same minibatch on all ranks, but theirs differ. "
            "Do not partition the reader, and shuffle with the same seed."
        )
    return []


def are_same(arrays: Iterable[np.ndarray], purpose: str) -> bool:
    """Whether all ranks have brought the same numbers."""
    digest = 0
    for array in arrays:
        digest = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, digest)
    return bool((job.meet(purpose, digest) == digest).all())
