"""SAC on Pendulum as one compiled program, with a replay buffer of a million rows in its loop."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import graphkit as C
from graphkit.layers import Dense, Sequential

CAPACITY, GAMES, EPISODE, MINIBATCH = 1_000_000, 50, 200, 256
RATE, DISCOUNT, TEMPERATURE, TRACKING = 2e-3, 0.98, 0.01, 0.02
MAX_TORQUE, REWARD_SCALE = 2, 0.1


def network(inputs: int, outputs: int) -> C.Function:
    """Two hidden layers and a linear output."""
    layers = Sequential([Dense(64, C.relu), Dense(64, C.relu), Dense(outputs)])
    return layers(C.input_variable(inputs))


def observe(angle: Any, speed: Any) -> C.Function:
    """What gymnasium's Pendulum shows, in a row for each game."""
    return C.splice(C.cos(angle), C.sin(angle), speed)


def swing(angle: Any, speed: Any, torque: Any) -> tuple[Any, C.Function]:
    """The pendulum's physics: its next state, and the reward."""
    tilt = (angle + np.pi) % (2 * np.pi) - np.pi
    reward = -(tilt * tilt + 0.1 * speed * speed + 0.001 * torque * torque)
    speed = C.clip(speed + 0.05 * (15 * C.sin(angle) + 3 * torque), -8, 8)
    return (angle + 0.05 * speed, speed), reward


def train(actor: C.Function, critics: list[C.Function], episodes: int) -> tuple[Any, C.Function]:
    """The actor's weights after the run, and the mean return of each episode."""
    actor_learner = C.adamw(actor.parameters, RATE, weight_decay=0)
    critic_learner = C.adamw(critics[0].parameters, RATE, weight_decay=0)

    def act(weights: Any, seen: Any) -> Any:
        """A random action from -1 to 1, and the logarithm of its density, but for a constant."""
        output = C.apply(actor, weights, seen)
        noise, log_spread = C.random.normal_like(output[:, :1]), C.clip(output[:, 1:], -5, 1)
        action = C.tanh(output[:, :1] + C.exp(log_spread) * noise)
        return action, -0.5 * noise * noise - log_spread - C.log(1 - action * action + 1e-6)

    def worth(both: Any, seen: Any, action: Any) -> C.Function:
        """What each of the two critics thinks of the actions."""
        return C.vmap(lambda own: C.apply(critics[0], own, C.splice(seen, action)))(both)

    def soft_value(weights: Any, both: Any, seen: Any) -> C.Function:
        action, log_density = act(weights, seen)
        return C.reduce_min(worth(both, seen, action), 0) - TEMPERATURE * log_density

    def learn(agent: dict[str, Any], rows: Any) -> dict[str, Any]:
        (weights, actor_state), (both, critic_state) = agent["actor"], agent["critics"]
        seen, action, reward, following = rows[:, :3], rows[:, 3:4], rows[:, 4:5], rows[:, 5:]
        target = REWARD_SCALE * reward + DISCOUNT * soft_value(weights, agent["targets"], following)
        error = C.reduce_mean(C.square(worth(both, seen, action) - target))
        loss = -C.reduce_mean(soft_value(weights, both, seen))
        return {
            "actor": actor_learner.step(weights, C.gradients(loss, weights), actor_state),
            "critics": critic_learner.step(both, C.gradients(error, both), critic_state),
            "targets": C.nested.map(lambda x, y: x + TRACKING * (y - x), agent["targets"], both),
        }

    def step(now: Any, _: None) -> Any:
        (agent, replay, written), game = now
        action, _ = act(agent["actor"][0], observe(*game))
        following, reward = swing(*game, MAX_TORQUE * action)
        rows = C.stop_gradient(C.splice(observe(*game), action, reward, observe(*following)))
        # The buffer is a state of the loop, so this overwrites its rows where they lie.
        replay = C.scatter(replay, (written + np.arange(GAMES)) % CAPACITY, rows)
        written = written + GAMES
        chosen = C.floor(C.random.uniform(MINIBATCH) * C.minimum(written, CAPACITY))
        return ((learn(agent, C.gather(replay, chosen)), replay, written), following), reward

    def episode(now: Any, _: None) -> Any:
        game = [C.random.uniform((GAMES, 1), low=-most, high=most) for most in (np.pi, 1)]
        (now, _), rewards = C.scan(step, (now, game), length=EPISODE)
        return now, C.reduce_sum(rewards) / GAMES

    both = C.nested.map(lambda *twins: C.stack(twins), *[x.parameters for x in critics])
    agent = {
        "actor": (actor.parameters, actor_learner.initial_state()),
        "critics": (both, critic_learner.initial_state(both)),
        "targets": both,
    }
    first = agent, C.constant(0, (CAPACITY, 8)), C.constant(0, dtype=np.int64)
    (agent, _, _), returns = C.scan(episode, first, length=episodes)
    return agent["actor"][0], returns


def play_in_gymnasium(actor: C.Function) -> float:
    """The mean return of the actor's central action over 20 episodes."""
    games, total = gym.make_vec("Pendulum-v1", 20, "sync"), 0.0
    seen, _ = games.reset(seed=0)
    for _ in range(EPISODE):
        seen, rewards, *_ = games.step(MAX_TORQUE * np.tanh(actor.eval(seen)[:, :1]))
        total += rewards.mean()
    return total


def plot(returns: np.ndarray, path: Path) -> None:
    """Save the learning curve."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title="SAC on Pendulum", xlabel="rows written to the replay buffer")
    axes.set_ylabel(f"mean return of {GAMES} games")
    axes.plot(GAMES * EPISODE * np.arange(1, len(returns) + 1), returns, marker="o")
    figure.savefig(path, dpi=150)


def main() -> None:
    """Train in one call, plot, and check the actor in gymnasium."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--short", action="store_true", help="stop before the buffer is full")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path, episodes = options.output / "sac_replay.png", 20 if options.short else 110

    actor, began = network(3, 2), time.perf_counter()
    weights, returns = C.nested.evaluate(train(actor, [network(4, 1), network(4, 1)], episodes))
    seconds = time.perf_counter() - began
    for parameter, value in zip(actor.parameters, weights, strict=True):
        parameter.value = value
    plot(returns, path)
    played = play_in_gymnasium(actor)
    print(f"seconds:   {seconds:.1f} for {episodes * EPISODE:,} updates, with compiling")
    print(f"gymnasium: {played:.0f}, where random actions earn about -1200; curve in {path}")
    if played < -250:
        sys.exit("the actor did not reach -250.")


if __name__ == "__main__":
    main()
