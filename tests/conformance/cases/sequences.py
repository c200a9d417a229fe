"""The dynamic sequence axis on ragged batches: values and gradients."""

import numpy as np


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def ragged(rng, shape, lengths=(3, 1, 4)):
    return [normal(rng, length, *shape) for length in lengths]


def column(*sequences):
    return [np.array(values, np.float32).reshape(-1, 1) for values in sequences]


def randomize(rng, *layers):
    """Fill the layers' parameters, in an order that does not depend on `.parameters`."""
    found = [
        p for layer in layers for p in sorted(layer.parameters, key=lambda p: (p.name, p.shape))
    ]
    for p in found:
        p.value = np.asarray(0.5 * normal(rng, *p.shape), np.float32)
    return found


def measure(C, rng, y, feed, parameters=()):
    """The value of y, and the gradients of a scalar made from it."""
    loss = C.reduce_sum(C.sin(y + C.constant(normal(rng, *y.shape))))
    wrt = [x for x in feed if x.needs_gradient] + list(parameters)
    grads = loss.grad(feed, wrt=wrt)
    grads = [grads[v] for v in wrt] if len(wrt) > 1 else [grads]
    return {
        "shape": y.shape,
        "dynamic axes": len(y.dynamic_axes),
        "value": y.eval(feed),
        "grads": grads,
    }


def apply(C, rng, layer, shape=(2,), lengths=(3, 1, 4), parts=None):
    """Apply a layer or an op to a random ragged batch. `parts` are the layers with parameters."""
    x = C.sequence.input_variable(shape, needs_gradient=True)
    y = layer(x)
    parameters = randomize(rng, *(parts or [y]))
    result = measure(C, rng, y, {x: ragged(rng, shape, lengths)}, parameters)
    result["parameters"] = [(p.name, p.shape) for p in parameters]
    return result


def fails(action):
    try:
        action()
    except (ValueError, RuntimeError, TypeError):
        return True
    return False


# Feeding and axes


def case_results_are_lists(C, rng):
    # Even equal lengths fed as one array come back as a list of arrays.
    x = C.sequence.input_variable(2)
    return {
        "ragged": (x + 1).eval({x: ragged(rng, (2,))}),
        "array": (x + 1).eval({x: normal(rng, 2, 3, 2)}),
        "axes": [axis.name for axis in x.dynamic_axes],
    }


def case_static_ops_act_on_each_step(C, rng):
    return apply(C, rng, lambda x: C.softmax(x, axis=0) * C.reduce_mean(x), (2, 2), (2, 1))


def case_batch_value_broadcasts_along_sequence(C, rng):
    x, context = (
        C.sequence.input_variable(2, needs_gradient=True),
        C.input_variable(2, needs_gradient=True),
    )
    return measure(C, rng, x * context, {x: ragged(rng, (2,)), context: normal(rng, 3, 2)})


def case_lengths_on_one_axis_must_agree(C, rng):
    a, b = C.sequence.input_variable(1), C.sequence.input_variable(1)
    other = C.sequence.input_variable(1, sequence_axis=C.Axis("other"))
    short, long = column([1, 2]), column([1, 2, 3])
    return {
        "one axis, two lengths fails": fails(lambda: (a + b).eval({a: short, b: long})),
        "adding two axes fails": fails(lambda: (a + other).eval({a: short, other: short})),
        "reduced first": (C.sequence.last(a) + C.sequence.last(other)).eval(
            {a: short, other: long}
        ),
    }


def case_reconcile_dynamic_axes(C, rng):
    a = C.sequence.input_variable(2, needs_gradient=True)
    b = C.sequence.input_variable(2, needs_gradient=True, sequence_axis=C.Axis("other"))
    return measure(
        C, rng, a * C.reconcile_dynamic_axes(b, a), {a: ragged(rng, (2,)), b: ragged(rng, (2,))}
    )


def case_reduce_over_all_axes_skips_padding(C, rng):
    x = C.sequence.input_variable(2)
    data = [steps - 5 for steps in ragged(rng, (2,))]
    return [
        reduce(x, axis=C.Axis.all_axes()).eval({x: data})
        for reduce in (C.reduce_sum, C.reduce_mean, C.reduce_max)
    ]


# C.sequence


def case_first_and_last(C, rng):
    return {"first": apply(C, rng, C.sequence.first), "last": apply(C, rng, C.sequence.last)}


def case_is_first_and_is_last(C, rng):
    x = C.sequence.input_variable(2)
    data = ragged(rng, (2,))
    return [(y.shape, y.eval({x: data})) for y in (C.sequence.is_first(x), C.sequence.is_last(x))]


def case_reduce_sum_and_max(C, rng):
    return {
        "sum": apply(C, rng, C.sequence.reduce_sum),
        "max": apply(C, rng, lambda x: C.sequence.reduce_max(x - 5)),
    }


def case_softmax_over_steps(C, rng):
    return apply(C, rng, C.sequence.softmax)


def case_slice(C, rng):
    # An end index of 0 means the end of the sequence.
    return {
        "%d:%d" % bounds: apply(C, rng, lambda x: C.sequence.slice(x, *bounds), (1,), (4, 3))
        for bounds in ((1, 0), (0, -1), (1, -1), (0, 2), (-2, 0), (1, 2))
    }


def case_equal_slices_share_an_axis(C, rng):
    # Dropping the first step and dropping the last step give the same derived axis.
    return apply(
        C, rng, lambda x: C.sequence.slice(x, 1, 0) * C.sequence.slice(x, 0, -1), (2,), (4, 2)
    )


def case_broadcast_as(C, rng):
    return apply(C, rng, lambda x: x - C.sequence.broadcast_as(C.sequence.last(x), x))


def case_gather_and_scatter(C, rng):
    x, keep = C.sequence.input_variable(2, needs_gradient=True), C.sequence.input_variable(1)
    feed = {x: ragged(rng, (2,)), keep: column([1, 0, 1], [1], [0, 0, 1, 0])}
    kept = C.sequence.gather(x, keep)
    return {
        "gather": measure(C, rng, kept, feed),
        "scatter": measure(C, rng, C.sequence.scatter(kept, keep), feed),
    }


def case_where_repeats_by_weight(C, rng):
    # The condition is a count: 2 emits the index twice, and fractions add up.
    x = C.sequence.input_variable(1)
    return C.sequence.where(x).eval({x: column([0, 1, 0, 1], [2, 0, 3], [0.5, 0.5, 0.5, 0.5])})


def case_unpack(C, rng):
    x = C.sequence.input_variable(2)
    both = C.sequence.unpack(x, -1)
    values = both.eval({x: ragged(rng, (2,))})
    return [(output.shape, len(output.dynamic_axes), values[output]) for output in both.outputs]


def case_unpack_gradient(C, rng):
    def pooled(x):
        return C.reduce_sum(C.square(C.sequence.unpack(x, 0, no_mask_output=True)), axis=0)

    return apply(C, rng, pooled)


def case_to_sequence(C, rng):
    x, lengths = C.input_variable((3, 2), needs_gradient=True), C.input_variable(())
    data = normal(rng, 2, 3, 2)
    return {
        "full": measure(C, rng, C.to_sequence(x), {x: data}),
        "cut": measure(
            C, rng, C.to_sequence(x, lengths), {x: data, lengths: np.array([2, 3], np.float32)}
        ),
    }


def case_to_sequence_like(C, rng):
    return apply(
        C,
        rng,
        lambda x: x * C.to_sequence_like(C.tanh(C.sequence.unpack(x, 0, no_mask_output=True)), x),
    )


# Delays and loops closed by hand


def case_past_and_future_value(C, rng):
    return {
        "past": apply(C, rng, C.sequence.past_value),
        "future by 2": apply(
            C, rng, lambda x: C.sequence.future_value(x, initial_state=0.5, time_step=2)
        ),
    }


def case_past_value_learned_initial_state(C, rng):
    start = C.parameter(2, name="start")
    return apply(C, rng, lambda x: C.sequence.past_value(x, initial_state=start, time_step=2))


def case_past_value_initial_state_per_sequence(C, rng):
    x, start = (
        C.sequence.input_variable(2, needs_gradient=True),
        C.input_variable(2, needs_gradient=True),
    )
    return measure(
        C, rng, C.sequence.past_value(x, start), {x: ragged(rng, (2,)), start: normal(rng, 3, 2)}
    )


def case_Delay_window(C, rng):
    L = C.layers
    return apply(
        C,
        rng,
        lambda x: C.splice(
            L.Delay(-1)(x), L.Delay(0)(x), L.Delay(2, initial_state=7)(x), C.sequence.delay(x)
        ),
        (1,),
    )


def case_loop_with_placeholder(C, rng):
    w = C.parameter((2, 2), name="w")

    def loop(x):
        previous = C.placeholder(shape=(2,), dynamic_axes=x.dynamic_axes)
        state = C.tanh(x + C.times(previous, w))
        return state.replace_placeholders({previous: C.sequence.past_value(state).output})

    return apply(C, rng, loop)


def case_loop_with_ForwardDeclaration(C, rng):
    def discounted_return(reward):
        later = C.layers.ForwardDeclaration()
        total = reward + 0.9 * C.sequence.future_value(later)
        later.resolve_to(total)
        return total

    return apply(C, rng, discounted_return)


def case_loop_with_two_delays(C, rng):
    def filtered(x):
        out = C.layers.ForwardDeclaration()
        y = (
            x
            + 0.5 * C.sequence.past_value(out)
            - 0.25 * C.sequence.past_value(out, initial_state=1, time_step=2)
        )
        out.resolve_to(y)
        return y

    return apply(C, rng, filtered, (1,), (5, 1, 3))


def case_state_carries_across_minibatches(C, rng):
    # False marks a sequence as the continuation of the one in the same slot last time.
    x = C.sequence.input_variable(1)
    total = C.layers.Recurrence(C.plus)(x)
    return [
        total.eval(({x: column([1, 2], [10, 20])}, [True, True])),
        total.eval(({x: column([3, 4], [30, 40])}, [False, True])),
        total.eval(({x: column([5], [50])}, [False, False])),
    ]


# Recurrent layers


def case_Recurrence_of_an_op(C, rng):
    # go_backwards leaves the steps in their original order.
    R = C.layers.Recurrence
    return {
        "forwards": apply(C, rng, R(C.plus, initial_state=1)),
        "backwards": apply(C, rng, R(C.element_times, initial_state=1, go_backwards=True)),
    }


def case_Fold(C, rng):
    F = C.layers.Fold
    return {
        "max": apply(C, rng, F(C.element_max, initial_state=-100)),
        "backwards": apply(C, rng, F(lambda state, x: 0.5 * state + x, go_backwards=True)),
    }


def case_RNNStep_defaults_to_sigmoid(C, rng):
    return apply(C, rng, C.layers.Recurrence(C.layers.RNNStep(3)))


def case_LSTM(C, rng):
    # The stacked gates are input, candidate, forget, output.
    return apply(C, rng, C.layers.Recurrence(C.layers.LSTM(3)))


def case_LSTM_backwards_with_initial_state(C, rng):
    return apply(
        C, rng, C.layers.Recurrence(C.layers.LSTM(2), go_backwards=True, initial_state=(0.1, -0.3))
    )


def case_LSTM_full_state(C, rng):
    return apply(
        C,
        rng,
        lambda x: C.splice(*C.layers.Fold(C.layers.LSTM(2), return_full_state=True)(x).outputs),
    )


def case_LSTM_peepholes_and_projection(C, rng):
    return apply(C, rng, C.layers.Recurrence(C.layers.LSTM(2, cell_shape=3, use_peepholes=True)))


def case_LSTM_self_stabilization(C, rng):
    x = C.sequence.input_variable(2, needs_gradient=True)
    cell = C.layers.LSTM(2, enable_self_stabilization=True)
    y = C.layers.Recurrence(cell)(x)
    weights = [p for p in randomize(rng, y) if p.name != "alpha"]
    for p in y.parameters:
        if p.name == "alpha":
            p.value = np.array(1.5, np.float32)
    return {
        "names": sorted(p.name for p in y.parameters),
        "result": measure(C, rng, y, {x: ragged(rng, (2,))}, weights),
    }


def case_LSTM_single_step(C, rng):
    # A cell takes its states first and its input last.
    h, c, x = (C.input_variable(n, needs_gradient=True) for n in (2, 2, 3))
    y = C.splice(*C.layers.LSTM(2, activation=C.softsign)(h, c, x).outputs)
    parameters = randomize(rng, y)
    return measure(C, rng, y, {v: normal(rng, 2, *v.shape) for v in (h, c, x)}, parameters)


def case_GRU(C, rng):
    # The reset gate acts before the product with H1.
    return apply(C, rng, C.layers.Recurrence(C.layers.GRU(3)))


def case_cell_parameter_order_and_bias(C, rng):
    # There is one bias, and the forget gate's part starts at 0 like the rest.
    L = C.layers
    x = C.sequence.input_variable(2)
    models = [L.Recurrence(cell(3))(x) for cell in (L.LSTM, L.GRU, L.RNNStep)]
    return [
        (
            [(p.name, p.shape) for p in y.parameters],
            [p.value for p in y.parameters if p.name == "b"],
        )
        for y in models
    ]


def case_custom_cell(C, rng):
    w, u, b = (
        C.parameter((C.InferredDimension, 3), name="w"),
        C.parameter(3, name="u"),
        C.parameter(3, name="b"),
    )

    @C.Function
    def independent(h, x):
        return C.relu(C.times(x, w) + h * u + b)

    return apply(C, rng, C.layers.Recurrence(independent))


def case_custom_cell_with_two_states(C, rng):
    @C.Function
    def momentum(position, speed, x):
        speed = 0.5 * speed + x
        return position + speed, speed

    return apply(C, rng, C.layers.Recurrence(momentum, initial_state=(1, 0)))


def case_bidirectional(C, rng):
    L = C.layers
    cells = [L.GRU(2), L.GRU(2)]
    model = L.Sequential(
        [(L.Recurrence(cells[0]), L.Recurrence(cells[1], go_backwards=True)), C.splice]
    )
    return apply(C, rng, model, parts=cells)


def case_RecurrenceFrom_another_axis(C, rng):
    L = C.layers
    source = C.sequence.input_variable(2, needs_gradient=True, sequence_axis=C.Axis("source"))
    target = C.sequence.input_variable(1, needs_gradient=True, sequence_axis=C.Axis("target"))
    encoder, decoder = L.LSTM(2), L.LSTM(2)
    h, c = L.Fold(encoder, return_full_state=True)(source).outputs
    y = L.RecurrenceFrom(decoder)(h, c, target)
    parameters = randomize(rng, encoder, decoder)
    return measure(
        C,
        rng,
        y,
        {source: ragged(rng, (2,), (3, 1)), target: ragged(rng, (1,), (2, 4))},
        parameters,
    )


def case_UnfoldFrom(C, rng):
    # The second argument only lends its lengths; the initial state is not emitted.
    like = C.sequence.input_variable(1)
    data = column([0, 0], [0, 0, 0])
    return {
        factor: C.layers.UnfoldFrom(lambda s: 2 * s + 1, length_increase=factor)(
            C.constant([1.0]), like
        ).eval({like: data})
        for factor in (1, 1.5, 2)
    }


def case_UnfoldFrom_until(C, rng):
    # The step that satisfies the predicate is kept.
    start, like = C.input_variable(1), C.sequence.input_variable(1)
    y = C.layers.UnfoldFrom(lambda s: 2 * s, until_predicate=lambda s: C.greater(s, 10))(
        start, like
    )
    return y.eval(
        {start: np.array([[1], [4], [1]], np.float32), like: column([0] * 6, [0] * 6, [0] * 2)}
    )


def case_PastValueWindow(C, rng):
    # The newest step comes first; the second output marks the valid slots.
    x = C.sequence.input_variable(2)
    data = ragged(rng, (2,))
    result = {}
    for backwards in (False, True):
        window = C.layers.PastValueWindow(3, axis=-2, go_backwards=backwards)(x)
        values = window.eval({x: data})
        result[backwards] = [values[output] for output in window.outputs]
    return result


def case_AttentionModel(C, rng):
    memory = C.sequence.input_variable(3, needs_gradient=True, sequence_axis=C.Axis("memory"))
    query = C.sequence.input_variable(4, needs_gradient=True, sequence_axis=C.Axis("query"))
    y = C.layers.AttentionModel(2, enable_self_stabilization=False)(memory, query)
    parameters = randomize(rng, y)
    result = measure(
        C, rng, y, {memory: ragged(rng, (3,), (3, 2)), query: ragged(rng, (4,), (1, 2))}, parameters
    )
    result["parameters"] = [(p.name, p.shape) for p in parameters]
    return result


def case_Convolution_along_sequence(C, rng):
    return apply(C, rng, C.layers.Convolution(3, 4, sequential=True, pad=True))


def case_SequentialConvolution_shortens(C, rng):
    return apply(C, rng, C.layers.SequentialConvolution(3, 4), lengths=(5, 3, 4))


def case_BatchNormalization_pools_all_steps(C, rng):
    x = C.sequence.input_variable(2)
    y = C.layers.BatchNormalization()(x)
    trainer = C.Trainer(
        y, (C.reduce_sum(C.sin(y)), None), [C.sgd(y.parameters, C.learning_parameter_schedule(0.1))]
    )
    trainer.train_minibatch({x: ragged(rng, (2,), (3, 3))})
    return {v.name: v.value for v in y.parameters + y.constants if v.name}


# Sparse input and training


def case_one_hot_and_csr_input(C, rng):
    from scipy.sparse import csr_matrix

    x = C.sequence.input_variable(5, is_sparse=True)
    y = C.layers.Embedding(2)(x)
    randomize(rng, y)
    words = [[4, 0, 4], [2]]
    rows = [csr_matrix(3 * np.eye(5, dtype=np.float32)[indices]) for indices in words]
    return {"one_hot": y.eval({x: C.Value.one_hot(words, 5)}), "csr": y.eval({x: rows})}


def case_indices_through_one_hot_op(C, rng):
    x = C.sequence.input_variable(())
    y = C.layers.Embedding(2)(C.one_hot(x, 4))
    parameters = randomize(rng, y)
    return measure(
        C, rng, y, {x: [np.array([3, 0, 3], np.float32), np.array([1], np.float32)]}, parameters
    )


def train_step(C, z, labels, feed, parameters):
    loss, errors = C.cross_entropy_with_softmax(z, labels), C.classification_error(z, labels)
    trainer = C.Trainer(
        z, (loss, errors), [C.sgd(z.parameters, C.learning_parameter_schedule(0.5))]
    )
    trainer.train_minibatch(feed)
    return {
        "samples": trainer.previous_minibatch_sample_count,
        "loss": trainer.previous_minibatch_loss_average,
        "errors": trainer.previous_minibatch_evaluation_average,
        "parameters": [p.value for p in parameters],
        "test": trainer.test_minibatch(feed),
    }


def case_trainer_counts_steps_for_a_tagger(C, rng):
    x, tags = (
        C.sequence.input_variable(5, is_sparse=True),
        C.sequence.input_variable(3, is_sparse=True),
    )
    z = C.layers.Dense(3)(C.layers.Embedding(2)(x))
    feed = {
        x: C.Value.one_hot([[4, 0, 4], [2], [1, 0]], 5),
        tags: C.Value.one_hot([[0, 1, 2], [2], [1, 1]], 3),
    }
    return train_step(C, z, tags, feed, randomize(rng, z))


def case_trainer_counts_sequences_for_a_classifier(C, rng):
    x, label = C.sequence.input_variable(2), C.input_variable(3)
    z = C.sequence.last(C.layers.Recurrence(C.layers.RNNStep(3, activation=C.tanh))(x))
    return train_step(
        C, z, label, {x: ragged(rng, (2,)), label: np.eye(3, dtype=np.float32)}, randomize(rng, z)
    )
