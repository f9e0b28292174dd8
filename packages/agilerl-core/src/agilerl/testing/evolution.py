"""The checks of a mutation and of a strategy."""

import itertools
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, GenerationRecord, MutationSettings, Proposal, State
from agilerl.runs.journal import GenerationRow
from agilerl.testing.checks import require_intact
from agilerl.testing.harness import difference, require, train_keywords, trained
from agilerl.testing.resumes import require_exact_resume
from agilerl.testing.seeds import recording, require_no_draws, require_repeats
from agilerl.testing.snapshots import ProcessState

_TRIALS = 6
_BRIEF = {"training.evo_steps": 24, "training.eval_episodes": 2, "training.score_episodes": 2}


def check_mutation(mutation: str, algorithm: str = "DQN", **options: object) -> None:
    """A registered mutation repeats from its `rng` and records what it does.

    The agent then still learns, saves and loads, and a run with it resumes exactly.
    """
    mutate = registry().load("mutation", mutation)
    keywords = train_keywords(algorithm, options, population=1)
    process = ProcessState([mutate])

    def mutated(agent: Algorithm, seed: int) -> State:
        before = agent.state_dict()
        record = mutate(agent, np.random.default_rng(seed), MutationSettings())
        try:
            json.dumps({**(record or {})}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise AssertionError(f"Its record must be a mapping of JSON values: {error}") from None
        if record is None:
            unchanged = difference(before, agent.state_dict()) is None
            require(
                unchanged, "It changes the agent, but returns None, which says that it did not."
            )
        return {"record": record, "agent": agent.state_dict()}

    def on_clones() -> list[State]:
        process.reset()
        return [mutated(population.members[0].clone(), seed) for seed in range(_TRIALS)]

    with trained(algorithm, keywords) as population:
        require_repeats(on_clones, mutation, "Draw from the `rng` that it is given.")
        mutated(population.members[0], 0)
        require_intact(population, keywords, f"After {mutation}")
    process.reset()
    keywords = train_keywords(algorithm, options, _BRIEF, population=2)
    require_exact_resume(algorithm, keywords | {"selection": Always(mutation)}, [mutate], 4)


@dataclass(frozen=True)
class Always:
    """A strategy that gives every member this mutation in every generation."""

    mutation: str

    def propose(
        self,
        history: Sequence[GenerationRecord],
        members: Sequence[Algorithm],
        rng: np.random.Generator,
    ) -> list[Proposal]:
        return [Proposal(position, mutation=self.mutation) for position in range(len(members))]


def check_strategy(selection: str, algorithm: str = "PPO", **options: object) -> None:
    """A registered strategy or selection rule repeats from its `rng`, and resumes exactly.

    It does not prefer the members with less fitness.
    """
    if algorithm == "PPO":  # with these actions, no two members have the same fitness
        quick = {"action_space": spaces.Box(1, 5, (2,)), "hyperparameters": {"update_epochs": 1}}
        options = quick | options
    keywords = train_keywords(algorithm, options, _BRIEF, population=4, selection=selection)
    kind = registry().load("selection", selection)
    with recording(kind, "initialize", "propose", "parents") as calls:
        try:
            journal = require_exact_resume(algorithm, keywords, generations=6).journal
        finally:  # it is the better explanation of any other failure
            for call in calls:
                require_no_draws(call)
    gains = [gain for rows in itertools.pairwise(journal) if abs(gain := _gain(*rows)) > 1e-9]
    require(
        len(gains) < 3 or max(gains) > 0,
        "It prefers the worse members: each generation's parents had less fitness than the mean. "
        "A higher fitness is better.",
    )


def _gain(earlier: GenerationRow, later: GenerationRow) -> float:
    """By how much the parents that were chosen are fitter than their generation."""
    fitness = {m["index"]: m["fitness"] for m in earlier["members"] if m["fitness"] is not None}
    chosen = [fitness[m["parent"]] for m in later["members"] if m["parent"] in fitness]
    return statistics.fmean(chosen) - statistics.fmean(fitness.values()) if chosen else 0
