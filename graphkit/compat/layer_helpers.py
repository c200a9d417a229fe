"""Internal: the underscored helpers of `cntk.layers`, with which libraries write layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.compat.internal import _as_tuple
from graphkit.graph.function import Function
from graphkit.graph.nodes import Constant
from graphkit.initializer import Initializer, initializer_with_rank
from graphkit.layers.blocks import require_applicable

__all__ = [
    "_INFERRED",
    "_as_tuple",
    "_get_initial_state_or_default",
    "_initializer_for",
    "_inject_name",
    "_pad_to_shape",
    "_sanitize_function",
    "_santize_step_function",
    "_window",
]

_INFERRED = (InferredDimension,)


def _initializer_for(init: Any, rank_params: Mapping[str, int] | None = None) -> Any:
    if init is None:
        raise ValueError("init must be a number, an array or an initializer, not None.")
    is_drawn = isinstance(init, Initializer)
    return initializer_with_rank(init, **rank_params or {}) if is_drawn else init


def _get_initial_state_or_default(initial_state: Any) -> Any:
    if initial_state is None:
        return Constant(0)
    return Constant(initial_state, (1,)) if np.isscalar(initial_state) else initial_state


def _inject_name(f: Function, name: str) -> Function:
    """`f` under a name that stays when it is applied, if it has one output."""
    if not name:
        return f
    named = ops.alias(f, name) if len(f.outputs) == 1 else ops.combine(f, name=name)
    named._signature, named._start = f._signature, f._start
    return named


def _sanitize_function(f: Any) -> Function:
    require_applicable(f, "the step function")
    return f if isinstance(f, Function) else Function(f)


_santize_step_function = _sanitize_function  # CNTK's spelling


def _pad_to_shape(filter_shape: Any, param: Any, what: str) -> tuple[Any, ...]:
    entries, count = _as_tuple(param), len(filter_shape)
    if len(entries) not in (1, count):
        raise ValueError(f"{what} needs one entry, or one for each of {count} axes, not {param}.")
    return entries * count if len(entries) == 1 else entries


def _window(
    x: Any, axis: int, begin: int, end: int, step: int, stride: int, initial_state: Any = None
) -> Function:
    """The steps at the offsets in `range(begin, end, step)`, joined along a static axis."""
    if stride != 1:
        raise ValueError(f"a window along a sequence needs a stride of 1, not {stride}.")
    shifted = [ops.sequence.delay(x, initial_state, -k) for k in range(begin, end, step)]
    return ops.splice(*shifted, axis=axis)
