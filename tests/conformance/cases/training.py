"""Losses, metrics, schedules, learners and the Trainer."""

import numpy as np


def f32(values):
    return np.array(values, dtype=np.float32)


def draw(rng, *shape):
    return f32(rng.standard_normal(shape))


def one_hot(rng, count, classes):
    return f32(np.eye(classes)[rng.randint(classes, size=count)])


def raises(action):
    try:
        action()
    except (ValueError, RuntimeError):
        return True
    return False


# ---- Losses and metrics


def measure(C, build, *arrays, grads=1):
    """Report a criterion's value, and its gradient for the first `grads` operands."""
    inputs = [C.input_variable(a.shape[1:], needs_gradient=i < grads) for i, a in enumerate(arrays)]
    y, feed = build(*inputs), dict(zip(inputs, arrays))
    return {
        "shape": y.shape,
        "value": y.eval(feed),
        "grads": [y.grad(feed, wrt=[x]) for x in inputs[:grads]],
    }


def case_squared_error(C, rng):
    # A sum over the sample: no mean, no half.
    shapes = [(3, 2), (2, 2, 2), (3, 1)]
    return [measure(C, C.squared_error, draw(rng, *s), draw(rng, *s), grads=2) for s in shapes]


def case_cross_entropy_with_softmax(C, rng):
    loss, soft = C.cross_entropy_with_softmax, f32(rng.dirichlet([1, 1, 1], 2))
    return [
        measure(C, loss, draw(rng, 3, 4), one_hot(rng, 3, 4)),
        measure(C, loss, draw(rng, 2, 3), soft),
        measure(C, loss, f32([[200, -200, 0]]), f32([[0, 1, 0]])),
    ]


def case_cross_entropy_along_axis(C, rng):
    labels = one_hot(rng, 4, 3).reshape(2, 2, 3)
    return [
        measure(
            C,
            lambda z, y: C.cross_entropy_with_softmax(z, y, axis=axis),
            draw(rng, *target.shape),
            target,
        )
        for axis, target in [(1, labels), (0, labels.transpose(0, 2, 1).copy())]
    ]


def case_binary_cross_entropy(C, rng):
    # Elementwise: nothing is summed.
    p, target = f32(rng.uniform(0.1, 0.9, (2, 3))), f32([[0, 1, 1], [0.3, 0, 1]])
    return measure(C, C.binary_cross_entropy, p, target, grads=2)


def case_binary_cross_entropy_is_finite_at_zero(C, rng):
    return measure(C, C.binary_cross_entropy, f32([[0, 0, 1]]), f32([[0, 1, 1]]))


def case_weighted_binary_cross_entropy(C, rng):
    # One number for the whole batch. CNTK's value and gradient agree only if weights average 1.
    p, target = f32(rng.uniform(0.1, 0.9, (3, 1))), f32([[0], [1], [1]])
    return measure(C, C.weighted_binary_cross_entropy, p, target, f32([[0.5], [2], [0.5]]))


def case_cosine_distance(C, rng):
    # Despite the name this is the similarity, taken over the whole sample.
    shapes = [(3, 3), (2, 2, 2)]
    return [measure(C, C.cosine_distance, draw(rng, *s), draw(rng, *s), grads=2) for s in shapes]


def case_cosine_distance_with_negative_samples(C, rng):
    return measure(
        C,
        lambda a, b: C.cosine_distance_with_negative_samples(a, b, 1, 2),
        draw(rng, 4, 3),
        draw(rng, 4, 3),
        grads=2,
    )


def case_fmeasure(C, rng):
    p, target = f32(rng.rand(2, 1, 2, 2)), f32([0, 1, 1, 1, 1, 0, 0, 1]).reshape(2, 1, 2, 2)
    return [measure(C, lambda a, b: C.fmeasure(a, b, beta), p, target) for beta in (1, 2)]


def case_ranking(C, rng):
    # One number for the batch: a percentage times the sample count. Gains fall within a group.
    score, gain = f32([[0.1], [0.9], [0.4], [1], [-0.5]]), f32([[7], [3], [1], [3], [0]])
    group = f32([[1], [1], [1], [2], [2]])
    return [
        measure(C, C.lambda_rank, score, gain, group),
        measure(C, C.ndcg_at_1, score, gain, group, grads=0),
    ]


def case_classification_error(C, rng):
    # The first of equal scores is the prediction. With an axis, the mean over the other axes.
    tie = f32([[1, 1, 0], [1, 1, 0]]), f32([[1, 0, 0], [0, 1, 0]])
    pixels = draw(rng, 2, 4, 3), one_hot(rng, 8, 3).reshape(2, 4, 3)
    return [
        measure(C, C.classification_error, draw(rng, 5, 3), one_hot(rng, 5, 3), grads=0),
        measure(C, C.classification_error, *tie, grads=0),
        measure(C, lambda z, y: C.classification_error(z, y, axis=1), *pixels, grads=0),
    ]


def case_classification_error_top_n(C, rng):
    # With topN the result is one count for the whole batch.
    return measure(
        C,
        lambda z, y: C.classification_error(z, y, topN=2),
        draw(rng, 8, 4),
        one_hot(rng, 8, 4),
        grads=0,
    )


# ---- Learners: each case follows a small regression over minibatches of different sizes


def regression(C, rng):
    x, y = C.input_variable(2, name="x"), C.input_variable(2, name="y")
    w, b = C.parameter(init=draw(rng, 2, 2), name="w"), C.parameter(init=draw(rng, 2), name="b")
    z = C.times(x, w) + b
    return z, C.squared_error(z, y), lambda size: {x: draw(rng, size, 2), y: draw(rng, size, 2)}


def trajectory(C, rng, make_learner):
    z, loss, minibatch = regression(C, rng)
    learner = make_learner(z.parameters)
    trainer, steps = C.Trainer(z, (loss, None), [learner]), []
    for size in (4, 2, 5, 4):
        trainer.train_minibatch(minibatch(size))
        steps.append([trainer.previous_minibatch_loss_average, z.w.value, z.b.value])
    return steps


def learner_case(make_variants):
    return lambda C, rng: [trajectory(C, rng, make) for make in make_variants(C)]


def rate(C, value, **options):
    return C.learning_parameter_schedule(value, **options)


def per_sample(C, value):
    return C.learning_parameter_schedule_per_sample(value)


def adam(C, parameters, lr, **options):
    return C.adam(
        parameters,
        lr,
        C.momentum_schedule(0.9),
        variance_momentum=C.momentum_schedule(0.99),
        **options,
    )


LEARNERS = {
    # A plain rate applies to the mean gradient, a per-sample rate to the summed one.
    "sgd": lambda C: [lambda p: C.sgd(p, 0.1), lambda p: C.sgd(p, rate(C, 0.1))],
    "sgd_per_sample": lambda C: [lambda p: C.sgd(p, per_sample(C, 0.02))],
    # The schedule's own minibatch_size beats the learner's.
    "sgd_reference_minibatch_size": lambda C: [
        lambda p: C.sgd(p, rate(C, 0.1, minibatch_size=8)),
        lambda p: C.sgd(p, 0.1, minibatch_size=8),
        lambda p: C.sgd(p, rate(C, 0.1, minibatch_size=4), minibatch_size=8),
        lambda p: C.sgd(p, 0.1, minibatch_size=C.learners.IGNORE),
    ],
    "sgd_legacy_units": lambda C: [
        lambda p: C.sgd(p, C.learning_rate_schedule(0.1, C.UnitType.minibatch)),
        lambda p: C.sgd(p, C.learning_rate_schedule(0.02, C.UnitType.sample)),
    ],
    "sgd_rate_list": lambda C: [
        lambda p: C.sgd(p, rate(C, [0.2, 0.1, 0.01], epoch_size=5)),
        lambda p: C.sgd(p, [0.2, 0.1, 0.01], epoch_size=5),
        lambda p: C.sgd(p, rate(C, [(2, 0.2), (1, 0.05), (1, 0.01)], epoch_size=3)),
    ],
    # Without epoch_size the list advances per sweep, which never ends for in-memory data.
    "sgd_rate_list_without_epoch_size": lambda C: [lambda p: C.sgd(p, rate(C, [0.2, 0.01]))],
    "sgd_l2": lambda C: [
        lambda p: C.sgd(p, rate(C, 0.1), l2_regularization_weight=0.5),
        lambda p: C.sgd(p, per_sample(C, 0.02), l2_regularization_weight=0.5),
    ],
    "sgd_l1": lambda C: [lambda p: C.sgd(p, rate(C, 0.1), l1_regularization_weight=2.0)],
    # By default each element is cut off; otherwise each parameter's norm, one at a time.
    "sgd_clipping": lambda C: [
        lambda p: C.sgd(p, 0.1, gradient_clipping_threshold_per_sample=0.7),
        lambda p: C.sgd(
            p,
            0.1,
            gradient_clipping_threshold_per_sample=0.7,
            gradient_clipping_with_truncation=False,
            l2_regularization_weight=0.3,
        ),
    ],
    # unit_gain, on by default, scales the gradient by 1 - momentum.
    "momentum_sgd": lambda C: [
        lambda p: C.momentum_sgd(p, 0.1, 0.9),
        lambda p: C.momentum_sgd(p, rate(C, 0.1), C.momentum_schedule(0.9), unit_gain=False),
    ],
    "momentum_units": lambda C: [
        lambda p: C.momentum_sgd(p, 0.1, C.momentum_schedule_per_sample(0.9)),
        lambda p: C.momentum_sgd(p, 0.1, C.momentum_schedule(0.9, minibatch_size=2)),
        lambda p: C.momentum_sgd(p, 0.1, C.momentum_as_time_constant_schedule(10)),
        lambda p: C.momentum_sgd(p, 0.1, 0.9, minibatch_size=2),
    ],
    # The velocity already contains the rate, so a lower rate takes effect gradually.
    "momentum_with_changing_schedules": lambda C: [
        lambda p: C.momentum_sgd(
            p, rate(C, [0.3, 0.01], epoch_size=6), C.momentum_schedule([0, 0.9], epoch_size=4)
        )
    ],
    "nesterov": lambda C: [
        lambda p: C.nesterov(p, 0.1, 0.9),
        lambda p: C.nesterov(p, per_sample(C, 0.01), C.momentum_schedule(0.8), unit_gain=False),
    ],
    "adagrad": lambda C: [
        lambda p: C.adagrad(p, rate(C, 0.1)),
        lambda p: C.adagrad(p, rate(C, 0.1), need_ave_multiplier=False),
    ],
    "fsadagrad": lambda C: [
        lambda p: C.fsadagrad(
            p, rate(C, 0.1), C.momentum_schedule(0.9), True, C.momentum_schedule(0.95)
        ),
        lambda p: C.fsadagrad(
            p,
            per_sample(C, 0.01),
            C.momentum_schedule(0.9),
            False,
            C.momentum_as_time_constant_schedule(50),
        ),
    ],
    # A plain rate is divided by the minibatch size, which Adam's normalising does not undo.
    "adam": lambda C: [lambda p: adam(C, p, rate(C, 0.1))],
    # This is the textbook algorithm.
    "adam_mean_gradient": lambda C: [
        lambda p: adam(C, p, rate(C, 0.1), minibatch_size=C.learners.IGNORE),
        lambda p: adam(C, p, rate(C, 0.1), minibatch_size=C.learners.IGNORE, epsilon=0.1),
    ],
    "adam_options": lambda C: [
        lambda p: adam(C, p, rate(C, 0.02), unit_gain=False),
        lambda p: adam(C, p, rate(C, 0.1), epsilon=0.5),
        lambda p: adam(
            C,
            p,
            rate(C, 0.1),
            l1_regularization_weight=0.1,
            l2_regularization_weight=0.5,
            gradient_clipping_threshold_per_sample=1,
        ),
    ],
    # Both momenta are raised to the minibatch size, in the bias correction too.
    "adam_per_sample": lambda C: [
        lambda p: C.adam(
            p,
            per_sample(C, 0.05),
            C.momentum_schedule_per_sample(0.9),
            variance_momentum=C.momentum_schedule_per_sample(0.999),
        )
    ],
    # Any schedule may serve as momentum. The rate is small because CNTK rounds the default
    # variance momentum, which is very close to 1, to single precision.
    "adam_default_variance_momentum": lambda C: [
        lambda p: C.adam(p, per_sample(C, 5e-4), per_sample(C, 0.99))
    ],
    "adamax": lambda C: [lambda p: adam(C, p, rate(C, 0.1), adamax=True)],
    "rmsprop": lambda C: [
        lambda p: C.rmsprop(p, rate(C, 0.1), 0.9, 1.2, 0.7, 10, 0.001),
        lambda p: C.rmsprop(
            p,
            per_sample(C, 1.0),
            gamma=0.8,
            inc=1.5,
            dec=0.5,
            max=0.02,
            min=0.008,
            need_ave_multiplier=False,
        ),
    ],
    "adadelta": lambda C: [C.adadelta, lambda p: C.adadelta(p, per_sample(C, 1.0), 0.9, 1e-3)],
    # The update function receives the summed gradients.
    "universal": lambda C: [
        lambda p: C.universal(
            lambda parameters, gradients: C.combine(
                [C.assign(w, w - 0.02 * g) for w, g in zip(parameters, gradients)]
            ),
            p,
        )
    ],
}
globals().update({"case_" + name: learner_case(variants) for name, variants in LEARNERS.items()})


def case_user_learner(C, rng):
    class SignDescent(C.learners.UserLearner):
        def update(self, gradient_values, training_sample_count, sweep_end):
            for p, g in gradient_values.items():
                g = g.asarray() if hasattr(g, "asarray") else g
                p.value = p.value - self.learning_rate() / training_sample_count * np.sign(g)
            return True

    return trajectory(C, rng, lambda p: SignDescent(p, rate(C, 0.1)))


def case_learner_update_by_hand(C, rng):
    p = C.parameter(init=draw(rng, 3), name="p")
    learner = C.momentum_sgd([p], rate(C, [0.5, 0.1], epoch_size=4), C.momentum_schedule(0.5))
    steps = [
        [learner.update({p: draw(rng, 3)}, 3), learner.learning_rate(), p.value] for _ in range(3)
    ]
    return [steps, [q.name for q in learner.parameters]]


def case_schedule_lookup(C, rng):
    # A schedule is indexed by the number of samples seen, and its last value lasts for ever.
    schedules = [
        rate(C, 0.1),
        rate(C, [0.3, 0.2, 0.1], epoch_size=2),
        rate(C, [(2, 0.3), (1, 0.1)], minibatch_size=16, epoch_size=2),
        C.learning_parameter_schedule_per_sample([0.2, 0.1], epoch_size=3),
        C.momentum_schedule([0.5, 0.9], epoch_size=4),
        C.momentum_schedule_per_sample(0.9),
        C.momentum_as_time_constant_schedule([0, 10], epoch_size=3),
    ]
    return [[s.minibatch_size, [s[i] for i in (0, 1, 2, 3, 4, 99)]] for s in schedules]


def case_reset_learning_rate(C, rng):
    # The new schedule starts counting from the moment of the reset.
    z, loss, minibatch = regression(C, rng)
    learner = C.momentum_sgd(z.parameters, rate(C, 0.2), C.momentum_schedule(0.5))
    trainer, steps = C.Trainer(z, loss, learner), []
    for step in range(5):
        if step == 2:
            learner.reset_learning_rate(rate(C, [0.05, 0.01], epoch_size=6))
        steps.append(learner.learning_rate())
        trainer.train_minibatch(minibatch(3))
    return [steps, z.w.value]


# ---- Trainer


def progress(trainer):
    return [
        trainer.previous_minibatch_loss_average,
        trainer.previous_minibatch_sample_count,
        trainer.total_number_of_samples_seen,
    ]


def case_trainer_classifier(C, rng):
    # Loss and metric are those from before the update. Testing changes nothing.
    x, y = C.input_variable(2), C.input_variable(3)
    z = C.layers.Dense(3, name="z")(x)
    z.W.value = draw(rng, 2, 3)
    loss, error = C.cross_entropy_with_softmax(z, y, name="ce"), C.classification_error(z, y)
    trainer, steps = C.Trainer(z, (loss, error), [C.sgd(z.parameters, 0.5)]), []
    for size in (5, 3):
        feed = {x: draw(rng, size, 2), y: one_hot(rng, size, 3)}
        steps.append(
            [
                trainer.train_minibatch(feed),
                trainer.previous_minibatch_evaluation_average,
                progress(trainer),
                trainer.test_minibatch(feed),
            ]
        )
    return [
        steps,
        z.W.value,
        z.b.value,
        trainer.model.name,
        trainer.loss_function.name,
        len(trainer.parameter_learners),
    ]


def case_trainer_criterion_forms(C, rng):
    report = []
    for form in (
        lambda f: f,
        lambda f: (f, None),
        lambda f: [f, f * 2],
        lambda f: C.combine([f, f * 2]),
    ):
        z, loss, minibatch = regression(C, rng)
        trainer = C.Trainer(None, form(loss), C.sgd(z.parameters, 0.1))
        trainer.train_minibatch({v.name: data for v, data in minibatch(3).items()})
        report.append([progress(trainer), z.w.value, trainer.evaluation_function is None])
    return report


def case_trainer_outputs(C, rng):
    z, loss, minibatch = regression(C, rng)
    trainer = C.Trainer(z, (loss, None), C.sgd(z.parameters, 0.1))
    updated, values = trainer.train_minibatch(minibatch(3), outputs=[z.output, loss.output])
    return [updated, values[z.output], values[loss.output], progress(trainer)]


def case_trainer_two_learners_and_an_untrained_parameter(C, rng):
    z, loss, minibatch = regression(C, rng)
    gain = C.parameter(init=f32([1.5]))
    trainer = C.Trainer(z, loss * gain, [C.sgd([z.w], 0.1), adam(C, [z.b], per_sample(C, 0.1))])
    for size in (3, 2):
        trainer.train_minibatch(minibatch(size))
    return [z.w.value, z.b.value, gain.value, progress(trainer)]


def train_once(C, rng, make_loss):
    x, p = C.input_variable(2), C.parameter(init=draw(rng, 2))
    loss = make_loss(C.square(x - p), p)
    trainer = C.Trainer(None, (loss, loss), C.sgd([p], 0.1))
    feed = {x: draw(rng, 4, 2)}
    trainer.train_minibatch(feed)
    return [progress(trainer), trainer.test_minibatch(feed), p.value]


def case_trainer_sums_a_non_scalar_loss(C, rng):
    return train_once(C, rng, lambda errors, p: errors)


def case_trainer_loss_without_batch_axis(C, rng):
    # The loss is still divided by the number of samples, so a batch mean is averaged twice.
    return [
        train_once(C, rng, lambda errors, p: op(errors, axis=C.Axis.all_axes()))
        for op in (C.reduce_sum, C.reduce_mean)
    ]


def case_trainer_penalty_counts_once_per_sample(C, rng):
    return train_once(C, rng, lambda errors, p: C.reduce_sum(errors) + C.reduce_sum(p * p))


def case_trainer_float64(C, rng):
    x, p = C.input_variable(2, dtype=np.float64), C.parameter(init=rng.randn(2))
    trainer = C.Trainer(None, C.squared_error(x * p, x), adam(C, [p], rate(C, 0.1)))
    for _ in range(3):
        trainer.train_minibatch({x: rng.randn(3, 2)})
    return [p.value, progress(trainer)]


def case_trainer_stops_at_rate_zero(C, rng):
    z, loss, minibatch = regression(C, rng)
    trainer = C.Trainer(z, loss, C.sgd(z.parameters, rate(C, [0.1, 0], epoch_size=3)))
    return [[trainer.train_minibatch(minibatch(3)), z.b.value] for _ in range(2)]


def case_trainer_mistakes(C, rng):
    z, loss, minibatch = regression(C, rng)
    trainer = C.Trainer(z, loss, C.sgd(z.parameters, 0.1))
    mistakes = [
        lambda: C.Trainer(z, loss, C.sgd([z.w, C.parameter(2)], 0.1)),
        lambda: C.Trainer(z, loss, [C.sgd([z.w], 0.1), C.sgd([z.w, z.b], 0.1)]),
        lambda: trainer.train_minibatch({z.arguments[0]: draw(rng, 2, 2)}),
        lambda: trainer.test_minibatch(minibatch(2)),
        lambda: C.sgd([], 0.1),
    ]
    return [raises(mistake) for mistake in mistakes]
