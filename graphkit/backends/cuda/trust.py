"""Before a library is first used on a GPU, it is checked against graphkit's own kernels."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.interface import Backend
from graphkit.ir import FLOAT32, Node, Program, Window
from graphkit.ir.precision import with_precision


def _products() -> Program:
    left, right = ir.Input(0, (3, 40, 24), FLOAT32)(), ir.Input(1, (3, 24, 56), FLOAT32)()
    return _with_gradients(ir.matmul, left, right)


def _layer(has_relu: bool) -> Program:
    """One row is NaN, which must survive."""
    x, weights, bias = [
        ir.Input(k, n, FLOAT32)() for k, n in enumerate([(48, 24), (24, 56), (56,)])
    ]
    y = ir.matmul(ir.select(ir.positions(x.shape, 0, ir.INT64) > 0, x, math.nan), weights) + bias
    return Program((x, weights, bias), (ir.maximum(y, 0) if has_relu else y,))


def _convolutions() -> Program:
    images, filters = ir.Input(0, (2, 16, 9, 12), FLOAT32)(), ir.Input(1, (24, 8, 3, 2), FLOAT32)()
    windows = Window(5, 2, 3, 1, 1, 1), Window(10, 1, 2, 2)
    return _with_gradients(ir.Convolution(windows, 2), images, filters)


def _attention() -> Program:
    operands = [ir.Input(slot, (3, 2, 96, 64), FLOAT32)() for slot in range(3)]
    limits = ir.positions((96, 1), 0, ir.INT64) + 1
    return _with_gradients(lambda *x: ir.Attention()(*x, limits), *operands)


def _with_gradients(op: Callable[..., Node], *operands: Node) -> Program:
    result = op(*operands)
    seed = ir.Input(len(operands), *result.type)()
    return Program((*operands, seed), (result, *ir.gradients([result], operands, [seed])))


#: Each library's programs, with their tolerances. TF32 in place of float32 would exceed the first.
_PROBES: dict[str, list[tuple[Callable[[], Program], str, float]]] = {
    "cuBLAS": [(_products, x, 1e-5) for x in ("float32", "tf32", "bfloat16")],
    "cuBLASLt's bias": [(lambda: _layer(False), x, 1e-5) for x in ("float32", "tf32", "bfloat16")],
    "cuBLASLt's ReLU": [(lambda: _layer(True), "float32", 1e-5)],
    "cuDNN": [(_convolutions, x, 1e-5) for x in ("float32", "tf32")],
    "cuDNN's attention": [(_attention, "bfloat16", 2e-2)],
}


def _results(backend: Backend, program: Program) -> list[np.ndarray]:
    draw: Any = np.random.default_rng(0).standard_normal
    return backend.load(program, []).for_sizes({})([draw(*x.type) for x in program.inputs], ())


def trusted(chip: Chip, backend_for: Callable[[Chip], Backend]) -> Chip:
    """The chip, less any library that fails or gives other numbers."""
    for name in sorted(chip.libraries):
        choices = frozenset[str](), chip.libraries & {name, "cuBLAS"}
        own, other = [backend_for(chip._replace(libraries=x)) for x in choices]
        try:
            for probe, precision, tolerance in _PROBES[name]:
                program = with_precision(probe(), precision)
                for found, want in zip(
                    _results(other, program), _results(own, program), strict=True
                ):
                    if not np.allclose(found, want, 0, tolerance * np.nanmax(np.abs(want)), True):
                        raise RuntimeError("its numbers differ from graphkit's own.")
        except RuntimeError as error:
            if name != "cuBLASLt's ReLU":  # which promises nothing about NaN
                warnings.warn(
                    f"graphkit will not use {name}, so it is slower: {error}", stacklevel=2
                )
            chip = chip._replace(libraries=chip.libraries - {name})
    return chip
