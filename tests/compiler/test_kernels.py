import numpy as np
import pytest
from llvmlite import binding
from llvmlite import ir as llvm

import graphkit as C
from graphkit import ir
from graphkit.backends import named
from graphkit.backends.cpu.codegen.code import Code
from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.backends.cpu.kernels.fused import Fused
from graphkit.backends.cpu.kernels.matmul import MatMul
from graphkit.backends.cpu.runtime.driver import Driver, Worker
from graphkit.compiler.nest import Nest
from graphkit.compiler.schedule import build_schedule
from graphkit.compiler.target import Target
from tests.compiler.listings import compared, kinds
from tests.compiler.random_programs import RandomProgram


def run(formula, *arrays):
    inputs = tuple(ir.Input(slot, x.shape, x.dtype)() for slot, x in enumerate(arrays))
    return (
        named("cpu").load(ir.Program(inputs, (formula(*inputs),)), []).for_sizes({})(arrays, ())[0]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "ulps"), [("exp", 2), ("log", 2), ("expm1", 4), ("log1p", 4), ("tanh", 4)]
)
def test_vector_math_stays_within_its_stated_error(name, ulps, dtype, rng):
    limits = np.finfo(dtype)
    any_bits = rng.integers(0, 256, 100_000 * limits.bits // 8, np.uint8).view(dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    ordinary = [rng.uniform(-reach, reach, 50_000) for reach in (1e-3, 2, 30, 800)]
    x = np.concatenate([any_bits, np.concatenate([special, *ordinary]).astype(dtype)])
    got = run(lambda x: ir.elementwise(name, x), x)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        error = np.abs(got - exact) / np.spacing(np.abs(rounded))
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert error[finite].max() <= ulps


@pytest.mark.parametrize("name", ["sin", "cos", "power"])
def test_float32_functions_that_work_in_float64_are_within_an_ulp(name, rng):
    special = [0, -0.0, 1, -1, 2, 3, 0.5, np.inf, -np.inf, np.nan, 2**20, 1e-45, 3e38]
    near_zeros = rng.integers(-(2**19), 2**19, 50_000) * (np.pi / 2)
    ordinary = [rng.uniform(-reach / 4, reach, 50_000) for reach in (1e-3, 4, 30, 2**21)]
    any_bits = rng.integers(0, 256, 200_000, np.uint8).view(np.float32)
    pairs = np.reshape(np.meshgrid(special, special), (2, -1))
    rest = np.concatenate([any_bits, np.concatenate([near_zeros, *ordinary]).astype("f")])
    operands = np.hstack([pairs.astype("f"), [rest, rng.permutation(rest)]])
    operands = operands[: 2 if name == "power" else 1]
    got = run(lambda *xs: ir.elementwise(name, *xs), *operands)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*operands.astype(np.float64))
        rounded = exact.astype(np.float32)
        error = np.abs(got - exact) / np.spacing(np.abs(rounded))
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    assert error[finite].max() <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_matmul_of_every_shape_and_layout(transposed, dtype, rng):
    def oriented(x, flag):
        return ir.transpose_matrix(x) if flag else x

    def product(a, b):
        return ir.matmul(oriented(a, transposed[0]), oriented(b, transposed[1]))

    shapes = [*rng.integers(2, 80, (12, 3)).tolist(), (1, 300, 70), (301, 531, 277), (7, 2000, 9)]
    # Rows that crowd the cache, the longest stretch, and last tiles of one or two rows.
    shapes += [(7, 40, 33), (62, 512, 130), (264, 384, 48), (265, 1024, 140), (50, 385, 16)]
    for number, (m, k, n) in enumerate(shapes):
        stack = (3,) if number % 4 == 0 and m * k * n > 512 else ()
        # Small integers make every order of summation exact.
        a, b = [rng.integers(-4, 5, (*stack, *shape)).astype(dtype) for shape in ((m, k), (k, n))]
        stored = [
            x.swapaxes(-1, -2).copy() if t else x for x, t in zip((a, b), transposed, strict=True)
        ]
        np.testing.assert_array_equal(run(product, *stored), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool])
def test_strided_rows_are_read_whatever_their_step(dtype, rng):
    x = rng.integers(0, 5, 9 * 37).astype(dtype)
    walks = [(0, 2), (1, 3), (0, 5), (44, 8), (8, 9), (100, -2)]

    def rows(x):
        return ir.concatenate([ir.narrow(x, 0, start, 37, step) for start, step in walks], 0)

    wanted = np.concatenate([x[start::step][:37] for start, step in walks])
    np.testing.assert_array_equal(run(rows, x), wanted, strict=True)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_long_float32_sums_keep_their_digits(axes):
    x = np.full((2**21, 3) if 0 in axes else (3, 2**21), 0.1, np.float32)
    got = run(lambda x: ir.reduce_sum(x, axes), x)
    np.testing.assert_allclose(got, x.sum(axes, np.float64, keepdims=True), rtol=1e-5)


def test_a_chain_with_its_reduction_is_one_loop():
    x = C.input_variable((30, 40))
    with C.debugging.profile() as report:
        C.reduce_sum(C.tanh(C.swapaxes(x)[2:]) * 3 + 1, axis=0).eval(np.ones((2, 30, 40), "f"))
    assert len(report.kernels) == 1


def test_kernels_translate_for_arm():
    """`make arm` runs them. Here, LLVM must turn them into NEON code."""
    machine = Machine("aarch64-unknown-linux-gnu", "generic", "+neon")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    programs = [RandomProgram(seed, dtype=ir.FLOAT32).program for seed in range(3)]
    nests = {
        x.work
        for p in programs
        for x in build_schedule(p, Target()).steps
        if isinstance(x.work, Nest)
    }
    module = llvm.Module()
    for routine in [
        Driver(),
        Worker(),
        MatMul(ir.FLOAT32, machine),
        *[Fused(x, machine) for x in nests],
    ]:
        routine.write(Code(module, routine.name, routine.arity, machine))
    target = binding.Target.from_triple(machine.triple).create_target_machine(features="+neon")
    assembly = target.emit_assembly(binding.parse_assembly(str(module)))
    assert "fmla" in assembly
    assert ".4s" in assembly


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
def test_running_sums_are_one_kernel(axis, dtype, rng):
    x = C.input_variable((3, 5, 1029), dtype)
    sums = [C.cumsum(x, axis, exclusive, reverse) for exclusive in (0, 1) for reverse in (0, 1)]
    data = rng.integers(-3, 4, (2, *x.shape)).astype(dtype)
    steps = compared(lambda: list(C.combine(sums).eval(data).values()), tolerance=0)
    assert kinds(steps) <= {"RunningSum", "loops"}
