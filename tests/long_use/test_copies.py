"""`pickle` and `copy.deepcopy` give graphs of their own that compute the same."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import graphkit as C
from tests.formats.test_models import RECURRENT, sequences
from tests.long_use.jobs import Job
from tests.ops.table import CASES


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


def pickled(value):
    return pickle.loads(pickle.dumps(value))


both_ways = pytest.mark.parametrize("copied", [pickled, copy.deepcopy])


def test_every_op():
    for case in CASES:
        function, feed = case.build()
        twin, twin_feed = pickled((function, feed))
        assert_array_equal(
            C.combine(twin).eval(twin_feed), C.combine(function).eval(feed), case.name
        )


@both_ways
@pytest.mark.parametrize("build", RECURRENT.values(), ids=RECURRENT)
def test_recurrences(build, copied, rng):
    function, data = C.combine(build(C.sequence.input_variable(3))), sequences(rng)
    twin = copied(function)
    for again in (twin, twin.clone("share")):
        assert_equal(*[list(f.forward(data)[1].values()) for f in (again, function)])


@both_ways
def test_what_was_shared_is_shared_and_nothing_with_the_original(copied):
    x = C.input_variable(2)
    hidden = C.layers.Dense(3, name="hidden")(x)
    heads = C.tanh(hidden), C.reduce_sum(hidden)
    before = heads[1].eval([[1, 2]])
    output, first, second, twin_x = copied([hidden.output, *heads, x])
    assert first.arguments == second.arguments == (twin_x,) != (x,)
    assert first.hidden.output is second.hidden.output is output
    first.hidden.b.value = 1
    np.testing.assert_allclose(second.eval([[1, 2]]), before + 3, rtol=1e-6)
    assert_array_equal(heads[1].eval([[1, 2]]), before)


@both_ways
def test_a_layer_that_awaits_its_input(copied):
    layer = C.layers.Dense(2)
    twin = copied(layer)
    assert twin(C.input_variable(5)).W.shape == (5, 2)
    assert layer(C.input_variable(7)).W.shape == (7, 2)


@both_ways
def test_a_trainer_goes_on_as_the_original_does(copied):
    job = Job()
    before = job.train()
    job.trainer.test_minibatch(job.feed())
    twin = copied(job)
    after = twin.train()
    assert job.values() == before != after == job.train()
    assert twin.trainer.test_minibatch(twin.feed()) == job.trainer.test_minibatch(job.feed())


class Scaled(C.ops.functions.UserFunction):
    def __init__(self, operand, factor):
        super().__init__([operand])
        self.operand, self.factor = operand, factor

    def infer_outputs(self):
        return [C.output_variable(self.operand.shape, np.float32, self.operand.dynamic_axes)]

    def forward(self, argument, device, outputs_to_retain):
        return None, argument * self.factor


@both_ways
def test_user_functions(copied):
    inner = C.user_function(Scaled(C.input_variable(1) + 1, 2))
    twin = copied(C.user_function(Scaled(inner, 5)))
    twin.root_function.factor = 7
    assert twin.eval([[3]]) == 56


@both_ways
def test_an_imported_model(copied, tmp_path):
    model = C.layers.Dense(2, activation=C.relu, init_bias=1)(C.input_variable(3))
    model.save(tmp_path / "model", C.ModelFormat.ONNX)
    imported = C.load_model(tmp_path / "model", format=C.ModelFormat.ONNX)
    assert_array_equal(copied(imported).eval([[1, 2, 3]]), imported.eval([[1, 2, 3]]))


def test_read_only_memory_is_never_written():
    """That is how Ray and joblib hand arrays to a worker."""
    job, buffers = Job(), []
    job.train()
    data = pickle.dumps(job, protocol=5, buffer_callback=buffers.append)
    twin = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    twin.model.parameters[0].value = job.model.parameters[0].value
    assert twin.values() == job.values()
    assert twin.train() == job.train()
