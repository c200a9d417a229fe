"""Internal: values in nested tuples, lists and dicts, as a flat list and back.

The values are the *leaves*. None is a structure without any. A function with several outputs counts
as a tuple of them, and a list of plain numbers is one leaf: an array.
"""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from graphkit.graph.nodes import flatten_outputs


def _is_array(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_array, value))
    return isinstance(value, Real)


def _parts(value: Any) -> Sequence[Any] | None:
    """What a structure holds, or None for a leaf."""
    if value is None or isinstance(value, Mapping):
        return [] if value is None else list(value.values())
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_array(value)):
        return value
    return outputs if len(outputs := flatten_outputs([value])) > 1 else None


def is_leaf(value: Any) -> bool:
    """Whether it is one value."""
    return _parts(value) is None


def leaves(structure: Any) -> list[Any]:
    """In order. That of a dict is the order of its keys."""
    parts = _parts(structure)
    return [structure] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def rebuilt(model: Any, items: Iterable[Any]) -> Any:
    """The structure of `model`, with `items` for its leaves."""
    remaining = iter(items)
    if (parts := _parts(model)) is None:
        return next(remaining)
    filled = [rebuilt(part, remaining) for part in parts]
    if model is None or isinstance(model, Mapping):
        return None if model is None else dict(zip(model, filled, strict=True))
    return filled if isinstance(model, list) else getattr(model, "_make", tuple)(filled)


def leaves_like(model: Any, structure: Any, what: str, place: str = "") -> list[Any]:
    """The leaves of `structure` in the order of those of `model`, whose form it must have.

    Lists and tuples stand for each other, and one with a single item stands for that.
    """
    wanted, found = _parts(model), _parts(structure)
    if wanted is None and found is None:
        return [structure]
    if isinstance(model, Mapping) and isinstance(structure, Mapping):
        if model.keys() == structure.keys():
            return [
                x
                for k in model
                for x in leaves_like(model[k], structure[k], what, f"{place}[{k!r}]")
            ]
    elif not (isinstance(model, Mapping) or isinstance(structure, Mapping)):
        wanted = [model] if wanted is None else wanted
        if found is None:
            found = structure if isinstance(structure, list) and len(wanted) > 1 else [structure]
        if len(found) != len(wanted):
            found = flatten_outputs(found)
        if len(found) == len(wanted):
            return [
                x
                for k, pair in enumerate(zip(wanted, found, strict=True))
                for x in leaves_like(*pair, what, f"{place}[{k}]")
            ]
    where = f" at {place}" if place else ""
    raise ValueError(f"{what} has {_form(structure)}{where}, where {_form(model)} is needed.")


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    parts = _parts(value)
    return "one value" if parts is None else "None" if value is None else f"a tuple of {len(parts)}"


def for_each_leaf(choices: Any, structure: Any, what: str) -> list[Any]:
    """A choice for each leaf. `choices` has the structure's form, but may end earlier."""
    if not isinstance(choices, (tuple, list, Mapping)):
        return [choices] * len(leaves(structure))
    parts, own = _parts(structure), choices
    if isinstance(choices, Mapping):
        fits = isinstance(structure, Mapping) and choices.keys() == structure.keys()
        own = [choices[key] for key in structure] if fits else []
    else:
        fits = parts is not None and len(parts) == len(own) and not isinstance(structure, Mapping)
    if not fits:
        raise ValueError(f"{what} has {choices!r} for {_form(structure)}.")
    pairs = zip(own, parts or (), strict=True)
    return [x for choice, part in pairs for x in for_each_leaf(choice, part, what)]
