"""Integer and boolean tensors, and indices that must not be rounded."""

import operator
import pickle

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import graphkit as C

BIG = 2**24 + 1
A = np.array([[7, -7, 0, 2**40 + 1, 5], [BIG, -1, 9, 3, -(2**33)]])
B = np.array([[2, 2, -3, 7, -5], [-2, 4, 9, 2**35, 3]])

LIKE_NUMPY = {
    **{
        name: (getattr(operator, name),) * 2
        for name in ["add", "sub", "mul", "mod", "floordiv", "and_", "or_", "xor", "lt", "ge"]
    },
    "unary": (lambda a, b: ~a + abs(-b) ** 1,) * 2,
    "numbers": (lambda a, b: (a * 3 + BIG) % 1000003 - 2**60 // b,) * 2,
    "logic": (lambda a, b: ~(a > 0) | (b == 2) & (a != 7),) * 2,
    "counting": (lambda a, b: (a > 0) + (b > 0), lambda a, b: (a > 0) * 1 + (b > 0)),
    "select": (lambda a, b: C.element_select(a > b, a, 1), lambda a, b: np.where(a > b, a, 1)),
    "sum": (lambda a, b: C.reduce_sum(a > 0), lambda a, b: (a > 0).sum(1)),
    "max": (lambda a, b: C.reduce_max(C.minimum(a, b)), lambda a, b: np.minimum(a, b).max(1)),
    "cumsum": (lambda a, b: C.cumsum(a), lambda a, b: a.cumsum(1)),
    "argmax": (lambda a, b: C.argmax(a), lambda a, b: a.argmax(1)),
    "top_k": (lambda a, b: C.combine(C.top_k(a, 2)[0]), lambda a, b: -np.sort(-a)[:, :2]),
    "moves": (lambda a, b: C.splice(a[::-1], b[:1]), lambda a, b: np.c_[a[:, ::-1], b[:, :1]]),
    "pad": (
        lambda a, b: C.pad(a, [(1, 0)], constant_value=BIG),
        lambda a, b: np.c_[[BIG, BIG], a],
    ),
    "gather": (lambda a, b: C.gather(a, b % 5), lambda a, b: np.take_along_axis(a, b % 5, 1)),
    "scatter": (lambda a, b: C.scatter(a, [0], BIG), lambda a, b: np.c_[[BIG, BIG], a[:, 1:]]),
    "formula": (lambda a, b: C.compute(5, lambda i: a[4 - i] + b[i]), lambda a, b: a[:, ::-1] + b),
    "cond": (
        lambda a, b: C.cond(a[0] > 7, lambda: a + 1, lambda: b),
        lambda a, b: np.where(a[:, :1] > 7, a + 1, b),
    ),
    "scan": (lambda a, b: C.scan(lambda s, x: (s + x, None), 0, a)[0], lambda a, b: a.sum(1)),
    "halves": (lambda a, b: b / 2, lambda a, b: (b / 2).astype(np.float32)),
    "cast": (lambda a, b: C.cast(a % 100, np.int8), lambda a, b: (a % 100).astype(np.int8)),
}


def ids(shape=5, name=""):
    return C.input_variable(shape, dtype=np.int64, name=name)


@pytest.mark.parametrize(("build", "formula"), LIKE_NUMPY.values(), ids=LIKE_NUMPY)
def test_integers_are_exact(backend, build, formula):
    a, b = ids(), ids()
    assert_array_equal(build(a, b).eval({a: A, b: B}), formula(A, B), strict=True)


@pytest.mark.parametrize(("build", "formula"), LIKE_NUMPY.values(), ids=LIKE_NUMPY)
def test_integers_are_saved_and_exported_as_such(tmp_path, build, formula):
    model, feed = build(ids(name="a"), ids(name="b")), {"a": A, "b": B}
    feed = {x.name: feed[x.name] for x in model.arguments}
    for name in ("m.model", "m.onnx"):
        model.save(tmp_path / name)
    with C.debugging.use_backend("reference"):
        for copy in C.load_model(tmp_path / "m.model"), pickle.loads(pickle.dumps(model)):
            assert_array_equal(copy.eval(feed), formula(A, B), strict=True)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feed)
    assert_array_equal(found, formula(A, B), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.uint64])
def test_narrow_integers_keep_their_dtype_until_a_number_does_not_fit(backend, dtype):
    x, data = C.input_variable(3, dtype=dtype), np.array([[100, 7, 120]], dtype)
    assert_array_equal((x // 3 + 1).eval(data), data // 3 + 1, strict=True)
    assert C.reduce_sum(x).eval(data) == 227
    assert_array_equal((x + 2**40).eval(data), data.astype(np.int64) + 2**40)
    assert_array_equal(C.one_hot(x, 300).eval(data).argmax(-1), data)


def test_a_traced_function_keeps_its_integers_through_a_file(tmp_path):
    C.Function(lambda x: x * (2**53 + 1) + 1).save(tmp_path / "f")
    f = C.load_model(tmp_path / "f")
    assert f(ids(())).eval([3]) == 3 * (2**53 + 1) + 1
    assert f(C.input_variable(())).dtype is np.float32


def test_dividing_by_zero_gives_zero(backend):
    x = ids(())
    assert (x // 0).eval([5]) == (x % 0).eval([5]) == (x * 1.0 // 0).eval([5]) == 0


def test_integer_sequences(backend):
    x, data = C.sequence.input_variable((), dtype=np.int64), [[BIG, 2, 2], [-BIG]]
    totals = C.layers.Recurrence(C.plus)(x).eval(data)
    assert [s.ravel().tolist() for s in totals] == [[BIG, BIG + 2, BIG + 4], [-BIG]]
    assert C.sequence.reduce_max(x).eval(data).tolist() == [BIG, -BIG]
    assert C.sequence.unpack(x, -1, True).eval(data).tolist() == [[BIG, 2, 2], [-BIG, -1, -1]]
    assert C.sequence.gather(x, x != 2).eval(data)[0].tolist() == [BIG]
    rows = C.gather(C.parameter(init=[0.5, 1.5, 2.5]), x % 3)
    assert C.layers.Fold(C.plus)(rows).eval(data).ravel().tolist() == [7.5, 1.5]


def test_a_model_trains_on_integer_labels_with_a_boolean_metric(backend):
    word, label = ids(()), ids(())
    scores = C.gather(C.parameter((4, 2)), word)
    loss = C.cross_entropy_with_softmax(scores, C.one_hot(label, 2))
    is_wrong = C.not_equal(C.cast(C.argmax(scores), np.int64), label)
    trainer = C.Trainer(scores, (loss, is_wrong), C.sgd(scores.parameters, 1))
    errors = []
    for _ in range(2):
        trainer.train_minibatch({word: [0, 1, 2, 3], label: [1, 0, 1, 1]})
        errors.append(trainer.previous_minibatch_evaluation_average)
    assert errors == [0.75, 0]


def test_an_integer_constant_is_assigned_exactly(backend):
    count = C.constant(BIG, dtype=np.int64)
    C.assign(count, count + 2).eval()
    assert count.value == BIG + 2
    with pytest.raises(C.ShapeError, match="cannot store float32 in int64"):
        C.assign(count, count / 2)


@pytest.mark.parametrize("value", [np.nan, 128, -129, np.inf])
def test_a_cast_that_does_not_fit_is_an_error(backend, value):
    narrow = C.cast(C.input_variable(3), np.int8)
    assert narrow.eval([[127.9, -128.9, 0]]).tolist() == [[127, -128, 0]]
    with pytest.raises(ValueError, match="8-bit integer is NaN or out of its range"):
        narrow.eval([[0, value, 0]])


def test_data_that_an_integer_cannot_hold_is_refused():
    with pytest.raises(ValueError, match=r"has 1\.5, which int64 cannot hold"):
        (ids(1) + 1).eval([[1.5]])


@pytest.mark.parametrize(("dtype", "index"), [(np.float16, 4099), (np.float32, BIG)])
@pytest.mark.parametrize("form", [np.array, list, C.Value], ids=lambda form: form.__name__)
def test_a_float_index_that_would_be_rounded_is_refused(dtype, index, form):
    i = C.input_variable((), dtype=dtype)
    assert np.isclose((i * 1).eval(form([index])), index, rtol=1e-3)  # as a number, it may round
    pick = C.Function(lambda at: C.gather(C.constant(0, 9, dtype), C.reshape(at, 1) + 1))
    with pytest.raises(ValueError, match=f"has {index}, which is used as an index"):
        pick(i).eval(form([index]))


def test_large_indices_reach_their_own_row(backend):
    table, i = C.arange(BIG + 3, dtype=np.int32), ids(())
    for index in (i, C.cast(i, np.float32), i + C.input_variable((), name="zero")):
        feed = {x: [BIG if x is i else 0] for x in C.gather(table, index).arguments}
        assert C.gather(table, index).eval(feed) == BIG
    assert C.gather(table, BIG).eval() == BIG
    with pytest.raises(ValueError, match="used as an index"):
        C.gather(table, C.constant(BIG))
    with pytest.raises(ValueError, match=f"reaches {BIG}"):
        C.arange(BIG - 1, BIG + 1)


def test_positions_that_a_float_would_round_are_integers(backend):
    x, data = C.input_variable(5000, dtype=np.float16), np.full((1, 5000), -1000, np.float16)
    data[0, 4099] = 0
    for positions in C.argmax(x), C.argmin(-x), C.top_k(x, 1)[1], C.random.categorical(x):
        assert C.combine(positions).eval(data).item() == 4099
    assert C.argmax(x[:2048]).dtype is np.float16


def test_a_free_axis_with_more_positions_than_its_floats_is_refused():
    x, data = C.input_variable(C.FreeDimension), np.zeros((1, BIG + 1), np.float32)
    with pytest.raises(ValueError, match="cannot tell apart"):
        C.argmax(x).eval(data)


def test_a_counter_does_not_stop_where_floats_do():
    count, _ = C.scan(lambda n, _: (n + 1, None), 2**24 - 2, length=5)
    assert_array_equal(count.eval(), np.int64(BIG + 2), strict=True)
    assert C.while_loop(lambda n: n < BIG + 2, lambda n: n + 1, 2**24, 9).eval() == BIG + 2
    state, _ = C.scan(lambda s, _: ((s * 1103515245 + 12345) % 2**31, None), 1, length=2)
    assert state.eval() == ((1103515245 + 12345) * 1103515245 + 12345) % 2**31
    assert C.scan(lambda n, _: (n + 1, None), 0, length=5)[0].dtype is np.float32


def test_an_integer_state_does_not_become_a_float():
    with pytest.raises(C.ShapeError, match="changes dtype from int64 to float32"):
        C.scan(lambda n, _: (n / 2, None), C.constant(8, dtype=np.int64), length=2)


def test_a_numba_op_gets_integers(backend):
    @C.numba_op(shape=())
    def lowest_bit(x, out):
        out[()] = x[0] & 1

    assert lowest_bit(ids(1)).eval([[BIG]]) == 1
