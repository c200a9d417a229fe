"""Files that CNTK 2.7 saved give the results that it gave."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import graphkit as C
from graphkit.cntk_files.messages import Dictionary

from .samples import FOLDER, RECORDED, assert_same, batch, field, recorded_file, records

OPERATIONS = [key.split("/")[0] for key in RECORDED if key.endswith("/description")]
NETWORKS = sorted((FOLDER / "models").glob("*.cntkmodel"))


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


def load(name):
    return C.load_model(recorded_file(name))


def results(model, feed):
    found = model.eval(feed)
    return [found[x] for x in model.outputs] if len(model.outputs) > 1 else [found]


def assert_gives_recorded(model, name):
    feed = {x: batch(RECORDED, f"{name}/in.{k}") for k, x in enumerate(model.arguments)}
    for k, found in enumerate(results(model, feed)):
        assert_same(found, batch(RECORDED, f"{name}/out.{k}"))


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    model = load(name)
    described = {
        "arguments": [[x.uid, x.name, list(x.shape), x.is_sparse] for x in model.arguments],
        "parameters": [[x.uid, x.name, list(x.shape)] for x in model.parameters],
        "outputs": [[x.name, list(x.shape), len(x.dynamic_axes)] for x in model.outputs],
    }
    assert described == json.loads(RECORDED[f"{name}/description"].item())
    assert_gives_recorded(model, name)


@pytest.mark.parametrize(
    "name", ["attention", "two_outputs", "unfold", "differences", "checkpoint"]
)
def test_saving_again_in_graphkits_format(name, tmp_path):
    load(name).save(tmp_path / "model")
    assert_gives_recorded(C.load_model(tmp_path / "model"), name)


@pytest.mark.parametrize("path", NETWORKS, ids=lambda path: path.stem)
def test_networks(path):
    model = C.load_model(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        feed = {x: batch(arrays, f"in.{x.name}") for x in model.arguments}
        for output, found in zip(model.outputs, results(model, feed), strict=True):
            assert_same(found, batch(arrays, f"out.{output.name}"))


@pytest.mark.parametrize("path", NETWORKS, ids=lambda path: path.stem)
def test_networks_convert_to_onnx(path, tmp_path):
    model = C.load_model(path)
    model.save(tmp_path / "model.onnx", format=C.ModelFormat.ONNX)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    with np.load(path.with_suffix(".npz")) as archive:
        arrays = dict(archive)
    for chosen in ([1], [0, 1, 2], [2, 0, 0, 1, 2]):
        feed = {}
        for x in model.arguments:
            rows = [batch(arrays, f"in.{x.name}")[k] for k in chosen]
            if x.has_sequence_axis():
                feed[f"{x.name}_lengths"] = lengths = np.array(list(map(len, rows)), np.int64)
                rows = [np.pad(row, [(0, max(lengths) - len(row)), (0, 0)]) for row in rows]
            feed[x.name] = np.stack(rows)
        for output, found in zip(model.outputs, session.run(None, feed), strict=False):
            for row, k in zip(found, chosen, strict=True):
                expected = batch(arrays, f"out.{output.name}")[k]
                assert_same(row[: len(expected)] if output.has_sequence_axis() else row, expected)


def test_blocks_keep_their_names():
    model = load("two_outputs")
    pair = model.find_by_name("pair")
    assert (model.name, pair.is_block, pair.op_name) == ("all", True, "Pair")
    layers = model.find_all_with_name("shared", depth=-1)
    assert [layer.op_name for layer in layers if isinstance(layer, C.Function)] == ["Dense"] * 2
    assert len(model.parameters) == 2


def test_a_checkpoints_model_goes_on_training():
    model = load("checkpoint")
    scores = C.combine(model.outputs[0])
    (image,), label = scores.arguments, C.input_variable(3)
    loss = C.cross_entropy_with_softmax(scores, label)
    trainer = C.Trainer(scores, (loss, None), [C.sgd(scores.parameters, 0.1)])
    feed = {image: RECORDED["checkpoint/in.0"], label: np.eye(3, dtype=np.float32)}
    losses = []
    for _ in range(20):
        trainer.train_minibatch(feed)
        losses.append(trainer.previous_minibatch_loss_average)
    assert losses[-1] < losses[0] / 2
    assert scores.find_by_name("aggregate_count", depth=-1).value == 3 + 20 * 3


def test_each_load_has_its_own_values_and_later_uids_are_new():
    first, second = load("checkpoint"), load("checkpoint")
    first.parameters[0].value = 7
    assert not (second.parameters[0].value == 7).any()
    numbers = [int(x.uid.removeprefix("Parameter")) for x in (*first.parameters, C.parameter(1))]
    assert numbers[-1] > max(numbers[:-1])


def test_float16():
    result = load("float16").eval(np.float16([[2, 4]]))
    assert_same(result, np.float16([[3, -9]]))


def test_open_graphs_are_completed_later():
    assert load("inferred").arguments[0].shape == (4,)
    model = load("open")
    assert [x.name for x in model.placeholders] == ["gap"]
    data = np.arange(12, dtype=np.float32).reshape(1, 4, 3)
    assert_same(model(C.input_variable((4, 3))).eval(data), data[:, None, :2] + data[:, None, 2:])


def test_random_operations():
    ones = np.ones((4, 1000), np.float32)
    dropout = load("dropout")
    assert_same(dropout.eval(ones), ones)
    assert (dropout.grad(ones) == 0).mean() == pytest.approx(0.25, abs=0.03)
    uniform, normal = results(load("random"), ones)
    assert (uniform.min(), uniform.max()) == pytest.approx((2, 3), abs=0.02)
    assert (normal.mean(), normal.std()) == pytest.approx((5, 2), abs=0.15)


def test_rnn_stack(rng):
    model = load("rnn_stack")
    built = C.optimized_rnnstack(*model.arguments, *model.parameters, 4, 2, True, "gru")
    data = [rng.random((4, 3), np.float32)]
    assert_same(model.eval(data), built.eval(data))


def in_large_layout(data):
    """As CNTK writes a file above 2 GB. There a float16 is followed by two stray bytes."""
    message, appendix = Dictionary.FromString(data), b""
    for record in records(message, "inputs"):
        if field(record, "kind").size in (2, 3):
            array = field(record, "value").array
            numbers = b"".join([*array.floats.runs, *array.doubles.runs])
            if array.data_type == 4:
                halves = np.frombuffer(numbers, np.float32).astype(np.float16)
                numbers = b"".join(half.tobytes() + b"\x34\xf8" for half in halves)
            appendix += numbers
            array.ClearField("floats")
            array.ClearField("doubles")
    head = message.SerializeToString()
    return b"ktnc" + len(head).to_bytes(4, "little") + head + appendix


@pytest.mark.parametrize("name", ["lstm", "float64", "float16"])
def test_layout_of_large_files(name):
    data = in_large_layout(recorded_file(name))
    for found, expected in zip(C.load_model(data).parameters, load(name).parameters, strict=True):
        assert_same(found.value, expected.value)
    for damaged in (data[:-1], data + b"\0" * 4):
        with pytest.raises(ValueError, match="damaged or incomplete"):
            C.load_model(damaged)


def test_importing_graphkit_does_not_import_protobuf():
    check = "import sys, graphkit; sys.exit('google.protobuf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
