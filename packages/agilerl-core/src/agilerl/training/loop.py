"""The one generation loop. It knows only the protocols."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from agilerl.envs.randomness import own_randomness
from agilerl.errors import RunError, UsageError, integer, number
from agilerl.hpo.evolution import Evolution
from agilerl.protocols import Algorithm, Population, Reporter, State, average, parts_of
from agilerl.redaction import without_secret_text, without_secrets
from agilerl.runs.journal import jsonable
from agilerl.training.champion import Champion, challenge

_log = logging.getLogger("agilerl")
_RANKING_SHARE, _MOST_EPISODES = 0.25, 16
_DEAR_SHARE, _CHAMPION_EVERY = 0.25, 4
_DEAR_FACTOR, _DEAR_STEPS = 8, 10_000


@dataclass(frozen=True)
class Plan:
    steps: int
    """Training steps, summed over the population."""
    generation_steps: int
    """The same for a generation of the first one's size. A smaller one is shorter in proportion."""
    episodes: int | None
    """For each member in each generation. None is as many as a share of its steps pays for."""
    target: float | None
    keep_champion: bool
    threads: int
    seed: Sequence[int] | None = None
    """Of the global generators while the loop plays and trains. None leaves them to the caller."""


@dataclass
class Loop:
    population: Population
    evolve: Callable[[list[Any], int], list[Any]]
    plan: Plan
    reporters: Sequence[Reporter] = ()
    task_measure: str = ""
    generation: int = 0
    seconds: float = 0.0
    champion: Champion | None = None
    refutations: int = 0
    """How often a final score has shown that the target was not met after all."""
    fitnesses: list[list[float]] = field(default_factory=list)
    """A row for each generation that this object has run."""

    def __post_init__(self) -> None:
        self._places = len(self.population.members)

    @property
    def _generation_steps(self) -> int:
        return self.plan.generation_steps * len(self.population.members) // self._places

    @property
    def measure(self) -> str:
        """What a score is, in words, unless it is simply a return."""
        return getattr(self.population, "measure", "") or self.task_measure

    @property
    def solved(self) -> bool:
        return self.champion is not None and self.champion.meets(self.plan.target)

    def run(self, checkpoint: Callable[[], None]) -> None:
        population, plan = self.population, self.plan
        started = time.perf_counter() - self.seconds
        # Held-out data are the same at every look, so they get one before the end at most.
        patient = self.refutations and getattr(population, "fixed_episodes", False)
        while population.steps < plan.steps and (patient or not self.solved):
            with self.seeded(self.generation):
                metrics = self._run_generation()
            self.seconds = time.perf_counter() - started
            self.report("generation", self._describe(metrics))
            checkpoint()

    def run_and_score(self, checkpoint: Callable[[], None], episodes: int) -> list[float]:
        """The champion's final scores. While they fall short of a target, training goes on."""
        population, plan = self.population, self.plan
        while True:
            self.run(checkpoint)
            if (champion := self.champion) is None:
                raise RunError("Every would-be champion got NaN or infinite rewards.")
            started, key = time.perf_counter(), [self.refutations] * bool(self.refutations)
            with self.seeded(*b"score", *key):
                (scores,) = population.evaluate([champion.agent], episodes, "score", key)
            if not all(map(math.isfinite, scores)):
                raise RunError("The champion's final episodes got NaN or infinite rewards.")
            self.seconds += time.perf_counter() - started
            if not self.solved or plan.target is None or average(scores) >= plan.target:
                return scores
            champion.refuted, self.refutations = plan.target, self.refutations + 1
            if population.steps >= plan.steps:
                return scores
            _log.info("The final score, %.4g, is short of the target.", average(scores))
            if not getattr(population, "fixed_episodes", False):
                champion.add(scores)

    def _run_generation(self) -> list[dict[str, Any]]:
        population, plan = self.population, self.plan
        if self.generation:
            population.members = self.evolve(population.members, self.generation)
        self.generation += 1
        metrics = population.train(min(self._generation_steps, plan.steps - population.steps))
        fitness = self._evaluate()
        if plan.keep_champion:
            self.champion = challenge(
                self.champion, population, fitness, plan.target, self.generation, self._thrifty()
            )
        if population.evaluation_steps > max(_DEAR_FACTOR * population.steps, _DEAR_STEPS):
            _log.warning(
                "Evaluation takes most of this run's steps, since its episodes are long. Raise "
                "training.evo_steps, or shorten them with training.eval_steps."
            )
        return metrics

    def seeded(self, *key: int) -> contextlib.AbstractContextManager[None]:
        seed = self.plan.seed
        return contextlib.nullcontext() if seed is None else own_randomness([*seed, *key])

    def _thrifty(self) -> bool:
        """Whether keeping the champion up to date would only delay a run that has a target."""
        population, plan = self.population, self.plan
        dear = population.evaluation_steps > _DEAR_SHARE * population.steps
        due = self.generation % _CHAMPION_EVERY == 0 or population.steps >= plan.steps
        return plan.target is not None and dear and not due

    def _evaluate(self) -> list[float]:
        """A member that has diverged scores minus infinity, without playing."""
        members = self.population.members
        healthy = [i for i, member in enumerate(members) if member.is_finite()]
        fitness = [-math.inf] * len(members)
        scores = self._rank([members[i] for i in healthy]) if healthy else []
        for i, own in zip(healthy, scores, strict=True):
            fitness[i] = average(own) if all(map(math.isfinite, own)) else -math.inf
        if max(fitness) == -math.inf:
            every = f"In generation {self.generation} every member"
            if healthy:
                raise RunError(f"{every} got NaN or infinite rewards. Check the environment.")
            raise UsageError(f"{every} diverged. Lower the learning rate.")
        for member, value in zip(members, fitness, strict=True):
            member.fitness.append(value)
        self.fitnesses.append(fitness)
        return fitness

    def _rank(self, agents: Sequence[Any]) -> list[list[float]]:
        """Unless the plan has a number of episodes, the first shows how many are affordable."""
        population, plan, before = self.population, self.plan, self.population.evaluation_steps
        scores = population.evaluate(agents, plan.episodes or 1, "select", [self.generation])
        cost = max(population.evaluation_steps - before, 1)
        affordable = min(int(_RANKING_SHARE * self._generation_steps / cost), _MOST_EPISODES)
        if plan.episodes or affordable < 2:
            return scores
        more = population.evaluate(agents, affordable - 1, "select", [self.generation, 1])
        return [[*first, *rest] for first, rest in zip(scores, more, strict=True)]

    def report(self, event: str, fields: Mapping[str, Any]) -> None:
        row = without_secret_text(jsonable({"event": event, **fields}))
        for reporter in self.reporters:
            reporter.record(row)

    def announce(self, task: str, settings: Mapping[str, Any], out: str | None = None) -> None:
        members = self.population.members
        fields = {"algorithm": members[0].algo, "task": task, "population": len(members)}
        fields |= {"measure": self.measure} if self.measure else {}
        fields |= {"out": out} if out else {}
        searched = list(members[0].search_space())
        fields |= {"budget": self.plan.steps, "searched": searched}
        self.report("start", fields | {"settings": without_secrets(jsonable(settings))})

    def totals(self) -> dict[str, Any]:
        counts = {k: getattr(self.population, k) for k in ("steps", "evaluation_steps", "updates")}
        return counts | {"seconds": round(self.seconds, 3)}

    def _describe(self, metrics: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        members = list(map(_describe_member, self.population.members, metrics))
        champion = self.champion and {
            "index": self.champion.agent.index,
            "generation": self.champion.generation,
            "score": self.champion.mean,
            "episodes": len(self.champion.scores),
        }
        return {"generation": self.generation, **self.totals(), "champion": champion} | {
            "members": members
        }

    def state_dict(self) -> State:
        population = (
            self.population.state_dict()
        )  # first, since it may bring the members up to date
        champion = self.champion and {
            **vars(self.champion),
            "agent": self.champion.agent.state_dict(),
        }
        return {
            "generation": self.generation,
            "seconds": self.seconds,
            "champion": champion,
            "places": self._places,
            "refutations": self.refutations,
            "evolution": self.evolve.state_dict() if isinstance(self.evolve, Evolution) else {},
            "members": [member.state_dict() for member in self.population.members],
            "population": population,
        }

    def load_state_dict(self, state: State) -> None:
        def revive(saved: State) -> Any:
            member = self.population.members[0].clone()
            member.load_state_dict(saved)
            return member

        self.generation = integer("The saved generation", state["generation"], low=0)
        self.seconds = number("The saved time", state["seconds"])
        self.refutations = integer("A saved count", state.get("refutations", 0), low=0)
        if (places := state.get("places", len(state["members"]))) != self._places:
            raise UsageError(f"This run has {places} members, and keeps that number.")
        if saved := state["champion"]:
            self.champion = Champion(**{**saved, "agent": revive(saved["agent"])})
        if isinstance(self.evolve, Evolution):
            self.evolve.load_state_dict(state.get("evolution", {}))
        self.population.members = list(map(revive, state["members"]))
        self.population.load_state_dict(state["population"])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Fix torch's thread count, say each notice once, and close the reporters afterwards."""
        said: set[str] = set()

        def once(record: logging.LogRecord) -> bool:
            repeated = record.levelno >= logging.WARNING and record.getMessage() in said
            said.add(record.getMessage())
            return not repeated

        with contextlib.ExitStack() as undo:
            for reporter in self.reporters:
                undo.callback(reporter.close)
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.callback(_log.removeFilter, once)
            torch.set_num_threads(self.plan.threads)
            _log.addFilter(once)
            yield


def _describe_member(member: Algorithm, metrics: Mapping[str, Any]) -> dict[str, Any]:
    networks = member.networks()
    return {
        "index": member.index,
        **member.lineage,
        "mut": member.mut,
        "fitness": member.fitness[-1],
        **({"parts": parts} if (parts := parts_of(member.fitness[-1])) else {}),
        "metrics": metrics,
        "hyperparameters": member.hyperparameters(),
        "parameters": sum(p.numel() for net in networks.values() for p in net.parameters()),
        "architecture": {
            name: {path: list(p.shape) for path, p in net.named_parameters() if p.ndim > 1}
            for name, net in networks.items()
        },
    }
