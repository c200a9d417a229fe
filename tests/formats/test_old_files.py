"""Files of each version of the format, which must go on giving the results recorded with them.

They are never made again. `python -m tests.formats.test_old_files` adds those of a new version.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import graphkit as C
from graphkit.formats.archive import VERSION

HERE = Path(__file__).parent
IMAGES = [np.sin(np.arange(16 * n, dtype=np.float32) * n).reshape(n, 1, 4, 4) for n in (3, 2)]
LABELS = np.eye(2, dtype=np.float32)
EXTERNAL_STATE = {"epoch": 2, ("best", 1): [0.25, None]}


def trainer_for(scores, loss):
    learner = C.adam(scores.parameters, C.warmup_schedule(C.cosine_schedule(0.05, 20), 2), 0.9)
    return C.Trainer(scores, loss, learner)


def losses(trainer, count):
    for _ in range(count):
        trainer.train_minibatch({"images": IMAGES, "labels": LABELS})
        yield trainer.previous_minibatch_loss_average


def results(folder):
    scores, loss = map(C.combine, C.load_model(folder / "run").outputs)
    found = {"scores": scores.eval(IMAGES).tolist()}
    trainer = trainer_for(scores, loss)
    assert trainer.restore_from_checkpoint(folder / "run") == EXTERNAL_STATE
    layer = C.load_model(folder / "layer")
    return found | {
        "losses": list(losses(trainer, 3)),
        "layer": layer(C.constant(LABELS)).eval().tolist(),
    }


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_old_files_give_the_same_results(version):
    folder = HERE / f"version{version}"
    with C.debugging.use_backend("reference"):
        found = results(folder)
    for key, expected in json.loads((folder / "expected.json").read_text()).items():
        assert_allclose(found[key], expected, rtol=1e-5, atol=1e-6)


def imported_trainer(sign=1):
    """Version 1 kept the integers, and the weights of the branch, inside their nodes."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        g (int64[N] ids) => (float[N, 1] y) <bool yes = {1}> {
            bytes = Gather(table, ids)
            rows = Cast<to = 1>(bytes)
            y = If(yes) <
                then_branch = a () => (float[N, 1] u) { s = MatMul(rows, inner) u = Mul(s, w) },
                else_branch = b () => (float[N, 1] v) { v = Identity(w) }>
        }""")
    table, inner = np.arange(36_000).reshape(4, -1) % 5 * sign, np.full((9000, 1), 1e-4, "f")
    for name, values in {"table": table.astype(np.int8), "w": np.float32([[1]])}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    model.graph.node[2].attribute[0].g.initializer.append(
        onnx.numpy_helper.from_array(inner, "inner")
    )
    y = C.load_model(model.SerializeToString(), format=C.ModelFormat.ONNX)
    return C.Trainer(y, C.square(y), C.momentum_sgd(y.parameters, 0.1, 0.5))


def test_a_checkpoint_of_an_imported_model_fits_a_fresh_import(tmp_path):
    with zipfile.ZipFile(HERE / "version1/imported.zip") as files:
        files.extractall(tmp_path)
    restored, fresh = imported_trainer(), imported_trainer()
    restored.restore_from_checkpoint(tmp_path / "imported")
    with C.debugging.use_backend("reference"):
        for trainer in (fresh, fresh, restored):  # the checkpoint is from after one step
            trainer.train_minibatch({"ids": np.arange(4)})
    assert_allclose(restored.model.parameters[0].value, fresh.model.parameters[0].value, rtol=1e-6)
    with pytest.raises(ValueError, match="holds another graph"):
        imported_trainer(sign=-1).restore_from_checkpoint(tmp_path / "imported")


def record(folder):
    folder.mkdir()
    layers = [
        C.layers.Convolution2D(3, 2, C.relu, pad=True, bias=False),
        C.layers.BatchNormalization(map_rank=1),
        C.layers.MaxPooling((2, 2), strides=2),
        C.layers.Dropout(0.25),
        C.layers.Fold(C.layers.LSTM(3)),
        C.layers.Dense(2),
    ]
    scores = C.layers.Sequential(layers)(C.sequence.input_variable((1, 4, 4), name="images"))
    loss = C.cross_entropy_with_softmax(scores, C.input_variable(2, name="labels"))
    trainer, layer = trainer_for(scores, loss), C.layers.Dense(3, init_bias=0.5)
    list(losses(trainer, 2))
    trainer.save_checkpoint(folder / "run", EXTERNAL_STATE)
    layer.save(folder / "layer")
    expected = {
        "scores": scores.eval(IMAGES).tolist(),
        "losses": list(losses(trainer, 3)),
        "layer": layer(C.constant(LABELS)).eval().tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    record(HERE / f"version{VERSION}")
