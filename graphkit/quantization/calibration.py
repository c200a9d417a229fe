"""Internal: what onnxruntime does for quantizing: folding constants, and measuring inner values."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnxruntime

from graphkit.onnx.metadata import MENDING
from graphkit.onnx.reading.graphs import nodes_in
from graphkit.onnx.verification import explaining_onnxruntime, results_of

Feeds: TypeAlias = Sequence[dict[str, np.ndarray]]
#: A value stays a float if its typical element would be under this many steps from 0. That is so
#: where a few outliers take up the range, as in parts of most transformers.
_MIN_TYPICAL_STEPS = 3
#: The typical element is the median of about this many from each minibatch.
_SAMPLE_SIZE = 4096
_ONLY_FATAL_LOGS = 4


class Grid(NamedTuple):
    """The 256 numbers `(byte - zero) * scale`."""

    scale: np.float32
    zero: np.uint8


@contextmanager
def _in_onnxruntime() -> Iterator[Any]:
    """Options for a session. Its failures become ValueError."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_LOGS
    with explaining_onnxruntime():
        yield options


def results(content: bytes, feeds: Feeds) -> Iterator[dict[str, np.ndarray]]:
    """A model's outputs by name, for each minibatch."""
    with _in_onnxruntime() as options:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = [x.name for x in session.get_outputs()]
        for feed in feeds:
            yield dict(zip(names, results_of(session, feed), strict=True))


def folded(content: bytes) -> onnx.ModelProto:
    """For inference alone: weights in their final form, and normalisation inside convolutions."""
    model = onnx.load_model_from_string(content)
    for node in nodes_in(model.graph.node):
        if node.doc_string == MENDING:  # a byte holds no NaN, so there is none to put back
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[1:2], node.output))
    prune(model.graph)
    with tempfile.TemporaryDirectory() as folder, _in_onnxruntime() as options:
        # This level uses only standard operators, and is the same for every processor.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        graph = onnx.load_model(options.optimized_model_filepath).graph
    for field in ("node", "initializer"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(graph, field))
    model.graph.ClearField("value_info")
    return model


def prune(graph: onnx.GraphProto) -> set[str]:
    """Drop the nodes and tensors that no output needs, and give the names that are used."""
    used = {x.name for x in graph.output}
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if used.isdisjoint(node.output):
            del graph.node[place]
            continue
        used.update(filter(None, node.input))
        used.update(*[prune(x.g) for x in node.attribute if x.HasField("g")])
    for tensors in (graph.initializer, graph.value_info):
        for place in reversed(range(len(tensors))):
            if tensors[place].name not in used:
                del tensors[place]
    return used


def grids(model: onnx.ModelProto, names: Sequence[str], feeds: Feeds) -> dict[str, Grid]:
    """For each of these values that 8 bits can hold, the grid that spans all it was seen to be."""
    outputs, count = model.graph.output, len(model.graph.output)
    known = {x.name for x in (*model.graph.input, *outputs)}
    outputs.extend(onnx.ValueInfoProto(name=x) for x in names if x not in known)
    content = model.SerializeToString()
    del outputs[count:]

    rng = np.random.default_rng(0)
    seen: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    medians: dict[str, list[float]] = {name: [] for name in names}
    for feed, found in zip(feeds, results(content, feeds), strict=True):
        for name in names:
            values = (found[name] if name in found else feed[name]).ravel()
            seen[name].append((values.min(initial=0), values.max(initial=0)))
            if (values := values[values != 0]).size:  # 0 is on every grid
                medians[name].append(np.median(np.abs(rng.choice(values, _SAMPLE_SIZE))))

    chosen = {}
    for name in names:
        low, high = float(np.min(seen[name])), float(np.max(seen[name]))
        scale = (high - low) / 255
        is_usable = np.finfo(np.float32).tiny < scale < np.inf
        if is_usable and np.median(medians[name]) >= _MIN_TYPICAL_STEPS * scale:
            chosen[name] = Grid(np.float32(scale), np.uint8(round(-low / scale)))
    return chosen
