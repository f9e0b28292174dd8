"""From one generation to the next: asks a strategy, and builds the members that it proposes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast, get_args

import numpy as np

from agilerl.errors import UsageError, number, refuse_unknown
from agilerl.hpo.mutations import Mutator, set_hyperparameters
from agilerl.hpo.state import StrategyState
from agilerl.hpo.strategies import History
from agilerl.protocols import (
    DRAW_MUTATION,
    Algorithm,
    Budget,
    Explains,
    Initializer,
    Proposal,
    Ranking,
    Selection,
    Share,
    StartsAlone,
    Strategy,
)

AgentT = TypeVar("AgentT", bound=Algorithm)
_RANKINGS: tuple[Ranking, ...] = get_args(Ranking)


@dataclass(frozen=True)
class Generation(Generic[AgentT]):
    members: list[AgentT]
    shares: list[Share] | None
    """None if they are equal."""
    ranking: Ranking


def evolve(
    members: Sequence[AgentT],
    proposals: Sequence[Proposal],
    mutator: Mutator | None = None,
    rng: np.random.Generator | None = None,
    first_index: int = 0,
) -> list[AgentT]:
    """Build the proposed members from clones, so that `members` stay as they are.

    New indices lie above all those in use, and are at least `first_index`. Without `rng`, each
    mutation draws from its member's generator.
    """
    built = [proposal.agent.index for proposal in proposals if proposal.agent is not None]
    newest = max(first_index - 1, *(member.index for member in members), *built)
    children, continued = [], set[int]()
    for proposal in proposals:
        if proposal.parent is None:
            child = cast(AgentT, proposal.agent)
        elif proposal.parent in continued:
            newest += 1
            child = members[proposal.parent].clone(newest)
        else:
            continued.add(proposal.parent)
            child = members[proposal.parent].clone()
            child.lineage, child.mut = {"parent": child.index, "mutation": None}, None
        children.append(child)
    for child, proposal in zip(children, proposals, strict=True):
        if proposal.mutation is not None:
            (mutator or Mutator()).apply(proposal.mutation, child, rng or child.rng)
        if proposal.hyperparameters:
            set_hyperparameters(child, proposal.hyperparameters)
    return children


class Evolution:
    """Carries out a strategy's proposals. Its draws depend on the seed and the generation alone."""

    def __init__(
        self, strategy: Strategy | Selection, mutator: Mutator | None = None, seed: int = 0
    ) -> None:
        self._strategy = strategy if isinstance(strategy, Strategy) else MutateCopies(strategy)
        self._mutator, self._seed = mutator or Mutator(), seed
        self.state = StrategyState(strategy)
        self.starts_alone = isinstance(strategy, StartsAlone)
        self._start: tuple[Budget, Callable[[int], Algorithm]] | None = None

    def begin(self, budget: Budget, untrained: Callable[[int], Algorithm]) -> None:
        """For a strategy that starts alone."""
        if isinstance(self._strategy, StartsAlone):
            self._start = budget, untrained
            with self.state.setting_up():
                self._strategy.begin(budget, untrained)

    def replan(self, steps: int) -> None:
        if self._start:
            self.begin(replace(self._start[0], steps=steps), self._start[1])

    def initialize(self, members: Sequence[Algorithm], spread: bool = True) -> None:
        """Unless they are `spread` over the ranges, the first members take one mutation each."""
        rng = self._rng(0)
        if isinstance(self._strategy, Initializer):
            self._strategy.initialize(members, rng)
        elif len(members) > 1 and spread:
            self._mutator.spread(members, rng)
        elif len(members) > 1:
            for member in members:
                self._mutator.mutate(member, rng, always=True)

    def next_generation(
        self, history: History, members: Sequence[AgentT], generation: int, max_size: int
    ) -> Generation[AgentT]:
        """The one that follows `generation`. The first is `members` as they are."""
        if not generation:
            return Generation(list(members), None, "optional" if self.starts_alone else "usual")
        rng = self._rng(generation)
        proposals = self._strategy.propose(history, members, rng)
        _check_proposals(proposals, len(members), max_size)
        shares = _normalized([proposal.share for proposal in proposals])
        # The members that a smaller generation has dropped may have had the highest indices.
        first_index = generation * max_size if len(members) < max_size else 0
        ranking = max((proposal.ranking for proposal in proposals), key=_RANKINGS.index)
        children = evolve(members, proposals, self._mutator, rng, first_index)
        return Generation(children, shares, ranking)

    def verdict(self, history: History, places: int) -> str:
        """Whether evolution has helped, in a sentence."""
        if places == 1:
            return "One agent was trained, so nothing evolved."
        if isinstance(self._strategy, Explains):
            return self._strategy.verdict(history)
        return (
            "This run cannot tell whether evolution helped, since no agent with the first "
            "settings and all the steps was trained beside it."
        )

    def _rng(self, generation: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *b"evolve", generation])


def _check_proposals(proposals: Sequence[Proposal], size: int, max_size: int) -> None:
    if not isinstance(proposals, Sequence) or not all(isinstance(p, Proposal) for p in proposals):
        raise UsageError(f"A strategy must return a list of Proposal objects, not {proposals!r}.")
    if any((proposal.parent is None) == (proposal.agent is None) for proposal in proposals):
        raise UsageError("A proposal needs either a parent or an agent.")
    refuse_unknown("ranking", [str(proposal.ranking) for proposal in proposals], _RANKINGS)
    agents = [id(proposal.agent) for proposal in proposals if proposal.agent is not None]
    if len(set(agents)) < len(agents):
        raise UsageError("One agent appears in two proposals. Use `clone` for a copy.")
    parents = [proposal.parent for proposal in proposals if proposal.parent is not None]
    valid = all(isinstance(parent, int | np.integer) and 0 <= parent < size for parent in parents)
    if not valid or not 0 < len(proposals) <= max_size:
        raise UsageError(
            f"The selection rule must name one of the {size} members for each of 1 to "
            f"{max_size} places, but gave {parents}."
        )


def _normalized(shares: Sequence[Share]) -> list[Share] | None:
    """With both weights scaled to a mean of 1. None if they are equal."""

    def scaled(name: str, given: list[float]) -> list[float]:
        weights = [number(f"A share of the {name}", weight, low=0) for weight in given]
        if not any(weights):
            raise UsageError(f"At least one member's share of the {name} must be above 0.")
        if len(set(weights)) == 1:
            return [1.0] * len(weights)
        return [weight * len(weights) / sum(weights) for weight in weights]

    if not all(isinstance(share, Share) for share in shares):
        raise UsageError(f"A proposal's share must be a Share, but the strategy gave {shares!r}.")
    steps = scaled("steps", [share.steps for share in shares])
    updates = scaled("updates", [share.updates for share in shares])
    result = list(map(Share, steps, updates))
    return None if set(result) == {Share()} else result


@dataclass
class MutateCopies:
    """A `Selection` as a strategy: a parent goes on unchanged, and further copies are mutated.

    With `mutate_all`, parents are too. It selects once in every `period` generations.
    """

    selection: Selection
    mutate_all: bool = False
    period: int = 1

    def propose(
        self, history: History, members: Sequence[Algorithm], rng: np.random.Generator
    ) -> list[Proposal]:
        if len(members[0].fitness) % self.period:
            return list(map(Proposal, range(len(members))))
        parents = [int(parent) for parent in self.selection.parents(members, rng)]
        everyone = self.mutate_all and len(parents) > 1
        return [
            Proposal(parent, mutation=DRAW_MUTATION if everyone or parent in parents[:i] else None)
            for i, parent in enumerate(parents)
        ]
