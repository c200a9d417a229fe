"""Internal: the model files that CNTK saved, behind `Function.load`.

`messages` and `decoding` turn the bytes into dicts, and `model` those into nodes and leaves.
`idioms` finds the groups of nodes that are one operation here, `operators` has graphkit's operation
for each of CNTK's, and `building` applies them. `version_1` turns the older format into the same
nodes and leaves. See docs/cntk-files.md.
"""

from __future__ import annotations

from graphkit.graph.function import Function
from graphkit.ir import ShapeError

__all__ = ["is_cntk_file", "load"]

#: Version 2 starts with its first protobuf field, or above 2 GB with a magic number.
_VERSION_2 = (b"\x08\x01\x12", b"\x08\x02\x12", b"ktnc")
_VERSION_1 = "BCN\0".encode("utf-16-le")


def is_cntk_file(start: bytes) -> bool:
    """Whether a file that starts with these 8 or more bytes is one of CNTK's, of any version."""
    return start.startswith((*_VERSION_2, _VERSION_1))


def load(data: bytes, subject: str = "the data") -> Function:
    """The graph in a model file. Any fault in it is a ValueError that starts with `subject`."""
    # Few programs open such a file, so the others do not wait for protobuf.
    from graphkit.cntk_files import version_1
    from graphkit.cntk_files.building import build
    from graphkit.cntk_files.decoding import Refused, decode
    from graphkit.cntk_files.model import read_model

    if not is_cntk_file(data):
        raise ValueError(f"{subject} was not saved by CNTK.")
    try:
        if data.startswith(_VERSION_1):
            return version_1.load(data)
        return build(read_model(decode(data)))
    except Refused as error:
        raise ValueError(f"{subject} {error}.") from error.__cause__
    except ShapeError as error:
        raise ValueError(f"{subject} has a graph that cannot be built: {error}") from error
    except MemoryError:
        raise
    except Exception as error:  # any field of a damaged file may be missing or of another type
        problem = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{subject} is a damaged or incomplete CNTK model: {problem}") from error
