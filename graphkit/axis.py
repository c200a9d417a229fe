"""Axes, and the markers for lengths that are not known yet."""

from __future__ import annotations

import itertools
import operator

__all__ = ["Axis", "FreeDimension", "InferredDimension"]

#: A length that the first operation to need it will settle.
InferredDimension = -1
#: A length that may differ from one call to the next.
FreeDimension = -3

_BATCH, _SEQUENCE = "defaultBatchAxis", "defaultDynamicAxis"
_ALL, _ALL_STATIC, _NEW_LEADING, _UNKNOWN = (
    "AllAxes",
    "AllStaticAxes",
    "NewLeadingAxis",
    "UnknownAxes",
)
_unique_numbers = itertools.count(1)


class Axis:
    """`Axis(k)` is the k-th static axis of a tensor; `Axis("name")` is a dynamic axis.

    Dynamic axes, such as the batch axis, are not part of a variable's `shape`.
    """

    def __init__(self, *args: int | str | bool) -> None:
        if not 1 <= len(args) <= (2 if args and isinstance(args[0], str) else 1):
            raise TypeError("Axis takes an index, or a name and optionally whether it is ordered.")
        first = args[0]
        self._index = None if isinstance(first, str) else operator.index(first)
        self._name = first if isinstance(first, str) else f"staticAxisIdx={self._index}"
        self._is_ordered = bool(args[1]) if len(args) > 1 else self._name != _BATCH

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"Axis({self._name!r})"

    @property
    def name(self) -> str:
        """The axis's name."""
        return self._name

    @property
    def is_static_axis(self) -> bool:
        """Whether it is a position in a shape."""
        return self._index is not None or self._name == _NEW_LEADING

    @property
    def is_batch_axis(self) -> bool:
        """Whether it runs over the samples of a minibatch."""
        return self._name == _BATCH

    @property
    def is_sequence_axis(self) -> bool:
        """Whether it runs over the steps of a sequence."""
        return self.is_dynamic_axis() and self._name not in (_BATCH, _UNKNOWN)

    @property
    def is_ordered(self) -> bool:
        """Whether the order along it has a meaning. Along the batch axis it has none."""
        return self._is_ordered

    def is_dynamic_axis(self) -> bool:
        """Whether its length comes with the data."""
        return not self.is_static_axis and self._name not in (_ALL, _ALL_STATIC)

    def static_axis_index(self, checked: bool = True) -> int:
        """The position of a static axis. Others raise, or give 2**31 - 1 if not `checked`."""
        if self._index is None and checked:
            raise ValueError(f"{self!r} is not a position in a shape.")
        return 2**31 - 1 if self._index is None else self._index

    @staticmethod
    def default_batch_axis() -> Axis:
        """The axis over the samples of a minibatch."""
        return Axis(_BATCH)

    @staticmethod
    def default_dynamic_axis() -> Axis:
        """The usual sequence axis."""
        return Axis(_SEQUENCE)

    @staticmethod
    def all_axes() -> Axis:
        """Stands for every axis, static and dynamic, in a reduction."""
        return Axis(_ALL)

    @staticmethod
    def all_static_axes() -> Axis:
        """Stands for every static axis in a reduction."""
        return Axis(_ALL_STATIC)

    @staticmethod
    def new_leading_axis() -> Axis:
        """A new static axis in front of the others, for `splice` and `reshape`."""
        return Axis(_NEW_LEADING)

    @staticmethod
    def default_input_variable_dynamic_axes() -> tuple[Axis, ...]:
        """The batch axis and the usual sequence axis."""
        return Axis(_BATCH), Axis(_SEQUENCE)

    @staticmethod
    def unknown_dynamic_axes() -> tuple[Axis, ...]:
        """The dynamic axes of a placeholder."""
        return (Axis(_UNKNOWN),)

    @staticmethod
    def new_unique_dynamic_axis(name: str) -> Axis:
        """A sequence axis that equals no other."""
        return Axis(f"{name}{next(_unique_numbers)}")
