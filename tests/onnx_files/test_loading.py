"""Where a model's weights come from, and what loading them costs."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphkit as C
from tests.onnx_files.test_control_flow import floats, model_of, run

TABLE = floats(300, 40)


def lookup(table=TABLE, body="y = Gather(table, i)", functions=""):
    model = model_of(f"g (int64[N] i) => (float[N, 40] y) {{ {body} }} {functions}")
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return model


def assert_looks_up(function, table=TABLE):
    np.testing.assert_array_equal(run(function, [299, 0])[0], table[[299, 0]], strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_weight_is_in_memory_once(tmp_path, dtype):
    table = np.ones((2**16, 40), dtype)
    onnx.save(lookup(table), tmp_path / "m.onnx")
    C.load_model(tmp_path / "m.onnx")  # for the imports
    tracemalloc.start()
    try:
        function = C.load_model(tmp_path / "m.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table.nbytes < peak < 1.1 * table.nbytes
    assert len(function.root_function.root_node.graph.SerializeToString()) < 200


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "uint64", "bool"])
@pytest.mark.parametrize("is_raw", [True, False])
def test_the_file_may_be_overwritten_afterwards(tmp_path, dtype, is_raw):
    table, path = (abs(TABLE) * 3).astype(int).astype(dtype), tmp_path / "m.onnx"
    model = lookup(table)
    (tensor,) = model.graph.initializer
    if not is_raw:
        tensor.CopyFrom(helper.make_tensor("table", tensor.data_type, table.shape, table.ravel()))
    onnx.save(model, path)
    function = C.load_model(path)
    path.write_bytes(b"")
    assert_looks_up(function, table)
    function.save(tmp_path / "m.model")
    assert_looks_up(C.load_model(tmp_path / "m.model"), table)


def test_weights_in_inner_graphs(tmp_path):
    text = """g (int64[N] i, bool c) => (float[N, 40] y) { y = If(c) <
        then_branch = t () => (a) { a = Gather(w, i) },
        else_branch = e () => (a) { w = Constant<value = float {0}>() a = Gather(w, i) }> }"""
    model = model_of(text)
    taken, other = [x.g for x in model.graph.node[0].attribute]
    taken.initializer.append(numpy_helper.from_array(TABLE, "w"))
    other.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(-TABLE))
    onnx.save(model, tmp_path / "m.onnx")
    C.load_model(tmp_path / "m.onnx").save(tmp_path / "m.model")
    function = C.load_model(tmp_path / "m.model")
    for flag, table in ((True, TABLE), (False, -TABLE)):
        np.testing.assert_array_equal(run(function, [7], flag)[0], table[[7]])


def test_local_functions_beside_more_than_protobuf_holds(tmp_path, monkeypatch):
    """The inliner, which serialises the model, must not be shown the weights."""
    import onnx.inliner

    sizes, inline = [], onnx.inliner.inline_local_functions
    monkeypatch.setattr(
        onnx.inliner, "inline_local_functions", lambda x: sizes.append(x.ByteSize()) or inline(x)
    )
    function = '<domain: "local", opset_import: ["": 18]> F (t, i) => (y) { y = Gather(t, i) }'
    model = lookup(body="y = local.F(table, i)", functions=function)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    assert_looks_up(C.load_model(tmp_path / "m.onnx"))
    assert sizes[0] < 1000


@pytest.fixture
def snapshot(tmp_path):
    """A folder of links into another, as in a Hugging Face cache."""
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshots" / "main").mkdir(parents=True)
    onnx.save(lookup(), blobs / "aa", save_as_external_data=True, location="m.data")
    (blobs / "m.data").rename(blobs / "bb")
    (folder / "m.onnx").symlink_to("../../blobs/aa")
    (folder / "m.data").symlink_to("../../blobs/bb")
    return folder


def test_links_into_the_folder_that_the_model_leads_to(snapshot):
    assert_looks_up(C.load_model(snapshot / "m.onnx"))


def test_links_to_anywhere_else(snapshot, tmp_path):
    (tmp_path / "blobs" / "bb").rename(tmp_path / "private")
    (tmp_path / "blobs" / "bb").symlink_to(tmp_path / "private")
    with pytest.raises(ValueError, match="leads out of its folder"):
        C.load_model(snapshot / "m.onnx")
    (tmp_path / "blobs" / "bb").unlink()
    (tmp_path / "blobs" / "bb").hardlink_to(tmp_path / "private")
    with pytest.raises(ValueError, match="hard links"):
        C.load_model(snapshot / "m.onnx")


def test_a_large_file_cut_or_changed(rng):
    data = lookup().SerializeToString()
    for length in rng.integers(1, len(data) - 30, 20):
        with pytest.raises(ValueError, match="not a valid ONNX model"):
            C.load_model(data[:length])
    model = lookup()
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(ValueError, match="48000 bytes, which do not fit"):
        C.load_model(model.SerializeToString())


def test_loading_leaves_out_the_slow_imports_and_onnx_works_afterwards(tmp_path):
    onnx.save(lookup(body="x = Gather(table, i) y = Mish(x)"), tmp_path / "m.onnx")
    code = """if True:
        import sys, graphkit
        model = graphkit.load_model(sys.argv[1])
        assert not {"onnx", "ml_dtypes"} & set(sys.modules)
        import onnx
        assert onnx.onnx_cpp2py_export.defs and onnx.onnx_ml_pb2.ModelProto is onnx.ModelProto
        model.save(sys.argv[1])
        onnx.checker.check_model(sys.argv[1])
    """
    subprocess.run([sys.executable, "-W", "error", "-c", code, tmp_path / "m.onnx"], check=True)
