"""The operators that CNTK, onnxruntime's optimiser and skl2onnx write, against onnxruntime."""

import numpy as np
import pytest

import graphkit as C
from graphkit import ir
from graphkit.graph.lower import Feed, Lowering
from tests.onnx_files.peers import assert_like_runtime, model_of
from tests.onnx_files.test_control_flow import floats, load, run


@pytest.fixture(autouse=True)
def _reference():
    with C.debugging.use_backend("reference"):
        yield


def operator(body):
    return body.split("=")[1].split("(")[0].split("<")[0].split(".")[-1].strip()


def used(body, constants):
    words = body.translate(str.maketrans("(),", "   ")).split()
    return {name: x for name, x in constants.items() if name in words}


def steps(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


IMAGE_CONSTANTS = {
    "w": floats(3, 3, 1, 1),
    "b": floats(3),
    "row": floats(6),
    "each": 1 + abs(floats(3, 5, 6)),
    "first": [1, -3],
    "last": [3, 99],
    "axes": [2, 3],
}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Affine<alpha = 2.0, beta = -1.0>(x)"),
        (9, "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)"),
        (9, "y = Crop<border = [1, 2, 0, 1]>(x)"),
        (8, "y = Crop<border = [2, 1, 0, 0], scale = [3, 2]>(x)"),
        (7, "y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)"),
        (7, "y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)"),
        (7, "y = ThresholdedRelu<alpha = 0.5>(x)"),
        (7, "y = Scale<scale = 3.0>(x)"),
        (9, "y = DynamicSlice(x, first, last, axes)"),
        (7, "y = MeanVarianceNormalization<across_channels = 0, normalize_variance = 1>(x)"),
        (8, "y = MeanVarianceNormalization<across_channels = 1, normalize_variance = 0>(x)"),
        (7, "y = BatchNormalization<spatial = 0>(x, each, each, each, each)"),
        (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)'),
        (7, "a = Clip<min = 0.0>(x) d = Dropout(a) y = Softmax(d)"),
        (11, "y = LayerNormalization(x, row, row)"),
        (11, "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, row)"),
        (11, "y = com.microsoft.Gelu(x)"),
        (11, "y = com.microsoft.BiasGelu(x, row)"),
        (11, "y = com.microsoft.FastGelu(x, row)"),
        (11, "y = com.microsoft.QuickGelu<alpha = 1.0>(x)"),
        (11, 'y = com.microsoft.FusedConv<activation = "Relu">(x, w, b, x)'),
        (
            11,
            'y = com.microsoft.FusedConv<activation = "Clip", '
            "activation_params = [0.0, 1.0]>(x, w)",
        ),
        (11, "y = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, x)"),
        (11, "y = com.microsoft.FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(x, x)"),
    ],
    ids=lambda x: operator(x) if isinstance(x, str) else None,
)
def test_on_images(opset, body):
    model = model_of("float[N, 3, 5, 6] x", body, "y", used(body, IMAGE_CONSTANTS), opset)
    assert_like_runtime(model, [floats(2, 3, 5, 6)])


def test_scan_of_opset_8():
    body = """y, z = Scan("", s, x) <num_scan_inputs = 1, directions = [1],
        body = b (float[2] a, float[2] u) => (float[2] v, float[2] w) {
            v = Add(a, u) w = Neg(v) }>"""
    model = model_of("float[N, 2] s, float[N, T, 2] x", body, "y, z", opset=8)
    assert_like_runtime(model, [floats(3, 2), floats(3, 4, 2)])


LAYER_CONSTANTS = {
    "g": floats(8),
    "w": floats(8, 24) / 3,
    "b": floats(24),
    "qw": steps(8, 24, dtype=np.int8) - 50,
    "qs": abs(floats(24)) / 100,
    "qz": steps(24, dtype=np.int8) // 20,
    "s": np.float32(0.043),
    "t": np.float32(0.0071),
    "unit": np.float32(1 / 256),
    "z": np.uint8(60),
    "iz": np.int8(2),
    "past": floats(2, 3, 2, 2, 4),
    "cache": floats(3, 2, 2, 4),
    "scores": floats(1, 2, 5, 5),
    "ends": np.int32([5, 2, 3]),
    "spans": np.int32([5, 4, 3, 0, 2, 1]),
    "pairs": (steps(3, 5, 5) > 30).astype(np.int32) | np.eye(5, dtype=np.int32),
}
QUANTIZED = "q = QuantizeLinear(x, s, z)"


@pytest.mark.parametrize(
    "body",
    [
        'y, "", "", more = com.microsoft.SkipLayerNormalization(x, x, g, g, g)',
        'y, "", "", more = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g)',
        'r = Flatten<axis = 2>(x) y = com.microsoft.FusedGemm<activation = "LeakyRelu", '
        "activation_alpha = 0.3, beta = 2.0>(r, w, b)",
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b, mask)",
        "y = com.microsoft.Attention<num_heads = 2, scale = 0.2>(x, w, b, ends)",
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b, spans)",
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b, pairs)",
        "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [6, 6, 12]>(x, w, b)",
        "y = com.microsoft.Attention<num_heads = 2, mask_filter_value = -2.0>(x, w, b, mask)",
        'y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, mask, "", scores)',
        'y, more = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, "", past)',
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, b, mask)",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x)",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, cache, cache)",
        "y, more, v = com.microsoft.MultiHeadAttention<num_heads = 2>"
        '(x, x, x, b, "", "", cache, cache)',
        "y = com.microsoft.DynamicQuantizeMatMul(x, qw, qs, qz, b)",
        f"{QUANTIZED} y = com.microsoft.MatMulIntegerToFloat(q, qw, s, qs, z, qz, b)",
        f"{QUANTIZED} y = com.microsoft.QAttention<num_heads = 2>(q, qw, b, s, t, mask, z, iz)",
        f"{QUANTIZED} r = Flatten<axis = 2>(q) y = com.microsoft.QGemm(r, s, z, qw, qs, qz)",
        f"{QUANTIZED} y = com.microsoft.QLinearAdd(q, s, z, q, t, z, s, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearMul(q, s, z, q, t, z, t, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearSigmoid(q, s, z, t, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearLeakyRelu<alpha = 0.3>(q, s, z, t, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearSoftmax<opset = 13>(q, s, z, unit, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearGlobalAveragePool<channels_last = 1>(q, s, z, t, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearAveragePool<kernel_shape = [3]>(q, s, z, t, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearConcat<axis = 2>(s, z, q, s, z, q, t, z)",
    ],
    ids=lambda body: operator(body[body.index("y") if body[0] == "y" else body.index(" y =") :]),
)
def test_layers_of_a_transformer(body):
    outputs = "y, more" if "more" in body else "y"
    inputs, arrays = "float[N, T, 8] x", [floats(3, 5, 8)]
    if "mask" in body.replace("mask_", ""):
        inputs += ", int32[N, T] mask"
        arrays.append(np.int32(np.arange(5) < np.array([[5], [1], [3]])))
    assert_like_runtime(model_of(inputs, body, outputs, used(body, LAYER_CONSTANTS)), arrays)


def test_fused_attention_stays_whole_and_trains(backend):
    body = """e, n = com.microsoft.EmbedLayerNormalization(
            ids, mask, words, places, kinds, g, g, mask)
        y = com.microsoft.Attention<num_heads = 2>(e, w, b, n)"""
    tables = {"words": floats(100, 8), "places": floats(9, 8), "kinds": floats(2, 8)}
    model = model_of(
        "int32[N, T] ids, int32[N, T] mask", body, "y", tables | used(body, LAYER_CONSTANTS)
    )
    arrays = steps(2, 4, dtype=np.int32), np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])
    function = assert_like_runtime(model, arrays)
    nodes = ir.toposort([Lowering(Feed(function.arguments)).tensor(function.output).node])
    assert any(isinstance(node.op, ir.Attention) for node in nodes)
    loss = C.reduce_mean(C.square(function))
    trainer = C.Trainer(None, loss, C.sgd(function.parameters, 0.01))
    feed = dict(zip(function.signature, arrays, strict=True))
    before = loss.eval(feed).mean()
    trainer.train_minibatch(feed)
    assert loss.eval(feed).mean() < before


def test_a_sequence_that_is_all_padding_sees_all_keys():
    body = "y = com.microsoft.Attention<num_heads = 2>(x, w, b, mask)"
    function = load(
        model_of("float[N, T, 8] x, int32[N, T] mask", body, "y", used(body, LAYER_CONSTANTS))
    )
    none, every = [run(function, floats(1, 3, 8), np.full((1, 3), k, np.int32)) for k in (0, 1)]
    np.testing.assert_array_equal(none, every)


WEIGHTS = "coefficients = [1.0, 0.0, 2.0, -1.0, 0.5, 0.0], intercepts = [0.1, 0.2]"


@pytest.mark.parametrize(
    "body",
    [
        "y = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0], scale = [2.0, 1.0, 0.5]>(x)",
        *[f'y = ai.onnx.ml.Normalizer<norm = "{norm}">(x)' for norm in ("MAX", "L1", "L2")],
        "y = ai.onnx.ml.Binarizer<threshold = 0.5>(x)",
        "r = Sqrt(x) y = ai.onnx.ml.Imputer<imputed_value_floats = [7.0], "
        "replaced_value_float = nan>(r)",
        "y = ai.onnx.ml.Imputer<imputed_value_floats = [7.0, 8.0, 9.0]>(x)",
        "y = ai.onnx.ml.ArrayFeatureExtractor(x, columns)",
        "y = ai.onnx.ml.FeatureVectorizer<inputdimensions = [3, 3]>(x, x)",
        "y = ai.onnx.ml.OneHotEncoder<cats_int64s = [2, 0]>(x)",
        "y = ai.onnx.ml.LabelEncoder<keys_floats = [0.0, 2.0], values_int64s = [5, 6]>(x)",
        f"y = ai.onnx.ml.LinearRegressor<{WEIGHTS}, targets = 2>(x)",
        *[
            f"y, more = ai.onnx.ml.LinearClassifier<{WEIGHTS}, classlabels_ints = [4, 9], "
            f'post_transform = "{x}">(x)'
            for x in ("NONE", "LOGISTIC", "SOFTMAX")
        ],
        "y, more = ai.onnx.ml.LinearClassifier<coefficients = [1.0, -1.0, 0.5], "
        "intercepts = [0.1], classlabels_ints = [4, 9]>(x)",
    ],
    ids=operator,
)
def test_classical_operators(body):
    outputs = "y, more" if "more" in body else "y"
    model = model_of("float[N, 3] x", body, outputs, used(body, {"columns": [2, 0]}))
    assert_like_runtime(model, [np.float32([[0, 0, 0], [2, -3, 0.5], [-1, 2, -4], [-1, -2, -3]])])


def test_zip_map_leaves_the_matrix():
    body = "y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 3]>(x)"
    (y,) = run(load(model_of("float[N, 2] x", body)), floats(3, 2))
    np.testing.assert_array_equal(y, floats(3, 2))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('y, p = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a"]>(x)', "strings"),
        ("y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, w, b)", "do_rotary"),
        ("y = com.microsoft.Attention<num_heads = 3>(x, w, b)", "Attention"),
        ('y = com.microsoft.FusedGemm<activation = "Exp">(w, w)', "Exp|FusedGemm"),
        ("y = com.microsoft.NoSuchOperator(x)", "not implemented"),
    ],
)
def test_refusals(body, problem):
    with pytest.raises(ValueError, match=problem):
        load(model_of("float[N, 2, 8] x", body, "y", used(body, LAYER_CONSTANTS)))


def test_multinomial_draws_by_the_softmax(backend):
    body = "y = Multinomial<sample_size = 20000, seed = 1.0>(x)"
    function = load(model_of("float[N, 3] x", body, opset=9))
    chances = np.float32([[0.2, 0.5, 0.3], [0, 0.9, 0.1]])
    with np.errstate(divide="ignore"):
        (first,), (second,) = [run(function, np.log(chances) + 50) for _ in range(2)]
    assert first.dtype == np.int32 and (first != second).any() and (first[1] > 0).all()
    np.testing.assert_allclose([np.bincount(x) / 20000 for x in first], chances, atol=0.015)


def test_short_time_transform():
    constants = {"step": 3, "window": floats(8)}
    model = model_of("float[N, T, 1] x", "y = STFT(x, step, window)", "y", constants)
    assert_like_runtime(model, [floats(2, 21, 1)], [floats(1, 8, 1)])


@pytest.mark.parametrize(("is_inner", "shape"), [(1, (2, 1, 4)), (0, (1, 3, 4))])
def test_bias_softmax(is_inner, shape):
    """onnxruntime has it only on GPUs."""
    body = f"y = com.microsoft.BiasSoftmax<axis = 2, is_inner_broadcast = {is_inner}>(x, b)"
    (y,) = run(
        load(model_of("float[2, 3, 4] x", body, "y", {"b": floats(*shape)})), floats(2, 3, 4)
    )
    grown = np.exp(floats(2, 3, 4) + floats(*shape))
    np.testing.assert_allclose(y, grown / grown.sum(2, keepdims=True), 1e-5)


def test_an_embedding_of_8_bits():
    body = """y, n = com.microsoft.QEmbedLayerNormalization(
        ids, "", words, words, "", g, g, "", t, s, "", t, t, z, z, "", z, z)"""
    constants = used(body, LAYER_CONSTANTS) | {"words": steps(100, 8), "g": steps(8)}
    assert_like_runtime(
        model_of("int32[N, T] ids", body, "y", constants), [steps(2, 3, dtype="i4")]
    )
