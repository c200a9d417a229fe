"""Branches, loops, local functions and arithmetic on shapes, against onnxruntime."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import graphkit as C
from graphkit.onnx.reading.call import Unsupported

pytestmark = pytest.mark.usefixtures("backend")


def model_of(text, opset=18):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def load(model):
    return C.Function.load(model.SerializeToString(), format=C.ModelFormat.ONNX)


def run(function, *arrays):
    feed = dict(zip(function.signature, map(np.asarray, arrays), strict=True))
    found = function.eval(feed, function.outputs)
    return [found[x] if isinstance(found, dict) else found for x in function.outputs]


def assert_agrees(text, *cases, opset=18, tolerance=1e-5):
    """One imported function gives onnxruntime's results for each tuple of inputs."""
    model, options = model_of(text, opset), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    peer, function = onnxruntime.InferenceSession(model.SerializeToString(), options), load(model)
    for arrays in cases:
        feed = {x.name: np.asarray(a) for x, a in zip(peer.get_inputs(), arrays, strict=True)}
        for got, want in zip(run(function, *arrays), peer.run(None, feed), strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_if_takes_either_branch():
    text = """g (float[N, 3] x, bool c) => (float[N, 3] y, float[2] z) {
        y, z = If(c) <
            then_branch = t () => (a, b) { a = Relu(x) b = Constant<value_floats = [1., 2.]>() },
            else_branch = e () => (a, b) { a = Neg(x) b = Constant<value_floats = [4., 5.]>() }>
    }"""
    assert_agrees(text, (floats(2, 3), True), (floats(5, 3), False))


def test_if_on_a_size_may_have_branches_of_different_shapes():
    text = """g (float[2, T] x) => (float[2, U] y) <int64[1] three = {3}> {
        length = Shape<start = 1>(x)
        is_short = Less(length, three)
        y = If(is_short) <
            then_branch = t () => (a) { a = Concat<axis = 1>(x, x) },
            else_branch = e () => (a) { a = Neg(x) }>
    }"""
    assert_agrees(text, *[(floats(2, length),) for length in (5, 2, 3, 1)])


def test_if_on_data_with_branches_of_different_shapes_is_refused():
    text = """g (float[2] x, bool c) => (float[U] y) {
        y = If(c) <
            then_branch = t () => (a) { a = Concat<axis = 0>(x, x) },
            else_branch = e () => (a) { a = Neg(x) }>
    }"""
    with pytest.raises(Unsupported, match="shape that depends on the values"):
        load(model_of(text))


def test_only_the_branch_that_is_taken_checks_its_indices():
    text = """g (float[4] x, int64[2] i, bool c) => (float[2] y) {
        y = If(c) <
            then_branch = t () => (a) { a = Gather(x, i) },
            else_branch = e () => (a) { a = Cast<to = 1>(i) }>
    }"""
    assert_agrees(text, (floats(4), [1, 9], False), (floats(4), [1, -1], True))
    with pytest.raises(IndexError, match="index 9"):
        run(load(model_of(text)), floats(4), [1, 9], True)


def test_a_loop_in_an_untaken_branch_need_not_turn():
    text = """g (float[2] x, int64 n, bool c) => (float[2] y) <int64[1] first = {0}> {
        y = If(c) <
            then_branch = t () => (a) {
                all = Loop(n, "") <body = b (int64 i, bool on) => (bool go, float[2] s) {
                    go = Identity(on) s = Neg(x) }>
                a = ReduceSum<keepdims = 0>(all, first) },
            else_branch = e () => (a) { a = Identity(x) }>
    }"""
    assert_agrees(text, (floats(2), 3, True), (floats(2), 0, False))


GROWING = """y, all = Loop(n, "", x) <
    body = b (int64 i, bool on, float[N, 3] h) => (bool go, float[N, 3] next, float[N, 3] seen) {
        go = Identity(on)
        turn = Cast<to = 1>(i)
        squashed = Tanh(h)
        next = Add(squashed, turn)
        seen = Mul(next, x)
    }>"""
RESULTS = "=> (float[N, 3] y, float[T, N, 3] all)"


def test_loop_with_a_fixed_trip_count():
    text = f"g (float[N, 3] x) {RESULTS} <int64 n = {{500}}> {{ {GROWING} }}"
    assert_agrees(text, (floats(1, 3),), (floats(4, 3),))


def test_loop_with_a_fed_trip_count():
    text = f"g (float[N, 3] x, int64 n) {RESULTS} {{ {GROWING} }}"
    assert_agrees(text, *[(floats(2, 3), turns) for turns in (3, 1, 7)])
    last, stacked = run(load(model_of(text)), floats(2, 3), 0)
    np.testing.assert_array_equal(last, floats(2, 3))
    assert stacked.shape == (0, 2, 3)  # onnxruntime has 0 for the free length too


def test_loop_with_a_symbolic_trip_count():
    text = f"""g (float[N, 3] x) {RESULTS} <int64 zero = {{0}}> {{
        shape = Shape(x) n = Gather(shape, zero) {GROWING} }}"""
    assert_agrees(text, *[(floats(batch, 3),) for batch in (4, 1, 6)])


def doubling(limit):
    return f"""g (float x, float most, bool c) => (float y, float[T] all) <int64 n = {{{limit}}}> {{
        y, all = Loop(n, c, x) <
            body = b (int64 i, bool on, float h) => (bool go, float next, float seen) {{
                next = Add(h, h) go = Less(next, most) seen = Identity(h) }}>
    }}"""


def test_loop_stops_early_or_at_its_limit():
    one = np.float32(1)
    cases = [(one, np.float32(most), True) for most in (20, 1, 1e9)]
    assert_agrees(doubling(10), *cases, (one, one, False))


def test_a_while_loop_needs_no_limit():
    one = np.float32(1)
    assert_agrees(doubling(2**63 - 1), (one, np.float32(1000), True), (one, one, False))


def test_a_loop_that_does_not_end_raises():
    with C.debugging.use_backend("cpu"), pytest.raises(ValueError, match="must end within"):
        run(load(model_of(doubling(2**63 - 1))), np.float32(0), np.float32(1), True)


@pytest.mark.parametrize("test", ["Less", "Greater"])
def test_sizes_that_choose_another_branch_may_ask_other_questions(test):
    text = f"""g (float[N] x) => (float[M] y) <int64 three = {{3}}> {{
        size = Size(x) c = {test}(size, three)
        y = If(c) <then_branch = t () => (float[M] a) {{ k = Cast<to = 9>(x) a = Compress(x, k) }},
            else_branch = e () => (float[N] a) {{ a = Neg(x) }}>
    }}"""
    assert_agrees(text, (np.float32([1, 0]),), (np.float32([1, 0, 2, 0, 3]),))


def test_turns_after_the_last_check_no_indices():
    text = """g (float[4] x, int64 last) => (float y) <int64 n = {9}, bool c = {1}, float z = {0}> {
        y = Loop(n, c, z) <body = b (int64 i, bool on, float sum) => (bool go, float next) {
            term = Gather(x, i) next = Add(sum, term) go = Less(i, last) }>
    }"""
    assert_agrees(text, (floats(4), 3), (floats(4), 0))
    with pytest.raises(IndexError, match="index 4"):
        run(load(model_of(text)), floats(4), 4)


def test_loop_whose_state_grows():
    text = """g (float[N, 2] x) => (float[N, M] y) <int64 n = {3}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[N, K] h) => (bool go, float[N, L] k) {
            go = Identity(on) less = Neg(h) k = Concat<axis = 1>(h, less) }>
    }"""
    assert_agrees(text, (floats(3, 2),))


def nested(outer, inner):
    return f"""g (float[2] x, int64 n, int64 m) => (float[2] y) <int64 three = {{3}}> {{
        y = Loop({outer}, "", x) <
            body = b (int64 i, bool on, float[2] h) => (bool go, float[2] k) {{
            go = Identity(on)
            k = Loop({inner}, "", h) <
                body = c (int64 j, bool p, float[2] u) => (bool q, float[2] v) {{
                q = Identity(p)
                is_below = Less(j, i)
                v = If(is_below) <
                    then_branch = t () => (a) {{ a = Add(u, x) }},
                    else_branch = e () => (a) {{ a = Sin(u) }}>
            }}>
        }}>
    }}"""


@pytest.mark.parametrize("limits", [("n", "three"), ("n", "m"), ("three", "i")], ids=str)
def test_loops_and_branches_nest(limits):
    assert_agrees(nested(*limits), (floats(2), 4, 2), (floats(2), 0, 1), (floats(2), 1, 0))


SCAN = """g (float[N, T, 2] x, float[N, 2] first) => (float[N, 2] y, float[N, 2, T] all) {{
    y, all = Scan(first, x, x) <
        num_scan_inputs = 2, scan_input_axes = [1, -2], scan_input_directions = [0, 1],
        scan_output_axes = [2], scan_output_directions = [{}],
        body = b (float[N, 2] h, float[N, 2] u, float[N, 2] v) => (float[N, 2] k, float[N, 2] s) {{
            m = Mul(h, u) t = Add(m, v) k = Tanh(t) s = Sub(k, u) }}>
}}"""


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_along_any_axis_in_either_direction(direction):
    cases = [(floats(batch, steps, 2), floats(batch, 2)) for batch, steps in ((3, 5), (1, 1))]
    assert_agrees(SCAN.format(direction), *cases)


def test_scan_of_no_steps_keeps_its_state():
    last, stacked = run(load(model_of(SCAN.format(0))), floats(3, 0, 2), floats(3, 2))
    np.testing.assert_array_equal(last, floats(3, 2))
    assert stacked.shape == (3, 2, 0)


def test_a_weight_in_a_loop_gets_the_gradient_of_the_turns_made():
    text = """g (float[1] x, int64 n) => (float[1] y) <float[1] w = {1.5}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[1] h) => (bool go, float[1] k) {
            go = Identity(on) k = Mul(h, w) }>
    }"""
    function = load(model_of(text))
    feed = {"x": np.float32([2]), "n": np.array(4)}
    np.testing.assert_allclose(function.grad(feed, function.parameters), [2 * 4 * 1.5**3])


def test_local_functions_call_each_other_and_pass_on_attributes():
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        h = local.Twice<slope = 0.5>(x) y = local.Twice<slope = 3.0>(h) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Twice <slope> (x) => (y) {
        h = local.Once<a: float = @slope>(x) y = local.Once<a: float = @slope>(h) }
    <domain: "local", opset_import: ["": 18]>
    Once <a> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }"""
    assert_agrees(text, (floats(4, 3),))


def test_arithmetic_on_shapes_keeps_lengths_free():
    text = """g (float[N, T, 6] x) => (float[N, U] y, int64[V] steps)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1},
         int64 from = {0}, int64 by = {2}> {
        batch = Shape<end = 1>(x)
        length = Shape<start = 1, end = 2>(x)
        longer = Add(length, one)
        half = Div(longer, two)
        kept = Slice(x, zero, half, one)
        shape = Concat<axis = 0>(batch, rest)
        y = Reshape(kept, shape)
        size = Size(kept)
        steps = Range(from, size, by)
    }"""
    assert_agrees(text, *[(floats(*sizes, 6),) for sizes in ((2, 5), (3, 8), (1, 1))])


def test_int64_is_exact_through_a_loop():
    text = """g (int64[N] x) => (int64[N] y)
        <int64 n = {5}, int64 k = {3}, int64 m = {1152921504606846883}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, int64[N] h) => (bool go, int64[N] next) {
            go = Identity(on) times = Mul(h, k) plus = Add(times, i) next = Mod(plus, m) }>
    }"""
    assert_agrees(text, ([2**60 + 1, -(2**53) - 1, 7],))
