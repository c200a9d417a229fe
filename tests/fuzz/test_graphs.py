"""A short run of random graphs, and checks that the generator is complete."""

import inspect
import subprocess
import sys

import graphkit as C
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
    command = [sys.executable, "-m", "tests.fuzz", "--count", "50"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for comparison in ("50 graphs", "finite differences", "imported", "kernels of", "onnxruntime"):
        assert comparison in run.stdout
