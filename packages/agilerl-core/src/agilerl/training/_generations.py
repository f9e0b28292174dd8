"""The generation loop without a run folder, for agents that the caller has built."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agilerl._errors import UsageError
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugins._registry import registry
from agilerl.protocols import Population, Reporter
from agilerl.report._console import ConsoleReporter
from agilerl.report._guard import Guarded
from agilerl.training._loop import Loop, Plan


def run_generations(
    population: Population,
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
    settings: Mapping[str, Any] | None = None,
    wandb: Mapping[str, Any] | None = None,
    verbose: bool = True,
    after: Callable[[], None] | None = None,
) -> list[list[float]]:
    """Train until the population has taken `steps`, and return each generation's fitness.

    `evolves` is asked between generations, and with `evolve_first` also before the first if the
    members have trained. `after` is called when each has been scored. `wandb` holds the options of
    that reporter, which also gets `task` and `settings`.
    """
    refuse_other_size(tournament, population.members)
    threads = population.resolved()["training"]["threads"]
    plan = Plan(steps, generation_steps, episodes, target, target is not None, threads)

    def evolve(members: list[Any], generation: int) -> list[Any]:
        if evolves and not evolves():
            return members
        members = tournament.select(members)[1] if tournament else members
        return mutation.mutation(members) if mutation else members

    if (
        steps
        and evolve_first
        and all(member.steps[-1] and member.fitness for member in population.members)
    ):
        population.members = evolve(population.members, 0)
    elif steps and mutation and not min(member.steps[-1] for member in population.members):
        population.members = mutation.mutation(population.members, pre_training_mut=True)
    reporters: list[Reporter] = []
    if wandb is not None:
        reporters.append(registry().load("reporter", "wandb")(**wandb))
    if verbose:
        reporters.append(ConsoleReporter())
    loop = Loop(population, evolve, plan, list(map(Guarded, reporters)))
    with loop.running():
        loop.announce(task, settings or {})
        loop.run(after or (lambda: None))
    return loop.fitnesses


def refuse_other_size(tournament: TournamentSelection | None, members: Sequence[Any]) -> None:
    if tournament is not None and tournament.population_size != len(members):
        raise UsageError(
            f"The tournament's population_size is {tournament.population_size}, but "
            f"`pop` has {len(members)} members."
        )
