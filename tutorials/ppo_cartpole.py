"""Train PPO on CartPole, export the policy to ONNX, and play it in onnxruntime."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import onnxruntime
from matplotlib.figure import Figure
from tqdm import tqdm

import graphkit as C

GAME, OBSERVATIONS, ACTIONS = "CartPole-v1", 4, 2
EVALUATION_EPISODES = 20
GAMES, STEPS, ROUNDS = 8, 128, 200
EPOCHS, MINIBATCH = 10, 128
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2
#: Keeps the values to learn near the size of a fresh network's outputs.
REWARD_SCALE = 0.05

#: From a batch of observations to the probability of each action.
Policy = Callable[[np.ndarray], np.ndarray]


class Rollout(NamedTuple):
    """Experience, with one row for each step of each game."""

    observation: np.ndarray
    action: np.ndarray
    log_probability: np.ndarray
    advantage: np.ndarray
    value_target: np.ndarray


def network(x: C.Variable, outputs: int, last_scale: float) -> C.Function:
    """Two hidden layers and a linear output."""
    for _ in range(2):
        x = C.layers.Dense(64, activation=C.tanh)(x)
    return C.layers.Dense(outputs, init=C.glorot_uniform(scale=last_scale))(x)


class Agent:
    """The policy, the value estimate, and the trainer of both."""

    def __init__(self) -> None:
        observation = C.input_variable(OBSERVATIONS, name="observation")
        action, old_log_probability, advantage, target = [C.input_variable(()) for _ in range(4)]
        self.inputs = observation, action, old_log_probability, advantage, target

        logits = network(observation, ACTIONS, last_scale=0.01)
        self.policy = C.softmax(logits, name="probabilities")
        self.value = C.reshape(network(observation, 1, last_scale=1), ())

        log_probabilities = C.log_softmax(logits)
        ratio = C.exp(C.gather(log_probabilities, action) - old_log_probability)
        gain = C.minimum(ratio * advantage, C.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        entropy = -C.reduce_sum(self.policy * log_probabilities)
        loss = 0.5 * (self.value - target) ** 2 - gain - 0.01 * entropy

        # With IGNORE, the rate applies to the mean gradient, as it does in other toolkits.
        learner = C.adam(
            loss.parameters, 3e-4, 0.9, variance_momentum=0.999, minibatch_size=C.learners.IGNORE
        )
        self.trainer = C.Trainer(self.policy, loss, learner)

    def learn(self, rollout: Rollout, rng: np.random.Generator) -> None:
        """Several passes over the rollout, in shuffled minibatches."""
        for _ in range(EPOCHS):
            for rows in rng.permutation(len(rollout.action)).reshape(-1, MINIBATCH):
                minibatch = {
                    x: column[rows] for x, column in zip(self.inputs, rollout, strict=True)
                }
                self.trainer.train_minibatch(minibatch)


def collect(
    agent: Agent, games: gym.vector.VectorEnv, seen: np.ndarray, rng: np.random.Generator
) -> tuple[Rollout, np.ndarray]:
    """Play on from the observations `seen`. Returns the experience and where the games stand."""
    history = []
    for _ in range(STEPS):
        probabilities = agent.policy.eval(seen)
        action = (rng.random(GAMES) < probabilities[:, 1]).astype(int)
        following, reward, fell, timed_out, info = games.step(action)
        reward = reward * REWARD_SCALE
        for game in np.flatnonzero(timed_out & ~fell):  # the pole would have stayed up for longer
            reward[game] += DISCOUNT * agent.value.eval(info["final_obs"][game])[0]
        chosen = np.log(probabilities[range(GAMES), action])
        history.append((seen, action, chosen, reward, ~(fell | timed_out)))
        seen = following
    observations, actions, chosen, rewards, goes_on = map(np.array, zip(*history, strict=True))

    # Generalised advantage estimation, from the last step back.
    observations = observations.reshape(-1, OBSERVATIONS)
    values = agent.value.eval(np.concatenate([observations, seen])).reshape(STEPS + 1, GAMES)
    advantages = rewards + DISCOUNT * goes_on * values[1:] - values[:-1]
    for step in reversed(range(STEPS - 1)):
        advantages[step] += DISCOUNT * TRACE_DECAY * goes_on[step] * advantages[step + 1]
    targets = advantages + values[:-1]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return Rollout(observations, *map(np.ravel, (actions, chosen, advantages, targets))), seen


def score(policy: Policy) -> float:
    """The mean return of the likeliest actions, always from the same starting positions."""
    games = gym.make_vec(GAME, EVALUATION_EPISODES, "vector_entry_point")
    seen, _ = games.reset(seed=10_000)
    returns, playing = np.zeros(EVALUATION_EPISODES), np.ones(EVALUATION_EPISODES, bool)
    while playing.any():
        seen, reward, fell, timed_out, _ = games.step(policy(seen).argmax(axis=1))
        returns += playing * reward
        playing &= ~(fell | timed_out)
    return float(returns.mean())


def train(agent: Agent, goal: int, seed: int) -> list[float]:
    """Train until the goal is reached, and return the score after each round."""
    rng = np.random.default_rng(seed)
    restart = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    games = gym.make_vec(GAME, GAMES, "sync", vector_kwargs=restart)
    seen, _ = games.reset(seed=seed)
    scores = [score(agent.policy.eval)]
    with tqdm(total=goal, desc="score", bar_format="{l_bar}{bar}| {n:.0f}/{total}{postfix}") as bar:
        while scores[-1] < goal and len(scores) <= ROUNDS:
            rollout, seen = collect(agent, games, seen, rng)
            agent.learn(rollout, rng)
            scores.append(score(agent.policy.eval))
            bar.n = min(scores[-1], goal)
            bar.set_postfix_str(f"{(len(scores) - 1) * GAMES * STEPS:,} steps")
    return scores


def plot(scores: list[float], goal: int, path: Path) -> None:
    """Save the learning curve."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title=f"PPO on {GAME}", xlabel="steps played", ylim=(0, 520))
    axes.set_ylabel(f"mean return of {EVALUATION_EPISODES} episodes")
    axes.plot(np.arange(len(scores)) * GAMES * STEPS, scores, marker="o")
    axes.axhline(goal, color="grey", linestyle="--", label=f"goal: {goal}")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=150)


def main() -> None:
    """Train, plot, export, and check the exported policy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the games")
    parser.add_argument("--short", action="store_true", help="stop at a lower goal")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    curve, model = options.output / "cartpole.png", options.output / "cartpole.onnx"

    C.cntk_py.reset_random_seed(options.seed)
    agent, goal = Agent(), 300 if options.short else 475
    scores = train(agent, goal, options.seed)
    plot(scores, goal, curve)
    agent.policy.save(model, format=C.ModelFormat.ONNX)
    session = onnxruntime.InferenceSession(model)
    replayed = score(lambda seen: session.run(["probabilities"], {"observation": seen})[0])

    print(f"graphkit:    {scores[-1]:.1f} over {EVALUATION_EPISODES} episodes; curve in {curve}")
    print(f"onnxruntime: {replayed:.1f} over the same episodes; policy in {model}")
    if min(scores[-1], replayed) < goal:
        sys.exit(f"the policy did not reach {goal}.")


if __name__ == "__main__":
    main()
