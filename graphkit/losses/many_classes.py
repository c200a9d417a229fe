"""Ways to train a classifier without a softmax over all of its classes."""

import math
from typing import Any

from graphkit import ir, ops
from graphkit.axis import InferredDimension
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Tensor, broadcast_together
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.initializer import glorot_normal
from graphkit.ir import Node, Shape, ShapeError
from graphkit.ops import composites
from graphkit.ops.math.products import contract
from graphkit.ops.nn.sampling import sampler

__all__ = ["hierarchical_softmax_layer", "nce_loss"]


def _settle_nce(*shapes: Shape, **attributes: Any) -> tuple[Shape, ...]:
    weights, biases, inputs, *others = shapes
    if weights[1:] == (InferredDimension,):
        weights = (weights[0], *inputs[:1])
    return weights, biases, inputs, *others


def _softplus(x: Node) -> Node:
    return composites.LogAddExp()(x, ir.literal(0, x.dtype))


@operation("NCE/nce_loss", settle=_settle_nce)
def nce_loss(
    weights: Tensor,
    biases: Tensor,
    inputs: Tensor,
    labels: Tensor,
    noise_distribution: Tensor,
    num_samples: int = 32,
    allow_duplicates: bool = True,
    seed: int = _AUTOMATIC,
    *,
    context: Context,
) -> Tensor:
    """Noise-contrastive estimation: the logistic loss of telling the label from random classes.

    A class scores `weights[class] @ inputs + biases[class]`, less the logarithm of its expected
    count among the noise. Each run draws `num_samples` classes for the whole batch, as
    `random_sample` does. `weights` is (classes, features), `biases` is (classes, 1), and `labels`
    is one-hot. Dense labels cost a product with all of `weights`.
    """
    noise = sampler(noise_distribution, context.node.inputs[4], num_samples, allow_duplicates)
    classes = noise.classes
    shapes = weights.shape, biases.shape, labels.shape
    if inputs.rank != 1 or shapes != ((classes, *inputs.shape), (classes, 1), (classes,)):
        raise ShapeError(
            f"needs weights of shape ({classes}, features), biases ({classes}, 1), "
            f"inputs (features,) and labels ({classes},)."
        )
    if weights.axes or biases.axes:
        raise ShapeError("needs weights and biases without a batch axis.")
    offsets = ir.reshape(biases.node, (classes,)) - composites.GuardedLog()(noise.expected_counts())

    own_weights, inputs = broadcast_together(contract(labels, weights, 1), inputs)
    own_offset = contract(labels, Tensor(ir.expand_dims(offsets, 1)), 1).node
    own = ir.reduce_sum(own_weights.node * inputs.node, inputs.static_axes) + own_offset

    drawn, rows = noise.draw(context, seed), ir.Gather(0, 0)
    drawn_weights = Tensor(ir.transpose_matrix(rows(weights.node, drawn)))
    others = contract(inputs, drawn_weights, 1).node + rows(offsets, drawn)
    loss = _softplus(-own) + ir.reduce_sum(_softplus(others), inputs.static_axes)
    return inputs.holding(loss).reshaped(())


def hierarchical_softmax_layer(
    input_var: Any, label_index: Any, label_dim: int, label_classes: int | None = None
) -> tuple[Function, Function, list[Function]]:
    """A softmax in two steps, with new parameters: over classes of labels, then within one class.

    The labels are split in order into `label_classes` classes of one size, by default about
    `sqrt(label_dim)`. The results are the probability of the label numbered `label_index`, those of
    the classes, and a list with those of the labels in each class.
    """
    if len(input_var.shape) != 1 or input_var.shape[0] < 1:
        raise ShapeError(
            f"hierarchical_softmax_layer needs a vector of known length, not {input_var.shape}."
        )
    if label_dim < 1 or (label_classes or 0) < 0:
        raise ValueError("hierarchical_softmax_layer needs a positive label_dim and label_classes.")
    (features,), classes = input_var.shape, label_classes or math.ceil(math.sqrt(label_dim))
    class_size = math.ceil(label_dim / classes)

    def parameter(name: str, *shape: int) -> Any:
        return ops.parameter(shape, glorot_normal(), input_var.dtype, name=f"hsoftmax_{name}")

    w1, b1 = parameter("w1", features, classes), parameter("b1", classes)
    w2s = parameter("w2s", classes, features, class_size)
    b2s = parameter("b2s", classes, class_size)

    def within_class(weights: Function, biases: Function) -> Function:
        product = ops.times(input_var, ops.reshape(weights, (features, class_size)))
        return ops.softmax(ops.reshape(biases, class_size) + product)

    def pick(index: Function, probabilities: Function) -> Function:
        return ops.reduce_sum(ops.one_hot(index, probabilities.shape[0]) * probabilities, axis=-1)

    of_classes = ops.softmax(b1 + ops.times(input_var, w1))
    own_class = ops.floor((label_index + 0.5) / class_size)
    row = ops.clip(own_class, 0, classes - 1)  # a label out of range has probability 0
    in_own_class = within_class(ops.gather(w2s, row), ops.gather(b2s, row))
    place = ops.round(label_index - own_class * class_size)
    of_label = pick(place, in_own_class) * pick(own_class, of_classes)
    of_all = [within_class(w2s[k], b2s[k]) * of_classes[k] for k in range(classes)]
    return of_label, of_classes, of_all
