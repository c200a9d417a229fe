"""The types that users declare for the arguments of a Python function."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from graphkit.axis import Axis
from graphkit.graph.nodes.variables import BATCH_AXIS, UNKNOWN_SHAPE, Variable
from graphkit.ir import is_bfloat16

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class VariableType(Mapping[str, Any]):
    """What `Tensor[3]` is: the arguments of `input_variable`, to which it unpacks with `**`."""

    shape: tuple[int, ...] = UNKNOWN_SHAPE
    #: None leaves it to `default_options`.
    dtype: type | None = None
    needs_gradient: bool = False
    is_sparse: bool = False
    dynamic_axes: tuple[Axis, ...] = (BATCH_AXIS,)

    @staticmethod
    def of(x: Variable) -> VariableType:
        """What is known of a variable."""
        return VariableType(x.shape, x.dtype, x.needs_gradient, x.is_sparse, x.dynamic_axes)

    @property
    def shape_is_known(self) -> bool:
        """Whether at least the rank is known."""
        return self.shape != UNKNOWN_SHAPE

    def updated_with(self, **kwargs: Any) -> VariableType:
        """A copy with these entries replaced."""
        return dataclasses.replace(self, **kwargs)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __str__(self) -> str:
        axes = tuple(self.dynamic_axes)
        if axes in (Axis.default_input_variable_dynamic_axes(), Axis.unknown_dynamic_axes()):
            return f"Sequence[{self._step}]"
        return f"SequenceOver[{axes[1].name}][{self._step}]" if len(axes) > 1 else self._step

    @property
    def _step(self) -> str:
        if not self.shape_is_known:
            return "tensor"
        package = "ml_dtypes" if is_bfloat16(np.dtype(self.dtype)) else "np"
        dtype = [] if self.dtype in (None, np.float32) else [f"{package}.{np.dtype(self.dtype)}"]
        if not self.shape:
            return dtype[0] if dtype else "float" if self.dtype is None else "np.float32"
        kind = "Sparse" if self.is_sparse else "" if self.dynamic_axes else "Parameter"
        return f"{kind}Tensor[{','.join([*dtype, *map(str, self.shape)])}]"


def required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that become a graph's arguments: the positional ones without a default."""
    return [
        x
        for x in inspect.signature(function).parameters.values()
        if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) and x.default is x.empty
    ]


def Signature(*args: Any, **kwargs: Any) -> Callable[[_Callable], _Callable]:
    """A decorator that annotates a Python function's arguments with types. `@Function` goes above.

    The types are given by position or by name, one for each argument.
    """

    def annotate(function: _Callable) -> _Callable:
        wanted = inspect.Signature(required_parameters(function))
        try:
            function.__annotations__ = dict(wanted.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"Signature needs a type for each of {wanted}: {error}.") from None
        return function

    return annotate
