"""A table's rows as tokens, within a limit of length, and the parts that are held out."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_llm._data._chat import Chat
from agilerl_llm._data._tables import Table

_log = logging.getLogger("agilerl")
_NAMED = 3


@dataclass(frozen=True, eq=False)
class Row:
    where: str
    values: dict[str, Any]
    text: str
    prompt: np.ndarray
    responses: tuple[np.ndarray, ...]


def encode(
    table: Table,
    chat: Chat,
    prompt: str,
    responses: Sequence[str],
    limit: int | None,
    least: int,
    role: str,
) -> list[Row]:
    """Responses are cut at `limit`. A row that is empty, or has under `least` room, is dropped."""
    rows, dropped, cut = [], {}, 0
    for position, values in enumerate(table.rows):
        where = table.where(position)
        question = values[prompt]
        if isinstance(question, list) and any(question == values[column] for column in responses):
            question = question[:-1]  # a whole conversation, whose last turn is the response
        try:
            asked = chat.prompt(question, values.get("answer"))
            answers = [chat.response(asked, values[column]) for column in responses]
        except UsageError as error:
            raise UsageError(f"In {where}: {error}") from None
        room = None if limit is None else limit - len(asked.tokens)
        if not len(asked.tokens):
            dropped[where] = f"its {prompt} is empty"
        elif room is not None and room < least:
            dropped[where] = f"its prompt has {len(asked.tokens)} tokens, and the limit is {limit}"
            dropped[where] += f", less {least} for a completion" * (least > 1)
        elif empty := [c for c, tokens in zip(responses, answers, strict=True) if not len(tokens)]:
            dropped[where] = f"its {empty[0]} is empty"
        else:
            cut += any(len(tokens[:room]) < len(tokens) for tokens in answers)
            answers = [tokens[:room] for tokens in answers]
            rows.append(Row(where, values, asked.text, asked.tokens, tuple(answers)))
    announce_dropped(dropped, table, role)
    if cut:
        _log.warning("Cut %d rows of %s to the limit of %d tokens.", cut, role, limit)
    return rows


def announce_dropped(dropped: Mapping[str, str], table: Table, role: str) -> None:
    """`dropped` maps each such row's place to the reason."""
    named = "; ".join(f"{where} ({why})" for where, why in list(dropped.items())[:_NAMED])
    named += ", and more" * (len(dropped) > _NAMED)
    if len(dropped) == len(table):
        raise UsageError(f"No row of {table.name} can be used: {named}.")
    if dropped:
        _log.warning("Dropped %d of %d rows of %s: %s.", len(dropped), len(table), role, named)


def scattered(keys: Iterable[bytes]) -> list[int]:
    """Positions in an order that depends on content alone, with equal keys side by side."""
    digests = [hashlib.blake2b(key, digest_size=8).digest() for key in keys]
    return sorted(range(len(digests)), key=digests.__getitem__)


def hold_out(table: Table, prompt: str, count: int) -> tuple[Table, Table]:
    """Training rows, and at least `count` others. A prompt that repeats stays on one side."""
    if count >= len(table):
        raise UsageError(
            f"{table.name} has {len(table)} rows, too few to hold out {count} and train on the "
            "rest. Add rows, or give held-out ones as test=..."
        )
    keys = [repr(row[prompt]).encode() for row in table.rows]
    order, end = scattered(keys), count
    while end < len(order) and keys[order[end]] == keys[order[count - 1]]:
        end += 1
    end = count if end == len(order) else end  # or nothing would be left to train on
    return table.take(sorted(order[end:])), table.take(sorted(order[:end]))


def halves(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    """Held-out rows that choose a champion, and those that score it. No prompt is in both, unless
    there is only one.
    """
    cuts = [i for i in range(1, len(rows)) if rows[i].text != rows[i - 1].text]
    cut = min(cuts, key=lambda i: abs(2 * i - len(rows)), default=len(rows) // 2)
    return rows[:cut], rows[cut:]


def fingerprint(rows: Iterable[Row]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for row in rows:
        for tokens in (row.prompt, *row.responses):
            digest.update(tokens.tobytes() + b"|")
        digest.update(repr(row.values.get("answer")).encode())
    return digest.hexdigest()
