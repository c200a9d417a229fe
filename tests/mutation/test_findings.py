"""The smallest form of each kind of fault that damaged files have shown."""

import io
import json
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphkit as C
from graphkit.cntk_files.messages import Dictionary
from tests.cntk_files.samples import FOLDER
from tests.io.test_cbf import MAGIC, cbf_bytes
from tests.long_use.jobs import Job
from tests.mutation.readers import run

FLOAT = TensorProto.FLOAT


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(function):
    function.save("model")
    with open("model", "rb") as file:
        return file.read()


def repacked(data, member, change, method=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == member else old.read(name))
    return result.getvalue()


def edited(data, change):
    def in_text(text):
        change(document := json.loads(text))
        return json.dumps(document)

    return repacked(data, "document.json", in_text)


def last(document, kind):
    return [entry for entry in document["entries"] if entry["kind"] == kind][-1]


def dense():
    return C.combine(C.layers.Dense(2)(C.input_variable(3)), C.input_variable(1))


# ---- Sizes that a file only claims


def test_a_name_longer_than_a_cbf_file(tmp_path):
    data = bytearray(cbf_bytes())
    struct.pack_into("<I", data, data.rindex(MAGIC) + 17, 2**32 - 1)
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(ValueError, match="not a whole CBF file: it ends too early"):
        C.io.CBFDeserializer("data")


def test_a_member_longer_than_its_archive():
    data = bytearray(saved(dense()))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 20, 2**31)
    with pytest.raises(ValueError, match="claim more bytes than it has"):
        C.load_model(data)


def test_an_array_longer_than_its_member():
    def change(content):
        return content.replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }")

    with pytest.raises(ValueError, match=r"not of the size that its shape \(3000000000000,\)"):
        C.load_model(repacked(saved(C.tanh(C.parameter(3))), "arrays/0.npy", change))


def test_a_member_unpacks_to_no_more_than_it_states():
    data = repacked(saved(dense()), "graphkit.json", lambda _: bytes(2**25), zipfile.ZIP_DEFLATED)
    struct.pack_into("<I", data := bytearray(data), data.index(b"PK\1\2") + 24, 10)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="Bad CRC"):
            C.load_model(data)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_packing_whose_output_has_no_bound():
    with pytest.raises(ValueError, match="a method other than deflate"):
        C.load_model(repacked(saved(dense()), None, None, zipfile.ZIP_BZIP2))


# ---- graphkit's own models and checkpoints

ONE = {"$number": ["float32", 1]}
ENTRIES = [
    ("Parameter", {"name": {"$array": "arrays/0.npy"}}, "is missing, or is used twice"),
    ("Parameter", {"value": {"$number": ["S2000000000", 1]}}, "is not a number"),
    ("Parameter", {"value": ONE, "shape": [10**12]}, "has no value of its shape"),
    ("Input", {"dtype": None}, "lacks its shape, dtype or axes"),
    ("Input", {"dynamic_axes": None}, "lacks its shape, dtype or axes"),
    ("Input", {"serial": 1e15}, "for a node's serial"),
    ("Block", {"output_names": [7]}, "for a node's output name"),
    ("Combine", {"inputs": []}, "without outputs"),
]


@pytest.mark.parametrize(("kind", "fields", "problem"), ENTRIES)
def test_a_damaged_entry(kind, fields, problem):
    with pytest.raises(ValueError, match=f"^the data is damaged or incomplete: .*{problem}"):
        C.load_model(edited(saved(dense()), lambda document: last(document, kind).update(fields)))


def scanned(x):
    return C.scan(lambda total, entry: (total + entry, total), x, x)[1]


def looped(x):
    return C.while_loop(lambda v: C.less(v[0], 3), lambda v: v + 1, x, max_steps=9)


def delayed(x):
    return C.sequence.past_value(C.sequence.input_variable(3))


def stacked(x):
    return C.optimized_rnnstack(C.sequence.input_variable(3), C.parameter((-1, 1)), 2, 1)


OPTIONS = [
    (C.elu, {"alpha": []}, "needs a single number"),
    (C.elu, {"alpha": "x"}, "has 'x' for its alpha"),
    (lambda x: C.cast(x, np.float64), {"dtype": 0}, "dtype must be"),
    (lambda x: C.reduce_sum(C.input_variable(-1), 0), {"axis": "x"}, "options that its file has"),
    (lambda x: C.splice(x, x), {"axis": -(2**40)}, "a tensor has at most 64"),
    (lambda x: x**3, {"exponent": 2**40}, "an exponent from 1 to 16"),
    (scanned, {"checkpoint": 1.5}, "is not a shape"),
    (scanned, {"results": 2**40}, "do not fit its 2 outputs"),
    (looped, {"max_steps": None}, "options that its file has"),
    (delayed, {"offset": 1.5}, "has 1.5 for its offset"),
    (delayed, {"offset": 0}, "a time_step of at least 1"),
    (stacked, {"num_layers": 2**40}, "at most 1000 layers"),
]


def with_options(function, options):
    return edited(saved(function), lambda x: last(x, "Operation")["attributes"].update(options))


@pytest.mark.parametrize(("build", "options", "problem"), OPTIONS)
def test_a_damaged_option(build, options, problem):
    with pytest.raises(ValueError, match=problem):
        run(C.load_model(with_options(build(C.input_variable(3)), options)))


def test_a_whole_float_still_serves_as_a_count():
    loaded = C.load_model(with_options(C.input_variable(1) ** 3, {"exponent": 4.0}))
    assert loaded.eval([[2]]) == 16


STATES = [
    ({"rate_origin": [0]}, "for a learner's rate_origin"),
    ({"rate_origin": [10**6, 0]}, "starts after the learner's last step"),
    ({"progress": [None, 0, 0]}, "for a learner's progress"),
    ({"updates": -1}, "for a learner's updates"),
    ({"rule_numbers": "x"}, "for a learner's rule_numbers"),
]


def assert_refused_whole(change, problem, folder):
    with C.debugging.use_backend("reference"):
        job, file = Job(), folder / "run.ckp"
        job.trainer.save_checkpoint("run")
        file.write_bytes(edited(file.read_bytes(), change))
        trained = job.train(1)
    with pytest.raises(ValueError, match=f"^run.ckp is damaged or incomplete: .*{problem}"):
        job.trainer.restore_from_checkpoint("run")
    assert job.values() == trained


@pytest.mark.parametrize(("fields", "problem"), STATES)
def test_a_damaged_learner(fields, problem, tmp_path):
    assert_refused_whole(lambda x: x["learners"][0].update(fields), problem, tmp_path)


def test_a_damaged_schedule(tmp_path):
    assert_refused_whole(lambda x: x["learners"][0]["rate"].update(ends=[5]), "rate", tmp_path)


def test_a_damaged_dropout_rate(tmp_path):
    def change(document):
        (entry,) = [x for x in document["model"]["entries"] if x.get("key") == "Dropout/dropout"]
        entry["attributes"]["dropout_rate"] = 2

    assert_refused_whole(change, "dropout rate 2", tmp_path)


# ---- CNTK's models


def test_an_option_that_only_training_looks_at():
    data = (FOLDER / "models/convnet_bn.cntkmodel").read_bytes()
    model = Dictionary.FromString(data[2:])
    (nodes,) = [x.value.vector.values for x in model.entries if x.key == "primitive_functions"]
    fields = [field for x in nodes for field in x.dictionary.entries if field.key == "attributes"]
    for option in (x for field in fields for x in field.value.dictionary.entries):
        if option.key == "normalizationTimeConstant":
            option.value.tag = 0
    with pytest.raises(ValueError, match=r"damaged .*normalizationTimeConstant is not a number"):
        C.load_model(data[:2] + model.SerializeToString())


# ---- Graphs that any format can describe


def test_more_axes_than_an_array_has(backend):
    with pytest.raises(ValueError, match="65 axes, and one has at most 64"):
        C.reduce_sum(C.reshape(C.input_variable(1), (1,) * 64)).eval([[1]])


def test_more_elements_than_can_be_numbered(backend):
    x, image = C.input_variable(3), C.input_variable((1, 3, 3))
    with pytest.raises(MemoryError, match="not enough memory for"):
        C.reduce_sum(C.tile(x, 2**62)).eval([[1, 2, 3]])
    spread = C.convolution(np.ones((1, 1, 3, 3), "f"), image, dilation=(1, 2**62, 1))
    with pytest.raises(MemoryError, match="not enough memory for"):
        spread.eval(np.ones((1, 1, 3, 3), "f"))


@pytest.mark.parametrize("radius", [20, 10**5])
def test_a_wide_response_normalization(radius, backend, rng):
    x = C.input_variable((50, 2), np.float64)
    data = rng.normal(size=(3, 50, 2))
    sums = [(data[:, max(k - radius, 0) : k + radius + 1] ** 2).sum(axis=1) for k in range(50)]
    expected = data / (2 + 300 / (2 * radius + 1) * np.stack(sums, axis=1)) ** 0.75
    found = C.local_response_normalization(x, radius, 2, 300, 0.75).eval(data)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


# ---- ONNX


def imported(nodes, inputs, **constants):
    """`inputs` has each one's shape. All are floats, and the result is "y"."""
    declared = [helper.make_tensor_value_info(name, FLOAT, x) for name, x in inputs.items()]
    tensors = [numpy_helper.from_array(np.array(x), name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "", declared, [helper.ValueInfoProto(name="y")], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return C.load_model(model.SerializeToString(), format=C.ModelFormat.ONNX)


def node(operator, inputs, outputs="y", **attributes):
    return helper.make_node(operator, list(inputs), list(outputs), **attributes)


def loop_whose_condition_is_a_float():
    takes, gives = [[helper.ValueInfoProto(name=x) for x in side] for side in ("icv", "vv")]
    return node("Loop", "ngx", body=helper.make_graph([], "", takes, gives))


NODES = [
    (node("Not", "x"), {"x": [2]}, {}, "float32 for input 0 of Not, which ONNX forbids"),
    (node("Reshape", "xs"), {"x": [2]}, {"s": [2.0]}, "float64 for input 1 of Reshape"),
    (loop_whose_condition_is_a_float(), {"x": []}, {"n": 3, "g": True}, "condition of type float"),
    (node("RNN", "xww"), {"x": [1, 1, 2, 2], "w": [1, 2, 2]}, {}, "needs three axes"),
    (node("Slice", "xzzzz"), {"x": [2]}, {"z": [0]}, "a step of 0"),
    (node("Split", "x", num_outputs=2**40), {"x": [2]}, {}, "has 1 outputs, but num_outputs"),
    (
        node("ConvTranspose", "xx", auto_pad="SAME_UPPER", output_padding=[1000]),
        {"x": [1, 1, 3]},
        {},
        "a window that lies outside its operand",
    ),
]


@pytest.mark.parametrize(("damaged", "inputs", "constants", "problem"), NODES)
def test_a_damaged_node(damaged, inputs, constants, problem):
    with pytest.raises(ValueError, match=problem):
        run(imported([damaged], inputs, **constants))


def test_padding_of_the_batch_beyond_64_bits(backend):
    with pytest.raises(MemoryError, match="not enough memory for"):
        run(imported([node("Pad", "xp")], {"x": ["n"]}, p=[2**63 - 1, 0]))


def test_a_division_by_the_length_of_an_empty_axis():
    nodes = [node("Shape", "e", "n"), node("Concat", "nm", "s", axis=0), node("Reshape", "xs")]
    function = imported(nodes, {"x": [2, "k"], "e": ["n"]}, m=[-1])
    assert function.eval({"x": np.ones((2, 3), "f"), "e": np.ones(1, "f")}).shape == (1, 6)
    # In a Reshape, a length of 0 stands for the operand's.
    assert function.eval({"x": np.ones((2, 3), "f"), "e": np.ones(0, "f")}).shape == (2, 3)
