"""Train PPO with continuous actions to swing up a pendulum, and play the policy in onnxruntime.

The policy learns in units of its own. Its ONNX file holds the scaling too, so it takes the game's
observation as it is, and gives a torque within the motor's limits.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
from matplotlib.figure import Figure
from tqdm import trange

import graphkit as C

#: An episode always lasts `STEPS`. An observation is the angle's cosine and sine, and the speed.
GAME, STEPS, LARGEST_OBSERVATION, LARGEST_TORQUE = "Pendulum-v1", 200, [1, 1, 8], 2
GAMES, EVALUATION_EPISODES = 10, 20
EPOCHS, MINIBATCH, RATE = 10, 100, 2e-3
DISCOUNT, TRACE_DECAY, CLIP, REWARD_SCALE = 0.95, 0.9, 0.2, 0.05

#: From a batch of observations to torques.
Policy = Callable[[np.ndarray], np.ndarray]


def network(x: C.Variable, last_scale: float) -> C.Function:
    """Two hidden layers and one linear output."""
    hidden = [C.layers.Dense(64, activation=C.tanh) for _ in range(2)]
    last = C.layers.Dense(1, init=C.glorot_uniform(scale=last_scale))
    return C.layers.Sequential([*hidden, last])(x / LARGEST_OBSERVATION)


def to_torque(action: C.Variable) -> C.Function:
    """From the policy's unbounded units to the motor's."""
    return C.element_times(LARGEST_TORQUE, C.tanh(action), name="torque")


class Agent:
    """A Gaussian policy, a value estimate, and the trainer of both."""

    def __init__(self, rounds: int) -> None:
        self.observation = C.input_variable(3, name="observation")
        self.action, self.old_density, self.advantage, self.target = map(C.input_variable, [1] * 4)
        mean, log_deviation = network(self.observation, 0.01), C.parameter(1, init=0)
        self.value = network(self.observation, 1)

        def log_density(action: C.Variable) -> C.Function:  # less a constant, which cancels
            return -0.5 * C.square((action - mean) * C.exp(-log_deviation)) - log_deviation

        drawn = mean + C.exp(log_deviation) * C.random.normal_like(mean)
        self.explorer = C.combine(to_torque(drawn), drawn, log_density(drawn))
        self.policy = to_torque(mean)

        ratio = C.exp(log_density(self.action) - self.old_density)
        gain = C.minimum(ratio * self.advantage, C.clip(ratio, 1 - CLIP, 1 + CLIP) * self.advantage)
        loss = 0.5 * C.square(self.value - self.target) - gain
        rate = C.cosine_schedule(RATE, rounds * EPOCHS * GAMES * STEPS, final=RATE / 10)
        learner = C.adamw(loss.parameters, rate, weight_decay=0, gradient_clipping_global_norm=0.5)
        self.trainer = C.Trainer(self.policy, loss, learner)

    def practise(self, games: gym.vector.VectorEnv, rng: np.random.Generator) -> float:
        """Play an episode of each game and learn from them. Returns their mean return."""
        choices = []

        def explore(seen: np.ndarray) -> np.ndarray:
            torque, *choice = self.explorer.eval(seen).values()
            choices.append(choice)
            return torque

        seen, rewards = play(explore, games, int(rng.integers(2**31)))
        # Generalised advantage estimation. An episode is only cut off, so its last value counts.
        values = self.value.eval(seen.reshape(-1, 3)).reshape(STEPS + 1, GAMES)
        advantages = REWARD_SCALE * rewards + DISCOUNT * values[1:] - values[:-1]
        for step in reversed(range(STEPS - 1)):
            advantages[step] += DISCOUNT * TRACE_DECAY * advantages[step + 1]
        actions, densities = np.swapaxes(choices, 0, 1)
        rollout = {
            self.observation: seen[:-1],
            self.action: actions,
            self.old_density: densities,
            self.advantage: (advantages - advantages.mean()) / advantages.std(),
            self.target: advantages + values[:-1],
        }
        columns = {x: np.float32(column).reshape(-1, *x.shape) for x, column in rollout.items()}
        for _ in range(EPOCHS):
            for rows in rng.permutation(STEPS * GAMES).reshape(-1, MINIBATCH):
                self.trainer.train_minibatch({x: column[rows] for x, column in columns.items()})
        return float(rewards.sum(axis=0).mean())


def play(policy: Policy, games: gym.vector.VectorEnv, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """An episode of each game: the observations, with the last, and the rewards, step by step."""
    seen, rewards = [games.reset(seed=seed)[0]], []
    for _ in range(STEPS):
        following, reward, *_ = games.step(policy(seen[-1]))
        seen.append(following)
        rewards.append(reward)
    return np.array(seen), np.array(rewards)


def plot(returns: list[float], seen: np.ndarray, path: Path) -> None:
    """Save the learning curve, and the angle in each episode of `seen`."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    curve, swings = figure.subplots(1, 2)
    curve.plot(np.arange(len(returns)) * GAMES * STEPS, returns, marker="o")
    curve.set(title=f"PPO on {GAME}", xlabel="steps played", ylabel="mean return while exploring")
    swings.plot(np.degrees(np.arccos(seen[..., 0])), color="C0", alpha=0.5)
    swings.set(title="The policy in onnxruntime", xlabel="step", ylabel="degrees from upright")
    figure.savefig(path, dpi=120)


def main() -> None:
    """Train, export, and play the exported policy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    parser.add_argument("--seed", type=int, default=0, help="seed of the games and minibatches")
    parser.add_argument("--short", action="store_true", help="fewer rounds, for a lower goal")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    picture, model = options.output / "pendulum.png", options.output / "pendulum.onnx"
    rounds, goal = (20, -400) if options.short else (50, -200)

    agent, rng = Agent(rounds), np.random.default_rng(options.seed)
    games = gym.make_vec(GAME, GAMES)
    returns = [agent.practise(games, rng) for _ in trange(rounds, desc="rounds")]
    agent.policy.save(model, format=C.ModelFormat.ONNX)

    session, games = onnxruntime.InferenceSession(model), gym.make_vec(GAME, EVALUATION_EPISODES)
    _, rewards = play(agent.policy.eval, games, seed=10_000)
    seen, again = play(lambda x: session.run(["torque"], {"observation": x})[0], games, seed=10_000)
    own, replayed = rewards.sum(axis=0).mean(), again.sum(axis=0).mean()
    plot(returns, seen, picture)

    print(f"graphkit:    {own:.1f} over {EVALUATION_EPISODES} episodes; picture in {picture}")
    print(f"onnxruntime: {replayed:.1f} over the same episodes; policy in {model}")
    if not min(own, replayed) >= goal:
        sys.exit(f"the policy did not reach {goal}.")


if __name__ == "__main__":
    main()
