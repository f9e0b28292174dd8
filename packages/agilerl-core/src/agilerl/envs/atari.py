"""The usual preprocessing of Atari games (Mnih et al., 2015; Machado et al., 2018)."""

from typing import Any, SupportsFloat

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from agilerl.envs.families import ATARI_FRAMES
from agilerl.envs.spaces import Env
from agilerl.plugins.extras import import_extra

__all__ = ["preprocess"]

_PATIENCE = 4500
"""Steps: five minutes of play, as in Toromanoff et al. (2019)."""


def preprocess(env: Env) -> Env:
    """Four grey frames of 84 by 84, each after four of the game's. `env` has `frameskip=1`.

    An episode is a whole game, and its return is the game's score.
    """
    import_extra("cv2", "Preprocessing Atari's frames", "atari")
    stack, side, _ = ATARI_FRAMES.shape
    is_discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
    meanings = env.get_wrapper_attr("get_action_meanings")() if is_discrete else []
    env = AtariPreprocessing(env, noop_max=30 * (meanings[:1] == ["NOOP"]), screen_size=side)
    if "FIRE" in meanings:
        env = _FireOnNewLife(env, meanings.index("FIRE"))
    return FrameStackObservation(_NoRewardTimeLimit(env), stack)


class _FireOnNewLife(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each life starts with FIRE. Some games wait for it, and a greedy agent may never press it.

    It is held for two steps, since a sticky action may outlast one.
    """

    def __init__(self, env: Env, fire: int) -> None:
        super().__init__(env)
        self._fire, self._lives, self._left = fire, -1, 0
        self._ale = env.get_wrapper_attr("ale")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[object, dict[str, Any]]:
        self._lives = -1
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, Any]]:
        before, self._lives = self._lives, self._ale.lives()
        self._left = max(self._left - 1, 0) if before == self._lives else 2
        return self.env.step(self._fire if self._left else action)


class _NoRewardTimeLimit(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Truncates a game that has long given no reward. It would else idle for half an hour."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[object, dict[str, Any]]:
        self._idle = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._idle = 0 if reward else self._idle + 1
        return obs, reward, terminated, truncated or self._idle >= _PATIENCE, info
