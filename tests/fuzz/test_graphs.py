"""A short run of random graphs, and checks that the generator is complete."""

import collections
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

import graphkit as C
from tests.fuzz.rounding import ValuesDiffer, assert_within_rounding
from tests.fuzz.rules import RULES

_LEAF = "a leaf, which the workbench makes"
WITHOUT_RULE = {
    "constant": _LEAF,
    "input_variable": _LEAF,
    "parameter": _LEAF,
    "input": "another name for input_variable",
    "sequence.input": "input_variable with a sequence axis",
    "sequence.input_variable": "input_variable with a sequence axis",
    "placeholder": "used by the rules for recurrences and blocks",
    "output_variable": "used by the rule for user_function",
    "BlockFunction": "a decorator for as_block",
    "as_composite": "computes nothing",
    "load_model": "computes nothing",
    "typemap": "computes nothing",
}
#: How many of 50 graphs must pass each comparison. Which are drawn changes with the source.
LEAST_COUNTS = {
    "graphs": 50,
    "kernels": 35,
    "kernels of gradients": 5,
    "finite differences": 3,
    "reverse and forward mode": 3,
    "imported": 30,
    "onnxruntime": 25,
}


def test_every_public_op_has_a_rule_or_a_reason():
    modules = {C.ops: "", C.losses: "", C.metrics: "", C.sequence: "sequence.", C.random: "random."}
    public = {
        prefix + name
        for module, prefix in modules.items()
        for name in getattr(module, "__all__", dir(module))
        if not name.startswith("_") and inspect.isfunction(getattr(module, name))
    }
    assert public - RULES.keys() == WITHOUT_RULE.keys()


def test_random_graphs_agree():
    # In a process of its own, so that the graphs do not depend on which other tests were imported.
    command = [sys.executable, "-m", "tests.fuzz", "--count", "50", "--cuda"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    totals = re.findall(r"(\d+) ([^,]+)", run.stdout.strip().splitlines()[-1])
    counts = collections.Counter({what: int(count) for count, what in totals})
    assert all(counts[what] >= least for what, least in LEAST_COUNTS.items()), run.stdout
    assert counts["imported left open"] + counts["onnxruntime left open"] <= 5, run.stdout


def ones(*shapes, dtype=np.float32):
    return [np.ones(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (ones(3), ones(0)),
        (ones(0), ones(3)),
        (ones((0, 2)), ones((0, 3))),
        (ones(0, dtype=np.float64), ones(0)),
        (ones(3), ones(3, 3)),
        ([np.float32([1, 1.001])], ones(2)),
        ([np.float32([1, np.nan])], ones(2)),
    ],
)
def test_a_wrong_result_is_not_put_down_to_rounding(found, expected):
    with pytest.raises(AssertionError):
        assert_within_rounding("it", found, expected, lambda: expected)


def test_a_length_that_rounding_decides_excuses_no_other_result():
    assert_within_rounding("it", ones(4, 2), ones(3, 2), lambda: ones(4, 2))
    with pytest.raises(ValuesDiffer, match="result 1"):
        assert_within_rounding("it", [*ones(4), np.float32([1, 2])], ones(3, 2), lambda: ones(4, 2))
