"""The forms of data that CNTK 2.7 takes and gives, in user functions too."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix, issparse

import graphkit as C

BATCH = C.Axis.default_batch_axis()
ROWS = np.eye(3, dtype="f")[[0, 1, 2, 0]]
DATA = np.arange(6, dtype="f").reshape(2, 3)


def test_sparse_results_are_csr_on_every_call(tmp_path):
    hot = C.one_hot(C.input_variable(()), 3, sparse_output=True)
    for _ in range(2):
        assert_array_equal(hot.eval(np.float32([0, 1, 2, 0])).toarray(), ROWS)
    words = C.sequence.input_variable(3, is_sparse=True)
    (tail,) = C.sequence.slice(words, 1, 0).eval([csr_matrix(ROWS)])
    assert_array_equal(tail.toarray(), ROWS[1:])
    assert C.sequence.last(words).eval([csr_matrix(ROWS)], as_numpy=False).is_sparse
    assert not issparse((2 * hot).eval([1]))
    C.eye_like(C.input_variable(3)).save(tmp_path / "eye.onnx", verify=True)


@pytest.mark.parametrize(
    ("declare", "sample", "whole"),
    [
        (C.input_variable, (2, 3), (2, 2, 3)),
        (C.input_variable, (C.FreeDimension, 3), (2, 2, 3)),
        (C.sequence.input_variable, (3,), (2, 2, 3)),
        (C.sequence.input_variable, (2, 3), (1, 2, 2, 3)),
        (C.sequence.input_variable, (C.FreeDimension, 3), (1, 2, 2, 3)),
    ],
)
def test_one_sparse_array_holds_samples_or_sequences(declare, sample, whole):
    value = C.Value(C.NDArrayView.from_csr(csr_matrix(ROWS), shape=whole))
    assert value.shape == whole
    product = C.times(declare(sample, is_sparse=True), DATA.T)
    assert_array_equal(product.eval(value), ROWS.reshape(whole) @ DATA.T)


def test_a_mask_cuts_a_padded_array_into_sequences():
    value = C.Value(DATA[..., None], [[2, 1, 1], [1, 0, 0]])
    assert [x.ravel().tolist() for x in value.as_sequences()] == [[0, 1, 2], [3]]
    assert value.mask.tolist() == [[2, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("chunk", "sample", "storage", "shape", "steps"),
    [
        ([DATA, DATA[0]], (3,), "dense", (2, 2, 3), 3),
        ([DATA, DATA], (2, 3), "dense", (2, 1, 2, 3), 2),
        (csr_matrix(ROWS.reshape(2, 6)), (2, 3), "sparse", (2, 1, 2, 3), 2),
    ],
)
def test_chunks(chunk, sample, storage, shape, steps):
    class Chunks(C.io.UserDeserializer):
        def stream_infos(self):
            return [C.io.StreamInformation("x", 0, storage, np.float32, sample)]

        def num_chunks(self):
            return 1

        def get_chunk(self, chunk_id):
            return {"x": chunk}

    source = C.io.MinibatchSource([Chunks()], randomize=False, max_sweeps=1)
    data = source.next_minibatch(9)[source.streams.x]
    assert (data.shape, data.number_of_samples, data.number_of_sequences) == (shape, steps, 2)
    assert data.sweep_end


class Given(C.UserFunction):
    """One output of a given type, computed by given functions."""

    def __init__(self, x, shape, axes, compute, slope=None, as_numpy=True):
        super().__init__([x], as_numpy)
        self.declared, self.compute, self.slope, self.calls = (shape, axes), compute, slope, 0

    def infer_outputs(self):
        shape, axes = self.declared
        return [C.output_variable(shape, np.float32, axes, needs_gradient=bool(self.slope))]

    def forward(self, argument, device=None, outputs_to_retain=None):
        self.calls += 1
        return argument, self.compute(argument)

    def backward(self, state, root_gradients):
        return self.slope(state, root_gradients)


def test_values_have_both_properties_and_native_methods():
    def compute(value):
        assert value.shape == value.shape() == value.data().shape().dimensions() == (2, 3)
        assert (value.mask(), value.is_sparse(), value.device()) == (None, False, C.cpu())
        assert not value.is_sparse and value.device == C.cpu()
        return C.Value(value.data().as_shape((2, 3, 1)))

    y = C.user_function(Given(C.input_variable(3), (3, 1), [BATCH], compute, as_numpy=False))
    assert_array_equal(y.eval(DATA), DATA[..., None])


def test_a_result_decides_its_free_length_in_one_call(backend):
    def slope(data, seeds):
        gradient = np.zeros_like(data)
        gradient[data > 2] = seeds
        return gradient

    x = C.input_variable(3, needs_gradient=True)
    large = Given(x, (C.FreeDimension,), [], lambda data: data[data > 2], slope)
    y = C.square(C.user_function(large))
    assert [y.eval(DATA + k).tolist() for k in (0, -2, -9)] == [[9, 16, 25], [9], []]
    assert_array_equal(y.grad(DATA), 2 * DATA * (DATA > 2))
    state, _ = y.forward(DATA, keep_for_backward=y.outputs)
    assert_array_equal(y.backward(state, np.ones(3), [x])[x], 2 * DATA * (DATA > 2))
    assert large.calls == 5


def test_a_result_may_be_on_a_new_sequence_axis(backend):
    def repeat(data):
        return [np.tile(row, (count, 1)) for row, count in zip(data, (1, 3), strict=True)]

    def slope(_, seeds):
        return np.array([steps.sum(0) for steps in seeds])

    x = C.input_variable(3, needs_gradient=True)
    total = C.sequence.reduce_sum(Given(x, (3,), [BATCH, C.Axis("new")], repeat, slope))
    assert_array_equal(total.eval(DATA), DATA * [[1], [3]])
    assert_array_equal(total.grad(DATA), [[1] * 3, [3] * 3])


def test_a_new_length_is_refused_in_a_loop():
    def step(state, _):
        return state + C.reduce_sum(Given(state, (C.FreeDimension,), [], abs)), None

    with pytest.raises(ValueError, match="new size"):
        C.scan(step, C.constant([1, 2]), length=2)[0].eval()


def test_backward_is_not_called_for_an_output_that_needs_no_gradient(backend):
    x = C.input_variable(3, needs_gradient=True)
    frozen = C.user_function(Given(x, (3,), [BATCH], abs))
    assert not frozen.needs_gradient
    assert_array_equal((frozen * x).grad(DATA), DATA)


def test_clone_cannot_change_the_class_of_a_parameter():
    class Retagging(Given):
        def clone(self, inputs):
            inputs[0].__class__ = C.Variable
            return Retagging(inputs[0], (2,), [], abs)

    w = C.parameter(2)
    assert C.user_function(Retagging(w, (2,), [], abs)).clone("share").parameters == (w,)
