"""Internal: the compiled loops that read CTF text. Importing this module imports numba.

`text` is an array of bytes that ends with a line break, so no loop needs to watch for its end.
"""

import enum

import numpy as np
from numba import njit

from graphkit.io.native import compiled

_inlined = njit(inline="always")

_TAB, _LF, _CR, _SPACE, _BAR, _HASH, _COLON = b"\t\n\r |#:"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"+-.09eE"
_BYTE_ORDER_MARK = np.frombuffer(b"\xef\xbb\xbf", np.uint8)
_GREATEST_ID = np.frombuffer(b"%d" % (2**64 - 1), np.uint8)
_GREATEST_INTEGER = np.frombuffer(b"%d" % (2**63 - 1), np.uint8)
# Past these powers of ten, any 18 digits are zero or infinite in float32.
_LEAST_POWER, _GREATEST_POWER = -70, 40
_POWERS = np.array([float(f"1e{power}") for power in range(_LEAST_POWER, _GREATEST_POWER + 1)])
#: More than the relative error of a number that `_number` has worked out in float64.
DOUBT = 1e-15


class Fault(enum.IntEnum):
    """Why a loop stopped. It also returns where."""

    NONE = 0
    LINE_START = 1
    REPEATED_FIELD = 2
    NUMBER = 3
    TOO_MANY = 4
    PAIR = 5
    INDEX = 6
    TOO_FEW = 7
    LARGE_ID = 8
    INTEGER = 9


@_inlined
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _NINE


@_inlined
def _is_space(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@_inlined
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@_inlined
def _ends_field(byte: int) -> bool:
    return byte == _BAR or _ends_line(byte)


@_inlined
def _ends_word(byte: int) -> bool:
    return _is_space(byte) or _ends_field(byte)


@_inlined
def _skip_spaces(text: np.ndarray, at: int) -> int:
    while _is_space(text[at]):
        at += 1
    return at


@_inlined
def _starts_with(text: np.ndarray, at: int, word: np.ndarray) -> bool:
    matched = 0
    while matched < len(word) and text[at + matched] == word[matched]:
        matched += 1
    return matched == len(word)


@_inlined
def _integer(text: np.ndarray, at: int) -> tuple[int, int]:
    """The digits at `at`, capped above any index or exponent, and where they end."""
    value = 0
    while _is_digit(text[at]):
        value = min(value * 10 + (text[at] - _ZERO), 1 << 59)
        at += 1
    return value, at


@njit
def _exceeds(digits: np.ndarray, limit: np.ndarray) -> bool:
    """Whether one number is above another, where both are text."""
    extra = len(digits) - len(limit)
    for place, digit in enumerate(digits):
        bound = limit[place - extra] if place >= extra else _ZERO
        if digit != bound:
            return extra >= 0 and digit > bound
    return False


@_inlined
def _number(text: np.ndarray, at: int) -> tuple[float, int]:
    """The number at `at` and its end, which is -1 if it is malformed.

    The value is NaN if float64 cannot tell which float32 is nearest, or if it is too large.
    """
    sign = -1.0 if text[at] == _MINUS else 1.0
    if text[at] == _MINUS or text[at] == _PLUS:
        at += 1
    first, digits, power, points = at, 0, 0, 0
    while _is_digit(text[at]) or (text[at] == _POINT and not points):
        if text[at] == _POINT:
            points = 1
        elif digits < 10**17:
            digits = digits * 10 + (text[at] - _ZERO)
            power -= points
        else:
            power += 1 - points
        at += 1
    is_valid = at - first > points
    if text[at] == _LOWER_E or text[at] == _UPPER_E:
        is_negative = text[at + 1] == _MINUS
        first = at + 2 if is_negative or text[at + 1] == _PLUS else at + 1
        exponent, at = _integer(text, first)
        power += -exponent if is_negative else exponent
        is_valid &= at > first
    value = digits * _POWERS[min(max(power, _LEAST_POWER), _GREATEST_POWER) - _LEAST_POWER]
    if power != 0 or digits >= 2**53:  # or else the value is exact
        below, above = np.float32(value * (1 - DOUBT)), np.float32(value * (1 + DOUBT))
        if below != above or np.isinf(above):
            value = np.nan
    return sign * value, at if is_valid and _ends_word(text[at]) else -1


@compiled
def find_fields(
    text: np.ndarray,
    names: np.ndarray,
    name_bounds: np.ndarray,
    lines: np.ndarray,
    ids: np.ndarray,
    has_id: np.ndarray,
    fields: np.ndarray,
) -> tuple[Fault, int]:
    """Fill in, for each line that has data, its start, its id and where each field's values start.

    `names` holds the fields' names end to end, and `fields` is (lines, names), with 0 for a field
    that a line lacks. Without a fault, the second result is the number of lines.
    """
    at = count = 0
    while at < len(text):
        line = at
        if _starts_with(text, at, _BYTE_ORDER_MARK):
            at += len(_BYTE_ORDER_MARK)
        first = at = _skip_spaces(text, at)
        number = 0
        while _is_digit(text[at]):
            number = number * 10 + (text[at] - _ZERO)
            at += 1
        if at - first >= len(_GREATEST_ID) and _exceeds(text[first:at], _GREATEST_ID):
            return Fault.LARGE_ID, first
        is_numbered, has_data = at > first, False
        at = _skip_spaces(text, at)
        if text[at] != _BAR and (is_numbered or not _ends_line(text[at])):
            return Fault.LINE_START, first
        while text[at] == _BAR:
            at += 1
            has_data |= text[at] != _HASH
            for field in range(len(name_bounds) - 1):
                name = names[name_bounds[field] : name_bounds[field + 1]]
                if _starts_with(text, at, name) and _ends_word(text[at + len(name)]):
                    if fields[count, field]:
                        return Fault.REPEATED_FIELD, at
                    fields[count, field] = at + len(name)
            while not _ends_field(text[at]):
                at += 1
        if has_data:
            lines[count], ids[count], has_id[count] = line, number, is_numbered
            count += 1
        at += 1
    return Fault.NONE, count


@compiled
def read_dense(
    text: np.ndarray, starts: np.ndarray, rows: np.ndarray
) -> tuple[Fault, int, list[tuple[int, int]]]:
    """Fill a row from each start. Also returns the flat index and place of each NaN in them."""
    doubtful = []
    dim = rows.shape[1]
    for row, start in enumerate(starts):
        at, column = _skip_spaces(text, start), 0
        while not _ends_field(text[at]):
            value, end = _number(text, at)
            if np.isnan(value):
                doubtful.append((row * dim + column, at))
            if end < 0 or column == dim:
                return Fault.NUMBER if end < 0 else Fault.TOO_MANY, at, doubtful
            rows[row, column] = value
            at, column = _skip_spaces(text, end), column + 1
        if column < dim:
            return Fault.TOO_FEW, start, doubtful
    return Fault.NONE, 0, doubtful


@compiled
def read_integers(text: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> tuple[Fault, int]:
    """Fill a row from each start with whole numbers, which a table may have saved as 2.0."""
    for row, start in enumerate(starts):
        at = _skip_spaces(text, start)
        for column in range(rows.shape[1]):
            if _ends_field(text[at]):
                return Fault.TOO_FEW, start
            first = end = at + (text[at] == _MINUS or text[at] == _PLUS)
            value = 0
            while _is_digit(text[end]):
                value, end = value * 10 + (text[end] - _ZERO), end + 1
            is_valid = end > first and not _exceeds(text[first:end], _GREATEST_INTEGER)
            if text[end] == _POINT:
                end += 1
                while text[end] == _ZERO:
                    end += 1
            if not (is_valid and _ends_word(text[end])):
                return Fault.INTEGER, at
            rows[row, column] = -value if text[at] == _MINUS else value
            at = _skip_spaces(text, end)
        if not _ends_field(text[at]):
            return Fault.TOO_MANY, at
    return Fault.NONE, 0


@compiled
def read_sparse(
    text: np.ndarray,
    starts: np.ndarray,
    dim: int,
    values: np.ndarray,
    columns: np.ndarray,
    bounds: np.ndarray,
) -> tuple[Fault, int, list[tuple[int, int]]]:
    """Fill the three arrays of a CSR matrix. The results are as for `read_dense`."""
    doubtful = []
    count = 0
    for row, start in enumerate(starts):
        at = _skip_spaces(text, start)
        while not _ends_field(text[at]):
            column, colon = _integer(text, at)
            value, end = 0.0, -1
            if colon > at and text[colon] == _COLON:
                value, end = _number(text, colon + 1)
            if np.isnan(value):
                doubtful.append((count, colon + 1))
            if end < 0 or column >= dim:
                return Fault.PAIR if end < 0 else Fault.INDEX, at, doubtful
            values[count], columns[count] = value, column
            at, count = _skip_spaces(text, end), count + 1
        bounds[row + 1] = count
    return Fault.NONE, 0, doubtful
