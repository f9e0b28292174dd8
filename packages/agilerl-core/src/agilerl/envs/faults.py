"""Simulators that crash or hang now and then: how they are called, and how much is tolerated."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import SupportsFloat, TypeVar

import gymnasium

from agilerl.envs.spaces import Env
from agilerl.errors import RunError, UsageError
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
_T = TypeVar("_T")

FAULT_RATE = 0.2
"""The default share of episodes that faults may cost."""
_SPARE = 5
"""Faults that never stop a run."""
PATIENCE = 120
"""The seconds for which a simulator that has worked is tried again, while it does not reset."""


@dataclass(frozen=True)
class Handling:
    """How a `VecEnv` treats its simulator."""

    seeded: bool = True
    timeout: float | None = None
    """The most seconds for one step or reset."""
    fault_rate: float = 0
    """Above 0, a fault costs an episode and raises nothing."""
    sends_infos: bool = False
    """Whether infos are wanted, where getting them has a cost."""

    def call(self, method: Callable[..., _T], *arguments: object, **options: object) -> _T:
        """A signal ends a call that hangs, as far as Python can: a wait, but not a loop in C."""
        if self.timeout is None:
            return method(*arguments, **options)
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not (on_main_thread and hasattr(signal, "setitimer")):
            raise UsageError(
                "Within this process, environment.timeout needs the main thread of a Unix system. "
                'Give a function that makes the environment, with the vectorization "subprocess".'
            )

        def give_up(number: int, frame: object) -> None:
            raise TimeoutError(f"no answer in {self.timeout:g} s")

        handler = signal.signal(signal.SIGALRM, give_up)
        timer = signal.setitimer(signal.ITIMER_REAL, self.timeout, self.timeout)
        try:
            return method(*arguments, **options)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)

    def seeding(self, seed: int | None) -> dict[str, object]:
        """The keywords for `reset`."""
        return {"seed": seed} if self.seeded else {}

    def cause_of(self, error: Exception, method: str) -> str:
        """For an exception from the simulator. One that is not tolerated is raised again."""
        if not self.fault_rate or isinstance(error, UsageError | RunError):
            raise error
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        last = next((f for f in reversed(frames) if f.name == method), frames[-1])
        return (
            f"The environment's {method} raised {type(error).__name__}: {error} "
            f"({last.filename}, line {last.lineno})."
        )

    def wrap(self, env: Env) -> Env:
        return env if self.seeded and self.timeout is None else _Handled(env, self)


class _Handled(gymnasium.Wrapper[object, object, object, object]):
    def __init__(self, env: Env, handling: Handling) -> None:
        super().__init__(env)
        self._handling = handling

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, dict[str, object]]:
        return self._handling.call(self.env.reset, **self._handling.seeding(seed))

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        return self._handling.call(self.env.step, action)

    def close(self) -> None:
        self._handling.call(self.env.close)


class Faults:
    """Counts a run's faults, and stops it once they are too many."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.count = self._lost = self._ended = self._in_a_row = 0

    def add_episodes(self, count: int) -> None:
        """These have ended as they should."""
        self._ended, self._in_a_row = self._ended + count, 0

    def add(self, cause: str, episodes: int, envs: int) -> None:
        """One that has cost so many `episodes`. All `envs` may fail at once, for one reason."""
        if not self._rate:
            raise RunError(cause)
        self.count, self._in_a_row = self.count + 1, self._in_a_row + 1
        self._lost += episodes
        begun = self._lost + self._ended
        if self._in_a_row > 2 * (_SPARE + envs / episodes):
            raise RunError(f"{cause} The last {self._in_a_row} episodes have all failed.")
        if self.count > _SPARE and self._lost > _SPARE + envs + self._rate * begun:
            raise RunError(
                f"{cause} Faults have cost {self._lost:,} of {begun:,} episodes, which is over "
                f"environment.max_fault_rate, {self._rate:g}."
            )
        if self.count.bit_count() == 1:  # ever more rarely
            _log.warning("%s That episode is lost. Faults so far: %d.", cause, self.count)

    def state_dict(self) -> State:
        return {"count": self.count, "lost": self._lost, "ended": self._ended}

    def load_state_dict(self, state: State) -> None:
        self.count, self._lost, self._ended = (state[key] for key in self.state_dict())
