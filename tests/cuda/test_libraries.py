"""NVIDIA's libraries are used where they can be, and only if they give the right numbers."""

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.cuda import devices, trust
from graphkit.backends.cuda.trust import trusted
from tests.cuda import simulated_libraries


@pytest.fixture
def checking(simulator, monkeypatch):
    monkeypatch.setattr(trust, "trusted", trusted)


def test_both_are_checked_and_used(checking, simulator):
    assert devices.backend(0).gpu.chip.libraries == {"cuBLAS", "cuDNN"}
    for name in ("Forward", "BackwardData", "BackwardFilter"):
        assert simulator.calls[f"cudnnConvolution{name}"] == 1
    assert simulator.calls["cublasGemmStridedBatchedEx"] == 3
    assert not simulator.calls["tensor cores"]


def test_one_that_rounds_is_left_out(checking, simulator, monkeypatch):
    monkeypatch.setattr(
        simulated_libraries.Dnn,
        "cudnnSetConvolutionMathType",
        lambda self, descriptor, _: setattr(self.descriptors[descriptor], "allows_tf32", True),
    )
    with pytest.warns(UserWarning, match="will not use cuDNN"):
        assert devices.backend(0).gpu.chip.libraries == {"cuBLAS"}


@pytest.mark.parametrize(("taps", "stride", "calls"), [(3, 1, 1), (2, 1, 0), (3, 3, 0)])
def test_uneven_padding_and_refusals_go_to_own_kernels(taps, stride, calls, simulator, rng):
    y = C.layers.Convolution2D(taps, 8, pad=True, strides=stride)(C.input_variable((4, 7, 7)))
    data = rng.normal(size=(2, 4, 7, 7)).astype("f")
    np.testing.assert_allclose(y.eval(data, device=C.gpu(0)), y.eval(data), atol=1e-5)
    assert simulator.calls["cudnnConvolutionForward"] == calls
