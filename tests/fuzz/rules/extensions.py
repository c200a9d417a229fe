"""Ops that a user writes, in numba and in Python."""

import numba

import graphkit as C
from tests.fuzz.rules.table import rule


@numba.njit
def _running_total(x, out):
    for k in range(len(x)):
        out[k:] += x[k]


@rule("numba_op", 0.5)
def numba_op(g, op):
    def gradient(grad, y, x):
        return C.cumsum(grad, 0, reverse=True)

    return op(_running_total, lambda shape: shape, gradient)(g.pick([1]))


class _Halved(C.UserFunction):
    def infer_outputs(self):
        (x,) = self.inputs
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

    def forward(self, x, device=None, outputs_to_retain=None):
        return None, [steps / 2 for steps in x] if isinstance(x, list) else x / 2


@rule("user_function", 0.5, is_local=False, is_smooth=False)
def user_function(g, op):
    # It can have no second derivative, which a later rule might ask for.
    return op(_Halved([C.stop_gradient(g.pick())]))
