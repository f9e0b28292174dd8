"""Opens the environments in which a run trains and evaluates."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Self

from agilerl.envs.faults import FAULT_RATE, Faults, Handling
from agilerl.envs.gymnasium_vec import GymnasiumVecEnv, NativeVecEnv
from agilerl.envs.make import EnvFactory, Task, as_task, close_all
from agilerl.envs.vec import VecEnv
from agilerl.envs.vectorize import choose_vectorization, make_vec_env, trial_steps
from agilerl.errors import UsageError
from agilerl.protocols import Setup
from agilerl.training.fitness import Fitness
from agilerl.training.sizing import Choices, fit_to_problem

EVALUATION_ENVS = 16
_MANY_ENVS = 64
"""Defaults that were declared for a few environments do not suit a vector of so many."""
_kept: ContextVar[dict[str, VecEnv] | None] = ContextVar("kept", default=None)


@contextlib.contextmanager
def keeping_simulators() -> Iterator[None]:
    """Within this, a trial population leaves a scarce simulator open for the next population."""
    if _kept.get() is not None:
        yield
        return
    token = _kept.set(kept := dict[str, VecEnv]())
    try:
        yield
    finally:
        _kept.reset(token)
        close_all(kept.values())


class RunEnvs:
    """If a `with` block around it fails, the environments are closed again.

    A scarce simulator, which has few `instances` or is one vector environment, serves both
    training and evaluation. Updates that run `beside` training already use the other cores.
    """

    def __init__(self, setup: Setup, default_count: int, beside: bool = False) -> None:
        environment, training = setup.manifest["environment"], setup.manifest["training"]
        self.threads: int | None = training.get("threads")
        self.fitness = Fitness(training["fitness"]) if "fitness" in training else None
        self.has_eval_task = setup.eval_task is not None
        self.choices: Choices = {}
        """What `fitted` has chosen."""
        self._environment, self._opened = environment, contextlib.ExitStack()
        self._rate = environment.get("max_fault_rate", FAULT_RATE)
        self._task = task = self._handled(setup.task)
        self.count: int = environment.get("num_envs") or task.instances or default_count
        """Of training environments, over all workers."""
        self._local_count = max(1, math.ceil(round(self.count * setup.share, 6)))
        self.training: VecEnv | None = None
        self.faults = Faults(self._rate)
        self.planned_steps: int = training["steps"]
        if task.instances and setup.share != 1:
            raise UsageError("Workers make their own environments, so they take no instances.")

        wanted = "sync" if task.is_lent or self._has_kept_vector() else environment["vectorization"]
        if wanted in ("native", "envpool") and (task.handling.timeout or not task.handling.seeded):
            raise UsageError(f"The vectorization {wanted} takes no timeout, and is always seeded.")
        self._kind = choose_vectorization(task, wanted, self.count, training["steps"])
        is_usual = not (task.is_vec_env or task.instances or task.handling.timeout)
        is_usual &= task.handling.seeded
        tried = wanted == "auto" and self._kind != "native" and is_usual
        self.trial_steps = trial_steps(self.count) if tried and not task.vector_envs else 0
        """Taken in choosing a vectorization."""
        stays = beside and wanted == "auto" and self._kind == "shared"
        self._training_kind = "sync" if stays else self._kind
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.evaluation = self._open_evaluation(setup)
            undo.pop_all()

    @staticmethod
    def _has_kept_vector() -> bool:
        return any(map(_is_vector_only, (_kept.get() or {}).values()))

    def _handled(self, given: EnvFactory) -> Task:
        task, environment = as_task(given), self._environment
        seeded, timeout = environment.get("seeded", True), environment.get("timeout")
        return dataclasses.replace(
            task,
            instances=task.instances or environment.get("instances"),
            handling=Handling(seeded, timeout, self._rate, self.fitness is not None),
        )

    def _open_evaluation(self, setup: Setup) -> VecEnv:
        wanted = max(min(self._local_count, EVALUATION_ENVS), 2 * setup.size) if setup.share else 1
        count = min(self.count, wanted)
        if setup.eval_task is not None:
            training, task = self.open_training(), self._handled(setup.eval_task)  # type: ignore[arg-type]
            kind = choose_vectorization(task, task.vectorization, 1)
            envs = self._open("evaluation", task, min(count, task.instances or count), kind)
            if not envs.fits(training.observation_space, training.action_space):
                raise UsageError(
                    f"eval_task has observations {envs.observation_space} and actions "
                    f"{envs.action_space}, but the task has {training.observation_space} and "
                    f"{training.action_space}. It has only its own config and wrappers."
                )
        elif self._task.instances or "training" in (_kept.get() or {}):
            envs = self.open_training()
        elif _is_vector_only(envs := self._open("evaluation", self._task, count, self._kind)):
            self._adopt(envs)
        if self.training and _is_vector_only(self.training) and setup.share != 1:
            raise UsageError("A task that makes a vector environment cannot train on workers.")
        return envs

    def open_training(self) -> VecEnv:
        if self.training is None:
            count = min(self._local_count, self._task.instances or self._local_count)
            self._adopt(self._open("training", self._task, count, self._training_kind))
        assert self.training
        return self.training

    def _adopt(self, training: VecEnv) -> None:
        self.training = training
        if self._is_scarce:
            self.count, training.resumable = training.num_envs, False
            if self._environment.get("num_envs", self.count) != self.count:
                raise UsageError(
                    f"The task has {self.count} environments in all. Leave num_envs out."
                )

    @property
    def _is_scarce(self) -> bool:
        return bool(self._task.instances or (self.training and _is_vector_only(self.training)))

    def _open(self, role: str, task: Task, count: int, kind: str) -> VecEnv:
        envs = (_kept.get() or {}).pop(role, None)
        envs = envs or make_vec_env(task, count, kind, evaluation=role == "evaluation")
        envs.faults, envs.resumable = self.faults, envs.resumable and task.handling.seeded

        def release() -> None:
            if (kept := _kept.get()) is not None and (task.instances or _is_vector_only(envs)):
                kept["training" if envs is self.training else role] = envs
            else:
                envs.close()

        self._opened.callback(release)
        return envs

    @property
    def spaces(self) -> VecEnv:
        """Environments with the task's own spaces."""
        return self.training or self.evaluation

    def fitted(self, setup: Setup) -> Setup:
        """With the defaults that follow from these environments' spaces."""
        is_wide = self._is_scarce and self.count >= _MANY_ENVS
        setup, self.choices = fit_to_problem(setup, self.spaces, self.count, is_wide)
        return setup

    def resolved(self) -> Choices:
        # The other kinds that `auto` may choose all give equal results.
        chosen: dict[str, object] = {"vectorization": "native"} if self._kind == "native" else {}
        if self._is_scarce:
            chosen["instances"] = self._task.instances or 1
        return self.choices | {"environment": {"num_envs": self.count, **chosen}}

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error is not None:
            self.close()


def _is_vector_only(envs: VecEnv) -> bool:
    return isinstance(envs, GymnasiumVecEnv) and not isinstance(envs, NativeVecEnv)
