"""NVIDIA's libraries are used where they can be, and only if they give the right numbers."""

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.cuda import devices, trust
from graphkit.backends.cuda.libraries import dnn_attention
from graphkit.backends.cuda.trust import trusted
from tests.cuda import simulated_libraries
from tests.cuda.test_kernels import assert_like_reference

ALL = {"cuBLAS", "cuBLASLt's bias", "cuBLASLt's ReLU", "cuDNN", "cuDNN's attention"}


@pytest.fixture
def checking(simulator, monkeypatch):
    monkeypatch.setattr(trust, "trusted", trusted)


def test_all_are_checked_and_used(checking, simulator):
    assert devices.backend(0).gpu.chip.libraries == ALL
    for name in ("Forward", "BackwardData", "BackwardFilter"):
        assert simulator.calls[f"cudnnConvolution{name}"] == 2
    assert simulator.calls["cublasGemmStridedBatchedEx"] == 9
    assert simulator.calls["cublasLtMatmul"] == 4
    assert simulator.calls["cuDNN's attention"] == 2


def test_one_that_rounds_is_left_out(checking, simulator, monkeypatch):
    monkeypatch.setattr(
        simulated_libraries.Dnn,
        "cudnnSetConvolutionMathType",
        lambda self, descriptor, _: setattr(self.descriptors[descriptor], "allows_tf32", True),
    )
    with pytest.warns(UserWarning, match="will not use cuDNN"):
        assert devices.backend(0).gpu.chip.libraries == ALL - {"cuDNN"}


@pytest.mark.parametrize(("taps", "stride", "calls"), [(3, 1, 1), (2, 1, 0), (3, 3, 0)])
def test_uneven_padding_and_refusals_go_to_own_kernels(taps, stride, calls, simulator, rng):
    y = C.layers.Convolution2D(taps, 8, pad=True, strides=stride)(C.input_variable((4, 7, 7)))
    data = rng.normal(size=(2, 4, 7, 7)).astype("f")
    np.testing.assert_allclose(y.eval(data, device=C.gpu(0)), y.eval(data), atol=1e-5)
    assert simulator.calls["cudnnConvolutionForward"] == calls


@pytest.mark.parametrize("name", ["tf32", "bfloat16"])
@pytest.mark.parametrize("kind", ["product", "small product", "convolution"])
def test_mixed_precision_means_the_same_as_on_the_cpu(
    name, kind, gpu_with_either_product, rng, request
):
    gpu, x = gpu_with_either_product, C.input_variable((8, 9, 8), needs_gradient=True)
    width = 2 if kind == "small product" else 64
    y = (C.layers.Convolution2D(3, 16) if kind == "convolution" else C.layers.Dense(width))(x)
    # The seeds are given, so that no sum's last bit decides which way an operand is rounded.
    slopes = C.gradients(y * rng.normal(size=y.shape).astype("f"), [x, y.W])
    f, data = C.combine([y, *slopes]), rng.normal(size=(4, *x.shape)).astype("f")
    exact = f.eval(data)[y.output]
    request.addfinalizer(lambda: C.set_precision("float32"))
    C.set_precision(name)
    assert_like_reference(gpu, lambda device: f.eval(data, device=device), is_long_sum=True)
    assert np.abs(f.eval(data, device=gpu)[y.output] - exact).max() > 1e-4
    if devices.backend(0).gpu.chip.libraries and not request.config.option.gpu:
        used = request.getfixturevalue("simulator").calls["tensor cores"]
        assert bool(used) == (kind != "small product")


@pytest.mark.parametrize(
    ("width", "keys", "causal", "calls"),
    [
        (16, 40, True, 2),
        (16, 33, False, 2),
        (16, 33, True, 0),
        (24, 40, True, 0),
        (24, 9, False, 0),
    ],
)
def test_attention_in_bfloat16(width, keys, causal, calls, simulator, rng, request):
    operands = [C.input_variable((n, 2 * width), needs_gradient=True) for n in (40, keys, keys)]
    y = C.scaled_dot_product_attention(*operands, num_heads=2, causal=causal)
    f = C.combine([y, *C.gradients(y * rng.normal(size=y.shape).astype("f"), operands)])
    feed = {x: rng.normal(size=(2, *x.shape)).astype("f") for x in operands}
    request.addfinalizer(lambda: C.set_precision("float32"))
    C.set_precision("bfloat16")
    # Its results are rounded to bfloat16 too.
    assert_like_reference(C.gpu(0), lambda x: f.eval(feed, device=x), 2**-8, is_long_sum=True)
    assert simulator.calls["cuDNN's attention"] == calls


@pytest.mark.parametrize("is_back", [False, True])
def test_the_real_frontend_takes_the_graph(is_back, request):
    cudnn = pytest.importorskip("cudnn", reason="it comes with the cuda extra")
    problem = dnn_attention.Problem(96, 512, 512, 64, True, is_back)
    graph = dnn_attention.graph_of(cudnn, problem, sm_version=90)
    if request.config.option.gpu:
        graph.validate()
    assert isinstance(graph, cudnn.pygraph)


def test_a_relu_that_loses_nan_is_left_out(checking, monkeypatch):
    monkeypatch.setattr(simulated_libraries.BlasLt, "relu", np.fmax)
    assert devices.backend(0).gpu.chip.libraries == ALL - {"cuBLASLt's ReLU"}


@pytest.mark.parametrize(
    ("width", "activation", "is_shown", "calls"),
    [
        (32, C.relu, False, 1),
        (32, C.alias, False, 1),
        (32, C.tanh, False, 0),
        (32, C.relu, True, 0),
        (30, C.relu, False, 0),
        (20, C.relu, False, 0),
    ],
)
@pytest.mark.parametrize("multiply", [C.times, lambda x, w: C.times(x, C.swapaxes(w))])
def test_epilogues(width, activation, is_shown, calls, multiply, simulator, rng):
    x, shape = C.input_variable(48), (48, width) if multiply is C.times else (width, 48)
    product = multiply(x, C.parameter(shape, C.normal(1)))
    y = activation(product + C.parameter(width, C.normal(1)))
    f, data = C.combine([y, product] if is_shown else [y]), rng.normal(size=(64, 48)).astype("f")
    assert_like_reference(C.gpu(0), lambda device: f.eval(data, device=device))
    assert simulator.calls["cublasLtMatmul"] == calls
