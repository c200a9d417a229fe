"""`apply`: a model as a function of its parameters."""

from collections.abc import Mapping
from typing import Any

from graphkit.graph.bodies import Body
from graphkit.graph.function import Function, as_function
from graphkit.graph.lower import Context, Role, Tensor
from graphkit.graph.nodes import (
    UNKNOWN_SHAPE,
    CloneMethod,
    Cloner,
    Takes,
    Variable,
    as_operands,
    as_variable,
    flatten_outputs,
)
from graphkit.graph.nodes.stored import fits
from graphkit.graph.operation import operation
from graphkit.graph.structures import leaves
from graphkit.ir import ShapeError

__all__ = ["apply"]


@operation(
    "Mode/apply", output_count=lambda results, **_: results, role=Role.ENCLOSES, takes=Takes.A_MIX
)
def _in_mode(
    *operands: Tensor, bound: int, results: int, is_training: bool, context: Context
) -> list[Tensor]:
    lowering = context.lowering
    outer, lowering.is_training = lowering.is_training, is_training
    found = context.enter(operands, runs_once=True)
    lowering.is_training = outer
    return found


def _paired(model: Function, parameters: Any) -> list[tuple[Variable, Any]]:
    own = model.parameters
    if isinstance(parameters, Mapping) and not any(isinstance(key, str) for key in parameters):
        stored = {*own, *model.constants}
        if strangers := [key for key in parameters if key not in stored]:
            raise ValueError(f"{strangers[0]!r} is not a parameter of the model.")
        return [(as_variable(key), value) for key, value in parameters.items()]
    if isinstance(parameters, Mapping) or len(values := leaves(parameters)) != len(own):
        raise ValueError(
            f"apply needs a value for each of the {len(own)} in model.parameters, in that order, "
            "or a dict whose keys are some of them."
        )
    return list(zip(own, values, strict=True))


def apply(model: Function, parameters: Any, *args: Any, training: bool | None = None) -> Function:
    """`model(*args)` with other values for its parameters. The model stays as it is.

    `parameters` has a value for each of `model.parameters`, or is a dict from some of them to
    values. Without `args`, the result has the model's own inputs.

    `training` switches dropout and batch normalisation on or off. By default they follow the call:
    a `Trainer` and `grad` train, and `eval` does not.

    >>> layer = C.layers.Dense(1, bias=False)(C.input_variable(2))
    >>> C.apply(layer, {layer.W: [[1], [10]]}, [3, 4]).eval()
    array([43.], dtype=float32)
    """
    if not isinstance(model, Function):
        raise TypeError(f"apply takes a model or a layer first, not {type(model).__name__}.")
    pairs = _paired(model, parameters)
    pairs += model.argument_map(*flatten_outputs(args)).items() if args else []
    substitutions = {x: x for x in model.arguments}
    for old, value in pairs:
        new = substitutions[old] = as_operands([old, value])[1]
        is_stored = old.is_parameter or old.is_constant
        if is_stored and new.shape != UNKNOWN_SHAPE and not fits(new.shape, old.shape):
            raise ShapeError(f"apply has a value of shape {new.shape} for {old!r}.")
    body = Body([])
    result = as_function(Cloner(CloneMethod.share, substitutions).root(model.root_node))
    if training is None:
        return result
    body.add(result.outputs)
    body.close()
    return body.enclosed_by(_in_mode, is_training=bool(training))
