"""Where graphkit refuses data or gives NaN, an exported file gives no plausible value."""

import numpy as np
import pytest

import graphkit as C
from tests.onnx_files.test_control_flow import floats, load, run
from tests.onnx_files.test_every_length import RUNTIME_ERRORS, exported, in_runtime

L = C.layers


def counting(n):
    return C.while_loop(lambda r: r < n, lambda r: r + 1, 0, 5)


@pytest.mark.parametrize("after", [lambda y: y, lambda y: C.greater(y, 2) * 3 + 1])
def test_a_while_loop_that_reaches_max_steps_fails(after, tmp_path):
    function = after(counting(C.input_variable(())))
    written = exported(function, tmp_path)
    in_file, again = in_runtime(written), load(written)
    data = np.float32([0, 4, 5])
    np.testing.assert_array_equal(in_file(data)[0], function.eval(data))
    np.testing.assert_array_equal(again.eval(data), function.eval(data))
    with pytest.raises(RUNTIME_ERRORS, match="max_steps"):
        in_file(np.float32([1, 6]))
    with pytest.raises(IndexError):
        again.eval(np.float32([1, 6]))


def test_a_while_loop_in_an_untaken_branch_does_not_fail(tmp_path):
    n = C.input_variable(())
    function = C.cond(n < 5, lambda: counting(n), lambda: -n)
    assert in_runtime(exported(function, tmp_path))(np.float32([3, 9]))[0].tolist() == [3, -9]


@pytest.mark.parametrize("lengths", [[0, 3], [2, 4], [-1, 2]])
def test_the_lengths_of_sequences_are_checked(lengths, tmp_path):
    in_file = in_runtime(exported(C.sequence.last(C.sequence.input_variable(2)), tmp_path))
    with pytest.raises(RUNTIME_ERRORS):
        in_file(floats(2, 3, 2), np.int64(lengths))


def test_sequences_that_must_agree_are_checked(tmp_path):
    a, b = [C.sequence.input_variable(1, sequence_axis=C.Axis(name)) for name in "ab"]
    in_file = in_runtime(exported(a + C.reconcile_dynamic_axes(b, a), tmp_path))
    data, lengths = floats(1, 3, 1), np.int64([3])
    np.testing.assert_array_equal(in_file(data, data, lengths, lengths)[0], 2 * data)
    with pytest.raises(RUNTIME_ERRORS, match="equal lengths"):
        in_file(data, data, lengths, lengths - 1)


INDEXING = {
    "gather": lambda i: C.gather(C.constant(floats(4, 2)), i),
    "gather-nd": lambda i: C.gather_nd(
        C.constant(floats(3, 4)), C.splice(i * 0 + 1, i, axis=C.Axis.new_leading_axis())
    ),
    "gather-elements": lambda i: C.gather_elements(C.constant(floats(4, 2)), C.reshape(i, (1, 1))),
    "one-hot": lambda i: C.one_hot(i, 4),
    "embedding": lambda i: L.Embedding(2)(C.one_hot(i, 4, sparse_output=True)),
    "cross-entropy": lambda i: C.cross_entropy_with_softmax(
        C.constant(floats(4)), C.one_hot(i, 4, sparse_output=True)
    ),
}


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("index", [3, -1, -4, 4, -5, 1.5, np.nan])
def test_an_index_is_taken_or_refused_as_in_graphkit(name, index, tmp_path):
    function, data = INDEXING[name](C.input_variable(())), np.float32([1, index])
    in_file = in_runtime(exported(function, tmp_path))
    try:
        wanted = run(function, data)
    except IndexError:
        with pytest.raises(RUNTIME_ERRORS):
            in_file(data)
    else:
        np.testing.assert_allclose(in_file(data)[0], wanted[0], atol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: C.reduce_max(x, axis=0),
        lambda x: C.reduce_min(x, axis=1),
        lambda x: C.argmax(x, axis=1),
        lambda x: C.top_k(x, 2, axis=1),
        lambda x: C.pooling(x, C.MAX_POOLING, (2,), (2,), [True]),
        lambda x: L.MaxPooling((2, 2), 2)(C.reshape(x, (1, 6, 5))),
    ],
)
def test_no_extreme_skips_a_nan(build, tmp_path):
    function, data = build(C.input_variable((6, 5))), floats(2, 6, 5)
    data[0, range(5), range(5)], data[1, :2, :2], data[1, 0, 3] = np.nan, -np.inf, np.inf
    written = exported(function, tmp_path)
    for found in in_runtime(written)(data), run(load(written), data):
        for got, want in zip(found, run(function, data), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("cell", [L.LSTM, L.GRU])
@pytest.mark.parametrize("go_backwards", [False, True])
def test_a_cell_passes_a_nan_on(cell, go_backwards, tmp_path):
    function = L.Recurrence(cell(3), go_backwards)(C.sequence.input_variable(2))
    data, lengths = floats(4, 5, 2), np.int64([5, 3, 3, 2])
    data[0, 2, 0] = data[1, 2, 1] = data[2, 0, 0] = data[3, 3, 0] = np.nan
    wanted = function.eval([x[:n] for x, n in zip(data, lengths, strict=True)], as_numpy=False)
    (got,) = in_runtime(written := exported(function, tmp_path))(data, lengths)
    assert cell.__name__ in {node.op_type for node in written.graph.node}
    np.testing.assert_allclose(got, wanted.asarray(), atol=1e-5)
    function.parameters[0].value = function.parameters[0].value * np.nan
    assert np.isnan(in_runtime(exported(function, tmp_path))(data, lengths)[0][3, :2]).all()
