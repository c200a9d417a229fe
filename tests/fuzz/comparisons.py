"""The comparisons that every random graph goes through."""

import collections
import contextlib
import os
import warnings
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import graphkit as C
from graphkit import ir
from graphkit.backends import reference
from graphkit.backends.buffer import Buffer
from graphkit.backends.cpu.backend import CpuBackend
from graphkit.backends.interface import Backend, Executable
from graphkit.backends.runtime import Compiled
from graphkit.debugging.instruments import switched
from graphkit.graph.nodes.node import sources_of
from graphkit.graph.run.feeding import Feeder
from graphkit.onnx.writing.export import _REFUSED, Export
from tests.fuzz.graphs import build
from tests.fuzz.rounding import ValuesDiffer, assert_within_rounding, distance

_STEP = 2.0**-22


def check(recipe):
    """Raise if anything disagrees. Returns a count of the comparisons that the graph allowed."""
    g, outputs = build(recipe)
    done = collections.Counter()
    if not outputs:
        return {"refused for an empty axis": 1}
    function = C.combine(outputs)
    with C.debugging.use_backend("reference"):
        try:
            evaluate(function, g.feed)
        except (ValueError, IndexError):
            if g.mood != "empty":
                raise
            return {"refused for an empty axis": 1}
        done.update(compare_backends(g, function))
        done.update(compare_derivatives(g, function))
        done.update(compare_export(g, function))
    return done


def evaluate(function, feed, is_training=False):
    """An array for each output. Sequences are padded with zeros."""
    outputs, data = function.outputs, {x: feed[x] for x in function.arguments}
    values = function._with_dense_results().forward(
        data, outputs, outputs if is_training else None
    )[1]
    return [_padded(x, values[x]) for x in outputs]


def _padded(x, data):
    return np.asarray(C.Value.create(x, data).asarray() if x.has_sequence_axis() else data)


def _total(values, weights):
    terms = [C.reduce_sum(x * w, C.Axis.all_axes()) for x, w in zip(values, weights, strict=True)]
    return C.sum([C.reshape(term, ()) for term in terms])


def _variables(g, function):
    return [x for x in g.moving if x in set(function.inputs)]


# ---- Kernels against NumPy


class BothBackends(Backend):
    """Compares all that a program gives and overwrites, on equal random numbers."""

    def load(self, program, residents):
        return _Compared(program, residents)


class _Compared(Executable):
    def __init__(self, program, residents):
        super().__init__(program, residents)
        copies, guarded_copies = [[Buffer(x.read()) for x in residents] for _ in range(2)]
        self.plain = reference.ReferenceBackend().load(program, copies)
        self.compiled = Compiled(CpuBackend(), program, residents)
        for copy, buffer in zip(guarded_copies, residents, strict=True):
            copy.settle(buffer.order)  # the order in memory can decide that of a sum
        self.guarded = Compiled(CpuBackend(is_guarded=True), program, guarded_copies)
        self.on_gpu = None
        if os.environ.get("FUZZ_CUDA"):
            from tests.cuda.installing import emulated_backend

            self.on_gpu = emulated_backend().load(program, [Buffer(x.read()) for x in residents])

    def for_sizes(self, sizes):
        def run(fed, callbacks):
            before = [x.read().copy() for x in self.residents]

            def afresh(loaded):
                for buffer, value in zip(loaded.residents, before, strict=True):
                    buffer.edit()[...] = value
                results = loaded.for_sizes(sizes)(fed, callbacks)
                return [*results, *[x.read().copy() for x in loaded.residents]]

            def expected():
                return afresh(self.plain)

            apart, found = afresh(self.guarded), afresh(self.compiled)
            for x, y in zip(found, apart, strict=True):
                assert np.array_equal(x, y, equal_nan=True), "sharing memory changes a result"
            assert_within_rounding("kernels", found, expected(), expected)
            if self.on_gpu:
                # cuDNN multiplies no padding, so it has fewer NaN than the reference.
                gpu, is_finite = self.on_gpu.backend.gpu, all(np.isfinite(x).all() for x in found)
                libraries = gpu.handles.names if is_finite else gpu.handles.names - {"cuDNN"}
                gpu.chip = gpu.chip._replace(libraries=libraries)
                assert_within_rounding("CUDA kernels", afresh(self.on_gpu), expected(), expected)
            return found[: len(self.program.outputs)]

        return run


def compare_backends(g, function):
    variables = _variables(g, function)
    with switched(backend=BothBackends()):
        if not variables or g.chance(0.6):
            evaluate(function, g.feed)
            return ["kernels"]
        total = _total(function.outputs, function.outputs)
        total.grad({x: g.feed[x] for x in total.arguments}, variables, function.outputs)
        return ["kernels", "kernels of gradients"]


# ---- Forward mode against finite differences, and reverse mode against forward mode


@contextlib.contextmanager
def _moved(feed, directions, step):
    """The data after a step along the inputs `directions`. Parameters move in place."""
    feed, values = dict(feed), {x: x.value for x in directions if x.is_parameter}
    for x, direction in directions.items():
        if x.is_parameter:
            x.value = np.asarray(values[x] + step * feed[direction])
        elif x.has_sequence_axis():
            feed[x] = [a + step * b for a, b in zip(feed[x], feed[direction], strict=True)]
        else:
            feed[x] = np.asarray(feed[x] + step * feed[direction])
    yield feed
    for x, value in values.items():
        x.value = value


def compare_derivatives(g, function):
    variables, ys = _variables(g, function), list(function.outputs)
    if g.mood != "smooth" or g.dtype != np.float64 or not variables:
        return []
    is_training, directions = g.chance(), {}
    for x in variables:
        shape = np.shape(
            x.value if x.is_parameter else g.feed[x][0] if x.dynamic_axes else g.feed[x]
        )
        directions[x] = g.given(shape[x.has_sequence_axis() :], x.dynamic_axes, g.numbers, x.shape)
    tangents = C.jvp(ys, variables, list(directions.values()))
    weights = [C.cos(y) for y in ys]
    forward = _total(tangents, weights)
    reverse = _total(C.gradients(ys, variables, weights), directions.values())
    derivatives = C.combine([forward, reverse, *tangents])
    forward, reverse, *slopes = evaluate(derivatives, g.feed, is_training)

    def at(step):
        with _moved(g.feed, directions, step) as feed:
            return evaluate(function, feed, is_training)

    def differences(low, high, width):
        return [(y - x) / width for x, y in zip(low, high, strict=True)]

    below, here, above = at(-_STEP), at(0), at(_STEP)
    if not all(np.isfinite(x).all() for x in here):
        return []
    if len({tuple(x.shape for x in values) for values in (below, here, above)}) > 1:
        return []
    # The derivative lies between the differences to either side, even next to a kink or a jump.
    sides = map(distance, differences(below, here, _STEP), differences(here, above, _STEP))
    assert_within_rounding(
        "finite differences",
        slopes,
        differences(below, above, 2 * _STEP),
        lambda: differences(at(-_STEP), at(_STEP), 2 * _STEP),
        least=1.0,
        slack=[side + 1e-7 * (1 + np.abs(x)) for side, x in zip(sides, slopes, strict=True)],
    )
    assert_within_rounding(
        "reverse and forward mode",
        [reverse - forward],
        [np.zeros(())],
        lambda: [np.subtract(*evaluate(derivatives, g.feed, is_training)[:2])],
    )
    return ["finite differences", "reverse and forward mode"]


# ---- The exported file in onnxruntime, and imported again


def _is_up_to_runtime(data, op, operands, result):
    """Whether this step meets one of the limits that docs/onnx.md gives for onnxruntime."""

    def has(*operators):
        return any(name.encode() in data for name in operators)

    if isinstance(op, ir.TopIndices) or getattr(op, "combine", "") in ("maximum", "minimum"):
        is_infinite = has("Softmax") and np.isinf(result).any()
        is_lowest = has("MaxPool") and np.isneginf(result).any()
        return np.isnan(operands[0]).any() or is_infinite or is_lowest
    if isinstance(op, ir.View) and has("MaxPool"):  # a window of 1 reduces nothing
        return np.isnan(result).any()
    if isinstance(op, (ir.MatMul, ir.TensorProduct)):  # it chooses which zeros it multiplies by
        return has("ConvTranspose") and np.isnan(result).any()
    if op == ir.Elementwise("multiply"):
        is_gate = has("LSTM", "GRU") and np.isnan(result).any()
        return is_gate or (has("BatchNormalization") and np.isinf(result).any())
    return False


def _is_left_open(data, function, feed, by_runtime):
    """Whether a NaN or an infinity gets to where the file need not do as graphkit does."""
    exact, met = reference._apply, []
    is_sparse = any(x.is_sparse for x in function.arguments)

    def apply(op, node, operands, *others):
        result = exact(op, node, operands, *others)
        if isinstance(op, ir.Gather) and is_sparse:  # the file multiplies by the zeros
            met.append(not np.isfinite(operands[0]).all())
        met.append(by_runtime and _is_up_to_runtime(data, op, operands, result))
        return result

    with mock.patch.object(reference, "_apply", apply):
        evaluate(function, feed)
    return any(met)


def compare_export(g, function):
    nodes = [x.producer for x in ir.postorder(function.outputs, sources_of) if x.producer]
    if any(node.op_name in _REFUSED for node in nodes):
        return []
    with warnings.catch_warnings(record=True) as lacks_kernels:
        warnings.simplefilter("always")
        has_bitwise = any(node.op_name.startswith("Bitwise") for node in nodes)
        export = Export(function, max(g.choose(17, 18, 21), 18 if has_bitwise else 17))
    model = export.model()
    onnx.checker.check_model(model, full_check=True)
    data, expected = model.SerializeToString(), evaluate(function, g.feed)

    def compare(what, found):
        found = [
            y[:, : wanted.shape[1]] if x.has_sequence_axis() else y
            for x, y, wanted in zip(function.outputs, found, expected, strict=False)
        ]
        try:
            assert_within_rounding(what, found, expected, lambda: evaluate(function, g.feed), 1.0)
        except ValuesDiffer:
            if _is_left_open(data, function, g.feed, what == "onnxruntime"):
                return f"{what} left open"
            raise
        return what if any(x.size for x in expected) else f"{what} without elements"

    imported = C.Function.load(data, format=C.ModelFormat.ONNX)
    given = [g.feed[x] for x in export.fed]
    again = evaluate(imported, dict(zip(imported.signature, given, strict=True)))
    if export.is_random:
        return []
    done = [compare("imported", again)]
    if lacks_kernels:
        return done
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    arrays = Feeder(export.fed, keeps_sparse=False).arrays(given)[0]
    feed = {x.name: y for x, y in zip(model.graph.input, arrays, strict=True)}
    session = onnxruntime.InferenceSession(data, options)
    try:
        found = session.run(None, feed)
    except Exception as error:
        if g.batch == 0 and "Invalid dim0_offset of 0" in str(error):  # a stated limit
            return [*done, "onnxruntime refused a Scan along an empty batch"]
        raise
    return [*done, compare("onnxruntime", found)]
