"""Internal: where CNTK puts the windows of a convolution or a pooling."""

from typing import Any

from graphkit import ir
from graphkit.ir import ShapeError, Size, Window


def per_axis(option: Any, count: int, name: str) -> tuple[Any, ...]:
    """An option for each of `count` axes. A short list lines up right, and its first repeats."""
    entries = option if isinstance(option, tuple) else (option,)
    if not 1 <= len(entries) <= count:
        raise ShapeError(f"needs from 1 to {count} entries in {name}, not {len(entries)}.")
    return entries[:1] * (count - len(entries)) + entries


def steps_per_axis(option: Any, count: int, name: str) -> tuple[int, ...]:
    """`per_axis`, for an option that counts elements."""
    entries = per_axis(option, count, name)
    if not all(isinstance(n, (int, float)) and n >= 1 and n % 1 == 0 for n in entries):
        raise ShapeError(f"needs positive integers in {name}, not {option}.")
    return tuple(map(int, entries))


def padding_per_axis(option: Any, count: int) -> tuple[bool, ...]:
    """`per_axis`, for `auto_padding`. Elsewhere a number is a width, so none is taken as a flag."""
    entries = per_axis(option, count, "auto_padding")
    if wrong := [x for x in entries if not isinstance(x, bool)]:
        raise ShapeError(
            f"needs True or False for its padding, not {wrong[0]!r}.\n"
            "True keeps the lengths at a stride of 1. For other widths, apply C.pad first."
        )
    return entries


def span_of(taps: int, gap: int) -> int:
    """How many elements a window reaches across."""
    return (taps - 1) * gap + 1


def place_window(
    length: Size, taps: int, stride: int, gap: int, is_padded: bool, rounds_up: bool = False
) -> Window:
    """The windows on an axis of `length`.

    Unpadded ones start at the first element. Padded ones have their centres on the axis, and leave
    as much of it unused at the start as at the end. `rounds_up` adds a window for any remainder.
    """
    span = span_of(taps, gap)
    room = length - (1 if is_padded else span)
    if isinstance(room, int) and room < 0:
        raise ShapeError(
            f"cannot fit a window of {span} on an axis of length {length}.\n"
            "Use a smaller window, or switch padding on."
        )
    overshoot = stride - 1 if rounds_up else 0
    ir.require_in_file(room + overshoot)
    moves = (room + overshoot) // stride
    before: Size = (span - 1) // 2 if is_padded else 0
    if is_padded and stride > 2:  # a smaller stride leaves at most one element unused
        unused = room - moves * stride
        before = before + (-unused) // 2 if rounds_up else before - unused // 2
    after = moves * stride + span - before - length
    if not isinstance(after, int):  # enough for any length, so that one program serves all
        after = (span // 2 if is_padded else 0) + overshoot
    return Window(moves + 1, stride, taps, gap, before, max(after, 0))
