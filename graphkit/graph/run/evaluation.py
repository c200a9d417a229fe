"""The plans behind `eval`, `grad`, `forward` and `backward`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis
from graphkit.backends.buffer import Buffer
from graphkit.backends.interface import Request
from graphkit.device import DeviceDescriptor, running_on
from graphkit.graph.data import Value
from graphkit.graph.lower import Lowering, Tensor
from graphkit.graph.nodes import GraphNode, Variable, inputs_under, leaves_under, needed_inputs
from graphkit.graph.run.plan import Plan, Plans


def values_plan(
    plans: Plans, root: GraphNode, outputs: tuple[Variable, ...], is_training: bool = False
) -> Plan:
    """The plan that computes `outputs`."""
    key = ("values", outputs, is_training)
    if key not in plans:

        def build(lowering: Lowering) -> list[Tensor]:
            return [lowering.result(output) for output in outputs]

        known = inputs_under([*root.outputs, *outputs])
        plans[key] = Plan(needed_inputs(outputs), known, build, is_training)
    return plans[key]


def gradient_plan(
    plans: Plans,
    root: GraphNode,
    target: Variable,
    wrt: tuple[Variable, ...],
    outputs: tuple[Variable, ...],
) -> Plan:
    """The plan that computes the gradients of the sum of `target`, and then `outputs`."""
    key = ("gradient", target, wrt, outputs)
    if key not in plans:
        _require_differentiable(root, wrt)

        def build(lowering: Lowering) -> list[Tensor]:
            return _gradients(lowering, [target], wrt, None) + list(map(lowering.result, outputs))

        fed = needed_inputs([target, *wrt, *outputs])
        plans[key] = Plan(fed, inputs_under([*root.outputs, *outputs]), build, is_training=True)
    return plans[key]


def _require_differentiable(root: GraphNode, wrt: Sequence[Variable]) -> None:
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
) -> list[Tensor]:
    nodes = [lowering.tensor(target).masked(0) for target in targets]
    found = ir.gradients(nodes, [lowering.tensor(variable).node for variable in wrt], seeds)
    return [lowering.result(variable, node) for variable, node in zip(wrt, found, strict=True)]


class BackPropState(NamedTuple):
    """What `forward` keeps for `backward`, which computes the forward pass again from it."""

    root: GraphNode
    kept: tuple[Variable, ...]
    data: dict[Variable, Value]
    #: What the minibatch before it left for sequences that continue.
    carried: dict[GraphNode, np.ndarray]
    #: A copy of each buffer's value at the time.
    residents: dict[Buffer, np.ndarray]
    #: What the user functions returned.
    memory: dict[Any, Any]
    #: Each output's shape and lengths.
    extents: dict[Variable, tuple[Any, ...]]
    device: DeviceDescriptor | None


def forward(
    plans: Plans,
    root: GraphNode,
    arguments: Any,
    outputs: tuple[Variable, ...],
    kept: tuple[Variable, ...],
    device: DeviceDescriptor | None,
    as_numpy: bool,
) -> tuple[BackPropState, list[Any]]:
    """Compute `outputs`, and keep what it takes to differentiate `kept` at this point."""
    computed = (*outputs, *[x for x in kept if x not in outputs])
    plan = values_plan(plans, root, computed, is_training=True)
    call, arrays = plan.prepare(arguments)
    arguments, keys = plan.match(arguments)
    data = {x: Value.create(x, arguments[key]) for x, key in zip(plan.fed, keys, strict=True)}
    residents = {buffer: buffer.read().copy() for buffer in call.residents}
    carried, memory = dict(plan.carried), dict[Any, Any]()
    results = call(arrays if as_numpy else Request(arrays), memory)
    extents = dict(zip(computed, map(_extent, results), strict=True))
    state = BackPropState(root, kept, data, carried, residents, memory, extents, device)
    return state, results[: len(outputs)]


def _extent(result: np.ndarray | Value) -> tuple[Any, ...]:
    lengths = result.lengths if isinstance(result, Value) else None
    return result.shape, None if lengths is None else lengths.tolist()


def backward(
    plans: Plans,
    state: BackPropState,
    seeds: Mapping[Variable, Any],
    wrt: tuple[Variable, ...],
    as_numpy: bool,
) -> list[Any]:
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
    plan.carried.update(state.carried)
    with running_on(state.device):
        given = dict(zip(seed_inputs, seeds.values(), strict=True))
        call, arrays = plan.prepare(state.data | given, state.memory)
    for target, seed in zip(targets, arrays[len(plan.fed) - len(targets) :], strict=False):
        shape, lengths = state.extents[target]
        if seed.shape != shape or lengths != _extent(Value.for_variable(target, seeds[target]))[1]:
            raise ir.ShapeError(
                f"the gradient for {target!r} has shape {seed.shape}, but its value had shape "
                f"{shape}{'' if lengths is None else f' and lengths {lengths}'}."
            )
    residents = [state.residents[x] if x in state.residents else x.read() for x in call.residents]
    fed = [*arrays, *residents]
    return call(fed if as_numpy else Request(fed), state.memory)


def _backward_plan(targets: tuple[Variable, ...], wrt: tuple[Variable, ...]) -> Plan:
    seeds = [
        Variable(x.shape, x.dtype, dynamic_axes=_own_axes(x), name=f"gradient of {x.name or x.uid}")
        for x in targets
    ]

    def build(lowering: Lowering) -> list[Tensor]:
        nodes = []
        for variable, target in zip(seeds, targets, strict=True):
            seed, shape = lowering.tensor(variable), lowering.tensor(target).node.shape
            nodes.append(
                ir.assume_shape(
                    (seed.padded_to(shape[1]) if seed.is_sequence else seed).node, shape
                )
            )
        return _gradients(lowering, targets, wrt, nodes)

    fed = [*needed_inputs([*targets, *wrt]), *seeds]
    return Plan(fed, [], build, is_training=True, is_detached=True)


def _own_axes(variable: Variable) -> tuple[Axis, ...]:
    axes = variable.dynamic_axes
    return (axes[0], Axis.new_unique_dynamic_axis("gradient")) if len(axes) > 1 else axes
