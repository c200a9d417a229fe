"""A file's graph as it is stored: nodes and leaves that refer to each other by uid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkit.cntk_files.decoding import Refused
from graphkit.graph.function import Function

Attributes: TypeAlias = dict[str, Any]
#: Makes a node from its operands, in the file's order, and a `name`.
Builder: TypeAlias = Callable[..., Function]

#: CNTK's operations by their numbers, in rows of ten.
OP_NAMES = """
    Negate Sigmoid Tanh ReLU Exp Log Sqrt Floor Abs Reciprocal
    Softmax Hardmax TransposeAxes Where Slice Dropout Reshape Pooling SumAll Plus
    Minus ElementTimes Equal NotEqual Less LessEqual Greater GreaterEqual PackedIndex GatherPacked
    ScatterPacked Times TransposeTimes Convolution SquaredError
        CrossEntropyWithSoftmax ClassificationError PastValue FutureValue ReduceElements
    BatchNormalization Clip Select Splice Combine
        RandomSample RandomSampleInclusionFrequency ROIPooling Logistic OptimizedRNNStack
    ReconcileDynamicAxis LogSoftmax LogPlus CosDistance Sin Cos Pass Block Unpooling LambdaRank
    NDCG EditDistanceError NoOp LabelsToGraph StopGradient
        ELU ForwardBackward CosDistanceWithNegativeSamples OneHot Pow
    ToSequence ToSequenceLike UnpackSequence Assign Gather
        StableSigmoid RandomDistribution Sinh Cosh UnpackBatch
    ToBatch Asin Acos Pad Crop Atanh Asinh TopK Squeeze ConstantOp
    LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough
        Tan Atan ConvolutionSequenceShape
""".split()  # noqa: SIM905

_KINDS = {0: "Input", 2: "Parameter", 3: "Constant", 4: "Placeholder"}
#: Those of a `CompositeFunction` in CNTK 2.7, the last release.
_LAST_VERSION = 3


class Unsupported(Exception):
    """Names a thing in a file that graphkit does not have."""


@dataclass(frozen=True, eq=False)
class Leaf:
    """A variable that no node computes. `fields` is its record in the file."""

    uid: str
    kind: str
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Body:
    """The inside of a block. Its `placeholders` stand for the inputs of the block's node."""

    op_name: str
    root: str
    placeholders: list[str]


@dataclass(frozen=True, eq=False)
class Node:
    """An operation, and the uids of its operands."""

    uid: str
    op: str
    name: str
    inputs: list[str]
    attributes: Attributes
    body: Body | None = None


@dataclass(frozen=True)
class Model:
    """All nodes and leaves by uid, including those inside blocks, and the uid of the last node."""

    root: str
    nodes: dict[str, Node]
    leaves: dict[str, Leaf]

    def producer(self, uid: str) -> Node | None:
        """The node that computes a variable, even if the file also lists that as a placeholder."""
        return self.nodes.get(uid.rpartition("_Output_")[0])


def read_model(file: dict[str, Any]) -> Model:
    """The model in a decoded file."""
    if "Learners" in file:
        raise Refused(
            "holds the learners of a CNTK checkpoint. The model is in the file without '.ckp'"
        )
    if file["type"] != "CompositeFunction" or file["version"] > _LAST_VERSION:
        raise Refused("is a file of CNTK's, but not a model of CNTK 2.7 or earlier")
    leaves = {x["uid"]: Leaf(x["uid"], _KINDS[x["kind"]], x) for x in file["inputs"]}
    nodes = {x["uid"]: _node(x) for x in file["primitive_functions"]}
    if len(leaves) + len(nodes) < len(file["inputs"]) + len(file["primitive_functions"]):
        raise ValueError("two of its parts have the same uid")
    return Model(file["root"], nodes, leaves)


def _node(record: dict[str, Any]) -> Node:
    uid, name = record["uid"], record.get("name", "")
    if "user_defined_state" in record:
        return Node(uid, "UserFunction", name, record["inputs"], record["user_defined_state"])
    op = OP_NAMES[number] if (number := record["op"]) in range(len(OP_NAMES)) else f"op {number}"
    if op != "Block":
        return Node(uid, op, name, record["inputs"], record["attributes"])
    body = Body(
        record["block_function_op_name"],
        record["block_function_composite"]["root"],
        record["block_function_composite_arguments_map_keys"],
    )
    arguments = record["block_function_composite_arguments_map_values"]
    return Node(uid, op, name, arguments, record["attributes"], body)
