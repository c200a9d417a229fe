"""Variables, clones, placeholders, traced functions, blocks and names."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphkit as C
from graphkit.layers import Dense

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(autouse=True)
def reference_backend():
    """These tests are about the graph, so they compile nothing."""
    with C.debugging.use_backend("reference"):
        yield


def names(variables):
    return [variable.name for variable in variables]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: C.input_variable(1), np.float32),
        (lambda: C.input_variable(1, int), np.float32),
        (lambda: C.input_variable(1, "float"), np.float32),
        (lambda: C.input_variable(1, float), np.float64),
        (lambda: C.input_variable(1, np.dtype("f8")) * X[0], np.float64),
        (lambda: C.input_variable(1) * np.ones(1), np.float32),
        (lambda: C.parameter(init=np.ones(1)), np.float64),
        (lambda: C.Parameter(init=np.ones(1)), np.float32),
        (lambda: C.constant(np.arange(2)), np.float32),
    ],
)
def test_dtype(make, dtype):
    assert make().dtype is dtype


def test_a_number_beside_a_placeholder_keeps_its_digits():
    tenth = C.placeholder() * 0.1
    assert tenth(C.input_variable(1, np.float64)).eval([[1]]) == 0.1


def test_a_value_is_copied_in_and_out():
    source = X.copy()
    parameter = C.parameter(init=source)
    copy = parameter.value
    source[:] = copy[:] = 0
    with pytest.raises(C.ShapeError, match=r"shape \(3, 2\)"):
        parameter.value = X.T
    assert_array_equal(parameter.value, X)


@pytest.mark.parametrize(
    ("method", "parameter_count", "follows"),
    [("share", 2, True), ("clone", 2, False), (C.CloneMethod.freeze, 0, False)],
)
def test_clone(method, parameter_count, follows):
    x, scale = C.input_variable(3), C.constant(1)
    model = Dense(1, init=1)(x) * scale
    clone = model.clone(method)
    model.W.value, scale.value = 2, 5
    assert len(clone.parameters) == parameter_count
    assert clone.arguments != (x,) and model.clone(method, {x: x}).arguments == (x,)
    assert_array_equal(clone.eval(X), np.array([[6], [15]]) * (10 if follows else 1))


def test_a_clone_of_an_unapplied_layer_starts_equal():
    online, x = Dense(4), C.input_variable(3)
    target = online.clone("clone")
    assert_array_equal(target(x).eval(X), online(x).eval(X))
    assert target.W is not online.W


def test_clone_can_cut_a_graph_or_replace_a_parameter():
    x, z = C.input_variable(3), C.input_variable(2)
    model = Dense(1, init=1, name="head")(Dense(2, init=1, name="body")(x))
    head = model.clone("share", {model.body: z})
    assert head.arguments == (z,) and head.parameters == (model.head.W, model.head.b)
    tripled = model.clone("share", {model.body.W: model.body.W * 3})
    assert_array_equal(tripled.eval(X), 3 * model.eval(X))


@pytest.mark.parametrize(
    ("method", "shared", "trained"), [("share", 2, 2), ("clone", 0, 2), ("freeze", 0, 0)]
)
def test_a_substitute_built_on_a_copied_input_is_cloned_too(method, shared, trained):
    state, action = C.input_variable(3), C.input_variable(3)
    v, w = C.parameter(3, 2), C.parameter(3, 5)
    critic, actor = state * v + action, state * w
    joined = critic.clone(method, {action: actor})
    assert_array_equal(joined.eval(X), 7 * X)
    assert (len({v, w} & {*joined.parameters}), len(joined.parameters)) == (shared, trained)
    # With the input kept, the actor has nothing in common with the copy, and stays as it is.
    assert w in critic.clone(method, {action: actor, state: state}).parameters


def test_a_substitute_follows_a_shared_trunk_to_its_new_input():
    state, other, action = [C.input_variable(3) for _ in range(3)]
    trunk = state * 2
    joined = (trunk + action).clone("share", {action: trunk * 3, state: other})
    assert_array_equal(joined.eval({other: X}), 8 * X)


def test_a_function_can_be_applied_to_its_own_output():
    double = C.input_variable(3) * 2
    assert_array_equal(double(double).eval(X), 4 * X)


def test_a_failed_replacement_leaves_the_placeholder():
    gap = C.placeholder()
    f = gap + X[0]
    with pytest.raises(C.ShapeError, match="cannot broadcast"):
        f.replace_placeholder(C.input_variable(4))
    with pytest.raises(ValueError, match="depends on it"):
        f.replace_placeholder(f * 2)
    with pytest.raises(ValueError, match="still has placeholders"):
        f.eval()
    assert f.replace_placeholders({gap: C.input_variable(3)}) is f
    assert_array_equal(f.eval(X), X + X[0])


@pytest.mark.parametrize("trace", [C.Function, C.BlockFunction("Difference", "d")])
def test_a_traced_function_keeps_the_order_of_its_signature(trace):
    difference = trace(lambda a, b: b - a)
    x, y = C.input_variable(3, name="x"), C.input_variable(3, name="y")
    assert names(difference.signature) == ["a", "b"]
    assert names(difference(b=x, a=y).arguments) == ["y", "x"]
    assert_array_equal(difference(x, y)(X, 3 * X), 2 * X)
    with pytest.raises(TypeError, match="takes 2 arguments"):
        difference(x)
    difference.update_signature(3, 3)
    assert_array_equal(difference(b=X, a=3 * X), -2 * X)


def test_composition_applies_from_the_left():
    model = Dense(1, init=-1) >> C.relu >> Dense(1, init=1, init_bias=5)
    assert_array_equal(model(C.input_variable(3)).eval([[1, 1, 1], [-1, -1, -1]]), [[5], [8]])


def test_leaves_are_listed_in_cntk_order():
    x, y = C.input_variable(3, name="x"), C.input_variable(2, name="y")
    inner, outer = C.parameter((3, 4), name="inner"), C.parameter((4, 2), name="outer")
    f = y + C.times(C.times(x, inner), outer)
    assert names(f.arguments) == ["y", "x"]
    assert names(f.parameters) == ["outer", "inner"]


def test_names_are_found_inside_blocks_only_on_request():
    model = Dense(1, name="layer")(
        Dense(2, lambda x: C.tanh(x, name="h"), name="layer")(X[0] * C.input_variable(3))
    )
    assert model.find_by_name("h") is None
    assert model.find_by_name("h", depth=1).op_name == "Tanh"
    assert len(model.find_all_with_name("layer")) == 2
    with pytest.raises(ValueError, match="2 things are named 'layer'"):
        model.find_by_name("layer")


def test_a_shape_error_names_the_line_and_the_operands():
    with pytest.raises(C.ShapeError) as error:
        C.plus(C.input_variable(3, name="scores"), C.parameter(4, name="bias"))
    assert f"plus (test_building.py, line {error.tb.tb_lineno})" in str(error.value)
    assert "'scores' is [batch] (3,)" in str(error.value)
    assert "'bias' is (4,)" in str(error.value)


def test_python_cannot_branch_on_a_comparison():
    with pytest.raises(TypeError, match="element_select"):
        bool(C.input_variable(1) > 0)


def test_a_record_changes_only_by_copying():
    record = C.variables.Record(rate=1, steps=2)
    assert record.updated_with(rate=3) == {"rate": 3, "steps": 2}
    with pytest.raises(AttributeError, match="updated_with"):
        record.rate = 3
    assert record.rate == 1 and not hasattr(record, "other")


def test_importing_every_name_leaves_the_standard_library_alone():
    names = {}
    exec("import math\nfrom graphkit import *", names)
    assert names["math"].pi == np.pi


@pytest.mark.parametrize("name", ["kind", "buffer", "producer", "binding"])
def test_a_node_may_be_named_like_an_internal_attribute(name):
    inner = C.tanh(C.input_variable(1), name=name)
    assert getattr(inner + 1, name) == inner
