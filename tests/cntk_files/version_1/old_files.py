"""Files as BrainScript and NDL wrote them, in each version. `record.py` has CNTK run them."""

import numpy as np

from tests.cntk_files.version_1.writing import File, dims, pack, text

MAXIMUM, AVERAGE = 1, 2


def described(model):
    """What a user sees of a model, in CNTK or in graphkit."""
    return {
        "arguments": [
            [x.name, list(x.shape), x.is_sparse, [axis.name for axis in x.dynamic_axes]]
            for x in model.arguments
        ],
        "parameters": [[x.name, list(x.shape)] for x in model.parameters],
        "outputs": [[x.name, list(x.shape), len(x.dynamic_axes)] for x in model.outputs],
    }


def classifier(f):
    """Has most of the fields that changed from version to version."""
    image = f.input(5, 4, 2, name="image")
    maps = f.convolution(f.parameter(2, 12), image, (3, 2, 2), 2, (1, 1, 2), (1, 1, 0))
    maps = f.node("RectifiedLinear", f.normalization(maps, 2))
    maps = f.old_pooling("MaxPooling", maps, (3, 2), (2, 1))
    maps = f.node("Dropout", maps, payload=f.since(16, pack("QQ", 5, 0)))
    hidden = f.node("Plus", f.times(f.parameter(4, 12), maps), f.parameter(4, 1))
    parts = f.slice(hidden, 1, 2, type="RowSlice"), f.reduce(hidden, "Max", 1)
    scores = f.node("RowStack", *parts, payload=f.since(3, pack("i", 1)), name="scores")
    label = f.node("Hardmax", f.input(3, name="label"))
    f.groups["Criterion"] = [f.node("CrossEntropyWithSoftmax", label, scores, name="ce")]
    f.groups["Eval"] = [f.node("ErrorPrediction", label, scores, name="Errors")]
    f.groups["Output"] = [scores]


def recurrent(f):
    """A peephole, a stabiliser and biases of shape [n, 1]."""
    words = f.times(f.parameter(3, 5), f.input(5, type="SparseInputValue", name="words"))
    earlier = f.delay("state", 3, 1, type="Delay" if f.version < 3 else "PastValue")
    steady = f.node("Scale", f.node("Exp", f.parameter(1, 1)), earlier)
    gate = f.node("Sigmoid", f.node("DiagTimes", f.parameter(3, 1), earlier))
    total = f.node(
        "Plus", f.node("Plus", f.times(f.parameter(3, 3), steady), words), f.parameter(3, 1)
    )
    f.node("ElementTimes", gate, f.node("Tanh", total), name="state")
    f.delay("state", 3, 1, type="FutureValue", offset=2)


def normalizations(f):
    x = f.input(3, 2, 2)
    for revision in (0x10001, 0x10002, 0x10003, 0x10004):
        f.normalization(x, 2, revision=revision)
    f.normalization(x, 12, spatial=False)


def convolutions(f):
    x = f.input(7, 6, 2)
    f.convolution(f.parameter(3, 18), x, (3, 3), 3, (2,), (1,))
    f.convolution(f.parameter(1, 12), x, (3, 2, 1), 1, (3, 2, 1), (1, 1, 0), is_2d=True)
    f.convolution(f.parameter(2, 18), x, (3, 3, 2), 2, (2, 2, 2), lower=(1, 2, 0), upper=(1, 1, 0))
    f.convolution(f.parameter(2, 24), x, (4, 3, 2), 2, (4, 3, 2), (1, 1, 0))


def across_channels(f):
    """Local response normalisation, in both of the ways that it was written."""
    f.convolution(f.parameter(1, 1, 3, 1, 1), f.input(3, 2, 5, 1), (1, 1, 3, 1), 1, pads=(1,))
    f.convolution(f.parameter(1, 1, 3, 1), f.input(3, 2, 5, 1), (1, 1, 3), 1, pads=(1,))


def transposed(f):
    x = f.input(3, 4, 2)
    options = {"kernel": (3, 3, 1), "maps": 2, "strides": (2, 2, 1), "transpose": True}
    f.convolution(f.parameter(2, 9), x, **options)
    f.convolution(f.parameter(2, 9), x, lower=(1, 1, 0), upper=(1, 1, 0), **options)
    f.convolution(f.parameter(2, 9), x, lower=(1, 0), upper=(1, 0), output=(6, 9, 1), **options)


def poolings(f):
    x = f.input(7, 6, 1)
    f.old_pooling("AveragePooling", x, (3, 2), (2, 3))
    for kind in (MAXIMUM, AVERAGE):
        f.pooling(x, kind, (3, 3), (2,), (1,))
        f.pooling(x, kind, (3, 3, 1), (2, 2, 1), lower=(1, 1, 0), upper=(1, 1, 0))
        f.pooling(x, kind, (3, 3), (2,), ceil=True)
        f.pooling(x, kind, (3, 3), (2,), lower=(1,), upper=(1,), ceil=True, include_pad=True)
    pooled = f.pooling(x, MAXIMUM, (2, 2), (2,))
    f.node("MaxUnpooling", pooled, x, payload=f.geometry((2, 2), (2,)))


def regions(f):
    corners = f.parameter(4, 2, rate=0, value=[[0, 16, 64, 80], [30, 0, 70, 50]])
    boxes = f.node("Plus", corners, f.input(4, 2))
    payload = dims(2, 3) + f.since(26, pack("id", 1, 0.05))
    pooled = f.node("ROIPooling", f.input(6, 6, 2), boxes, payload=payload)
    f.times(f.parameter(2, 12), pooled)


def statistics(f):
    x = f.input(2, 3)
    mean, spread = f.statistic("Mean", x, 6), f.statistic("InvStdDev", x, 6)
    f.node("Tanh", f.node("PerDimMeanVarNormalization", x, mean, spread))


def shapes(f):
    x = f.input(2, 3, 4, name="X")
    f.node("Reshape", "x", payload=pack("ii", 2, 0) + dims(0, 2))
    f.node("Reshape", x, payload=pack("ii", 0, 3) + dims(6))
    f.node("Transpose", x, payload=pack("ii", 1, 3))
    f.node("Transpose", f.input(2), payload=pack("ii", 1, 2))
    f.node("RowStack", x, x, payload=pack("i", 5))
    f.slice(x, -2, 2, axis=3)
    f.node("SumColumnElements", x)
    f.node("SumElements", x)
    for axis in (0, 2):
        f.reduce(x, "Plus", axis)


def early_shapes(f):
    f.node("Transpose", f.parameter(2, 3))
    f.times(f.parameter(2, 12), f.input(stored=pack("QQQ", 2, 3, 2)))
    f.node("Plus", f.input(2, 2, rows=3), f.parameter(3, 1, rate=0))
    f.node("Plus", f.input(2, 1, 3), f.parameter(2, 1, 3))
    f.groups["Criteria"] = f.groups.pop("Criterion")
    f.groups.update(
        ReqMultiSeqHandling=[], Eval=f.groups.pop("Eval"), Output=f.groups.pop("Output")
    )
    f.groups["Pair"] = []


def criteria(f):
    axis = f.node("DynamicAxis", name="__noSequenceAxis")  # CNTK's Logistic counts padding
    y, p = f.input(1, name="y", axis=axis), f.node("Sigmoid", f.input(1, name="p", axis=axis))
    f.node("SquareError", y, p)
    f.node("Logistic", f.node("Less", y, p), p)
    label, scores = f.node("Hardmax", f.input(4)), f.input(4)
    f.node("ErrorPrediction", label, scores, f.parameter(1, 1, rate=0, value=2))
    f.node("Clip", f.parameter(1, value=0.3), f.parameter(1, value=0.6), scores)
    f.node("If", label, f.node("Cosine", scores), scores)


def last_steps(f):
    """Two gathers whose results are on one axis."""
    axis, results = f.node("DynamicAxis", name="time"), []
    for type in ("FutureValue", "PastValue"):
        x = f.input(2, axis=axis)
        zeros = f.node("ReconcileMBLayout", f.parameter(1, rate=0, value=0), x)
        flags = f.delay(zeros, 1, type=type, initial=1)
        where = f.node("Where", flags, payload=f.since(11, text("WhereNodeAxis")))
        results.append(f.node("GatherPacked", f.node("PackedIndex", x, where), x))
    f.node("Plus", *results)


#: The versions in which each is written.
VERSIONS = {
    classifier: range(1, 32),
    recurrent: [1, 2, 3, 4, 14],
    normalizations: [4, 5],
    convolutions: [5, 18],
    across_channels: [14],
    transposed: [20],
    poolings: [23],
    regions: [25, 26],
    statistics: [4, 14],
    shapes: [14, 25],
    early_shapes: [2],
    criteria: [14],
    last_steps: [10, 11],
}


def old_file(build, version, dtype=np.float32):
    file = File(version, dtype)
    build(file)
    return file


def old_files():
    """Each file's name and bytes."""
    for build, versions in VERSIONS.items():
        for version in versions:
            yield f"{build.__name__}_{version}", old_file(build, version).written()
    for build, version in [(classifier, 4), (recurrent, 3), (recurrent, 14)]:
        yield f"{build.__name__}_{version}_float64", old_file(build, version, np.float64).written()
