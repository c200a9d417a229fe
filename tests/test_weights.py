"""Weights by name, and safetensors files."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import graphkit as C
from graphkit.layers import LSTM, BatchNormalization, Dense, Embedding, Fold, Sequential


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with C.debugging.use_backend("reference"):
        yield


def values(model):
    return {path: x.value.tolist() for path, x in C.named_weights(model).items()}


def plain():
    return Sequential([Dense(4), C.relu, Dense(2, name="scores")])(C.input_variable(3))


def shared():
    twice = Dense(3, bias=False)
    return Dense(2, bias=False)(twice(twice(C.input_variable(3) * 2 + [1, 2, 3])))


def nested():
    def stage(name):
        return C.BlockFunction("Stage", name)(lambda x: Dense(3, bias=False)(x))

    return Sequential([stage(""), stage("middle"), stage("")])(C.input_variable(3))


def tied():
    embedding = Embedding(3, name="words")
    rows = embedding(C.input_variable(5))
    return C.times(embedding.E, rows)


def recurrent():
    x = C.sequence.input_variable(2)
    return C.splice(Fold(LSTM(2))(x), Fold(LSTM(2), name="back", go_backwards=True)(x))


def looped():
    cell = Dense(3, name="cell")
    return C.scan(lambda state, _: (cell(state), None), C.input_variable(3), length=4)[0]


def clashing():
    layers = [Dense(3, bias=False, name=name) for name in ("", "Dense_0", "a", "a", "a_1")]
    loose = [C.parameter(3, init=k, name=name) for k, name in enumerate(["a.W", "__metadata__"])]
    return Sequential(layers)(C.input_variable(3)) + loose[0] + loose[1]


def normalized():
    return BatchNormalization(name="n")(
        Embedding(weights=np.eye(3, dtype="f"))(C.input_variable(3))
    )


PATHS = {
    plain: "Dense_0.W Dense_0.b scores.W scores.b",
    shared: "Dense_0.W Dense_1.W",
    nested: "Stage_0.Dense_0.W middle.Dense_0.W Stage_1.Dense_0.W",
    tied: "words.E",
    recurrent: "LSTM_0.W LSTM_0.b LSTM_0.H back.LSTM_0.W back.LSTM_0.b back.LSTM_0.H",
    looped: "cell.W cell.b",
    clashing: "Dense_1.W Dense_0.W a.W a_2.W a_1.W a.W_1 __metadata___1",
    normalized: "Embedding_0.E n.scale n.bias n.aggregate_mean n.aggregate_variance "
    "n.aggregate_count",
}


@pytest.mark.parametrize("build", PATHS)
def test_paths_survive_every_kind_of_copy(build):
    model = build()
    assert sorted(C.named_weights(model)) == sorted(PATHS[build].split())
    model.save("m.model")
    copies = [model.clone(method) for method in ("share", "clone", "freeze")]
    for copy in (*copies, C.load_model("m.model"), pickle.loads(pickle.dumps(model))):
        assert list(values(copy).items()) == list(values(model).items())


@pytest.mark.parametrize("build", PATHS)
def test_weights_load_into_a_model_that_is_built_again(build, rng):
    model, again = build(), build()
    for weight in C.named_weights(model).values():
        weight.value = rng.uniform(size=weight.shape)
    C.save_weights(model, "w.safetensors")
    C.load_weights(again, "w.safetensors")
    assert values(again) == values(model)
    assert {k: x.tolist() for k, x in load_file("w.safetensors").items()} == values(model)


def test_unnamed_state_is_a_weight_and_a_number_in_a_formula_is_not():
    scale, bias, mean, variance = (
        C.parameter(2),
        C.parameter(2),
        *map(C.constant, np.eye(2, dtype="f")),
    )
    y = C.batch_normalization(C.input_variable(2) * 3, scale, bias, mean, variance, False)
    total = C.constant(0)
    weights = C.named_weights(C.combine(y, C.assign(total, total + 1)))
    assert list(weights) == ["Parameter_0", "Parameter_1", *[f"Constant_{k}" for k in range(4)]]
    assert [weights[f"Constant_{k}"] for k in (0, 1, 3)] == [mean, variance, total]


def test_filters_are_saved_in_their_own_order_whatever_their_layout(rng):
    model = C.layers.Convolution2D(3, 4)(C.input_variable((2, 5, 5)))
    before = values(model)
    model.W.storage().settle((2, 3, 1, 0))
    C.save_weights(model, "w.safetensors")
    assert {k: x.tolist() for k, x in load_file("w.safetensors").items()} == before


def foreign_normalization(channels):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[N, {channels}] x) => (float[N, {channels}] y) {{
            same = Identity(var)
            y = BatchNormalization(x, gamma, beta, mean, same)
        }}""")
    for name in ("gamma", "beta", "mean", "var"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(channels, "f"), name))
    return model.SerializeToString()


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("is_foreign", [True, False])
def test_an_imported_model_keeps_its_running_statistics(channels, is_foreign, rng):
    BatchNormalization()(C.input_variable(channels)).save("own.onnx")
    source = foreign_normalization(channels) if is_foreign else "own.onnx"
    model, again = C.load_model(source), C.load_model(source)
    if is_foreign:
        assert values(model)["mean"] == values(model)["y.running_variance"] == [1] * channels
    data = rng.normal(5, 3, (8, channels)).astype("f")
    trainer = C.Trainer(model, C.reduce_sum(model), C.sgd(model.parameters, 0))
    trainer.train_minibatch(data)
    assert np.abs(model.eval(data) - again.eval(data)).max() > 0.1
    C.save_weights(model, "w.safetensors")
    C.load_weights(again, "w.safetensors")
    np.testing.assert_array_equal(again.eval(data), model.eval(data))
    assert values(again) == values(model) == values(model.clone("clone"))


def test_one_error_lists_all_that_does_not_fit_and_nothing_changes():
    model = plain()
    before = values(model)
    given = {"Dense_0.W": np.ones((3, 4)), "Dense_0.b": np.full(4, 1e300), "w": np.ones((2, 4))}
    with pytest.raises(ValueError) as error:
        C.load_weights(model, given | {"extra": np.ones(7)}, rename={"w": "scores.W"})
    assert str(error.value).split("\n  ")[1:-1] == [
        "out of range: 'Dense_0.b' has 1e+300, which is no float32",
        "wrong shape: 'scores.W' (from 'w') is (2, 4), and the model has (4, 2)",
        "missing: 'scores.b' (2,)",
        "unexpected: 'extra' (7,)",
    ]
    assert values(model) == before
    with pytest.raises(ValueError, match=r"given twice: 'scores\.b', as 'a' and 'b'"):
        C.load_weights(model, {"a": [1, 2], "b": [3, 4]}, rename=lambda _: "scores.b")
    with pytest.raises(ValueError, match="wrong shape"):
        C.load_weights(model, {"scores.b": 1}, only="scores.b")


def test_a_part_is_loaded_or_saved_on_purpose():
    source = plain()
    C.save_weights(source, "all.safetensors")
    C.save_weights(source, "part.safetensors", only="*.W", skip=["scores.*"])
    assert list(C.read_weights("part.safetensors")) == ["Dense_0.W"]
    for options in ({"only": "Dense_0.*"}, {"skip": ["scores.*", "other.*"]}):
        model = Sequential([Dense(4), Dense(5, name="other")])(C.input_variable(3))
        before = values(model)
        C.load_weights(model, "all.safetensors", **options)
        assert values(model) == before | {"Dense_0.W": values(source)["Dense_0.W"]} != before
    with pytest.raises(ValueError, match="no weight matches 'dense"):
        C.load_weights(model, "all.safetensors", only="dense*")
    with pytest.raises(ValueError, match=r"missing: 'other\.W'"):
        C.load_weights(model, "all.safetensors", only="other.*")
    C.load_weights(model, {"other.b": np.ones(5), "x": 0}, rename={"x": None}, skip=["*W", "D*"])
    assert values(model)["other.b"] == [1] * 5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats_are_converted_and_a_models_own_are_kept(dtype):
    save_file({"w": np.array([1.5, -np.inf], dtype)}, "w.safetensors")
    for own in (np.float32, dtype):
        model = C.alias(C.parameter(2, dtype=own, name="w"))
        C.load_weights(model, "w.safetensors")
        C.save_weights(model, "again.safetensors")
        saved = C.read_weights("again.safetensors")["w"]
        assert (saved.dtype, saved.tolist()) == (own, [1.5, -np.inf])


def test_a_layer_that_was_never_applied_takes_its_shapes_from_the_file():
    layer = Dense(1)
    with pytest.raises(C.ShapeError, match="not known yet"):
        C.save_weights(layer, "w.safetensors")
    C.load_weights(layer, {"Dense_0.W": [[1], [10]], "Dense_0.b": [100]})
    assert layer(C.input_variable(2)).eval([[3, 4]]).item() == 143


def test_a_bad_file_is_refused():
    C.save_weights(plain(), "w.safetensors")
    Path("cut.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-4])
    save_file({"w": np.ones(2, ml_dtypes.float8_e4m3fn)}, "narrow.safetensors")
    plain().save("m.model")
    for name in ("cut.safetensors", "narrow.safetensors", "m.model"):
        with pytest.raises(ValueError, match=name):
            C.load_weights(plain(), name)
    with pytest.raises(FileNotFoundError):
        C.load_weights(plain(), "none.safetensors")
    with pytest.raises(TypeError, match="expected a model"):
        C.save_weights("w.safetensors", plain())


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    C.save_weights(plain(), path := Path("w.safetensors"))
    Path("usual").touch()
    assert path.stat().st_mode == Path("usual").stat().st_mode
    before = path.read_bytes()

    def fill_the_disk(arrays, draft):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr("safetensors.numpy.save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        C.save_weights(plain(), path)
    assert path.read_bytes() == before and len(list(Path().iterdir())) == 2
