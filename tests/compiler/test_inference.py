"""What makes a trained model quick to run gives the results of the plain arithmetic."""

import dataclasses
import itertools
import re
from unittest import mock

import numpy as np
import onnx
import pytest
from llvmlite import ir as llvm
from numpy.testing import assert_allclose, assert_array_equal
from onnx.numpy_helper import from_array

import graphkit as C
from graphkit import ir
from graphkit.backends.codegen.assembler import object_code
from graphkit.backends.cpu import backend as cpu
from graphkit.backends.cpu.codegen.machine import Machine, host
from graphkit.backends.cpu.kernels.block_writer import PairBlockWriter
from graphkit.backends.cpu.kernels.matmul import MatMul
from graphkit.backends.cpu.runtime import table
from graphkit.compiler import memory
from graphkit.graph.run.plan import Plan
from tests.compiler.listings import compared, kinds


def imported(text, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(from_array(np.asarray(x), name) for name, x in arrays.items())
    return C.load_model(model.SerializeToString(), format=C.ModelFormat.ONNX)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(33, 47), (5, 32), (4100, 131), (70, 9001)])
def test_a_product_of_few_rows(depth, columns, is_transposed, rng, monkeypatch):
    monkeypatch.setenv("GRAPHKIT_GUARD", "1")
    x, values = C.input_variable(depth), rng.normal(size=(depth, columns)).astype("f")
    y = x @ (C.swapaxes(C.parameter(init=values.T)) if is_transposed else C.parameter(init=values))
    for rows in (1, 3, 12):
        data = rng.normal(size=(rows, depth)).astype("f")
        assert_allclose(y.eval(data), data.astype(float) @ values, atol=4e-6 * depth**0.5)


@pytest.mark.parametrize(("left", "right"), [*itertools.product([np.uint8, np.int8], repeat=2)])
def test_products_of_bytes_are_exact(left, right, rng):
    def draw(dtype, *shape):
        limits = np.iinfo(dtype)
        return rng.choice([limits.min, limits.max, 3], shape).astype(dtype)

    b, zeros = draw(right, 601, 37), draw(right, 37)
    f = imported(
        f"({np.dtype(left)}[N, 601] a) => (int32[N, 37] y) {{ y = MatMulInteger(a, b, za, zb) }}",
        b=b,
        za=left(7),
        zb=zeros,
    )
    for rows in (1, 50):
        a = draw(left, rows, 601)
        with C.debugging.profile() as report:
            assert_array_equal(f.eval(a), (a.astype(int) - 7) @ (b.astype(int) - zeros))
        assert "PairProduct" in kinds(x.summary for x in report.kernels)


@pytest.mark.parametrize(("axis", "uses_integers"), [(0, True), (1, False)])
def test_a_product_of_dequantized_values_uses_their_integers(axis, uses_integers, rng):
    f = imported(
        f"""(float[N, 32] x) => (float[N, 32] y) {{
            q = QuantizeLinear(x, step, zero)
            a = DequantizeLinear(q, step, zero)
            b = DequantizeLinear<axis = {axis}>(w, scales)
            y = Gemm<transB = 1>(a, b)
        }}""",
        step=np.float32(1 / 32),
        zero=np.uint8(120),
        w=rng.integers(-128, 128, (32, 32)).astype(np.int8),
        scales=rng.random(32, "f"),
    )
    data = rng.normal(size=(9, 32)).astype("f")
    assert ("PairProduct" in kinds(compared(lambda: [f.eval(data)]))) == uses_integers


def test_bfloat16_in_pairs_gives_what_rounded_floats_do(rng, monkeypatch):
    target = cpu.CpuBackend().target
    monkeypatch.setattr(
        cpu, "_target_for", lambda _: dataclasses.replace(target, pairs_bfloat16=True)
    )
    y = C.layers.Dense(40)(C.input_variable(301))
    data = rng.normal(size=(20, 301)).astype("f")
    C.set_precision("bfloat16")
    try:
        assert "PairProduct" in kinds(compared(lambda: [y.eval(data)]))
    finally:
        C.set_precision("float32")


@pytest.mark.skipif(not host().is_x86, reason="it looks for x86 instructions")
@pytest.mark.parametrize(
    ("dtype", "features", "encodings"),
    [
        (ir.FLOAT32, "+avx,+avx512f,+avx512bw,+avx512bf16", rb"\x62...\x52"),
        (ir.INT32, "+avx,+avx2", rb"\xc5.\xf5"),
    ],
    ids=["vdpbf16ps", "vpmaddwd"],
)
def test_pairs_are_multiplied_by_one_instruction(dtype, features, encodings):
    machine, module = Machine(host().triple, "x86-64", features), llvm.Module()
    MatMul(dtype, machine, PairBlockWriter).define(module, machine)
    assert len(re.findall(encodings, object_code(str(module), *machine), re.DOTALL)) >= 6


MASKS = {
    "none": "masked = Identity(scores)",
    "added": "masked = Add(scores, mask)",
    "by key": "row = ReduceMin<axes = [2]>(mask) masked = Add(row, scores)",
    "chosen": "seen = Equal(mask, zero) masked = Where(seen, scores, lowest)",
}


def attention(mask, ending="y = MatMul(weights, v)"):
    return imported(
        f"""(float[N, 2, T, 8] q, float[N, 2, T, 8] v, float[N, 1, T, T] mask)
        => (float[N, 2, T, 8] y) {{
            k = Transpose<perm = [0, 1, 3, 2]>(v)
            products = MatMul(q, k)
            scores = Div(products, root)
            {MASKS[mask]}
            weights = Softmax(masked)
            {ending}
        }}""",
        root=np.float32(3),
        zero=np.float32(0),
        lowest=np.finfo("f").min,
    )


def attention_feed(f, rng, fill):
    q, v = rng.normal(size=(2, 2, 2, 83, 8)).astype("f")
    mask = np.where(rng.random((2, 1, 83, 83)) < 0.01, fill, 0).astype("f")
    mask[0, 0, 5] = fill
    feed = {"q": q, "v": v, "mask": mask}
    return {x.name: feed[x.name] for x in f.arguments}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_that_is_spelled_out_stores_no_scores(mask, rng):
    f = attention(mask)
    for fill in (-2, np.finfo("f").min):
        feed = attention_feed(f, rng, fill)
        assert "Attend" in kinds(compared(lambda feed=feed: [f.eval(feed)]))


@pytest.mark.parametrize("drops_nan", [False, True])
def test_a_query_that_sees_no_key_gets_what_the_softmax_gives(drops_nan, rng):
    dropping = "bad = IsNaN(weights) kept = Where(bad, zero, weights) y = MatMul(kept, v)"
    f = attention("added", *[dropping] * drops_nan)
    feed = attention_feed(f, rng, -np.inf)
    with C.debugging.use_backend("reference"):
        wanted = f.eval(feed)
    with C.debugging.profile() as report:
        assert_allclose(f.eval(feed), wanted, atol=1e-5)
    assert np.isnan(wanted[0, :, 5]).all() != drops_nan
    assert "Attend" in kinds(x.summary for x in report.kernels)


def test_weights_that_are_used_again_are_not_computed_twice(rng):
    f = attention("none", "a = MatMul(weights, v) b = MatMul(weights, q) y = Add(a, b)")
    feed = attention_feed(f, rng, 0)
    assert "Attend" not in kinds(compared(lambda: [f.eval(feed)]))


def test_what_follows_from_weights_is_computed_once_for_each_version(rng):
    x, w = C.input_variable(200), C.parameter((200, 200), C.normal(1))
    y = x @ C.tanh(w)
    trainer, data = C.Trainer(None, C.reduce_sum(y), C.sgd([w], 0.1)), rng.random((2, 200), "f")

    def train_on_numpy():
        with C.debugging.use_backend("reference"):
            trainer.train_minibatch(data)

    for change in (
        lambda: w.set_value(w.value / 2),
        lambda: trainer.train_minibatch(data),
        train_on_numpy,
    ):
        y.eval(data)
        change()
        assert_allclose(y.eval(data), data @ np.tanh(w.value), atol=1e-4)
    with C.debugging.profile() as report:
        y.eval(data)
    assert kinds(x.summary for x in report.kernels) == {"matmul"}


def test_prompts_of_any_length_share_the_program_for_an_empty_cache(rng):
    x, cache = [C.input_variable((C.FreeDimension, 2)) for _ in "ab"]
    y = C.reduce_max(C.splice(cache, x, axis=0), 0)
    with mock.patch.object(Plan, "_lower", autospec=True, side_effect=Plan._lower) as lower:
        for length in (3, 4, 5):
            data = rng.random((1, length, 2), "f")
            assert_array_equal(y.eval({x: data, cache: data[:, :0]})[0], data.max(1))
    assert lower.call_count == 2


def cached_attention():
    return imported(
        """(float[N, 2, 1, 8] x, float[N, 2, K, 8] keys, float[N, 2, V, 8] values)
        => (float[N, 2, 1, 8] y, float[N, 2, L, 8] k, float[N, 2, M, 8] v) {
            q = MatMul(x, w)
            k = Concat<axis = 2>(keys, q)
            v = Concat<axis = 2>(values, x)
            across = Transpose<perm = [0, 1, 3, 2]>(k)
            scores = MatMul(q, across)
            weights = Softmax(scores)
            mixed = MatMul(weights, v)
            y = MatMul(mixed, w)
        }""",
        w=np.eye(8, dtype="f")[::-1] / 2,
    )


def with_cache(f, length):
    x, keys, values = np.random.default_rng(length).normal(size=(3, 1, 2, length, 8)).astype("f")
    return list(f.eval({"x": x[:, :, :1], "keys": keys, "values": values}).values())


def test_a_cache_is_copied_only_to_make_it_longer():
    f = cached_attention()
    steps = compared(lambda: with_cache(f, 40))
    assert sum(x.endswith(": copy") and "free" in x for x in steps) == 2


def test_a_growing_cache_plans_again_only_what_depends_on_its_length():
    f = cached_attention()
    with C.debugging.use_backend("cpu"):
        with mock.patch.object(table, "Records", side_effect=table.Records) as planned:
            with_cache(f, 200)
            everything = planned.call_count
            with_cache(f, 201)
        assert 0 < planned.call_count - everything <= everything - 2
        lengths = [*range(202, 240), 3, 200, 1000]
        with mock.patch.object(memory, "place_buffers", side_effect=memory.place_buffers) as placed:
            found = [with_cache(f, length) for length in lengths]
        assert 0 < placed.call_count <= 8
    with C.debugging.use_backend("reference"):
        for length, arrays in zip(lengths, found, strict=True):
            for got, wanted in zip(arrays, with_cache(f, length), strict=True):
                assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(("spare", "is_kept"), [(0, False), (2**21, True)])
def test_bulky_results_of_weights_are_kept_only_beside_larger_weights(spare, is_kept, rng):
    x, w = C.input_variable(600), C.parameter(600, C.normal(1))
    y = x @ C.tanh(C.reshape(w, (-1, 1)) * w) + C.gather(C.parameter(spare + 1), C.argmax(x) * 0)
    data = rng.normal(size=(2, 600)).astype("f")
    assert any("tanh" in step for step in compared(lambda: [y.eval(data)])) != is_kept


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_reads_its_weights_from_panels(dtype, rng, monkeypatch):
    monkeypatch.setenv("GRAPHKIT_GUARD", "1")
    x, w = C.input_variable(128, dtype), C.parameter((128, 128), C.normal(0.1), dtype)
    last, _ = C.scan(lambda h, _: (C.tanh(h @ w) + h @ C.swapaxes(w), None), x, length=3)
    loss = C.reduce_sum(last)
    for rows in (2, 8, 13):
        data = rng.normal(size=(rows, 128)).astype(dtype)
        compared(lambda data=data: [last.eval(data), loss.grad({x: data}, [w])])
    assert read_from_panels(last, data) == [True, True]


def read_from_panels(function, data):
    """For each product in a loop, whether it has that third operand."""
    with C.debugging.profile() as report:
        function.eval({function.arguments[0]: data})
    operands = re.findall(r"matmul .*\n *\| +\((.*)\) ->", report.listing())
    return [names.count(",") == 2 for names in operands]


@pytest.mark.parametrize(
    ("rows", "length", "wanted"), [(16, 2, 4), (16, 1, 0), (1, 2, 0)], ids=["some", "once", "row"]
)
def test_weights_are_copied_into_panels_only_where_that_pays(rows, length, wanted):
    x = C.input_variable((rows, 1024), dynamic_axes=[])
    layers = C.layers.For(range(6), lambda: C.layers.Dense(1024, C.tanh, map_rank=1, init=0))
    last, _ = C.scan(lambda h, _: (layers(h), None), x, length=length)
    found = read_from_panels(last, np.ones(x.shape, "f"))
    assert (len(found), sum(found)) == (6, wanted)


IN_PLACE = {
    "loop": lambda rows, row: C.scan(lambda x, _: (x / 2 + row, None), rows, length=3)[0],
    "scatter": lambda rows, row: C.scatter(rows, [3], row),
    "read first": lambda rows, row: rows @ C.swapaxes(row) + C.scatter(rows, [3], rows[:1]),
}


@pytest.mark.parametrize("use", IN_PLACE)
def test_what_follows_from_weights_may_be_changed_in_place(use, rng):
    row, w = C.input_variable((1, 200), dynamic_axes=[]), C.parameter((200, 200), C.normal(0.1))
    y = C.reduce_sum(IN_PLACE[use](w @ w, row), axis=1)
    for data in rng.normal(size=(2, 1, 200)).astype("f"):
        with C.debugging.use_backend("reference"):
            wanted = y.eval({row: data})
        assert_allclose(y.eval({row: data}), wanted, atol=1e-3)


@pytest.mark.parametrize(
    "hiding",
    [
        "once = Where(seen, scores, lowest) masked = Where(seen, once, lowest)",
        "bias = Mul(mask, lowest) once = Add(scores, bias) masked = Where(seen, once, lowest)",
    ],
)
def test_a_chosen_mask_replaces_whatever_it_hides(hiding, rng):
    f = imported(
        f"""(float[20, 8] q, float[8, 20] k, float[20, 8] v, float[20, 20] mask)
        => (float[20, 8] y) {{
            scores = MatMul(q, k) seen = Equal(mask, zero) {hiding}
            weights = Softmax(masked) y = MatMul(weights, v)
        }}""",
        zero=np.float32(0),
        lowest=np.finfo("f").min,
    )
    feed = {x.name: rng.normal(size=x.shape).astype("f") for x in f.arguments}
    feed["mask"][:] = 0
    feed["mask"][3] = feed["mask"][:, 5] = 1
    feed["k"][:, 5] = np.nan
    assert "Attend" in kinds(compared(lambda: [f.eval(feed)]))
