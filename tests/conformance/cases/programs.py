"""Small versions of whole programs that people wrote for CNTK."""

import itertools
import math

import numpy as np


def f32(values):
    return np.array(values, dtype=np.float32)


def draw(rng, *shape):
    return f32(rng.standard_normal(shape))


def dense(C, rng, x, width, activation=None, name=""):
    """A Dense layer whose weights come from rng."""
    layer = C.layers.Dense(width, activation=activation, name=name)
    y = layer(x)
    for p in layer.parameters:
        p.value = 0.5 * draw(rng, *p.shape)
    return y


def by_name(grads):
    return {variable.name: grad for variable, grad in grads.items()}


# ---- Image resampling: no batch axis, and coordinates are fed twice, with and without gradient


def static_input(C, name, shape, grad=True):
    return C.input_variable(list(shape), needs_gradient=grad, dynamic_axes=[], name=name)


def counter(C, length, axis, rank):
    """The constant 0, 1, ... laid along one axis, made from an integer array."""
    values = np.arange(length).reshape([-1 if i == axis else 1 for i in range(rank)])
    return C.Constant(values, values.shape)


def lookup(C, source, offsets):
    """Read `source`, taken as a flat vector, at float offsets."""
    # CNTK crashes on the gradient of gathering from a vector, so its results were recorded from
    # the equivalent single column. graphkit gets the vector, as in the programs people wrote.
    flat = C.reshape(source, [-1, 1] if C.__name__ == "cntk" else [-1])
    return C.reshape(C.gather(flat, C.reshape(offsets, [-1])), offsets.shape)


def bilinear(C, image, column, row, across, down):
    """Blend the four pixels right of and below (column, row), in every image and channel."""
    count, channels, height, width = image.shape
    plane = (counter(C, count, 0, 4) * channels + counter(C, channels, 1, 4)) * height * width
    total = 0
    for i, j in itertools.product((0, 1), repeat=2):
        pixel = lookup(C, image, column + j + width * (row + i) + plane)
        total = total + pixel * (across if j else 1 - across) * (down if i else 1 - down)
    return total


def case_flow_warp(C, rng):
    size = count, _, height, width = 2, 2, 3, 4
    image = static_input(C, "image", size)
    flow = static_input(C, "flow", (count, 2, height, width))
    flow_copy = static_input(C, "flow_copy", flow.shape, grad=False)

    def position(field, which, extent):
        place = C.clip(0.5 * (field[:, which, :, :] + 1.0) * extent, 0, extent)
        return place, C.clip(C.floor(place), 0, extent - 2)

    (x, left), (y, top) = position(flow, 0, width), position(flow, 1, height)
    cell = position(flow_copy, 0, width)[1], position(flow_copy, 1, height)[1]
    warped = bilinear(C, image, cell[0], cell[1], x - left, y - top)
    loss, field = C.reduce_l2(warped), f32(rng.uniform(-1.2, 1.2, flow.shape))
    feed = {image: draw(rng, *size), flow: field, flow_copy: field}
    return [x.shape, warped.eval(feed), loss.eval(feed), by_name(loss.grad(feed))]


def case_spatial_transformer(C, rng):
    size = count, _, height, width = 2, 3, 4, 4
    image, theta = static_input(C, "image", size), static_input(C, "theta", (count, 2, 3))
    theta_copy = static_input(C, "theta_copy", theta.shape, grad=False)
    rows, columns = (C.Constant(grid, grid.shape) for grid in f32(np.indices((height, width))))
    u = C.expand_dims(2.0 * (columns / width) - 1.0, -1 - len(columns.shape))
    v = C.expand_dims(2.0 * (rows / height) - 1.0, -1 - len(rows.shape))

    def position(matrix, which, extent):
        mapped = matrix[:, which, 0] * u + matrix[:, which, 1] * v + matrix[:, which, 2]
        place = C.expand_dims(0.5 * (mapped + 1.0) * extent, 0)  # the new axis comes after axis 0
        return place, C.floor(C.clip(place, 0, extent - 2))

    (x, left), (y, top) = position(theta, 0, width), position(theta, 1, height)
    cell = position(theta_copy, 0, width)[1], position(theta_copy, 1, height)[1]
    moved = bilinear(C, image, cell[0], cell[1], x - left, y - top)
    loss, matrices = C.reduce_l2(moved), f32([[0, 1, 0], [1, 0, 0]]) + 0.2 * draw(rng, count, 2, 3)
    feed = {image: draw(rng, *size), theta: matrices, theta_copy: matrices}
    shapes = [theta[:, 0, 0].shape, x.shape]
    return [shapes, moved.eval(feed), loss.eval(feed), by_name(loss.grad(feed))]


def case_bilateral_slice(C, rng):
    # Every pixel reads an affine colour transform out of a coarse 3-d grid and applies it.
    colours, depth, cells, side = 2, 3, 2, 4
    image = static_input(C, "image", (1, colours, side, side))
    guide = static_input(C, "guide", (1, side, side))
    guide_copy = static_input(C, "guide_copy", guide.shape, grad=False)
    grid = static_input(C, "grid", (1, colours * (colours + 1), depth, cells, cells))

    def corners(place, extent):
        low = C.element_max(C.floor(place - 0.5), 0.0)
        return (low, C.element_min(low + 1, extent - 1)), place - 0.5 - low

    def lift(t):
        return C.expand_dims(C.expand_dims(t, -1 - len(t.shape)), -1 - len(t.shape))

    rows, columns = (C.Constant(a, a.shape) for a in f32(np.indices((side, side))))
    xs, wx = corners(lift((columns + 0.5) / side * cells), cells)
    ys, wy = corners(lift((rows + 0.5) / side * cells), cells)
    zs, _ = corners(C.clip(guide_copy, 0.0, 1.0) * depth, depth)
    wz = C.expand_dims(C.abs(corners(C.clip(guide, 0.0, 1.0) * depth, depth)[1]), 0)
    planes = []
    for colour in range(colours):
        channel, affine = counter(C, colours + 1, 1, 4) + colour * (colours + 1), 0
        for i, j, k in itertools.product((0, 1), repeat=3):
            offsets = xs[i] + cells * (ys[j] + cells * (zs[k] + depth * channel))
            share = (wx if i else 1 - wx) * (wy if j else 1 - wy) * (wz if k else 1 - wz)
            affine = affine + lookup(C, grid, offsets) * share
        plane = C.reduce_sum(affine[:, :-1, ...] * image, 1) + affine[:, -1, ...]
        planes.append(C.expand_dims(plane, 0))
    result = C.splice(*planes, axis=1)
    loss, brightness = C.reduce_l2(result), f32(rng.uniform(-0.1, 1.1, guide.shape))
    feed = {
        image: rng.randn(*image.shape),
        guide: brightness,
        guide_copy: brightness,
        grid: f32(rng.rand(*grid.shape)),
    }
    return [result.eval(feed), loss.eval(feed), by_name(loss.grad(feed))]


def case_grid_cell_coordinates(C, rng):
    side, cells, depth = 4, 2, 3
    guide = C.input_variable((2, side, side), dynamic_axes=[])
    column = (C.constant(f32(np.arange(side))) + 0.5) / side * cells
    level = C.reshape(guide, [2, 1, side, side]) * depth
    left, below = C.floor(column - 0.5), C.clip(C.floor(level - 0.5), 0, depth - 1)
    parts = C.combine(
        [left, C.element_min(left + 1, cells - 1), below, C.clip(below + 1, 0, depth - 1)]
    )
    values = parts.eval({guide: f32(rng.rand(2, side, side))})
    return [values[output] for output in parts.outputs]


# ---- Proximal policy optimisation


def case_ppo_with_shared_loss(C, rng):
    # One loss and one Adam for actor and critic; inputs are found by name.
    state, action = C.input_variable(3, name="state"), C.input_variable(2, name="action")
    policy = dense(C, rng, dense(C, rng, state, 4, C.tanh), 2, C.softmax)
    value = dense(C, rng, dense(C, rng, state, 4, C.tanh), 1)
    log_prob = C.log(C.reduce_sum(policy * action))
    entropy = -C.reduce_sum(policy * C.log(policy))
    before = C.input_variable(log_prob.shape, name="before")
    payoff = C.input_variable(1, name="payoff")
    ratio, gain = C.exp(log_prob - C.stop_gradient(before)), payoff - C.stop_gradient(value)
    surrogate = -C.element_min(ratio * gain, C.clip(ratio, 1 - 0.2, 1 + 0.2) * gain)
    actor_part = C.reduce_mean(surrogate + -0.01 * entropy)
    critic_part = 0.5 * C.reduce_mean(C.square(value - payoff))
    loss = actor_part + critic_part
    learner = C.adam(
        loss.parameters,
        C.learning_parameter_schedule_per_sample(0.03),
        C.momentum_schedule_per_sample(0.9),
        variance_momentum=C.momentum_schedule_per_sample(0.999),
    )
    trainer = C.Trainer(loss, (loss, None), learner)
    feed = {
        "state": draw(rng, 6, 3),
        "action": f32(np.eye(2)[rng.randint(2, size=6)]),
        "payoff": draw(rng, 6, 1),
    }
    feed["before"] = log_prob.eval({state: feed["state"], action: feed["action"]})
    watched, steps = [surrogate.output, actor_part.output, critic_part.output], []
    for _ in range(4):
        _, values = trainer.train_minibatch(feed, outputs=watched)
        steps.append([trainer.previous_minibatch_loss_average] + [values[v] for v in watched])
    return [[v.name for v in loss.arguments], steps, [p.value for p in loss.parameters]]


def case_ppo_with_two_trainers(C, rng):
    # Data is matched to inputs by position, and losses and trainers are rebuilt every round.
    actor = dense(C, rng, dense(C, rng, C.input_variable(3, name="seen"), 4, C.tanh), 2, C.softmax)
    critic = dense(C, rng, dense(C, rng, C.input_variable(3, name="seen"), 4, C.tanh), 1)

    def make_trainer(loss):
        # A learning-rate schedule stands in for the momentum.
        schedule = C.learning_parameter_schedule_per_sample
        learner = C.adam(loss.parameters, schedule(2e-4), schedule(0.99))
        return C.Trainer(loss, (loss, None), learner)

    report = []
    for _ in range(2):
        seen, payoff = rng.randn(6, 3), rng.randn(6, 1)
        taken, odds = np.eye(2)[rng.randint(2, size=6)], rng.dirichlet([8, 8], 6)
        gain = payoff - critic.eval({critic.arguments[0]: seen})
        taken_in = C.input_variable(taken.shape[-1], name="taken")
        odds_in, gain_in = C.input_variable(2, name="odds"), C.input_variable(1, name="gain")
        chance = C.reduce_sum(taken_in * actor)
        ratio = chance / (C.reduce_sum(taken_in * odds_in) + 1e-10)
        surrogate = -C.element_min(gain_in * ratio, gain_in * C.clip(ratio, 0.8, 1.2))
        bonus = -0.005 * -(chance * C.log(chance + 1e-10))
        loss = C.reduce_mean(surrogate + bonus)
        trainer, watched = make_trainer(loss), [surrogate.output, bonus.output]
        for _ in range(2):
            order = rng.permutation(6)
            feed = dict(zip(loss.arguments, [a[order] for a in (gain, taken, seen, odds)]))
            updated, values = trainer.train_minibatch(feed, outputs=watched)
            report.append(
                [
                    updated,
                    trainer.previous_minibatch_loss_average,
                    values[surrogate.output],
                    values[bonus.output],
                ]
            )
        fit = C.reduce_mean(C.square(critic - C.input_variable(1, name="payoff")))
        trainer = make_trainer(fit)
        for _ in range(2):
            trainer.train_minibatch(dict(zip(fit.arguments, [seen, payoff])))
            report.append(trainer.previous_minibatch_loss_average)
    return [
        [v.name for v in loss.arguments + fit.arguments],
        report,
        [p.value for p in actor.parameters + critic.parameters],
    ]


# ---- Mixture density network


def mixture_loss(C, output, target, parts, dims):
    @C.typemap
    def density(point, centres, widths, dims: int):
        # axis=0 makes a column, so it suits one-dimensional targets only.
        row = C.expand_dims(point, axis=0 if dims == 1 else -2)
        distance = C.reduce_l2(row - centres, axis=-1)
        bell = C.exp(C.negate(C.square(distance) / (2 * C.square(widths))))
        return C.reciprocal((2 * math.pi) ** (dims / 2) * C.pow(widths, dims)) * bell

    shares = C.expand_dims(C.softmax(output[:parts]), -1)
    widths = C.reshape(C.exp(C.slice(output, 0, parts, 2 * parts)), (parts, 1))
    centres = C.reshape(output[2 * parts :], (parts, dims))
    likelihood = C.reduce_sum(shares * density(target, centres, widths, dims=dims), axis=0)
    return C.negate(C.log(C.clip(likelihood, 1e-10, 1e10)))


def case_mixture_density_loss(C, rng):
    # The last target is so far out that the likelihood is clipped and has no gradient.
    output, target = C.input_variable(12, needs_gradient=True), C.input_variable(2)
    loss = mixture_loss(C, output, target, parts=3, dims=2)
    feed = {output: 0.5 * draw(rng, 3, 12), target: f32([[0.1, 0.5], [-1, 0.3], [50, 50]])}
    return [loss.shape, loss.eval(feed), loss.grad(feed)]


def case_mixture_density_training(C, rng):
    x, target = C.input_variable(1), C.input_variable(1)
    output = dense(C, rng, dense(C, rng, x, 4, C.relu), 6)
    loss = mixture_loss(C, output, target, parts=2, dims=1)
    trainer, losses = C.Trainer(output, (loss, loss), C.momentum_sgd(loss.parameters, 0.1, 0.8)), []
    for _ in range(5):
        points = draw(rng, 8, 1)
        trainer.train_minibatch({x: np.sin(2 * points), target: points})
        losses.append(trainer.previous_minibatch_loss_average)
    return [losses, [p.value for p in loss.parameters]]


# ---- Small building blocks


def case_recurrent_cell_with_bounded_weights(C, rng):
    # The size of each recurrent weight is kept within [0.3, 1], its sign unchanged.
    w = C.Parameter(shape=(2, 4), init=draw(rng, 2, 4), name="w")
    u = C.Parameter(shape=(4,), init=f32([-1.5, -0.1, 0, 0.6]), name="u")
    b = C.Parameter(shape=(4), init=0, name="b")
    sign = C.element_select(C.greater_equal(u, C.constant(0)), C.constant(1), C.constant(-1))
    bounded = C.clip(C.element_max(C.abs(u), 0.3) * sign, -1.0, 1.0)

    @C.Function
    def step(state, x):
        return C.times(x, w) + b + bounded * state

    start, first, second = C.input_variable(4), C.input_variable(2), C.input_variable(2)
    last = step(C.relu(step(start, first)), second)
    feed = {start: draw(rng, 3, 4), first: draw(rng, 3, 2), second: draw(rng, 3, 2)}
    return [
        [v.name for v in step.arguments],
        bounded.eval(),
        last.eval(feed),
        by_name(last.grad(feed, wrt=last.parameters)),
    ]


def case_clip_in_each_precision(C, rng):
    report = [C.clip(f32(rng.uniform(0, 6, 5)), 2, 4).eval()]
    for dtype in (np.float32, np.float64):
        with C.default_options(dtype=dtype):
            data = rng.uniform(0, 6, 5).astype(dtype)
            x = C.input_variable(data.shape)
            report.append(C.clip(x, 2, 4).eval({x: data}))
    return report


def case_clip_with_open_or_crossed_bounds(C, rng):
    x, data = C.input_variable(4), 2 * draw(rng, 2, 4)
    bounds = [(-np.inf, 0.5), (0, np.inf), (-np.inf, np.inf), (1, -1)]
    return [C.clip(x, low, C.element_max(low, high)).eval({x: data}) for low, high in bounds]
