"""The program of tutorials/ppo_many_seeds.py, in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random

GAMES, STEPS, EPOCHS, MINIBATCHES = 16, 64, 4, 4
RATE, DISCOUNT, TRACE_DECAY, CLIP = 3e-3, 0.99, 0.95, 0.2
LONGEST, REWARD = 500, 0.05


def fresh_weights(key: Any) -> Any:
    """The layers of the actor, then those of the critic."""
    shapes = (4, 64), (64, 64), (64, 2), (4, 64), (64, 64), (64, 1)
    glorot, small = jax.nn.initializers.glorot_uniform(), jax.nn.initializers.normal(0.01)
    return [
        ((small if shape[1] == 2 else glorot)(own, shape), jnp.zeros(shape[1]))
        for shape, own in zip(shapes, random.split(key, 6), strict=True)
    ]


def _network(layers: Any, x: Any) -> Any:
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def _start(key: Any) -> Any:
    return random.uniform(key, (GAMES, 4), minval=-0.05, maxval=0.05)


def _move(game: Any, action: Any) -> Any:
    _, speed, angle, spin = game
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (20 * action - 10 + 0.05 * spin * spin * sin) / 1.1
    swing = (9.8 * sin - cos * push) / (2 / 3 - cos * cos / 22)
    game = game + 0.02 * jnp.stack([speed, push - swing * cos / 22, spin, swing])
    return game, (abs(game[0]) > 2.4) | (abs(game[2]) > jnp.pi / 15)


def _chosen(logs: Any, actions: Any) -> Any:
    return jnp.take_along_axis(logs, actions[:, None], 1)[:, 0]


def _loss(weights: Any, seen: Any, actions: Any, before: Any, advantages: Any, targets: Any) -> Any:
    logs, values = jax.nn.log_softmax(_network(weights[:3], seen)), _network(weights[3:], seen)
    ratio = jnp.exp(_chosen(logs, actions) - before)
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    entropy = -(jnp.exp(logs) * logs).sum(1)
    return (0.5 * (values[:, 0] - targets) ** 2 - gain - 0.01 * entropy).mean()


def _adam(now: Any, gradients: Any, updates: int) -> Any:
    weights, means, squares, count = now
    length = jnp.sqrt(sum(jnp.sum(x * x) for x in jax.tree.leaves(gradients)))
    gradients = jax.tree.map(lambda x: x * jnp.minimum(1, 0.5 / length), gradients)
    means = jax.tree.map(lambda x, g: 0.9 * x + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda x, g: 0.999 * x + 0.001 * g * g, squares, gradients)
    rate, count = RATE * jnp.cos(jnp.pi / 2 * count / updates) ** 2, count + 1
    size, spread = rate / (1 - 0.9**count), 1 / (1 - 0.999**count)
    weights = jax.tree.map(
        lambda w, m, v: w - size * m / (jnp.sqrt(v * spread) + 1e-8), weights, means, squares
    )
    return weights, means, squares, count


def train(weights: Any, key: Any, rounds: int) -> Any:
    """One seed's run. It gives the mean age of the games after each round."""

    def look_back(later: Any, step: Any) -> Any:
        (advantage, next_value), (value, reward, goes_on) = later, step
        advantage = reward - value + DISCOUNT * goes_on * (next_value + TRACE_DECAY * advantage)
        return (advantage, value), advantage

    def one_round(now: Any, key: Any) -> Any:
        (learned, games), weights = now, now[0][0]
        for_play, for_order = random.split(key)

        def play(games: Any, key: Any) -> Any:
            (seen, ages), (for_action, for_start) = games, random.split(key)
            logits, values = _network(weights[:3], seen), _network(weights[3:], seen)[:, 0]
            actions = random.categorical(for_action, logits)
            following, is_lost = jax.vmap(_move)(seen, actions)
            is_over = is_lost | (ages >= LONGEST - 1)
            rewards = REWARD + DISCOUNT * values * (is_over & ~is_lost)
            after = jnp.where(is_over[:, None], _start(for_start), following), (ages + 1) * ~is_over
            chosen = _chosen(jax.nn.log_softmax(logits), actions)
            return after, (seen, actions, chosen, values, rewards, ~is_over)

        games, rollout = lax.scan(play, games, random.split(for_play, STEPS))
        seen, actions, chosen, values, rewards, goes_on = rollout
        last = jnp.zeros(GAMES), _network(weights[3:], games[0])[:, 0]
        _, gains = lax.scan(look_back, last, (values, rewards, goes_on), reverse=True)
        advantages = (gains - gains.mean()) / jnp.sqrt(gains.var() + 1e-8)
        columns = [seen, actions, chosen, advantages, gains + values]
        columns = [x.reshape(STEPS * GAMES, *x.shape[2:]) for x in columns]

        def learn(now: Any, rows: Any) -> Any:
            gradients = jax.grad(_loss)(now[0], *[x[rows] for x in columns])
            return _adam(now, gradients, rounds * EPOCHS * MINIBATCHES), None

        shuffle = jax.vmap(lambda key: random.permutation(key, STEPS * GAMES))
        orders = shuffle(random.split(for_order, EPOCHS)).reshape(EPOCHS * MINIBATCHES, -1)
        return (lax.scan(learn, learned, orders)[0], games), games[1].mean()

    zeros, (for_start, key) = jax.tree.map(jnp.zeros_like, weights), random.split(key)
    first = (weights, zeros, zeros, 0.0), (_start(for_start), jnp.zeros(GAMES))
    return lax.scan(one_round, first, random.split(key, rounds))[1]
