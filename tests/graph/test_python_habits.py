"""What people write out of habit from NumPy and pandas gives the right result, or an error."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import graphkit as C


@pytest.mark.parametrize("zero", [0, 0.0, False, [0, 0], np.zeros(2), np.float32(0)], ids=repr)
def test_comparing_with_numbers_is_elementwise(zero):
    x = C.input_variable(2)
    for y in (x, x * 1):
        assert_array_equal((y + (y == zero) * 5 + (zero != y)).eval([[0, 2]]), [[5, 3]])


def test_variables_still_work_as_keys_and_in_conditions():
    x = C.input_variable(2)
    y = x + 1
    assert x in [0, "x", None, x] and x not in [0, 1.0, y] and y not in (0, x)
    assert {x: 1, y: 2}[y.output] == 2 and y == y.output and y.output == y and y != x
    assert [bool(x == 0), bool(x != 0)] == [False, True]
    assert (C.combine(x, y) == 0, C.combine(x, y) != 0) == (False, True)


def test_writing_into_a_value_changes_the_parameter():
    w = C.parameter((2, 2))
    w.value.fill(1)
    w.value[0] = 5
    w.value[1][0] += 2
    w.value *= 2
    assert w.value.tolist() == (w * 1).eval().tolist() == [[10, 10], [6, 2]]


def test_a_value_that_has_a_name_is_a_copy():
    w = C.parameter(2, init=1)
    for _ in range(2):
        copy = w.value
        copy[0] = 5
    (w.value + 1)[0] = w.value.copy()[0] = 7
    del copy
    assert w.value.tolist() == [1, 1]
    assert type(w.value + 1) is np.ndarray and repr(w.value) == repr(np.ones(2, np.float32))


MASKED = np.ma.masked_equal([[1.0, -9999.0]], -9999)


@pytest.mark.parametrize(
    "use",
    [
        lambda: (C.input_variable(2) * 1).eval(MASKED),
        lambda: (C.input_variable(2) * 1).eval(list(MASKED)),
        lambda: (C.sequence.input_variable(2) * 1).eval([MASKED]),
        lambda: (C.sequence.input_variable(2) * 1).eval(MASKED[None]),
        lambda: (C.sequence.input_variable(1) * 1).eval(list(MASKED)),
        lambda: C.input_variable(2) + MASKED,
        lambda: C.constant(MASKED),
        lambda: C.parameter((1, 2)).set_value(MASKED),
        lambda: C.Value(MASKED),
        lambda: C.Value.one_hot(np.ma.masked_equal([0, 1], 1), 2),
    ],
)
def test_masked_values_are_refused(use):
    with pytest.raises(ValueError, match=r"has masked values.*filled"):
        use()


def test_an_array_with_nothing_masked_is_data():
    assert (C.input_variable(2) * 1).eval(np.ma.array([[1, 2]], mask=False)).tolist() == [[1, 2]]


def test_a_series_goes_by_position():
    pandas = pytest.importorskip("pandas")
    labels = pandas.Series([2, 0], index=[7, 3])
    steps = pandas.Series([np.ones((2, 1)), np.ones((1, 1))], index=[7, 3])
    assert (C.input_variable(()) * 1).eval(labels).tolist() == [2, 0]
    assert C.Value.one_hot(labels, 3).asarray().argmax(1).tolist() == [2, 0]
    for data in (steps, C.Value(steps)):
        assert C.sequence.reduce_sum(C.sequence.input_variable(1)).eval(data).tolist() == [[2], [1]]


WORDS = [[0, 3, 1], [2, 2, 0]]
MATRICES = [scipy.sparse.csr_matrix(np.eye(4, dtype=np.float32)[row]) for row in WORDS]


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize(
    ("data", "samples", "sequences"),  # as CNTK 2.7 reads them
    [
        (C.Value.one_hot(WORDS, 4), WORDS, [WORDS]),
        (C.Value.one_hot(WORDS, (3, 4)), WORDS, [[row] for row in WORDS]),
        (MATRICES, WORDS, [[row] for row in WORDS]),
        (MATRICES[0], WORDS[:1], [WORDS[:1]]),
    ],
)
def test_sparse_data_for_a_matrix(data, samples, sequences, is_sparse):
    for declare, wanted in [(C.input_variable, samples), (C.sequence.input_variable, sequences)]:
        found = C.times(declare((3, 4), is_sparse=is_sparse), np.arange(4)[:, None]).eval(data)
        assert [item[..., 0].tolist() for item in found] == wanted


def test_sparse_rows_that_fill_no_whole_sample_are_refused():
    x = C.input_variable((3, 4), is_sparse=True)
    with pytest.raises(C.ShapeError, match="2 rows left over"):
        (x * 1).eval([MATRICES[0][:2]])


def test_a_step_may_ignore_its_input(backend):
    x = C.sequence.input_variable(1)
    counts = C.layers.Recurrence(lambda h, _: h + 1)(x).eval([np.ones((3, 1)), np.ones((1, 1))])
    assert [steps.tolist() for steps in counts] == [[[1], [2], [3]], [[1]]]
