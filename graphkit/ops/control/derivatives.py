"""Derivatives as graphs, which can be evaluated, trained on, exported and differentiated again.

A derivative shares the training mode and the dropout masks of the call that it is part of. For a
variable that the value does not depend on, it is 0.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from graphkit import ir
from graphkit.graph.bodies import Body, argument, functions_like
from graphkit.graph.lower import Context, Role, Tensor, align
from graphkit.graph.nodes import Takes, Variable, as_variable, flatten_outputs
from graphkit.graph.operation import operation
from graphkit.graph.structures import is_leaf, leaves, leaves_like, rebuilt
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.control.gained_axes import require_one_meaning
from graphkit.ops.control.jacobians import jacobians
from graphkit.ops.tensor.structure import stop_gradient, zeros_like

__all__ = ["custom_gradient", "gradients", "hessian", "jacobian", "jvp"]

#: Internal: whether a user's rule for a derivative is being traced.
is_in_rule = ContextVar("is_in_rule", default=False)


def _fitted(given: Tensor, like: Tensor, what: str) -> Node:
    """`given`, broadcast to the shape of `like`."""
    (node, model), axes = align(given, like)
    if (
        axes != like.axes
        or ir.broadcast_shapes(node.shape, model.shape) != model.shape
        or given.rank > like.rank
    ):
        raise ShapeError(f"needs {what} that has, or broadcasts to, the shape of what it is for.")
    return ir.assume_shape(ir.broadcast(node, model.shape), like.node.shape)


def _like(variable: Tensor, derivative: Node) -> Tensor:
    tensor = variable.holding(derivative)
    return tensor.repadded() if tensor.is_sequence and tensor.steps.current is None else tensor


def _real_steps(y: Tensor) -> Node:
    return y.node if y.is_sequence and y.steps.current is not None else y.masked(0)


def _as_structure(values: Any) -> Any:
    """Derivatives for a plain tuple, or for a function's outputs, come as a list."""
    is_kept = is_leaf(values) or isinstance(values, Mapping) or hasattr(values, "_make")
    return values if is_kept else list(rebuilt(values, leaves(values)) or ())


@operation(
    "Gradients/gradients",
    output_count=lambda variables, **_: variables,
    role=Role.DIFFERENTIATES,
    takes=Takes.ONLY_FLOATS,
)
def _gradients(*operands: Tensor, variables: int, values: int, context: Context) -> list[Tensor]:
    if context.lowering.step is not None:
        require_one_meaning(context.node)
    wrt, ys, given = (
        operands[:variables],
        operands[variables:][:values],
        operands[variables + values :],
    )
    seeds = [_fitted(seed, y, "a grad_y") for seed, y in zip(given, ys, strict=False)]
    found = ir.gradients([*map(_real_steps, ys)], [x.node for x in wrt], seeds or None)
    return list(map(_like, wrt, found))


def _paired(values: Any, others: Any = None, what: str = "") -> tuple[list[Variable], list[Any]]:
    if not (variables := leaves(values)):
        raise ValueError("a derivative needs a value and a variable, but got none.")
    if others is None or is_leaf(values):
        return list(map(as_variable, variables)), [] if others is None else [others]
    return list(map(as_variable, variables)), leaves_like(values, others, what)


def gradients(y: Any, wrt: Any, grad_y: Any = None) -> Any:
    """The gradient of the sum of `y`, weighted by `grad_y`, for a variable or a structure of them.

    They may be inputs, parameters or values in between. The sum runs over the batch too, so with a
    batch axis each sample gets its own gradient, and a parameter gets their total.

    >>> x = C.input_variable(())
    >>> slope = C.gradients(x * x * x, x)
    >>> slope.eval([1, 2]), C.gradients(slope, x).eval([1, 2])
    (array([ 3., 12.], dtype=float32), array([ 6., 12.], dtype=float32))
    """
    (ys, seeds), (variables, _) = _paired(y, grad_y, "grad_y"), _paired(wrt)
    node = _gradients(*variables, *ys, *seeds, variables=len(variables), values=len(ys))
    return functions_like(_as_structure(wrt), node)


@operation(
    "Jvp/jvp",
    output_count=lambda values, **_: values,
    role=Role.DIFFERENTIATES,
    takes=Takes.ONLY_FLOATS,
)
def _jvp(*operands: Tensor, variables: int, values: int) -> list[Tensor]:
    wrt, ys, given = (
        operands[:variables],
        operands[variables:][:values],
        operands[variables + values :],
    )
    tangents = [_fitted(tangent, x, "a tangent") for tangent, x in zip(given, wrt, strict=True)]
    return list(
        map(_like, ys, ir.tangents([*map(_real_steps, ys)], [x.node for x in wrt], tangents))
    )


def jvp(y: Any, wrt: Any, tangents: Any) -> Any:
    """Forward mode: how fast `y`, or each of a list, changes as `wrt` moves along `tangents`.

    >>> x = C.parameter(init=[1, 2])
    >>> C.jvp(x * x, x, [10, 1]).eval()
    array([20.,  4.], dtype=float32)
    """
    if tangents is None:
        raise TypeError("jvp needs a tangent for each variable.")
    (ys, _), (variables, given) = _paired(y), _paired(wrt, tangents, "tangents")
    node = _jvp(*variables, *ys, *given, variables=len(variables), values=len(ys))
    return functions_like(_as_structure(y), node)


@operation(
    "Jacobian/jacobian",
    output_count=lambda variables=1: variables,
    role=Role.DIFFERENTIATES,
    takes=Takes.ONLY_FLOATS,
)
def _jacobian(*operands: Tensor, variables: int = 1) -> list[Tensor]:
    *wrt, y = operands
    if any(x.axes and x.axes != y.axes for x in wrt):
        raise ShapeError("needs a value with the dynamic axes of the variable.\nSee C.gradients.")
    own, shared = [x.node for x in wrt if x.axes], [x.node for x in wrt if not x.axes]
    found = jacobians(_real_steps(y), own, len(y.axes)) if own else {}
    found |= jacobians(y.node, shared, 0) if shared else {}
    return [_like(y, found[x.node]) for x in wrt]


def jacobian(y: Any, x: Any) -> Any:
    """All derivatives of `y` for `x`, or for each of a list, in the shape `y.shape + x.shape`.

    With a batch axis there is one for each sample, even for a parameter. If `x` has that axis too,
    samples must not influence each other. It takes a backward pass for each element of a sample.

    >>> x = C.parameter(init=[2, 3])
    >>> C.jacobian(x * x[0], x).eval()
    array([[4., 0.],
           [3., 2.]], dtype=float32)
    """
    if not is_leaf(y):
        raise TypeError("jacobian takes one value. Join several with C.splice.")
    variables = _paired(x)[0]
    return functions_like(_as_structure(x), _jacobian(*variables, y, variables=len(variables)))


def hessian(y: Any, x: Any) -> Any:
    """The second derivatives of the sum of `y`, in the shape `x.shape + x.shape`."""
    found = [jacobian(gradients(y, variable), variable) for variable in _paired(x)[0]]
    return rebuilt(_as_structure(x), found)


@operation(
    "CustomGradient/custom_gradient",
    output_count=lambda outputs, **_: outputs,
    role=Role.ENCLOSES,
    takes=Takes.A_MIX,
)
def _custom_gradient(
    *operands: Tensor, bound: int, results: int, outputs: int, inputs: int, context: Context
) -> list[Tensor]:
    # The arguments: the outputs, their gradients, the inputs, their tangents, and those captured.
    ys, xs = operands[:outputs], operands[2 * outputs :][:inputs]

    def derivatives(models: Sequence[Tensor], wanted: slice, nodes: Sequence[Node]) -> list[Node]:
        arguments = [x.holding(node) for x, node in zip(operands, nodes, strict=False)]
        found = context.enter([*arguments, *operands[len(nodes) :]], wanted)
        return [_summed(tensor, model) for tensor, model in zip(found, models, strict=True)]

    def backward(grads: list[Node], values: list[Node], arguments: list[Node]) -> list[Node]:
        padded = [_like(y, grad).node for y, grad in zip(ys, grads, strict=True)]
        seeds = padded if results == inputs else [*map(composites.stop_gradient, padded)]
        found = derivatives(xs, slice(inputs), [*values, *seeds, *arguments, *arguments])
        if results == inputs:
            return found

        # Forward mode is the gradient of the backward pass for its seeds.
        def forward(tangents: list[Node], *_: list[Node]) -> list[Node]:
            moved = [_like(x, tangent).node for x, tangent in zip(xs, tangents, strict=True)]
            return derivatives(ys, slice(inputs, None), [*values, *values, *arguments, *moved])

        return ir.with_gradient(found, grads, forward)

    found = ir.with_gradient([y.node for y in ys], [x.node for x in xs], backward)
    return [y.holding(node) for y, node in zip(ys, found, strict=True)]


def _summed(derivative: Tensor, like: Tensor) -> Node:
    """A rule's result in the shape that it is for. What was broadcast is summed again."""
    (node, model), axes = align(derivative, like)
    shape = ir.broadcast_shapes(node.shape, model.shape)
    # Repeating along one axis and summing along another would let a transposed result pass.
    if all(x.shape[len(axes) :] != shape[len(axes) :] for x in (node, model)):
        raise ShapeError(f"has a rule that gives the shape {derivative.shape} for {like.shape}.")
    node = ir.broadcast(node, shape)
    return ir.reshape(ir.sum_to(_real_steps(Tensor(node, axes)), model.shape), like.node.shape)


def custom_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], jvp: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`forward` with another gradient: `backward(grad, output, *inputs)` builds the inputs'.

    With several outputs, `grad` and `output` are tuples. With several inputs, `backward` returns a
    tuple, in which None stands for no gradient. Nothing inside `forward` is kept for it.

    Forward mode follows from `backward`, unless `jvp(tangent, output, *inputs)` builds it.

    >>> rounded = C.custom_gradient(C.round, lambda grad, output, x: grad)
    >>> w = C.parameter(init=[1.7])
    >>> rounded(w).eval().item(), C.gradients(rounded(w), w).eval().item()
    (2.0, 1.0)
    """

    def apply(*operands: Any) -> Any:
        inputs = list(Body([]).add(operands))
        result = forward(*map(stop_gradient, inputs))
        outputs = leaves(result := tuple(result) if isinstance(result, list) else result)
        ys, grads, xs, tangents = [
            [*map(argument, side)] for side in (outputs, outputs, inputs, inputs)
        ]
        body = Body([*ys, *grads, *xs, *tangents])

        def add(rule: Callable[..., Any], given: Any, models: list[Variable], what: str) -> None:
            token = is_in_rule.set(True)
            try:
                found = rule(given, rebuilt(result, ys), *xs)
                found = flatten_outputs(found if isinstance(found, (tuple, list)) else [found])
            finally:
                is_in_rule.reset(token)
            if len(found) != len(models):
                raise ValueError(f"the rule returned {len(found)} values for {len(models)} {what}.")
            body.add(
                [zeros_like(x) if y is None else y for x, y in zip(models, found, strict=True)]
            )

        add(backward, rebuilt(result, grads), xs, "inputs")
        if jvp is not None:
            add(jvp, tuple(tangents) if len(xs) > 1 else tangents[0], ys, "outputs")
        body.close()
        node = body.enclosed_by(_custom_gradient, outputs=len(ys), inputs=len(xs))
        return functions_like(result, node)

    return apply
