"""A version 1 network as the version 2 model that CNTK makes of it."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from graphkit.axis import Axis
from graphkit.cntk_files.decoding import Refused
from graphkit.cntk_files.model import Attributes, Leaf, Model, Node
from graphkit.cntk_files.version_1.network import Network, Record
from graphkit.cntk_files.version_1.payloads import DTYPE_NUMBERS
from graphkit.cntk_files.version_1.types import INCOMPLETE, OPS

_INPUTS = ("InputValue", "SparseInputValue")
_LEAVES = (*_INPUTS, "LearnableParameter")
_NO_SEQUENCE = "__noSequenceAxis"

#: For the first operands in version 2, their positions in the file.
_OPERAND_ORDERS = {
    "ClassificationError": (1, 0),
    "Clip": (2, 0, 1),
    "CrossEntropyWithSoftmax": (1, 0),
    "GatherPacked": (1, 0),
    "LambdaRank": (1, 0),
    "Logistic": (1, 0),
    "NDCG": (1, 0),
    "ScatterPacked": (2, 1, 0),
}


def converted(network: Network) -> Model:
    """The model. A node that graphkit lacks gets an op that says what it is."""
    return _Conversion(network).model()


class _Conversion:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._uids = _uids(network.records)
        self._leaves: dict[str, Leaf] = {}
        self._converted_deviations: set[Record] = set()

    def model(self) -> Model:
        records = self._network.records
        for record in records:
            if record.type in _LEAVES:
                self._leaves[self._uids[record]] = _leaf(record, self._uids[record])
        nodes = [self._node(x) for x in records if x.type not in (*_LEAVES, "DynamicAxis")]
        root = Node("root", "Combine", "", [*map(self._variable, _outputs(self._network))], {})
        return Model(root.uid, {node.uid: node for node in (*nodes, root)}, self._leaves)

    def _variable(self, record: Record) -> str:
        if record.type in _INPUTS and 0 in record.attributes["shape"]:
            raise ValueError(f"the input {_uid_and_name(record)[1]!r} has an axis of length 0")
        return self._uids[record] + ("" if record.type in _LEAVES else "_Output_0")

    def _constant(self, record: Record, value: object, name: str = "") -> str:
        """An operand that version 2 has and the node lacks."""
        uid, array = f"constant of {self._uids[record]}", np.asarray(value, record.dtype)
        self._leaves[uid] = _stored(uid, "Constant", name, array)
        return uid

    def _node(self, record: Record) -> Node:
        uid, name, stored = self._uids[record], _uid_and_name(record)[1], record.attributes
        inputs = [self._variable(x) for x in record.inputs]
        if record.type not in OPS or "problem" in stored:
            problem = (
                "without its settings" if record.type in INCOMPLETE else stored.get("problem", "")
            )
            return Node(uid, "Unsupported", name, inputs, {"what": f"{record.type} {problem}"})
        op, version = OPS[record.type], self._network.version
        order = (
            (1, 0) if op == "OptimizedRNNStack" and version >= 14 else _OPERAND_ORDERS.get(op, ())
        )
        if len(inputs) < max(len(order), 1):
            raise ValueError(f"the {record.type} node {name!r} has too few inputs")
        inputs[: len(order)] = [inputs[position] for position in order]
        if op in ("PastValue", "FutureValue") and len(inputs) == 1:
            inputs.append(self._constant(record, stored["initial_state"]))
        elif op == "Where":
            stored = stored | _scaling(stored["axis_name"])
        elif op == "Reshape" and _is_scalar_in_file(record.inputs[0]):
            stored = {"newShape": (1, *stored["newShape"])}  # CNTK takes its shape to be (1,)
        elif op == "Convolution":  # only Python can ask for groups, whose number is not stored
            stored = stored | {"may_have_groups": bool(_uid_and_name(record)[0])}
        elif record.type == "OutputMultiplexer":  # the second result of its input
            inputs[0] = f"{self._uids[record.inputs[0]]}_Output_1"
        elif op == "BatchNormalization":
            if len(inputs) == 5:
                inputs.append(self._constant(record, [0], f"{name}.run_sample_count"))
            if version < 13 and len(inputs) == 6:
                self._make_variance(record.inputs[4], stored["epsilon"])
        return Node(uid, op, name, inputs, stored)

    def _make_variance(self, record: Record, epsilon: float) -> None:
        """Early batch normalisation kept the inverse of the deviation."""
        if record.type != "LearnableParameter":
            raise ValueError(f"the statistic {record.name!r} has no stored value")
        if record not in self._converted_deviations:
            self._converted_deviations.add(record)
            leaf = self._leaves[self._uids[record]]
            with np.errstate(all="ignore"):  # it is 0 before training
                variance = np.asarray(1 / leaf.fields["value"] ** 2 + epsilon)
            self._leaves[leaf.uid] = replace(leaf, fields=leaf.fields | {"value": variance})


def _outputs(network: Network) -> list[Record]:
    """What is marked, what nothing uses and the statistics, in the order of their names."""
    used = {x for record in network.records for x in record.inputs}
    found = [x for x in network.records if x not in used or x.type in ("Mean", "InvStdDev")]
    outputs = [x for x in dict.fromkeys(found + network.marked) if x.inputs or x.type not in OPS]
    if not outputs:
        raise Refused("has no node that computes an output")
    return sorted(outputs, key=lambda record: record.name.encode("utf-16-be"))


def _is_scalar_in_file(record: Record) -> bool:
    """Whether it reduces all static axes and drops them."""
    stored = record.attributes
    return stored.get("axes") == (0,) and not stored["reductionKeepDimensions"]


def _uid_and_name(record: Record) -> tuple[str, str]:
    """`save_as_legacy_model` puts both into a node's name. Other nodes have no uid."""
    head, found, name = record.name.partition("__v2libname__")
    if found and head.startswith("__v2libuid__"):
        return head.removeprefix("__v2libuid__"), name
    return "", record.name


def _uids(records: list[Record]) -> dict[Record, str]:
    stated = [_uid_and_name(record)[0] for record in records]
    counts = Counter(stated)
    return {
        record: uid if counts[uid] == 1 and re.fullmatch(r"[A-Za-z]+\d+", uid) else f"node {k}"
        for k, (record, uid) in enumerate(zip(records, stated, strict=True))
    }


def _leaf(record: Record, uid: str) -> Leaf:
    name, stored = _uid_and_name(record)[1], record.attributes
    if record.inputs:
        raise ValueError(f"the {record.type} node {name!r} has inputs")
    if record.type not in _INPUTS:
        return _stored(
            uid, "Parameter" if stored["is_learned"] else "Constant", name, stored["value"]
        )
    fields = {
        "name": name,
        "data_type": DTYPE_NUMBERS[record.dtype],
        "dynamic_axis": [*_sequence_axes(stored["axis_name"]), Axis.default_batch_axis()],
        "is_sparse": record.type == "SparseInputValue",
    }
    return Leaf(uid, "Input", stored | fields)


def _stored(uid: str, kind: str, name: str, value: np.ndarray) -> Leaf:
    fields = {"name": name, "shape": value.shape, "value": value, "dynamic_axis": []}
    return Leaf(uid, kind, fields | {"data_type": DTYPE_NUMBERS[value.dtype]})


def _sequence_axes(name: str) -> list[Axis]:
    """Even the empty name, which most files have, is that of a sequence axis."""
    if name.startswith(_NO_SEQUENCE):
        return []
    return [Axis.default_dynamic_axis() if name.startswith("*") else Axis(name)]


def _scaling(axis_name: str) -> Attributes:
    """How many steps a Where leaves, if the name of its axis tells."""
    if axis_name.startswith(_NO_SEQUENCE):
        factor, offset = 0, 1
    elif match := re.search(r"_times_(\d{1,9})(?:_(plus|minus)_(\d{1,9}))?\Z", axis_name):
        factor, offset = int(match[1]), int(match[3] or 0) * (-1 if match[2] == "minus" else 1)
    elif match := re.search(r"_fixedSliceOf_(\d{1,9})\Z", axis_name):
        factor, offset = 0, int(match[1])
    else:
        return {}
    return {
        "newSequenceAxisLengthScalingFactor": factor,
        "newSequenceAxisLengthAdditiveFactor": offset,
    }
