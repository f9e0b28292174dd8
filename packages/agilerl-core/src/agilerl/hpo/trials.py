"""Reads a leader's trials from a run's history, and says what came of them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agilerl.protocols import GenerationRecord, Lead, MemberRecord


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


def verdict(history: Sequence[GenerationRecord], pooled: bool) -> str:
    """Only the changes that the champion has count."""
    past = trials(history)
    if not past or (champion := history[-1].champion) is None:
        return "Evolution made no difference: no challenger was tried, so this is one agent's run."
    kept, unproven = [], ""
    for trial in past:
        first, last = trial.generations[0], trial.generations[-1]
        heir = trial.successor if champion.generation > last.generation else champion.index
        for member in trial.challengers if champion.generation >= first.generation else ():
            leads = trial.leads(member.index)
            if member.index == heir == trial.successor and leads:
                kept.append(
                    f"{_change(member)} led by {_evidence(leads[-1])} at {last.steps:,} steps"
                )
            elif member.index == heir:
                unproven = _change(member)
    if kept:
        return (
            f"Evolution probably helped: against the leader of the time, {', and '.join(kept)}, "
            "though such intervals leave out the luck of training."
        )
    if unproven:
        return (
            f"This run cannot tell whether evolution helped: the champion has {unproven}, but was "
            "not shown to beat the leader that lacked it."
        )
    entrants = [(trial.leads(m.index), m) for trial in past for m in trial.challengers]
    text = f"Evolution changed nothing in the champion, after {len(entrants)} changes were tried"
    if raced := [(leads[-1], member) for leads, member in entrants if leads]:
        lead, member = max(raced, key=lambda pair: pair[0].mean)
        text += f", of which the best, {_change(member)}, led by {_evidence(lead)}"
    return text + "; whether the challengers' experience helped, the run cannot tell" * pooled + "."


def _change(challenger: MemberRecord) -> str:
    changes = (challenger.mutation or {}).get("changes")
    if not isinstance(changes, Mapping):
        return f"{move_of(challenger)} ({challenger.parameters:,} weights)"
    listed = (f"{name} {_brief(old)} to {_brief(new)}" for name, (old, new) in changes.items())
    fresh = " from a fresh start" * (challenger.parent is None)
    return f"{move_of(challenger)} ({', '.join(listed)}){fresh}"


def _evidence(lead: Lead) -> str:
    return f"{_brief(lead.mean, 3)} ± {_brief(lead.margin, 2)} (90%, {lead.episodes} episodes)"


def _brief(value: object, digits: int = 4) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"
