"""Before a library is first used on a GPU, it is checked against graphkit's own kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.interface import Backend
from graphkit.ir import FLOAT32, Node, Program, Window

#: TF32 in place of float32 would differ by a hundred times as much.
_TOLERANCE = 1e-5


def _products() -> Program:
    left, right = ir.Input(0, (3, 40, 24), FLOAT32)(), ir.Input(1, (3, 24, 56), FLOAT32)()
    return _with_gradients(ir.matmul, left, right)


def _convolutions() -> Program:
    images, filters = ir.Input(0, (2, 16, 9, 12), FLOAT32)(), ir.Input(1, (24, 8, 3, 2), FLOAT32)()
    windows = Window(5, 2, 3, 1, 1, 1), Window(10, 1, 2, 2)
    return _with_gradients(ir.Convolution(windows, 2), images, filters)


def _with_gradients(op: Callable[..., Node], *operands: Node) -> Program:
    result = op(*operands)
    seed = ir.Input(2, *result.type)()
    return Program((*operands, seed), (result, *ir.gradients([result], operands, [seed])))


_PROBES = {"cuBLAS": _products, "cuDNN": _convolutions}


def _results(backend: Backend, program: Program) -> list[np.ndarray]:
    draw: Any = np.random.default_rng(0).standard_normal
    return backend.load(program, []).for_sizes({})([draw(*x.type) for x in program.inputs], ())


def trusted(chip: Chip, backend_for: Callable[[Chip], Backend]) -> Chip:
    """The chip, less any library that fails or gives other numbers."""
    for name in sorted(chip.libraries):
        own, other = [backend_for(chip._replace(libraries=frozenset(x))) for x in ([], [name])]
        wanted = _results(own, program := _PROBES[name]())
        try:
            for found, want in zip(_results(other, program), wanted, strict=True):
                if not np.abs(found - want).max() <= _TOLERANCE * np.abs(want).max():
                    raise RuntimeError("its numbers differ from those of graphkit's own kernels.")
        except RuntimeError as error:
            warnings.warn(f"graphkit will not use {name}, so it is slower: {error}", stacklevel=2)
            chip = chip._replace(libraries=chip.libraries - {name})
    return chip
