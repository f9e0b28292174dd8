"""Reads a leader's trials from a run's history, and says what came of them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agilerl.protocols import Budget, GenerationRecord, Lead, MemberRecord


@dataclass(frozen=True)
class Trial:
    """Consecutive generations in which the leader, who comes first, had challengers."""

    generations: Sequence[GenerationRecord]
    successor: int | None
    """The index of whoever went on alone. None while the trial lasts."""

    @property
    def challengers(self) -> Sequence[MemberRecord]:
        """As they began."""
        return self.generations[0].members[1:]

    @property
    def winner(self) -> MemberRecord | None:
        """The challenger that became the leader, as it began."""
        return next((member for member in self.challengers if member.index == self.successor), None)

    def leads(self, index: int) -> list[Lead]:
        """Of one challenger, in each race."""
        records = (member for row in self.generations for member in row.members)
        return [member.lead for member in records if member.index == index and member.lead]

    def bears_out(self, challenger: MemberRecord) -> bool:
        """Whether it won a race after the first, which only chooses among the challengers."""
        later = self.leads(challenger.index)[1:]
        return bool(later) and (challenger is self.winner or later[-1].mean > later[-1].margin)


def is_whole(history: Sequence[GenerationRecord]) -> bool:
    """Whether the journal has lost none of the generations before its last."""
    return bool(history) and history[-1].generation == len(history)


def trials(history: Sequence[GenerationRecord]) -> list[Trial]:
    spans = [list(rows) for _, rows in itertools.groupby(history, lambda r: len(r.members) > 1)]
    return [
        Trial(rows, after[0].members[0].index if after else None)
        for rows, after in itertools.zip_longest(spans, spans[1:])
        if len(rows[0].members) > 1
    ]


def move_of(challenger: MemberRecord) -> str:
    return str((challenger.mutation or {}).get("move"))


def was_skipped(member: MemberRecord) -> bool:
    """Whether its move could change nothing."""
    return bool((member.mutation or {}).get("skipped"))


def verdict(history: Sequence[GenerationRecord], budget: Budget) -> str:
    if not is_whole(history):
        return "This run cannot tell whether evolution helped, since its journal has lost rows."
    entrants = [(t, m) for t in trials(history) for m in t.challengers if not was_skipped(m)]
    line = _champion_line(history)
    kept = [(trial, member) for trial, member in entrants if member.index in line]
    proven = [(trial, member) for trial, member in kept if trial.bears_out(member)]
    if proven:
        wins = (
            f"{_change(m)} {_evidence(t.leads(m.index)[-1])} at {t.generations[-1].steps:,} steps"
            for t, m in proven
        )
        text = (
            f"Evolution probably helped: against the leader of the time, {', and '.join(wins)}, "
            "though such intervals leave out the luck of training"
        )
    elif kept:
        text = (
            "This run cannot tell whether evolution helped: the champion has "
            f"{_change(kept[-1][1])}, but was not shown to beat the leader that lacked it"
        )
    elif entrants:
        text = (
            "This run cannot tell whether evolution helped: the leader learned from the "
            "challengers' steps too, but the champion has none of their changes"
            if budget.pooled
            else "Evolution did not help: the champion has none of the challengers' changes"
        )
        if raced := [(leads[-1], m) for t, m in entrants if (leads := t.leads(m.index))]:
            lead, member = max(raced, key=lambda pair: pair[0].mean)
            text += f", and the best of {len(entrants)}, {_change(member)}, {_evidence(lead)}"
    else:
        text = "Evolution made no difference: no challenger was tried, so this is one agent's run"
    tried = {name for _, member in entrants for name in _changes(member)}
    if untried := [name for name in budget.try_first if name not in tried]:
        text += f"; the run ended before it tried other values of {', '.join(untried)}"
    return f"{text}."


def _champion_line(history: Sequence[GenerationRecord]) -> set[int]:
    """The indices of the champion and its ancestors."""
    parents = {m.index: m.parent for row in reversed(history) for m in row.members}  # at birth
    line, index = set[int](), history[-1].champion.index if history[-1].champion else None
    while index is not None and index not in line:
        line.add(index)
        index = parents.get(index)
    return line


def _changes(challenger: MemberRecord) -> Mapping[str, Sequence[object]]:
    changes = (challenger.mutation or {}).get("changes")
    return changes if isinstance(changes, Mapping) else {}


def _change(challenger: MemberRecord) -> str:
    listed = (
        f"{k} {_brief(old)} to {_brief(new)}" for k, (old, new) in _changes(challenger).items()
    )
    details = ", ".join(listed) or f"{challenger.parameters:,} weights"
    fresh = " from a fresh start" if challenger.parent is None else ""
    return f"{move_of(challenger)} ({details}){fresh}"


def _evidence(lead: Lead) -> str:
    if not lead.mean and not lead.margin:
        return f"tied on {lead.episodes} episodes"
    size = f"{_brief(abs(lead.mean), 3)} ± {_brief(lead.margin, 2)}"
    return f"{'trailed' if lead.mean < 0 else 'led'} by {size} (90%, {lead.episodes} episodes)"


def _brief(value: object, digits: int = 4) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"
