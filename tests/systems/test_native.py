"""Where machine code meets the system: threads, the stack and the C library."""

import ctypes
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import graphkit as C
from graphkit import ir, system
from graphkit.backends.codegen.jit import compile_routines
from graphkit.backends.codegen.numbers import Number, llvm_type
from graphkit.backends.cpu.codegen import cache
from graphkit.backends.cpu.codegen.code import HostRoutine
from graphkit.backends.cpu.codegen.halves import CONVERSIONS
from graphkit.backends.cpu.codegen.machine import host
from graphkit.backends.cpu.runtime import driver, threads

README = Path(__file__).parents[2] / "README.md"


@pytest.fixture
def two_threads():
    before = C.get_num_threads()
    C.set_num_threads(2)
    with C.debugging.use_backend("cpu"):
        yield
    C.set_num_threads(before)


def test_the_readme_example_learns_on_two_threads(two_threads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, names = re.search(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL), {}
    exec(example[1], names)
    points = np.random.default_rng(0).normal(size=(20_000, 2)).astype("f")  # enough to be shared
    for model in (names["model"], C.load_model("circle.onnx")):
        assert np.mean(model.eval(points).argmax(1) == (np.hypot(*points.T) >= 1)) > 0.85


def test_a_worker_sleeps_until_there_is_work(two_threads):
    def wait_for_a_sleeper():
        deadline = time.monotonic() + 30
        while not threads._pool[driver.SLEEPERS]:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    y, data = C.tanh(C.input_variable(1000)), np.ones((2000, 1000), "f")
    for _ in range(3):
        y.eval(data)  # it sets the count to 0, and only a worker that woke can raise it again
        wait_for_a_sleeper()
    time.sleep(0.1)
    # A sleep that failed would count again and again.
    assert threads._pool[driver.SLEEPERS] <= len(threads._workers)


def test_ctrl_c_stops_a_loop_in_machine_code(two_threads):
    limit = C.input_variable((), np.float64)
    count = C.while_loop(lambda n: C.less(n, limit), lambda n: n + 1, limit * 0, max_steps=10**11)
    assert count.eval([3]) == 3
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            count.eval([1e10])  # it would take minutes
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - began < 20
    assert count.eval([5]) == 5


class Written(HostRoutine):
    def __init__(self, write, arity):
        super().__init__()
        self.write, self.arity = write, arity


def native(write, arity=1):
    routine = Written(write, arity)
    ((_, code),) = compile_routines([routine], host(), 1)
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (arity + 1))(cache.link(code)(routine.name))


def test_a_frame_of_many_pages():
    """Windows grows a stack page by page, so LLVM calls a function that touches each."""

    def write(code):
        slots = code._entry.alloca(llvm_type(ir.INT64), 20_000)
        address = code.builder.ptrtoint(slots, llvm_type(ir.INT64))
        words = Number(code.builder, address, ir.INT64).pointer(ir.INT64)
        with code.loop(0, 20_000) as position:
            (words + position).store(position * 3)
        code.leave((words + code.parameters[0]).load())

    assert native(write)(777) == 3 * 777


def test_a_function_that_the_system_lacks_is_an_error_and_no_crash():
    with pytest.raises(RuntimeError, match="needs the function graphkit_absent"):
        native(lambda code: code.leave(code.call_c("graphkit_absent", ir.INT64)))


@pytest.mark.skipif(not host().is_x86, reason="others convert float16 without calls")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions_of_float16_round_as_numpy_does(name, monkeypatch):
    source, result = CONVERSIONS[name].source, CONVERSIONS[name].result
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        if source != np.float16:  # every float16, every tie, and the neighbours of both
            exact = np.sort([*values[np.isfinite(values)].tolist(), 2**16])
            ties = (exact[1:] + exact[:-1]) / 2
            values = np.concatenate([values, ties, exact * 1e9, exact * 1e-9], dtype=source)
            values = np.concatenate([values, *[np.nextafter(values, x) for x in (-np.inf, np.inf)]])
        wanted = values.astype(result)

    def write(code):
        start, target, count = code.parameters
        with code.loop(0, count) as position:
            x = (start.pointer(source) + position).load()
            (target.pointer(result) + position).store(code.call_c(f"own{name}", result, x))
        code.leave(0)

    monkeypatch.setitem(CONVERSIONS, f"own{name}", CONVERSIONS[name])  # a name that no system has
    got = np.empty_like(wanted)
    native(write, 3)(values.ctypes.data, got.ctypes.data, len(values))
    is_number = ~np.isnan(wanted)
    assert np.isnan(got[~is_number]).all()
    assert got[is_number].tobytes() == wanted[is_number].tobytes()


def test_cores_and_memory_are_found():
    assert 1 <= system.allowed_cores() <= 4096
    assert 2**28 < system.physical_memory() < 2**48


def test_the_import_needs_no_optional_call():
    script = """
import os
for name in "fork register_at_fork sysconf sched_yield sched_getaffinity".split():
    vars(os).pop(name, None)
import graphkit as C
print(C.parameter(init=3).value, C.get_num_threads() > 0)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"3.0", b"True"]
