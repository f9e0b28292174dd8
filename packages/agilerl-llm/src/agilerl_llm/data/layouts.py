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
    messages_in,
    parsed,
    with_system,
    without_other_tools,
    without_padding,
)
from agilerl_llm.data.tables import EVERY_COLUMN, MissingColumn, Table, no_value, read_splits
from agilerl_llm.data.transcript import shared_length
from agilerl_llm.data.user_code import brief

Splits = tuple[Table, Table | None]
_ALPACA = ("input", "history", SYSTEM)
_ALPACA_TEMPLATE = "### Instruction:\n{question}\n\n### Response:\n"


@dataclass(frozen=True)
class Layout:
    """`sources` has a dataset's column for each of a loader's, the prompt's first."""

    sources: Mapping[str, str]
    is_joined: bool = False
    """As in TRL, text is used as it is, and a response is encoded together with its prompt."""

    def fits(self, first: Mapping[str, object]) -> bool:
        return first.keys() >= set(self.sources.values())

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
        return replace(table, rows=rows, is_plain=self.is_joined and is_text)

    def columns_of(self, row: Mapping[str, object]) -> dict[str, object]:
        return {column: row[source] for column, source in self.sources.items()}


class Conversations(Layout):
    """The prompt's column has messages, perhaps with their system message in another."""

    def fits(self, first: Mapping[str, object]) -> bool:
        prompt = first.get(next(iter(self.sources.values())))
        messages = messages_in(prompt, "A conversation") or []
        return super().fits(first) and any(message["role"] == "user" for message in messages)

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
        history = parsed(cell) if isinstance(cell := row.get("history"), str) else cell
        said = [(SYSTEM, row[SYSTEM])] if str(row.get(SYSTEM) or "").strip() else []
        try:
            for question, answer in history or ():  # type: ignore[attr-defined]
                said += [("user", question), ("assistant", answer)]
        except (TypeError, ValueError):
            raise UsageError(f"history is a list of pairs of texts, not {brief(cell)}.") from None
        messages = [{"role": role, "content": text} for role, text in [*said, ("user", asked)]]
        return super().columns_of(row) | {next(iter(self.sources)): messages if said else asked}


class SharedStart(Layout):
    """Two whole texts. Their prompt is what they begin with alike, but for a last space."""

    def fits(self, first: Mapping[str, object]) -> bool:
        return super().fits(first) and bool(str(self.columns_of(first)["prompt"]).strip())

    def columns_of(self, row: Mapping[str, object]) -> dict[str, object]:
        chosen, rejected = str(row["chosen"]), str(row["rejected"])
        length = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        length = len(chosen[: max(length, 0)].removesuffix(" "))
        return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


class Continuations(Layout):
    """Responses that begin with a space are no turn of a chat. They go on from their prompt."""

    def convert(self, table: Table, optional: Sequence[str]) -> Table:
        is_joined = all(
            isinstance(text := row.get(column), str) and text[:1].isspace()
            for row in table.rows
            for column in _PAIR
        ) and not _has_messages(table.rows[0]["prompt"])
        return Layout(self.sources, is_joined).convert(table, optional)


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
) -> Splits:
    """`every_column` is for code in TRL's manner, to which a `prompt` comes before a `question`."""
    own, optional = layouts[0], (*optional, *OPTION_COLUMNS)
    read = functools.partial(
        read_splits, source, columns=columns, subset=subset, name=name, every_column=every_column
    )
    sources = [source for layout in layouts for source in layout.sources.values()]
    others = tuple(dict.fromkeys((*sources, *optional, *_ALPACA * (len(layouts) > 1))))
    named = set(columns) if isinstance(columns, Mapping) else set()
    missing, layout = None, None
    if every_column and not named & set(own.sources):
        layouts = [layouts[1], own, *layouts[2:]]
    elif named <= {*own.sources, *optional}:
        try:
            splits, layout = read(list(own.sources), optional), own
        except MissingColumn as error:
            missing = error
    if layout is None:
        try:
            splits = read((), others)
        except UsageError:
            if missing:
                raise missing from None
            raise
        layout = next((layout for layout in layouts if layout.fits(splits[0].rows[0])), None)
    if layout is None:
        shapes = dict.fromkeys(" and ".join(dict.fromkeys(one.sources.values())) for one in layouts)
        cause = missing or f"The columns of {splits[0].name} are not those of this algorithm."
        raise MissingColumn(f"{cause} These need no such mapping: {'; '.join(shapes)}.")
    train, test = (
        table and without_other_tools(layout.convert(without_padding(table), optional))
        for table in splits
    )
    assert train is not None
    return train, test
