"""Comparing an imported model with onnxruntime: as it is, saved, and exported again."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime

import graphkit as C
from tests.onnx_files.test_control_flow import load, run


def model_of(inputs, body, outputs="y", constants=None, opset=18):
    """`inputs` are declarations, and `constants` arrays by their names."""
    opsets = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3'
    text = f"<ir_version: 10, opset_import: [{opsets}]> g ({inputs}) => ({outputs}) {{ {body} }}"
    model = onnx.parser.parse_model(text)
    for name, value in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def in_runtime(data, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    peer = onnxruntime.InferenceSession(data, options)
    feed = {x.name: np.asarray(feed[x.name]) for x in peer.get_inputs()}
    return [x for y in peer.run(None, feed) for x in (y if isinstance(y, list) else [y])]


def assert_like_runtime(model, *cases):
    function = load(model)
    with tempfile.TemporaryDirectory() as folder:
        function.save(Path(folder, "m.model"))
        copies = [C.load_model(Path(folder, "m.model")), pickle.loads(pickle.dumps(function))]
        function.save(Path(folder, "m.onnx"))
        for arrays in cases:
            feed = dict(zip([x.name for x in model.graph.input], arrays, strict=True))
            found = [run(function, *arrays)]
            with C.debugging.use_backend("reference"):
                found += [run(copy, *arrays) for copy in copies]
            found.append(in_runtime(str(Path(folder, "m.onnx")), feed))
            wanted = in_runtime(model.SerializeToString(), feed)
            for results in found:
                for got, want in zip(results, wanted, strict=True):
                    np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)
    return function
