"""An agent's scores on a task outside any run, perhaps with a video of the first episode."""

import contextlib
import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from agilerl.envs.checks import naming_the_environment
from agilerl.envs.families import ATARI_FRAMES, usual_preparation
from agilerl.envs.randomness import own_randomness
from agilerl.envs.video import RENDER_MODE, Camera, offscreen, recording
from agilerl.errors import UsageError, integer
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, TaskTraits, average, parts_of
from agilerl.storage import PathLike
from agilerl.training.fitness import Fitness
from agilerl.training.populations import EpisodicPopulation, play_episodes
from agilerl.training.run import standard_deviation
from agilerl.training.tasks import load_task, population_class

Section = Mapping[str, Any]
_NO_PICTURES = "This task has no pictures to film, as tables and language have none."


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    mean: float
    std: float
    returns: list[float] = field(repr=False)
    parts: Mapping[str, float] = field(default_factory=dict)
    """The means of the returns' parts, such as each agent's own."""


class Assessment:
    def __init__(
        self,
        agent: Algorithm,
        task: object,
        episodes: int | None,
        seed: int,
        limit: int | None,
        fitness: object = None,
    ) -> None:
        self._fitness = None if fitness is None else Fitness(fitness)
        self._agent, self._task, self._limit = agent, task, limit
        self._entry = registry().find("algorithm", agent.algo)
        self._episodes = None if episodes is None else integer("episodes", episodes)
        self._seed = integer("seed", seed, low=0)

    def run(self, environment: Section, video: PathLike | None) -> Evaluation:
        """`environment` is that section of a manifest."""
        sees_frames = getattr(self._agent, "observation_space", None) == ATARI_FRAMES
        if isinstance(self._task, str) and sees_frames and not environment:
            environment = usual_preparation({"name": self._task})
        scores = self._scores(environment, video)
        returns = list(map(float, scores))
        mean, parts = statistics.fmean(returns), parts_of(average(scores))
        return Evaluation(mean, standard_deviation(returns), returns, parts)

    def _scores(self, environment: Section, video: PathLike | None) -> list[float]:
        if video is None:
            return self._play(self._load(environment))
        if not isinstance(video, str | os.PathLike):
            raise UsageError(f"video takes the path to write to, not {video!r}.")
        if hasattr(self._task, "num_envs"):
            raise UsageError("A video shows one environment. Give that, not a vector of them.")
        with recording(video) as file, offscreen(), contextlib.ExitStack() as undo:
            camera = Camera(file.add)
            undo.callback(camera.release)
            scores = self._filmed(environment, camera)
            if not camera.steps:
                raise UsageError(_NO_PICTURES)
        return scores

    def _filmed(self, environment: Section, camera: Camera) -> list[float]:
        task = self._task
        if hasattr(task, "reset") and hasattr(task, "step") and not isinstance(task, type):
            camera(task)
            return self._play(self._load(environment))
        config = {**(environment.get("config") or {}), "render_mode": RENDER_MODE}
        try:
            return self._play(self._load_with_camera(camera, environment, config=config))
        except UsageError as error:
            # Only a call tells whether whatever makes the environment takes the keyword.
            if camera.aimed or not isinstance(error.__cause__, TypeError):
                raise
        return self._play(self._load_with_camera(camera, environment))

    def _load_with_camera(self, camera: Camera, environment: Section, **changes: object) -> object:
        wrappers = [*(environment.get("wrappers") or ()), camera]
        try:
            return self._load({**environment, **changes, "wrappers": wrappers})
        except UsageError as error:
            if camera.aimed or error.__cause__:
                raise
        self._load(environment)  # a fault of the task itself shows here
        raise UsageError(_NO_PICTURES)

    def _load(self, environment: Section) -> object:
        made = isinstance(self._task, gymnasium.Env | gymnasium.vector.VectorEnv)
        if made and not environment:  # any options are a plugin's, for its loader to apply
            return self._task
        return load_task(self._entry, self._task, environment)

    def _play(self, task: object) -> list[float]:
        population = population_class(self._entry, self._task)
        episodes = self._episodes or TaskTraits.of(task).episodes
        with naming_the_environment(), own_randomness([self._seed]):
            given = self._agent, task, episodes, self._seed, self._limit
            if self._fitness is None:
                return population.assess(*given)
            if population.assess is not EpisodicPopulation.assess:
                raise UsageError(f"fitness has no meaning for {self._agent.algo} on this task.")
            return play_episodes(*given, self._fitness)  # type: ignore[arg-type]
