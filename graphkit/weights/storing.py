"""Weights to and from safetensors files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from graphkit.files import FileName, is_stream, replacing, user_path
from graphkit.graph.data import Pause, StepLock, as_numbers
from graphkit.graph.function import Function
from graphkit.graph.nodes import fits
from graphkit.ir import bfloat16, is_float
from graphkit.weights.paths import named_weights

_Patterns: TypeAlias = str | Sequence[str] | None
_Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


def save_weights(
    model: Function, filename: FileName, *, only: _Patterns = None, skip: _Patterns = None
) -> None:
    """Write `named_weights(model)` as safetensors. If that fails, an earlier file stays as it was.

    `only` and `skip` choose a part, each by a pattern such as `"encoder.*"` or a list of them.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    weights = named_weights(model)
    chosen = _chosen(weights, only, skip)
    with Pause(weights.values()):
        # The library takes any array for one in C order.
        arrays = {x: np.asarray(weights[x].value, order="C") for x in weights if x in chosen}
    with replacing(filename) as path:
        path.touch()
        usual_mode = path.stat().st_mode  # the library's own file is for its owner alone
        try:
            save_file(arrays, path)
        except SafetensorError as error:
            raise OSError(f"cannot write {filename}: {error}") from None
        path.chmod(usual_mode)


def read_weights(filename: FileName) -> dict[str, np.ndarray]:
    """The arrays in a safetensors file, to be changed and then given to `load_weights`."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    path = user_path(filename)
    if is_stream(path):
        raise ValueError(f"weights are read from a regular file, and {path} is not one.")
    path.open("rb").close()  # for Python's own errors, which name the file
    bfloat16()  # NumPy then knows it by name
    try:
        return load_file(path)
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: unknown dtypes
        raise ValueError(f"{path} cannot be read as safetensors: {error}") from None


def load_weights(
    model: Function,
    source: FileName | Mapping[str, Any],
    *,
    rename: _Rename = None,
    only: _Patterns = None,
    skip: _Patterns = None,
) -> None:
    """Give a model the weights in a safetensors file, or in a dict from paths to arrays.

    If any is missing, unexpected or does not fit, one ValueError lists them all, and nothing
    changes. Values take the dtypes of the model's weights.

    `rename` is a dict or a function from the source's names to paths, or to None for an array to
    drop. `only` and `skip` then choose a part of both sides, as in `save_weights`.

    >>> x = C.input_variable(3)
    >>> old, new = C.layers.Dense(2, init_bias=7, name="old")(x), C.layers.Dense(2, name="new")(x)
    >>> C.save_weights(old, "old.safetensors")
    >>> C.load_weights(new, "old.safetensors", rename=lambda name: name.replace("old", "new"))
    >>> new.b.value
    array([7., 7.], dtype=float32)
    """
    weights = named_weights(model)
    given = source if isinstance(source, Mapping) else read_weights(source)
    origins = _origins(given, rename)
    chosen = _chosen([*weights, *origins], only, skip)

    problems, values = [], {}
    for path in [x for x in weights if x in chosen]:
        weight, names = weights[path], origins.get(path, [])
        if not names:
            problems.append(f"missing: {path!r} {weight.shape}")
        elif len(names) > 1:
            problems.append(f"given twice: {path!r}, as {' and '.join(map(repr, names))}")
        else:
            array = as_numbers(given[names[0]], f"the value for {path!r}")
            with np.errstate(over="ignore", invalid="ignore"):
                values[path] = array.astype(weight.dtype, copy=False)
            problems += _misfits(_subject(path, names[0]), weight, array, values[path])
    problems += [
        f"unexpected: {_subject(path, name)} {np.shape(given[name])}"
        for path, names in origins.items()
        if path in chosen and path not in weights
        for name in names
    ]
    if problems:
        what = "the weights" if given is source else f"the weights in {source}"
        advice = "Give other names with `rename`, or load a part with `only` or `skip`."
        heading = f"{what} do not fit the model, so none were loaded:"
        raise ValueError("\n  ".join([heading, *problems, advice]))

    targets = [weights[path] for path in values]
    with StepLock(targets).step(), Pause(targets):  # neither read nor trained meanwhile
        for weight, value in zip(targets, values.values(), strict=True):
            weight.value = value


def _origins(given: Mapping[str, Any], rename: _Rename) -> dict[str, list[str]]:
    """For each path, the source's names that stand for it."""
    origins: dict[str, list[str]] = {}
    for name in given:
        path: str | None = name
        if rename is not None:
            path = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
        if isinstance(path, str):
            origins.setdefault(path, []).append(name)
        elif path is not None:
            raise TypeError(f"the path of a weight is text, not {path!r}.")
    return origins


def _chosen(paths: Iterable[str], only: _Patterns, skip: _Patterns) -> set[str]:
    everything = set(paths)

    def matching(patterns: str | Sequence[str], option: str) -> set[str]:
        found: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (matches := {x for x in everything if x == pattern or fnmatchcase(x, pattern)}):
                raise ValueError(
                    f"no weight matches {pattern!r} in `{option}`. C.named_weights lists the paths."
                )
            found |= matches
        return found

    kept = everything if only is None else matching(only, "only")
    return kept if skip is None else kept - matching(skip, "skip")


def _subject(path: str, name: str) -> str:
    return repr(path) if path == name else f"{path!r} (from {name!r})"


def _misfits(subject: str, weight: Any, given: np.ndarray, converted: np.ndarray) -> list[str]:
    if not fits(given.shape, weight.shape):
        return [f"wrong shape: {subject} is {given.shape}, and the model has {weight.shape}"]
    if given.dtype == converted.dtype:
        return []
    if is_float(converted.dtype):
        is_lost = np.isfinite(given) & ~np.isfinite(converted)
    else:
        is_lost = converted != given
    if is_lost.any():
        return [f"out of range: {subject} has {given[is_lost][0]}, which is no {converted.dtype}"]
    return []
