"""Sparse rows cost their own nonzeros, and give what dense ones do."""

import numpy as np
import pytest
import scipy.sparse

import graphkit as C
from graphkit import ir
from tests.graph.work import largest_values

WIDTH, UNITS = 3000, 4


def rows_with(counts, rng, width=WIDTH):
    """Columns may repeat, and then add up."""
    ends = np.cumsum([0, *counts])
    parts = rng.normal(size=ends[-1]), rng.integers(width, size=ends[-1]), ends
    return scipy.sparse.csr_matrix(parts, (len(counts), width))


def uneven(rng, count=60):
    return rows_with(rng.permutation([1000, 0, *rng.integers(5, size=count - 2)]), rng)


def assert_like_dense(model, declare, data):
    """Returns the elements of the largest value that the sparse form computes."""
    results = []
    for is_sparse in (False, True):
        inputs = declare(is_sparse)
        with C.default_options(init=C.normal(0.1, seed=1), dtype=np.float64):
            y = C.tanh(model(*inputs))
        with largest_values() as largest:
            fed = dict(zip(inputs, data, strict=True))
            gradients, value = y.grad(fed, y.parameters, y.outputs)
        gradients = list(gradients.values()) if isinstance(gradients, dict) else [gradients]
        results.append([np.concatenate(value), *gradients])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    return max(largest)


def dense(x):
    return C.layers.Dense(UNITS)(x)


def columns(is_sparse):
    sparse = [C.input_variable(WIDTH, np.float64, is_sparse=is_sparse) for _ in range(2)]
    return *sparse, C.input_variable(3, np.float64)


PRODUCTS = {
    "alone": lambda a, b, c: dense(a),
    "embedding of two axes": lambda a, b, c: C.layers.Embedding((2, 2))(a),
    "two spliced": lambda a, b, c: dense(C.splice(a, b)),
    "spliced with dense": lambda a, b, c: dense(C.splice(c, a, dense(c), b)),
    "spliced twice": lambda a, b, c: dense(C.splice(C.splice(b, c), C.splice(a, np.ones(2)))),
    "samples that mix": lambda a, b, c: dense(a) - C.reduce_mean(dense(b), C.Axis.all_axes()),
}


@pytest.mark.parametrize("model", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("is_even", [False, True])
def test_a_product_costs_the_nonzeros(model, is_even, backend, rng):
    first = rows_with([20] * 60, rng) if is_even else uneven(rng)
    data = first, rows_with([1] * 60, rng), rng.normal(size=(60, 3))
    assert assert_like_dense(model, columns, data) <= 2 * (first.nnz + 60) * UNITS


def test_other_ops_get_the_full_rows(backend, rng):
    data = uneven(rng), uneven(rng), rng.normal(size=(60, 3))
    assert_like_dense(lambda a, b, c: dense(C.relu(a) * b), columns, data)


def test_samples_of_several_rows(backend, rng):
    def declare(is_sparse):
        return [C.input_variable((3, WIDTH), np.float64, is_sparse=is_sparse)]

    data = [uneven(rng).toarray().reshape(20, 3, WIDTH)]
    assert assert_like_dense(lambda x: C.layers.Dense(UNITS, map_rank=1)(x), declare, data) < 10_000


def steps_and_context(is_sparse):
    steps = C.sequence.input_variable(WIDTH, np.float64, is_sparse=is_sparse)
    return steps, C.input_variable(WIDTH, np.float64, is_sparse=is_sparse)


def cell_on_both(x, _):
    layer = C.layers.Dense(UNITS, activation=C.tanh)
    state = C.layers.ForwardDeclaration()
    output = layer(C.splice(x, C.sequence.past_value(C.reshape(state, UNITS))))
    state.resolve_to(output)
    return output


OVER_STEPS = {
    "each step": lambda x, _: dense(x),
    "last": lambda x, _: dense(C.sequence.last(x)),
    "delayed": lambda x, _: dense(C.sequence.past_value(x, 0.25)),
    "window": lambda x, _: dense(C.splice(C.sequence.past_value(x), x, C.sequence.future_value(x))),
    "with a context": lambda x, context: dense(C.splice(context, x)),
    "last of spliced": lambda x, _: dense(C.sequence.last(C.splice(x, x))),
    "spliced with a state": cell_on_both,
}


@pytest.mark.parametrize("name", OVER_STEPS)
def test_steps_cost_their_nonzeros(name, backend, rng):
    steps = uneven(rng)
    data = [steps[:18], steps[18:40], steps[40:]], rows_with([2, 0, 3], rng)
    largest = assert_like_dense(OVER_STEPS[name], steps_and_context, data)
    # The loop's state for the table's gradient, and a delay's initial state, touch all its rows.
    assert largest <= WIDTH * UNITS


def test_even_and_uneven_minibatches_take_turns(rng):
    x, table = C.input_variable(WIDTH, is_sparse=True), rng.normal(size=(WIDTH, 2)).astype("f")
    y = C.times(x, table)
    for data in (uneven(rng), rows_with([3] * 60, rng), uneven(rng, 90), rows_with([], rng)):
        np.testing.assert_allclose(y.eval({x: data}), data @ table, rtol=1e-4, atol=1e-5)


def test_the_gradient_of_a_spliced_table_is_only_scattered(rng):
    a, b, c = columns(True)
    y = C.times(C.splice(a, c, b), C.parameter((2 * WIDTH + 3, UNITS), dtype=np.float64))
    y.grad({a: uneven(rng), b: rows_with([1] * 60, rng), c: np.ones((60, 3))}, y.parameters)
    ((lowered,),) = [plan._general.values() for plan in y._plans.values()]

    def summed(node):
        return node.inputs if node.op == ir.Elementwise("add") else ()

    terms = [x for x in ir.postorder(lowered.stages[-1].program.outputs, summed) if not summed(x)]
    assert [x.op for x in terms] == [ir.ScatterAdd(ir.Gather(0, 0), (2 * WIDTH + 3, UNITS))] * 3
