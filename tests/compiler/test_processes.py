"""The kernel cache and the thread pool, as separate processes meet them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.codegen import assembler, jit
from graphkit.backends.cpu.codegen.machine import host
from graphkit.backends.cpu.kernels.matmul import MatMul
from graphkit.backends.cpu.runtime.driver import Driver
from tests.systems.marks import posix_only

SCRIPT = """
import hashlib, json, os, sys
import numpy as np
import graphkit as C

rng = np.random.default_rng(0)
x, index = C.input_variable(300, needs_gradient=True), C.input_variable(50)
w = C.parameter(init=rng.normal(size=(300, 200)).astype("f"))
loss = C.reduce_sum(C.tanh(C.times(x, w))) + C.reduce_l2(C.gather(w, index))
data = {x: rng.normal(size=(400, 300)), index: rng.integers(300, size=(400, 50))}

def digest():
    return hashlib.sha256(loss.grad(data, [w]).tobytes()).hexdigest()

first = digest()
if "fork" in sys.argv:
    for _ in range(5):
        if (child := os.fork()) == 0:
            os._exit(digest() != first)
        assert os.waitpid(child, 0)[1] == 0
compiled = C.debugging.compiled_kernel_count()
print(json.dumps({"digest": first, "compiled": compiled}))
"""


def run_script(*arguments, **settings):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, *arguments]
    environment = os.environ | {"GRAPHKIT_BACKEND": "cpu"} | settings
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=120)
    return json.loads(done.stdout)


def test_a_warm_cache_needs_no_compiler_and_a_damaged_one_heals(tmp_path):
    cold, warm = [run_script(GRAPHKIT_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert cold["compiled"] > 0
    assert warm == {"digest": cold["digest"], "compiled": 0}
    for file in tmp_path.glob("*/*"):
        if file.stat().st_size > 100:
            file.write_bytes(file.read_bytes()[:-50])
    assert run_script(GRAPHKIT_CACHE_DIR=str(tmp_path)) == cold
    assert run_script(GRAPHKIT_CACHE_DIR=str(tmp_path)) == warm


@pytest.mark.parametrize("python", [sys.executable, "/no/such/python", "an-application"])
def test_other_processes_compile_the_same_code_if_they_can(python, monkeypatch):
    routines = [MatMul(np.dtype(name), host()) for name in "fd"] + [Driver()]
    monkeypatch.setattr(jit, "_BUNDLE_LINES", 1)
    alone = {x.name: code for (x,), code in jit.compile_routines(routines, host(), 1)}
    compiled_here, object_code = [], assembler.object_code
    monkeypatch.setattr(
        assembler, "object_code", lambda *x: compiled_here.append(x) or object_code(*x)
    )
    can_share = python == sys.executable
    monkeypatch.setattr(sys, "executable", python)
    assert {x.name: code for (x,), code in jit.compile_routines(routines, host(), 2)} == alone
    assert len(compiled_here) == (1 if can_share else 3)


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert run_script(GRAPHKIT_CACHE_DIR=str(tmp_path / "file"))["digest"] == run_script()["digest"]


def test_results_do_not_depend_on_the_thread_count():
    digests = {run_script(GRAPHKIT_NUM_THREADS=count)["digest"] for count in ("1", "2", "5")}
    assert len(digests) == 1


@posix_only("fork")
def test_a_forked_child_computes_the_same():
    assert run_script("fork", GRAPHKIT_NUM_THREADS="3")["digest"] == run_script()["digest"]


def test_threads_share_a_function(rng):
    x = C.input_variable(256)
    f = C.reduce_sum(C.layers.Dense(256, activation=C.tanh)(x))
    batches = [rng.normal(size=(size, 256)).astype("f") for size in (1, 9, 200, 300)] * 20
    wanted = [f.eval(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(f.eval, batches), wanted, strict=True):
            np.testing.assert_array_equal(got, want)


def test_the_first_bad_index_is_reported_from_any_chunk():
    table, index = C.constant(np.arange(10.0)), C.input_variable(1000, np.float64)
    positions = np.zeros((500, 1000))
    positions[300, 7], positions[499, 999] = 12, -11
    with pytest.raises(IndexError, match=r"index 12 .* length 10"):
        C.gather(table, index).eval(positions)


DEEP = """
import json, sys
import numpy as np
import graphkit as C
from graphkit.backends import schedules

built, build = [], schedules.build_schedule
schedules.build_schedule = lambda *arguments: built.append(1) or build(*arguments)
x = C.input_variable((16, 8))
h = C.layers.For(range(60), lambda: C.layers.Dense(8, C.tanh, input_rank=1))(x)
h = C.cumsum(C.scaled_dot_product_attention(h, h, h)) * int(sys.argv[1])
slope = float(sys.argv[2])
_, steps = C.scan(lambda total, row: (C.leaky_relu(total + row, slope),) * 2, np.zeros(8), h)
found = C.reduce_sum(steps).grad(np.ones((1, 16, 8), "f"), h.parameters)
print(json.dumps([len(built), sum(float(x.sum()) for x in found.values())]))
"""


def test_a_large_program_is_scheduled_once_and_never_mistaken_for_another(tmp_path):
    def run(*numbers):
        command = [sys.executable, "-c", DEEP, *map(str, numbers)]
        environment = os.environ | {"GRAPHKIT_BACKEND": "cpu", "GRAPHKIT_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.check_output(command, env=environment))

    built, total = run(-1, 0.1)
    assert built == 1 and run(-1, 0.1) == [0, total]
    built, other = run(-1, 0.2)
    assert built == 1 and other != total
