"""Several parallel environments side by side, in this process or in workers."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector.utils import batch_space

from agilerl.plugin_api import AfterReset, Players, UsageError, Workers, integer
from agilerl_marl.envs.copies import note
from agilerl_marl.envs.joint import FINAL_INFO
from agilerl_marl.envs.referee import Referee, Turn
from agilerl_marl.envs.tasks import Maker
from agilerl_marl.envs.team import ABSENT, Shown, Team
from agilerl_marl.envs.trees import Array, ByAgent, Space, array, mapped

__all__ = ["AsyncPettingZooVecEnv", "SyncPettingZooVecEnv"]

_ADVICE = "SyncPettingZooVecEnv runs them in this process."
_BRIGHT = 32


class _Lane:
    """One environment, where it lives."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.referee = Referee(make())
        self.reset, self.close = self.referee.reset, self.referee.env.close

    def team(self) -> Team:
        return self.referee.team

    def step(self, actions: ByAgent) -> tuple[Turn, Turn]:
        """What the step led to, and what is to be acted on next."""
        turn = self.referee.step(actions)
        if not turn.over:
            return turn, turn
        # The environment may write its next episode over the same arrays.
        return copy.deepcopy(turn), self.referee.reset()

    def call(self, name: str, arguments: Any, options: Any) -> Any:
        found = getattr(self.referee.env, name)
        return found(*arguments, **options) if callable(found) else found


class _InProcess:
    """As `Workers`."""

    def __init__(self, makers: Sequence[Callable[[], _Lane]]) -> None:
        with contextlib.ExitStack() as undo:
            self._lanes = [undo.enter_context(contextlib.closing(make())) for make in makers]
            envs = (lane.referee.env for lane in self._lanes)
            if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(makers):
                raise UsageError("Each of env_fns must make a new environment, but one recurs.")
            self.close = undo.pop_all().close

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [getattr(self._lanes[place], method)(*own) for place, own in arguments.items()]


class SyncPettingZooVecEnv:
    """Takes and gives dicts, by agent, of arrays with a row for each environment.

    An environment is reset within the step in which its last agent ends. An agent that has ended
    keeps its flag until then. Where one gets no observation, that is NaN (zero for whole numbers),
    and `infos[agent]["absent"]` tells where its next action will not be used.
    """

    def __init__(self, env_fns: Sequence[Callable[[], Any]]) -> None:
        self._open(_InProcess(_makers(env_fns)), len(env_fns))

    def _open(self, lanes: Any, count: int) -> None:
        self._lanes, self.num_envs = lanes, count
        self._team, *others = self._each("team")
        for place, other in enumerate(others, 1):
            if _description(other) != _description(self._team):
                self.close()
                raise UsageError(f"Environment {place} has other agents or spaces than the first.")
        self.possible_agents, self.agents = list(self._team.ids), list(self._team.ids)
        self.num_agents = len(self.agents)
        self._ends = np.zeros((2, count, self.num_agents), bool)

    def single_observation_space(self, agent: Any) -> Space:
        return self._team.observation_spaces[agent]

    def single_action_space(self, agent: Any) -> Space:
        return self._team.action_spaces[agent]

    def observation_space(self, agent: Any) -> Space:
        return batch_space(self.single_observation_space(agent), self.num_envs)

    def action_space(self, agent: Any) -> Space:
        return batch_space(self.single_action_space(agent), self.num_envs)

    def reset(
        self, seed: int | Sequence[int | None] | None = None, options: Any = None
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """One `seed` is counted up from the first environment to the last."""
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + self.num_envs)
        seeds = [None] * self.num_envs if seed is None else seed
        if len(seeds) != self.num_envs:
            raise UsageError(f"There are {len(seeds)} seeds for {self.num_envs} environments.")
        turns = self._lanes.call("reset", {i: (own, options) for i, own in enumerate(seeds)})
        self._ends[:] = False
        observations, infos = self._shown(turns)
        note(observations)
        return observations, infos

    def step(self, actions: ByAgent) -> tuple[dict[Any, Any], ...]:
        """Observations, rewards, terminations, truncations and infos.

        After a reset the episode's last infos are under `infos[agent]["final_info"]`. Its last
        observations travel with the new ones, where the replay buffer and `learn` find them.
        """
        pairs = self._lanes.call("step", {i: (own,) for i, own in enumerate(self._split(actions))})
        results, turns = zip(*pairs, strict=True)
        outcome = Players(*_tables(results))
        over = np.array([result.over for result in results])
        ends = self._ends & (outcome.acting == 0) | (np.stack(outcome[1:3]) > 0)
        ends[0] |= over[:, None] & ~ends[1]  # also for those who never joined
        self._ends = ends & ~over[:, None]
        observations, infos = self._shown(turns)
        if over.any() or outcome.truncated.any():
            finals, last = self._shown(results)
            for agent, cut in zip(self.agents, outcome.truncated.T > 0, strict=True):
                mark = functools.partial(AfterReset.of, truncated=cut)
                observations[agent] = mapped(mark, observations[agent], finals[agent])
                infos[agent] |= {FINAL_INFO: last[agent]} if over.any() else {}
        tables = [dict(zip(self.agents, x.T.copy(), strict=True)) for x in (outcome.reward, *ends)]
        note(observations, tables[0])
        return observations, *tables, infos

    def call(self, name: str, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        """The result of each environment's method of this name, or its attribute."""
        return tuple(self._each("call", name, arguments, options))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close(self) -> None:
        self._lanes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        return self._lanes.call(method, dict.fromkeys(range(self.num_envs), arguments))

    def _split(self, actions: ByAgent) -> list[dict[Any, Any]]:
        if not isinstance(actions, Mapping):
            raise UsageError(f"Expected a dict of actions by agent, not {actions!r}.")
        batches, count = {}, self.num_envs
        for agent in (agent for agent in self.agents if agent in actions):
            space = self.single_action_space(agent)
            try:
                batches[agent] = mapped(
                    lambda leaf, x: np.array(array(x)).reshape(count, *leaf.shape),
                    space,
                    actions[agent],
                )
            except (LookupError, TypeError, ValueError):
                raise UsageError(
                    f"Expected {count} actions of {space} for {agent}, not {actions[agent]!r}."
                ) from None
        return [mapped(functools.partial(_row, place=i), batches) for i in range(count)]

    def _shown(self, turns: Sequence[Turn]) -> tuple[Shown, dict[Any, Any]]:
        observations = Shown(self._observations(turns))
        observations.team = self._team
        observations.infos = infos = self._infos(turns)
        return observations, infos

    def _observations(self, turns: Sequence[Turn]) -> dict[Any, Any]:
        result = {}
        for agent, blanks in zip(self.agents, self._team.blanks.values(), strict=True):
            rows = [turn.observations.get(agent) for turn in turns]
            if any(row is None for row in rows):
                filler = mapped(lambda x: x * np.nan if x.dtype.kind == "f" else x, blanks)
                rows = [filler if row is None else row for row in rows]
            result[agent] = mapped(_stacked, blanks, *rows)
        return result

    def _infos(self, turns: Sequence[Turn]) -> dict[Any, Any]:
        agents = self._team.action_spaces
        common = [{k: v for k, v in turn.infos.items() if k not in agents} for turn in turns]
        infos: dict[Any, Any] = _gathered(common)
        absent = Players(*_tables(turns)).acting == 0
        for agent, own in zip(self.agents, absent.T, strict=True):
            given = _gathered([turn.infos.get(agent) or {} for turn in turns])
            infos[agent] = given | {ABSENT: own}
        return infos


class AsyncPettingZooVecEnv(SyncPettingZooVecEnv):
    """The same in worker processes, by default one for each core.

    They start afresh, as under `spawn`, and never import the main script.
    """

    def __init__(self, env_fns: Sequence[Callable[[], Any]], *, workers: int | None = None) -> None:
        self._open(Workers(_makers(env_fns), workers, _ADVICE), len(env_fns))


def make_multi_agent_vect_envs(
    env: Any, num_envs: int = 1, *, should_async_vector: bool = False, **env_kwargs: Any
) -> SyncPettingZooVecEnv:
    """`env` makes a parallel environment from `env_kwargs`, or is a module or name that does."""
    kind = AsyncPettingZooVecEnv if should_async_vector else SyncPettingZooVecEnv
    return kind([Maker.of(env, {"config": env_kwargs})] * integer("num_envs", num_envs))


def _makers(env_fns: Sequence[Callable[[], Any]]) -> list[Callable[[], _Lane]]:
    if not isinstance(env_fns, Sequence) or not env_fns or not all(map(callable, env_fns)):
        raise UsageError(f"env_fns must list functions that make environments, not {env_fns!r}.")
    return [functools.partial(_Lane, make) for make in env_fns]


def _tables(turns: Sequence[Turn]) -> Array:
    """[fields, environments, agents]."""
    return np.array([turn.table for turn in turns]).swapaxes(0, 1)


def _stacked(blank: Array, *rows: Any) -> Array:
    given = np.array(rows, blank.dtype if blank.dtype.kind == "f" else None)
    if given.dtype != blank.dtype:
        with np.errstate(invalid="ignore"):
            held = given.astype(blank.dtype)
        # A bright picture loses nothing with its fractions.
        slack = 1 if blank.ndim > 1 and given.max() >= _BRIGHT else 1e-9
        if (cut := ~(np.abs(held.astype(float) - given) < slack)).any():
            raise UsageError(
                f"An observation holds {given[cut][0]:g}, which its space would turn into "
                f"{held[cut][0]}, since its dtype is {blank.dtype}. Declare a Box of float32."
            )
        given = held
    return given.reshape(len(rows), *blank.shape)


def _row(batch: Array, place: int) -> Any:
    return batch[place].item() if batch.ndim == 1 and batch.dtype.kind == "i" else batch[place]


def _description(team: Team) -> Any:
    return team.ids, team.observation_spaces, team.action_spaces


def _gathered(infos: Sequence[Mapping[Any, Any]]) -> dict[Any, Array]:
    """By key, an array of numbers if all give alike ones, or else of objects and None."""
    result = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        numeric = all(isinstance(v, int | float | np.number | np.bool | np.ndarray) for v in values)
        alike = numeric and len(set(map(np.shape, values))) == 1  # type: ignore[arg-type]
        result[key] = np.array(values) if alike else np.fromiter(values, object, len(values))
    return result
