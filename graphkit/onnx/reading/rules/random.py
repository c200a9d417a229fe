"""Random numbers. A seed makes them repeatable, but ONNX leaves the generator open."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.ir import FLOAT32, FLOAT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, dtype_of, rule
from graphkit.onnx.reading.rules.arithmetic import converted
from graphkit.onnx.reading.rules.shapes import lengths_in
from graphkit.random import drawn_positions, standard_normal


def _result_type(
    call: Call, like: Node | None, shape: Sequence[int] | None, dtype: int | None
) -> ir.TensorType:
    if like is not None:
        return ir.TensorType(like.shape, like.dtype if dtype is None else dtype_of(dtype))
    if shape is None:
        raise ShapeError("needs a shape.")
    return ir.TensorType(lengths_in(call, shape), FLOAT32 if dtype is None else dtype_of(dtype))


def _draw(call: Call, wanted: ir.TensorType, seed: float | None) -> Node:
    if not ir.is_float(wanted.dtype):
        raise ShapeError(f"draws floats, not {wanted.dtype}.")
    dtype = FLOAT64 if wanted.dtype == FLOAT64 else FLOAT32
    return call.scope.random_uniform(wanted.shape, dtype, seed)


@rule("RandomUniform", "RandomUniformLike", sees_halves=True)
def _uniform(
    call: Call,
    like: Node | None = None,
    *,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    wanted = _result_type(call, like, shape, dtype)
    return converted(low + (high - low) * _draw(call, wanted, seed), wanted.dtype)


@rule("RandomNormal", "RandomNormalLike", sees_halves=True)
def _normal(
    call: Call,
    like: Node | None = None,
    *,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    wanted = _result_type(call, like, shape, dtype)
    return converted(
        mean + scale * standard_normal(lambda: _draw(call, wanted, seed)), wanted.dtype
    )


@rule("Bernoulli", sees_halves=True)
def _bernoulli(
    call: Call, chance: Node, *, dtype: int | None = None, seed: float | None = None
) -> Node:
    drawn = _draw(call, chance.type, seed)
    is_one = drawn < converted(chance, drawn.dtype)
    return converted(is_one, _result_type(call, chance, None, dtype).dtype)


@rule("Multinomial")
def _multinomial(
    call: Call, logits: Node, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Node:
    if logits.rank != 2 or sample_size < 1 or dtype_of(dtype).kind != "i":
        raise ShapeError("draws at least one integer for each row of a matrix.")
    found, _ = drawn_positions(logits, 1, sample_size, lambda like: _draw(call, like.type, seed))
    return ir.cast(ir.reshape(found, (logits.shape[0], sample_size)), dtype_of(dtype))
