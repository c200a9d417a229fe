"""A loaded model is the saved one: the same numbers, names, uids, axes and gaps."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphkit as C
from graphkit.layers.typing import Sequence, SparseTensor, Tensor
from tests.ops.table import CASES

L = C.layers


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(function):
        function.save(tmp_path / "model")
        return C.load_model(tmp_path / "model")

    return save_and_load


def assert_same_results(first, second, *data):
    results = [f.eval(dict(zip(f.arguments, data, strict=True))) for f in (first, second)]
    np.testing.assert_equal(*[list(x.values()) if isinstance(x, dict) else x for x in results])


def sequences(rng, width=3, lengths=(4, 2, 3)):
    return [rng.normal(size=(n, width)).astype(np.float32) for n in lengths]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_op(case, reloaded):
    function, feed = case.build()
    function = function if isinstance(function, C.Function) else C.combine(function)
    loaded = reloaded(function)
    assert repr(loaded) == repr(function)
    assert_same_results(function, loaded, *[feed[x] for x in function.arguments])


def closed_by_hand(x):
    gap = L.ForwardDeclaration()
    total = C.tanh(x + C.sequence.past_value(gap, 0.5, time_step=2))
    gap.resolve_to(total)
    return total


def rooted_in_its_delay(x):
    gap = L.ForwardDeclaration()
    earlier = C.sequence.past_value(gap)
    gap.resolve_to(L.Dense(3)(earlier + x))
    return earlier


RECURRENT = {
    "lstm": lambda x: L.Recurrence(L.LSTM(2, cell_shape=4, use_peepholes=True))(x),
    "full state": lambda x: L.Recurrence(L.LSTM(2), return_full_state=True)(x),
    "backward gru": lambda x: L.Fold(L.GRU(2), go_backwards=True)(x),
    "stacked": lambda x: (L.Recurrence(L.RNNStep(4)) >> L.Recurrence(C.plus))(x),
    "closed by hand": closed_by_hand,
    "rooted in its delay": rooted_in_its_delay,
    "gathered": lambda x: C.sequence.gather(x, C.sequence.is_first(x) + C.sequence.is_last(x)),
    "unpacked": lambda x: C.to_sequence(C.sequence.unpack(x, 0, no_mask_output=True)),
    "unfolded": lambda x: L.UnfoldFrom(lambda h: h * 0.5)(C.sequence.last(x), x),
}


@pytest.mark.parametrize("build", RECURRENT.values(), ids=RECURRENT)
def test_sequences(build, reloaded, rng):
    model = build(C.sequence.input_variable(3))
    assert_same_results(model, reloaded(reloaded(model)), sequences(rng))


def test_a_state_with_a_free_length(reloaded, rng):
    model = L.Recurrence(C.plus)(C.sequence.input_variable(C.FreeDimension))
    assert_same_results(model, reloaded(model), sequences(rng, 5))


@pytest.mark.parametrize(
    "layer", [L.Dense(2, init_bias=1), L.Recurrence(L.LSTM(2)), L.Stabilizer() >> L.Dense(2) * 0.1]
)
def test_a_layer_that_was_never_applied(layer, reloaded, rng):
    loaded = reloaded(layer)
    assert [x.shape for x in loaded.parameters] == [x.shape for x in layer.parameters]
    x = C.sequence.input_variable(3)
    assert_same_results(layer(x), loaded(x), sequences(rng))


def test_a_number_beside_a_placeholder_keeps_its_digits(reloaded):
    loaded = reloaded(C.placeholder() * 0.1)(C.input_variable((), np.float64))
    assert loaded.eval(np.ones(1)) == 0.1


def test_what_is_said_about_a_graph_is_kept(reloaded):
    words = C.sequence.input_variable(5, is_sparse=True, sequence_axis=C.Axis("w"), name="wörter")
    extra = C.input_variable((C.FreeDimension, 2), np.float16, needs_gradient=True)
    hidden = L.Dense(2, name="hidden")(words)
    hidden.custom_attributes.update({"labels": ("a", "b"), 3: {"$array": float("inf")}})
    model = C.combine(hidden, C.sequence.unpack(hidden, 0, name="u"), extra, name="all")
    loaded = reloaded(model)

    def facts(f):
        variables = f.inputs + f.outputs
        return (
            f.uid,
            f.name,
            [(repr(x), x.uid, x.dtype, x.is_sparse, x.needs_gradient) for x in variables],
        )

    assert facts(loaded) == facts(model)
    assert loaded.hidden.custom_attributes == hidden.custom_attributes
    assert loaded.hidden.is_block and loaded.hidden.op_name == "Dense"
    assert loaded.hidden.block_root.uid == model.hidden.block_root.uid


def test_a_signature_is_kept(reloaded):
    @C.Function
    def difference(unused: Tensor[1], b: Tensor[2], a: Tensor[2]):
        return a - b

    loaded = reloaded(difference)
    assert [x.name for x in loaded.signature] == ["unused", "b", "a"]
    assert_array_equal(loaded([[0]], [[1, 2]], [[5, 5]]), [[4, 3]])


def test_declared_types():
    @C.Function.with_signature(Tensor[np.float64, 2, 3], words=Sequence[SparseTensor[7]])
    def model(image, words):
        return image, C.times(words, C.parameter((7, 2)))

    image, words = model.signature
    assert (image.shape, image.dtype, image.has_sequence_axis()) == ((2, 3), np.float64, False)
    assert words.is_sparse and words.has_sequence_axis()
    assert str(C.combine(model[1]).type) == "Sequence[Tensor[2]]"
    assert C.input_variable(**SparseTensor[4]).is_sparse
    with pytest.raises(TypeError, match="a type for each"):
        C.Function.with_signature(Tensor[1])(lambda a, b: a + b)


def test_shared_parameters_stay_shared_and_loaded_ones_are_copies(reloaded):
    layer = L.Dense(2)
    model = layer(layer(C.input_variable(2)))
    loaded = reloaded(model)
    assert len(loaded.parameters) == 2
    loaded.W.value = 7
    assert (model.W.value != 7).all()


def test_the_inside_of_a_block(reloaded):
    block = L.Dense(2)(C.input_variable(3))
    loaded = reloaded(block.block_root)(C.input_variable(3))
    assert_same_results(block, loaded, np.ones((1, 3), np.float32))


def test_random_numbers_go_on_where_they_were(reloaded):
    noise = C.random.normal(4)
    first = noise.eval()
    loaded = reloaded(noise)
    assert_array_equal(loaded.eval(), second := noise.eval())
    assert (first != second).all()


def test_two_loads_do_not_share_a_derived_axis(reloaded):
    x, keep = C.sequence.input_variable(1), C.sequence.input_variable(1)
    kept = C.sequence.gather(x, keep)
    weights = C.input_variable(1, dynamic_axes=kept.dynamic_axes)
    model = C.sequence.reduce_sum(kept * weights)
    first, second = reloaded(model), reloaded(model)
    steps = [np.array([[1], [2]], np.float32)]
    feed = dict(zip(first.arguments, [steps, [steps[0] - 1], [steps[0][:1]]], strict=True))
    feed |= dict(zip(second.arguments, [steps, [steps[0] * 0 + 1], steps], strict=True))
    assert (first + second).eval(feed) == 2 + 5


def test_a_deep_graph(reloaded):
    model = x = C.input_variable(1)
    for _ in range(3000):
        model = model + x
    assert reloaded(model).eval([[1]]) == 3001


def test_equal_models_give_equal_bytes(tmp_path):
    L.Dense(2)(C.input_variable(3)).save(tmp_path / "first")
    contents = (tmp_path / "first").read_bytes()
    C.Function.load(contents).save(tmp_path / "second")
    assert (tmp_path / "second").read_bytes() == contents


def test_restore_fills_a_graph_that_is_built_alike(tmp_path):
    saved, other = [L.Dense(2)(C.input_variable(n)) for n in (3, C.InferredDimension)]
    saved.save(tmp_path / "model")
    other.restore(tmp_path / "model")
    assert_same_results(saved, other, np.ones((1, 3), np.float32))


@pytest.mark.parametrize(
    "last",
    [
        L.Dense(3),
        L.Dense(2, C.tanh),
        lambda x: C.softmax(L.Dense(2)(x), axis=C.Axis.default_batch_axis()),
        lambda x: -C.softmax(L.Dense(2)(x), axis=0),
        C.alias,
    ],
)
def test_restore_refuses_another_graph_and_changes_nothing(last, tmp_path):
    C.softmax(L.Dense(2)(L.Dense(2)(C.input_variable((1, 3)))), axis=0).save(tmp_path / "model")
    other = last(L.Dense(2)(C.input_variable((1, 3))))
    before = [x.value for x in other.parameters]
    with pytest.raises(ValueError, match="holds another graph"):
        other.restore(tmp_path / "model")
    np.testing.assert_equal([x.value for x in other.parameters], before)


class Scale(C.UserFunction):
    op_name = "Scale"

    def __init__(self, x, factors, name=""):
        super().__init__([x], name=name)
        self.factors = np.broadcast_to(factors, x.shape) if x.shape != (-2,) else factors

    def infer_outputs(self):
        (x,) = self.inputs
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

    def forward(self, x, device=None, outputs_to_retain=None):
        return None, x * self.factors

    def serialize(self):
        return {"factors": self.factors}

    @staticmethod
    def deserialize(inputs, name, state):
        return Scale(inputs[0], state["factors"], name)


def test_a_user_function_is_rebuilt_by_its_class_or_by_a_callback(reloaded, monkeypatch):
    block = C.BlockFunction("Outer", "")(lambda x: C.user_function(Scale(x, np.array([2, 3]))))
    model = block(C.input_variable(2) + 1)
    assert_array_equal(reloaded(model).eval([[0, 0]]), [[2, 3]])
    monkeypatch.setitem(C.graph.saving.DESERIALIZERS, "Scale", None)  # removed after the test
    C.Function.register_udf_deserialize_callback("Scale", lambda xs, *_: Scale(xs[0], 5))
    assert_array_equal(reloaded(model).eval([[0, 0]]), [[5, 5]])
