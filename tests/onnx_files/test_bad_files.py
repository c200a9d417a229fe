"""Files that are damaged, malformed or hostile get a clear error."""

import numpy as np
import onnx
import pytest
from onnx import helper

import graphkit as C
from tests.onnx_files.test_control_flow import floats, model_of, run

GOOD = "g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"


@pytest.fixture
def load(tmp_path):
    def write_and_load(model):
        path = tmp_path / "model" / "bad.onnx"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return C.Function.load(path, format=C.ModelFormat.ONNX)

    return write_and_load


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        C.Function.load(tmp_path / "absent.onnx", format=C.ModelFormat.ONNX)


@pytest.mark.parametrize("data", [b"", b"\xff" * 100, b"<html>Not found</html>", b"PK\x03\x04"])
def test_what_is_no_model(load, data):
    with pytest.raises(ValueError, match=r"bad\.onnx is not a valid ONNX model"):
        load(data)


def test_a_pointer_to_a_model(load):
    with pytest.raises(ValueError, match="git lfs pull"):
        load(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")


def test_a_file_cut_anywhere(load):
    model = model_of(GOOD)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ValueError, match="not a valid ONNX model"):
            load(data[:length])


def test_changed_bytes_load_or_are_a_value_error(load, rng):
    data, refused = model_of(GOOD).SerializeToString(), 0
    for place in range(len(data)):
        for byte in (0, 0xFF, *rng.integers(0, 256, 3)):
            try:
                load(data[:place] + bytes([byte]) + data[place + 1 :])
            except ValueError:
                refused += 1
    assert refused > len(data)


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("a = Add(x, y) y = Relu(a)", "takes 'y', which nothing before it computes"),
        ("y = Add(x, ghost)", "takes 'ghost'"),
        ("z = Relu(x)", "nothing computes the output 'y'"),
        ("y = Relu(x) y = Neg(x)", "'y' twice"),
        ("y = Add(x)", "Add"),
        ("y = Relu(x, x)", "Relu"),
        ("y = Add(x, i)", "Add"),
        ("y = Concat(x, x)", "Concat"),
        ('y = Softmax<axis = "last">(x)', "Softmax"),
        ("y = Softmax<axis = 1.0>(x)", "takes integers"),
        ("y = Softmax<axis = 5>(x)", "no axis 5"),
        ("y = Relu<slope = 1.0>(x)", "attribute 'slope'"),
        ("y = Transpose<perm = [0, 0]>(x)", "repeats an axis"),
        ("y = Reshape(x, i)", "cannot reshape"),
        ("y = MatMul(x, x)", "MatMul"),
        ("y = Pad(x, i)", "two widths"),
        ("y = GatherElements(x, i)", "do not fit"),
        ("y = GatherND(x, i)", "cannot index 2 axes with 3"),
        ("y = ScatterND(x, k, x)", "needs an operand of shape"),
        ("y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, i)", "needs an operand of shape"),
        ("y, at = TopK(x, k)", "cannot take 4 of 3"),
        ('y = Einsum<equation = "ij,jk">(x, x)', "to be equal"),
        ('y = Einsum<equation = "ij->ii">(x)', "does not fit"),
        ("y = DequantizeLinear(i, x)", "no axis|needs an operand"),
        ("y = If(c) <then_branch = t () => (a) { a = Neg(x) }>", "If"),
        ("y = Scan(x) <num_scan_inputs = 3, body = b (u) => (v) { v = Neg(u) }>", "Scan"),
        ('y = Loop(k, "", x) <body = b (u) => (v) { v = Neg(u) }>', "Loop"),
    ],
)
def test_malformed_graphs(load, nodes, problem):
    constants = "int64[3] i = {1, 1, 1}, int64[1] k = {4}"
    model = model_of(f"g (float[2, 3] x, bool c) => (float[A] y) <{constants}> {{ {nodes} }}")
    with pytest.raises(ValueError, match=problem):
        load(model)


def external(location, **place):
    model = model_of(GOOD)
    (tensor,) = model.graph.initializer
    tensor.ClearField("float_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model").mkdir()
    for folder in (tmp_path, tmp_path / "model"):
        (folder / "weights").write_bytes(np.float32([3, 4]).tobytes())
    (tmp_path / "model" / "link").symlink_to(tmp_path / "weights")


@pytest.mark.usefixtures("weights")
def test_external_data_comes_only_from_the_folder_of_the_model(load, tmp_path):
    assert load(external("weights")).parameters[0].value.tolist() == [3, 4]
    for location in ("../weights", tmp_path / "weights", "link", "absent"):
        with pytest.raises(ValueError, match="not a valid ONNX model"):
            load(external(location))
    with pytest.raises(ValueError, match="load it by its name"):
        C.Function.load(external("weights").SerializeToString(), format=C.ModelFormat.ONNX)


@pytest.mark.usefixtures("weights")
@pytest.mark.parametrize("place", [{"length": 2**50}, {"offset": 4}, {"offset": -1}], ids=str)
def test_external_data_that_the_file_does_not_have(load, place):
    with pytest.raises(ValueError, match="not a valid ONNX model"):
        load(external("weights", **place))


@pytest.mark.parametrize("dims", [[2**40], [2**62, 4], [3], [-2], [-1]])
def test_a_tensor_that_claims_what_it_does_not_hold(load, dims):
    model = model_of(GOOD)
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match="not a valid ONNX model"):
        load(model)


def calling(bodies):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = [f"{header} F{k} (x) => (y) {{ {body} }}" for k, body in enumerate(bodies)]
    return model_of("g (float[2] x) => (float[2] y) { y = local.F0(x) }" + " ".join(functions))


def test_functions_that_call_each_other(load):
    with pytest.raises(ValueError, match="call themselves"):
        load(calling(["y = local.F1(x)", "y = local.F0(x)"]))


def test_functions_that_double_sixty_times(load):
    doubling = [f"h = local.F{k}(x) y = local.F{k}(h)" for k in range(1, 61)]
    with pytest.raises(ValueError, match="over 1,000,000 nodes"):
        load(calling([*doubling, "y = Neg(x)"]))


def test_names_that_look_like_code_stay_names(load, backend, tmp_path):
    code = f"x\"'\n__import__('os').mkdir({str(tmp_path / 'ran')!r}) # {{0}} %s"
    takes, gives = [
        helper.make_tensor_value_info(code + end, onnx.TensorProto.FLOAT, [code, 2]) for end in "ab"
    ]
    node = helper.make_node("Neg", [takes.name], [gives.name], name=code)
    function = load(helper.make_model(helper.make_graph([node], code, [takes], [gives])))
    assert (function.arguments[0].name, function.output.name) == (takes.name, gives.name)
    np.testing.assert_array_equal(run(function, floats(3, 2))[0], -floats(3, 2))
    assert not (tmp_path / "ran").exists()


def test_one_error_lists_all_that_is_unsupported(load):
    text = """g (float[2, 2] x, string[2] s) => (float[2] y, string[2] t) {
        a = com.example.Fused(x) b = NoSuchOp(x) c = Cast<to = 14>(x) y = Sum(a, b, c)
        t = Identity(s)
    }"""
    with pytest.raises(ValueError, match="cannot run all") as caught:
        load(model_of(text))
    for problem in ("com.example", "NoSuchOp", "COMPLEX64", "STRING"):
        assert problem in str(caught.value)
