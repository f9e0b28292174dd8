"""What a population's `create` starts from: its environments and its members."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from agilerl.envs._lanes import Lanes
from agilerl.envs._pool import choose_vectorization, open_lanes
from agilerl.envs._probe import trial_steps
from agilerl.protocols import Setup
from agilerl.training._episodic import EVALUATION_LANES, EpisodicPopulation

_log = logging.getLogger("agilerl")
_Population = TypeVar("_Population", bound=EpisodicPopulation)


@contextlib.contextmanager
def opening(setup: Setup, default_count: int) -> Iterator["Opened"]:
    """If the block fails, the lanes are closed again."""
    with contextlib.ExitStack() as undo:
        yield Opened(setup, default_count, undo)
        undo.pop_all()


class Opened:
    def __init__(self, setup: Setup, default_count: int, undo: contextlib.ExitStack) -> None:
        environment, training = setup.manifest["environment"], setup.manifest["training"]
        self._task, self._undo, self._wanted = setup.task, undo, environment["vectorization"]
        self._threads = training.get("threads")
        self.count = environment.get("num_envs") or default_count
        self._own = max(1, math.ceil(round(self.count * setup.share, 6)))
        self._kind = choose_vectorization(setup.task, self._wanted, self.count)
        self._lanes: list[Lanes] = []
        wanted = max(min(self._own, EVALUATION_LANES), 2 * setup.size) if setup.share else 1
        self.evaluation = self._open(min(self.count, wanted), True)
        spaces = self.evaluation.observation_space, self.evaluation.action_space
        self.members = setup.algorithm.population(
            setup.size, *spaces, seed=setup.seed, **setup.agent_options
        )
        if "learn" in (own := vars(setup.algorithm)) and not {"phases", "build_networks"} & set(
            own
        ):
            name = setup.algorithm.__name__
            _log.warning("A run does not call %s.learn. Declare its loss in `phases`.", name)
        self.options: dict[str, Any] = {
            "seed": setup.seed,
            "planned_steps": training["steps"],
            "eval_steps": training.get("eval_steps"),
            "engine": training["engine"],
        }

    def _open(self, count: int, evaluation: bool) -> Lanes:
        self._lanes.append(open_lanes(self._task, count, self._kind, evaluation=evaluation))
        self._undo.callback(self._lanes[-1].close)
        return self._lanes[-1]

    def training(self) -> Lanes:
        return self._open(self._own, False)

    def hand_to(self, population: _Population) -> _Population:
        population.opened, population.threads = self._lanes, self._threads
        population.environment = {"num_envs": self.count}
        if self._kind == "native":  # the others that `auto` may take give equal results
            population.environment["vectorization"] = self._kind
        elif self._wanted == "auto":
            population.evaluation_steps += trial_steps(self.count)
        return population
