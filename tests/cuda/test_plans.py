"""What is planned for an H100, and its PTX. That needs NVIDIA's assembler, but no GPU."""

import importlib
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda import pathfinder

import graphkit as C
from graphkit import backends, ir
from graphkit.backends.codegen.jit import compile_routines
from graphkit.backends.cuda.backend import CudaBackend
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.cuda.kernels.machine import machine_for
from graphkit.backends.cuda.libraries.blas import Gemm
from graphkit.backends.cuda.libraries.dnn_attention import Attend
from graphkit.backends.cuda.planning.starts import Start
from graphkit.ir.sizes import evaluate
from tests.cuda.test_kernels import integer_program

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKLOADS = ["ppo_update", "ppo_act", "mlp", "convnet", "lstm", "attention", "group_norm"]
WORKLOADS += ["bilateral_slice", "flow_warp", "wave"]
L = C.layers


class Planned(Exception):
    """Carries a plan out of the call that would have run it."""


class Planner(CudaBackend):
    def allocate(self, size, placement):
        raise Planned(placement)


H100 = Planner(None, Chip(132, frozenset(["cuBLAS"])))


@pytest.fixture
def planned(monkeypatch):
    """The plan of the first program that a call runs."""

    def plan(call, *arguments):
        with monkeypatch.context() as patch, pytest.raises(Planned) as raised:
            patch.setattr(backends, "chosen", H100)
            call(*arguments)
        return raised.value.args[0]

    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.syspath_prepend(BENCHMARKS / "models")
    return plan


def assembled(plan, folder, capability=(9, 0)):
    """The PTX, which the assembler takes without spilling a register."""
    entries, machine = {x.name: x for x in plan.stream.entries()}, machine_for(capability)
    bundles = [code for _, code in compile_routines([*entries.values()], machine, 2)]
    for code in bundles:
        (path := folder / "kernels.ptx").write_bytes(code)
        command = [
            pathfinder.find_nvidia_binary_utility("ptxas"),
            "-v",
            f"-arch={machine.cpu}",
            path,
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}
    return b"".join(bundles).decode()


def double_arithmetic(ptx):
    """Moves and conversions remain, since a failed check reports its value as a float64."""
    return set(re.findall(r"\b(?:add|sub|mul|div|fma|sqrt|rcp|atom|red)\.\S*f64", ptx))


def model_step(name, is_large):
    batch, formula, optimiser = getattr(importlib.import_module("models"), name)(
        np.random.default_rng(0), is_large
    )
    toolkit = importlib.import_module("toolkits").Graphkit("cpu", set())
    return toolkit.trainer(formula, batch, optimiser), batch


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_stay_in_float32_and_in_registers(name, planned, tmp_path):
    weights, (batch, _) = importlib.import_module("data").make(name, 1)
    step, _ = getattr(importlib.import_module("graph_workloads"), name)(C, weights, batch)
    assert not double_arithmetic(assembled(planned(step, batch), tmp_path))


def test_a_transformer_takes_few_launches_and_stores_no_scores(planned, tmp_path):
    plan = planned(*model_step("gpt", is_large=True))
    assert plan.stream.length() < 500
    shapes = [x.shape for step in plan.schedule.steps for x in step.writes]
    assert max([evaluate(n, plan.sizes) for n in shape].count(512) for shape in shapes) == 1
    ptx = assembled(plan, tmp_path)
    assert not double_arithmetic(ptx) and "red.global.add.v4.f32" in ptx


@pytest.mark.parametrize("capability", [(9, 0), (7, 5), (12, 0)], ids=str)
def test_convolutions_assemble_for_old_and_new_gpus(capability, planned, tmp_path):
    x = C.input_variable((16, 64, 64))
    layers = [L.Convolution2D(3, 128, pad=True), L.BatchNormalization(map_rank=1), C.relu]
    loss = C.reduce_sum(C.gather(L.Sequential(layers)(x), [3, 5, 3]))
    plan = planned(loss.grad, np.zeros((8, *x.shape), "f"), [*loss.parameters])
    assert ".entry" in assembled(plan, tmp_path, capability)


def test_products_in_bfloat16_read_it(planned, tmp_path, request):
    x = C.input_variable(512)
    loss = C.reduce_sum_square(L.For(range(2), lambda: L.Dense(512, C.relu))(x))
    request.addfinalizer(lambda: C.set_precision("float32"))
    C.set_precision("bfloat16")
    trainer = C.Trainer(None, loss, C.sgd(loss.parameters, 0.1))
    plan = planned(trainer.train_minibatch, np.zeros((512, 512), "f"))
    operands = [x for call in plan.stream.items if isinstance(call, Gemm) for x in call.buffers[:2]]
    # Each of two inputs, two weights and two gradients is rounded once.
    assert [x.dtype for x in operands] == [ir.BFLOAT16] * 10 and len(set(operands)) == 6
    assembled(plan, tmp_path)


@pytest.mark.parametrize(("batch", "calls"), [(2**15 - 1, 1), (2**15, 0)])
def test_cudnn_gets_no_more_heads_than_its_grid_holds(batch, calls, planned, monkeypatch, request):
    graph = SimpleNamespace(get_workspace_size=lambda: 0)
    chip = Chip(132, frozenset(["cuDNN's attention"]), lambda problem: graph)
    monkeypatch.setitem(globals(), "H100", Planner(None, chip))
    request.addfinalizer(lambda: C.set_precision("float32"))
    C.set_precision("bfloat16")
    x = C.input_variable((32, 16))
    y = C.scaled_dot_product_attention(x, x, x, num_heads=2)
    items = planned(y.eval, np.zeros((batch, *x.shape), "f")).stream.items
    assert sum(isinstance(item, Attend) for item in items) == calls


def test_a_stream_takes_16_bytes_at_a_time_with_32_bit_offsets(planned, tmp_path):
    x, bias = C.input_variable((100, 768)), C.parameter(768)
    ptx = assembled(planned(C.relu(x + bias).eval, np.zeros((8, *x.shape), "f")), tmp_path)
    accesses = re.findall(r"\b(?:ld|st)\.global\.(?:nc\.)?(\S+)", ptx)
    assert (
        len([x for x in accesses if re.fullmatch(r"v4\..32|v2\..64", x)]) == len(accesses) - 1 == 3
    )
    assert not re.search(r"(div|rem)\..64", ptx)


def test_a_row_is_read_once(planned, tmp_path):
    x = C.input_variable(768)
    plan = planned(C.softmax(L.LayerNormalization()(x)).eval, np.zeros((4096, 768), "f"))
    ptx = assembled(plan, tmp_path)
    assert plan.stream.length() == 1 and "shfl.sync" in ptx
    assert len(re.findall(r"ld\.global\.(?:nc\.)?v", ptx)) == 3 * 768 // (
        32 * 4
    )  # scale and bias too


def test_small_loops_and_branches_stay_on_the_device(planned, tmp_path):
    x = C.input_variable(8)
    grown = C.while_loop(lambda h: C.reduce_sum(h) < 9, lambda h: h * 2, x, max_steps=10_000)
    plan = planned(C.cond(x[0] > 1, C.sqrt, C.square, grown).eval, np.ones((32, 8), "f"))
    assert all(isinstance(x, Start) for x in plan.stream.items) and plan.stream.can_be_captured()
    assembled(plan, tmp_path)


def test_blocks_take_their_own_samples_through_a_loop(planned):
    x, w = C.input_variable(32), C.parameter((32, 32))
    last, _ = C.scan(lambda h, _: (C.tanh(C.times(h, w)), None), x, length=1000)
    stream = planned(last.eval, np.ones((4096, 32), "f")).stream
    assert stream.length() <= 3 and max(x.blocks for x in stream.items) >= 132


def plan_of(program):
    with pytest.raises(Planned) as raised:
        H100.load(program, []).for_sizes({})((), ())
    return raised.value.args[0]


@pytest.mark.parametrize("dtype", [ir.FLOAT32, ir.FLOAT64], ids=str)
def test_every_elementwise_function_assembles(dtype, tmp_path):
    x, y = [ir.Input(slot, (7,), dtype)() for slot in range(2)]
    unary = (
        "floor sqrt exp expm1 log log1p tanh sin cos tan sinh cosh asin acos atan asinh atanh abs"
    )
    binary = "power fmod divide maximum minimum equal less_equal"
    results = [ir.elementwise(name, x) for name in unary.split()]
    results += [ir.elementwise(name, x, y) for name in binary.split()]
    results += [ir.cast(x, np.dtype(other)) for other in (np.int32, np.uint64, np.float16)]
    ptx = assembled(plan_of(ir.Program((x, y), (*results,))), tmp_path)
    assert f"div.rn.f{8 * dtype.itemsize}" in ptx and ".extern" not in ptx


def test_other_types_and_primitives_assemble(planned, tmp_path):
    x, half, double = [C.input_variable(6, dtype) for dtype in ("f4", "f2", "f8")]
    f = C.combine([C.top_k(x, 2), C.random.normal_like(x), half * half, C.reduce_max(double)])
    plans = [planned(f.eval, {v: np.zeros((2, 6)) for v in (x, half, double)})]
    plans += [plan_of(integer_program(np.dtype(name))) for name in ("int8", "uint64")]
    assert all(".extern" not in assembled(plan, tmp_path) for plan in plans)
