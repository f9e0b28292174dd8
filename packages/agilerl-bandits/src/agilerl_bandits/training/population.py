"""Bandits that pull in turn, and all learn from every pull. A step is a pull."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.plugin_api import EnginePopulation, UsageError
from agilerl.protocols import Purpose, Setup, State
from agilerl_bandits.algorithms.base import NeuralBandit, pulls_until_stale
from agilerl_bandits.algorithms.history import History
from agilerl_bandits.form import Array
from agilerl_bandits.training.tasks import Simulation, Table, as_task

_REPLAY_ROWS, _REPLAY_BYTES = 100_000, 10**9
"""The default replay has this many pulls, or fewer if they would take more than this."""
_LAG, _ROUND = 512, 16
"""Updates go in rounds, which cost less when they are long. In one, a member pulls once for every
`_LAG` pulls that it knows of, but not so often that it earns more than `_ROUND` updates.
"""
_KEPT_REGRETS, _KEPT_SCORES = 100_000, 10_000


class BanditPopulation(EnginePopulation):
    """With `episode_steps`, the environment is reset whenever each member has pulled that often."""

    def __init__(
        self,
        members: Sequence[Any],
        task: Simulation | Table,
        memory: ReplayBuffer,
        *,
        seed: int,
        planned_steps: int,
        eval_steps: int | None = None,
        episode_steps: int | None = None,
        engine: str = "auto",
    ) -> None:
        for member in members:
            member._form.check_fits(task.stream.form)
            if member.pending not in ([], _most_experienced(members).pending):
                raise UsageError(
                    "Members go on from the longest history of pulls, but one with another history "
                    "still awaits rewards. Report those first."
                )
        updates = planned_steps * members[0].learn_step
        super().__init__(members, seed=seed, planned_updates=updates, engine=engine, memory=memory)
        self.fixed_episodes = isinstance(task, Table)
        self._task, self._memory, self._seed = task, memory, seed
        self._eval_steps, self._episode_steps = eval_steps, episode_steps
        self._regret, self._alone = 0.0, True
        self._news: State = {}
        self._resolved: dict[str, dict[str, Any]] = {}

    @classmethod
    def create(cls, setup: Setup) -> Self:
        task, training = setup.task, setup.manifest["training"]
        with contextlib.ExitStack() as undo:
            undo.callback(task.close)
            _refuse_unused(setup)
            resolved = task.open(setup.seed, setup.manifest)
            form, options = task.stream.form, dict(setup.agent_options)
            if options.pop("shared_context") not in (None, form.shared):
                raise UsageError(f"The task gives {form}. Leave shared_context out.")
            members = setup.algorithm.population(
                setup.size, *form.spaces, seed=setup.seed, shared_context=form.shared, **options
            )
            for member in members:
                member._table = task.encoding
            size = setup.manifest["replay_buffer"].get("max_size")
            size = size or min(_REPLAY_ROWS, _REPLAY_BYTES // form.example.nbytes)
            population = cls(
                members,
                task,
                ReplayBuffer(size, members[0].device),
                seed=setup.seed,
                planned_steps=training["steps"],
                eval_steps=training.get("eval_steps"),
                engine=training["engine"],
            )
            undo.pop_all()
        population.threads, population._alone = training.get("threads"), setup.share == 1
        population._resolved = resolved | {"replay_buffer": {"max_size": size}}
        return population

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        with contextlib.closing(as_task(task)) as opened:
            return opened.assess(agent, episodes, seed, limit)

    def resolved(self) -> dict[str, dict[str, Any]]:
        usual = super().resolved()
        return self._resolved | {"training": usual["training"] | self._resolved.get("training", {})}

    def train(self, steps: int) -> list[dict[str, Any]]:
        """In stretches, after each of which the members take in everybody's pulls."""
        members, history = self.members, History()
        history.load_state_dict(_most_experienced(members)._history.state_dict())
        self._share(history)
        self._seeds = np.random.default_rng([self._seed, *b"pulls", self.steps, *self.branch_key])
        self._outcomes = np.zeros((steps, 2))  # each pull's reward and regret
        done, losses = 0, np.zeros(len(members))
        self._news = {"known": history.count, "regret_before": self._regret, "pulls": []}
        while done < steps:
            stretch = range(steps)[done : done + max(pulls_until_stale(len(history)), len(members))]
            turns = min(len(history) // _LAG, _ROUND // max(m.learn_step for m in members))
            size = len(members) * max(turns, 1)
            for member in members:
                member._reassess()
            with self.learning() as mean_losses:
                infer = self.policies(members)
                made = [
                    self._round(infer, stretch[i : i + size]) for i in range(len(stretch))[::size]
                ]
            new = {name: np.concatenate([columns[name] for columns in made]) for name in made[0]}
            history.add(new, max(member.history_size for member in members))
            self._share(history)
            self._news["pulls"] += [] if self._alone else [new]
            for member in members:
                member.observe(new["obs"], new["reward"])
            losses += self._counts(stretch) * [own.get("loss", 0) for own in mean_losses]
            done = stretch.stop
        self.steps += steps
        self._regret += self._outcomes[:, 1].sum()
        return [
            self._record(member, self._outcomes[place :: len(members)], losses[place])
            for place, member in enumerate(members)
        ]

    def _share(self, history: History) -> None:
        state = history.state_dict()
        for member in self.members:
            member._adopt(state)
            member._has_table_rows = isinstance(self._task, Table) and len(history) > 0

    def _round(self, infer: Callable[[int, Array], Array], pulls: range) -> dict[str, Array]:
        """Make the generation's pulls of these numbers, and start the updates that they earn."""
        stream, members = self._task.stream, self.members
        contexts, arms = [], []
        for number in pulls:
            if number % (len(members) * (self._episode_steps or math.inf)) == 0:
                stream.start(int(self._seeds.integers(2**31)))
            place = number % len(members)
            contexts.append(stream.rows)
            arms.append(members[place]._pull(infer(place, stream.rows), stream.mask))
            *self._outcomes[number], over = stream.pull(arms[-1])
            if over:
                stream.start()
        columns = stream.form.columns(contexts, arms, self._outcomes[pulls, 0].tolist())
        self._memory.add(columns)
        self.update(self._memory, (self._counts(pulls) * [m.learn_step for m in members]).tolist())
        return columns

    def _counts(self, pulls: range) -> Array:
        return np.bincount(np.array(pulls) % len(self.members), minlength=len(self.members))

    def _record(self, member: NeuralBandit, outcomes: Array, loss: float) -> dict[str, Any]:
        rewards, regrets = outcomes.T
        member.steps.append(member.steps[-1] + len(rewards))
        if not len(rewards):
            return {}
        starts = range(0, len(rewards), self._episode_steps or len(rewards))
        member.scores = (member.scores + np.add.reduceat(rewards, starts).tolist())[-_KEPT_SCORES:]
        metrics = {"loss": loss / len(rewards), "training_reward": rewards.mean()}
        if math.isnan(self._regret):
            return metrics
        totals = member.regret[-1] + regrets.cumsum()
        member.regret = (member.regret + totals.tolist())[-_KEPT_REGRETS:]
        metrics |= {"regret": totals[-1], "new_regret": regrets.sum()}
        return metrics | ({"population_regret": self._regret} if self._alone else {})

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        if isinstance(task := self._task, Table):
            scores = [task.score(agent, purpose, episodes) for agent in agents]
            self.evaluation_steps += sum(map(len, scores))
            return scores
        infer, scores = self.policies(agents), []
        rng = np.random.default_rng([self._seed, *purpose.encode(), *key])
        seeds = rng.integers(2**31, size=episodes).tolist()

        def choose(place: int, rows: Array, mask: Array) -> int:
            return agents[place]._best(infer(place, rows), mask)

        for place in range(len(agents)):
            own = functools.partial(choose, place)
            scores.append(task.stream.score(own, seeds, self._eval_steps))
            self.evaluation_steps += task.stream.scored
        return scores

    @property
    def shared(self) -> Sequence[str]:
        return [*super().shared, "regret"]

    def news(self) -> State:
        own, self._news = self._news, {}
        before = own.pop("regret_before", self._regret)
        own["regret"], self._regret = self._regret - before, before
        return super().news() | own

    def merge(self, news: Sequence[State]) -> None:
        """The members' history loses their own new pulls, and gains everybody's."""
        super().merge(news)
        self._regret += sum(own["regret"] for own in news)
        if told := [own for own in news if own.get("pulls")]:
            history = _most_experienced(self.members)._history.up_to(told[0]["known"])
            for pulls in (pulls for own in told for pulls in own["pulls"]):
                history.add(pulls, max(member.history_size for member in self.members))
            self._share(history)

    def state_dict(self) -> State:
        return super().state_dict() | {
            "regret": np.array(self._regret),
            "fingerprint": self._task.fingerprint,
        }

    def load_state_dict(self, state: State) -> None:
        if state["fingerprint"] != self._task.fingerprint:
            raise UsageError("The table has changed since this run was saved.")
        super().load_state_dict(state)
        self._regret = float(state["regret"])

    def close(self) -> None:
        self._task.close()


def _most_experienced(members: Sequence[Any]) -> Any:
    return max(members, key=lambda member: member._history.count)


def _refuse_unused(setup: Setup) -> None:
    training = setup.manifest["training"]
    unused = {
        "dataset": setup.dataset is not None,
        "training.learning_delay": training["learning_delay"],
    }
    if isinstance(setup.task, Table):
        unused |= {f"training.{name}": training.get(name) for name in ("eval_steps", "eval_loop")}
    for name, value in unused.items():
        if value:
            raise UsageError(f"{name} has no meaning for a bandit on this task.")
