"""Progress as event files for TensorBoard. tensorboardX is imported when a writer is made."""

import time
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkit.files import FileName, user_path
from graphkit.graph.data import Value
from graphkit.graph.function import Function
from graphkit.graph.nodes import GraphNode, walk
from graphkit.logging.writer import ProgressWriter, Span, average, recent_average


class TensorBoardProgressWriter(ProgressWriter):
    """Records every summary, an update after every `freq` minibatches, and the graph of `model`.

    A writer with a `rank` other than 0 records nothing.
    """

    def __init__(
        self,
        freq: int | None = None,
        log_dir: FileName = ".",
        rank: int | None = None,
        model: Function | None = None,
    ) -> None:
        super().__init__(freq)
        try:
            from tensorboardX.event_file_writer import EventsWriter
        except ImportError as error:
            raise ImportError(
                "TensorBoardProgressWriter needs tensorboardX: pip install tensorboardX."
            ) from error
        self._is_closed, self._events = False, None
        if not rank:
            folder = user_path(log_dir).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            # Without a suffix, writers that start in the same second would share a file.
            self._events = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
        if model is not None:
            self._record(0, graph_def=_graph_def(model))

    def write_value(self, name: str, value: float, step: int) -> None:
        """Record a number."""
        self._record(step, summary={"value": [{"tag": str(name), "simple_value": float(value)}]})

    def write_image(self, name: str, data: Mapping[Any, Any], step: int) -> None:
        """Record the images in `{variable: minibatch}`, each stretched to its own range.

        They are (channels, rows, columns), in grey or in the BGR order that readers give.
        """
        from tensorboardX.summary import make_image

        images = [x for variable, batch in data.items() for x in _images(variable, batch)]
        values = [
            {"tag": f"{name}/image/{number}", "image": make_image(_as_rgb_bytes(image))}
            for number, image in enumerate(images)
        ]
        self._record(step, summary={"value": values})

    def flush(self) -> None:
        """Make sure that everything is in the file."""
        if self._is_closed:
            raise RuntimeError("this TensorBoardProgressWriter is closed.")
        if self._events is not None:
            self._events.flush()

    def close(self) -> None:
        """Close the file. Nothing can be recorded afterwards."""
        if self._events is not None:
            self._events.close()
        self._is_closed, self._events = True, None

    def _record(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self._events is not None:
            self._events.write_event(Event(wall_time=time.time(), step=int(step), **content))
        self.flush()

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Span
    ) -> None:
        """Record the averages since the last report, against the number of minibatches."""
        step = self.total_training_updates()
        self.write_value("minibatch/avg_loss", recent_average(aggregate_loss, samples), step)
        self.write_value("minibatch/avg_metric", recent_average(aggregate_metric, samples), step)

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Record an epoch's averages, against its number."""
        self.write_value("summary/avg_loss", average(aggregate_loss, samples), summaries)
        self.write_value("summary/avg_metric", average(aggregate_metric, samples), summaries)

    def on_write_test_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Record a test's metric, against the number of training minibatches if there were any."""
        metric = average(aggregate_metric, samples)
        if trained := self.total_training_updates():
            self.write_value("minibatch/test_avg_metric", metric, trained)
        else:
            self.write_value("summary/test_avg_metric", metric, summaries)


def _graph_def(model: Function) -> bytes:
    from tensorboardX.proto.graph_pb2 import GraphDef

    def title(item: Any) -> str:
        return f"{item.name}_{item.uid}" if item.name else item.uid

    graph = GraphDef()
    for item in walk(model.root_node, 0):
        if isinstance(item, GraphNode):
            sources = [title(variable.producer or variable) for variable in item.inputs]
            graph.node.add(name=title(item), op=item.op_name, input=sources)
        else:
            graph.node.add(name=title(item), op=item.kind)
    return graph.SerializeToString()


def _images(variable: Any, batch: Any) -> np.ndarray:
    shape = (1, *variable.shape) if len(variable.shape) == 2 else variable.shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(f"images have 1 or 3 channels, rows and columns, unlike {variable!r}.")
    return Value.for_variable(variable, batch).contents.reshape(-1, *shape)


def _as_rgb_bytes(image: np.ndarray) -> np.ndarray:
    pixels = np.nan_to_num(image[::-1]).astype(np.float64).transpose(1, 2, 0)
    pixels = (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
    return np.broadcast_to(pixels.round(), (*pixels.shape[:2], 3)).astype(np.uint8)
