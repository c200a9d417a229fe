"""Mixed precision: how many digits the operands of products keep."""

from graphkit import ir
from graphkit.graph.run import precision as _setting

__all__ = ["get_precision", "set_precision"]


def set_precision(precision: str) -> None:
    """From now on, round the operands of products to "tf32" or "bfloat16", or not: "float32".

    It holds for matrix products, convolutions and attention in float32, and for their gradients,
    in all threads and on every device. Sums, results and parameters stay float32. The default is
    "float32".

    >>> product = C.times([[1.001, 0]], [[1], [0]])
    >>> C.set_precision("bfloat16")
    >>> product.eval()
    array([[1.]], dtype=float32)
    >>> C.set_precision("float32")
    """
    if not (isinstance(precision, str) and precision in ir.PRECISIONS):
        raise ValueError(f'precision must be "float32", "tf32" or "bfloat16", not {precision!r}.')
    _setting.change(precision)


def get_precision() -> str:
    """What `set_precision` was last given, or "float32"."""
    return _setting.current
