"""The plans behind `eval`, `grad`, `forward` and `backward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.graph.apply import Apply, leaves_under
from graphkit.graph.lowering import Lowering, needed_inputs
from graphkit.graph.operands import flatten_outputs, is_symbolic
from graphkit.graph.plan import Plan, Plans
from graphkit.graph.variables import Variable


def as_variables(values: Any) -> tuple[Variable, ...]:
    """One variable or function, or a collection of them, as distinct variables."""
    variables = flatten_outputs([values] if is_symbolic(values) else values)
    if wrong := [value for value in variables if not isinstance(value, Variable)]:
        raise TypeError(f"expected variables or functions, but got {wrong[0]!r}.")
    return tuple(dict.fromkeys(variables))


def inputs_under(variables: Sequence[Variable]) -> list[Variable]:
    """Every input that the user may name in the data for `variables`."""
    return [leaf for leaf in leaves_under(variables) if leaf.is_input]


def values_plan(plans: Plans, root: Apply, outputs: tuple[Variable, ...]) -> Plan:
    """The plan that computes `outputs`."""
    if outputs not in plans:

        def build(lowering: Lowering) -> list[ir.Node]:
            return [lowering.result(output) for output in outputs]

        plans[outputs] = Plan(
            needed_inputs(outputs), inputs_under([*root.outputs, *outputs]), build
        )
    return plans[outputs]


def gradient_plan(
    plans: Plans,
    root: Apply,
    target: Variable,
    wrt: tuple[Variable, ...],
    outputs: tuple[Variable, ...],
) -> Plan:
    """The plan that computes the gradients of the sum of `target`, and then `outputs`."""
    key = ("gradient", target, wrt, outputs)
    if key not in plans:
        _require_differentiable(root, wrt)

        def build(lowering: Lowering) -> list[ir.Node]:
            return _gradients(lowering, [target], wrt, None) + list(map(lowering.result, outputs))

        fed = needed_inputs([target, *wrt, *outputs])
        plans[key] = Plan(fed, inputs_under([*root.outputs, *outputs]), build)
    return plans[key]


def _require_differentiable(root: Apply, wrt: Sequence[Variable]) -> None:
    if not wrt:
        raise ValueError(
            "there is nothing to differentiate for: pass wrt=, or declare an input with "
            "needs_gradient=True."
        )
    leaves = set(leaves_under(root.outputs))
    for variable in wrt:
        if variable not in leaves:
            raise ValueError(f"{variable!r} is not an input or a parameter of this function.")
        if not variable.needs_gradient:
            raise ValueError(
                f"{variable!r} has no gradient; declare inputs with needs_gradient=True."
            )


def _gradients(
    lowering: Lowering,
    targets: Sequence[Variable],
    wrt: Sequence[Variable],
    seeds: list[ir.Node] | None,
) -> list[ir.Node]:
    nodes = [lowering.tensor(target).node for target in targets]
    found = ir.gradients(nodes, [lowering.tensor(variable).node for variable in wrt], seeds)
    return [lowering.result(variable, node) for variable, node in zip(wrt, found, strict=True)]


class BackPropState(NamedTuple):
    """What `forward` keeps for `backward`, which computes the forward pass again from it."""

    root: Apply
    kept: tuple[Variable, ...]
    data: dict[Variable, np.ndarray]
    #: Each resident array with a copy of its value at the time, by the array's id.
    residents: dict[int, tuple[np.ndarray, np.ndarray]]
    #: What the user functions returned.
    memory: dict[Any, Any]
    shapes: dict[Variable, tuple[int, ...]]


def forward(
    plans: Plans,
    root: Apply,
    arguments: Any,
    outputs: tuple[Variable, ...],
    kept: tuple[Variable, ...],
) -> tuple[BackPropState, list[np.ndarray]]:
    """Compute `outputs`, and keep what it takes to differentiate `kept` at this point."""
    plan = values_plan(plans, root, (*outputs, *[x for x in kept if x not in outputs]))
    call, arrays = plan.prepare(arguments)
    data = {variable: array.copy() for variable, array in zip(plan.fed, arrays, strict=True)}
    residents = {id(array): (array, array.copy()) for array in call.residents}
    memory: dict[Any, Any] = {}
    results = call(arrays, memory)
    computed = zip((*outputs, *[x for x in kept if x not in outputs]), results, strict=True)
    shapes = {variable: result.shape for variable, result in computed}
    return BackPropState(root, kept, data, residents, memory, shapes), results[: len(outputs)]


def backward(
    plans: Plans, state: BackPropState, seeds: Mapping[Variable, Any], wrt: tuple[Variable, ...]
) -> list[np.ndarray]:
    """The gradients for `wrt`, given those of the outputs that `forward` kept."""
    targets = tuple(seeds)
    if not targets or any(target not in state.kept for target in targets):
        raise ValueError(f"root_gradients must be for outputs in keep_for_backward: {state.kept}.")
    key = ("backward", targets, wrt)
    if key not in plans:
        _require_differentiable(state.root, wrt)
        plans[key] = _backward_plan(targets, wrt)
    plan = plans[key]
    seed_inputs = plan.fed[-len(targets) :]
    call, arrays = plan.prepare(state.data | dict(zip(seed_inputs, seeds.values(), strict=True)))
    for target, seed in zip(targets, arrays[-len(targets) :], strict=True):
        if seed.shape != state.shapes[target]:
            raise ir.ShapeError(
                f"the gradient for {target!r} has shape {seed.shape}, but its value had shape "
                f"{state.shapes[target]}."
            )
    residents = [state.residents.get(id(array), (array, array))[1] for array in call.residents]
    return call([*arrays, *residents], state.memory)


def _backward_plan(targets: tuple[Variable, ...], wrt: tuple[Variable, ...]) -> Plan:
    seeds = [
        Variable(
            x.shape, x.dtype, dynamic_axes=x.dynamic_axes, name=f"gradient of {x.name or x.uid}"
        )
        for x in targets
    ]

    def build(lowering: Lowering) -> list[ir.Node]:
        nodes = [
            ir.assume_shape(lowering.tensor(seed).node, lowering.tensor(target).node.shape)
            for seed, target in zip(seeds, targets, strict=True)
        ]
        return _gradients(lowering, targets, wrt, nodes)

    return Plan([*needed_inputs([*targets, *wrt]), *seeds], [], build, is_detached=True)
