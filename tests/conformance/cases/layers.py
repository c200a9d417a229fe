"""Convolution, pooling, normalisation and the layers library: values and gradients."""

import numpy as np


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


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
    loss = C.reduce_sum(y * C.constant(normal(rng, *y.shape)))
    wrt = [x for x in feed if x.needs_gradient] + list(parameters)
    grads = loss.grad(feed, wrt=wrt)
    grads = [grads[v] for v in wrt] if len(wrt) > 1 else [grads]
    return {"shape": y.shape, "value": y.eval(feed), "grads": grads}


def apply(C, rng, layer, shape, batch=2, parts=None):
    """Apply a layer or an op to a random batch. `parts` are the layers that own parameters."""
    x = C.input_variable(shape, needs_gradient=True)
    y = layer(x)
    parameters = randomize(rng, *(parts or [y]))
    result = measure(C, rng, y, {x: normal(rng, batch, *shape)}, parameters)
    result["parameters"] = [(p.name, p.shape) for p in parameters]
    return result


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape((1,) + shape)


def statistics(norm):
    return {c.name: c.value for c in norm.constants if c.name.startswith("aggregate_")}


def train_norm(C, rng, layer, shape, batches, rate=0.0):
    """Train through a BatchNormalization layer; report its state after every step."""
    x = C.input_variable(shape)
    y = layer(x)
    parameters = randomize(rng, y)
    loss = C.reduce_sum(C.square(y - C.constant(normal(rng, *shape))))
    learner = C.sgd(y.parameters, C.learning_parameter_schedule(rate))
    trainer = C.Trainer(y, (loss, None), [learner])
    steps = []
    for size in batches:
        trainer.train_minibatch({x: 2 * normal(rng, size, *shape) + 1})
        steps.append({"loss": trainer.previous_minibatch_loss_average, "statistics": statistics(y)})
    return {
        "steps": steps,
        "parameters": [p.value for p in parameters],
        "eval": y.eval({x: normal(rng, 2, *shape)}),
    }


def fails(action):
    try:
        action()
    except (ValueError, RuntimeError, TypeError):
        return True
    return False


# Convolution ops


def case_convolution_valid(C, rng):
    w = C.parameter((2, 3, 2, 3))
    return apply(C, rng, lambda x: C.convolution(w, x, auto_padding=[False]), (3, 3, 4))


def case_convolution_padded_strided(C, rng):
    w = C.parameter((2, 2, 3, 3))
    return apply(
        C,
        rng,
        lambda x: C.convolution(w, x, strides=(2, 2, 2), auto_padding=[False, True, True]),
        (2, 4, 5),
    )


def case_convolution_pads_one_axis(C, rng):
    w = C.parameter((2, 1, 3, 3))
    return apply(
        C, rng, lambda x: C.convolution(w, x, auto_padding=[False, True, False]), (1, 4, 4)
    )


def case_convolution_short_strides_align_right(C, rng):
    w = C.parameter((2, 2, 2, 2))
    return apply(
        C, rng, lambda x: C.convolution(w, x, strides=(1, 2), auto_padding=[False]), (2, 3, 4)
    )


def case_convolution_groups(C, rng):
    w = C.parameter((4, 2, 2, 2))
    return apply(
        C,
        rng,
        lambda x: C.convolution(w, x, auto_padding=[False, False, False], groups=2),
        (4, 3, 3),
    )


def case_convolution_depthwise_padded(C, rng):
    w = C.parameter((3, 1, 3, 3))
    return apply(
        C, rng, lambda x: C.convolution(w, x, auto_padding=[False, True, True], groups=3), (3, 3, 3)
    )


def case_convolution_padding_split(C, rng):
    # Each filter copies one tap, so the result lists the positions read; 0 is padding.
    # Windows are centred on the input, which is neither TensorFlow's SAME nor PyTorch's k // 2.
    result = {}
    for size in (5, 6, 8):
        x = C.input_variable((1, size))
        for width in (1, 2, 3, 4):
            taps = C.constant(np.eye(width, dtype=np.float32).reshape(width, 1, width))
            for stride in (1, 2, 3):
                y = C.convolution(taps, x, strides=(1, stride), auto_padding=[False, True])
                result["size %d width %d stride %d" % (size, width, stride)] = y.eval(
                    {x: ramp(1, size)}
                )
    return result


def case_convolution_transpose_op(C, rng):
    w = C.parameter((2, 3, 2, 2))  # (in, out, height, width)
    return apply(
        C,
        rng,
        lambda x: C.convolution_transpose(w, x, strides=(1, 2, 2), auto_padding=[False]),
        (2, 2, 2),
    )


# Convolution layers


def case_Convolution1D(C, rng):
    return apply(
        C, rng, C.layers.Convolution1D(3, 2, pad=True, strides=2, activation=C.tanh), (3, 6)
    )


def case_Convolution2D_defaults(C, rng):
    return apply(C, rng, C.layers.Convolution2D(2, 3), (2, 3, 4))


def case_Convolution2D_even_kernel_padded(C, rng):
    return apply(C, rng, C.layers.Convolution2D((2, 4), 2, pad=True, bias=False), (1, 3, 5))


def case_Convolution2D_stride_per_axis(C, rng):
    return apply(
        C,
        rng,
        C.layers.Convolution2D((3, 3), 2, pad=True, strides=(2, 3), activation=C.relu),
        (1, 4, 6),
    )


def case_Convolution2D_pad_per_axis(C, rng):
    return apply(C, rng, C.layers.Convolution2D((3, 3), 2, pad=(True, False)), (1, 3, 4))


def case_Convolution3D(C, rng):
    return apply(
        C,
        rng,
        C.layers.Convolution3D((2, 3, 2), 2, pad=True, strides=(1, 2, 2)),
        (2, 2, 4, 3),
        batch=1,
    )


def case_Convolution_reduction_rank_0(C, rng):
    # The image has no channel axis, yet W keeps one of length 1.
    return apply(C, rng, C.layers.Convolution((3, 3), 2, pad=True, reduction_rank=0), (3, 4))


def case_Convolution_without_filter_axis(C, rng):
    return apply(C, rng, C.layers.Convolution((2, 2), reduction_rank=0), (3, 4))


def case_Convolution_dilated_shapes(C, rng):
    # Shapes only: CNTK cannot run dilation on a CPU.
    x = C.input_variable((2, 9, 9))
    settings = ((2, False, 1), ((2, 3), False, 1), (2, True, 1), (2, False, 2), (2, True, 2))
    return [
        C.layers.Convolution2D(3, 2, dilation=d, pad=pad, strides=s)(x).shape
        for d, pad, s in settings
    ]


def case_Convolution_free_image_size(C, rng):
    x = C.input_variable((2, C.FreeDimension, C.FreeDimension))
    y = C.layers.MaxPooling((2, 2), strides=2)(C.layers.Convolution2D(3, 2, pad=True)(x))
    randomize(rng, y)
    return {
        "shape": y.shape,
        "values": [y.eval({x: normal(rng, 1, 2, h, w)}) for h, w in ((4, 4), (3, 6))],
    }


def case_Convolution_kernel_must_fit_without_padding(C, rng):
    x = C.input_variable((1, 2, 2))
    return fails(lambda: C.layers.Convolution2D(3, 1)(x).eval({x: ramp(1, 2, 2)}))


def case_ConvolutionTranspose2D_unpadded(C, rng):
    return apply(C, rng, C.layers.ConvolutionTranspose2D((3, 2), 2, strides=2), (3, 2, 2))


def case_ConvolutionTranspose2D_padded(C, rng):
    # Without output_shape the size is (n - 1) * stride + 1, not n * stride.
    return apply(C, rng, C.layers.ConvolutionTranspose2D(3, 2, strides=2, pad=True), (1, 2, 3))


def case_ConvolutionTranspose2D_output_shape(C, rng):
    layer = C.layers.ConvolutionTranspose2D(
        5, 1, strides=2, pad=True, output_shape=(6, 6), activation=C.sigmoid
    )
    return apply(C, rng, layer, (2, 3, 3), batch=1)


def case_ConvolutionTranspose1D_even_kernel(C, rng):
    return apply(
        C,
        rng,
        C.layers.ConvolutionTranspose1D(4, 2, strides=2, pad=True, output_shape=(6,)),
        (2, 3),
    )


# Pooling


def case_MaxPooling_stride_defaults_to_1(C, rng):
    return apply(C, rng, C.layers.MaxPooling((2, 2)), (2, 3, 3))


def case_MaxPooling_padding_never_wins(C, rng):
    layer = C.layers.MaxPooling((3, 3), strides=2, pad=True)
    return apply(C, rng, lambda x: layer(x - 10), (1, 4, 5))


def case_MaxPooling_tie_goes_to_first(C, rng):
    x = C.input_variable((1, 2, 4), needs_gradient=True)
    data = np.array([[[[1, 1, 0, 2], [1, 1, 2, 2]]]], np.float32)
    return measure(C, rng, C.layers.MaxPooling((2, 2), strides=2)(x), {x: data})


def case_AveragePooling_ignores_padding(C, rng):
    return apply(C, rng, C.layers.AveragePooling((3, 2), strides=(2, 1), pad=True), (2, 4, 3))


def case_pooling_include_pad(C, rng):
    def average(x):
        return C.pooling(
            x, C.AVG_POOLING, (3, 3), auto_padding=[False, True, True], include_pad=True
        )

    return apply(C, rng, average, (1, 3, 4))


def case_pooling_ceil_out_dim(C, rng):
    return {
        name: apply(
            C, rng, lambda x: C.pooling(x, kind, (2, 2), (2, 2), ceil_out_dim=True), (1, 3, 5)
        )
        for name, kind in (("max", C.MAX_POOLING), ("average", C.AVG_POOLING))
    }


def case_pooling_1d_and_3d(C, rng):
    return {
        "1d": apply(C, rng, C.layers.MaxPooling((3,), strides=2), (2, 6)),
        "3d": apply(C, rng, C.layers.AveragePooling((2, 2, 2), strides=2), (1, 2, 4, 3)),
    }


def case_global_pooling_keeps_unit_axes(C, rng):
    return {
        "max": apply(C, rng, C.layers.GlobalMaxPooling(), (2, 2, 3)),
        "average": apply(C, rng, C.layers.GlobalAveragePooling(), (2, 2, 3)),
    }


def case_unpooling(C, rng):
    # The positions come from the pooling's input; there are no index tensors.
    x = C.input_variable((1, 4, 4))
    pooled = C.pooling(x, C.MAX_POOLING, (2, 2), (2, 2))
    return C.unpooling(2 * pooled, x, C.MAX_UNPOOLING, (2, 2), (2, 2)).eval(
        {x: normal(rng, 2, 1, 4, 4)}
    )


def case_MaxUnpooling(C, rng):
    pool, unpool = C.layers.MaxPooling((2, 2), strides=2), C.layers.MaxUnpooling((2, 2), strides=2)
    x = C.input_variable((2, 2, 4))
    return unpool(C.tanh(pool(x)), x).eval({x: normal(rng, 2, 2, 2, 4)})


def case_roipooling(C, rng):
    # A region is (x1, y1, x2, y2) with both corners included, before spatial_scale.
    x, regions = C.input_variable((2, 4, 6), needs_gradient=True), C.input_variable((2, 4))
    y = C.roipooling(x, regions, C.MAX_POOLING, (2, 2), 0.5)
    boxes = np.array([[[0, 0, 6, 6], [4, 2, 8, 6]]], np.float32)
    return measure(C, rng, y, {x: normal(rng, 1, 2, 4, 6), regions: boxes})


# Normalisation


def case_batch_normalization_op_at_eval(C, rng):
    # The argument called running_inv_std holds the variance.
    result = {}
    for spatial, shape in ((True, (2,)), (False, (2, 2, 2))):
        x = C.input_variable((2, 2, 2))
        scale, bias = C.parameter(init=normal(rng, *shape)), C.parameter(init=normal(rng, *shape))
        mean, variance = C.constant(normal(rng, *shape)), C.constant(normal(rng, *shape) ** 2 + 0.1)
        y = C.batch_normalization(
            x, scale, bias, mean, variance, spatial, epsilon=0.01, running_count=C.constant(9.0)
        )
        result[spatial] = y.eval({x: normal(rng, 2, 2, 2, 2)})
    return result


def case_BatchNormalization_untrained(C, rng):
    # The running variance starts at 0, so eval divides by sqrt(epsilon).
    x = C.input_variable(3)
    y = C.layers.BatchNormalization()(x)
    parameters = [(p.name, p.value) for p in y.parameters]
    return {
        "parameters": parameters,
        "statistics": statistics(y),
        "value": y.eval({x: normal(rng, 2, 3)}),
    }


def case_BatchNormalization_parameter_shapes(C, rng):
    x = C.input_variable((2, 3, 4))
    return {rank: C.layers.BatchNormalization(map_rank=rank)(x).scale.shape for rank in (None, 1)}


def case_BatchNormalization_first_batch_sets_statistics(C, rng):
    return train_norm(C, rng, C.layers.BatchNormalization(), (3,), (4, 4, 4), rate=0.05)


def case_BatchNormalization_spatial_time_constant(C, rng):
    # The time constant and aggregate_count count images, not pixels.
    layer = C.layers.BatchNormalization(map_rank=1, normalization_time_constant=10)
    return train_norm(C, rng, layer, (2, 2, 3), (4, 2, 5), rate=0.01)


def case_BatchNormalization_special_time_constants(C, rng):
    # 0 keeps only the latest batch; -1 averages over everything seen.
    return {
        constant: train_norm(
            C,
            rng,
            C.layers.BatchNormalization(normalization_time_constant=constant),
            (2,),
            (4, 6, 3),
        )
        for constant in (0, -1)
    }


def case_BatchNormalization_grad_is_training_mode(C, rng):
    # grad() normalises with the batch's statistics and updates the running ones.
    x = C.input_variable((2, 2, 2), needs_gradient=True)
    y = C.layers.BatchNormalization(map_rank=1)(x)
    wrt = [x] + randomize(rng, y)
    loss = C.reduce_sum(C.sin(y + C.constant(normal(rng, 2, 2, 2))))
    grads, value = loss.grad({x: normal(rng, 3, 2, 2, 2)}, wrt=wrt, outputs=[loss.output])
    return {"loss": value, "grads": [grads[v] for v in wrt], "statistics": statistics(y)}


def case_LayerNormalization(C, rng):
    # epsilon is added to the standard deviation, outside the square root.
    return {
        "default": apply(C, rng, C.layers.LayerNormalization(), (4,)),
        "epsilon": apply(C, rng, C.layers.LayerNormalization(epsilon=0.5), (4,)),
    }


def case_LayerNormalization_matrix(C, rng):
    # Statistics cover every axis, but scale and bias cover only the last.
    return apply(C, rng, C.layers.LayerNormalization(), (2, 3))


def case_local_response_normalization(C, rng):
    return apply(C, rng, lambda x: C.local_response_normalization(x, 1, 2.0, 0.6, 0.75), (4, 2, 2))


def case_dropout_is_identity_at_eval(C, rng):
    x = C.input_variable(4)
    data = normal(rng, 2, 4)
    return [
        y.eval({x: data})
        for y in (C.dropout(x, 0.5), C.layers.Dropout(0.3)(x), C.layers.Dropout(keep_prob=0.2)(x))
    ]


def case_dropout_rescales_in_training(C, rng):
    x = C.input_variable(400, needs_gradient=True)
    return np.unique(C.layers.Dropout(0.75)(x).grad({x: np.ones((1, 400), np.float32)}))


# Dense, Embedding and composition


def case_Dense(C, rng):
    return apply(C, rng, C.layers.Dense(2, activation=C.tanh), (3,))


def case_Dense_consumes_every_input_axis(C, rng):
    return apply(C, rng, C.layers.Dense((2, 2)), (2, 3))


def case_Dense_input_rank_and_map_rank(C, rng):
    return {
        "input_rank": apply(C, rng, C.layers.Dense(2, input_rank=1), (2, 3)),
        "map_rank": apply(C, rng, C.layers.Dense(2, map_rank=1, bias=False), (2, 3, 2)),
    }


def case_Dense_explicit_init(C, rng):
    x = C.input_variable(3)
    given = C.layers.Dense(2, init=0, init_bias=normal(rng, 2))(x)
    filled = C.layers.Dense(2, init=0.5, init_bias=-1)(x)
    table = C.layers.Embedding(2, init=normal(rng, 3, 2))(x)
    return [(y.W.value, y.b.value) for y in (given, filled)] + [table.E.value]


def case_Dense_shares_parameters_between_calls(C, rng):
    layer = C.layers.Dense(3, activation=C.tanh)
    before = layer.W.shape
    result = apply(C, rng, lambda x: layer(layer(x)), (3,))
    return {
        "before": before,
        "after": layer.W.shape,
        "result": result,
        "other width fails": fails(lambda: layer(C.input_variable(4))),
    }


def case_Embedding_is_a_matrix_product(C, rng):
    return apply(C, rng, C.layers.Embedding(2), (4,))


def case_Embedding_fixed_weights(C, rng):
    x = C.input_variable(4, is_sparse=True)
    y = C.layers.Embedding(weights=normal(rng, 4, 2))(x)
    return {
        "parameters": len(y.parameters),
        "table": y.E.value,
        "value": y.eval({x: C.Value.one_hot([3, 0, 3], 4)}),
    }


def case_Stabilizer(C, rng):
    start = C.layers.Stabilizer()(C.input_variable(2)).parameters[0].value
    return {"start": start, "result": apply(C, rng, C.layers.Stabilizer(), (3,))}


def case_Sequential_names_and_parameter_order(C, rng):
    # The last layer's parameters are listed first.
    L = C.layers
    parts = [L.Convolution2D(2, 2, name="conv"), L.Dense(3, name="hidden"), L.Dense(1, name="out")]
    model = L.Sequential(
        [parts[0], C.relu, parts[1], L.Activation(C.tanh), L.Label("features"), parts[2]]
    )
    y = model(C.input_variable((1, 3, 3)))
    return {
        "order": [(p.name, p.shape) for p in y.parameters],
        "by name": [y.conv.W.shape, y.conv.b.shape, y.hidden.W.shape, y.features.shape],
        "result": apply(C, rng, model, (1, 3, 3), parts=parts),
    }


def case_Sequential_tuple_runs_in_parallel(C, rng):
    L = C.layers
    parts = [L.Dense(2), L.Dense(3), L.Dense(2)]
    return apply(
        C,
        rng,
        L.Sequential([(parts[0], parts[1]), C.splice, parts[2] >> C.sigmoid]),
        (3,),
        parts=parts,
    )


def case_For(C, rng):
    L = C.layers
    model = L.Sequential(
        [L.For(range(2), lambda i: [L.Dense(4 + i), C.tanh]), L.For(range(2), lambda: C.sin)]
    )
    return apply(C, rng, model, (3,))


def case_ResNetBlock_and_SequentialClique(C, rng):
    L = C.layers
    parts = [L.Dense(3, activation=C.tanh) for _ in range(4)]
    return {
        "resnet": apply(C, rng, L.ResNetBlock(parts[0]), (3,)),
        "clique": apply(C, rng, L.SequentialClique(parts[1:]), (3,), parts=parts[1:]),
    }


def case_default_options(C, rng):
    # Defaults bind when a layer is made; `pad` also reaches pooling; None means no activation.
    L = C.layers
    with C.default_options(activation=C.relu, pad=True):
        conv, pool = L.Convolution2D(3, 2), L.MaxPooling((2, 2), strides=2)
        with L.default_options(bias=False):
            hidden = L.Dense(4)
        out = L.Dense(2, activation=None)
    return apply(
        C, rng, L.Sequential([conv, pool, hidden, out]), (1, 3, 3), parts=[conv, hidden, out]
    )
