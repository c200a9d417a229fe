"""Kernels at sizes where threads, warps and blocks share the work."""

import numpy as np
import pytest

import graphkit as C
from tests.cuda.test_kernels import assert_like_reference

L = C.layers


@pytest.fixture(params=[2, 132], ids=["2 processors", "132 processors"])
def any_gpu(request, gpu, chip):
    chip(processors=request.param)
    return gpu


def assert_with_gradients(gpu, result, feed, tolerance=1e-5):
    smooth = [x for x in (*feed, *result.parameters) if x.needs_gradient]
    everything = C.combine([result, *C.gradients(C.sin(result), smooth)])
    assert_like_reference(gpu, lambda x: everything.eval(feed, device=x), tolerance, True)


def fed(rng, shape, batch=2, dtype="f"):
    x = C.input_variable(shape, dtype, needs_gradient=True)
    return x, {x: rng.normal(size=(batch, *x.shape)).astype(dtype)}


@pytest.mark.parametrize(
    "shape", [(3, 40_000), (5000, 12), (600, 7), (33, 130), (3, 5, 64)], ids=str
)
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_folds(shape, dtype, any_gpu, rng):
    x, feed = fed(rng, shape, 1, dtype)
    folds = [fold(C.abs(x), axis) for fold in (C.reduce_sum, C.reduce_max) for axis in (0, 1, None)]
    f = C.combine([*folds, C.argmax(x, 1)])
    assert_like_reference(any_gpu, lambda device: f.eval(feed, device=device))


@pytest.mark.parametrize("width", [3, 10, 64, 130, 768, 1100, 9000])
def test_rows(width, any_gpu, rng):
    x, feed = fed(rng, (9, width))
    normalised = L.LayerNormalization(axis=-1)(x)
    assert_with_gradients(any_gpu, C.softmax(normalised, -1) + C.log_softmax(x, -1) / 9, feed)


def test_idle_threads_take_no_index_from_a_row_that_is_not_yet_written(gpu, rng):
    steps, table = C.sequence.input_variable(()), C.constant(np.arange(9, dtype="f"))
    x = C.sequence.unpack(steps, 0, no_mask_output=True)
    shifted = C.exp(x - C.reduce_max(x))
    total = C.reduce_sum(shifted)
    found = C.reduce_sum(C.gather(table, C.floor(C.log(shifted / total) / -5)))
    f, data = C.combine([found, shifted, total]), [*rng.normal(size=(81, 63)).astype("f")]
    assert_like_reference(gpu, lambda device: f.eval({steps: data}, device=device))


@pytest.mark.parametrize(("rows", "width"), [(3, 8), (3, 5), (4000, 16)])
def test_scatters_and_rows_of_a_table(rows, width, any_gpu, rng):
    def trained(device):
        table, index = C.parameter((rows, width), C.normal(1, seed=1)), C.input_variable(())
        loss = C.reduce_sum(C.tanh(C.gather(table, index)))
        trainer = C.Trainer(None, loss, C.sgd([table], 1))
        trainer.train_minibatch(np.arange(3000, dtype="f") % min(rows, 700), device=device)
        return table.value

    assert_like_reference(any_gpu, trained)


def test_the_last_of_equal_positions_wins(gpu, rng):
    x, feed = fed(rng, (600, 3))
    assert_with_gradients(gpu, C.scatter(C.constant(1, (7, 3)), np.arange(600) % 5, x), feed)


@pytest.mark.parametrize(
    ("queries", "keys", "widths", "causal", "mask", "dtype"),
    [
        (70, 70, (64, 64), True, None, "f"),
        (45, 90, (5, 27), True, None, "f"),
        (45, 33, (16, 16), False, (1, 1, 33), "f"),
        (37, 40, (130, 4), True, (2, 37, 40), "d"),
    ],
)
def test_attention(queries, keys, widths, causal, mask, dtype, gpu, rng):
    shapes = (queries, 2 * widths[0]), (keys, 2 * widths[0]), (keys, 2 * widths[1])
    feed = dict(pair for shape in shapes for pair in fed(rng, shape, 2, dtype)[1].items())
    if mask:
        feed[C.input_variable(mask, dtype)] = (rng.random((2, *mask)) < 0.6).astype(dtype)
    result = C.scaled_dot_product_attention(*feed, num_heads=2, causal=causal)
    assert_with_gradients(gpu, result, feed)


@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((16, 12, 11), (3, 3), {"pad": True}),
        ((16, 12, 11), (3, 2), {"pad": True, "strides": 2}),
        ((16, 12, 11), (3, 3), {"pad": False, "strides": 3}),
        ((16, 12, 11), (3, 3), {"pad": True, "dilation": 2, "groups": 2}),
        ((24, 12, 11), (3, 3), {"pad": True, "strides": 2, "groups": 24}),
        ((1, 5, 4), (1, 1), {}),
        ((16, 60), (3,), {"pad": True}),
        ((4, 6, 5, 7), (3, 1, 3), {"pad": True}),
    ],
)
def test_convolutions(shape, taps, options, gpu_with_either_product, rng):
    x, feed = fed(rng, shape)
    assert_with_gradients(gpu_with_either_product, L.Convolution(taps, 24, **options)(x), feed)


@pytest.mark.parametrize(("batch", "units"), [(1, 8), (6, 16), (7, 5), (3, 200)])
def test_recurrences(batch, units, any_gpu, rng):
    x = C.sequence.input_variable(4, needs_gradient=True)
    feed = {x: [rng.normal(size=(2 + k % 3, 4)).astype("f") for k in range(batch)]}
    assert_with_gradients(any_gpu, L.Recurrence(L.LSTM(units), go_backwards=True)(x), feed)


def test_a_bad_index_ends_a_loop_on_the_device(gpu):
    x, table = C.input_variable(()), C.constant(np.arange(1, 7, dtype="f"))
    last, _ = C.scan(lambda place, _: (C.gather(table, place), None), x, length=5)
    assert last.eval([0, 1], device=gpu).tolist() == [5, 6]
    with pytest.raises(IndexError, match="6"):
        last.eval([0, 3], device=gpu)
