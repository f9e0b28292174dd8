"""A task with a known answer, on any spaces."""

import gymnasium
import numpy as np
from gymnasium import spaces

from agilerl.envs.spaces import empty_actions, env_value, flatten, nest, pick


class Probe(gymnasium.Env[object, object]):
    """Each of two steps shows one of two cues, and pays up to 0.5 for that cue's own action.

    So the best return is 1, and no policy that ignores the cue can expect more than 0.5. An action
    outside the space is an AssertionError.
    """

    def __init__(
        self, observation_space: spaces.Space[object], action_space: spaces.Space[object]
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._cues = [_example(observation_space, which) for which in (0, 1)]
        self._answers = [flatten(_example(action_space, which)) for which in (0, 1)]

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[object, dict[str, object]]:
        """Show the first cue."""
        super().reset(seed=seed)
        self._steps = 0
        return self._show(), {}

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
        """Pay for the action, and show another cue."""
        if not self.action_space.contains(action):
            raise AssertionError(f"The action {action!r} is not in {self.action_space}.")
        misses = []
        for path, leaf in flatten(self.action_space).items():
            right, wrong = (
                np.asarray(self._answers[i][path], float) for i in (self._cue, 1 - self._cue)
            )
            miss = np.abs(pick(action, path) - right) / np.maximum(np.abs(wrong - right), 1e-9)
            misses.append(np.mean(miss if isinstance(leaf, spaces.Box) else miss > 0))
        self._steps += 1
        return self._show(), 0.5 * (1 - float(np.mean(misses))), self._steps == 2, False, {}

    def log(self, episodes: int = 200) -> dict[str, object]:
        """A dataset of play that is right 19 times in 20."""
        rng, rows = np.random.default_rng(0), []
        for episode in range(episodes):
            observation, _ = self.reset(seed=episode)
            for _ in range(2):
                action = _example(self.action_space, self._cue ^ (rng.random() < 0.05))
                following, reward, done, *_ = self.step(action)
                row = {"obs": observation, "actions": action, "rewards": reward, "terminals": done}
                rows.append(flatten(row))
                observation = following
        return nest({name: np.array([row[name] for row in rows]) for name in rows[0]})

    def _show(self) -> object:
        self._cue = int(self.np_random.integers(2))
        return self._cues[self._cue]


def _example(space: spaces.Space[object], which: int) -> object:
    """Two values that differ in every number: its extremes, or for a Box the quarter points."""
    rows = empty_actions(space, 1)
    for target, leaf in zip(flatten(rows).values(), flatten(space).values(), strict=True):
        high = np.arange(target.size).reshape(target.shape) % 2 == which
        if isinstance(leaf, spaces.Box):
            low = np.where(leaf.bounded_below, leaf.low, np.minimum(leaf.high, 1) - 2.0)
            top = np.where(leaf.bounded_above, leaf.high, low + 2.0)
            values = low + (top - low) * np.where(high, 0.75, 0.25)
            target[:] = values if target.dtype.kind == "f" else values.round()
        else:
            count = getattr(leaf, "nvec", leaf.n if isinstance(leaf, spaces.Discrete) else 2)
            target[:] = getattr(leaf, "start", 0) + high * (count - 1)
    return env_value(space, rows[0])
