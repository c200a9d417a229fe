"""The CUDA kernels against the reference backend."""

import numpy as np
import pytest

import graphkit as C
from graphkit import backends, ir
from graphkit.backends.cuda import devices
from tests.compiler.random_programs import assert_backends_agree
from tests.ops.table import CASES


def assert_like_reference(gpu, compute, tolerance=1e-5, is_long_sum=False):
    """`compute(device)` gives an array or a dict of them. Long sums are judged by the largest."""
    with C.debugging.use_backend("reference"):
        wanted = compute(None)
    found = compute(gpu)
    pairs = (
        [(found[x], wanted[x]) for x in wanted] if isinstance(wanted, dict) else [(found, wanted)]
    )
    for got, want in pairs:
        got, want = [np.concatenate(x) if isinstance(x, list) else x for x in (got, want)]
        scale = np.abs(want[np.isfinite(want)]).max(initial=1) if is_long_sum else 1
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale, strict=True)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_op_table(case, gpu):
    function, feed = case.build()
    smooth = [x for x in feed if x.needs_gradient]
    slopes = C.gradients(C.sin(function), smooth) if smooth else []
    everything = C.combine([function, *slopes])
    assert_like_reference(gpu, lambda device: everything.eval(feed, device=device))


@pytest.mark.parametrize("shape", [(1, 1500), (1500, 1), (70, 3), (3, 70), (9, 9)], ids=str)
def test_reductions_that_threads_and_blocks_share(shape, gpu, rng):
    x = C.input_variable(shape, dynamic_axes=[])
    y = C.tanh(x)
    folds = [fold(y, axis) for fold in (C.reduce_sum, C.reduce_max) for axis in (0, 1, None)]
    f, data = C.combine([y, *folds]), rng.normal(size=shape)
    assert_like_reference(gpu, lambda device: f.eval(data, device=device))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(9, 5, 10), (1, 3, 1), (2, 520, 3), (70, 33, 50), (9, 600, 12), (150, 20, 260)],
)
def test_products_of_any_layout(rows, depth, columns, gpu_with_either_product, rng):
    a, b = C.input_variable((rows, depth)), C.input_variable((depth, columns))
    turned = C.constant(rng.normal(size=(columns, depth + 1)).astype("f"))[:, 1:]
    f = C.combine([C.matmul(a, b), C.times(a, C.swapaxes(turned))])
    feed = {x: rng.normal(size=(1 + (depth < 99), *x.shape)) for x in (a, b)}
    assert_like_reference(
        gpu_with_either_product, lambda device: f.eval(feed, device=device), is_long_sum=True
    )


INTEGER_FUNCTIONS = ["add", "multiply", "quotient", "shift_left", "shift_right", "xor", "maximum"]


def integer_program(dtype):
    x, y = [ir.Input(slot, (12,), dtype)() for slot in range(2)]
    results = [ir.elementwise(name, x, y) for name in INTEGER_FUNCTIONS]
    results += [~x, -x, ir.absolute(x), ~(x < y), ir.reduce("minimum", x, [0])]
    results += [ir.cast(x, np.dtype(other)) for other in (np.float64, np.int8, bool)]
    places = ir.ToIndex(3)(ir.cast(x < y, ir.INT32))
    return ir.Program((x, y), (*results, ir.ScatterAdd(ir.Gather(0, 0), (3,))(places, x)))


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integer_arithmetic(name, gpu):
    dtype, limits = np.dtype(name), np.iinfo(name)
    x = np.array([7, -7, 7, -7, 0, 5, 100, 1, -1, 3, 0, 0]).astype(dtype)
    y = np.array([2, 2, -2, -2, 3, 0, 100, 7, 70, -1, -1, 1]).astype(dtype)
    x[-2:] = limits.min, limits.max
    found, wanted = [
        backend.load(integer_program(dtype), []).for_sizes({})([x, y], ())
        for backend in (devices.backend(0), backends.named("reference"))
    ]
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_special_values_and_half_precision(gpu):
    x, half = C.input_variable(6), C.input_variable(6, np.float16)
    parts = [C.log(x), C.sqrt(x), C.exp(x), C.relu(x), C.reduce_max(x), C.top_k(x, 4), half * half]
    data = [[0, -1, np.inf, np.nan, -np.inf, 200]]
    f = C.combine(parts)
    assert_like_reference(gpu, lambda device: f.eval({x: data, half: data}, device=device))


def test_random_numbers_are_the_same(gpu):
    def draw(device):
        x = C.input_variable(7)
        f = C.random.uniform_like(x, seed=5) + x
        return np.stack([f.eval(np.zeros((2, 7)), device=device) for _ in range(3)])

    assert_like_reference(gpu, draw, tolerance=0)


def test_loops_branches_and_their_gradients(gpu):
    x, w = C.input_variable(2, needs_gradient=True), C.parameter(init=np.float32([1.5, 1.25]))
    grown = C.while_loop(lambda h: C.reduce_sum(h) < 9, lambda h: h * w, x, max_steps=20)
    last, steps = C.scan(lambda h, _: (C.tanh(h * w), h), x, length=5, checkpoint=2)
    y = C.cond(x[0] > 1, C.sqrt, C.square, grown) + last + C.reduce_sum(steps)
    for data in ([[1, 2], [4, 3]], [[1, 1], [1, 2]]):
        assert_like_reference(gpu, lambda device, data=data: y.grad(data, [x, w], device=device))
    with pytest.raises(ValueError, match="max_steps"):
        y.eval([[0, 0]], device=gpu)


def test_a_numba_op_runs_between_kernels(gpu):
    @C.numba_op(shape=lambda shape: shape)
    def backwards(values, out):
        for i in range(len(out)):
            out[i] = values[-1 - i]

    x = C.input_variable(3)
    found = (backwards(-x) * 2).eval([[1, 3, 2], [0, 0, 5]], device=gpu)
    np.testing.assert_array_equal(found, [[-4, -6, -2], [-10, 0, 0]])


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, gpu):
    assert_backends_agree(seed, (1, 12, 50), "cuda")


def test_a_product_of_depth_one(gpu):
    x, w = C.input_variable((1, 3, 2), "d"), C.parameter((1, 2, 1, 1), 1, "d")
    y = C.convolution_transpose(w, x, strides=(2, 3), auto_padding=[False] * 3)
    assert_like_reference(gpu, lambda device: y.eval(np.ones((3, 1, 3, 2)), device=device))
