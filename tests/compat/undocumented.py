"""Names that only `graphkit run` adds. test_installing.py runs this file under it."""

import _cntk_py
import cntk as C
import numpy as np
import pytest
from cntk import cntk_py, internal, learners
from cntk.internal.utils import get_python_function_arguments
from cntk.layers import blocks, layers
from cntk.layers.sequence import _santize_step_function
from numpy.testing import assert_allclose, assert_array_equal

MOMENTUM = C.momentum_schedule(0.5)
LEARNERS = {
    "sgd": ("sgd", {}),
    "momentum_sgd": ("momentum_sgd", {"momentum": MOMENTUM, "unit_gain": False}),
    "nesterov": ("nesterov", {"momentum": MOMENTUM}),
    "ada_grad": ("adagrad", {"need_ave_multiplier": False}),
    "ada_delta": ("adadelta", {"rho": 0.5, "epsilon": 0.1}),
    "rmsprop": ("rmsprop", {"gamma": 0.9, "inc": 1.2, "dec": 0.7, "max": 5, "min": 0.1}),
    "fsada_grad": ("fsadagrad", {"momentum": MOMENTUM, "unit_gain": False}),
    "adam": (
        "adam",
        {"momentum": MOMENTUM, "unit_gain": True, "variance_momentum": MOMENTUM, "epsilon": 0.5},
    ),
}


@pytest.fixture(autouse=True)
def without_compiling():
    with C.debugging.use_backend("reference"):
        yield


@pytest.mark.parametrize("native", LEARNERS)
def test_a_native_learner_steps_as_the_public_one(native):
    public, own = LEARNERS[native]
    a, b = C.parameter(init=[1, 2]), C.parameter(init=[1, 2])
    options, rate = cntk_py.AdditionalLearningOptions(), C.learning_parameter_schedule(0.1)
    options.l2_regularization_weight = 0.25
    options.dict_options[cntk_py.Learner._MINIBATCH_SIZE] = cntk_py.SizeTWrapper(2)
    first = getattr(cntk_py, f"{native}_learner")([a], rate, *own.values(), options)
    second = getattr(C, public)([b], rate, **own, l2_regularization_weight=0.25, minibatch_size=2)
    for learner, w in [(first, a), (second, b)] * 2:
        learner.update({w: np.float32([3, -1])}, 4)
    assert_array_equal(a.value, b.value)
    assert a.value[0] != 1


def test_an_unknown_learning_option_is_refused():
    options = cntk_py.AdditionalLearningOptions()
    options.dict_options["Other"] = 1
    with pytest.raises(ValueError, match="Other"):
        cntk_py.sgd_learner([C.parameter(1)], 0.1, options)


def test_a_universal_learner_fills_its_places_with_summed_gradients():
    x, w, place = C.input_variable(1), C.parameter(1, init=1), C.constant(0, 1)
    learner = cntk_py.universal_learner([w], [place], C.assign(w, w - place))
    C.Trainer(None, w * x, learner).train_minibatch([[0], [1], [2], [3]])
    assert (w.value.item(), place.value.item()) == (-5, 6)


@pytest.mark.parametrize(
    ("is_mean", "size", "rate", "expected"),
    [
        (None, None, 0.1, (0, None)),
        (True, None, 0.1, (0, 0)),
        (True, 4, 0.1, (4, 4)),
        (None, 4, C.learning_parameter_schedule(0.1, 8), (8, 4)),
        (True, None, C.learning_parameter_schedule_per_sample(0.1), (0, 0)),
    ],
)
def test_the_sizes_that_a_rate_and_its_learner_refer_to(is_mean, size, rate, expected):
    infer = learners._infer_learning_rate_schedule_and_ref_minibatch_size
    schedule, found = infer(is_mean, size, rate, None)
    assert (schedule.minibatch_size, found) == expected
    assert isinstance(schedule, cntk_py.training_double_parameter_schedule)


def test_a_bare_number_is_no_momentum_schedule():
    with pytest.raises(ValueError, match="momentum_schedule"):
        learners._verify_momentum_type(0.9)


def test_the_native_input_variable_has_its_own_order():
    x = cntk_py.input_variable((3, 2), True, cntk_py.DataType_Double, False, "x")
    assert (x.shape, x.is_sparse, x.dtype, x.name) == ((3, 2), True, np.float64, "x")
    y = cntk_py.input_variable(3, cntk_py.DataType_Float, True, "", [C.Axis.default_batch_axis()])
    assert (x.has_sequence_axis(), y.has_sequence_axis(), y.needs_gradient) == (True, False, True)


def test_an_injected_name_stays_under_later_layers():
    layer = blocks._inject_name(_santize_step_function(lambda a, b: b - a), "gap")
    model = C.layers.Dense(1)(layer(C.constant([1]), C.constant([5])))
    assert C.combine(model.gap).eval() == 4


def test_the_helpers_of_layers():
    init = blocks._initializer_for(C.he_normal(), C.layers.Record(output_rank=2))
    assert init.output_rank == 2
    assert blocks._get_initial_state_or_default(2).value.tolist() == [2]
    assert layers._pad_to_shape((3, 3), 2, "strides") == (2, 2)
    window = layers._window(C.sequence.input_variable(1), -2, -1, 2, 1, 1)
    assert_allclose(window.eval([[[1], [2]]])[0][..., 0], [[0, 1, 2], [1, 2, 0]])


def test_the_sanitizers():
    x = C.input_variable(2, name="x")
    assert internal.sanitize_var_map([x], {"x": [[1, 2]]})[x].shape == (1, 2)
    assert internal.sanitize_input([1, 2], np.float64).dtype == np.float64
    assert internal.get_data_type(x, np.ones(1)) == np.float32
    assert internal.sanitize_dtype_cntk("double") == cntk_py.DataType_Double
    assert get_python_function_arguments(lambda a, b=1: 0) == (["a"], {})


def test_switches_act_or_warn():
    _cntk_py.set_checked_mode(True)
    with pytest.raises(RuntimeError, match="NaN"):
        C.sin(C.input_variable(1)).eval([[np.nan]])
    _cntk_py.set_checked_mode(False)
    with pytest.warns(UserWarning, match="no such trace"):
        cntk_py.set_gpumemory_allocation_trace_level(1)


def test_a_criterion_is_split():
    x = C.constant([-3])
    loss, metric = C.Trainer._get_loss_metric(C.combine([C.square(x), C.abs(x)]))
    assert (loss.eval(), metric.eval()) == (9, 3)


def test_a_star_import_gives_what_the_module_imports():
    names = {}
    exec("from cntk.layers.blocks import *", names)
    assert (names["Parameter"], names["np"], names["slice"]) == (C.Parameter, np, C.slice)
