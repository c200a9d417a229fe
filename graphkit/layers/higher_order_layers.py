"""Layers that are made of other layers."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from graphkit import ops
from graphkit.graph.function import Function
from graphkit.graph.nodes import flatten_outputs
from graphkit.layers.blocks import require_applicable

__all__ = ["For", "ResNetBlock", "Sequential", "SequentialClique"]


def _layer(function: Callable[[Any], Any], name: str) -> Function:
    """The traced function. It is not a block, so the names inside it stay within reach."""

    def named(x: Any) -> Any:
        result = function(x)
        if not name:
            return result
        outputs = flatten_outputs([result])
        return ops.alias(result, name) if len(outputs) == 1 else ops.combine(outputs, name=name)

    return Function(named)


def _applied(layer: Any, x: Any) -> Any:
    """The result of a layer, a list in series or a tuple in parallel, on the outputs of `x`."""
    inputs = flatten_outputs([x])
    if isinstance(layer, list):
        for part in layer:
            x = _applied(part, x)
        return x
    if isinstance(layer, tuple):
        inputs = inputs * len(layer) if len(inputs) == 1 else inputs
        if len(inputs) != len(layer):
            raise TypeError(f"a tuple of {len(layer)} layers cannot take {len(inputs)} values.")
        pairs = zip(layer, inputs, strict=True)
        return ops.combine([y if part is None else _applied(part, y) for part, y in pairs])
    require_applicable(layer, "an entry of Sequential")
    result = layer(*inputs) if len(inputs) > 1 else layer(x)
    return ops.combine(result) if isinstance(result, tuple) else result


def Sequential(layers: Any, name: str = "") -> Any:
    """A list of layers or functions, each applied to the results of the one before.

    The layers in a tuple run side by side: all on one value, or each on its own. Among them, None
    passes its value on.

    >>> network = C.layers.Sequential([C.layers.Dense(8), C.relu, C.layers.Dense(2)])
    >>> network(C.input_variable(5)).shape
    (2,)
    """
    if callable(name):
        raise TypeError("Sequential takes its layers in one list: Sequential([first, second]).")
    if callable(layers) and not name:
        return layers
    return _layer(lambda x: _applied(layers, x), name)


def For(what_range: Iterable[Any], constructor: Callable[..., Any], name: str = "") -> Function:
    """`Sequential` over one `constructor(i)` for each `i`, or `constructor()` if it takes none."""
    if isinstance(constructor, Function) or not callable(constructor):
        raise ValueError("For needs a Python function that makes a layer, as `lambda: Dense(8)`.")
    takes_item = bool(inspect.signature(constructor).parameters)
    return Sequential([constructor(i) if takes_item else constructor() for i in what_range], name)


def ResNetBlock(f: Callable[[Any], Any], name: str = "") -> Function:
    """`f(x) + x`."""
    return _layer(lambda x: f(x) + x, name)


def SequentialClique(functions: Iterable[Callable[[Any], Any]], name: str = "") -> Function:
    """Layers in series, each of which takes the sum of the input and all earlier results."""

    def clique(x: Any) -> Any:
        result = x
        for function in functions:
            result = function(x)
            x = x + result
        return result

    return _layer(clique, name)
