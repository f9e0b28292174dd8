"""Which rows are held out. A score on copies of training rows would flatter."""

import collections
import contextlib
import hashlib
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from agilerl.plugin_api import UsageError
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.messages import messages_in, text_of
from agilerl_llm.data.rows import Row
from agilerl_llm.data.tables import Table

_log = logging.getLogger("agilerl")
_Said = tuple[tuple[str, str], ...]
_Key = Callable[[Mapping[str, object], str], Hashable]


def _said(value: object) -> _Said:
    """Roles and words, whatever their case, their spacing or the form of the value."""
    messages = None
    with contextlib.suppress(UsageError):  # which is raised with its row when that is encoded
        messages = messages_in(value, "A prompt")
    texts = [(m["role"], f"{text_of(m)} {m.get('tool_calls', '')}") for m in messages or ()]
    texts = texts or [("user", str(value))]
    return tuple((role, " ".join(text.casefold().split())) for role, text in texts)


def _opening(row: Mapping[str, object], column: str) -> Hashable:
    """Later turns of one conversation hold the answers to its earlier ones."""
    said = _said(row[column])
    return next((message for message in said if message[0] == "user"), said)


def _prompt(row: Mapping[str, object], column: str) -> Hashable:
    said = _said(row[column])
    return said[:-1] if said[-1][0] == "assistant" and said[:-1] else said


def _whole(row: Mapping[str, object], column: str) -> Hashable:
    return tuple(_said(value) for name, value in row.items() if name != "reward")


def scattered(keys: Iterable[bytes]) -> list[int]:
    """Positions in an order that depends on content alone, with equal keys side by side."""
    digests = [hashlib.blake2b(key, digest_size=8).digest() for key in keys]
    return sorted(range(len(digests)), key=digests.__getitem__)


def hold_out(table: Table, column: str, count: int, chat: Chat) -> tuple[Table, Table]:
    """Training rows, and about `count` others. Rows with one opening stay on one side, or if that
    cannot be had those with one prompt, or at least those that are equal.
    """
    if count >= len(table):
        raise UsageError(
            f"{table.name} has {len(table)} rows, too few to hold out {count} and train on the "
            "rest. Add rows, or give held-out ones as test=..."
        )
    if chat.version == 1:
        typed = [repr(row[column]).encode() for row in table.rows]
        order = scattered(typed)
        end = count + sum(typed[i] == typed[order[count - 1]] for i in order[count:])
        return _divided(table, order[: count if end == len(order) else end])
    order = scattered(_spelling(row[column], chat).encode() for row in table.rows)
    near, far = min(2 * count, len(table) - 1), max(len(table) // 2, count)
    for key, limits in ((_opening, [near]), (_prompt, [near, far]), (_whole, [near, far])):
        groups = collections.defaultdict(list)
        for i in order:
            groups[key(table.rows[i], column)].append(i)
        for most in limits:
            chosen = list[int]()
            for group in groups.values():
                chosen += group if len(chosen) < count and len(chosen) + len(group) <= most else []
            if len(chosen) >= max(2, count / 2):
                return _divided(table, chosen)
    raise UsageError(
        f"Nearly all rows of {table.name} are copies of one, so none can be held out. Add other "
        "rows, or give held-out ones as test=..."
    )


def _spelling(value: object, chat: Chat) -> str:
    """The same for a prompt however it was saved, so that the same rows are held out."""
    with contextlib.suppress(UsageError):
        if messages := messages_in(value, "A prompt"):
            return repr([{"role": m["role"], "content": text_of(m)} for m in messages])
    return repr(chat.encode.without_start(str(value)))


def _divided(table: Table, held_out: Sequence[int]) -> tuple[Table, Table]:
    return table.take(sorted(set(range(len(table))) - set(held_out))), table.take(sorted(held_out))


def _unlike(table: Table, other: Table, column: str, key: _Key) -> Table:
    known = {key(row, column) for row in other.rows}
    return table.take([i for i, row in enumerate(table.rows) if key(row, column) not in known])


def announce_copies(train: Table, test: Table, column: str) -> None:
    if count := len(test) - len(_unlike(test, train, column, _prompt)):
        _log.warning("%d held-out rows have a prompt that is also trained on.", count)


def without_copies(train: Table, test: Table, column: str) -> Table:
    """The held-out rows whose prompt is not trained on, if there are any."""
    if not (kept := _unlike(test, train, column, _prompt)):
        announce_copies(train, test, column)
        return test
    _announce(test, kept, "they repeat training rows, and would flatter the score")
    return kept


def kept_apart(train: Table, test: Table, column: str) -> tuple[Table, Table]:
    """Copies leave the held-out rows. If they are most of those, they leave the training rows.

    Whoever gives the very same rows as both has asked for a score on the training rows.
    """
    for key in (_prompt, _whole):
        kept = _unlike(test, train, column, key)
        if len(kept) >= min(len(test), max(2, len(test) / 2)):
            _announce(test, kept, "they repeat training rows, and would flatter the score")
            return train, kept
        if 2 * len(kept := _unlike(train, test, column, key)) >= len(train) or (
            kept and key is _whole
        ):
            _announce(train, kept, "they are held out too")
            return kept, test
    return train, test


def _announce(table: Table, kept: Table, why: str) -> None:
    if count := len(table) - len(kept):
        numbers = set(kept.numbers)
        first = next(i for i, number in enumerate(table.numbers) if number not in numbers)
        notice = "Left out %d of %d rows, since %s. The first is %s."
        _log.warning(notice, count, len(table), why, table.where(first))


def halves(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    """Held-out rows that choose a champion, and those that score it. No prompt is in both, unless
    there is only one.
    """
    cuts = [i for i in range(1, len(rows)) if rows[i].text != rows[i - 1].text]
    cut = min(cuts, key=lambda i: abs(2 * i - len(rows)), default=len(rows) // 2)
    return rows[:cut], rows[cut:]
