"""The kernels compile for a real GPU. That needs NVIDIA's compiler, but no GPU."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cuda import pathfinder

import graphkit as C
from graphkit import backends, ir
from graphkit.backends.cuda.backend import CudaBackend
from graphkit.backends.cuda.kernels import ptx
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.cuda.kernels.source import MATH_FUNCTIONS
from graphkit.backends.cuda.runtime.planning import Actions
from graphkit.backends.interface import Backend
from graphkit.compiler.schedule import build_schedule
from tests.cuda.test_kernels import integer_program

H100 = Chip(threads=256, blocks=8 * 132, has_blas=True)
WORKLOADS = ["ppo_update", "ppo_act", "mlp", "convnet", "lstm", "attention", "group_norm"]
WORKLOADS += ["bilateral_slice", "flow_warp", "wave"]


class Planned(Exception):
    """Carries a program's kernels out of the call that would have run them."""


def kernels_of(program, sizes, chip):
    return set(Actions(build_schedule(program, CudaBackend.target), sizes, chip, ()).kernels())


@pytest.fixture
def planned(monkeypatch):
    """The kernels of the first program that a call runs, with cuBLAS and without."""

    class Planner(Backend):
        def load(self, program, residents):
            self.program = program
            return self

        def for_sizes(self, sizes):
            chips = H100, H100._replace(has_blas=False)
            raise Planned(set().union(*[kernels_of(self.program, sizes, chip) for chip in chips]))

    def plan(call):
        with monkeypatch.context() as patch, pytest.raises(Planned) as raised:
            patch.setattr(backends, "named", lambda name: Planner())
            call()
        return raised.value.args[0]

    return plan


def compiled(kernel):
    code = ptx.compiled(kernel, (9, 0), H100.threads)
    signature = code[code.index(b".entry " + ptx.entry_name(code)) :].split(b")")[0]
    words = len(ptx.array_words(0, 0, 4)) * len(kernel.dtypes) + kernel.number_count
    assert re.findall(rb"\.param \.\w(\d+)", signature) == [b"64"] * words
    return code


def double_arithmetic(code):
    """Moves and conversions remain, since a failed check reports its value as a float64."""
    return set(re.findall(rb"\b(?:add|sub|mul|div|fma|sqrt|rcp|atom|red)\.\S*f64", code))


def spilled_bytes(code, folder):
    (path := folder / "kernel.ptx").write_bytes(code)
    command = [pathfinder.find_nvidia_binary_utility("ptxas"), "-v", "-arch=sm_90", path]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return max(map(int, re.findall(r"(\d+) bytes spill", report)))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_stay_in_float32_and_in_registers(name, planned, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import data
    import graph_workloads

    weights, (batch, _) = data.make(name, 1)
    step, _ = getattr(graph_workloads, name)(C, weights, batch)
    kernels = planned(lambda: step(batch))
    assert kernels
    for kernel in kernels:
        code = compiled(kernel)
        assert not double_arithmetic(code), kernel.source
        assert spilled_bytes(code, tmp_path) == 0, kernel.source


@pytest.mark.parametrize("dtype", [ir.FLOAT32, ir.FLOAT64], ids=str)
def test_every_elementwise_function_compiles(dtype):
    x, y = [ir.Input(slot, (12,), dtype)() for slot in range(2)]
    unary = [name for name in MATH_FUNCTIONS if name not in ("pow", "fmod")] + ["abs", "negative"]
    binary = ["power", "fmod", "divide", "maximum", "minimum", "equal", "less_equal"]
    results = [ir.elementwise(name, x) for name in unary]
    results += [ir.elementwise(name, x, y) for name in binary]
    results += [ir.cast(x, np.dtype(other)) for other in (np.int32, np.uint64, np.float16)]
    (kernel,) = kernels_of(ir.Program((x, y), (*results,)), {}, H100)
    assert b"div.rn.f%d" % (8 * dtype.itemsize) in compiled(kernel)


def test_other_types_and_primitives_compile(planned):
    x, half, double = [C.input_variable(6, dtype) for dtype in ("f4", "f2", "f8")]
    f = C.combine([C.top_k(x, 2), C.random.normal_like(x), half * half, C.pow(double, double)])
    kernels = planned(lambda: f.eval({v: np.zeros((2, 6)) for v in (x, half, double)}))
    for name in ("int8", "uint64"):
        kernels |= kernels_of(integer_program(np.dtype(name)), {}, H100)
    assert any(double_arithmetic(code) for code in list(map(compiled, kernels)))
