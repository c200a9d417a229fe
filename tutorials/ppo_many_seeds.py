"""PPO on CartPole as one compiled program: the game, the rollouts and Adam, for 64 seeds at once.

The best policy is exported to ONNX, and plays gymnasium's CartPole in onnxruntime.
"""

from typing import Any

import numpy as np

import graphkit as C
from graphkit.layers import Dense, Sequential

GAMES, STEPS, ROUNDS, EPOCHS, MINIBATCHES = 16, 64, 40, 4, 4
RATE, DISCOUNT, TRACE_DECAY, CLIP = 3e-3, 0.99, 0.95, 0.2
LONGEST, GOAL = 500, 475
#: Keeps the values to learn near the size of a fresh network's outputs.
REWARD = 0.05


def networks() -> C.Function:
    """From an observation to the logits of the two actions, and to its value."""
    seen = C.input_variable(4, name="observation")
    actor = Sequential([Dense(64, C.tanh), Dense(64, C.tanh), Dense(2, init=C.normal(0.01))])
    critic = Sequential([Dense(64, C.tanh), Dense(64, C.tanh), Dense(1)])
    return C.combine(actor(seen), critic(seen))


def start() -> C.Function:
    """A new game: the cart's position and speed, then the pole's."""
    return C.random.uniform(4, low=-0.05, high=0.05)


def move(game: Any, action: Any) -> tuple[C.Function, C.Function]:
    """CartPole's physics: the next state, and whether the game is lost."""
    x, speed, angle, spin = [game.np[k] for k in range(4)]
    sin, cos = C.sin(angle), C.cos(angle)
    push = (20 * action - 10 + 0.05 * spin * spin * sin) / 1.1
    swing = (9.8 * sin - cos * push) / (2 / 3 - cos * cos / 22)
    game = game + 0.02 * C.stack([speed, push - swing * cos / 22, spin, swing])
    return game, (C.abs(game.np[0]) > 2.4) | (C.abs(game.np[2]) > np.pi / 15)


def train(model: C.Function, weights: Any, rounds: int = ROUNDS) -> tuple[Any, C.Function]:
    """One seed's run. It gives the weights, and after each round the mean length of a game."""
    rate = C.cosine_schedule(RATE, rounds * EPOCHS * MINIBATCHES)
    learner = C.adamw(model.parameters, rate, weight_decay=0, gradient_clipping_global_norm=0.5)

    def play(weights: Any, game: Any, age: Any) -> Any:
        logits, value = C.apply(model, weights, game).outputs
        action = C.random.categorical(logits).np[0]
        chosen = C.gather(C.log_softmax(logits), action)
        following, is_lost = move(game, action)
        is_over = is_lost | (age >= LONGEST - 1)
        # A game that is cut short would have gone on earning.
        reward = REWARD + DISCOUNT * value.np[0] * (is_over - is_lost)
        after = C.element_select(is_over, start(), following), (age + 1) * (1 - is_over)
        return after, (game, action, chosen, value.np[0], reward, 1 - is_over)

    def look_back(later: Any, step: Any) -> Any:
        (advantage, next_value), (value, reward, goes_on) = later, step
        advantage = reward - value + DISCOUNT * goes_on * (next_value + TRACE_DECAY * advantage)
        return (advantage, value), advantage

    def loss(weights: Any, seen: Any, action: Any, before: Any, advantage: Any, target: Any) -> Any:
        logits, value = C.apply(model, weights, seen).outputs
        logs = C.log_softmax(logits)
        ratio = C.exp(C.gather(logs, action) - before)
        gain = C.minimum(ratio * advantage, C.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        return 0.5 * C.square(value - target) - gain + 0.01 * C.reduce_sum(C.exp(logs) * logs)

    def one_round(now: Any, _: None) -> Any:
        (weights, _), games = now
        play_all = C.vmap(lambda games: play(weights, *games))
        games, rollout = C.scan(lambda games, _: play_all(games), games, length=STEPS)
        seen, actions, chosen, values, rewards, goes_on = rollout
        last = np.zeros(GAMES), C.apply(model, weights, games[0]).outputs[1].np[:, 0]
        _, gains = C.scan(look_back, last, (values, rewards, goes_on), reverse=True)
        centred = gains - C.reduce_mean(gains)
        advantages = centred / C.sqrt(C.reduce_mean(centred * centred) + 1e-8)
        columns = [seen, actions, chosen, advantages, gains + values]
        columns = [C.reshape(x, (STEPS * GAMES, *x.shape[2:])) for x in columns]

        def learn(now: Any, rows: Any) -> Any:
            weights, state = now
            losses = C.vmap(lambda *row: loss(weights, *row))(*[C.gather(x, rows) for x in columns])
            return learner.step(weights, C.gradients(C.reduce_mean(losses), weights), state), None

        orders = C.splice(*[C.random.permutation(STEPS * GAMES) for _ in range(EPOCHS)])
        learned, _ = C.scan(learn, now[0], C.reshape(orders, (EPOCHS * MINIBATCHES, -1)))
        return (learned, games), C.reduce_mean(games[1])

    games = C.vmap(lambda age: (start(), age))(np.zeros(GAMES))
    ((weights, _), _), ages = C.scan(
        one_round, ((weights, learner.initial_state()), games), length=rounds
    )
    return weights, ages


def score(model: C.Function, weights: Any) -> C.Function:
    """The mean length of 20 games in which the policy takes its likeliest action."""

    def step(now: Any, _: None) -> Any:
        game, is_lost = move(now[0], C.argmax(C.apply(model, weights, now[0]).outputs[0]))
        return (game * (1 - is_lost), now[1] * (1 - is_lost)), now[1]

    lengths = C.vmap(lambda is_on: C.reduce_sum(C.scan(step, (start(), is_on), length=LONGEST)[1]))
    return C.reduce_mean(lengths(np.ones(20)))


def fresh_weights(seeds: int) -> list[np.ndarray]:
    """For each parameter, the first values of all seeds."""
    values = [[x.value for x in networks().parameters] for _ in range(seeds)]
    return [np.stack(column) for column in zip(*values, strict=True)]
