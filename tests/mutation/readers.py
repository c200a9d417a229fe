"""For each reader: sound files, how to damage one, and how a user would go on to use it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

import graphkit as C
from graphkit.cntk_files.messages import Dictionary
from tests.cntk_files.samples import FOLDER, RECORDED
from tests.cntk_files.version_1.samples import RECORDED as VERSION_1
from tests.formats.test_models import RECURRENT
from tests.io.helpers import XY, contents
from tests.io.test_cbf import cbf_bytes
from tests.long_use.jobs import Job
from tests.mutation.mutations import in_archive, in_bytes, in_protobuf, in_text, in_version_1
from tests.ops.table import CASES

L = C.layers
#: A model that asks for more data than this is only loaded.
MAX_FED = 10**5


class Reader(NamedTuple):
    #: From a scratch file and whether the run is long, to the bytes of sound files.
    samples: Callable
    mutate: Callable
    #: Reads the file at a path, and uses what it holds.
    use: Callable


def texts(path, is_long):
    numbered = b"7 |x 1 -2.5e3 |y 0:1 2:.5\n7 |x 3 4\n|# a note\n9 |y 1:1e-3 |x 5 6 |other 1\n"
    return [numbered, b"\xef\xbb\xbf|x 1 2\t|y 2:1\r\n|y |x 0.1 0\r\n|x 16777217.5 0 |y 0:3"]


def drain(deserializer):
    source = C.io.MinibatchSource(deserializer, max_sweeps=1)
    while minibatch := source.next_minibatch(2):
        if all(np.prod(stream.sample_shape) < MAX_FED for stream in minibatch):
            contents(minibatch)


def functions(is_long):
    image, x = C.input_variable((2, 6, 6)), C.input_variable(3)
    convolutional = [
        L.Convolution2D((3, 3), 2, strides=2, pad=True),
        L.BatchNormalization(map_rank=1),
        L.MaxPooling((2, 2)),
        L.ConvolutionTranspose2D((2, 2), 1),
        L.Dense(3, activation=C.softmax),
    ]
    yield L.Sequential(convolutional)(image)
    yield L.Embedding(2)(C.sequence.input_variable(5, is_sparse=True))
    yield C.scan(lambda total, entry: (total * entry, total), x, x)[1]
    yield C.while_loop(lambda v: C.less(v[0], 3), lambda v: v + 1, x, max_steps=9)
    yield C.cond(x[0], C.tanh, C.exp, x)
    for build in RECURRENT.values():
        yield build(C.sequence.input_variable(3))
    for case in CASES[:: 1 if is_long else 8]:
        yield C.combine(case.build()[0])


def beyond_onnx():
    x, grid = C.input_variable(3), C.input_variable((4, 4))
    score = L.Dense(1, activation=C.tanh)(x)
    yield from (C.gradients(score, x), C.jvp(score, x, x), C.jacobian(score, x))
    yield C.custom_gradient(C.round, lambda grad, output, x: grad)(score)
    yield C.compute((4, 4), lambda i, j: grid[i - 1, j] * x[0] + i, boundary="wrap")
    yield C.compute(2, lambda i: C.sum_over(3, lambda k: grid[i + k, k] * x[k]))
    yield L.Dense(2)  # its shapes are still open


def saved(functions, path, format):
    for function in functions:
        function.save(path, format)
        yield path.read_bytes()


def own_models(path, is_long):
    imported = C.load_model(onnx_models(path, False)[0], format=C.ModelFormat.ONNX)
    models = [imported, *functions(is_long), *beyond_onnx()]
    for data in cntk_models(path, is_long) if is_long else ():
        with suppress(ValueError):  # some are there to be refused
            models.append(C.load_model(data))
    return [*saved(models, path, C.ModelFormat.CNTKv2)]


def onnx_models(path, is_long):
    models = [*saved(functions(is_long), path, C.ModelFormat.ONNX)]
    if is_long:
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
        models += [with_integers_fixed(x) for x in cases if "expanded" not in x.name]
    return models


def with_integers_fixed(case):
    """One of ONNX's node tests. Its shapes, axes and indices move into the file, to be mutated."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for declared, array in zip(model.graph.input, case.data_sets[0][0], strict=False):
        if isinstance(array, np.ndarray | np.generic) and array.dtype.kind == "i":
            tensor = onnx.numpy_helper.from_array(np.asarray(array), declared.name)
            model.graph.initializer.append(tensor)
    return model.SerializeToString()


def cntk_models(path, is_long):
    recorded = [array.tobytes() for key, array in RECORDED.items() if key.endswith("/file")]
    whole = [file.read_bytes() for file in sorted(FOLDER.glob("models/*.cntkmodel"))]
    return [data for data in recorded + whole if data.startswith(b"\x08")]


def in_cntk_model(data, rng):
    """The version is no field of `Dictionary`, so protobuf would move it from the front."""
    return data[:2] + in_protobuf(Dictionary)(data[2:], rng)


def version_1_models(path, is_long):
    return [array.tobytes() for key, array in VERSION_1.items() if key.endswith("/file")]


def run(function):
    feed = {}
    for x in function.arguments:
        shape = (2,) * len(x.dynamic_axes) + tuple(4 if n < 0 else n for n in x.shape)
        if not x.is_input or np.prod(np.maximum(shape, 1), dtype=float) > MAX_FED:
            return
        feed[x] = np.ones(shape, x.dtype)
    function.forward(feed)
    for first in map(C.combine, function.outputs[:1]):
        if first.parameters and np.dtype(first.dtype).kind == "f":
            first.grad({x: feed[x] for x in first.arguments}, first.parameters)


def checkpoints(path, is_long):
    job = Job()
    job.train()
    job.trainer.save_checkpoint(path.with_suffix(""), {"epoch": (1, np.arange(3))})
    return [path.read_bytes()]


def resume(path):
    job = Job()
    before = job.values()
    try:
        job.trainer.restore_from_checkpoint(path.with_suffix(""))
    except ValueError:
        assert job.values() == before and not job.trainer.total_number_of_samples_seen
        raise
    job.train(1)


READERS = {
    "ctf": Reader(texts, in_text, lambda path: drain(C.io.CTFDeserializer(path, XY))),
    "cbf": Reader(
        lambda *_: [cbf_bytes("<f4"), cbf_bytes("<f8")],
        in_bytes,
        lambda path: drain(C.io.CBFDeserializer(path)),
    ),
    "model": Reader(own_models, in_archive, lambda path: run(C.load_model(path))),
    "checkpoint": Reader(checkpoints, in_archive, resume),
    "cntk": Reader(cntk_models, in_cntk_model, lambda path: run(C.load_model(path))),
    "cntk1": Reader(version_1_models, in_version_1, lambda path: run(C.load_model(path))),
    "onnx": Reader(
        onnx_models,
        in_protobuf(onnx.ModelProto),
        lambda path: run(C.load_model(path, format=C.ModelFormat.ONNX)),
    ),
}
