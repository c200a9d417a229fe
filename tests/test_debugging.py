import numpy as np
import pytest

import graphkit as C


def test_profile_times_each_kernel_and_changes_no_result(rng):
    x = C.input_variable(8, name="never; in code")
    model = C.layers.Dense(4, activation=C.tanh)(x)
    data = rng.normal(size=(5, 8)).astype("f")
    wanted = model.eval(data)
    with C.debugging.profile() as report:
        for _ in range(3):
            np.testing.assert_array_equal(model.eval(data), wanted)
    model.eval(data)
    assert [(kernel.summary, kernel.calls) for kernel in report.kernels] == [
        ("matmul [batch, 8] @ [8, 4]", 3),
        ("loops [batch, 4]: tanh, add", 3),
    ]
    assert all(kernel.seconds > 0 for kernel in report.kernels)
    assert "tanh, add" in str(report)
    assert "for i0 < batch, i1 < 4:" in report.listing()
    assert "out0[4*i0 + i1] = v3" in report.listing()
    assert "never" not in report.listing()


def test_the_listing_shows_lookups_and_scatters():
    table, index = C.parameter(6), C.input_variable(3)
    with C.debugging.profile() as report:
        C.square(C.gather(table, index)).grad(np.zeros((2, 3)), [table])
    assert "index(v0, bound=6)" in report.listing()
    assert "out0[v1] += " in report.listing()


def test_the_reference_backend_compiles_nothing():
    before = C.debugging.compiled_kernel_count()
    with C.debugging.use_backend("reference"):
        C.sinh(C.input_variable((3, 11, 13))).eval(np.zeros((1, 3, 11, 13)))
    assert C.debugging.compiled_kernel_count() == before


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'cpu', 'reference'"):
        C.debugging.use_backend("tpu")
