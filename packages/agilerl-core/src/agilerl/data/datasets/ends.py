"""Where a table's episodes end and which of them terminate, from the marks that it has."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agilerl.data.datasets.dataset import Array
from agilerl.data.datasets.marks import Marks, point_out
from agilerl.errors import UsageError

_log = logging.getLogger("agilerl")
_FEWEST = 3
"""Episodes from which a pattern in their first or last rows is believed."""


class Ends(NamedTuple):
    """Each has a flag for each row."""

    terminal: Array
    ended: Array
    """In either way."""
    closing: Array
    """Rows that only hold the observation on which an episode ended, and no step."""


def find_ends(
    marks: Marks, action: Array, reward: Array, outcomes: bool, limit: int | None
) -> Ends:
    """`outcomes` says whether the table has next observations. `limit` is the task's own."""
    flags, nowhere = dict(marks.flags), np.zeros(len(reward), bool)
    closing = flags.get("closing", nowhere)
    ends = flags.get("ends", nowhere) | closing
    if not flags.keys() & {"terminals", "dones"}:
        if "timeouts" not in flags or not flags.keys() & {"ends", "closing"}:
            raise _without_terminals(marks)
        flags["terminals"] = ends & ~flags["timeouts"]
    terminal, ended = _from_flags(flags, marks.names)
    ended = ended | ends
    if limit and flags.keys() == {"dones"}:
        _point_out_limit(ended, limit, marks.names["dones"])
    if outcomes:
        return Ends(terminal, ended, nowhere)
    point_out(marks.unread, ended)
    if (ends & ~terminal).sum() > max(len(ends) * 0.75, _FEWEST):
        raise UsageError(
            f"By `{marks.names.get('ends') or marks.names['closing']}`, hardly any row is followed "
            "by the next step of its episode. Sort the rows by episode, or add `next_observations`."
        )
    if limit and flags.keys() in ({"terminals"}, {"dones"}):
        ended = _cut_at(limit, ended)
    if reward[closing].any():  # such rows are steps after all
        _refuse_late_rewards(action, reward, closing, marks.names["closing"])
        closing = nowhere
    # RLDS flags the observation that is terminal, and so the row after the step that led there.
    arriving = np.r_[(terminal & closing)[1:] & ~ended[:-1], False]
    return Ends(terminal & ~closing | arriving, ended, closing)


def _from_flags(marks: Mapping[str, Array], names: Mapping[str, str]) -> tuple[Array, Array]:
    """Some use `dones` for terminations and some for all ends, so the other flags decide."""
    terminals, timeouts, dones = map(marks.get, ("terminals", "timeouts", "dones"))
    if terminals is None:
        assert dones is not None
        terminals = dones & ~timeouts if timeouts is not None and dones[timeouts].all() else dones
    if timeouts is None:
        timeouts = terminals if dones is None else dones
    ended = terminals | timeouts
    if dones is not None and (dones != terminals).any() and (dones != ended).any():
        unexplained = (dones != terminals) & (dones != ended)
        row = (unexplained if unexplained.any() else dones != ended).argmax()
        raise UsageError(
            f"`{names['dones']}` disagrees with the other flags in row {row}: it must mark either "
            f"just the terminations, or every episode's end. Remove `{names['dones']}`, or correct "
            "it."
        )
    return terminals, ended


def _at_the_limit(ended: Array, limit: int) -> Array:
    rows = np.arange(len(ended))
    begins = np.maximum.accumulate(np.where(np.r_[True, ended[:-1]], rows, 0))
    return (rows - begins + 1) % limit == 0


def _point_out_limit(dones: Array, limit: int, name: str) -> None:
    if limit > 1 and (count := (_at_the_limit(dones, limit) & dones).sum()):
        _log.warning(
            f"The dataset's `{name}` ends {count:,} episodes just at the task's time limit of "
            f"{limit:,} steps. They are read as terminal. If they were cut short, add `timeouts`."
        )


def _cut_at(limit: int, ended: Array) -> Array:
    missed = _at_the_limit(ended, limit) & ~ended
    if not missed[:-1].any():
        return ended
    _log.warning(
        f"The dataset runs past the task's time limit of {limit:,} steps with no end, so it is cut "
        "at that limit. If its episodes are longer, add `timeouts`."
    )
    return ended | missed


def _refuse_late_rewards(action: Array, reward: Array, last: Array, name: str) -> None:
    """Dreamer and dm_env store a reward with the observation that follows, and pad with zeros."""
    first = np.r_[True, last[:-1]]
    padded = action.any() and not (action[first].any() and action[last].any())
    if last.sum() >= _FEWEST and padded and not reward[first].any():
        raise UsageError(
            "Each row seems to hold the reward that came with its observation, rather than the one "
            f"for its action. Shift the rewards by a row or, if they are right, rename `{name}` to "
            "`episode_ends`."
        )


def _without_terminals(marks: Marks) -> UsageError:
    if name := marks.names.get("ends") or marks.names.get("closing"):
        return UsageError(
            f"There is no `terminals`. `{name}` says where episodes end, but not whether they "
            "terminated or were cut short. Add `terminals` or `timeouts`, even if all are 0."
        )
    unread = f" These are not read: {', '.join(list(marks.unread)[:12])}." * bool(marks.unread)
    return UsageError(f"There is no `terminals`, which flags where episodes terminated.{unread}")
