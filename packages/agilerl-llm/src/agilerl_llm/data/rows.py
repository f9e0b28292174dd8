"""A table's rows as tokens, within a limit of length."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_llm.data.chat import Chat, Example
from agilerl_llm.data.code import brief
from agilerl_llm.data.messages import messages_in
from agilerl_llm.data.tables import Table
from agilerl_llm.data.transcript import Transcript

_log = logging.getLogger("agilerl")
_NAMED = 3
_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Row:
    where: str
    values: dict[str, Any]
    text: str
    prompt: np.ndarray
    responses: tuple[Transcript, ...]
    """Each with its prompt."""


def encode(
    table: Table,
    chat: Chat,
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
    announce_dropped(dropped, table, role)
    if cut:
        _log.warning(
            "Cut %d rows of %s to the limit of %d tokens, so their ends are not learned. The first "
            "is %s.",
            *(len(cut), role, limit, cut[0]),
        )
    return rows


def _examples(table: Table, chat: Chat, prompt: str, responses: Sequence[str]) -> Iterator[Example]:
    talks = chat.version > 1 and _holds_conversations(table, prompt, responses)
    drafts = []
    for position, values in enumerate(table.rows):
        try:
            if talks and (given := values[prompt]) == []:
                values = values | {prompt: ""}
            elif talks and not messages_in(given, "A conversation") and str(given).strip():
                raise UsageError(f"Other rows are lists of messages, but this is {brief(given)}.")
            drafts.append(chat.draft(values, prompt, responses))
        except UsageError as error:
            raise UsageError(f"In {table.where(position)}: {error}") from None
        if len(drafts) == _AT_ONCE:
            yield from chat.examples(drafts)
            drafts = []
    yield from chat.examples(drafts)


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


def announce_dropped(dropped: Mapping[str, str], table: Table, role: str) -> None:
    """`dropped` maps each such row's place to the reason."""
    named = "; ".join(f"{where} ({why})" for where, why in list(dropped.items())[:_NAMED])
    named += ", and more" * (len(dropped) > _NAMED)
    if len(dropped) == len(table):
        raise UsageError(f"No row of {table.name} can be used: {named}.")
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
