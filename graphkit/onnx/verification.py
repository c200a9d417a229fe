"""Internal: checking a file against the function that it was written from."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphkit.graph.data import Value
from graphkit.graph.function import Function
from graphkit.graph.lower import BATCH, Feed
from graphkit.graph.nodes import Variable, working_dtype
from graphkit.graph.run import Feeder, match_keys, precision
from graphkit.ir import bfloat16, is_bfloat16, is_float
from graphkit.ir.sizes import evaluate, symbols_of
from graphkit.onnx.thresholds import symbols_in

#: Of the largest magnitude in a result. Runtimes sum in different orders.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-3, "float64": 1e-8}
#: ONNX's number for that type.
_BFLOAT16 = 16
#: Data that may be used as indices or lengths needs other ranges, and images a certain size.
_RANGES, _FREE_LENGTHS = [(-2.0, 2.0), (0.0, 1.0), (1.0, 2.0)], [7, 32, 224]
_NO_DATA = "cannot verify on random data; pass data as `verify`."
#: From lengths that work to others that are worth trying.
_Sizes = Callable[[Mapping[str, int]], Sequence[Mapping[str, int]]]


def sample_feed(
    inputs: Sequence[Variable], sizes: Mapping[str, int], between: tuple[float, float]
) -> dict[Variable, Any]:
    """Random data. Integers and truth values are 0 or 1, or all 1 if `between` excludes 0."""
    rng = np.random.default_rng(sizes.get(BATCH, 1))
    feed: dict[Variable, Any] = {}

    def draw(dtype: np.dtype, *shape: int) -> np.ndarray:
        if is_float(dtype):
            return rng.uniform(*between, shape).astype(dtype)
        return rng.integers(between[0] > 0, 2, shape).astype(dtype)

    for x, (symbolic, dtype) in zip(inputs, Feed(inputs, keeps_sparse=False).types, strict=False):
        shape = [evaluate(size, sizes) for size in symbolic]
        if x.has_sequence_axis():
            feed[x] = [draw(dtype, shape[1] + k % 3, *shape[2:]) for k in range(shape[0])]
        else:
            feed[x] = draw(dtype, *shape)
    return feed


def working_feeds(
    function: Function, inputs: Sequence[Variable], others: _Sizes = lambda base: []
) -> Iterator[dict[Variable, Any]]:
    """Random data that the function accepts: in two batch sizes, and in any of the `others`."""
    if function.placeholders:
        raise ValueError(f"{_NO_DATA} The model has placeholders.")
    layout = Feed(inputs, keeps_sparse=False)
    symbols = symbols_in(layout)

    def accepted(sizes: Mapping[str, int], between: tuple[float, float]) -> dict[Variable, Any]:
        function.eval(feed := sample_feed(inputs, sizes, between))
        return feed

    # A recurrent state often has the batch as a later axis, where it looks like any free length.
    pairs = zip(inputs, layout.types, strict=False)
    in_states = symbols_of(*[n for x, (shape, _) in pairs if not x.dynamic_axes for n in shape])
    batches = dict.fromkeys([(BATCH,), (BATCH, *in_states)])
    for batch, length, between in itertools.product(batches, _FREE_LENGTHS, _RANGES):
        base = dict.fromkeys(symbols, length) | dict.fromkeys(batch, 1)
        try:
            feeds = [accepted(base | dict.fromkeys(batch, size), between) for size in (1, 3)]
            break
        except (IndexError, ValueError) as error:
            problem = error
    else:
        raise ValueError(f"{_NO_DATA} The model said: {problem}")
    yield from feeds
    for sizes in others(base):
        try:
            feed = accepted(sizes, between)
        except (IndexError, ValueError):
            continue
        yield feed


@precision.suspended()
def verify(
    function: Function,
    inputs: Sequence[Variable],
    path: Path,
    data: Any,
    is_random: bool,
    sizes_to_try: _Sizes,
) -> None:
    """Raise ValueError unless onnxruntime gets the same results, or if they are random, shapes."""
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("verifying an ONNX file needs the package onnxruntime.") from None

    session = None
    for feed in working_feeds(function, inputs, sizes_to_try) if data is True else [data]:
        wanted = function.eval(feed, function.outputs)
        feed, keys = match_keys(feed, inputs, function.arguments)
        arrays, _ = Feeder(inputs, keeps_sparse=False).arrays([feed[key] for key in keys])
        with explaining_onnxruntime():
            session = session or onnxruntime.InferenceSession(
                path, providers=["CPUExecutionProvider"]
            )
            names = [declared.name for declared in session.get_inputs()]
            results = results_of(session, dict(zip(names, arrays, strict=True)))
        for output, got in zip(function.outputs, results, strict=False):
            want = wanted[output] if isinstance(wanted, Mapping) else wanted
            if output.has_sequence_axis():
                want = Value.create(output, want).asarray()
                got = got[:, : want.shape[1]]
            if problem := difference(got, want, is_random):
                raise ValueError(f"in onnxruntime, {output!r} {problem}.")


@contextmanager
def explaining_onnxruntime() -> Iterator[None]:
    """Within it, onnxruntime's failures become ValueError."""
    try:
        yield
    except Exception as error:  # its errors have no common base
        raise ValueError(f"onnxruntime cannot run the exported model: {error}") from None


def results_of(session: Any, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """onnxruntime takes and gives bfloat16 only as raw memory."""
    from onnxruntime import OrtValue

    def value_of(array: np.ndarray) -> Any:
        array = np.asarray(array, order="C")
        if is_bfloat16(array.dtype):
            return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
        return OrtValue.ortvalue_from_numpy(array)

    def array_of(value: Any) -> np.ndarray:
        if value.element_type() != _BFLOAT16:
            return value.numpy()
        memory = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
        return np.frombuffer(memory, bfloat16()).reshape(value.shape())

    if all(x.type != "tensor(bfloat16)" for x in (*session.get_inputs(), *session.get_outputs())):
        return session.run(None, feed)
    values = {name: value_of(array) for name, array in feed.items()}
    return list(map(array_of, session.run_with_ort_values(None, values)))


def difference(got: np.ndarray, want: np.ndarray, is_random: bool = False) -> str | None:
    """How a result differs from the wanted one by more than rounding, if it does."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype}{list(got.shape)} in place of {want.dtype}{list(want.shape)}"
    if is_random or np.array_equal(got, want):
        return None
    if not is_float(want.dtype):
        return f"differs in {np.count_nonzero(got != want)} elements"
    tolerance = _TOLERANCES[want.dtype.name]
    got, want = [x.astype(working_dtype(x.dtype), copy=False) for x in (got, want)]
    allowed = tolerance * np.abs(want[np.isfinite(want)]).max(initial=1e-3)
    is_close = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    return None if is_close.all() else f"has {got[~is_close][0]} in place of {want[~is_close][0]}"
