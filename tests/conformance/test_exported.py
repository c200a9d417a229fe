"""Every graph that a recorded case runs gives the same values in onnxruntime, and imported."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
from graphkit.graph.nodes.node import needed_inputs, sources_of
from graphkit.graph.nodes.operands import as_variables
from graphkit.graph.run.feeding import Feeder, match_keys
from graphkit.ir import postorder
from graphkit.onnx.writing.export import Export
from tests.conformance.test_recorded import ATOL, CASES, RTOL, run_case

NOT_COMPARABLE = {"UserFunction", "Assign", "RandomDistribution", "RandomSample"}
NOTHING_TO_COMPARE = [
    # Their graphs cannot be exported.
    "graph.assign",
    "graph.assign_running_mean",
    "graph.user_function",
    "graph.user_function_with_two_inputs",
    # They run no graph, or only to provoke errors.
    "graph.arguments_follow_the_expression",
    "graph.arguments_of_each_op",
    "graph.parameters_visit_right_operand_of_times_first",
    "graph.parameters_of_dense_stack",
    "graph.constants",
    "graph.variable_properties",
    "graph.function_properties",
    "graph.op_names",
    "graph.creating_parameters_and_constants",
    "graph.dtype_of_parameters_and_constants",
    "graph.initializer_spread",
    "graph.initializer_seed",
    "graph.repeated_names",
    "graph.grad_mistakes",
    "io.ctf_malformed_rows_raise",
    "io.minibatch_keys_and_shapes",
    "io.minibatch_mask",
    "io.load_copies_and_restore_overwrites",
    "layers.Convolution_dilated_shapes",
    "layers.Convolution_kernel_must_fit_without_padding",
    "layers.BatchNormalization_parameter_shapes",
    "layers.Dense_explicit_init",
    "ops.shape_errors_come_at_build_time",
    "sequences.cell_parameter_order_and_bias",
    "training.learner_update_by_hand",
    "training.schedule_lookup",
    "training.trainer_mistakes",
]


def describe(variable):
    return variable.shape, variable.dtype, variable.dynamic_axes, variable.is_sparse


def describe_parameter(parameter):
    return parameter.name, parameter.value.tobytes()


def compare(function, arguments, nameable, opset):
    """Returns how many numbers it has compared."""
    owners = [x.owner for x in postorder(function.outputs, sources_of) if x.owner is not None]
    needed = needed_inputs(function.outputs)
    fed = list(dict.fromkeys([*[x for x in function.signature if x in needed], *needed]))
    arguments, keys = match_keys(arguments, fed, nameable)
    given = [arguments[key] for key in keys]
    arrays, continues = Feeder(fed, keeps_sparse=False).arrays(given)
    if continues is not None or any(owner.op_name in NOT_COMPARABLE for owner in owners):
        return 0
    wanted = function.forward(dict(zip(fed, given, strict=True)))[1]
    model = Export(function, opset).model()
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run(None, {x.name: y for x, y in zip(model.graph.input, arrays, strict=True)})
    imported = C.Function.load(model.SerializeToString(), format=C.ModelFormat.ONNX)
    assert list(map(describe, imported.signature)) == list(map(describe, fed))
    assert set(map(describe_parameter, imported.parameters)) <= set(
        map(describe_parameter, function.parameters)
    )
    again = imported.forward(dict(zip(imported.signature, given, strict=True)))[1]
    count = len(function.outputs)  # the file gives the lengths of sequences after them
    for output, got, twin in zip(
        function.outputs, results[:count], imported.outputs[:count], strict=True
    ):
        want = wanted[output]
        if output.has_batch_axis() and any(x.has_batch_axis() for x in fed):
            assert len(twin.dynamic_axes) == len(output.dynamic_axes)
        back = C.Value.create(twin, again[twin]).asarray()
        if output.has_sequence_axis():
            want = C.Value.create(output, want).asarray()
            assert not got[:, want.shape[1] :].any()
            got = got[:, : want.shape[1]]
        for result in (got, back):
            np.testing.assert_allclose(result, np.asarray(want), RTOL, ATOL, strict=True)
    return sum(x.size for x in results[:count])


def graph_of(runner):
    """What a function, trainer or evaluator computes, and the inputs that its data may name."""
    if isinstance(runner, C.Trainer):
        return C.combine(runner._step._criteria), runner._step.nameable
    function = runner.evaluation_function if isinstance(runner, C.Evaluator) else runner
    return function, getattr(runner, "_nameable", function.arguments)


def compare_case(label, opset, monkeypatch):
    """Run a case, and compare each graph that it runs. Returns how many numbers that was."""
    counts, failures, seen, busy = [], [], [], []

    def watch(owner, name, only_once=False):
        method = getattr(owner, name)

        def watched(runner, arguments=None, *others, **options):
            result = method(runner, arguments, *others, **options)
            if busy or (only_once and any(runner is x for x in seen)):
                return result
            seen.append(runner)
            busy.append(True)  # comparing runs graphs too
            try:
                function, nameable = graph_of(runner)
                outputs = others[0] if others else options.get("outputs")
                if name in ("eval", "forward") and outputs is not None:
                    function = C.combine(list(as_variables(outputs)))
                counts.append(compare(function, arguments, nameable, opset))
            except Exception as error:  # some cases catch errors themselves
                failures.append(error)
            busy.clear()
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(C.Function, "eval")
    watch(C.Function, "forward")
    watch(C.Function, "grad", only_once=True)
    watch(C.Trainer, "train_minibatch", only_once=True)
    watch(C.Evaluator, "test_minibatch", only_once=True)
    with C.debugging.use_backend("reference"):
        run_case(label)
    if failures:
        raise failures[0]
    return sum(counts)


@pytest.mark.parametrize("label", [x for x in CASES if x not in NOTHING_TO_COMPARE])
@pytest.mark.parametrize("opset", [17, 21])
def test_graphs_match_in_onnxruntime_and_imported(label, opset, monkeypatch):
    assert compare_case(label, opset, monkeypatch) > 0


@pytest.mark.parametrize("label", NOTHING_TO_COMPARE)
def test_no_case_is_left_out_needlessly(label, monkeypatch):
    assert compare_case(label, 21, monkeypatch) == 0
