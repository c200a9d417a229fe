"""Internal: checking a file against the function that it was written from."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkit.graph.feeding import Feed, match_keys
from graphkit.graph.function import Function
from graphkit.graph.values import Value
from graphkit.graph.variables import Variable

#: Of the largest magnitude in a result. Runtimes sum in different orders.
_TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-8}
#: Data that may be used as indices or lengths needs other ranges, and images a certain size.
_RANGES, _FREE_LENGTHS = [(-2.0, 2.0), (0.0, 1.0), (1.0, 2.0)], [7, 32, 224]


def sample_feed(
    inputs: Sequence[Variable],
    batch: int,
    seed: int,
    between: tuple[float, float] = _RANGES[0],
    free_length: int = _FREE_LENGTHS[0],
) -> dict[Variable, Any]:
    """Random data. Integers and truth values are 0 or 1, or all 1 if `between` excludes 0."""
    rng = np.random.default_rng(seed)

    def draw(variable: Variable, *leading: int) -> np.ndarray:
        shape = (*leading, *[free_length if n < 0 else n for n in variable.shape])
        if np.dtype(variable.dtype).kind == "f":
            return rng.uniform(*between, shape).astype(variable.dtype)
        return rng.integers(between[0] > 0, 2, shape).astype(variable.dtype)

    lengths = [free_length + k % 3 for k in range(batch)]
    return {
        x: [draw(x, n) for n in lengths]
        if x.has_sequence_axis()
        else draw(x, *[batch] * x.has_batch_axis())
        for x in inputs
    }


def working_feeds(function: Function, inputs: Sequence[Variable]) -> list[dict[Variable, Any]]:
    """Random data that the function accepts, in two batch sizes."""
    for length, between in itertools.product(_FREE_LENGTHS, _RANGES):
        feeds = [sample_feed(inputs, batch, batch, between, length) for batch in (1, 3)]
        try:
            for feed in feeds:
                function.eval(feed)
        except (IndexError, ValueError) as error:
            problem = error
        else:
            return feeds
    raise ValueError(
        f"cannot verify on random data; pass data as `verify`. The model said: {problem}"
    )


def verify(
    function: Function, inputs: Sequence[Variable], path: Path, data: Any, is_random: bool
) -> None:
    """Raise ValueError unless onnxruntime gets the same results, or if they are random, shapes."""
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("verifying an ONNX file needs the package onnxruntime.") from None

    for feed in working_feeds(function, inputs) if data is True else [data]:
        wanted = function.eval(feed, function.outputs)
        feed, keys = match_keys(feed, inputs, function.arguments)
        arrays, _ = Feed(inputs, keeps_sparse=False).arrays([feed[key] for key in keys])
        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            names = [declared.name for declared in session.get_inputs()]
            results = session.run(None, dict(zip(names, arrays, strict=True)))
        except Exception as error:  # its errors have no common base
            raise ValueError(f"onnxruntime cannot run the exported model: {error}") from None
        for output, got in zip(function.outputs, results, strict=False):
            want = wanted[output] if isinstance(wanted, Mapping) else wanted
            if output.has_sequence_axis():
                want = Value.create(output, want).asarray()
                got = got[:, : want.shape[1]]
            if problem := difference(got, want, is_random):
                raise ValueError(f"in onnxruntime, {output!r} {problem}.")


def difference(got: np.ndarray, want: np.ndarray, is_random: bool = False) -> str | None:
    """How a result differs from the wanted one by more than rounding, if it does."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype}{list(got.shape)} in place of {want.dtype}{list(want.shape)}"
    if is_random or np.array_equal(got, want):
        return None
    if want.dtype.kind != "f":
        return f"differs in {np.count_nonzero(got != want)} elements"
    allowed = _TOLERANCES[want.itemsize] * np.abs(want[np.isfinite(want)]).max(initial=1e-3)
    is_close = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    return None if is_close.all() else f"has {got[~is_close][0]} in place of {want[~is_close][0]}"
