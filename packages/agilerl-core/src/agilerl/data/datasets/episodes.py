"""Where a table's episodes end and which of them terminate, from whatever columns mark that."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agilerl.data.datasets.arrays import (
    LazyArray,
    NpzMember,
    read_flags,
    reading,
)
from agilerl.data.datasets.fields import by_spelling, normalized
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError

_log = logging.getLogger("agilerl")

_MARKS = by_spelling(
    {
        "timeouts": "timeout truncated truncation timedout istruncated trunc timelimit "
        "timelimittruncated timelimitreached",
        "terminals": "isterminated absorbing",
        "ends": "episodeterminal episodeend episodedone endofepisode donesfloat last end "
        "eoe episodeover laststep isfinal",
        "closing": "islast",
        "starts": "episodestart isfirst first isinit newepisode isstart firststep",
        "ids": "episode episodeid episodeindex episodeidx episodenumber epsid epid trajid "
        "trajectory trajectoryid trajectoryindex ep episodenum rollout rolloutid gameid",
        "counts": "timestep step stepid stepindex t frameindex episodestep stepcount stepnumber "
        "stepinepisode elapsedstep",
        "lengths": "episodelength trajlength trajectorylength pathlength",
        "step types": "steptype",
        "going on": "notdone",
    }
)
_HINT = re.compile(
    r"done|term|trunc|timeout|episod|traj|reset|rollout|(?<![a-z])(end|start|first|last|ep)"
    r"|(?<![a-z])(cut|final|game|run|session|trial|len|length)s?(?![a-z])"
)


_MIN_EPISODES = 3
"""Episodes from which a pattern in their first or last rows is believed."""


class Marks(NamedTuple):
    flags: dict[str, Array]
    """Any of `terminals`, `timeouts`, `dones`, `ends` of either kind, and `closing` rows."""
    names: dict[str, str]
    """The user's name for the column behind each flag."""
    unread: dict[str, Array]
    """The other columns that have one number for each row."""


def read_marks(known: Mapping[str, LazyArray], others: Mapping[str, object], count: int) -> Marks:
    """The `known` flags, with what the `others` add to them."""
    flags = {field: read_flags(array) for field, array in known.items()}
    marks = Marks(flags, {field: array.name for field, array in known.items()}, {})
    for name, value in others.items():
        if (column := _column(name, value, count)) is None:
            continue
        kind = _MARKS.get(normalized(name.rpartition("/")[2])) or _kind_of_list(name, column, count)
        found = _flags_from(kind, name, column, count)
        for field, rows in found.items():
            marks.flags[field], marks.names[field] = marks.flags.get(field, False) | rows, name
        if not found and len(column) == count:
            marks.unread[name] = column
    for name in list(marks.unread):
        if normalized(name) in ("discount", "discounts") and not flags.keys() & {
            "terminals",
            "dones",
        }:
            flags["terminals"], marks.names["terminals"] = marks.unread.pop(name) == 0, name
    return marks


def check_unread_columns(unread: Mapping[str, Array], ended: Array) -> None:
    """Refuse, or warn of, columns that seem to mark ends which the known flags lack."""
    for name, column in unread.items():
        hinted = _is_hinted(name)
        if np.isin(column, (0, 1)).all():
            raised = column == (column.mean() <= 0.5)
            if (raised[1:] & raised[:-1]).any() or (not hinted and raised.mean() > 0.1):
                continue
            # A flag may stand at an episode's last row, or at its first.
            at_ends, at_starts = raised[:-1] & ~ended[:-1], raised[1:] & ~ended[:-1]
            unexplained = at_ends.any() and at_starts.any()
        else:
            rises, whole = np.diff(column), len(column) > 1 and (column == column.round()).all()
            ids = hinted and whole and (rises == 0).mean() > 0.5 and (rises >= 0).all()
            counts = whole and ((rises == 1) | (column[1:] == column.min())).all()
            counts = counts and (rises == 1).mean() > 0.5
            within = rises[~ended[:-1]]
            unexplained = (ids and (within > 0).any()) or (counts and (within < 0).any())
        if unexplained and hinted:
            raise UsageError(
                f"`{name}` seems to mark episodes that the other flags do not end. If so, name it "
                "`terminals`, `timeouts`, `episode_ends`, `episode_starts` or `episode_id`. If "
                "not, leave it out."
            )
        if unexplained:
            _log.warning(
                f"The dataset's `{name}` is not read. If it marks the ends of episodes, name it "
                "`episode_ends`."
            )


def _is_hinted(name: str) -> bool:
    return bool(_HINT.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _kind_of_list(name: str, column: Array, count: int) -> str:
    """The kind of mark that a column with one number for each episode is, judged by its values."""
    if not (1 < len(column) < count and _is_hinted(name) and (column == column.round()).all()):
        return ""
    if re.search("return|reward|score|seed", name, re.I):
        return ""
    if column.min() > 0 and column.sum() == count:
        return "lengths"
    if (np.diff(column) > 0).all() and column[0] >= 0:
        if re.search("start|first", name, re.I):
            return "starts" if column[-1] < count else ""
        return "ends" if column[-1] in (count - 1, count) else ""
    return ""


def _column(name: str, value: object, count: int) -> Array | None:
    """A column's numbers, or codes for its texts. None if it has more than one value a row."""
    try:
        array = LazyArray(name, value)
    except UsageError:
        return _numbered(name, value, count)
    single = np.prod(array.shape[1:]) == 1 and 0 < array.length <= count
    return array.read().ravel().astype(float) if single else None


def _numbered(name: str, value: object, count: int) -> Array | None:
    if _MARKS.get(normalized(name.rpartition("/")[2])) != "ids":
        return None
    with reading(f"`{name}`"):
        texts = (value.read() if isinstance(value, NpzMember) else np.asarray(value)).astype(str)
    return np.unique(texts, return_inverse=True)[1] if texts.shape == (count,) else None


def _flags_from(kind: str, name: str, column: Array, count: int) -> dict[str, Array]:
    """The flags that a mark of this kind stands for. There are none if it has another form."""
    rows = np.arange(count)
    if kind == "lengths":
        return {"ends": np.isin(rows + 1, column.cumsum())} if column.sum() == count else {}
    if kind in ("ends", "starts") and len(column) < count:  # the rows' numbers, rather than flags
        past = kind == "starts" or column[-1] == count
        listed = np.isin(column, np.r_[rows, count]).all() and (np.diff(column) > 0).all()
        if not listed or not (past or column[-1] == count - 1):
            raise UsageError(f"`{name}` must have a flag for each row, or list all such rows.")
        return {"ends": np.isin(rows + past, column)}
    if not kind or len(column) < count:
        return {}
    if kind == "ids":
        return {"ends": np.r_[column[1:] != column[:-1], False]}
    if kind == "counts":
        rises, anew = column[1:] > column[:-1], column[1:] == column.min()
        return {"ends": np.r_[~rises, False]} if rises.any() and (rises | anew).all() else {}
    if kind == "step types":  # dm_env's: first, middle and last
        return {"closing": column == 2} if np.isin(column, (0, 1, 2)).all() else {}
    if not np.isin(column, (0, 1)).all():
        return {}
    if kind == "starts":
        return {"ends": np.r_[column[1:] != 0, False]}
    return {"dones": column == 0} if kind == "going on" else {kind: column != 0}


class Ends(NamedTuple):
    """Flags by row."""

    terminal: Array
    ended: Array
    """Terminated or truncated."""
    closing: Array
    """Rows that only hold the observation on which an episode ended, and no step."""


def find_ends(
    marks: Marks, action: Array, reward: Array, has_next_obs: bool, limit: int | None
) -> Ends:
    """`limit` is the task's time limit."""
    flags, no_rows = dict(marks.flags), np.zeros(len(reward), bool)
    closing = flags.get("closing", no_rows)
    ends = flags.get("ends", no_rows) | closing
    if not flags.keys() & {"terminals", "dones"}:
        if "timeouts" not in flags or not flags.keys() & {"ends", "closing"}:
            raise _without_terminals(marks)
        flags["terminals"] = ends & ~flags["timeouts"]
    terminal, ended = _terminal_and_ended(flags, marks.names)
    ended = ended | ends
    if limit and flags.keys() == {"dones"}:
        _warn_of_time_limit(ended, limit, marks.names["dones"])
    if has_next_obs:
        return Ends(terminal, ended, no_rows)
    check_unread_columns(marks.unread, ended)
    if (ends & ~terminal).sum() > max(len(ends) * 0.75, _MIN_EPISODES):
        raise UsageError(
            f"By `{marks.names.get('ends') or marks.names['closing']}`, hardly any row is followed "
            "by the next step of its episode. Sort the rows by episode, or add `next_observations`."
        )
    if limit and flags.keys() in ({"terminals"}, {"dones"}):
        ended = _cut_at(limit, ended)
    if reward[closing].any():  # such rows are steps after all
        _refuse_late_rewards(action, reward, closing, marks.names["closing"])
        closing = no_rows
    # RLDS flags the observation that is terminal, and so the row after the step that led there.
    arriving = np.r_[(terminal & closing)[1:] & ~ended[:-1], False]
    return Ends(terminal & ~closing | arriving, ended, closing)


def _terminal_and_ended(
    flags: Mapping[str, Array], names: Mapping[str, str]
) -> tuple[Array, Array]:
    """Some use `dones` for terminations and some for all ends, so the other flags decide."""
    terminals, timeouts, dones = map(flags.get, ("terminals", "timeouts", "dones"))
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


def _warn_of_time_limit(dones: Array, limit: int, name: str) -> None:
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
    if last.sum() >= _MIN_EPISODES and padded and not reward[first].any():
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
