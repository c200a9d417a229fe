"""Imported network operators against onnxruntime: old opsets, odd options, and free sizes."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import graphkit as C
from graphkit.graph.run.plan import Plan


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


class Case(NamedTuple):
    """A node on a fed `x`, with constants for its other inputs. Letters in `shape` are free."""

    operator: str
    opset: int
    shape: tuple
    constants: tuple
    attributes: dict
    outputs: int

    def file(self):
        names = ["" if x is None else f"c{k}" for k, x in enumerate(self.constants)]
        pairs = zip(names, self.constants, strict=True)
        tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in pairs if name]
        outputs = [f"y{k}" for k in range(self.outputs)]
        node = helper.make_node(self.operator, ["x", *names], outputs, **self.attributes)
        takes = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        gives = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph([node], "case", [takes], gives, tensors)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()

    def load(self):
        return C.onnx.with_mode(C.load_model(self.file()), "file")

    def data(self, sizes):
        """Evenly spaced numbers, so that a small step changes no maximum."""
        shape = [sizes.get(size, size) for size in self.shape]
        values = np.linspace(-1, 1.5, np.prod(shape), dtype=np.float32)
        return np.random.default_rng(0).permutation(values).reshape(shape)


def case(operator, opset, shape, *constants, outputs=1, **attributes):
    return Case(operator, opset, shape, constants, attributes, outputs)


def weights(directions, gates):
    rows = 4 * gates
    return normal(directions, rows, 3), normal(directions, rows, 4), normal(directions, 2 * rows)


def scales(*spatial):
    return np.float32([1, 1, *spatial])


IMAGES, STEPS, THREE_SEQUENCES = ("n", 4, "h", "w"), ("h", "n", 3), ("h", 3, 3)
SIZES = [{"n": 2, "h": 7, "w": 10}, {"n": 1, "h": 10, "w": 9}, {"n": 3, "h": 8, "w": 8}]
FILTERS, LENGTHS, STATE = normal(4, 2, 3, 2), np.int32([5, 0, 7]), normal(2, 3, 4)
STATISTICS = normal(4), normal(4) + 1, normal(4) - 1, normal(4) ** 2 + 0.5
GRID, BOXES = normal(2, 3, 5, 2) * 3, np.float32([[0, 1, 6.5, 5], [-3, 2, 4, 12], [2, 2, 2.3, 3]])
STRIDED, POOL = {"strides": [2, 3], "group": 2}, {"kernel_shape": [3, 2], "strides": [2, 2]}
CEILING = {**POOL, "pads": [1, 0, 1, 1], "ceil_mode": 1}
BOTH_WAYS = {"hidden_size": 4, "direction": "bidirectional"}

CASES = {
    "conv": case(
        "Conv", 9, IMAGES, FILTERS, normal(4), pads=[0, 2, 1, 0], dilations=[2, 1], **STRIDED
    ),
    "conv-same": case("Conv", 11, IMAGES, FILTERS, auto_pad="SAME_LOWER", strides=[2, 2], group=2),
    "transposed": case(
        "ConvTranspose",
        9,
        IMAGES,
        FILTERS,
        normal(4),
        pads=[1, 0, 0, 1],
        output_padding=[1, 2],
        **STRIDED,
    ),
    "transposed-same": case(
        "ConvTranspose", 11, IMAGES, FILTERS, auto_pad="SAME_UPPER", strides=[2, 2]
    ),
    "max-pool": case("MaxPool", 10, IMAGES, outputs=2, storage_order=1, **CEILING),
    "max-pool-dilated": case("MaxPool", 12, IMAGES, dilations=[2, 3], **POOL),
    "max-pool-wide": case("MaxPool", 12, IMAGES, kernel_shape=[8, 2], strides=[2, 2], ceil_mode=1),
    "average-pool": case("AveragePool", 19, IMAGES, count_include_pad=1, **CEILING),
    "average-pool-same": case("AveragePool", 9, IMAGES, auto_pad="SAME_UPPER", **POOL),
    "lp-pool": case("LpPool", 18, IMAGES, p=3, **CEILING),
    "global-pool": case("GlobalLpPool", 9, IMAGES),
    "unpool": case("MaxUnpool", 9, (1, 1, 2, 2), [[[[1, 7], [7, 24]]]], [1, 1, 5, 5], **POOL),
    "shuffle": case("DepthToSpace", 11, IMAGES, blocksize=2, mode="CRD"),
    "col2im": case("Col2Im", 18, ("n", 8, 6), [4, 5], [2, 2], strides=[2, 2], pads=[0, 1, 0, 0]),
    "batch-norm": case("BatchNormalization", 9, IMAGES, *STATISTICS),
    "batch-norm-training": case(
        "BatchNormalization", 15, IMAGES, *STATISTICS, outputs=3, training_mode=1
    ),
    "instance-norm": case("InstanceNormalization", 9, IMAGES, *STATISTICS[:2]),
    "layer-norm": case("LayerNormalization", 17, ("n", "h", 2, 3), normal(2, 3), outputs=3, axis=2),
    "lp-norm": case("LpNormalization", 9, IMAGES, p=1, axis=2),
    "lrn": case("LRN", 9, IMAGES, size=3, alpha=0.5),
    "rnn": case(
        "RNN",
        9,
        STEPS,
        *weights(2, 1),
        activations=["Elu", "ScaledTanh"],
        activation_alpha=[0.5, 0.9],
        activation_beta=[0.7],
        outputs=2,
        **BOTH_WAYS,
    ),
    "gru": case("GRU", 9, THREE_SEQUENCES, *weights(2, 3), LENGTHS, STATE, outputs=2, **BOTH_WAYS),
    "gru-late-reset": case(
        "GRU",
        14,
        STEPS,
        *weights(1, 3),
        hidden_size=4,
        direction="reverse",
        linear_before_reset=1,
        clip=0.4,
        outputs=2,
    ),
    "lstm": case(
        "LSTM",
        9,
        THREE_SEQUENCES,
        *weights(2, 4),
        LENGTHS,
        STATE,
        -STATE,
        normal(2, 12),
        clip=0.6,
        outputs=3,
        **BOTH_WAYS,
    ),
    "lstm-coupled": case("LSTM", 14, STEPS, *weights(1, 4), hidden_size=4, input_forget=1),
    "upsample": case("Upsample", 9, IMAGES, scales(2, 1.5), mode="linear"),
    "resize-10": case("Resize", 10, IMAGES, scales(0.75, 2.5)),
    "resize-inexact": case("Resize", 13, IMAGES, None, scales(0.7, 2.3), mode="linear"),
    "resize-cubic": case(
        "Resize",
        18,
        IMAGES,
        None,
        None,
        [5, 13],
        axes=[2, 3],
        mode="cubic",
        exclude_outside=1,
        coordinate_transformation_mode="align_corners",
    ),
    "resize-antialias": case(
        "Resize", 18, IMAGES, None, scales(0.5, 0.25), mode="linear", antialias=1
    ),
    "grid": case("GridSample", 16, (2, 3, "h", "w"), GRID),
    "grid-cubic": case(
        "GridSample", 20, (2, 3, "h", "w"), GRID, mode="cubic", padding_mode="reflection"
    ),
    "roi-align": case("RoiAlign", 10, IMAGES, BOXES, [0, 0, 0], output_height=2, output_width=3),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def results(model, x):
    values = model.eval({"x": x}, model.outputs)
    return [values[y] for y in model.outputs] if isinstance(values, dict) else [values]


def assert_matches(model, file, x):
    expected = onnxruntime.InferenceSession(file).run(None, {"x": x})
    for got, want in zip(results(model, x), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


@each_case
def test_one_program_matches_onnxruntime_at_all_sizes(case):
    model = case.load()
    with mock.patch.object(Plan, "_lower", autospec=True, side_effect=Plan._lower) as lower:
        for sizes in SIZES:
            assert_matches(model, case.file(), case.data(sizes))
    assert lower.call_count == 1


@each_case
def test_gradients_match_differences_of_onnxruntime(case):
    model, x = case.load(), case.data(SIZES[0])
    session = onnxruntime.InferenceSession(case.file())
    fed = C.input_variable(
        model.arguments[0].shape, needs_gradient=True, dynamic_axes=model.arguments[0].dynamic_axes
    )
    y = model.clone("share", {model.arguments[0]: fed}).outputs[0]
    gradient = C.sin(y).grad({fed: x}, [fed])
    step = np.random.default_rng(1).standard_normal(x.shape, np.float32) * 2e-4
    above, below = [np.sin(np.float64(session.run(["y0"], {"x": x + d})[0])) for d in (step, -step)]
    terms = gradient * step
    assert abs(terms.sum() - (above - below).sum() / 2) < 0.01 * np.linalg.norm(terms)


@pytest.mark.parametrize("name", CASES)
def test_exported_again(name, tmp_path):
    model = CASES[name].load()
    model.save(tmp_path / "again.onnx", format=C.ModelFormat.ONNX)
    with C.debugging.use_backend("reference"):
        for sizes in SIZES:
            assert_matches(model, tmp_path / "again.onnx", CASES[name].data(sizes))


def test_batch_first_layout_transposes_everything():
    constants, x = (*weights(2, 3), LENGTHS), normal(7, 3, 3)
    usual = case("GRU", 14, x.shape, *constants, STATE, outputs=2, **BOTH_WAYS)
    swapped = case(
        "GRU", 14, (3, 7, 3), *constants, STATE.swapaxes(0, 1), outputs=2, layout=1, **BOTH_WAYS
    )
    y, h = onnxruntime.InferenceSession(usual.file()).run(None, {"x": x})
    got = results(swapped.load(), x.swapaxes(0, 1).copy())
    np.testing.assert_allclose(got[0], y.transpose(2, 0, 1, 3), atol=1e-6)
    np.testing.assert_allclose(got[1], h.swapaxes(0, 1), atol=1e-6)


def test_training_dropout_drops_its_share_and_scales_the_rest():
    model = case("Dropout", 13, ("n", 100), np.float32(0.25), True, outputs=2).load()
    x = normal(100, 100)
    (y, mask), (_, next_mask) = results(model, x), results(model, x)
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)
    assert abs(mask.mean() - 0.75) < 0.02
    assert (mask != next_mask).any()


def test_a_wild_grid_reads_nothing_outside_the_image():
    grid = np.float32([[[[1e30, 0], [-3e9, 3e9], [np.nan, 0], [0, 0]]]])
    (y,) = results(case("GridSample", 20, (1, 1, 3, 3), grid).load(), np.ones((1, 1, 3, 3), "f"))
    np.testing.assert_array_equal(y.ravel(), [0, 0, np.nan, 1])


REFUSALS = {
    "filters for 2 channels": case("Conv", 11, IMAGES, FILTERS),
    "one float type": case("Conv", 11, IMAGES, np.float64(FILTERS), group=2),
    "into 3 groups": case("Conv", 11, IMAGES, FILTERS, group=3),
    "not of its kernel_shape": case("Conv", 11, IMAGES, FILTERS, group=2, kernel_shape=[3, 3]),
    "strides of at least 1": case("MaxPool", 12, IMAGES, kernel_shape=[2, 2], strides=[1, -1]),
    "window of 9 on an axis of only 7": case("MaxPool", 12, IMAGES, kernel_shape=[9, 2]),
    "index 24 is out of range": CASES["unpool"]._replace(constants=([[[[1, 7], [7, 24]]]],)),
    r"\[7, 4\] to be equal": case("Col2Im", 18, ("n", 8, 7), [3, 3], [2, 2]),
    "needs an operand of shape": case("LSTM", 14, STEPS, *weights(1, 3), hidden_size=4),
    "index 9 is out of range": case(
        "RNN", 14, THREE_SEQUENCES, *weights(1, 1), np.int32([1, 9, 2])
    ),
    "activation 'Swish'": case("RNN", 14, STEPS, *weights(1, 1), activations=["Swish"]),
    "positive scales": case("Resize", 10, IMAGES, scales(-1, 1)),
    "index 2 is out of range": case("RoiAlign", 16, IMAGES, BOXES, [0, 2, 0]),
    "over 4096 pixels": case("RoiAlign", 16, IMAGES, BOXES * 1e20, [0, 0, 0]),
    "mode 'max'": case("RoiAlign", 16, IMAGES, BOXES, [0, 0, 0], mode="max"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, IndexError), match=message):
        results(REFUSALS[message].load(), REFUSALS[message].data(SIZES[0]))
