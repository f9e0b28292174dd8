"""Populations of bandits: one that pulls arms itself, and one that learns from a log."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from agilerl.plugin_api import Array, EnginePopulation, ReplayStorage, UsageError, total_memory
from agilerl.protocols import Purpose, Setup, State
from agilerl_bandits.algorithms import NeuralBandit, pulls_until_refit
from agilerl_bandits.memory import History
from agilerl_bandits.tasks import EnvTask, LogTask, TableTask, as_task

_REPLAY_ROWS, _REPLAY_BYTES = 100_000, 10**9
"""The default replay has this many pulls, or fewer if they would take more than this."""
_PULLS_PER_LAG, _BLOCK_UPDATES = 512, 16
"""Updates run in blocks, which cost less when they are long. For each block a member pulls once per
`_PULLS_PER_LAG` pulls in its history, as long as that earns at most `_BLOCK_UPDATES` updates.
"""
_KEPT_REGRETS, _KEPT_SCORES = 100_000, 10_000
_EPOCHS, _FEWEST_UPDATES, _GENERATIONS = 20, 500, 20
"""A log's default budget. With longer training, a network learns the noise in its rewards."""


class BanditPopulation(EnginePopulation):
    """Members take turns to pull, and all learn from every pull. A step is a pull.

    With `episode_steps`, the environment is reset whenever each member has pulled that often.
    """

    def __init__(
        self,
        members: Sequence[NeuralBandit],
        task: EnvTask | TableTask,
        memory: ReplayStorage,
        *,
        seed: int,
        planned_steps: int,
        eval_steps: int | None = None,
        episode_steps: int | None = None,
        engine: str = "auto",
    ) -> None:
        for member in members:
            member.spec.check_fits(task.runner.spec)
            if member.pending not in ([], _most_experienced(members).pending):
                raise UsageError(
                    "Members go on from the longest history of pulls, but one with another history "
                    "still awaits rewards. Report those first."
                )
        updates = planned_steps * members[0].learn_step
        super().__init__(members, seed=seed, planned_updates=updates, engine=engine, memory=memory)
        self.fixed_episodes = isinstance(task, TableTask)
        self._task, self.replay, self._seed = task, memory, seed
        self._eval_steps, self._episode_steps = eval_steps, episode_steps
        self._regret, self._only_process = 0.0, True
        self._delta: State = {}
        self._resolved: dict[str, dict[str, object]] = {}

    @classmethod
    def create(cls, setup: Setup) -> "BanditPopulation | LogPopulation":
        task, training = setup.task, setup.manifest["training"]
        with contextlib.ExitStack() as undo:
            undo.callback(task.close)
            _refuse_unused(setup)
            resolved = task.open(setup.seed, setup.manifest)
            spec, options = task.spec, dict(setup.agent_options)
            if options.pop("shared_context") not in (None, spec.shared):
                raise UsageError(f"The task gives {spec}. Leave shared_context out.")
            members = setup.algorithm.population(
                setup.size, *spec.spaces, seed=setup.seed, shared_context=spec.shared, **options
            )
            for member in members:
                member.table_encoding = task.encoding
            size = setup.manifest["replay_buffer"].get("max_size")
            room = min(_REPLAY_BYTES, total_memory(torch.device("cpu")) // 4)
            size = size or min(_REPLAY_ROWS, room // spec.example.nbytes)
            population: BanditPopulation | LogPopulation
            if isinstance(task, LogTask):
                resolved["training"] |= (budget := _log_budget(setup, task, members[0].batch_size))
                population = LogPopulation(
                    members,
                    task,
                    size,
                    seed=setup.seed,
                    planned_updates=budget["steps"],
                    engine=training["engine"],
                )
            else:
                population = cls(
                    members,
                    task,
                    ReplayStorage(size, members[0].device, may_move=True),
                    seed=setup.seed,
                    planned_steps=training["steps"],
                    eval_steps=training.get("eval_steps"),
                    engine=training["engine"],
                )
                population._only_process = setup.share == 1
            undo.pop_all()
        population.threads, population.pools_experience = training.get("threads"), setup.pooled
        population._resolved = resolved | {"replay_buffer": {"max_size": size}}
        return population

    @staticmethod
    def assess(
        agent: NeuralBandit, task: object, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        with contextlib.closing(as_task(task)) as opened:
            return opened.assess(agent, episodes, seed, limit)

    def resolved(self) -> dict[str, dict[str, object]]:
        return _merged(super().resolved(), self._resolved)

    def train(self, steps: int) -> list[dict[str, float]]:
        """In intervals, after each of which all share their pulls and refit their confidence."""
        members, history = self.members, History()
        history.load_state_dict(_most_experienced(members).history.state_dict())
        self._share_history(history)
        self._seeds = np.random.default_rng([self._seed, *b"pulls", self.steps, *self.branch_key])
        self._outcomes = np.zeros((steps, 2))  # each pull's reward and regret
        done, losses = 0, np.zeros(len(members))
        self._delta = {"known": history.count, "regret_before": self._regret, "pulls": []}
        while done < steps:
            length = max(pulls_until_refit(len(history)), len(members))
            interval = range(done, min(done + length, steps))
            pulls_each = min(
                len(history) // _PULLS_PER_LAG, _BLOCK_UPDATES // max(m.learn_step for m in members)
            )
            size = max(pulls_each, 1) * (1 if self.pools_experience else len(members))
            for member in members:
                member.refit_confidence()
            with self.learning() as mean_losses:
                infer = self.policies(members)
                starts = range(0, len(interval), size)
                blocks = [self._pull_block(infer, interval[i : i + size]) for i in starts]
            new = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
            history.add(new, max(member.history_size for member in members))
            self._share_history(history)
            self._delta["pulls"] += [] if self._only_process else [new]
            for member in members:
                member.observe(new["obs"], new["reward"])
            losses += self._counts(interval) * [by_phase.get("loss", 0) for by_phase in mean_losses]
            done = interval.stop
        self.steps += steps
        self._regret += self._outcomes[:, 1].sum()
        return [
            self._record(member, self._outcomes[index :: len(members)], losses[index])
            for index, member in enumerate(members)
        ]

    def _share_history(self, history: History) -> None:
        state = history.state_dict()
        for member in self.members:
            member.set_history(state, from_table=isinstance(self._task, TableTask))

    def _pull_block(self, infer: Callable[[int, Array], Array], pulls: range) -> dict[str, Array]:
        """Make the generation's pulls of these numbers, and start the updates that they earn."""
        runner, members = self._task.runner, self.members
        contexts, arms = [], []
        for number in pulls:
            if number % (len(members) * (self._episode_steps or math.inf)) == 0:
                runner.reset(int(self._seeds.integers(2**31)))
            index = number % len(members)
            contexts.append(runner.rows)
            arms.append(members[index].pull_arm(infer(index, runner.rows), runner.mask))
            *self._outcomes[number], over = runner.pull(arms[-1])
            if over:
                runner.reset()
        columns = runner.spec.columns(contexts, arms, self._outcomes[pulls, 0].tolist())
        self.store(columns)
        self.update(self.replay, (self._counts(pulls) * [m.learn_step for m in members]).tolist())
        return columns

    def store(self, pulls: Mapping[str, Array]) -> None:
        _store(self.replay, pulls)

    def _counts(self, pulls: range) -> Array:
        """Of these pulls, how many earn each member its updates."""
        if self.pools_experience:
            return np.full(len(self.members), len(pulls))
        return np.bincount(np.array(pulls) % len(self.members), minlength=len(self.members))

    def _record(self, member: NeuralBandit, outcomes: Array, loss: float) -> dict[str, float]:
        rewards, regrets = outcomes.T
        member.steps.append(member.steps[-1] + len(rewards))
        if not len(rewards):
            return {}
        starts = range(0, len(rewards), self._episode_steps or len(rewards))
        member.scores = (member.scores + np.add.reduceat(rewards, starts).tolist())[-_KEPT_SCORES:]
        learned = len(self._outcomes) if self.pools_experience else len(rewards)
        metrics = {"loss": loss / learned, "training_reward": rewards.mean()}
        if math.isnan(self._regret):
            return metrics
        totals = member.regret[-1] + regrets.cumsum()
        member.regret = (member.regret + totals.tolist())[-_KEPT_REGRETS:]
        metrics |= {"regret": totals[-1], "new_regret": regrets.sum()}
        return metrics | ({"population_regret": self._regret} if self._only_process else {})

    def evaluate(
        self, agents: Sequence[NeuralBandit], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        if isinstance(task := self._task, TableTask):
            scores = [task.score(agent, purpose, episodes) for agent in agents]
            self.evaluation_steps += sum(map(len, scores))
            return scores
        infer, scores = self.policies(agents), []
        rng = np.random.default_rng([self._seed, *purpose.encode(), *key])
        seeds = rng.integers(2**31, size=episodes).tolist()

        def choose(index: int, rows: Array, mask: Array) -> int:
            return agents[index].best_arm(infer(index, rows), mask)

        for index in range(len(agents)):
            policy = functools.partial(choose, index)
            scores.append(task.runner.score(policy, seeds, self._eval_steps))
            self.evaluation_steps += task.runner.evaluation_steps
        return scores

    @property
    def shared(self) -> Sequence[str]:
        return [*super().shared, "regret"]

    def news(self) -> State:
        delta, self._delta = self._delta, {}
        before = delta.pop("regret_before", self._regret)
        delta["regret"], self._regret = self._regret - before, before
        return super().news() | delta

    def merge(self, deltas: Sequence[State]) -> None:
        """In the members' history, all workers' new pulls replace this worker's."""
        super().merge(deltas)
        self._regret += sum(delta["regret"] for delta in deltas)
        if with_pulls := [delta for delta in deltas if delta.get("pulls")]:
            history = _most_experienced(self.members).history.up_to(with_pulls[0]["known"])
            for pulls in (pulls for delta in with_pulls for pulls in delta["pulls"]):
                history.add(pulls, max(member.history_size for member in self.members))
            self._share_history(history)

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


class LogPopulation(EnginePopulation[NeuralBandit]):
    """Members regress the logged rewards, and pull nothing. A step is an update.

    The loss has no importance weights. A reward's mean, given its context and arm, does not depend
    on how the arm was chosen, so weights would mostly add noise.
    """

    fixed_episodes = steps_are_updates = True

    def __init__(
        self,
        members: Sequence[NeuralBandit],
        task: LogTask,
        replay_size: int,
        *,
        seed: int,
        planned_updates: int,
        engine: str,
    ) -> None:
        super().__init__(members, seed=seed, planned_updates=planned_updates, engine=engine)
        self.caveat = ""
        self._task, self._replay_size = task, min(replay_size, len(task.training_rows))
        self._resolved: dict[str, dict[str, object]] = {}
        seen = task.pulls(task.training_rows[:replay_size])
        for member in members:
            member.observe(seen["obs"], seen["reward"])

    def resolved(self) -> dict[str, dict[str, object]]:
        return _merged(super().resolved(), self._resolved)

    def train(self, steps: int) -> list[dict[str, float]]:
        """On all training rows, or on a new sample if the replay is too small for them."""
        members, task = self.members, self._task
        replay = ReplayStorage(self._replay_size, members[0].device, may_move=True)
        _store(replay, task.pulls(self.rng.choice(task.training_rows, replay.max_size, False)))
        shares = np.bincount(np.arange(steps) % len(members), minlength=len(members))
        counts = np.full(len(members), steps) if self.pools_experience else shares
        with self.learning() as losses:
            for done in range(0, counts.max(), _BLOCK_UPDATES):
                self.update(replay, (counts - done).clip(0, _BLOCK_UPDATES).tolist())
        self.steps += steps
        # A champion's confidence comes from the rows that it remembers.
        history, size = History(), max(member.history_size for member in members)
        history.add(task.pulls(task.training_rows[:size]), size)
        for member, share in zip(members, shares.tolist(), strict=True):
            member.set_history(history.state_dict(), from_table=True)
            member.steps.append(member.steps[-1] + share)
        return losses

    def evaluate(
        self, agents: Sequence[NeuralBandit], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """It adds no `evaluation_steps`, since a row costs next to nothing beside an update."""
        if purpose != "score":
            return [self._task.score(agent, purpose, episodes) for agent in agents]
        estimates = [self._task.final_estimate(agent, episodes) for agent in agents]
        self.caveat = estimates[-1].describe()
        return [estimate.scores() for estimate in estimates]

    def state_dict(self) -> State:
        return super().state_dict() | {"fingerprint": self._task.fingerprint}

    def load_state_dict(self, state: State) -> None:
        if state["fingerprint"] != self._task.fingerprint:
            raise UsageError("The log has changed since this run was saved.")
        super().load_state_dict(state)

    def close(self) -> None:
        self._task.close()


def _log_budget(setup: Setup, task: LogTask, batch_size: int) -> dict[str, int]:
    """`steps` and `evo_steps`, which follow the log's size unless the user gave them."""
    steps, evo_steps = (setup.manifest["training"][name] for name in ("steps", "evo_steps"))
    if "steps" in setup.defaults:
        each = max(_EPOCHS * len(task.training_rows) // batch_size, _FEWEST_UPDATES)
        steps = min(steps, each * setup.size)
    if "evo_steps" in setup.defaults:
        evo_steps = min(evo_steps, -(-steps // (setup.size * _GENERATIONS)))
    return {"steps": steps, "evo_steps": evo_steps}


def _store(replay: ReplayStorage, pulls: Mapping[str, Array]) -> None:
    """Each as an episode of one step."""
    rows, count = {k: torch.from_numpy(v) for k, v in pulls.items()}, len(pulls["reward"])
    replay.append(rows | {"done": torch.ones(count)}, np.full(count, -1))


def _merged(
    usual: dict[str, dict[str, object]], own: dict[str, dict[str, object]]
) -> dict[str, dict[str, object]]:
    return own | {"training": usual["training"] | own.get("training", {})}


def _most_experienced(members: Sequence[NeuralBandit]) -> NeuralBandit:
    return max(members, key=lambda member: member.history.count)


def _refuse_unused(setup: Setup) -> None:
    training = setup.manifest["training"]
    unused = {
        "dataset": setup.dataset is not None,
        "training.learning_delay": training["learning_delay"],
    }
    if isinstance(setup.task, TableTask | LogTask):
        unused |= {f"training.{name}": training.get(name) for name in ("eval_steps", "eval_loop")}
    for name, value in unused.items():
        if value:
            raise UsageError(f"{name} has no meaning for a bandit on this task.")
    if isinstance(setup.task, LogTask) and setup.share < 1:
        raise UsageError("A bandit learns from a log in one process. Leave workers and ray out.")
