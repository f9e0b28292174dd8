"""Well-known families of tasks, which work from an id alone: their packages and preparation."""

import contextlib
import importlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from agilerl.envs.spaces import Env
from agilerl.plugins.extras import import_extra, missing_extra


class _Family(NamedTuple):
    ids: str
    """A pattern."""
    module: str
    extra: str
    registers: str = ""
    """The module's function that registers its ids, unless importing it does."""


_ATARI = _Family(r"ALE/|\w+NoFrameskip-v", "ale_py", "atari")
_FAMILIES = (
    _ATARI,
    _Family("MinAtar/", "minatar.gym", "minatar", "register_envs"),
    _Family("MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    _Family("Fetch|Hand(Reach|Manip)|AdroitHand|(Point|Ant)Maze", "gymnasium_robotics", "robotics"),
    _Family(
        r"(highway|merge|roundabout|parking|intersection|racetrack)-", "highway_env", "highway"
    ),
)
ATARI_FRAMES = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)


def register_family(name: str) -> None:
    for family in () if name in gymnasium.registry else _FAMILIES:
        if re.match(family.ids, name):
            try:
                module = importlib.import_module(family.module)
            except ImportError:
                raise missing_extra(name, family.extra) from None
            if family.registers and not any(re.match(family.ids, id) for id in gymnasium.registry):
                getattr(module, family.registers)()


def usual_preparation(environment: Mapping[str, Any]) -> dict[str, object]:
    """Changes to that section of a manifest, unless it already says how frames are made."""
    config = environment.get("config") or {}
    decided = config.keys() & {"frameskip", "obs_type"} or environment.get("entrypoint")
    is_atari = re.match(_ATARI.ids, environment["name"].removeprefix(f"{_ATARI.module}:"))
    if not is_atari or decided or environment.get("vectorization") == "envpool":
        return {}
    config = {**config, "frameskip": 1, "obs_type": "grayscale"}
    return {"config": config, "wrappers": ["agilerl.envs.atari:preprocess"]}


@contextlib.contextmanager
def quiet_loading(name: str) -> Iterator[None]:
    """MuJoCo remarks on Gymnasium's own models for each copy, also in a file that it leaves."""
    entry_point = getattr(gymnasium.registry.get(name), "entry_point", "")
    with contextlib.ExitStack() as undo:
        if str(entry_point).startswith("gymnasium.envs.mujoco."):
            mujoco = import_extra("mujoco", name, "mujoco")
            undo.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(logging.getLogger("agilerl").debug)
        yield


def repeatable(env: Env) -> Env:
    """Such that a seed fixes an episode, which fair scores and an exact resume rely on."""
    return _ResetStickyAction(env) if type(env.unwrapped).__module__ == "minatar.gym" else env


class _ResetStickyAction(gymnasium.Wrapper[Any, Any, Any, Any]):
    """MinAtar's sticky actions would repeat one from the episode before."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[object, dict[str, Any]]:
        self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)
