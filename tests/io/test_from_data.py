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


class Table:
    """Like pandas' Series and DataFrame, it is indexed by labels, and iterates over its columns."""

    iloc = None

    def __init__(self, rows):
        self._rows = rows

    def to_numpy(self):
        return self._rows

    def __iter__(self):
        return iter(["a column"])

    def __getitem__(self, label):
        raise KeyError(label)


def user_chunk(data, dtype=np.float32, storage="dense"):
    class Chunks(C.io.UserDeserializer):
        def stream_infos(self):
            return [C.io.StreamInformation("x", 0, storage, dtype, 1)]

        def num_chunks(self):
            return 1

        def get_chunk(self, chunk_id):
            return {"x": data}

    return C.io.MinibatchSource(Chunks(), max_sweeps=1, randomize=False)


def in_memory(data, kind=None):
    return MinibatchSourceFromData({"x": (data, kind)}, C.io.FULL_DATA_SWEEP)


def sequences_in_memory(data):
    return in_memory(data, C.sequence.input_variable(1))


@pytest.mark.parametrize("make", [user_chunk, sequences_in_memory])
def test_tables_go_by_position(make):
    column = np.array([ROWS[:2], ROWS[2:]], object)
    assert flat(drain(make(Table(column)), 9)[0]) == [[0, 1], [2, 3, 4]]
    assert flat(drain(make(Table(ROWS[:2])), 9)[0]) == [[0], [1]]
    assert C.io.sequence_to_cntk_text_format(0, {"x": Table(ROWS[:2])}) == "0\t|x 0.0\n0\t|x 1.0"


@pytest.mark.parametrize(
    "make",
    [
        user_chunk,
        in_memory,
        sequences_in_memory,
        lambda data: C.io.sequence_to_cntk_text_format(0, {"x": data}),
    ],
)
@pytest.mark.parametrize("form", [np.ma.array, list, lambda rows: [list(row) for row in rows]])
def test_masked_values_are_refused(make, form):
    with pytest.raises(ValueError, match="stream 'x' has masked values"):
        drain(make(form(np.ma.masked_equal(ROWS, 3))), 9)


@pytest.mark.parametrize("make", [user_chunk, in_memory])
def test_a_mask_that_hides_nothing_is_dropped(make):
    (data,) = drain(make(np.ma.masked_equal(ROWS, -1)), 9)
    assert type(data.asarray()) is np.ndarray
    assert flat(data) == ROWS.tolist()


@pytest.mark.parametrize("form", [np.array, list, csr_matrix])
def test_integers_are_never_rounded(form):
    ids, storage = [[1], [2**24 + 1]], "sparse" if form is csr_matrix else "dense"
    assert flat(drain(in_memory(form(ids)), 9)[0]) == ids
    assert flat(drain(sequences_in_memory([form(ids)]), 9)[0]) == [[1, 2**24 + 1]]
    assert flat(drain(user_chunk(form(ids), np.int64, storage), 9)[0]) == ids
    with pytest.raises(ValueError, match="16777217, which float32 would round"):
        drain(user_chunk(form(ids), np.float32, storage), 9)
    with pytest.raises(ValueError, match=r"0\.5, which int64 cannot hold"):
        drain(user_chunk(form([[0.5]]), np.int64, storage), 9)
    assert in_memory(form([[1], [2**25]]))["x"].dtype == np.float32


MATRICES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) % 5


@pytest.mark.parametrize(
    "data",
    [
        csr_matrix(MATRICES.reshape(2, 12)),
        csr_matrix(MATRICES.reshape(6, 4)),
        [csr_matrix(matrix) for matrix in MATRICES],
    ],
    ids=["a row each", "stacked", "a matrix each"],
)
def test_sparse_samples_that_are_matrices(data):
    x, weights = C.input_variable((3, 4), is_sparse=True), np.float32([[1], [2], [4], [8]])
    source = C.io.MinibatchSourceFromData({"x": (data, C.layers.typing.SparseTensor[3, 4])})
    found = C.times(x, weights).eval({x: source.next_minibatch(2)[source.streams["x"]]})
    assert np.array_equal(found, MATRICES @ weights)
