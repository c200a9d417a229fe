"""Run all of ONNX's node tests, and count those that pass, are refused, and are wrong."""

import argparse
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import graphkit as C
import graphkit.onnx.backend as onnx_backend
from graphkit.onnx.reading.call import Unsupported


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making them divides by zero on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def unpacked(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [*map(unpacked, value)] if isinstance(value, (list, tuple)) else value


def assert_same(got, want, case):
    if isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, case)
    elif want is None:
        assert got is None
    elif want.dtype.itemsize == 1:  # NumPy has no arithmetic for the narrow types
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got.astype("f"), want.astype("f"), strict=True)
    else:
        # The cases state one tolerance for all types. ONNX's runner has its own for bfloat16.
        rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(got, want, rtol, case.atol, strict=True)


def check(case):
    prepared = onnx_backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_same(list(prepared.run(unpacked(inputs))), unpacked(outputs), case)


def outcomes(cases, backend):
    """The names of those that pass, and the errors of the refused and of the wrong by name."""
    passed, refused, wrong = [], {}, {}
    with C.debugging.use_backend(backend):
        for case in cases:
            try:
                check(case)
                passed.append(case.name)
            except Unsupported as error:
                refused[case.name] = error
            except Exception as error:
                wrong[case.name] = error
    return passed, refused, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda", "reference"])
    parser.add_argument("--refused", action="store_true", help="list those too, with the reasons")
    options = parser.parse_args()
    passed, refused, wrong = outcomes(cases := all_cases(), options.backend)
    for name, error in (refused | wrong if options.refused else wrong).items():
        print(f"{name} is {'wrong' if name in wrong else 'refused'}:", *str(error).split())
    print(
        f"{len(passed)} of {len(cases)} pass, {len(refused)} are refused, {len(wrong)} are wrong."
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
