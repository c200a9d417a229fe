"""PPO on CartPole as one compiled program: the game, the rollouts and Adam, for 64 seeds at once.

The best policy is exported to ONNX, and plays gymnasium's CartPole in onnxruntime.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import graphkit as C
from graphkit.layers import Dense, Sequential

GAMES, STEPS, EPOCHS, MINIBATCHES = 16, 64, 4, 4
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
    _, speed, angle, spin = [game.np[k] for k in range(4)]
    sin, cos = C.sin(angle), C.cos(angle)
    push = (20 * action - 10 + 0.05 * spin * spin * sin) / 1.1
    swing = (9.8 * sin - cos * push) / (2 / 3 - cos * cos / 22)
    game = game + 0.02 * C.stack([speed, push - swing * cos / 22, spin, swing])
    return game, (C.abs(game.np[0]) > 2.4) | (C.abs(game.np[2]) > np.pi / 15)


def train(model: C.Function, weights: Any, rounds: int) -> tuple[Any, C.Function]:
    """One seed's run. It gives the weights, and after each round the mean age of its games."""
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
    first = (weights, learner.initial_state()), games
    ((weights, _), _), ages = C.scan(one_round, first, length=rounds)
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


def plot(ages: np.ndarray, path: Path) -> None:
    """Save every seed's learning curve."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title=f"PPO on CartPole, {len(ages)} seeds", xlabel="steps played")
    axes.set_ylabel("mean age of the games being played")
    played = GAMES * STEPS * np.arange(1, ages.shape[1] + 1)
    axes.plot(played, ages.T, color="C0", alpha=0.25, linewidth=0.8)
    axes.plot(played, ages.mean(0), color="C3", linewidth=2)
    figure.savefig(path, dpi=150)


def play_in_gymnasium(path: Path) -> float:
    """The mean return of an exported policy over 20 episodes."""
    session, game, total = onnxruntime.InferenceSession(path), gym.make("CartPole-v1"), 0.0
    for seed in range(20):
        (seen, _), ends = game.reset(seed=seed), [False]
        while not any(ends):
            (logits,) = session.run(None, {"observation": seen[None]})
            seen, reward, *ends, _ = game.step(logits.argmax())
            total += float(reward)
    return total / 20


def main() -> None:
    """Train all seeds in one call, plot them, and export and check the best."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    parser.add_argument("--short", action="store_true", help="8 seeds, not 64")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    curves, policy = [options.output / f"ppo_many_seeds.{kind}" for kind in ("png", "onnx")]

    model, began = networks(), time.perf_counter()
    weights = fresh_weights(8 if options.short else 64)
    trained, ages = C.vmap(lambda own: train(model, own, rounds=64))(weights)
    scores = C.vmap(lambda own: score(model, own))(trained)
    trained, ages, scores = C.nested.evaluate((trained, ages, scores))
    print(f"seconds:     {time.perf_counter() - began:.1f} for {len(scores)} seeds, with compiling")
    plot(ages, curves)

    for parameter, values in zip(model.parameters, trained, strict=True):
        parameter.value = values[scores.argmax()]
    C.combine(model.outputs[0]).save(policy, format=C.ModelFormat.ONNX)
    solved, replayed = np.mean(scores >= GOAL), play_in_gymnasium(policy)
    print(f"solved:      {solved:.0%} of the seeds reach {GOAL}; curves in {curves}")
    print(f"onnxruntime: {replayed:.1f} for the best one in gymnasium; policy in {policy}")
    if solved < (0.75 if options.short else 0.9) or replayed < GOAL:
        sys.exit(f"too few seeds reached {GOAL}, or the exported policy did not.")


if __name__ == "__main__":
    main()
