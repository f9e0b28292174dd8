"""What the `train_*` functions share: their checks, files and reporters around the one loop."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any, Generic, Self, TypeVar

import numpy as np

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.compat.custom import is_custom
from agilerl.compat.evolution import Mutations, TournamentSelection
from agilerl.compat.member_files import MemberFiles
from agilerl.distributed import Ranks
from agilerl.errors import UsageError, integer, number
from agilerl.hpo.evolution import Evolution
from agilerl.plugins.registry import registry
from agilerl.plugins.translation import translate
from agilerl.protocols import Algorithm, GenerationRecord, Proposal, Reporter, Trainable
from agilerl.report.console import ConsoleReporter
from agilerl.report.guard import Guarded
from agilerl.runs.history import History
from agilerl.storage import PathLike
from agilerl.training.loop import Loop, Plan
from agilerl.training.parallel import DataParallel, sync_members

_Agent = TypeVar("_Agent", bound=RLAlgorithm)


def run_generations(
    population: Trainable,
    task: str,
    *,
    steps: int,
    generation_steps: int,
    episodes: int,
    tournament: TournamentSelection | None = None,
    mutation: Mutations | None = None,
    evolves: Callable[[], bool] | None = None,
    evolve_first: bool = False,
    target: float | None = None,
    settings: Mapping[str, object] | None = None,
    wandb: Mapping[str, object] | None = None,
    verbose: bool = True,
    after: Callable[[], None] | None = None,
) -> list[list[float]]:
    """Train until the population has taken `steps`, and return each generation's fitness.

    `evolves` is asked between generations, and with `evolve_first` also before the first if the
    members have trained. `after` is called when each has been scored. `wandb` holds the options of
    that reporter, which also gets `task` and `settings`.
    """
    _refuse_other_size(tournament, len(population.members))
    threads = population.resolved()["training"]["threads"]
    plan = Plan(steps, generation_steps, episodes, target, target is not None, threads)

    strategy, members = _SelectThenMutate(tournament, mutation, evolves), population.members
    if steps and evolve_first and all(member.steps[-1] and member.fitness for member in members):
        population.members = strategy.next_members(members)
    elif steps and mutation and not min(member.steps[-1] for member in members):
        population.members = mutation.mutation(members, pre_training_mut=True)
    reporters: list[Reporter] = []
    if wandb is not None:
        reporters.append(registry().load("reporter", "wandb")(**wandb))
    if verbose:
        reporters.append(ConsoleReporter())
    guarded = list(map(Guarded, reporters))
    # The strategy reads no history, which would otherwise grow in memory with each generation.
    loop = Loop(population, Evolution(strategy), plan, guarded, history=History(read_new=list))
    with loop.running():
        loop.announce(task, settings or {})
        loop.run(after or (lambda: None))
    return loop.fitnesses


@dataclass
class _SelectThenMutate:
    """AgileRL's two objects as a strategy. They draw from generators of their own."""

    tournament: TournamentSelection | None
    mutation: Mutations | None
    is_due: Callable[[], bool] | None

    def next_members(self, members: Sequence[Algorithm]) -> list[Algorithm]:
        if self.is_due and not self.is_due():
            return list(members)
        winners = self.tournament.select(members)[1] if self.tournament else list(members)
        return self.mutation.mutation(winners) if self.mutation else winners

    def propose(
        self,
        history: Sequence[GenerationRecord],
        members: Sequence[Algorithm],
        rng: np.random.Generator,
    ) -> list[Proposal]:
        return [Proposal(agent=member) for member in self.next_members(members)]


def _refuse_other_size(tournament: TournamentSelection | None, size: int) -> None:
    if tournament is not None and tournament.population_size != size:
        raise UsageError(
            f"The tournament's population_size is {tournament.population_size}, but "
            f"`pop` has {size} members."
        )


@dataclass
class ClassicCall(Generic[_Agent]):
    """The arguments that every `train_*` function takes."""

    env: object
    env_name: str
    algo: str
    pop: Sequence[_Agent]
    INIT_HP: Mapping[str, object] | None
    MUT_P: Mapping[str, object] | None
    swap_channels: bool
    max_steps: int
    evo_steps: int
    eval_steps: int | None
    eval_loop: int
    target: float | None
    tournament: TournamentSelection | None
    mutation: Mutations | None
    checkpoint: int | None
    checkpoint_path: PathLike | None
    overwrite_checkpoints: bool
    save_elite: bool
    elite_path: PathLike | None
    wb: bool
    verbose: bool
    accelerator: object
    wandb_api_key: str | None
    wandb_kwargs: Mapping[str, object] | None
    engine: str

    @classmethod
    def of(cls, arguments: Mapping[str, Any], kind: type, description: str) -> Self:
        """A checked call from a mapping of its arguments, such as a function's `locals()`."""
        call = cls(**{field.name: arguments[field.name] for field in fields(cls)})
        call.check(kind, description)
        return call

    def check(self, kind: type, description: str) -> None:
        """The members must be of this `kind`. Warnings point at the caller of `train_*`."""
        fits = all(kind in type(member).__mro__ for member in self.pop)
        if not len(self.pop) or not fits:
            raise UsageError(f"`pop` must be a list of one or more {description} agents.")
        _refuse_other_size(self.tournament, len(self.pop))
        overrides = () if is_custom(self.pop[0]) else _ignored_overrides(type(self.pop[0]))
        self._files.warn_of_unused_paths(stacklevel=4)
        for message in overrides:
            warnings.warn(message, stacklevel=4)
        for name in ("max_steps", "evo_steps", "eval_loop", "eval_steps", "checkpoint"):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name)))
        self.target = None if self.target is None else number("target", self.target)

    @property
    def _files(self) -> MemberFiles:
        return MemberFiles(
            f"{self.env_name}-{self.algo}",
            self.checkpoint,
            self.checkpoint_path,
            self.overwrite_checkpoints,
            self.save_elite,
            self.elite_path,
        )

    def run(
        self, make: Callable[..., Trainable], episodes: int = 1
    ) -> tuple[list[_Agent], list[list[float]]]:
        """`make(members, seed=, planned_steps=, eval_steps=, engine=)` builds the population.

        A member is scored on `eval_loop` times this many `episodes`.
        """
        pop = self.pop
        ranks = Ranks(self.accelerator or pop[0].accelerator)
        if is_custom(pop[0]):
            translate(type(pop[0]), "__init__", {"accelerator": ranks.accelerator})
        for member in pop if ranks.accelerator else ():
            member.join(ranks)
        sync_members(pop)
        taken = min(member.steps[-1] for member in pop)
        steps = max(0, self.max_steps - taken) * len(pop)
        if not steps:
            warnings.warn(
                f"The members have already taken max_steps={self.max_steps}.", stacklevel=4
            )
        options = {"planned_steps": steps, "eval_steps": self.eval_steps, "engine": self.engine}
        seed = ranks.on_main(lambda: int(pop[0].rng.integers(2**31)))
        population = make(pop, seed=seed, **options)
        if ranks.count > 1:
            population = DataParallel(population, ranks)
        wandb = {"api_key": self.wandb_api_key, **(self.wandb_kwargs or {})}
        fitnesses = run_generations(
            population,
            self.env_name,
            steps=steps,
            generation_steps=self.evo_steps * len(pop),
            episodes=self.eval_loop * episodes,
            tournament=self.tournament,
            mutation=self.mutation,
            target=self.target,
            settings={**(self.INIT_HP or {}), **(self.MUT_P or {})},
            wandb=wandb if self.wb and ranks.is_main else None,
            verbose=self.verbose and ranks.is_main,
            after=lambda: ranks.on_main(lambda: self._files.save(population.members)),
        )
        return population.members, fitnesses


def _ignored_overrides(algorithm: type) -> Iterator[str]:
    """A user's subclass may override a method that only hand-written loops call."""
    installed = {entry.target for _, entry in registry().entries("algorithm")}
    subclasses = list(
        takewhile(lambda c: f"{c.__module__}:{c.__name__}" not in installed, algorithm.__mro__)
    )
    for method, hook in (("learn", "phases"), ("get_action", "explore"), ("test", "choose")):
        owner = next((c for c in subclasses if {method, hook} & set(vars(c))), None)
        if owner and hook not in vars(owner) and not owner.__module__.startswith("agilerl."):
            yield f"The loop does not call {owner.__name__}.{method}. Override `{hook}` instead."
