"""A leader with short-lived challengers. Its worst case is close to the single agent.

The leader trains alone for as long as it improves. When it stalls, challengers each try one bold
change beside it. After a race, the best of them goes on if it is ahead, and it replaces the leader
only if later races bear that out. Every decision follows from the history alone.
"""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

from agilerl.hpo.moves import Move, doubts, remedies
from agilerl.hpo.progress import Progress
from agilerl.hpo.strategies import History
from agilerl.hpo.trials import Trial, is_whole, move_of, trials, verdict, was_skipped
from agilerl.protocols import Algorithm, Budget, Lead, Proposal, Ranking

_ALONE = 5
"""The fewest generations that the leader trains alone at first, but for a short run's doubts."""
_WORTHWHILE = 0.05
"""The share of the leader's gain so far by which a challenger must lead."""
_RACES = 3
"""The most in one trial."""
_POOLED_HEAT, _DIVIDED_HEAT = 0.1, 0.2
"""The share of the budget up to a trial's first race. A change needs that long to show."""
_POOLED_COST, _DIVIDED_COST = 0.5, 0.19
"""A stall leads to no trial once challengers have cost this much: as a share of the leader's
updates if they pool their steps, or else of the steps. A trial that found a new leader counts half.
"""


class Leader:
    _budget: Budget
    _untrained: Callable[[int], Algorithm]

    def begin(self, budget: Budget, untrained: Callable[[int], Algorithm]) -> None:
        self._budget, self._untrained = budget, untrained

    def propose(
        self, history: History, members: Sequence[Algorithm], rng: np.random.Generator
    ) -> list[Proposal]:
        proposals = [Proposal(0, ranking="optional")]
        if self._budget.places == 1 or not _describes(history, members):
            return proposals
        if len(members) > 1:
            return self._go_on(history)
        for move in self._moves(history, members[0]):
            if move.wants_fresh_start and self._can_start_afresh(history):
                index = history[-1].generation * self._budget.places + len(proposals)
                agent = self._fresh(members[0], index)
                proposals.append(Proposal(agent=agent, mutation=move, ranking="optional"))
            else:
                proposals.append(Proposal(0, mutation=move, ranking="optional"))
        return proposals

    def verdict(self, history: History) -> str:
        return verdict(history, self._budget)

    def _progress(self, history: History) -> Progress:
        return Progress(history, self._budget.fitness_is_return)

    # Beginning a trial

    def _moves(self, history: History, leader: Algorithm) -> list[Move]:
        """Those of a trial that begins now, if one does."""
        budget, now, past = self._budget, history[-1], trials(history)
        too_early = now.generation < _ALONE and now.steps < budget.steps / 8
        if too_early or now.steps + 2 * self._heat * budget.generation_steps > budget.steps:
            return []
        tried = collections.Counter[str]()
        for trial in past:
            tried.update(move_of(m) for m in trial.challengers if m is not trial.winner)
        moves = [move for move in doubts(leader, budget) if not tried[move.name]]
        if self._may_remedy(history, past):
            useless = {move_of(m) for trial in past for m in trial.challengers if was_skipped(m)}
            taken = [move.mutation for move in moves]
            others = [m for m in remedies(leader, budget) if m.mutation not in taken]
            moves += sorted(
                (m for m in others if m.name not in useless), key=lambda m: tried[m.name]
            )
        return moves[: budget.places - 1]

    def _may_remedy(self, history: History, past: Sequence[Trial]) -> bool:
        budget, ended = self._budget, past[-1].generations[-1].generation if past else 0
        failures = next((n for n, trial in enumerate(reversed(past)) if trial.winner), len(past))
        # Early curves are mostly noise.
        wait = 2 * 2**failures if past else max(_ALONE, self._own_heat)
        allowed = (_POOLED_COST if budget.pooled else _DIVIDED_COST) * budget.steps
        is_due = history[-1].generation - ended >= wait and sum(map(self._cost, past)) < allowed
        return is_due and self._progress(history).has_stalled(ended)

    @property
    def _heat(self) -> int:
        """The generations up to a first race."""
        share = _POOLED_HEAT if self._budget.pooled else _DIVIDED_HEAT
        return max(2, round(share * self._budget.steps / self._budget.generation_steps))

    @property
    def _own_heat(self) -> float:
        """As many generations alone would train a member as far."""
        return self._heat / (1 if self._budget.pooled else self._budget.places)

    def _cost(self, trial: Trial) -> float:
        sizes = [len(row.members) for row in trial.generations]
        others = sum(size - 1 if self._budget.pooled else 1 - 1 / size for size in sizes)
        return others * self._budget.generation_steps / (2 if trial.winner else 1)

    def _can_start_afresh(self, history: History) -> bool:
        """Whether an untrained challenger could come near the leader by the first race."""
        if self._budget.pooled:
            return False
        return 2 * self._own_heat >= self._progress(history).generations_to_level()

    def _fresh(self, leader: Algorithm, index: int) -> Algorithm:
        agent, values = self._untrained(index), leader.hyperparameters()
        for name, value in agent.hyperparameters().items():
            if value != values[name]:
                setattr(agent, name, values[name])
        agent.lineage = {"parent": None, "mutation": None}
        return agent

    # Within a trial

    def _go_on(self, history: History) -> list[Proposal]:
        trial = trials(history)[-1]
        rows, members = trial.generations, trial.generations[-1].members
        healthy = [i for i, member in enumerate(members) if member.fitness > -math.inf]
        going_on = [i for i in healthy if not was_skipped(members[i])] or healthy
        if 0 not in healthy:
            going_on = [max(going_on, key=lambda i: members[i].fitness)]
        elif leads := {i: lead.mean for i, member in enumerate(members) if (lead := member.lead)}:
            best = max(leads, key=leads.__getitem__)
            worthwhile = _WORTHWHILE * self._progress(history[: -len(rows)] or rows).gain
            going_on = _after_race(
                trial.leads(members[best].index), worthwhile, best, self._budget.pooled
            )

        races = [n for n, row in enumerate(rows, 1) if any(m.lead for m in row.members)]
        budget, length = self._budget, self._heat
        if races:
            length = self._heat * 2 ** len(races) if budget.pooled else math.ceil(self._own_heat)
        is_last = rows[-1].steps + budget.generation_steps >= budget.steps
        is_due = len(going_on) > 1 and (is_last or len(rows) + 1 >= max(races, default=0) + length)
        ranking: Ranking = "race" if is_due else "optional"
        return [Proposal(i, ranking=ranking) for i in going_on]


def _describes(history: History, members: Sequence[Algorithm]) -> bool:
    """A journal that has lost rows may not. Then nothing can be decided, and the leader goes on."""
    indices = [member.index for member in members]
    return is_whole(history) and [member.index for member in history[-1].members] == indices


def _after_race(
    leads: Sequence[Lead], worthwhile: float, challenger: int, pooled: bool
) -> list[int]:
    """Who goes on. The first race only chooses among the challengers, and so proves nothing.

    A later one is won by a clear lead. Where episodes are too few for that, all must be won.
    A change may pay early and trap its agent later, as standing still does a walker. So where it
    costs only time, the leader stays until the last race.
    """
    if leads[-1].mean <= (worthwhile if len(leads) > 1 else 0):
        return [0]
    if len(leads) >= (_RACES if pooled else 2) and leads[-1].mean > leads[-1].margin:
        return [challenger]
    if len(leads) < _RACES:
        return [0, challenger]
    later = leads[1:]  # a margin is at least 1.6 standard errors
    is_ahead = sum(lead.mean for lead in later) > math.hypot(*(lead.margin for lead in later)) / 2
    return [challenger] if is_ahead else [0]
