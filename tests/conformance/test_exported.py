"""Every graph that a recorded case evaluates gives the same values in onnxruntime, and imported."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
from graphkit.graph.apply import sources_of
from graphkit.graph.feeding import Feed, match_keys
from graphkit.graph.lowering import needed_inputs
from graphkit.ir import postorder
from graphkit.onnx.writing.export import Export
from tests.conformance.test_recorded import ATOL, CASES, RTOL, run_case

NOT_COMPARABLE = {"UserFunction", "Assign", "RandomDistribution", "RandomSample"}


def describe(variable):
    return variable.shape, variable.dtype, variable.dynamic_axes, variable.is_sparse


def describe_parameter(parameter):
    return parameter.name, parameter.value.tobytes()


def compare(function, arguments, wanted, opset):
    owners = [x.owner for x in postorder(function.outputs, sources_of) if x.owner is not None]
    needed = needed_inputs(function.outputs)
    fed = list(dict.fromkeys([*[x for x in function.signature if x in needed], *needed]))
    arguments, keys = match_keys(arguments, fed, function.arguments)
    arrays, continues = Feed(fed, keeps_sparse=False).arrays([arguments[key] for key in keys])
    if continues is not None or any(owner.op_name in NOT_COMPARABLE for owner in owners):
        return
    model = Export(function, opset).model()
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run(None, {x.name: y for x, y in zip(model.graph.input, arrays, strict=True)})
    imported = C.Function.load(model.SerializeToString(), format=C.ModelFormat.ONNX)
    assert list(map(describe, imported.signature)) == list(map(describe, fed))
    assert set(map(describe_parameter, imported.parameters)) <= set(
        map(describe_parameter, function.parameters)
    )
    again = imported.forward(dict(zip(imported.signature, map(arguments.get, keys), strict=True)))[
        1
    ]
    for output, got, twin in zip(function.outputs, results, imported.outputs, strict=False):
        want = wanted[output] if isinstance(wanted, dict) else wanted
        if output.has_batch_axis() and any(x.has_batch_axis() for x in fed):
            assert len(twin.dynamic_axes) == len(output.dynamic_axes)
        back = C.Value.create(twin, again[twin]).asarray()
        if output.has_sequence_axis():
            want = C.Value.create(output, want).asarray()
            assert not got[:, want.shape[1] :].any()
            got = got[:, : want.shape[1]]
        for result in (got, back):
            np.testing.assert_allclose(result, np.asarray(want), RTOL, ATOL, strict=True)


@pytest.mark.parametrize("label", CASES)
@pytest.mark.parametrize("opset", [17, 21])
def test_evaluated_graphs_match_in_onnxruntime_and_imported(label, opset, monkeypatch):
    evaluate, failures = C.Function.eval, []

    def evaluate_and_compare(function, arguments=None, outputs=None, *others, **options):
        wanted = evaluate(function, arguments, outputs, *others, **options)
        try:
            if outputs is None:
                compare(function, arguments, wanted, opset)
        except Exception as error:  # some cases catch errors themselves
            failures.append(error)
        return wanted

    monkeypatch.setattr(C.Function, "eval", evaluate_and_compare)
    with C.debugging.use_backend("reference"):
        run_case(label)
    if failures:
        raise failures[0]
