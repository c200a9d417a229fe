"""`set_precision`: which operands are rounded, and which never are."""

import numpy as np
import pytest

import graphkit as C
from graphkit import ir
from tests.compiler.test_rounding import nearest

DIGITS = {"tf32": 11, "bfloat16": 8}


@pytest.fixture(autouse=True)
def _back_to_float32():
    yield
    C.set_precision("float32")


def under(precision, compute):
    C.set_precision(precision)
    try:
        return compute()
    finally:
        C.set_precision("float32")


def normal(rng, *shape):
    return rng.normal(size=shape).astype("f")


PRODUCTS = {
    "times": (C.times, [(9, 20), (20, 7)]),
    "times a column": (C.times, [(9, 20), (20, 1)]),
    "matmul": (C.matmul, [(3, 9, 20), (3, 20, 7)]),
    "convolution": (lambda x, w: C.convolution(w, x), [(16, 12, 12), (16, 16, 3, 3)]),
    "depthwise": (lambda x, w: C.convolution(w, x, groups=4), [(4, 6, 6), (4, 1, 3, 3)]),
    "transposed": (
        lambda x, w: C.convolution_transpose(w, x, strides=(1, 2, 2)),
        [(3, 5, 5), (3, 4, 3, 3)],
    ),
    "attention": (C.scaled_dot_product_attention, [(20, 8)] * 3),
    "short attention": (C.scaled_dot_product_attention, [(3, 8)] * 3),
}


@pytest.mark.parametrize("precision", DIGITS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_take_rounded_operands(name, precision, backend, rng):
    product, shapes = PRODUCTS[name]
    operands = [C.input_variable(x, dynamic_axes=[], needs_gradient=True) for x in shapes]
    result = product(*operands)
    seed = C.input_variable(result.shape, dynamic_axes=[])
    everything = C.combine([result, *C.gradients(C.reduce_sum(result * seed), operands)])
    feed = {x: normal(rng, *x.shape) for x in (*operands, seed)}
    wanted = everything.eval({x: nearest(data, DIGITS[precision]) for x, data in feed.items()})
    found = under(precision, lambda: everything.eval(feed))
    for output in everything.outputs:
        np.testing.assert_allclose(found[output], wanted[output], 1e-6, 1e-6, strict=True)


def test_it_takes_effect_for_what_has_run_and_can_be_undone(backend):
    x = C.input_variable(2)
    f, data = C.times(x, C.constant(np.eye(2, dtype="f"))), np.full((1, 2), 1.003, "f")
    found = []
    for precision in ("float32", "bfloat16", "tf32", "float32"):
        C.set_precision(precision)
        assert C.get_precision() == precision
        found += {f.eval(given)[0, 0] for given in (data, data, data.tolist())}
    assert found == [np.float32(1.003), 1, 1 + 3 * 2**-10, np.float32(1.003)]


def test_a_trainer_keeps_its_weights_in_float32(backend):
    x, w = C.input_variable(2), C.parameter((2, 2), init=1)
    trainer = C.Trainer(None, C.reduce_sum(C.times(x, w)), C.sgd([w], 2**-12))
    data = {x: np.full((1, 2), 1 + 2**-9, "f")}
    trainer.train_minibatch(data)
    under("bfloat16", lambda: trainer.train_minibatch(data))
    np.testing.assert_array_equal(w.value, 1 - 2**-12 * (2 + 2**-9))


@pytest.mark.parametrize("lengths", [[5, 3], [300] + [2] * 200], ids=["padded", "in groups"])
def test_products_in_a_loop(lengths, backend, rng):
    x, w = C.sequence.input_variable(4), C.parameter(init=normal(rng, 4, 4) / 4)
    last = C.sequence.last(C.layers.Recurrence(lambda h, x: C.times(h, w) + x)(x))
    data = [normal(rng, n, 4) for n in lengths]
    found = under("bfloat16", lambda: last.eval({x: data}))
    slope = under("bfloat16", lambda: last.grad({x: data[1:2]}, [w]))
    states = [np.zeros(4, "f")]
    for step in data[1]:
        states.append(nearest(states[-1], 8) @ nearest(w.value, 8) + step)
    np.testing.assert_allclose(found[1], states[-1], 1e-6, 1e-6)
    back, wanted = np.ones(4, "f"), 0
    for state in states[-2::-1]:
        wanted += np.outer(nearest(state, 8), nearest(back, 8))
        back = nearest(w.value, 8) @ nearest(back, 8)
    np.testing.assert_allclose(slope, wanted, 1e-6, 1e-6)


def test_a_product_inside_another_composite():
    class Square(ir.Composite):
        def expand(self, x):
            return ir.matmul(x, x)

    class Outer(ir.Composite):
        def expand(self, x):
            return Square()(x) + x

    x = ir.Input(0, (3, 3), ir.FLOAT32)()
    program = ir.Program((x,), (Outer()(x), ir.Softmax((1,))(x)))
    rounded, found = ir.Rounded("tf32")(x), ir.with_precision(program, "tf32")
    assert found.outputs == (ir.matmul(rounded, rounded) + x, program.outputs[1])
    assert ir.with_precision(found, "tf32") == found
    assert ir.with_precision(program, "float32") is program


def test_float64_is_left_alone(backend):
    f = C.times(C.constant(np.full((2, 2), 1.003)), C.constant(np.eye(2), dtype=np.float64))
    assert under("bfloat16", f.eval)[0, 0] == 1.003


LOOKUPS = {
    "gather": lambda ids, table: C.gather(table, ids),
    "one_hot": lambda ids, table: C.times(C.one_hot(ids, 5), table),
    "on the right": lambda ids, table: C.times(C.swapaxes(table), C.one_hot(ids, 5, axis=0)),
    "equal": lambda ids, table: C.times(C.equal(C.reshape(ids, (3, 1)), np.arange(5)), table),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_looking_up_rows_is_exact(name, backend, rng):
    ids, table = C.input_variable(3), C.parameter(init=normal(rng, 5, 4))
    f, feed = C.sin(LOOKUPS[name](ids, table)), {ids: [[4, 0, 2]]}
    for compute in (lambda: f.eval(feed), lambda: f.grad(feed, [table])):
        np.testing.assert_array_equal(under("bfloat16", compute), compute())


def test_a_product_that_forms_an_index_is_exact(backend):
    place, strides = C.input_variable(2), C.constant([[301], [1]], dtype="f")
    f = C.gather(C.constant(np.arange(301**2, dtype="f")), C.times(place, strides) + 1)
    assert under("bfloat16", lambda: f.eval([[299, 257]])).item() == 299 * 301 + 258


def test_a_product_before_argmax_is_rounded(backend):
    x = C.input_variable(2)
    f = C.gather(C.constant([10, 20]), C.argmax(C.times(x, np.eye(2, dtype="f"))))
    assert f.eval([[1, 1.001]]).item() == 20
    assert under("bfloat16", lambda: f.eval([[1, 1.001]])).item() == 10


def test_a_product_that_decides_a_length_is_exact(backend):
    x = C.sequence.input_variable(2)
    f = C.sequence.gather(x, C.greater(C.times(x, [[1], [0]]), 1))
    (found,) = under("bfloat16", lambda: f.eval([np.float32([[1.001, 1], [0, 2], [3, 3]])]))
    assert found[:, 1].tolist() == [1, 3]


def test_exported_files_do_not_change(tmp_path):
    f = C.layers.Dense(3)(C.input_variable(4))
    f.save(tmp_path / "plain.onnx", C.ModelFormat.ONNX)
    under("bfloat16", lambda: f.save(tmp_path / "mixed.onnx", C.ModelFormat.ONNX))
    assert (tmp_path / "plain.onnx").read_bytes() == (tmp_path / "mixed.onnx").read_bytes()


@pytest.mark.parametrize("wrong", ["float16", "TF32", None, np.float32])
def test_an_unknown_precision_is_refused(wrong):
    with pytest.raises(ValueError, match='must be "float32", "tf32" or "bfloat16"'):
        C.set_precision(wrong)
    assert C.get_precision() == "float32"
