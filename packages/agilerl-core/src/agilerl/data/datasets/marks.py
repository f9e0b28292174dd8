"""The further columns by which datasets mark episodes, each read as flags by row."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from agilerl.data.datasets import values as _values
from agilerl.data.datasets.arrays import Member, Stored, reading
from agilerl.data.datasets.dataset import Array
from agilerl.data.datasets.names import plain, spelled
from agilerl.errors import UsageError

_log = logging.getLogger("agilerl")
_MARKS = spelled(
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


class Marks(NamedTuple):
    flags: dict[str, Array]
    """Any of `terminals`, `timeouts`, `dones`, `ends` of either kind, and `closing` rows."""
    names: dict[str, str]
    """The user's, for each of those."""
    unread: dict[str, Array]
    """The other columns that have one number for each row."""


def read_marks(known: Mapping[str, Stored], others: Mapping[str, object], count: int) -> Marks:
    """The `known` flags, with what the `others` add to them."""
    flags = {field: _values.flags(stored) for field, stored in known.items()}
    marks = Marks(flags, {field: stored.name for field, stored in known.items()}, {})
    for name, value in others.items():
        if (column := _column(name, value, count)) is None:
            continue
        kind = _MARKS.get(plain(name.rpartition("/")[2])) or _kind_of_list(name, column, count)
        found = _read(kind, name, column, count)
        for field, rows in found.items():
            marks.flags[field], marks.names[field] = marks.flags.get(field, False) | rows, name
        if not found and len(column) == count:
            marks.unread[name] = column
    for name in list(marks.unread):
        if plain(name) in ("discount", "discounts") and not flags.keys() & {"terminals", "dones"}:
            flags["terminals"], marks.names["terminals"] = marks.unread.pop(name) == 0, name
    return marks


def point_out(unread: Mapping[str, Array], ended: Array) -> None:
    """Columns that look as if they marked ends, where the others mark none."""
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
    """What a number for each episode is, by its form, under any name that suggests a mark."""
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


def _column(name: str, value: Any, count: int) -> Array | None:
    """Its numbers, or a number for each of its texts, if it has at most one for each row."""
    try:
        stored = Stored(name, value)
    except UsageError:
        return _numbered(name, value, count)
    single = np.prod(stored.shape[1:]) == 1 and 0 < stored.length <= count
    return stored.read().ravel().astype(float) if single else None


def _numbered(name: str, value: Any, count: int) -> Array | None:
    if _MARKS.get(plain(name.rpartition("/")[2])) != "ids":
        return None
    with reading(f"`{name}`"):
        texts = (value.read() if isinstance(value, Member) else np.asarray(value)).astype(str)
    return np.unique(texts, return_inverse=True)[1] if texts.shape == (count,) else None


def _read(kind: str, name: str, column: Array, count: int) -> dict[str, Array]:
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
