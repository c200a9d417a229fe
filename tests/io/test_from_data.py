import numpy as np
import pytest
from scipy.sparse import csr_matrix

import graphkit as C
from graphkit.io import MinibatchSourceFromData
from tests.io.helpers import drain, flat

ROWS = np.arange(5.0)[:, None]


def summary(minibatches):
    return [(data.asarray().ravel().tolist(), data.end_of_sweep) for data in minibatches]


def test_minibatch_stops_at_the_sweep_and_at_max_samples():
    found = drain(MinibatchSourceFromData({"x": ROWS}, max_samples=7), 3)
    assert summary(found) == [([0, 1, 2], False), ([3, 4], True), ([0, 1], False)]
    assert (found[0].shape, found[0].data.dtype) == ((3, 1), np.float64)


def test_checkpoint_and_workers():
    source = MinibatchSourceFromData({"x": C.Value(ROWS)}, C.io.FULL_DATA_SWEEP)
    source.next_minibatch(1)
    state = source.get_checkpoint_state()
    for rank, rows in enumerate([[1, 3], [2, 4]]):
        source.restore_from_checkpoint(state)
        assert summary(drain(source, 9, number_of_workers=2, worker_rank=rank)) == [(rows, True)]


def test_sparse_rows_stay_sparse():
    (data,) = drain(MinibatchSourceFromData({"x": csr_matrix(np.eye(2))}, 2), 2)
    assert data.is_sparse
    assert flat(data) == [[1, 0], [0, 1]]


def test_sequences_fit_in_every_stream():
    def sequences(*lengths):
        return [np.full((n, 1), n) for n in lengths], C.sequence.input_variable(1)

    source = MinibatchSourceFromData({"x": sequences(3, 1, 5), "y": sequences(1, 3, 1)}, 9)
    assert [flat(data) for data in drain(source, 4)] == [[[3, 3, 3], [1]], [[5] * 5]]


def test_streams_must_be_equally_long():
    with pytest.raises(TypeError, match="same number of samples"):
        MinibatchSourceFromData({"x": ROWS, "y": ROWS[1:]})


def test_user_source_names_what_it_lacks():
    class Source(C.io.UserMinibatchSource):
        def stream_infos(self):
            return [C.io.StreamInformation("x", 0, "dense", np.float32, (2,))]

    source = Source()
    assert source["x"] == source.streams.x
    source.restore_from_checkpoint(source.get_checkpoint_state())
    with pytest.raises(NotImplementedError, match="Source must define restore_from_checkpoint"):
        source.restore_from_checkpoint({"position": 1})
