"""CNTK programs, against the results that CNTK 2.7 gave for them.

A case is a function `case_*(C, rng)` in cases/, where C is the toolkit's module. It returns nested
dicts and lists of arrays, numbers and strings. Its random state is seeded by the CRC of its name.
"""

import functools
import json
import runpy
import zlib
from pathlib import Path

import numpy as np
import pytest

import graphkit as C

HERE = Path(__file__).parent
RTOL, ATOL = 2e-4, 2e-5
CASES = {
    f"{path.stem}.{name.removeprefix('case_')}": case
    for path in sorted(HERE.glob("cases/*.py"))
    for name, case in runpy.run_path(str(path)).items()
    if name.startswith("case_")
}


@functools.cache
def recorded(group):
    return json.loads((HERE / "expected" / f"{group}.json").read_text())


def run_case(label):
    return CASES[label](C, np.random.RandomState(zlib.crc32(label.split(".")[1].encode())))


def assert_matches(got, want, where):
    if isinstance(want, dict) and "$data" in want:
        assert isinstance(got, np.ndarray), where
        array = np.array(want["$data"], want["$dtype"]).reshape(want["$shape"])
        np.testing.assert_allclose(got, array, RTOL, ATOL, err_msg=where, strict=True)
    elif isinstance(want, dict):
        assert set(map(str, got)) == set(want), where
        for key, item in got.items():
            assert_matches(item, want[str(key)], f"{where}.{key}")
    elif isinstance(want, list):
        assert isinstance(got, list | tuple), where
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_matches(*pair, f"{where}[{index}]")
    elif isinstance(want, float):
        np.testing.assert_allclose(got, want, RTOL, ATOL, err_msg=where)
    else:
        assert got == want, where


@pytest.mark.parametrize("label", CASES)
def test_same_result_as_cntk(label, backend):
    group, name = label.split(".")
    assert_matches(run_case(label), recorded(group)[name], "result")
