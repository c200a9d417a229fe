"""Version 1 files give the results that CNTK 2.7 gave."""

import json
import tracemalloc

import numpy as np
import pytest

import graphkit as C
from graphkit.cli import main
from tests.cntk_files.samples import assert_same, batch
from tests.cntk_files.test_models import results

from .old_files import described, old_files
from .samples import RECORDED, recorded_file
from .writing import File, pack

NAMES = [key.split("/")[0] for key in RECORDED if key.endswith(("/out.0", "/out.0.0"))]


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


def load(name):
    return C.load_model(recorded_file(name))


def recorded_feed(model, name):
    return {x: batch(RECORDED, f"{name}/in.{x.name or x.uid}") for x in model.arguments}


def assert_gives_recorded(model, name):
    is_reloaded = f"{name}/description" in RECORDED
    for k, found in enumerate(results(model, recorded_feed(model, name))):
        expected = batch(RECORDED, f"{name}/out.{k if is_reloaded else int(model.outputs[k].name)}")
        if not is_reloaded and not isinstance(found, list):  # a reduction keeps its axes now
            found, expected = found.squeeze(), expected.squeeze()
        assert_same(found, expected)


@pytest.mark.parametrize("name", NAMES)
def test_recorded_files(name):
    model = load(name)
    if f"{name}/description" in RECORDED:
        assert described(model) == json.loads(RECORDED[f"{name}/description"].item())
    assert_gives_recorded(model, name)


def test_the_old_files_are_those_that_cntk_ran():
    assert [name for name, data in old_files() if data != recorded_file(name)] == []


@pytest.mark.parametrize(
    "name", ["classifier_4", "recurrent_14", "statistics_14", "image_network", "last_steps_11"]
)
def test_converting(name, tmp_path, capsys):
    (source := tmp_path / "old.dnn").write_bytes(recorded_file(name))
    assert main(["inspect", str(source)]) == 0
    assert capsys.readouterr().out.startswith("format: CNTK\n")
    for target in ("new.model", "new.onnx"):  # each is run and compared, ONNX in onnxruntime
        assert main(["convert", str(source), str(tmp_path / target)]) == 0
    assert_gives_recorded(C.load_model(tmp_path / "new.model"), name)


@pytest.mark.parametrize("name", ["classifier_4", "classifier_31"])
def test_a_model_trains_on_with_its_own_criterion(name):
    model = load(name)
    errors, loss, scores = [C.combine(output) for output in model.outputs]
    trainer = C.Trainer(scores, (loss, errors), [C.sgd(model.parameters, 0.02)])
    before, losses = [x.value for x in model.parameters], []
    for _ in range(40):
        trainer.train_minibatch(recorded_feed(model, name))
        losses.append(trainer.previous_minibatch_loss_average)
    assert losses[-1] < losses[0] * 0.7
    assert all((x.value != old).any() for x, old in zip(model.parameters, before, strict=True))


def test_weights_stay_shared_whatever_shapes_they_are_used_in():
    file = File()
    weights = file.parameter(2, 6, value=np.arange(12).reshape(6, 2))
    file.times(weights, file.input(2, 3, name="a"))
    file.times(weights, file.input(6, name="b"))
    for _ in range(2):
        model = C.load_model(file.written())
        assert len(model.parameters) == 1
        found = results(model, {x: np.ones((1, 1, *x.shape), "f") for x in model.arguments})
        assert [x[0].tolist() for x in found[-2:]] == [[[30, 36]]] * 2
        file.node("Negate", weights)


def test_a_convolution_may_slide_along_the_channels(rng):
    file, taps = File(), np.float32([[1, 10, 100], [2, 0, -1]])
    filters = file.parameter(2, 3, value=taps.reshape(3, 2))
    file.convolution(filters, file.input(2, 2, 4), (1, 1, 3), 2, pads=(1,))
    image = rng.random((4, 2, 2), np.float32)
    padded = np.pad(image, [(1, 1), (0, 0), (0, 0)])
    expected = [sum(tap * padded[k : k + 4] for k, tap in enumerate(row)) for row in taps]
    assert_same(C.load_model(file.written()).eval([image[None]]), [np.concatenate(expected)[None]])


def test_a_convolution_inside_a_recurrence():
    file = File()
    filters, earlier = file.parameter(1, 4, value=1), file.delay("state", 2, 1, 2, initial=1)
    total = file.convolution(filters, earlier, (2, 1, 2), 1, (1, 1, 2))
    file.groups["Output"] = [file.node("Plus", total, file.input(2, 1, 2), name="state")]
    (found,) = C.load_model(file.written()).eval([np.ones((2, 2, 1, 2), "f")])
    assert found.reshape(2, 4).tolist() == [[5] * 4, [21] * 4]


def test_dilation_is_kept():
    file = File()
    filters = file.parameter(1, 2, value=[[1], [10]])
    file.convolution(filters, file.input(4, 1, 1), (2, 1, 1), 1, dilation=(2, 1, 1))
    found = C.load_model(file.written()).eval([np.float32([[[[1, 2, 3, 4]]]])])
    assert found[0].ravel().tolist() == [31, 42]


@pytest.mark.parametrize("codes", ["IQ", "QQ"], ids=["Windows", "Linux"])
def test_the_seeds_of_version_16(codes):
    file = File(16)
    first = file.node("Dropout", file.input(2), payload=pack(codes, 5, 0), name="first")
    file.node("Dropout", first, payload=pack(codes, 6, 0), name="last")
    model = C.load_model(file.written())
    nodes = [model.find_by_name(name).root_node for name in ("first", "last")]
    assert [node.attributes["seed"] for node in nodes] == [5, 6]


@pytest.mark.parametrize(("version", "cell"), [(13, "GRU"), (14, "gru")])
def test_rnn_stack(version, cell, rng):
    file = File(version)
    operands = file.input(3), file.parameter(2, 21)
    payload = pack("QQQ", 0, 1, 2) + f"{cell}\0".encode("utf-16-le") + file.since(14, pack("i", -1))
    file.node("RNN", *operands[:: -1 if version >= 14 else 1], payload=payload)
    model, data = C.load_model(file.written()), [rng.random((4, 3), np.float32)]
    built = C.optimized_rnnstack(*model.arguments, *model.parameters, 2, 1, False, "gru")
    assert_same(model.eval(data), built.eval(data))


def test_an_input_that_learns_needs_a_gradient():
    file = File()
    file.node("Plus", file.input(2, rate=1), file.input(2))
    assert [x.needs_gradient for x in C.load_model(file.written()).arguments] == [True, False]


def test_a_long_chain_needs_no_recursion():
    file = File()
    last = file.input(1)
    for _ in range(2001):
        last = file.node("Negate", last)
    assert C.load_model(file.written()).eval([np.float32([[3]])])[0].item() == -3


def test_memory_is_in_proportion_to_the_file():
    file = File()
    file.times(file.parameter(1000, 1000, value=1), file.input(10, 10, 10))
    data = file.written()
    C.load_model(data)  # what it imports does not count
    tracemalloc.start()
    try:
        C.load_model(data)
        assert tracemalloc.get_traced_memory()[1] < 2.5 * len(data)
    finally:
        tracemalloc.stop()
