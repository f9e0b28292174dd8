"""Makes "medium" and "medium-replay" datasets with SAC, and stores them through Minari."""

import tempfile
import warnings
from typing import SupportsFloat

import gymnasium
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

import agilerl

MEDIUM = {"Hopper-v4": 1200, "HalfCheetah-v4": 4000}
"""About a third of an expert's return."""
KINDS = "medium", "medium-replay"
_MEDIUM_STEPS, _SEED = 100_000, 50


class Recorder(gymnasium.Wrapper[np.ndarray, np.ndarray, np.ndarray, np.ndarray]):
    """Keeps the episodes that have ended."""

    def __init__(self, task: str) -> None:
        super().__init__(gymnasium.make(task))
        self.episodes: list[EpisodeBuffer] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._first, self._steps = obs, list[tuple[object, ...]]()
        return obs, info

    def step(
        self, action: np.ndarray
    ) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, object]]:
        result = self.env.step(action)
        self._steps.append((action, *result[:4]))
        if result[2] or result[3]:
            actions, seen, rewards, terminations, truncations = zip(*self._steps, strict=True)
            self.episodes.append(
                EpisodeBuffer(
                    observations=np.array([self._first, *seen]),
                    actions=np.array(actions),
                    rewards=list(rewards),
                    terminations=list(terminations),
                    truncations=list(truncations),
                )
            )
        return result


def dataset_id(task: str, kind: str) -> str:
    return f"{task.partition('-')[0].lower()}-{kind}-v0"


def make_datasets(task: str) -> None:
    """Unless Minari has them. One is all that SAC saw until it was medium, and one is its play."""
    if dataset_id(task, KINDS[0]) in minari.list_local_datasets():
        return
    training, play = Recorder(task), Recorder(task)
    with tempfile.TemporaryDirectory() as out:
        agent = agilerl.train(
            *("SAC", training),
            eval_task=task,
            target=MEDIUM[task],
            steps=300_000,
            population=1,
            seed=_SEED,
            out=out,
            settings={"training.evo_steps": 4000, "training.score_episodes": 10},
        ).best
    obs, _ = play.reset(seed=_SEED)
    for _ in range(_MEDIUM_STEPS):
        obs, _, terminated, truncated, _ = play.step(agent.act(obs, deterministic=False))
        obs = play.reset()[0] if terminated or truncated else obs
    for kind, recorder in (("medium-replay", training), ("medium", play)):
        with warnings.catch_warnings(action="ignore"):  # about an author and a link
            minari.create_dataset_from_buffers(dataset_id(task, kind), recorder.episodes, env=task)
