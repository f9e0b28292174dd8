"""The shapes that datasets come in, TRL's, Alpaca's and ShareGPT's, as a loader's own columns."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from agilerl.plugin_api import UsageError
from agilerl_llm.data.formats import JOINED
from agilerl_llm.data.messages import (
    OPTION_COLUMNS,
    SYSTEM,
    Message,
    Messages,
    messages_in,
    parsed,
    with_system,
    without_other_tools,
    without_padding,
)
from agilerl_llm.data.tables import EVERY_COLUMN, Chunk, MissingColumn, Table, no_value, read_splits
from agilerl_llm.data.transcript import shared_length
from agilerl_llm.data.user_code import brief

Splits = tuple[Table, Table | None]
_ALPACA = ("input", "history", SYSTEM)
_LIKE_A_PROMPT = ("question", "query", "problem", "input", "context")
_PICTURES = ("image", "images")
_ALPACA_TEMPLATE = "### Instruction:\n{question}\n\n### Response:\n"


@dataclass(frozen=True)
class Layout:
    """`sources` has a dataset's column for each of a loader's, the prompt's first."""

    sources: Mapping[str, str]
    is_joined: bool = False
    """As in TRL, text is used as it is, and a response is encoded together with its prompt."""

    def fits(self, table: Table) -> bool:
        return table.rows[0].keys() >= set(self.sources.values())

    def settled(self, table: Table) -> "Layout":
        """With all that depends on the rows decided by these, for further rows too."""
        return self

    def convert(self, table: Table, optional: Sequence[str]) -> Table:
        rows = []
        for position, row in enumerate(table.rows):
            if missing := [source for source in self.sources.values() if row.get(source) is None]:
                raise no_value(missing[0], table.where(position))
            kept = {key: row[key] for key in (*optional, EVERY_COLUMN) if key in row}
            try:
                rows.append(
                    self.columns_of(row) | kept | ({JOINED: True} if self.is_joined else {})
                )
            except UsageError as error:
                raise UsageError(f"In {table.where(position)}: {error}") from None
        is_text = not _has_messages(rows[0][next(iter(self.sources))])
        return replace(table, rows=rows, is_plain=self.is_joined and is_text, layout=self)

    def columns_of(self, row: Mapping[str, object]) -> dict[str, object]:
        return {column: row[source] for column, source in self.sources.items()}


class Conversations(Layout):
    """The prompt's column has messages, perhaps with their system message in another."""

    def fits(self, table: Table) -> bool:
        column = next(iter(self.sources.values()))
        messages = messages_in(table.rows[0].get(column), "A conversation") or []
        # Without a user's turn, `chosen` is only a response, and its prompt is elsewhere.
        return super().fits(table) and any(
            column != "chosen" or m["role"] == "user" for m in messages
        )

    def convert(self, table: Table, optional: Sequence[str]) -> Table:
        prompt = next(iter(self.sources.values()))
        wholes = self.sources.values() if prompt == "chosen" else [prompt]
        return super().convert(with_system(table, list(dict.fromkeys(wholes))), optional)


class Instructions(Layout):
    """Alpaca's: an `instruction`, perhaps an `input`, a `system` message and a `history`."""

    def convert(self, table: Table, optional: Sequence[str]) -> Table:
        table = super().convert(table, optional)
        column = next(iter(self.sources))
        is_text = all(isinstance(row[column], str) for row in table.rows)
        return replace(table, template=_ALPACA_TEMPLATE if is_text else None)

    def columns_of(self, row: Mapping[str, object]) -> dict[str, object]:
        parts = (str(row[key]) for key in ("instruction", "input") if row.get(key) is not None)
        asked = "\n\n".join(part for part in parts if part.strip())
        messages = [_said(SYSTEM, row[SYSTEM])] if str(row.get(SYSTEM) or "").strip() else []
        messages += _history(row.get("history"))
        prompt = [*messages, _said("user", asked)] if messages else asked
        return super().columns_of(row) | {next(iter(self.sources)): prompt}


def _said(role: str, text: object) -> Message:
    return {"role": role, "content": text}


def _history(cell: object) -> Messages:
    """From pairs of a question and its answer, or from messages."""
    if not (given := parsed(cell) if isinstance(cell, str) else cell):
        return []
    if messages := messages_in(given, "history"):
        return messages
    if isinstance(given, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in given):
        return [
            _said(*turn) for pair in given for turn in zip(("user", "assistant"), pair, strict=True)
        ]
    raise UsageError(f"history is a list of pairs of texts, not {brief(cell)}.")


class SharedStart(Layout):
    """Two whole texts. Their prompt is what they begin with alike, but for a last space."""

    def fits(self, table: Table) -> bool:
        """Not if the prompt is plainly elsewhere, or if most pairs have no start in common."""
        if not super().fits(table) or table.rows[0].keys() & set(_LIKE_A_PROMPT):
            return False
        prompts = (str(self.columns_of(row)["prompt"]) for row in table.rows)
        return 2 * sum(bool(prompt.strip()) for prompt in prompts) >= len(table)

    def columns_of(self, row: Mapping[str, object]) -> dict[str, object]:
        chosen, rejected = str(row["chosen"]), str(row["rejected"])
        length = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        length = len(chosen[: max(length, 0)].removesuffix(" "))
        return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


class Continuations(Layout):
    """Responses that begin with a space are no turn of a chat. They go on from their prompt."""

    def settled(self, table: Table) -> Layout:
        is_joined = all(
            isinstance(text := row.get(column), str) and text[:1].isspace()
            for row in table.rows
            for column in _PAIR
        ) and not _has_messages(table.rows[0]["prompt"])
        return Layout(self.sources, is_joined)


def _has_messages(value: object) -> bool:
    with contextlib.suppress(UsageError):  # which is raised with its row when that is encoded
        return messages_in(value, "A prompt") is not None
    return True


_PAIR = {"chosen": "chosen", "rejected": "rejected"}
EXAMPLES = (
    Layout({"prompt": "prompt", "target": "target"}),
    Layout({"prompt": "prompt", "target": "completion"}, is_joined=True),
    *(Conversations({"prompt": name, "target": name}) for name in ("messages", "conversations")),
    Instructions({"prompt": "instruction", "target": "output"}),
    Layout({"prompt": "text", "target": "text"}, is_joined=True),
)
PREFERENCES = (
    Continuations({"prompt": "prompt", **_PAIR}),
    Instructions({"prompt": "instruction", **_PAIR}),
    Conversations({"prompt": "chosen", **_PAIR}),
    Conversations({"prompt": "conversations", **_PAIR}),
    SharedStart({"prompt": "chosen", **_PAIR}, is_joined=True),
)
PROMPTS = (
    Layout({"question": "question"}),
    Layout({"question": "prompt"}, is_joined=True),
    Instructions({"question": "instruction", "answer": "output"}),
    Instructions({"question": "instruction"}),
)
DIALOGUES = (Layout({"messages": "messages"}),)
"""In each, the first is the loader's own, and the others are tried in their order."""


def read_layout(
    source: object,
    layouts: Sequence[Layout],
    optional: Sequence[str],
    columns: Mapping[str, str] | None,
    name: str,
    subset: str | None,
    every_column: bool = False,
    prompt_first: bool = False,
) -> Splits:
    """`prompt_first` is for code in TRL's manner, to which a `prompt` comes before a `question`."""
    own, optional = layouts[0], (*optional, *OPTION_COLUMNS)
    read = functools.partial(
        read_splits, source, columns=columns, subset=subset, name=name, every_column=every_column
    )
    sources = [source for layout in layouts for source in layout.sources.values()]
    hints = (*_ALPACA, *_LIKE_A_PROMPT, *_PICTURES) if layouts[1:] else ()
    named = set(columns) - set(optional) if isinstance(columns, Mapping) else set()
    known = source.layout if isinstance(source, Chunk) else None
    missing, layout = None, None
    if prompt_first and not named & set(own.sources):
        layouts = [layouts[1], own, *layouts[2:]]
    elif named <= set(own.sources) and (known is None or known.sources == own.sources):
        try:
            splits, layout = read(list(own.sources), optional), known or own
        except MissingColumn as error:
            missing = error
    if layout is None:
        try:
            splits = read((), tuple(dict.fromkeys((*sources, *optional, *hints))))
        except UsageError:
            if missing:
                raise missing from None
            raise
        first, meant = (
            splits[0],
            (one for one in layouts if named <= {*one.sources.values(), *_ALPACA}),
        )
        layout = known or next((one for one in meant if one.fits(first)), None)
        if any(row.get(column) for row in first.rows for column in _PICTURES):
            raise UsageError(
                f"{first.name} has images, but only text is learned. Remove that column."
            )
    if layout is None:
        shapes = dict.fromkeys(" and ".join(dict.fromkeys(one.sources.values())) for one in layouts)
        cause = missing or f"The columns of {splits[0].name} are not those of this algorithm."
        raise MissingColumn(f"{cause} These need no such mapping: {'; '.join(shapes)}.")
    layout = layout.settled(splits[0])
    train, test = (
        table and without_other_tools(layout.convert(without_padding(table), optional))
        for table in splits
    )
    assert train is not None
    return train, test
