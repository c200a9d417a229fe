"""A whole version 1 file: its nodes, the edges between them, and the groups that mark outputs."""

import re
from dataclasses import dataclass, field

import numpy as np

from graphkit.cntk_files.decoding import Refused
from graphkit.cntk_files.model import Attributes
from graphkit.cntk_files.version_1.payloads import PAYLOADS, PRECISIONS, Source
from graphkit.cntk_files.version_1.stream import Stream, encoded
from graphkit.cntk_files.version_1.types import OLD_NAMES, OPS

#: What CNTK 2.7, the last release, writes.
_LAST_VERSION = 31
_OUTPUT_GROUPS = ("CriterionNodes", "CriteriaNodes", "EvalNodes", "OutputNodes")
_OTHER_GROUPS = ("FeatureNodes", "LabelNodes", "NodesReqMultiSeqHandling", "PairNodes")

_PRECISION = b"|".join(re.escape(encoded(name)) for name in PRECISIONS)
#: What stands before a node's name.
_NODE_HEAD = re.compile(rb"(?:%b)?[A-Z]\0(?:\w\0)+\0\0\Z" % _PRECISION)
_MAX_HEAD_BYTES = 160


@dataclass(eq=False)
class Record:
    """A node as it is stored. Inputs and parameters are nodes too."""

    type: str
    name: str
    dtype: np.dtype
    attributes: Attributes
    inputs: list["Record"] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Network:
    """`marked` has the nodes that are outputs even if others use them."""

    version: int
    records: list[Record]
    marked: list[Record]


def read_network(data: bytes) -> Network:
    """The network in a file. Its arrays are views of `data`."""
    file = Source(data)
    file.expect("BCN")
    if file.skips("BVersion"):
        file.version = file.number("Q")
        file.expect("EVersion")
    if file.version > _LAST_VERSION:
        raise Refused(f"has the model version {file.version}, and CNTK's last is {_LAST_VERSION}")
    count = file.number("Q")
    file.expect("BNodeList")
    # The edges are read first, because their names help to get past a node of an unknown type.
    if (end := data.rfind(encoded("ENodeList", "BRelation"))) < 0:
        raise ValueError("its list of nodes has no end")
    rest = Stream(data, end)
    edges, marked = _edges(rest), _marked(rest)
    if count != len(edges):
        raise ValueError(f"it claims {count:,} nodes, but has the inputs of {len(edges):,}")
    records = _records(file, [name for name, _ in edges], end)

    by_name = {record.name.lower(): record for record in records}  # CNTK ignores case
    if len(by_name) < count or len({name.lower() for name, _ in edges}) < count:
        raise ValueError("two of its nodes have the same name")

    def named(name: str) -> Record:
        if name.lower() not in by_name:
            raise ValueError(f"it uses the node {name[:200]!r}, which is not in it")
        return by_name[name.lower()]

    for name, inputs in edges:
        named(name).inputs = [*map(named, inputs)]
    return Network(file.version, records, [*map(named, marked)])


def _edges(file: Stream) -> list[tuple[str, list[str]]]:
    file.expect("ENodeList", "BRelation")
    edges = []
    while not file.skips("ERelation"):
        edges.append((file.text(), file.texts()))
    return edges


def _marked(file: Stream) -> list[str]:
    file.expect("BRootNodes")
    names = []
    while group := next((x for x in _OUTPUT_GROUPS + _OTHER_GROUPS if file.skips(f"B{x}")), None):
        members = file.texts()
        names += members if group in _OUTPUT_GROUPS else []
        file.expect(f"E{group}")
    file.expect("ERootNodes", "ECN")
    return names


def _records(file: Source, names: list[str], end: int) -> list[Record]:
    if file.version < 7:
        file.dtype = _first_precision(file.data)
    records = []
    for following in [*names[1:], None][: len(names)]:
        if file.version >= 7:
            if (precision := file.text()) not in PRECISIONS:
                raise ValueError(f"the node before byte {file.position} has no known precision")
            file.dtype = PRECISIONS[precision]
        type, name = file.text(), file.text()
        if not re.fullmatch(r"\w{1,64}", type, re.ASCII):
            raise ValueError(f"the node before byte {file.position} has no type")
        type = OLD_NAMES.get(type, type)
        attributes = PAYLOADS[type](file) if type in PAYLOADS else {}
        if type not in OPS:  # its settings may have any length
            file.position = end if following is None else _start_of(following, file)
        records.append(Record(type, name, file.dtype, attributes))
    if file.position != end:
        raise ValueError(f"its list of nodes does not end at byte {file.position}")
    return records


def _first_precision(data: bytes) -> np.dtype:
    """Early files state their precision only in their matrices."""
    marker = b"d" + encoded("BMAT")
    is_double = (start := data.find(marker)) >= 0 and data.startswith(b"\x08", start + len(marker))
    return PRECISIONS["double" if is_double else "float"]


def _start_of(name: str, file: Stream) -> int:
    """Where the next node starts, given its name."""
    after_a_word = re.compile(rb"\w\0\0\0(?=%b)" % re.escape(encoded(name)))
    for at in (match.end() for match in after_a_word.finditer(file.data, file.position)):
        if head := _NODE_HEAD.search(file.data, max(at - _MAX_HEAD_BYTES, file.position), at):
            return head.start()
    raise ValueError(f"it has the inputs of the node {name[:200]!r}, but not the node")
