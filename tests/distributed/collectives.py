"""Checks of the communicator and the collective operations, which every rank runs."""

from unittest import mock

import numpy as np
import pytest

import graphkit as C
from graphkit import distributed as D
from graphkit.distributed import job
from tests.distributed.common import assert_close, normal

#: Each op, and what rank `r` of `n` gets from a stack of all ranks' batches.
CASES = [
    (D.all_reduce, lambda xs, r, n: xs.sum(0)),
    (lambda x: D.all_gather(x, 0), lambda xs, r, n: np.concatenate(xs, 1)),
    (lambda x: D.all_gather(x, -1), lambda xs, r, n: np.concatenate(xs, 2)),
    (lambda x: D.reduce_scatter(x, 1), lambda xs, r, n: np.split(xs.sum(0), n, 2)[r]),
    (lambda x: D.broadcast(x, 1), lambda xs, r, n: xs[1]),
]


def check_communicator(rank, ranks, _):
    world = C.train.distributed.mpi_communicator()
    assert [worker.global_rank for worker in world.workers()] == list(range(ranks))
    assert world.current_worker().global_rank == rank
    assert world.is_main() == world.current_worker().is_main() == (rank == 0)
    assert len({worker.host_id for worker in world.workers()}) == 1


def check_values_and_two_derivatives(rank, ranks, _):
    xs, way = normal(0, 2, ranks, 2, 2, 6, dtype=np.float64)
    for op, meaning in CASES:

        def total(xs, meaning=meaning):  # ranks weigh differently, so a wrong transpose shows
            return sum((r + 1) * np.sin(meaning(xs, r, ranks)).sum() for r in range(ranks))

        def slope(f, at, step):
            nudges = np.eye(xs.size).reshape(ranks, -1, *xs.shape)[rank] * step
            found = [(f(at + nudge) - f(at - nudge)) / (2 * step) for nudge in nudges]
            return np.reshape(found, xs.shape[1:])

        x, v = (C.input_variable((2, 6), np.float64, needs_gradient=True) for _ in range(2))
        y = op(x)
        first = C.gradients((rank + 1) * C.sin(y), x)
        data = {x: xs[rank], v: way[rank]}
        assert_close(y.eval(xs[rank]), meaning(xs, rank, ranks), 1e-12)
        assert_close(first.eval(xs[rank]), slope(total, xs, 1e-5), 1e-7)
        second = slope(
            lambda at: (total(at + 1e-4 * way) - total(at - 1e-4 * way)) / 2e-4, xs, 1e-4
        )
        assert_close((first * v).grad(data, [x]), second, 1e-4)
        assert_close(C.jvp(y, x, v).eval(data), meaning(way, rank, ranks), 1e-12)


def check_compiled_with_an_empty_batch(rank, ranks, _):
    """Only empty arrays need the sums on the last rank, yet the others wait for them."""
    x, rows = C.input_variable(3), normal(1, ranks - 1, 4, 3)
    sums = [D.all_reduce(C.reduce_sum(y, C.Axis.default_batch_axis())) for y in (x, x * x)]
    own = rows[rank] if rank < ranks - 1 else np.zeros((0, 3), np.float32)
    with C.debugging.use_backend("cpu"):
        found = (x * sums[1] - sums[0]).eval(own)
    assert_close(found, own * (rows**2).sum((0, 1)) - rows.sum((0, 1)))


def check_scalars_halves_and_files(rank, ranks, folder):
    x = C.input_variable((), np.float16, dynamic_axes=[])
    (D.all_reduce(x) + D.broadcast(x, ranks - 1)).save(folder / f"model{rank}")
    found = C.load_model(folder / f"model{rank}").eval(np.float16(rank))
    assert (found, found.dtype) == (sum(range(ranks)) + ranks - 1, np.float16)


def check_large_arrays_travel_in_pieces(rank, ranks, _):
    xs = normal(2, ranks, ranks, 5, 7)
    exchanges = [
        (job.summed, xs.sum(0)),
        (lambda x: job.summed_on(1, x), xs.sum(0) * (rank == 1)),
        (lambda x: job.sent_from(1, x), xs[1]),
        (job.stacked, xs),
        (job.own_row_summed, xs.sum(0)[rank]),
        (job.own_rows, xs[:, rank]),
    ]
    for exchange, wanted in exchanges:
        spy = mock.Mock(wraps=job._world().ranks)
        world = job._world()._replace(ranks=spy)
        with mock.patch.multiple(job, _MAX_MESSAGE_BYTES=96, _world=lambda world=world: world):
            assert_close(exchange(xs[rank].copy()), wanted)
        buffers = [x[0] if isinstance(x, list) else x for c in spy.mock_calls for x in c.args]
        assert max(x.nbytes for x in buffers if isinstance(x, np.ndarray)) == 96


def check_inside_a_custom_gradient(rank, ranks, _):
    x = C.input_variable(2, needs_gradient=True)
    y = C.custom_gradient(lambda x: x, lambda grad, y, x: D.all_reduce(grad))(x) * (rank + 1)
    assert_close(y.grad(np.ones((1, 2), np.float32)), np.full((1, 2), sum(range(ranks + 1))))


def check_ranks_that_disagree_get_an_error(rank, ranks, _):
    x = C.input_variable(3)
    with pytest.raises(
        RuntimeError, match=r"rank 0 is at all_reduce .*\(1, 3\); rank 1 .*\(2, 3\)"
    ):
        D.all_reduce(x).eval(np.ones((rank + 1, 3), np.float32))
    with pytest.raises(RuntimeError, match="rank 0 is at a barrier; rank 1 is at all_reduce"):
        D.all_reduce(C.constant(1)).eval() if rank else C.Communicator().barrier()


def check_refusals(rank, ranks, folder):
    x = C.input_variable(7, needs_gradient=True)
    with pytest.raises(ValueError, match=f"length of 7 into equal parts for {ranks} ranks"):
        D.reduce_scatter(x)
    with pytest.raises(ValueError, match=f"root from 0 to {ranks - 1}"):
        D.broadcast(x, ranks)
    with pytest.raises(ValueError, match="sequences"):
        D.all_reduce(C.sequence.input_variable(3))
    with pytest.raises(ValueError, match=r"all_reduce .* cannot be exported: it needs other ranks"):
        D.all_reduce(x).save(folder / "model.onnx", C.ModelFormat.ONNX)
    with pytest.raises(ValueError, match="cannot call other ranks for each entry"):
        C.jacobian(D.all_reduce(x * x), x).eval(np.ones((1, 7), np.float32))
