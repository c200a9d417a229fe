"""Python values as JSON. What JSON lacks is written as `{"$tag": content}`."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphkit.axis import Axis
from graphkit.ir import bfloat16, is_bfloat16, is_number, named_dtype


def encoded(value: Any, store: Callable[[np.ndarray], str]) -> Any:
    """`value` as JSON data. `store` puts an array elsewhere, and returns its name there."""

    def each(items: Any) -> list[Any]:
        return [encoded(item, store) for item in items]

    match value:
        case np.ndarray() | np.generic() if value.dtype.hasobject:
            pass
        case np.ma.MaskedArray():  # its mask would be lost
            pass
        case np.str_():
            return str(value)
        case np.generic() if _fits_json(value):
            return {"$scalar": each([value.dtype.name, value.item()])}
        case np.ndarray() if value.ndim == 0 and _fits_json(value):
            return {"$number": each([value.dtype.name, value.item()])}
        case np.ndarray() if is_bfloat16(value.dtype):  # a .npy file cannot name it
            return {"$bfloat16": encoded(value.view(np.uint16), store)}
        case np.ndarray():
            return {"$array": store(value)}
        case float() if not math.isfinite(value):
            return {"$float": repr(value)}
        case None | int() | float() | str():
            return value
        case list():
            return each(value)
        case tuple():
            return {"$tuple": each(value)}
        case set():
            return {"$set": each(value)}
        case Mapping() if all(isinstance(key, str) and key[:1] != "$" for key in value):
            return dict(zip(value, each(value.values()), strict=True))
        case Mapping():
            return {"$dict": each(map(list, value.items()))}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case slice():
            return {"$slice": each([value.start, value.stop, value.step])}
        case np.dtype():
            return {"$dtype": value.name}
        case Axis() if value._index is not None:
            return {"$axis": [value._index]}
        case Axis():
            return {"$axis": [value.name, value.is_ordered]}
        case _ if value is Ellipsis:
            return {"$ellipsis": None}
    raise TypeError(
        f"cannot save the {type(value).__name__} {value!r:.80}. A file holds numbers, text, bytes, "
        "None and arrays of numbers, and lists, tuples, sets and dicts of those."
    )


def _fits_json(number: np.ndarray | np.generic) -> bool:
    return is_number(number.dtype) and number.dtype.itemsize <= 8


def _number(dtype: str, value: float) -> np.ndarray:
    if not is_number(named_dtype(dtype)) or not isinstance(value, (int, float)):
        raise ValueError(f"{value!r:.40} of type {dtype!r:.40} is not a number")
    return np.array(value, dtype)


def _from_bits(bits: Any) -> np.ndarray:
    if not (isinstance(bits, np.ndarray) and bits.dtype == np.uint16):
        raise ValueError("the bits of a bfloat16 array are not an array of uint16")
    return bits.view(bfloat16())


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$scalar": lambda pair: _number(*pair)[()],
    "$number": lambda pair: _number(*pair),
    "$float": float,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$bytes": base64.b64decode,
    "$slice": lambda bounds: slice(*bounds),
    "$dtype": named_dtype,
    "$bfloat16": _from_bits,
    "$axis": lambda arguments: Axis(*arguments),
    "$ellipsis": lambda _: Ellipsis,
}


def decoded(fields: dict[str, Any], fetch: Callable[[str], np.ndarray]) -> Any:
    """The value of a JSON object whose contents are decoded. `fetch` is the reverse of `store`."""
    tag = next(iter(fields), "")
    if tag[:1] != "$":
        return fields
    return (fetch if tag == "$array" else _DECODERS[tag])(fields[tag])
