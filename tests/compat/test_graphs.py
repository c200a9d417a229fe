"""What CNTK 2.7 does with placeholders, searches, attributes and other corners of building."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C
from graphkit import layers as L

AXES = C.Axis.default_input_variable_dynamic_axes()


@pytest.mark.parametrize(
    ("layer", "shape", "axes"),
    [
        (lambda x: x + 1, (4,), AXES),
        (L.Dense(3), (3,), AXES),
        (L.Recurrence(L.LSTM(5)), (5,), AXES),
        (L.Recurrence(C.plus), (4,), AXES),
        (L.Fold(L.GRU(5)), (5,), AXES[:1]),
        (C.sequence.last, (4,), AXES[:1]),
    ],
)
def test_a_typed_placeholder_types_what_is_built_on_it(layer, shape, axes):
    y = layer(C.placeholder(4, AXES))
    assert (y.shape, y.dynamic_axes) == (shape, axes)


def test_a_typed_placeholder_gives_way_to_what_fills_it():
    y = C.placeholder(4, AXES) * C.parameter((), init=2)
    y.replace_placeholder(C.input_variable(2))
    assert (y.shape, y.dynamic_axes) == ((2,), AXES[:1])


def test_a_delayed_placeholder_has_the_shape_of_its_initial_state():
    y = C.sequence.past_value(C.placeholder(dynamic_axes=AXES), C.input_variable(5))
    assert (y.shape, y.dynamic_axes) == ((5,), AXES)


def test_start_states_are_inferred():
    h, c = C.Parameter(-1), C.Parameter(-1)
    y = L.RecurrenceFrom(L.LSTM(3, cell_shape=5))(h, c, C.sequence.input_variable(4))
    assert (y.shape, h.shape, c.shape) == ((3,), (3,), (5,))


def source():
    return C.sequence.input_variable(4, sequence_axis=C.Axis("source"))


def test_attention_keeps_its_name_and_outside_a_loop_all_its_axes_count():
    attended = L.AttentionModel(3, 6, -3, name="look")(source(), C.sequence.input_variable(5))
    model = L.Dense(2)(attended)
    assert (model.look.attention_weights.shape, model.W.shape) == ((6, 1, 1), (1, 1, 4, 2))


@pytest.mark.parametrize("between", [L.identity, L.Stabilizer(), L.Recurrence(L.LSTM(5))])
def test_axes_that_a_loop_gains_from_attention_are_not_summed_over(between):
    attention, cell, encoded, dense = L.AttentionModel(3, 6, -3), L.GRU(5), source(), L.Dense(7)
    loop = L.Recurrence(lambda h, x: cell(h, C.splice(x, attention(encoded, h))))
    y = dense(between(loop(C.sequence.input_variable(2))))
    assert (y.shape, dense.W.shape) == ((1, 1, 7), (5, 7))


def test_axes_that_the_steps_have_are_summed_over():
    y = L.Dense(7)(L.Recurrence(C.plus)(C.sequence.input_variable((1, 1, 5))))
    assert y.W.shape == (1, 1, 5, 7)


def test_a_sequential_filter_without_room_for_channels_takes_one():
    x, steps = C.sequence.input_variable(3), [np.arange(9).reshape(3, 3)]
    a, b = [L.SequentialConvolution((2, 2), 2, init=1, reduction_rank=k)(x) for k in (0, 1)]
    assert_array_equal(a.eval(steps), b.eval(steps))


@pytest.mark.parametrize(
    ("depth", "expected"),
    [(0, "top a b x c y"), (1, "top a c b x in_a y in_c"), (2, "top a c b in_a y in_c x in_b")],
)
def test_each_block_on_the_way_uses_up_a_level_of_a_search(depth, expected):
    def block(name, x):
        return C.BlockFunction("Block", name)(lambda y: C.relu(y, name=f"in_{name}"))(x)

    x, y = C.input_variable(2, name="x"), C.input_variable(2, name="y")
    top = C.plus(block("a", block("b", x)), block("c", y), name="top")
    found = C.logging.depth_first_search(top, lambda _: True, depth)
    assert [item.name for item in found] == expected.split()
    assert top.in_b.op_name == "ReLU"


IMAGE, FILTERS = C.input_variable((2, 4, 4)), C.parameter((3, 2, 2, 2))


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (C.dropout(IMAGE, 0.25, seed=3), {"dropoutRate": 0.25, "dropout_rate": 0.25, "rngSeed": 3}),
        (C.convolution(FILTERS, IMAGE, 2), {"strides": (2, 2, 2), "autoPadding": [True] * 3}),
        (C.pooling(IMAGE, C.AVG_POOLING, (2, 3)), {"poolingType": 1, "poolingWindowShape": (2, 3)}),
        (
            C.reduce_mean(IMAGE, 1),
            {"reductionOpName": "Mean", "axisVec": [("ordered", "static", -2)]},
        ),
        (C.slice(IMAGE, 1, 1, 3), {"beginIndex": 1, "endIndex": 3, "sliceStrides": 1}),
        (C.pad(IMAGE, [(0, 0), (1, 2), (3, 4)]), {"paddingHead": [3, 1, 0]}),
        (C.reshape(IMAGE, (4, 8)), {"newShape": (4, 8)}),
    ],
)
def test_attributes_have_cntks_keys(node, expected):
    assert {key: node.root_function.attributes[key] for key in expected} == expected


def test_custom_attributes_can_be_replaced():
    y = C.relu(IMAGE)
    y.custom_attributes = {"a": 1}
    assert y.root_function.custom_attributes == {"a": 1}


def test_initial_values():
    assert C.Constant(shape=2).value.tolist() == [0, 0]
    assert C.Parameter((1, 3), np.ones(3)).shape == (3,)
    assert C.constant(np.ones((1, 3)), (3, 1)).shape == (1, 3)
    with pytest.raises(ValueError, match="shape"):
        C.Parameter((2, 3), np.ones(3))


def test_a_second_argument_of_one_is_float32():
    assert C.input_variable(3, 1).dtype == C.sequence.input_variable(3, True).dtype == np.float32


def test_nothing_can_be_combined():
    assert C.combine([]).find_all_with_name("x") == []


def test_an_unpacked_batch_is_assigned_if_it_fits():
    state = C.parameter((2, 1))
    keep = C.assign(state, C.unpack_batch(C.input_variable(1)))
    keep.eval([[1], [2]])
    with pytest.raises(ValueError):
        keep.eval([[3], [4], [5]])
    assert state.value.tolist() == [[1], [2]]


def test_the_gradient_of_assign_goes_to_the_new_value():
    p, q = C.parameter(1, init=1), C.parameter(1, init=3)
    found = (5 * C.assign(p, q * q)).grad({}, [p, q])
    assert (found[p], found[q], p.value) == (0, 30, 9)


def test_negative_samples_of_sequences_go_step_by_step(backend):
    x, y = C.sequence.input_variable(2), C.sequence.input_variable(2)
    angles = [np.array([0.1, 0.4, 0.9]), np.array([0.2, 1.6])]
    steps = [np.stack([np.cos(a), np.sin(a)], 1) for a in angles]
    long, short = C.cosine_distance_with_negative_samples(x, y, 1, 1).eval({x: steps, y: steps})
    assert_allclose(long, [[1, np.cos(0.1)], [1, np.cos(1.2)], [1, 0]], atol=1e-6)
    assert_allclose(short, [[1, np.cos(0.2)], [1, np.cos(0.7)]], atol=1e-6)


def test_aligned_subscripts_count_the_dynamic_axes(monkeypatch):
    monkeypatch.setitem(C.set_global_option.__globals__["_global_options"], "align_axis", 1)
    steps = C.sequence.input_variable((2, 3))
    assert (IMAGE[:, :, 1:3].shape, IMAGE[..., 1].shape) == ((2, 2, 4), (2, 4, 1))
    assert (steps[:, :, 1].shape, FILTERS[1].shape) == ((1, 3), (1, 2, 2, 2))
    with C.default_options(axis_offset=1):
        assert steps[:, 1].shape == (1, 3)
    with pytest.raises(ValueError, match="align_axis"):
        IMAGE[0]
