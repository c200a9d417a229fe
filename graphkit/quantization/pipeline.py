"""Internal: export, calibrate, rewrite and compare."""

import math
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphkit.graph.data import Pause
from graphkit.graph.function import Function
from graphkit.graph.nodes import leaves_under, needed_inputs
from graphkit.onnx import verification
from graphkit.onnx.metadata import Metadata
from graphkit.onnx.writing.export import Export
from graphkit.quantization import calibration, samples
from graphkit.quantization.report import Change, Quantized, Tally
from graphkit.quantization.rewriting import Rewriter

#: The float model has to be one message, and protobuf cannot write one of 2 GB.
_MAX_BYTES = 2**31 - 2**24


def quantized(function: Function, data: Any, opset: int | None, verify: bool) -> Quantized:
    """See `quantize`."""
    given: Iterable[Any] = (
        [] if data is None else samples.minibatches(data, needed_inputs(function.outputs))
    )
    with Pause(leaves_under(function.outputs)):
        export = Export(function, opset)
        if sum(x.nbytes for x in export.tensors.values()) > _MAX_BYTES:
            raise ValueError("a model with 2 GB of weights or more cannot be quantized.")
        original = export.model().SerializeToString()
        if data is None and verify:
            given = _random_data(function, export)
        arrays = [x for item in given for x in samples.laid_out(item, function, export.fed)]
        if data is not None and not arrays:
            raise ValueError("the data has no samples. To quantize only the weights, pass None.")
        if verify:
            _require_faithful(original, function, export, samples.unpadded(arrays[0], export.fed))
    model = calibration.folded(original)
    feeds = [dict(zip([x.name for x in model.graph.input], row, strict=True)) for row in arrays]

    rewriter = Rewriter(model.graph)
    names = [] if data is None else rewriter.values_to_measure()
    rewriter.rewrite(calibration.grids(model, names, feeds) if names else {})
    if not (rewriter.products or rewriter.tables):
        raise ValueError(
            "the model has nothing to quantize: no product, convolution or lookup with float32 "
            "weights."
        )
    calibration.prune(model.graph)
    content = model.SerializeToString()
    outputs = [x.name for x in model.graph.output[: len(function.outputs)]]
    changes = _changes(original, content, outputs, Metadata.read(model), feeds) if verify else {}
    return Quantized(content, len(original), rewriter.products, rewriter.integer_products, changes)


def _random_data(function: Function, export: Export) -> list[Any]:
    try:
        return list(verification.working_feeds(function, export.fed))
    except ValueError as error:
        advice = str(error).replace("pass data as `verify`", "pass data, or verify=False")
        raise ValueError(advice) from None


def _require_faithful(content: bytes, function: Function, export: Export, feed: Any) -> None:
    """The changes are measured from the float file, so that must agree with graphkit."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "float.onnx")).write_bytes(content)
        verification.verify(function, export.fed, path, feed, export.is_random, export.sizes_to_try)


def _changes(
    old: bytes, new: bytes, outputs: list[str], metadata: Metadata, feeds: calibration.Feeds
) -> dict[str, Change]:
    def rows(name: str, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Without the padding of sequences, and with the last static axis as columns."""
        array = values[name]
        if name in metadata.sequences:
            lengths = values[metadata.sequences[name][1]]
            array = array[np.arange(array.shape[1]) < lengths[:, None]]
        shape = (*array.shape, 1) if array.ndim < 2 else array.shape
        return array.reshape(math.prod(shape[:-1]), shape[-1])

    tallies = {name: Tally() for name in outputs}
    runs = [calibration.results(content, feeds) for content in (old, new)]
    for feed, before, after in zip(feeds, *runs, strict=True):
        for name, tally in tallies.items():
            tally.add(rows(name, feed | before), rows(name, feed | after))
    return {name: tally.change() for name, tally in tallies.items()}
