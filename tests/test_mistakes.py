"""What a newcomer gets wrong is refused where it is written, in words that name the cure."""

import numpy as np
import pytest
import scipy.sparse

import graphkit as C
from graphkit.layers import (
    GRU,
    LSTM,
    Activation,
    Convolution2D,
    ConvolutionTranspose2D,
    Dense,
    Dropout,
    MaxPooling,
    Recurrence,
    Sequential,
)

BATCH = C.Axis.default_batch_axis()


def image(*shape):
    return C.input_variable(shape or (1, 8, 8))


def weights():
    return [C.parameter(3)]


def free():
    return C.input_variable(C.FreeDimension)


def fed(shape, data_shape):
    return (2 * C.input_variable(shape)).eval(np.zeros(data_shape))


MISTAKES = {
    "padding by name": (lambda: Convolution2D(3, 8, pad="valid")(image()), "True or False"),
    "padding by width": (lambda: Convolution2D(5, 8, pad=1)(image()), "apply C.pad"),
    "pooling's padding": (lambda: MaxPooling((3, 3), pad="valid")(image()), "True or False"),
    "no channels": (lambda: Convolution2D(3, 8)(image(28, 28)), "operand with 3 axes"),
    "a batch in the shape": (lambda: Convolution2D(3, 8)(image(1, 1, 8, 8)), "with 3 axes"),
    "no channels to transpose": (lambda: ConvolutionTranspose2D(3, 8)(image(8, 8)), "3 axes"),
    "activation by name": (lambda: Dense(3, "relu"), "activation must be .* not 'relu'"),
    "inputs, then outputs": (lambda: Dense(4, 3), "activation must be .* not 3"),
    "a filter's activation": (lambda: Convolution2D(3, 8, "relu"), "activation must be"),
    "a cell's activation": (lambda: GRU(3, activation="tanh"), "activation must be"),
    "an activation layer": (lambda: Activation("relu"), "activation must be"),
    "a layer not made": (lambda: Sequential([Dense(3), Dropout]), r"Call it: Dropout\(...\)"),
    "a cell not made": (lambda: Recurrence(LSTM), r"Call it: LSTM\(...\)"),
    "an early length": (lambda: Sequential([lambda x: x / x.shape[0]]), "before it was known"),
    "an early shape": (lambda: Sequential([lambda x: Dense(x.shape)(x)]), "before it was known"),
    "no sequence": (lambda: Recurrence(LSTM(3))(image(4)), "C.sequence.input_variable"),
    "adam's second beta": (lambda: C.adam(weights(), 1e-3, 0.9, 0.999), "unit_gain is True or"),
    "no momentum": (lambda: C.adam(weights(), 1e-3), r"adam\(parameters, lr, momentum, ...\)"),
    "a name for a dtype": (lambda: C.input_variable(4, "x"), "Pass it by name"),
    "an integer parameter": (lambda: C.parameter(4, dtype=np.int32), "must have a float dtype"),
    "ids into a layer": (lambda: Dense(2)(C.input_variable(4, np.int32)), "use C.gather"),
    "the bits of a float": (lambda: C.input_variable(4) & 255, "dtype=np.int64"),
    "a free length as a count": (lambda: C.arange(free().shape[0]), "comes with the data"),
    "a free length as a number": (lambda: free() / free().shape[0], "comes with the data"),
    "a free length as a bound": (lambda: free()[: free().shape[0]], "comes with the data"),
    "arithmetic on a free length": (lambda: C.arange(1, free().shape[0] + 1), "not known"),
    "an unknown length as a count": (lambda: C.arange(C.placeholder().shape[0]), "before it was"),
    "a mean, then a spread": (lambda: C.parameter(3, C.normal(0, 0.1)), "is its spread"),
    "bounds": (lambda: C.parameter(3, C.uniform(-1, 1)), "is its spread"),
    "0 for no clipping": (lambda: C.sgd(weights(), 1, gradient_clipping_global_norm=0), "use inf"),
    "None for no decay": (lambda: C.sgd(weights(), 1, None), "weight cannot be None"),
    "a dict to fit": (lambda: (image() + image()).test({}), "a tuple with an entry for each"),
    "layers without a list": (lambda: Sequential(Dense(3), Dense(2)), "in one list"),
    "None for the batch": (lambda: C.input_variable((None, 4)), "Leave out the batch axis"),
    "channels last": (lambda: fed((3, 8, 8), (5, 8, 8, 3)), r"np.moveaxis\(data, -1, -3\)"),
    "flat images": (lambda: fed((1, 8, 8), (5, 64)), r"data.reshape\(-1, 1, 8, 8\)"),
    "grey images": (lambda: fed((1, 8, 8), (5, 8, 8)), r"data.reshape\(-1, 1, 8, 8\)"),
    "a column as a vector": (lambda: fed((1,), (5,)), r"data.reshape\(-1, 1\)"),
    "class numbers": (lambda: fed((10,), (5,)), r"np.eye\(10\)\[numbers\]"),
    "swapped axes, which no reshape mends": (lambda: fed((2, 3), (5, 3, 2)), r"is needed\.$"),
    "a clone's method": (lambda: Dense(1).clone("copy"), "'share', 'clone' or 'freeze'"),
    "a format by name": (lambda: Dense(1).save("x", "onnx"), "format is C.ModelFormat.ONNX or"),
}


@pytest.mark.parametrize(("build", "cure"), MISTAKES.values(), ids=MISTAKES)
def test_mistake(build, cure):
    with pytest.raises((TypeError, ValueError), match=cure):
        build()


def test_feeding_a_clone_the_inputs_of_its_original():
    x = C.input_variable(1)
    with pytest.raises(ValueError, match="a clone has new inputs"):
        (x + 1).clone("clone").eval({x: [[1]]})
    with pytest.raises(ValueError, match=r"no data for Input\('y', \[#\], \[1\]\).$"):
        (x + C.input_variable(1, name="y")).eval({x: [[1]]})


def test_data_and_labels_as_two_arguments():
    w = C.parameter(1)
    trainer = C.Trainer(None, w * C.input_variable(1) - C.input_variable(1), C.sgd([w], 1))
    with pytest.raises(TypeError, match="in one dict"):
        trainer.train_minibatch(np.ones((2, 1)), np.ones((2, 1)))


def test_loading_weights_as_a_model(tmp_path):
    path, first_bytes = tmp_path / "weights", set()
    for length in range(1, 257, 8):
        C.save_weights(2 * C.parameter(1, name="w" * length), path)
        first_bytes.add(path.read_bytes()[0])
        with pytest.raises(ValueError, match=r"only weights.*C\.load_weights"):
            C.load_model(path)
    assert 8 in first_bytes  # as an ONNX file begins


def test_equality_as_an_operand_warns_at_the_users_line():
    x = C.input_variable(2)
    with pytest.warns(UserWarning, match="use C.equal") as caught:
        (x == C.input_variable(2)) * x
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "criterion",
    [
        C.classification_error,
        lambda scores, label: C.squared_error(C.argmax(scores), C.argmax(label)),
        lambda scores, label: C.squared_error(C.stop_gradient(scores), label),
    ],
)
def test_a_loss_without_a_gradient_warns(criterion):
    x = C.input_variable(2)
    scores = Dense(2)(x)
    trainer = C.Trainer(scores, criterion(scores, x), C.sgd(scores.parameters, 0.1))
    with pytest.warns(UserWarning, match="no gradient for any trained parameter"):
        trainer.train_minibatch([[0, 1]])


def test_a_user_function_that_forgets_its_state():
    class Double(C.UserFunction):
        def infer_outputs(self):
            return [C.output_variable(1, np.float32, self.inputs[0].dynamic_axes)]

        def forward(self, argument, device=None, outputs_to_retain=None):
            return 2 * argument

    with pytest.raises(TypeError, match="forward must return a pair"):
        C.user_function(Double([C.input_variable(1)])).eval([[1], [2]])


def test_a_rate_in_an_array_without_axes():
    assert C.sgd(weights(), np.array(0.25)).learning_rate() == 0.25


def test_numbers_in_an_array_of_objects_are_data():
    double, table = 2 * C.input_variable(3), np.array([[1.5, 2, True]], object)
    np.testing.assert_array_equal(double.eval(table), [[3, 4, 2]])
    table[0, 2] = "3"
    with pytest.raises(TypeError, match="real numbers, not str"):
        double.eval(table)


MIXING_SAMPLES = {
    "mean": lambda x: x - C.reduce_mean(x, axis=BATCH),
    "all axes": lambda x: x / C.reduce_max(x, axis=C.Axis.all_axes()),
    "cumsum": lambda x: C.cumsum(x, axis=BATCH),
    "unpack": lambda x: C.to_batch(C.unpack_batch(x)),
    "gradient": lambda x: x + C.gradients(x * (w := C.parameter(2)), w),
    "in a block": lambda x: C.BlockFunction("Centre", "")(MIXING_SAMPLES["mean"])(x),
    "in a scan": lambda x: C.scan(lambda x, _: (MIXING_SAMPLES["mean"](x), None), x, length=2)[0],
}


@pytest.mark.parametrize("body", MIXING_SAMPLES.values(), ids=MIXING_SAMPLES)
def test_a_body_cannot_mix_samples_that_decide_on_their_own(body):
    x = C.input_variable(2)
    with pytest.raises(C.ShapeError, match="mixes the samples"):
        C.cond(x[0] > 0, body, lambda x: x, x)
    with pytest.raises(C.ShapeError, match="mixes the samples"):
        C.while_loop(lambda x: x[0] < 9, body, x, 10)
    late = C.Function(lambda x: C.cond(x[0] > 0, body, lambda x: x, x))
    with pytest.raises(C.ShapeError, match="mixes the samples"):
        late(x)


@pytest.mark.parametrize("body", MIXING_SAMPLES.values(), ids=MIXING_SAMPLES)
def test_a_body_may_mix_samples_that_decide_together(body):
    x, data = C.input_variable(2), np.float32([[1, 2], [-3, 8]])
    branched = C.cond(C.constant(1), body, lambda x: x, x)
    np.testing.assert_allclose(branched.eval(data), body(x).eval(data))


@pytest.mark.parametrize(
    "body", [C.sequence.past_value, C.sequence.softmax, C.sequence.last, Recurrence(C.plus)]
)
def test_a_body_mixes_steps_only_if_they_decide_together(body):
    x, data = C.sequence.input_variable(1), [np.float32([[1], [-2], [3]])]
    with pytest.raises(C.ShapeError, match="mixes the steps"):
        C.cond(x > 0, lambda x: x + body(x), lambda x: x, x)
    branched = C.cond(C.sequence.first(x) > 0, lambda x: x + body(x), lambda x: x, x)
    np.testing.assert_allclose(branched.eval(data), (x + body(x)).eval(data), rtol=1e-6)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_one_row_of_a_sparse_array_is_a_sample(is_sparse):
    x, rows = (
        C.input_variable(3, is_sparse=is_sparse),
        scipy.sparse.csr_array([[0, 2, 0], [1, 0, 3]]),
    )
    assert C.times(x, [[1], [10], [100]]).eval(rows[1]).tolist() == [[301]]
