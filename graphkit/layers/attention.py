"""The attention layer of transformers."""

from typing import Any

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function, traced_function
from graphkit.graph.nodes import Parameter
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed, glorot_uniform

__all__ = ["MultiHeadAttention"]

_INIT: Any = default_override_or(glorot_uniform())
_BIAS: Any = default_override_or(True)
_INIT_BIAS: Any = default_override_or(0)


class MultiHeadAttention:
    """`C.scaled_dot_product_attention` between linear projections to `model_dim`.

    The parameters are Wq, Wk, Wv and Wo, and with `bias` also bq, bk, bv and bo. It is a class and
    not a `Function`, because a `Function` cannot have optional arguments.
    """

    def __init__(
        self,
        model_dim: int,
        num_heads: int,
        causal: bool = False,
        dropout_rate: float = 0.0,
        init: Any = _INIT,
        bias: bool = _BIAS,
        init_bias: Any = _INIT_BIAS,
        seed: int = SentinelValueForAutoSelectRandomSeed,
        name: str = "",
    ) -> None:
        if num_heads < 1 or model_dim < 1 or model_dim % num_heads:
            raise ValueError(f"cannot split a model_dim of {model_dim} among {num_heads} heads.")
        init = get_default_override(MultiHeadAttention, init=init)
        init_bias = get_default_override(MultiHeadAttention, init_bias=init_bias)
        self._weights = {
            role: Parameter((InferredDimension, model_dim), init, name=f"W{role}")
            for role in "qkvo"
        }
        self._biases = {
            role: Parameter(model_dim, init_bias, name=f"b{role}")
            for role in "qkvo"
            if get_default_override(MultiHeadAttention, bias=bias)
        }
        self._options = (num_heads, causal, dropout_rate, seed)
        self.model_dim, self.name = model_dim, name

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The weights of the query, key, value and output projections, then their biases."""
        return (*self._weights.values(), *self._biases.values())

    def __call__(
        self, query: Any, key: Any = None, value: Any = None, mask: Any = None, cache: Any = None
    ) -> Function:
        """Attend from `query` to `key`, by default `query`, and mix `value`, by default `key`.

        `cache` has the shape (FreeDimension, 2 * model_dim): the projected key and value of each
        earlier position, at first none. The result then has a second output, the next cache.
        """
        named = {"query": query, "key": key, "value": value, "mask": mask, "cache": cache}
        given = {role: x for role, x in named.items() if x is not None}
        if cache is not None and any(map(_is_sequence, given.values())):
            raise ValueError("a cache holds positions on a static axis, so it takes no sequences.")
        gaps = {role: ops.placeholder(name=role) for role in given}
        block_names = ("MultiHeadAttention", self.name)
        return traced_function(self._attend(**gaps), list(gaps.values()), block_names)(**given)

    def _attend(
        self, query: Any, key: Any = None, value: Any = None, mask: Any = None, cache: Any = None
    ) -> Any:
        key = query if key is None else key
        keys = self._projected(key, "k")
        values = self._projected(key if value is None else value, "v")
        if cache is not None:
            cache = ops.splice(cache, ops.splice(keys, values), axis=-2)
            keys, values = cache[..., : self.model_dim], cache[..., self.model_dim :]
        queries = self._projected(query, "q")
        mixed = ops.scaled_dot_product_attention(queries, keys, values, mask, *self._options)
        result = self._projected(mixed, "o")
        return result if cache is None else (result, cache)

    def _projected(self, x: Any, role: str) -> Function:
        product = ops.times(x, self._weights[role])
        return product + self._biases[role] if self._biases else product


def _is_sequence(x: Any) -> bool:
    return len(getattr(x, "dynamic_axes", ())) > 1
