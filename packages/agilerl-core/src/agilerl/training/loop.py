"""The one generation loop. It knows only the protocols."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from agilerl.envs.randomness import own_randomness
from agilerl.errors import RunError, UsageError, integer, number
from agilerl.hpo.evolution import Evolution
from agilerl.hpo.mutations import count_parameters
from agilerl.protocols import (
    Algorithm,
    Capabilities,
    FollowsBudget,
    Metrics,
    Ranking,
    Reporter,
    Share,
    State,
    Trainable,
    UnequalShares,
    average,
    parts_of,
)
from agilerl.redaction import without_secret_text, without_secrets
from agilerl.runs.history import History
from agilerl.runs.journal import ANNEALED, Totals, jsonable
from agilerl.training.champion import LEAST_CHALLENGE, Champion, challenge, confirm, succeed
from agilerl.training.clock import Clock
from agilerl.training.ranking import Referee, Scores, lead_of

_log = logging.getLogger("agilerl")
_COSTLY_EVALUATION, _CHALLENGE_INTERVAL = 0.25, 4
"""Above this ratio of evaluation to training steps, a run with a target challenges less often."""
_WARNING_RATIO, _WARNING_STEPS = 8, 10_000
"""Evaluation that exceeds both is worth a warning."""
_PLAYOFF = 300
"""The episodes for which there must be time, if a champion is to be assembled from parts."""


@dataclass(frozen=True)
class Plan:
    steps: int
    """Training steps, summed over the population."""
    generation_steps: int
    """The same for one generation of full size. A smaller one is shorter in proportion, unless
    the strategy starts alone.
    """
    episodes: int | None
    """For ranking each member. None is as many as the ranking budget pays for."""
    target: float | None
    keep_champion: bool
    threads: int
    seed: Sequence[int] | None = None
    """Of the global generators while the loop plays and trains. None leaves them to the caller."""
    places: int | None = None
    """The most members in a generation. None is as many as the first has."""
    most_steps: int | None = None
    """Against the clock, `steps` is an estimate that keeps changing, and this is any limit."""
    starts_trained: bool = False
    """Whether the first member, as it begins, is the champion to beat."""
    score_episodes: int = 100


def train_members(
    population: Trainable, steps: int, shares: Sequence[Share] | None
) -> Sequence[Metrics]:
    """Unequal shares take effect or are refused."""
    if shares is None:
        return population.train(steps)
    if not isinstance(population, UnequalShares):
        raise UsageError(
            f"The strategy gave unequal shares, but {type(population).__name__} trains all its "
            "members alike. Give every proposal the same share."
        )
    return population.train_shares(steps, shares)


@dataclass
class Loop:
    population: Trainable
    evolution: Evolution
    plan: Plan
    reporters: Sequence[Reporter] = ()
    task_measure: str = ""
    history: History = field(default_factory=History)
    generation: int = 0
    seconds: float = 0.0
    champion: Champion | None = None
    refutations: int = 0
    """How often a final score has shown that the target was not met after all."""
    fitnesses: list[list[float]] = field(default_factory=list)
    """A row for each generation that this object has run."""

    def __post_init__(self) -> None:
        self._full_size = self.plan.places or len(self.population.members)
        self._referee = Referee(self.population, self.plan.episodes, self.plan.steps)
        self._start = self.population.members[0].clone() if self.plan.starts_trained else None
        self._had_ended, self._episode_seconds = False, 0.0  # as a checkpoint has them
        self._timings = 0.0, 0.0  # the latest generation's training and ranking

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities.of(self.population)

    @property
    def measure(self) -> str:
        """What a score is, in words, unless it is simply a return."""
        return self.capabilities.measure or self.task_measure

    @property
    def solved(self) -> bool:
        return self.champion is not None and self.champion.meets(self.plan.target)

    @property
    def _generation_steps(self) -> int:
        if self.evolution.starts_alone:
            return self.plan.generation_steps
        return self.plan.generation_steps * len(self.population.members) // self._full_size

    @property
    def _saves_episodes(self) -> bool:
        """Whether nothing but the strategy needs scores as the run goes on."""
        can, plan = self.capabilities, self.plan
        exceptions = can.fixed_episodes, can.drifting_scores, can.steps_are_updates, plan.episodes
        return plan.target is None and not any(exceptions)

    def run_against(self, seconds: float, start_up: float) -> None:
        """Keep to a budget of time, of which this process has taken `start_up` so far."""
        steps = self.population.steps
        each = self.seconds / steps if steps else seconds / self.plan.steps
        self.seconds += start_up
        if steps:  # it goes on if its last generation is still to come, or if there is more time
            planned = steps if self._had_ended else steps + 1
            self.plan = replace(self.plan, steps=min(planned, self.plan.most_steps or planned))
            self._referee.planned_steps = self.plan.steps
        self._referee.clock = Clock(
            seconds, self.seconds, each, self._episode_seconds, self.plan.score_episodes
        )

    def _replan(self, cost: float = 1) -> None:
        """Fit the steps to the time that is left. Each member gets at least one more."""
        if (clock := self._referee.clock) is None:
            return
        left = max(clock.steps_left(self._generation_steps, cost), self._full_size)
        steps = self.population.steps + left
        self.plan = replace(self.plan, steps=min(steps, self.plan.most_steps or steps))
        self._referee.planned_steps = self.plan.steps
        self.evolution.replan(self.plan.steps)

    def _has_budget(self) -> bool:
        steps, plan, clock = self.population.steps, self.plan, self._referee.clock
        if steps < plan.steps:
            return True
        return bool(clock and steps < (plan.most_steps or math.inf) and clock.has_time_to_go_on())

    def verdict(self) -> str:
        return self.evolution.verdict(self.history, self._full_size)

    def run(self, checkpoint: Callable[[], None]) -> None:
        """Run generations until the steps are spent or the champion meets the target."""
        started = time.perf_counter() - self.seconds
        if self._start and not self.generation:
            with self.seeded(*b"start"):
                self._crown(self._start, self._referee.opening(self._start))
        # Held-out data never change, so stopping again and again to score on them would overfit.
        to_the_end = self.refutations and self.capabilities.fixed_episodes
        while self._has_budget() and (to_the_end or not self.solved):
            steps, began = self.population.steps, time.perf_counter()
            with self.seeded(self.generation):
                members = self._run_generation()
            self.seconds = time.perf_counter() - started
            self.history.add(self.report("generation", self._describe(members)))
            checkpoint()
            if clock := self._referee.clock:
                steps = max(self.population.steps - steps, 1)
                clock.note_generation(steps, *self._timings, time.perf_counter() - began)

    def _crown(self, start: Algorithm, scores: list[float]) -> None:
        if all(map(math.isfinite, scores)):
            self.champion = Champion(start.clone(), scores, 0, provisional=True)
            self.champion.agent.fitness.append(average(scores))

    def _race_the_start(self) -> None:
        """A line of champions, each about as good as the last, may have drifted far below it."""
        start, champion, referee = self._start, self.champion, self._referee
        if start and champion and champion.generation and not self.solved:
            steps = max(1, int(self.plan.score_episodes * referee.episode_steps))
            before, after = referee.race([start, champion.agent], "confirm", 0, steps)
            if (lead := lead_of(after, before)) and lead.mean < 0:
                self._crown(start, before)

    def _assemble_champion(self) -> None:
        assemble, champion = self.capabilities.assemble, self.champion
        if assemble and champion and not self.solved and self._referee.has_time_for(_PLAYOFF):
            if (agent := assemble(champion.agent, self._referee.episode_steps)) is champion.agent:
                return
            self.champion = confirm(
                agent,
                self.population,
                self.plan.target,
                self.generation,
                self._referee.has_time_for,
            )

    def run_and_score(self, checkpoint: Callable[[], None], episodes: int) -> list[float]:
        """The champion's final scores. While they fall short of a target, training goes on."""
        plan, clock = self.plan, self._referee.clock
        if clock and not self._has_budget():
            clock.allow_scoring()
        while True:
            self.run(checkpoint)
            if (champion := self.champion) is None:
                raise RunError("Every would-be champion got NaN or infinite rewards.")
            started, key = time.perf_counter(), [self.refutations] if self.refutations else []
            with self.seeded(*b"score", *key):
                fixed = self.capabilities.fixed_episodes
                scores = self._referee.final(champion.agent, episodes, key, fixed)
            if not all(map(math.isfinite, scores)):
                raise RunError("The champion's final episodes got NaN or infinite rewards.")
            self.seconds += time.perf_counter() - started
            if not self.solved or plan.target is None or average(scores) >= plan.target:
                return scores
            champion.refuted, self.refutations = plan.target, self.refutations + 1
            if not self._has_budget():
                return scores
            _log.info("The final score, %.4g, is short of the target.", average(scores))
            if not self.capabilities.fixed_episodes:
                champion.add(scores)

    def _run_generation(self) -> list[dict[str, object]]:
        """Returns each member's entry in the journal."""
        population, size = self.population, len(self.population.members)
        self._replan()
        proposed = self.evolution.next_generation(
            self.history, population.members, self.generation, self._full_size
        )
        population.members = proposed.members
        self.generation += 1
        if len(proposed.members) > size and self.capabilities.pools_experience:
            self._replan(cost=len(proposed.members) / size)
        began = time.perf_counter()
        metrics = self._train(proposed.shares)
        trained = time.perf_counter()
        ranking = proposed.ranking
        if ranking == "optional" and not self._saves_episodes:
            ranking = "usual"
        scores = self._rank(ranking)
        if self.plan.keep_champion and any(scores):
            is_rushed = not self._referee.has_time_for(LEAST_CHALLENGE)
            is_rushed &= not self.capabilities.fixed_episodes
            self._update_champion(
                scores, is_rushed or (self._saves_episodes and ranking != "usual")
            )
            if population.steps >= self.plan.steps and not self.capabilities.fixed_episodes:
                self._race_the_start()
                self._assemble_champion()
        self._timings = trained - began, time.perf_counter() - trained
        if population.evaluation_steps > max(_WARNING_RATIO * population.steps, _WARNING_STEPS):
            _log.warning(
                "Evaluation takes most of this run's steps, since its episodes are long. Raise "
                "training.evo_steps, or shorten them with training.eval_steps."
            )

        entries = list(map(_describe_member, population.members, metrics))
        for i, entry in enumerate(entries):
            if proposed.shares:
                entry["share"] = asdict(proposed.shares[i])
            if not any(scores):
                entry["evaluated"] = False
            elif ranking == "race" and i and (lead := lead_of(scores[i], scores[0])):
                entry["lead"] = asdict(lead)
        return entries

    def _train(self, shares: Sequence[Share] | None) -> list[Metrics]:
        population, plan = self.population, self.plan
        steps = min(self._generation_steps, plan.steps - population.steps)
        annealing = self._annealing()
        progress = (population.steps + steps / 2) / plan.steps
        if (clock := self._referee.clock) and plan.steps != plan.most_steps:
            progress = clock.progress(steps / 2)
        for member in annealing.values():
            member.progress = progress
        metrics = list(train_members(population, steps, shares))
        for i, member in annealing.items():
            metrics[i] = {**metrics[i], **{ANNEALED + k: v for k, v in member.annealed().items()}}
            member.progress = 0  # for whoever trains a saved member further
        return metrics

    def _annealing(self) -> dict[int, FollowsBudget]:
        members = enumerate(self.population.members)
        return {i: m for i, m in members if isinstance(m, FollowsBudget) and m.annealed()}

    def _update_champion(self, scores: Scores, provisional: bool) -> None:
        population, plan, fitness = self.population, self.plan, self.fitnesses[-1]
        last = population.steps >= plan.steps
        if provisional:
            best = fitness.index(max(fitness))
            heir = Champion(
                population.members[best], scores[best], self.generation, provisional=True
            )
            self.champion = succeed(self.champion, heir, self._referee if last else None)
            return
        target_only, last = self._challenge_only_for_target(), last and bool(self._annealing())
        self.champion = challenge(
            self.champion,
            population,
            fitness,
            plan.target,
            self.generation,
            target_only=target_only,
            last=last,
            has_time_for=self._referee.has_time_for,
        )

    def seeded(self, *key: int) -> contextlib.AbstractContextManager[None]:
        seed = self.plan.seed
        return contextlib.nullcontext() if seed is None else own_randomness([*seed, *key])

    def _challenge_only_for_target(self) -> bool:
        """Whether keeping the champion up to date would only delay a run that has a target."""
        population, plan = self.population, self.plan
        costly = population.evaluation_steps > _COSTLY_EVALUATION * population.steps
        due = self.generation % _CHALLENGE_INTERVAL == 0 or population.steps >= plan.steps
        return plan.target is not None and costly and not due

    def _rank(self, ranking: Ranking) -> Scores:
        """Append each member's fitness. One that has diverged gets minus infinity, unplayed."""
        members = self.population.members
        healthy = [i for i, member in enumerate(members) if member.is_finite()]
        played = self._play([members[i] for i in healthy], ranking) if healthy else []
        scores: Scores = [[] for _ in members]
        fitness = [-math.inf] * len(members)
        for place, i in enumerate(healthy):
            if played is None:
                fitness[i] = members[i].fitness[-1]
            elif all(map(math.isfinite, played[place])):
                scores[i], fitness[i] = played[place], average(played[place])
        if max(fitness) == -math.inf:
            every = f"In generation {self.generation} every member"
            if healthy:
                raise RunError(f"{every} got NaN or infinite rewards. Check the environment.")
            raise UsageError(f"{every} diverged. Lower the learning rate.")
        for member, value in zip(members, fitness, strict=True):
            member.fitness.append(value)
        self.fitnesses.append(fitness)
        return scores

    def _play(self, agents: Sequence[Algorithm], ranking: Ranking) -> Scores | None:
        referee, generation, steps = self._referee, self.generation, self._generation_steps
        can = self.capabilities
        can_wait = ranking != "race" and self.population.steps < self.plan.steps
        if can.is_mid_episode and can_wait and all(agent.fitness for agent in agents):
            return None
        if ranking == "optional":
            return referee.optional(agents, generation, steps)
        if ranking == "race" and not (can.fixed_episodes or can.drifting_scores):
            return referee.race(
                agents, "select", generation, None if self._saves_episodes else steps
            )
        alone = self._full_size == 1 or (self.evolution.starts_alone and len(agents) == 1)
        return referee.usual(agents, generation, steps, alone)

    def report(self, event: str, fields: Mapping[str, object]) -> Any:
        """Give the reporters a row of the journal, as JSON without secrets, and return it."""
        row = without_secret_text(jsonable({"event": event, **fields}))
        for reporter in self.reporters:
            reporter.record(row)
        return row

    def announce(self, task: str, settings: Mapping[str, object], out: str | None = None) -> None:
        members = self.population.members
        fields = {
            "algorithm": members[0].algo,
            "task": task,
            "population": self._full_size,
            **({"measure": self.measure} if self.measure else {}),
            **({"out": out} if out else {}),
            "budget": self.plan.steps,
            "searched": list(members[0].search_space()),
            "settings": without_secrets(jsonable(settings)),
        }
        self.report("start", fields)

    def totals(self) -> Totals:
        totals = Totals(
            steps=self.population.steps,
            evaluation_steps=self.population.evaluation_steps,
            updates=self.population.updates,
            seconds=round(self.seconds, 3),
        )
        if faults := self.capabilities.faults:
            totals["faults"] = faults
        return totals

    def _describe(self, members: Sequence[Mapping[str, object]]) -> dict[str, object]:
        champion = self.champion and {
            "index": self.champion.agent.index,
            "generation": self.champion.generation,
            "score": self.champion.mean,
            "episodes": len(self.champion.scores),
        }
        totals = self.totals()
        return {"generation": self.generation, **totals, "champion": champion, "members": members}

    def state_dict(self) -> State:
        population = self.population.state_dict()  # first, since it may update the members
        champion = self.champion and {
            **vars(self.champion),
            "agent": self.champion.agent.state_dict(),
        }
        return {
            "generation": self.generation,
            "seconds": self.seconds,
            "champion": champion,
            "places": self._full_size,
            "refutations": self.refutations,
            **self._clock_state(),
            "episode_steps": self._referee.episode_steps,
            "evolution": self.evolution.state.save(),
            "members": [member.state_dict() for member in self.population.members],
            "population": population,
        }

    def _clock_state(self) -> State:
        if (clock := self._referee.clock) is None:
            return {}
        ended = self.population.steps >= self.plan.steps
        return {"ended": ended, "episode_seconds": clock.episode_seconds}

    def load_state_dict(self, state: State) -> None:
        def restore(saved: State) -> Algorithm:
            member = self.population.members[0].clone()
            member.load_state_dict(saved)
            return member

        self.generation = integer("The saved generation", state["generation"], low=0)
        self.seconds = number("The saved time", state["seconds"])
        self.refutations = integer("A saved count", state.get("refutations", 0), low=0)
        self._referee.episode_steps = number("A saved length", state.get("episode_steps", 0), 0)
        if (size := state.get("places", len(state["members"]))) != self._full_size:
            raise UsageError(f"This run has {size} members, and keeps that number.")
        if saved := state["champion"]:
            integer("The champion's generation", saved["generation"], low=0)
            self.champion = Champion(**{**saved, "agent": restore(saved["agent"])})
        self.evolution.state.restore(state.get("evolution", {}))
        self.population.members = list(map(restore, state["members"]))
        self.population.load_state_dict(state["population"])
        self._had_ended = state.get("ended", True)
        self._episode_seconds = number("A saved time", state.get("episode_seconds", 0), 0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Fix torch's thread count, log each warning once, and close the reporters afterwards."""
        logged: set[str] = set()

        def once(record: logging.LogRecord) -> bool:
            repeated = record.levelno >= logging.WARNING and record.getMessage() in logged
            logged.add(record.getMessage())
            return not repeated

        with contextlib.ExitStack() as undo:
            for reporter in self.reporters:
                undo.callback(reporter.close)
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            cudnn = torch.backends.cudnn  # or a resumed run's convolutions could round otherwise
            undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = True
            undo.callback(_log.removeFilter, once)
            torch.set_num_threads(self.plan.threads)
            _log.addFilter(once)
            yield


def _describe_member(member: Algorithm, metrics: Metrics) -> dict[str, object]:
    networks = member.networks()
    return {
        "index": member.index,
        **member.lineage,
        "mut": member.mut,
        "fitness": member.fitness[-1],
        **({"parts": parts} if (parts := parts_of(member.fitness[-1])) else {}),
        "metrics": metrics,
        "hyperparameters": member.hyperparameters(),
        "parameters": count_parameters(member),
        "architecture": {
            name: {path: list(p.shape) for path, p in net.named_parameters() if p.ndim > 1}
            for name, net in networks.items()
        },
    }
