"""Writes the archives of this folder: small version 1 files, with data and CNTK's results.

Run it with CNTK 2.7, from the project's root: python -m tests.cntk_files.version_1.record
"""

import json
import lzma
import tempfile
from functools import partial
from pathlib import Path

import cntk as C
import numpy as np
from cntk.debugging import save_as_legacy_model
from scipy.sparse import csr_matrix

from tests.cntk_files import record as version_2
from tests.cntk_files.record import ARRAYS, L, S, each, loaded, seq, store, twice, weights, x
from tests.cntk_files.version_1.old_files import described, old_files

#: The models of version 2's tests that are saved in this format too.
SHARED = """
    argmax attention average backward_fold batch_axis batch_normalization binary cast ceil_pooling
    clip_select convolution crop crop_automatic ctc delays differences edit_distance float64 gather
    gather_one gather_scatter global_pooling lstm ndcg negative_samples no_channels products
    reduce_all reduce_batch reductions reshapes response_normalization roipooling running_sum
    sequence_slices slices softmax_axis sparse splices squeeze to_sequence_like top_2_error
    transposed transposes two_outputs unfold unpooling whole_sequences
""".split()  # noqa: SIM905
#: CNTK cannot load or run these once it has saved them, or it gets them wrong. So their results
#: are those from before it saved them.
LOST = """
    attention batch_axis binary cast convolution crop depthwise gather newer_unary
    reduce_all sequence_sum slices to_sequence_like transposes whole_sequences
""".split()  # noqa: SIM905
UNARY = "abs acos asin cos cosh exp hardmax log negate reciprocal relu sigmoid sin sinh softmax"
UNARY += " sqrt stop_gradient tanh"
PADDED = [False, True, True]


def image_network(dtype=np.float32):
    with C.default_options(dtype=dtype, init=C.normal(0.3)):
        image, label = x(2, 9, 8, name="image"), x(3, name="label")
        stem = L.Convolution2D(3, 3, C.relu, pad=True, strides=2)(image)
        stem = L.BatchNormalization(map_rank=1)(stem)
        stem.find_by_name("aggregate_variance", depth=-1).value = np.ones(3, dtype)
        paths = L.Convolution2D(1, 2)(stem), L.AveragePooling((3, 3), pad=True)(stem)
        mixed = L.MaxPooling((3, 3), 2, pad=True)(C.splice(*paths, axis=0))
        scores = L.Dense(3)(L.Dropout(0.5)(mixed))
        return C.combine(
            C.plus(scores, weights(3, dtype=dtype), name="scores"),
            C.cross_entropy_with_softmax(scores, label),
        )


MODELS = {name: version_2.MODELS[name] for name in SHARED}
MODELS.update(
    image_network=image_network,
    image_network_float64=partial(image_network, np.float64),
    unary=lambda: each(UNARY, x(2, 3)),
    newer_unary=lambda: each("asinh atan atanh elu straight_through_impl tan", x(2, 3)),
    padded=lambda: C.convolution(weights(3, 2, 3, 3), x(2, 5, 4), auto_padding=PADDED),
    depthwise=lambda: C.convolution(weights(3, 1, 3, 3), x(3, 5, 4), auto_padding=PADDED, groups=3),
    volume=lambda: L.Convolution3D(2, 3, strides=(1, 2, 1))(x(2, 3, 4, 3)),
    line=lambda: L.Convolution1D(3, 2, pad=True)(x(3, 6)),
    dropped_axis=lambda: C.reduce_sum(x(3, 3, 3), 1, keepdims=False) + x(3, 3),
    reshaped_scalar=lambda: C.splice(C.reshape(C.reduce_max(x(2, 3)), 1), x(2)),
    layer_normalization=lambda: L.LayerNormalization()(x(2, 3)),
    two_axes=lambda: S.last(seq(2, sequence_axis=C.Axis("other"))) + S.first(seq(2)),
    sequence_sum=lambda: S.reduce_sum(seq(3)),
    sparse_labels=lambda: C.cross_entropy_with_softmax(seq(4), seq(4, is_sparse=True)),
    bidirectional=lambda: twice(
        lambda a, b: C.splice(L.Recurrence(L.RNNStep(2))(a), L.Recurrence(L.GRU(2), True)(b)),
        seq(3),
    ),
)

#: Files without results.
FILES = {
    "unsupported": lambda: C.top_k(C.pad(C.pad(C.one_hot(x(2), 3), [(1, 0)] * 2), [(0, 1)] * 2), 2),
}


def saved(function):
    with tempfile.TemporaryDirectory() as folder:
        save_as_legacy_model(function, folder + "/model")
        return Path(folder, "model").read_bytes()


def results(model, feed):
    feed = {
        argument: [csr_matrix(rows) for rows in value] if argument.is_sparse else value
        for argument, value in feed.items()
    }
    found = model.eval(feed)
    return [found[output] for output in model.outputs] if len(model.outputs) > 1 else [found]


def record(name, data, model):
    """Arguments go by name, or by uid if they have none. The outputs of `LOST` have numbers."""
    version_2.rng.seed(0)  # so that the versions of one model repeat each other, and compress
    feed = {argument: version_2.data_for(argument) for argument in model.arguments}
    for argument, value in feed.items():
        store(f"{name}/in.{argument.name or argument.uid}", value)
    for k, value in enumerate(results(model, feed)):
        store(f"{name}/out.{k}", value)
    ARRAYS[name + "/file"] = np.frombuffer(data, "u1")
    if name not in LOST:
        ARRAYS[name + "/description"] = np.array(json.dumps(described(model)))


def write(filename):
    """A zip member for each array would take more room than the arrays."""
    index = {key: [array.dtype.str, array.shape] for key, array in ARRAYS.items()}
    parts = [json.dumps(index).encode() + b"\n", *[array.tobytes() for array in ARRAYS.values()]]
    Path(__file__).with_name(filename).write_bytes(lzma.compress(b"".join(parts)))
    ARRAYS.clear()


if __name__ == "__main__":
    for name, build in MODELS.items():
        model = build()
        if name in LOST:  # the file has its outputs in another order
            named = [C.plus(output, 0, name=f"{k:02}") for k, output in enumerate(model.outputs)]
            model = C.combine(named)
        data = saved(model)
        record(name, data, model if name in LOST else loaded(data))
    for name, build in FILES.items():
        ARRAYS[name + "/file"] = np.frombuffer(saved(build()), "u1")
    write("saved.xz")
    for name, data in old_files():
        record(name, data, loaded(data))
    write("old.xz")
