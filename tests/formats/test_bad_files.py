"""A file that cannot be used gives a ValueError that says why, and a failed save loses nothing."""

import io
import json
import sys
import zipfile

import numpy as np
import pytest

import graphkit as C


@pytest.fixture
def model():
    return C.softmax(C.layers.Dense(2)(C.input_variable(3)))


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return (tmp_path / "model").read_bytes()


def replaced(saved, member, change):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == member else old.read(name))
    return result.getvalue()


def with_entry(saved, wanted_kind, **fields):
    def change(text):
        document = json.loads(text)
        [x for x in document["entries"] if x["kind"] == wanted_kind][-1].update(fields)
        return json.dumps(document)

    return replaced(saved, "document.json", change)


def test_a_truncated_file(saved):
    for length in range(4, len(saved), 53):
        with pytest.raises(ValueError, match="damaged or incomplete"):
            C.load_model(saved[:length])


def test_a_changed_weight(model, saved):
    damaged = bytearray(saved)
    damaged[saved.index(model.parameters[0].value.tobytes())] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        C.load_model(damaged)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"\x08\x02\x12\x11\n\x07version", "incomplete CNTK model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"<!DOCTYPE html>", "not saved by graphkit"),
    ],
)
def test_foreign_contents(contents, message):
    with pytest.raises(ValueError, match=message):
        C.load_model(contents)


def test_foreign_and_missing_files(model, tmp_path):
    model.save(tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"model\.onnx is an ONNX model, so only load_model"):
        model.restore(tmp_path / "model.onnx")
    np.savez(tmp_path / "arrays.npz", np.ones(2))
    for name, message in [
        ("arrays.npz", "zip"),
        ("no", "No such"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            C.load_model(tmp_path / name)
        assert name in str(caught.value)


def test_a_newer_version(saved):
    newer = replaced(saved, "graphkit.json", lambda _: '{"kind": "model", "version": 1000}')
    with pytest.raises(ValueError, match=r"version 1000 .* upgrade"):
        C.load_model(newer)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("Operation", {"key": "Future/op"}, "Future/op.*upgrade"),
        ("Operation", {"attributes": {"future": 1}}, "future.*upgrade"),
        ("Operation", {"kind": "Future"}, "Future.*upgrade"),
        ("Operation", {"inputs": [[99, 0]]}, "damaged"),
        ("Operation", {"inputs": []}, "damaged"),
        ("Input", {"shape": [4]}, "damaged"),
        ("Parameter", {"shape": [9]}, "damaged"),
        ("Block", {"inputs": [[2, 0]]}, "damaged"),
    ],
)
def test_inconsistent_entries(saved, kind, fields, message):
    with pytest.raises(ValueError, match=message):
        C.load_model(with_entry(saved, kind, **fields))


def test_a_cycle_without_a_delay(saved):
    root = json.loads(zipfile.ZipFile(io.BytesIO(saved)).read("document.json"))["root"]
    with pytest.raises(ValueError, match="past_value"):
        C.load_model(with_entry(saved, "Operation", inputs=[[root, 0]]))


def test_nothing_is_imported_or_unpickled(saved):
    user = {"kind": "UserFunction", "op_name": "X", "module": "this", "class": "X", "state": {}}
    with pytest.raises(ValueError, match="Import or define that class"):
        C.load_model(with_entry(saved, "Operation", **user))
    assert "this" not in sys.modules
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        C.load_model(replaced(saved, "arrays/0.npy", lambda _: pickled.getvalue()))


def test_a_failed_save_leaves_the_old_file(model, saved, tmp_path):
    model.custom_attributes["note"] = object()
    with pytest.raises(TypeError, match="cannot save the object"):
        model.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [saved]
