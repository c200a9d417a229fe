"""Internal: what an exported file says of its graph that ONNX has no words for."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

_KEY = "graphkit"
#: The `doc_string` of a `Where` that only puts back a NaN or -inf that a runtime may have lost.
MENDING = "graphkit: the same as input 1, but for NaN and -inf"


class Metadata(NamedTuple):
    """Values are given by their names in the file."""

    #: The initializers that are trainable, with their own names; None in a file from elsewhere.
    parameters: dict[str, str] | None = None
    #: The inputs that have no batch axis, or are sparse, or have a gradient.
    unbatched: list[str] = []  # noqa: RUF012
    sparse: list[str] = []  # noqa: RUF012
    differentiable: list[str] = []  # noqa: RUF012
    #: For each input or output that is a sequence: its axis, and the value that has its lengths.
    sequences: dict[str, list[str]] = {}  # noqa: RUF012

    def write(self, model: Any) -> None:
        """Put it into a model."""
        model.metadata_props.add(key=_KEY, value=json.dumps(self._asdict()))

    @staticmethod
    def read(model: Any) -> Metadata:
        """What a model has of it."""
        found = {x.key: x.value for x in model.metadata_props}
        fields = json.loads(found.get(_KEY, "{}"))
        return Metadata(**{name: fields[name] for name in Metadata._fields if name in fields})
