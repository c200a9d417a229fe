"""Damaged and unsupported version 1 files."""

import pytest

import graphkit as C

from .samples import recorded_file
from .writing import File, dims, pack, text


@pytest.mark.parametrize("version", [4, 31])
def test_everything_unsupported_is_in_one_message(version):
    file = File(version)
    x = file.input(4, 4, 2)
    file.node("RowRepeat", x, payload=pack("Q", 3))
    file.node("Trace", x, payload=text("lookuptable3", "float") + b"\1")
    file.node("LookupTable", x, x)
    file.old_pooling("MaxPooling", x, (2, 2), (2, 2), layout=0)
    file.statistic("Mean", x, 32, is_computed=False)
    file.reduce(x, "Any", 1)
    file.node("RowRepeat", x, payload=pack("Q", 3))
    with pytest.raises(ValueError) as error:
        C.load_model(file.written())
    assert str(error.value) == (
        "the data uses what graphkit does not have: LookupTable; MaxPooling in the legacy (HWC) "
        "image layout; Mean that was never computed; RowRepeat (2 times); Trace; "
        "the reduction 'Any'."
    )


def test_nodes_whose_settings_cntk_does_not_save():
    with pytest.raises(ValueError, match=r"have: OneHot without its settings; Padding .*; TopK "):
        C.load_model(recorded_file("unsupported"))


def test_truncated_files(tmp_path):
    data = recorded_file("classifier_14")
    for length in range(8, len(data), 7):
        with pytest.raises(ValueError, match="damaged or incomplete"):
            C.load_model(data[:length])
    (tmp_path / "old.dnn").write_bytes(data[:-1])
    with pytest.raises(ValueError, match=r"old\.dnn is a damaged .*: the marker ECN is not at"):
        C.load_model(tmp_path / "old.dnn")


def weights(shape, rows, columns):
    head = b"d" + text("BMAT") + pack("Q", 4) + text("unnamed") + pack("iQQ", 0, rows, columns)
    return pack("f", 1) + shape + head + bytes(8) + text("EMAT")


DAMAGE = {
    "bytes too early": lambda f: f.node(
        "LearnableParameter", payload=weights(dims(2), 2**40, 2**20)
    ),
    "has 2 values": lambda f: f.node("LearnableParameter", payload=weights(dims(2**31, 9), 2, 1)),
    "claims 4,294,967,295 entries": lambda f: f.input(stored=pack("II", 2**32 - 1, 1)),
    "claims -1 entries": lambda f: f.node("Slice", "x", payload=pack("i", -1)),
    "axis 1,000,000": lambda f: f.node("RowStack", "x", "x", payload=pack("i", 10**6)),
    "node 'y', which is not in it": lambda f: f.node("Tanh", "y"),
    "an axis of length 0": lambda f: f.node("Tanh", f.input(6, 0, 2)),
    "the same name": lambda f: f.node("Tanh", "x", name="X"),
    "too few inputs": lambda f: f.node("Clip", "x", "x"),
    "no delay": lambda f: f.node("Tanh", f.node("Plus", "x", "sum", name="sum")),
    "no node that computes an output": lambda f: None,
    "does not end at byte": lambda f: f.node("Tanh", "x", payload=b"\1"),
    "cannot be built": lambda f: f.times(f.parameter(2, 5), "x"),
    "3 values for a sample": lambda f: f.statistic("Mean", "x", 3),
    "model version 32": lambda f: setattr(f, "version", 32),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_impossible_files(message):
    file = File()
    file.input(2, name="x")
    DAMAGE[message](file)
    with pytest.raises(ValueError, match=message):
        C.load_model(file.written())


def test_the_count_of_nodes_is_checked():
    data = recorded_file("classifier_14")
    at = data.index(text("BNodeList"))
    with pytest.raises(ValueError, match="claims 1,152,921,504,606,846,976 nodes"):
        C.load_model(data[: at - 8] + pack("Q", 2**60) + data[at:])
