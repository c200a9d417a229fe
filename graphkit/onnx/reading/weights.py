"""Copying tensors from mapped files into buffers, so that each weight is in memory once."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.onnx.reading.graphs import nodes_in, tensor_constant
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import dtype_of, is_external, size_of
from graphkit.onnx.reading.wire import OWN_FILE

#: So many bytes are copied before the file's pages are given back.
_CHUNK = 2**22


@contextlib.contextmanager
def mapped(path: Path) -> Iterator[Any]:
    """A file's bytes. They are read as they are used, unless it is a pipe or empty."""
    with path.open("rb") as file:
        try:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            mapping = None
        with contextlib.nullcontext(file.read()) if mapping is None else mapping as data:
            yield data


def _release(data: Any) -> None:
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)


class Weights(contextlib.ExitStack):
    """The external data of the model in `data`, which is the file at `path` if it has one."""

    def __init__(self, data: Any, path: Path | None) -> None:
        super().__init__()
        self._own, self._path = data, path
        #: Only the latest file stays open, since a model may have one for each tensor.
        self._open: dict[str, Any] = {}
        _release(data)

    def buffer(self, tensor: protos.TensorProto) -> Buffer:
        """A tensor's elements, in memory of their own."""
        dtype = dtype_of(tensor.data_type)
        data, start, length = self._place(tensor)
        if length != size_of(tensor) * dtype.itemsize:
            raise ValueError(f"the tensor {tensor.name!r} has {length} bytes, which do not fit it")
        buffer = Buffer.empty(tuple(tensor.dims), dtype)
        target = buffer.edit().reshape(-1).view(np.uint8)
        for done in range(0, length, _CHUNK):
            part = target[done : done + _CHUNK]
            part[...] = np.frombuffer(data, np.uint8, len(part), start + done)
            _release(data)
        if dtype == ir.BOOL:
            np.minimum(target, 1, out=target)
        return buffer

    def whole(self, tensor: protos.TensorProto) -> protos.TensorProto:
        """The tensor, or if its elements are elsewhere, a copy that holds them."""
        if not is_external(tensor):
            return tensor
        data, start, length = self._place(tensor)
        copy = protos.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        copy.raw_data = data[start : start + length]
        _release(data)
        return copy

    def _place(self, tensor: protos.TensorProto) -> tuple[Any, int, int]:
        entries = {x.key: x.value for x in tensor.external_data}
        if "location" not in entries:
            raise ValueError(f"the tensor {tensor.name!r} does not say which file it is in")
        data, start = self._file(entries["location"]), int(entries.get("offset", 0))
        length = int(entries.get("length", len(data) - start))
        if min(start, length) < 0 or start + length > len(data):
            raise ValueError(f"the tensor {tensor.name!r} lies beyond the end of its file")
        return data, start, length

    def _file(self, location: str) -> Any:
        if location == OWN_FILE:
            return self._own
        if self._path is None:
            raise NeedsName(f"the model's weights are in {location!r}; load it by its name.")
        if location not in self._open:
            self.close()
            self._open = {location: self.enter_context(mapped(_beside(self._path, location)))}
        return self._open[location]


class NeedsName(ValueError):
    """Bytes have no folder to find other files in."""


def _beside(model: Path, location: str) -> Path:
    """A file in the model's folder, or if the model is a link, in the folder that it leads to.

    Saving through a link puts the weights there. A Hugging Face cache has links for both.
    """
    folders = [model.resolve().parent, model.absolute().parent.resolve()]
    if not PurePath(location).anchor and os.pardir not in PurePath(location).parts:
        found = [x / location for x in folders if os.path.isfile(x / location)]
        if not found:
            raise ValueError(f"its weights are in {location!r}, which is not in its folder")
        path = found[0].resolve()
        if any(map(path.is_relative_to, folders)):
            if path.stat().st_nlink > 1:
                raise ValueError(f"its weights are in {location!r}, which has other hard links")
            return path
    raise ValueError(f"its weights are in {location!r}, which leads out of its folder")


def lift_external_tensors(graph: protos.GraphProto, weights: Weights) -> None:
    """Leave external data only in the graph's own initializers and `Constant` nodes.

    Those of inner graphs move out to such nodes, as a node's graphs are copied and saved with it.
    """
    lifted: list[protos.NodeProto] = []
    prefix = "graphkit: inner tensor "

    def lift(tensor: protos.TensorProto, name: str) -> protos.NodeProto:
        lifted.append(protos.NodeProto(op_type="Constant", output=[f"{prefix}{len(lifted)}"]))
        lifted[-1].attribute.add(name="value", type=protos.AttributeProto.TENSOR, t=tensor)
        return protos.NodeProto(op_type="Identity", input=lifted[-1].output, output=[name])

    for outer in graph.node:
        for node in [] if tensor_constant(outer) else list(nodes_in([outer])):
            if (tensor := tensor_constant(node)) and is_external(tensor):
                node.CopyFrom(lift(tensor, node.output[0]))
            for attribute in node.attribute:
                if is_external(attribute.t):
                    attribute.t.CopyFrom(weights.whole(attribute.t))
                tensors = attribute.g.initializer
                for position in reversed(range(len(tensors))):
                    if is_external(tensor := tensors[position]):
                        attribute.g.node.insert(0, lift(tensor, tensor.name))
                        del tensors[position]
    for node in lifted:
        graph.node.insert(0, node)
