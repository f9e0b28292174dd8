"""Reduces a journal to what the page draws. It holds one row of the journal at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agilerl.errors import UsageError
from agilerl.redaction import without_secrets
from agilerl.report.page.series import (
    Number,
    Series,
    SeriesGroup,
    brief,
    dotted,
    exact,
    number,
    optional_number,
    shortened,
)
from agilerl.report.scalars import ranked_members
from agilerl.runs.history import champion_line
from agilerl.runs.journal import ChampionRow, GenerationRow, Journal, MemberRow, ResultRow, StartRow
from agilerl.storage import interpreting

_SAMPLED_GENERATIONS = 50
_SHOWN_OTHERWISE = ("new_regret", "population_regret")


def digest(journal: Journal, detailed: bool) -> dict[str, object]:
    """A comparison needs no details. The page's scripts rely on the types checked here."""
    with interpreting(journal.path):
        outline = _Outline(journal)
        curves, details = _Curves(), _Details(outline) if detailed else None
        # The run may append rows meanwhile.
        rows = (row for row in journal if row["event"] == "generation")
        for row in itertools.islice(rows, outline.length):
            indices = [member["index"] for member in row["members"]]
            index = outline.line.get(row["generation"])
            ancestor = indices.index(index) if index in indices else None
            curves.add(row, ancestor)
            if details:
                details.add(row, ancestor)
        return outline.data() | curves.data() | (details.data() if details else {})


class _Outline:
    """A first pass, since the champion's line is known only at the end."""

    def __init__(self, journal: Journal) -> None:
        self._starts: list[StartRow] = []
        self.length = 0
        self._result: ResultRow | None = None
        self._champion: ChampionRow | None = None
        self.line = champion_line(self._generations(journal))
        if not self._starts:
            raise UsageError(f"{journal.path} does not record the start of a run.")
        self.start: StartRow = without_secrets(self._starts[-1])  # an old journal holds secrets

    def _generations(self, journal: Journal) -> Iterator[GenerationRow]:
        for row in journal:
            if row["event"] == "start":
                self._starts.append(row)
                self._result = None
            elif row["event"] == "result":
                self._result = row
            elif row["event"] == "generation":
                self.length, self._champion = self.length + 1, row["champion"]
                yield row

    def data(self) -> dict[str, object]:
        start, champion, result = self.start, self._champion, self._result
        settings = dotted(start["settings"])
        return {
            "algorithm": exact(start["algorithm"]),
            "task": exact(start["task"]),
            **_numbers(start, "population", "budget"),
            "measure": exact(start.get("measure", "")),
            "target": optional_number(settings.get("training.target_score")),
            # A page gets passed around, and a reporter's options may hold a key.
            "settings": [[k, exact(v)] for k, v in settings.items() if k[:10] != "reporters."],
            "champion": _numbers(champion, "index", "generation", "score") if champion else None,
            "result": result
            and _numbers(result, "score", "score_std", "steps", "seconds")
            | {"solved": bool(result["solved"]), "faults": number(result.get("faults", 0))}
            | {key: exact(result.get(key, "")) for key in ("verdict", "caveat")}
            | {"parts": [[name, number(v)] for name, v in result.get("parts", {}).items()]},
        }


class _Curves:
    """What runs are compared by."""

    def __init__(self) -> None:
        self._totals: dict[str, list[Number]] = {"generation": [], "steps": [], "seconds": []}
        self._fitness = Series()
        self._scores: list[Number | None] = []
        self._regrets: list[Number | None] = []

    def add(self, row: GenerationRow, ancestor: int | None) -> None:
        members, champion = row["members"], row["champion"]
        for key, value in _numbers(row, *self._totals).items():
            self._totals[key].append(value)
        fitness = [optional_number(member["fitness"]) for member in members]
        self._fitness.add(len(self._scores), fitness, ancestor)
        self._scores.append(optional_number(champion["score"]) if champion else None)
        # Summed here, since workers do not know the whole population's regret.
        regrets = [member["metrics"].get("new_regret") for member in members]
        known = [regret for regret in regrets if regret is not None]
        self._regrets.append(number(sum(known)) if known else None)

    def data(self) -> dict[str, object]:
        return self._totals | {
            "fitness": self._fitness.band(len(self._scores)),
            "scores": self._scores,
            "regrets": self._regrets if set(self._regrets) - {None} else None,
        }


class _Details:
    """What the page of a single run adds."""

    def __init__(self, outline: _Outline) -> None:
        start = outline.start
        self._length, self._champion_generation = 0, max(outline.line, default=None)
        self._family = _Family(start["population"], list(map(exact, start["searched"])))
        self._size = Series()
        self._parts, self._hyperparameters, self._metrics = (
            SeriesGroup(),
            SeriesGroup(),
            SeriesGroup(),
        )
        self._sampled = _spread(outline.length, _SAMPLED_GENERATIONS)
        self._samples: list[dict[str, object]] = []
        self._shapes: list[list[str]] = []

    def add(self, row: GenerationRow, ancestor: int | None) -> None:
        members, position = row["members"], self._length
        self._length += 1
        self._family.add(members, ancestor)
        self._size.add(position, [member["parameters"] for member in members], ancestor)
        self._parts.add(position, [member.get("parts", {}) for member in members], ancestor)
        self._hyperparameters.add(position, [m["hyperparameters"] for m in members], ancestor)
        self._metrics.add(position, list(map(_charted, members)), ancestor)
        is_champion = row["generation"] == self._champion_generation
        if is_champion or position in self._sampled:
            self._sample(row, ancestor)
        if is_champion and ancestor is not None:
            networks = members[ancestor]["architecture"]
            self._shapes = [[name, _shapes(shapes)] for name, shapes in networks.items()]

    def _sample(self, row: GenerationRow, ancestor: int | None) -> None:
        member = ranked_members(row)[0] if ancestor is None else row["members"][ancestor]
        samples = [
            {key: exact(without_secrets(sample[key])) for key in ("prompt", "completion")}
            | {"reward": optional_number(sample["reward"])}
            for sample in _completions(member)
        ]
        if samples:
            source = {"generation": row["generation"], "member": member["index"]}
            self._samples.append(source | {"on_line": ancestor is not None, "samples": samples})

    def data(self) -> dict[str, object]:
        length, every = self._length, self._hyperparameters.series.items()
        return {
            "family": self._family.data(),
            "size": self._size.band(length),
            "parts": self._parts.bands(length),
            "metrics": self._metrics.bands(length),
            "evolved": [
                {"name": name, "band": series.band(length), "choices": series.choices(length)}
                for name, series in every
                if series.varies
            ],
            "fixed": [[name, brief(series.first)] for name, series in every if not series.varies],
            "samples": self._samples,
            "shapes": self._shapes,
        }


def _numbers(row: Mapping[str, object], *keys: str) -> dict[str, Number]:
    return {key: number(row[key]) for key in keys}


def _spread(length: int, count: int) -> set[int]:
    """Up to `count` even positions, with the first and the last."""
    return {round(i * (length - 1) / (count - 1)) for i in range(count)}


def _completions(member: MemberRow) -> list[dict[str, object]]:
    """A plugin may mean something else by `samples`."""
    samples = member["metrics"].get("samples")
    if type(samples) is not list:
        return []
    return [sample for sample in samples if type(sample) is dict and "completion" in sample]


def _charted(member: MemberRow) -> dict[str, object]:
    left_out = (*_SHOWN_OTHERWISE, "samples") if _completions(member) else _SHOWN_OTHERWISE
    return {name: value for name, value in member["metrics"].items() if name not in left_out}


def _shapes(matrices: Mapping[str, list[int]]) -> str:
    shapes = ("\N{MULTIPLICATION SIGN}".join(map(str, shape)) for shape in matrices.values())
    return shortened(", ".join(shapes))


class _Family:
    """The family tree: a track for each living member, and what changed at its birth."""

    def __init__(self, population: Number, searched: Sequence[str]) -> None:
        self._population, self._searched = population, searched
        self._tracks: list[list[Number | None]] = []
        """By generation, each track's member. A smaller generation leaves some empty."""
        self._fitness: list[list[Number | None]] = []
        self._line: list[int | None] = []
        self._members: dict[Number, dict[str, object]] = {}

    def add(self, members: Sequence[MemberRow], ancestor: int | None) -> None:
        living = {number(member["index"]): member for member in members}
        if not 0 < len(living) == len(members) <= self._population:
            raise ValueError(f"a generation must have 1 to {self._population} distinct members")
        for index, member in living.items():
            if index not in self._members:
                self._members[index] = self._birth(member)
        first: list[Number | None] = [*living, *[None] * (int(self._population) - len(living))]
        tracks = self._next_tracks(living) if self._tracks else first
        fitness = {index: optional_number(member["fitness"]) for index, member in living.items()}
        self._tracks.append(tracks)
        self._fitness.append([None if index is None else fitness[index] for index in tracks])
        self._line.append(None if ancestor is None else tracks.index(members[ancestor]["index"]))

    def data(self) -> dict[str, object]:
        return {
            "searched": self._searched,
            "tracks": self._tracks,
            "fitness": self._fitness,
            "line": self._line,
            "members": list(self._members.values()),
        }

    def _next_tracks(self, living: Mapping[Number, MemberRow]) -> list[Number | None]:
        """A survivor keeps its track. Copies fill the free ones in their parents' order, so that
        their edges never cross each other."""
        before = {index: track for track, index in enumerate(self._tracks[-1])}
        copies = [index for index in living if index not in before]
        waiting = iter(sorted(copies, key=lambda index: before.get(living[index]["parent"], 0)))
        return [index if index in living else next(waiting, None) for index in self._tracks[-1]]

    def _birth(self, member: MemberRow) -> dict[str, object]:
        parent, size = optional_number(member["parent"]), number(member["parameters"])
        changes = describe_mutation(member["mutation"])
        if parent in self._members and (before := self._members[parent]["size"]) != size:
            changes.append(f"weights {before:,} → {size:,}")
        return {
            "index": member["index"],
            "parent": None if parent == member["index"] else parent,
            **({"fresh": True} if parent is None and self._tracks else {}),
            "label": "" if member["mut"] in (None, "None") else brief(member["mut"]),
            "changes": changes,
            "size": size,
            "values": [brief(member["hyperparameters"].get(name)) for name in self._searched],
        }


def describe_mutation(mutation: Mapping[str, Any] | None) -> list[str]:
    """A line for each change. A plugin's mutation may record anything."""
    if mutation is None:
        return []
    kind = brief(mutation["kind"])
    if mutation.get("skipped"):
        return [f"{kind} could not apply"]
    if kind == "rl_hp_mut":
        return [f"{k} {brief(a)} → {brief(b)}" for k, (a, b) in mutation["changes"].items()]
    if kind == "arch_mut":
        return [_call(brief(mutation["method"]), mutation["arguments"])]
    if kind == "growth":
        return ["growth"]
    if kind == "act_mut":
        return [f"activation → {brief(mutation['activation'])}"]
    if kind == "params_mut":
        return [f"noise of {brief(mutation['mutation_sd'])} on the weights"]
    return [_call(kind, {key: value for key, value in mutation.items() if key != "kind"})]


def _call(name: str, arguments: Mapping[str, object]) -> str:
    shown = ", ".join(
        f"{len(value)} units" if key == "units" and type(value) is list else f"{key} {brief(value)}"
        for key, value in arguments.items()
        if key != "seed"
    )
    return f"{name} ({shown})" if shown else name
