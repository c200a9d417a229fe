"""Values in nested tuples, lists and dicts, such as the state of a loop or a model's weights.

The values are the *leaves*. None holds no leaf, and a list of plain numbers is one leaf: an array.
"""

from collections.abc import Callable
from typing import Any

from graphkit.graph import structures
from graphkit.graph.nodes import as_variable, is_symbolic
from graphkit.ops import combine

__all__ = ["evaluate", "leaves", "map"]


def leaves(structure: Any) -> list[Any]:
    """All values of a structure, in order.

    >>> C.nested.leaves({"a": (1, 2), "b": None, "c": 3})
    [1, 2, 3]
    """
    return structures.leaves(structure)


def map(function: Callable[..., Any], structure: Any, *others: Any) -> Any:
    """The structure with `function` applied to each leaf, and to the same leaf of the `others`.

    >>> C.nested.map(lambda x, y: x + y, {"a": (1, 2)}, {"a": (10, 20)})
    {'a': (11, 22)}
    """
    columns = [structures.leaves_like(structure, x, "a later structure") for x in others]
    rows = zip(leaves(structure), *columns, strict=True)
    return structures.rebuilt(structure, [function(*row) for row in rows])


def evaluate(structure: Any, arguments: Any = None, device: Any = None) -> Any:
    """The structure with an array for each function in it. One program computes them all.

    Each call prepares that program again. To run it often, keep `C.combine(leaves(structure))`.

    >>> x = C.input_variable(())
    >>> C.nested.evaluate({"twice": 2 * x, "square": x * x}, [3])
    {'twice': array([6.], dtype=float32), 'square': array([9.], dtype=float32)}
    """
    outputs = [as_variable(leaf) for leaf in leaves(structure) if is_symbolic(leaf)]
    found = combine(outputs).forward(arguments, device=device)[1] if outputs else {}
    return map(lambda leaf: found[as_variable(leaf)] if is_symbolic(leaf) else leaf, structure)
