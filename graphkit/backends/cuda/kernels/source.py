"""Kernels as numba-cuda source, and the scalar formulas that they are made of.

numba widens whatever it can: `x * 0.5` would be float64. So every value is wrapped in its type.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from graphkit.ir import BOOL, INT64, Size
from graphkit.ir.primitives.elementwise import HASH_ROUNDS, HASH_STEP
from graphkit.ir.sizes import evaluate, symbol

#: The functions of `math` that a source may call.
MATH_FUNCTIONS = (
    *("floor", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "pow", "fmod"),
    *("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "atanh"),
)


class Kernel(NamedTuple):
    """A function called `kernel`. It takes a flat array of each of `dtypes`, then int64 numbers."""

    source: str
    dtypes: tuple[np.dtype, ...]
    number_count: int

    def function(self, cuda: Any, functions: Any = math) -> Any:
        """The Python function, for numba to compile or to simulate."""
        names = {name: getattr(functions, name) for name in MATH_FUNCTIONS}
        names |= {"cuda": cuda, "np": np, "math": math, "__name__": "graphkit"}
        exec(self.source, names)  # it holds no text of the user's
        return names["kernel"]


class Source:
    """A kernel being written. The values of `symbols` are its last arguments."""

    def __init__(
        self, arrays: dict[str, np.dtype], numbers: Sequence[str], symbols: Sequence[str]
    ) -> None:
        self._renamed = {name: symbol(f"size{k}") for k, name in enumerate(symbols)}
        self._arrays, self._numbers = arrays, [*numbers, *map(str, self._renamed.values())]
        self._lines, self._depth = [f"def kernel({', '.join([*arrays, *self._numbers])}):"], 1

    def add(self, *lines: str) -> None:
        """Append statements."""
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Within it, statements are indented under `head`."""
        self.add(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def size(self, size: Size) -> str:
        """An integer expression."""
        return f"({evaluate(size, self._renamed)})"

    def split(self, number: str, digits: Sequence[tuple[str, Size]]) -> None:
        """Name the digits of `number` in a mixed radix, lowest first."""
        for place, (name, radix) in enumerate(digits):
            if place == len(digits) - 1:
                return self.add(f"{name} = {number}")
            # Unsigned, since Python's rounding of negative quotients costs instructions.
            self.add(f"above = np.int64(np.uint64({number}) // np.uint64({self.size(radix)}))")
            self.add(f"{name} = {number} - above * {self.size(radix)}", "rest = above")
            number = "rest"

    def kernel(self) -> Kernel:
        """The finished kernel."""
        return Kernel("\n".join(self._lines), (*self._arrays.values(),), len(self._numbers))


def element(array: str, position: str) -> str:
    """An element of an array. With a signed index, numba would test for negative ones."""
    return f"{array}[np.uint64({position})]"


def type_name(dtype: np.dtype) -> str:
    """How a source names a dtype."""
    return "np.bool_" if dtype == BOOL else f"np.{dtype.name}"


def constant(value: float, dtype: np.dtype) -> str:
    """A number of a type."""
    text = repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return f"{type_name(dtype)}({text})"


def cast(x: str, source: np.dtype, target: np.dtype) -> str:
    """A conversion. NVVM may do anything with a float that does not fit, so none reaches it."""
    if target == BOOL:
        return f"np.bool_({x} != {constant(0, source)})"
    if source.kind == "f" and target.kind != "f":
        wide, low = (target, 0) if target == np.uint64 else (INT64, -(2.0**63))
        fits = f"{constant(low, source)} <= {x} < {constant(low + 2.0**64, source)}"
        x = f"{type_name(wide)}({x}) if {fits} else {constant(0, wide)}"
    return f"{type_name(target)}({x})"


_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"and": "&", "or": "|", "xor": "^"},
    **{"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="},
}
_FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"{name}({{0}})" for name in (*MATH_FUNCTIONS, "abs")},
    "power": "pow({0}, {1})",
    "fmod": "fmod({0}, {1})",
    "copy": "{0}",
    "negative": "-{0}",
    "not": "~{0}",
    "select": "{1} if {0} else {2}",
    # NaN wins on either side.
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "quotient": "{T}(0) if {1} == 0 else {T}({T}({0} // {1}) + {T}({inexact} and {opposite}))",
    "shift_left": "{T}({0} << {1}) if 0 <= {1} < {bits} else {T}(0)",
    "shift_right": "{T}({0} >> {1}) if 0 <= {1} < {bits} else {T}(-1 if {0} < 0 else 0)",
}


def formula(function: str, operands: Sequence[str], dtype: np.dtype) -> str:
    """An elementwise function of the IR, whose result has `dtype`."""
    if function == "hash_to_unit":
        return _hash_to_unit(*operands)
    x, y, name = operands[0], operands[-1], type_name(dtype)
    terms = {"inexact": f"{x} % {y} != 0", "opposite": f"({x} < 0) != ({y} < 0)"}
    return (
        f"{name}({_FORMULAS[function].format(*operands, T=name, bits=8 * dtype.itemsize, **terms)})"
    )


def _hash_to_unit(key: str, counter: str) -> str:
    bits = f"np.uint64({key}) + (np.uint64({counter}) + np.uint64(1)) * np.uint64({HASH_STEP})"
    for shift, multiplier in HASH_ROUNDS:  # the compiler computes the repeated text once
        bits = f"(({bits}) ^ (({bits}) >> np.uint64({shift}))) * np.uint64({multiplier})"
    return f"(np.float64(({bits}) >> np.uint64(12)) + 0.5) * {2.0**-52}"
