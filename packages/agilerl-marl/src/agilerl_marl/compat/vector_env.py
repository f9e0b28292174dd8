"""PettingZoo vector environments for hand-written loops, in this process or in workers."""

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, TypeVar

import numpy as np
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike
from pettingzoo import ParallelEnv

from agilerl.plugin_api import (
    AfterReset,
    Array,
    HasAgileRLMembers,
    Players,
    Space,
    UsageError,
    Workers,
    integer,
    translated,
)
from agilerl_marl.envs.joint import final_observations
from agilerl_marl.envs.spaces import (
    AgentID,
    ByAgent,
    as_array,
    is_finite,
    leaves,
    map_leaves,
)
from agilerl_marl.envs.stepper import Options, TeamStep, TeamStepper
from agilerl_marl.envs.tasks import EnvFactory
from agilerl_marl.envs.team import ABSENT, FINAL_INFO, TeamSpec, VectorObservations

__all__ = ["AsyncPettingZooVecEnv", "SyncPettingZooVecEnv"]

_Key = TypeVar("_Key")
_ADVICE = "SyncPettingZooVecEnv runs them in this process."
_MIN_PIXEL_RANGE = 32


class _EnvSlot:
    """One environment with autoreset, in the process that steps it."""

    def __init__(self, make: Callable[[], ParallelEnv]) -> None:
        self.stepper = TeamStepper(make())
        self.reset, self.close = self.stepper.reset, self.stepper.env.close

    def team(self) -> TeamSpec:
        return self.stepper.team

    def step(self, actions: ByAgent[object]) -> tuple[TeamStep, TeamStep]:
        """What the step led to, and what is to be acted on next."""
        result = self.stepper.step(actions)
        if not result.over:
            return result, result
        # The environment may write its next episode over the same arrays.
        return copy.deepcopy(result), self.stepper.reset()

    def call(self, name: str, arguments: Sequence[object], options: Mapping[str, object]) -> object:
        found = getattr(self.stepper.env, name)
        return found(*arguments, **options) if callable(found) else found


class _InProcess:
    """The interface of `Workers`, without processes."""

    def __init__(self, makers: Sequence[Callable[[], _EnvSlot]]) -> None:
        with contextlib.ExitStack() as undo:
            self._slots = [undo.enter_context(contextlib.closing(make())) for make in makers]
            envs = (slot.stepper.env for slot in self._slots)
            if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(makers):
                raise UsageError("Each of env_fns must make a new environment, but one recurs.")
            self.close = undo.pop_all().close

    def call(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> list[Any]:
        return [getattr(self._slots[index], method)(*given) for index, given in arguments.items()]


class SyncPettingZooVecEnv(HasAgileRLMembers):
    """Takes and gives dicts, by agent, of arrays with a row for each environment.

    An environment is reset within the step in which its last agent ends. An agent that has ended
    keeps its flag until then. Where one gets no observation, that is NaN (zero for whole numbers),
    and `infos[agent]["absent"]` tells where its next action will not be used.
    """

    def __init__(self, env_fns: Sequence[Callable[[], ParallelEnv]]) -> None:
        self._open(_InProcess(_makers(env_fns)), len(env_fns))

    def _open(self, slots: _InProcess | Workers, count: int) -> None:
        self._slots, self.num_envs = slots, count
        self._team, *others = self._call_all("team")
        for index, other in enumerate(others, 1):
            if _description(other) != _description(self._team):
                self.close()
                raise UsageError(f"Environment {index} has other agents or spaces than the first.")
        self.possible_agents, self.agents = list(self._team.ids), list(self._team.ids)
        self.num_agents = len(self.agents)
        self._ends = np.zeros((2, count, self.num_agents), bool)

    def single_observation_space(self, agent: AgentID) -> Space:
        return self._team.observation_spaces[agent]

    def single_action_space(self, agent: AgentID) -> Space:
        return self._team.action_spaces[agent]

    def observation_space(self, agent: AgentID) -> Space:
        return batch_space(self.single_observation_space(agent), self.num_envs)

    def action_space(self, agent: AgentID) -> Space:
        return batch_space(self.single_action_space(agent), self.num_envs)

    def reset(
        self, seed: int | Sequence[int | None] | None = None, options: Options = None
    ) -> tuple[VectorObservations, dict[AgentID, dict[str, object]]]:
        """One `seed` is counted up from the first environment to the last."""
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + self.num_envs)
        seeds = [None] * self.num_envs if seed is None else seed
        if len(seeds) != self.num_envs:
            raise UsageError(f"There are {len(seeds)} seeds for {self.num_envs} environments.")
        results = self._slots.call(
            "reset", {i: (env_seed, options) for i, env_seed in enumerate(seeds)}
        )
        self._ends[:] = False
        observations, infos = self._gather(results)
        _remember(observations)
        return observations, infos

    def step(self, actions: ByAgent[object]) -> tuple[ByAgent[object], ...]:
        """Observations, rewards, terminations, truncations and infos.

        After a reset the episode's last infos are under `infos[agent]["final_info"]`. Its last
        observations travel with the new ones, where the replay buffer and `learn` find them.
        """
        pairs = self._slots.call("step", {i: (row,) for i, row in enumerate(self._split(actions))})
        results, upcoming = zip(*pairs, strict=True)
        outcome = Players(*_tables(results))
        over = np.array([result.over for result in results])
        ends = self._ends & (outcome.acting == 0) | (np.stack(outcome[1:3]) > 0)
        ends[0] |= over[:, None] & ~ends[1]  # also for those who never joined
        self._ends = ends & ~over[:, None]
        observations, infos = self._gather(upcoming)
        if over.any() or outcome.truncated.any():
            finals, last = self._gather(results)
            for agent, truncated in zip(self.agents, outcome.truncated.T > 0, strict=True):
                mark = functools.partial(AfterReset.of, truncated=truncated)
                observations[agent] = map_leaves(mark, observations[agent], finals[agent])
                infos[agent] |= {FINAL_INFO: last[agent]} if over.any() else {}
        tables = [dict(zip(self.agents, x.T.copy(), strict=True)) for x in (outcome.reward, *ends)]
        _remember(observations, tables[0])
        return observations, *tables, infos

    def call(self, name: str, *arguments: object, **options: object) -> tuple[object, ...]:
        """The result of each environment's method of this name, or its attribute."""
        return tuple(self._call_all("call", name, arguments, options))

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self.call(name)

    @property
    def unwrapped(self) -> Self:
        return self

    def render(self) -> tuple[object, ...]:
        return self.call("render")

    def close(self) -> None:
        self._slots.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return self._slots.call(method, dict.fromkeys(range(self.num_envs), arguments))

    def _split(self, actions: ByAgent[object]) -> list[dict[AgentID, object]]:
        if not isinstance(actions, Mapping):
            raise UsageError(f"Expected a dict of actions by agent, not {actions!r}.")
        batches, count = {}, self.num_envs
        for agent in (agent for agent in self.agents if agent in actions):
            space = self.single_action_space(agent)
            try:
                batches[agent] = map_leaves(
                    lambda leaf, x: np.array(as_array(x)).reshape(count, *leaf.shape),
                    space,
                    actions[agent],
                )
            except (LookupError, TypeError, ValueError):
                raise UsageError(
                    f"Expected {count} actions of {space} for {agent}, not {actions[agent]!r}."
                ) from None
        return [map_leaves(functools.partial(_row, index=i), batches) for i in range(count)]

    def _gather(
        self, results: Sequence[TeamStep]
    ) -> tuple[VectorObservations, dict[AgentID, dict[str, object]]]:
        observations = VectorObservations(self._observations(results))
        observations.team = self._team
        observations.infos = infos = self._infos(results)
        return observations, infos

    def _observations(self, results: Sequence[TeamStep]) -> dict[AgentID, object]:
        observations = {}
        for agent, blanks in zip(self.agents, self._team.blanks.values(), strict=True):
            rows = [result.observations.get(agent) for result in results]
            if any(row is None for row in rows):
                filler = map_leaves(lambda x: x * np.nan if x.dtype.kind == "f" else x, blanks)
                rows = [filler if row is None else row for row in rows]
            observations[agent] = map_leaves(_stacked, blanks, *rows)
        return observations

    def _infos(self, results: Sequence[TeamStep]) -> dict[AgentID, dict[str, object]]:
        agents = self._team.action_spaces
        common = [{k: v for k, v in result.infos.items() if k not in agents} for result in results]
        infos: dict[AgentID, Any] = _stack_infos(common)
        absent = Players(*_tables(results)).acting == 0
        for agent, flags in zip(self.agents, absent.T, strict=True):
            given = _stack_infos([result.infos.get(agent) or {} for result in results])
            infos[agent] = given | {ABSENT: flags}
        return infos


class AsyncPettingZooVecEnv(SyncPettingZooVecEnv):
    """The same in worker processes, by default one for each core.

    They start afresh, as under `spawn`, and never import the main script.
    """

    @translated
    def __init__(
        self, env_fns: Sequence[Callable[[], ParallelEnv]], *, workers: int | None = None
    ) -> None:
        self._open(Workers(_makers(env_fns), workers, _ADVICE), len(env_fns))


def make_multi_agent_vect_envs(
    env: object, num_envs: int = 1, *, should_async_vector: bool = False, **env_kwargs: object
) -> SyncPettingZooVecEnv:
    """`env` makes a parallel environment from `env_kwargs`, or is a module or name that does."""
    kind = AsyncPettingZooVecEnv if should_async_vector else SyncPettingZooVecEnv
    return kind([EnvFactory.of(env, {"config": env_kwargs})] * integer("num_envs", num_envs))


def _makers(env_fns: Sequence[Callable[[], ParallelEnv]]) -> list[Callable[[], _EnvSlot]]:
    if not isinstance(env_fns, Sequence) or not env_fns or not all(map(callable, env_fns)):
        raise UsageError(f"env_fns must list functions that make environments, not {env_fns!r}.")
    return [functools.partial(_EnvSlot, make) for make in env_fns]


def _tables(results: Sequence[TeamStep]) -> Array:
    """[fields, environments, agents]."""
    return np.array([result.table for result in results]).swapaxes(0, 1)


def _stacked(blank: Array, *rows: object) -> Array:
    given = np.array(rows, blank.dtype if blank.dtype.kind == "f" else None)
    if given.dtype != blank.dtype:
        with np.errstate(invalid="ignore"):
            held = given.astype(blank.dtype)
        # An image with values on the scale of 0 to 255 loses nothing with its fractions.
        slack = 1 if blank.ndim > 1 and given.max() >= _MIN_PIXEL_RANGE else 1e-9
        if (cut := ~(np.abs(held.astype(float) - given) < slack)).any():
            raise UsageError(
                f"An observation holds {given[cut][0]:g}, which its space would turn into "
                f"{held[cut][0]}, since its dtype is {blank.dtype}. Declare a Box of float32."
            )
        given = held
    return given.reshape(len(rows), *blank.shape)


def _row(batch: Array, index: int) -> object:
    return batch[index].item() if batch.ndim == 1 and batch.dtype.kind == "i" else batch[index]


def _description(team: TeamSpec) -> tuple[object, ...]:
    return team.ids, team.observation_spaces, team.action_spaces


def _stack_infos(infos: Sequence[Mapping[_Key, object]]) -> dict[_Key, Array]:
    """By key, an array of numbers if all give alike ones, or else of objects and None."""
    result = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        numeric = all(isinstance(v, (int, float, np.number, np.bool_, np.ndarray)) for v in values)
        alike = numeric and len(set(map(np.shape, values))) == 1  # type: ignore[arg-type]
        result[key] = np.array(values) if alike else np.fromiter(values, object, len(values))
    return result


# A vector environment's observations are marked with the episodes' last observations, truncations
# and infos. A copy loses those marks, so it is matched by value with the latest step.


class _LatestStep(threading.local):
    before: VectorObservations | None = None
    now: VectorObservations | None = None
    rewards: ByAgent[object] = MappingProxyType({})
    stored = stored_before = False
    """Whether the loop has stored this step, and the one before it."""


_latest = _LatestStep()


def _remember(marked: VectorObservations, rewards: ByAgent[object] | None = None) -> None:
    """What a step gave or, without `rewards`, a reset."""
    _latest.before, _latest.now = _latest.now if rewards else None, marked
    _latest.rewards, _latest.stored_before, _latest.stored = rewards or {}, _latest.stored, False


def restore_marks(observations: ByAgent[object]) -> ByAgent[object]:
    """The latest observations, if these are a copy of them."""
    return _if_copy_of(observations, _latest.now)


def restore_step_marks(
    obs: ByAgent[object],
    next_obs: ByAgent[object],
    rewards: ByAgent[object],
    dones: ByAgent[object],
) -> tuple[ByAgent[object], ByAgent[object]]:
    """The same for a step that is about to be stored."""
    first, _latest.stored = not _latest.stored, True
    if (
        isinstance(next_obs, VectorObservations)
        or _latest.now is None
        or not _equal(rewards, _latest.rewards)
    ):
        return obs, next_obs
    if (found := restore_marks(next_obs)) is _latest.now:
        return _if_copy_of(obs, _latest.before), found
    if first and _latest.stored_before:
        _refuse_lost_truncation(_latest.now, next_obs, dones)
    return obs, next_obs


def truncations_of(observations: ByAgent[object]) -> dict[AgentID, Array | None]:
    """By agent, where a vector environment has truncated it, or None if there is no such mark."""
    firsts = {agent: next(leaves(obs)) for agent, obs in observations.items()}
    return {a: x.truncated if isinstance(x, AfterReset) else None for a, x in firsts.items()}


def hide_nonfinite(observations: ByAgent[object], done: ByAgent[object]) -> ByAgent[object]:
    """Batches in which a terminal observation that is not finite counts as missing."""

    def hidden(ended: Array, leaf: ArrayLike) -> ArrayLike:
        rows = as_array(leaf).reshape(len(ended), -1)
        bad = ended & ~np.isfinite(rows).all(1) & ~np.isnan(rows).all(1)
        return np.where(bad[:, None], np.nan, rows).reshape(np.shape(leaf)) if bad.any() else leaf

    flags = {a: as_array(flag).ravel() != 0 for a, flag in done.items() if flag is not None}
    ended = [a for a, flag in flags.items() if flag.any() and observations.get(a) is not None]
    changed = {
        agent: map_leaves(functools.partial(hidden, flags[agent]), observations[agent])
        for agent in ended
        if not is_finite(observations[agent])
    }
    return {**observations, **changed} if changed else observations


def warn_of_reuse(earlier: object, later: object) -> None:
    """Two steps' observations. An array that is in both has lost its earlier values."""
    arrays = {id(leaf) for leaf in leaves(earlier) if isinstance(leaf, np.ndarray)}
    if any(id(leaf) in arrays for leaf in leaves(later)):
        warnings.warn(
            "Two steps have the very same array as an observation. If the environment writes each "
            "observation over the last, copy them as they come.",
            stacklevel=3,
        )


def _if_copy_of(
    observations: ByAgent[object], marked: VectorObservations | None
) -> ByAgent[object]:
    if (
        marked is None
        or isinstance(observations, VectorObservations)
        or not isinstance(observations, Mapping)
    ):
        return observations
    return marked if _equal(observations, marked) else observations


def _equal(given: ByAgent[object], marked: ByAgent[object]) -> bool:
    if given.keys() != marked.keys():
        return False
    copies, originals = (
        [as_array(x) for a in marked for x in leaves(values[a])] for values in (given, marked)
    )
    return len(copies) == len(originals) and all(
        (a.shape == b.shape and a.dtype.kind in "biuf")
        and np.array_equal(a, b.astype(a.dtype) if a.dtype.kind == "f" else b, equal_nan=True)
        for a, b in zip(copies, originals, strict=True)
    )


def _refuse_lost_truncation(
    marked: VectorObservations, given: ByAgent[object], dones: ByAgent[object]
) -> None:
    kept = truncations_of({a: obs for a, obs in given.items() if obs is not None})
    finals = final_observations(marked)
    for agent, truncated in truncations_of(marked).items():
        if truncated is None or kept.get(agent, True) is not None:
            continue
        bootstrapped = truncated & (as_array(dones.get(agent, 0)).ravel() == 0)
        pairs = zip(leaves(marked[agent]), leaves(finals[agent]), strict=True)
        if not all(
            np.array_equal(a[bootstrapped], b[bootstrapped], equal_nan=True) for a, b in pairs
        ):
            raise UsageError(
                "An episode was cut short and its environment was reset, so this next_obs is the "
                "start of the next episode. Prepare observations in a wrapper of the environment, "
                "and pass them on as they come."
            )
