"""A table's rows as tokens, and which of them are held out."""

import collections
import contextlib
import hashlib
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_llm.data.formats import ChatFormat, Example
from agilerl_llm.data.messages import messages_in, text_of
from agilerl_llm.data.tables import Table
from agilerl_llm.data.transcript import Transcript
from agilerl_llm.data.user_code import brief

_log = logging.getLogger("agilerl")
_ROWS_NAMED = 3
ENCODED_AT_ONCE = 64
_Utterances = tuple[tuple[str, str], ...]
_Key = Callable[[Mapping[str, object], str], Hashable]


class NoUsableRow(UsageError):
    """All of a table's rows were dropped."""


@dataclass(frozen=True, eq=False)
class Row:
    where: str
    """How messages name it."""
    values: Mapping[str, object]
    """By column."""
    text: str
    prompt: np.ndarray
    responses: tuple[Transcript, ...]
    """Each with its prompt."""
    rewards: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Of a logged dialogue: one for each turn of the assistant."""
    seed: int = 0
    """Of an episode in an environment."""


def encode_rows(
    table: Table,
    chat: ChatFormat,
    prompt: str,
    responses: Sequence[str],
    limit: int | None,
    least: int,
    role: str,
    needs_answer: bool,
) -> list[Row]:
    """Responses are cut at `limit`. A row that is empty, or has under `least` room, is dropped."""
    rows, dropped, cut = [], {}, []
    for position, example in enumerate(_examples(table, chat, prompt, responses)):
        where, values = table.where(position), table.rows[position]
        whole, length = example.responses, len(example.prompt)
        empty = [column for column, one in zip(responses, whole, strict=False) if not one.learned]
        kept = tuple(response.cut(limit) for response in whole)
        if empty or not length:
            dropped[where] = f"its {empty[0] if empty else prompt} is empty"
        elif limit and (limit - length < least or not all(one.learned for one in kept)):
            dropped[where] = f"its prompt has {length} tokens, and the limit is {limit}"
            dropped[where] += f", less {least} for a completion" * (least > 1)
        elif needs_answer and not has_answer(values):
            dropped[where] = "its answer is missing"
        else:
            cut += [where] * any(a is not b for a, b in zip(kept, whole, strict=True))
            rows.append(Row(where, values, example.text, example.prompt, kept))
    warn_of_dropped(dropped, table, role)
    if cut:
        _log.warning(
            "Cut %d rows of %s to the limit of %d tokens, so their ends are not learned. The first "
            "is %s.",
            *(len(cut), role, limit, cut[0]),
        )
    return rows


def _examples(
    table: Table, chat: ChatFormat, prompt: str, responses: Sequence[str]
) -> Iterator[Example]:
    conversational = chat.version > 1 and _holds_conversations(table, prompt, responses)
    texts = []
    for position, values in enumerate(table.rows):
        try:
            if conversational and (given := values[prompt]) == []:
                values = values | {prompt: ""}
            elif conversational and not messages_in(given, "A conversation") and str(given).strip():
                raise UsageError(f"Other rows are lists of messages, but this is {brief(given)}.")
            texts.append(chat.example_text(values, prompt, responses))
        except UsageError as error:
            raise UsageError(f"In {table.where(position)}: {error}") from None
        if len(texts) == ENCODED_AT_ONCE:
            yield from chat.examples(texts)
            texts = []
    yield from chat.examples(texts)


def _holds_conversations(table: Table, prompt: str, responses: Sequence[str]) -> bool:
    """Whether one column is both the prompt and a response, and has messages."""
    if not any(all(row[prompt] == row[column] for row in table.rows) for column in responses):
        return False
    with contextlib.suppress(UsageError):  # which is raised again with its row
        return any(messages_in(row[prompt], "A prompt") for row in table.rows)
    return True


def has_answer(values: Mapping[str, object]) -> bool:
    answer = values.get("answer")
    return bool(answer.strip()) if isinstance(answer, str) else answer is not None


def warn_of_dropped(dropped: Mapping[str, str], table: Table, role: str) -> None:
    """`dropped` maps each such row's location to the reason."""
    named = "; ".join(f"{where} ({why})" for where, why in list(dropped.items())[:_ROWS_NAMED])
    named += ", and more" * (len(dropped) > _ROWS_NAMED)
    if len(dropped) == len(table):
        raise NoUsableRow(f"No row of {table.name} can be used: {named}.")
    if dropped:
        _log.warning("Dropped %d of %d rows of %s: %s.", len(dropped), len(table), role, named)


def fingerprint(rows: Iterable[Row]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for row in rows:
        digest.update(row.prompt.tobytes() + b"|")
        for response in row.responses:
            for piece in np.split(response.tokens, np.flatnonzero(np.diff(response.marks)) + 1)[1:]:
                digest.update(piece.tobytes() + b"|")
        digest.update(repr(row.values.get("answer")).encode())
    return digest.hexdigest()


def _utterances(value: object) -> _Utterances:
    """Roles and words, whatever their case, their spacing or the form of the value."""
    messages = None
    with contextlib.suppress(UsageError):  # which is raised with its row when that is encoded
        messages = messages_in(value, "A prompt")
    texts = [(m["role"], f"{text_of(m)} {m.get('tool_calls', '')}") for m in messages or ()]
    texts = texts or [("user", str(value))]
    return tuple((role, " ".join(text.casefold().split())) for role, text in texts)


def _opening(row: Mapping[str, object], column: str) -> Hashable:
    """Later turns of one conversation hold the answers to its earlier ones."""
    turns = _utterances(row[column])
    return next((message for message in turns if message[0] == "user"), turns)


def _prompt(row: Mapping[str, object], column: str) -> Hashable:
    turns = _utterances(row[column])
    return turns[:-1] if turns[-1][0] == "assistant" and turns[:-1] else turns


def _whole(row: Mapping[str, object], column: str) -> Hashable:
    return tuple(_utterances(value) for name, value in row.items() if name != "reward")


def hash_order(keys: Iterable[bytes]) -> list[int]:
    """Positions in an order that depends on content alone, with equal keys side by side."""
    digests = [hashlib.blake2b(key, digest_size=8).digest() for key in keys]
    return sorted(range(len(digests)), key=digests.__getitem__)


def hold_out(table: Table, column: str, count: int, chat: ChatFormat) -> tuple[Table, Table]:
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
        order = hash_order(typed)
        end = count + sum(typed[i] == typed[order[count - 1]] for i in order[count:])
        return _divided(table, order[: count if end == len(order) else end])
    order = hash_order(_spelling(row[column], chat).encode() for row in table.rows)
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


def _spelling(value: object, chat: ChatFormat) -> str:
    """The same for a prompt however it was saved, so that the same rows are held out."""
    with contextlib.suppress(UsageError):
        if messages := messages_in(value, "A prompt"):
            return repr([{"role": m["role"], "content": text_of(m)} for m in messages])
    return repr(chat.encode.without_start(str(value)))


def _divided(table: Table, held_out: Sequence[int]) -> tuple[Table, Table]:
    return table.take(sorted(set(range(len(table))) - set(held_out))), table.take(sorted(held_out))


def _not_in(table: Table, other: Table, column: str, key: _Key) -> Table:
    known = {key(row, column) for row in other.rows}
    return table.take([i for i, row in enumerate(table.rows) if key(row, column) not in known])


def held_out_filter(train: Table, test: Table, column: str) -> Callable[[Table], Table]:
    """It keeps further rows apart from `test` as strictly as `train` is."""
    apart = (k for k in (_opening, _prompt) if len(_not_in(train, test, column, k)) == len(train))
    key = next(apart, _whole)
    return lambda table: _not_in(table, test, column, key)


def warn_of_overlap(train: Table, test: Table, column: str) -> None:
    if count := len(test) - len(_not_in(test, train, column, _prompt)):
        _log.warning("%d held-out rows have a prompt that is also trained on.", count)


def without_copies(train: Table, test: Table, column: str) -> Table:
    """The held-out rows whose prompt is not trained on, if there are any."""
    if not (kept := _not_in(test, train, column, _prompt)):
        warn_of_overlap(train, test, column)
        return test
    _warn_of_left_out(test, kept, "they repeat training rows, and would flatter the score")
    return kept


def remove_overlap(train: Table, test: Table, column: str) -> tuple[Table, Table]:
    """Copies leave the held-out rows. If they are most of those, they leave the training rows.

    Whoever gives the very same rows as both has asked for a score on the training rows.
    """
    for key in (_prompt, _whole):
        kept = _not_in(test, train, column, key)
        if len(kept) >= min(len(test), max(2, len(test) / 2)):
            _warn_of_left_out(test, kept, "they repeat training rows, and would flatter the score")
            return train, kept
        if 2 * len(kept := _not_in(train, test, column, key)) >= len(train) or (
            kept and key is _whole
        ):
            _warn_of_left_out(train, kept, "they are held out too")
            return kept, test
    return train, test


def _warn_of_left_out(table: Table, kept: Table, why: str) -> None:
    if count := len(table) - len(kept):
        numbers = set(kept.numbers)
        first = next(i for i, number in enumerate(table.numbers) if number not in numbers)
        notice = "Left out %d of %d rows, since %s. The first is %s."
        _log.warning(notice, count, len(table), why, table.where(first))


def split_held_out(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    """Held-out rows that choose a champion, and those that score it. No prompt is in both, unless
    there is only one.
    """
    cuts = [i for i in range(1, len(rows)) if rows[i].text != rows[i - 1].text]
    cut = min(cuts, key=lambda i: abs(2 * i - len(rows)), default=len(rows) // 2)
    return rows[:cut], rows[cut:]
