"""Stops a run and resumes it as a new process would, and names whatever was lost."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agilerl.errors import UsageError
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, State
from agilerl.runs.folder import RunFolder
from agilerl.runs.journal import GenerationRow
from agilerl.testing.harness import (
    TrainKeywords,
    network_objects,
    require,
    require_equal,
    train_keywords,
)
from agilerl.testing.seeds import UNSEEDED, intercepting
from agilerl.testing.snapshots import ProcessState, Snapshot, as_data, attributes, differing
from agilerl.training import api

_Moment = tuple[str | int, ...]
"""Who is looked at, and when."""
_NOT_STATE = {"_seed_key"}
"""It serves only to build an agent."""


def check_resumes(algorithm: str, **options: object) -> None:
    """An evolving run that is stopped and resumed ends, bit for bit, as one that is not.

    So do the agents' attributes, and those of their classes and modules.
    """
    settings = {"training.score_episodes": 2, "tournament_selection.turnover": 0.5}
    keywords = train_keywords(algorithm, options, settings, population=2)
    if require_exact_resume(algorithm, keywords).unsaved:  # its owner may have been replaced
        require_exact_resume(algorithm, keywords | {"population": 1})


class Resumed(NamedTuple):
    journal: list[GenerationRow]
    unsaved: set[str]
    """The attributes that the resumed run lacked, and that made no difference."""


def require_exact_resume(
    algorithm: str, keywords: TrainKeywords, code: Sequence[object] = (), generations: int = 3
) -> Resumed:
    """`code` has further classes and functions that take part."""
    steps = generations * keywords["population"] * keywords["settings"]["training.evo_steps"]
    given = {"progress": False, **keywords, "steps": steps}
    again = network_objects(keywords)
    again |= {k: v for k, v in keywords.items() if k in ("task", "dataset", "selection")}
    again = {name: value for name, value in again.items() if not isinstance(value, str)}
    kind, name = registry().load("algorithm", algorithm), keywords.get("selection")
    strategy = registry().load("selection", name) if isinstance(name, str) else type(name)
    process, saved = ProcessState([kind, strategy, *code]), generations // 2
    straight, stopped, resumed = (_Watcher(kind, strategy, process) for _ in range(3))

    with tempfile.TemporaryDirectory() as folder:
        whole, parts = RunFolder(Path(folder, "whole")), RunFolder(Path(folder, "parts"))
        with straight.watching():
            journal = api.train(algorithm, **given, out=whole.path, callback=straight.note).journal
        with stopped.watching(stop=saved + 1):
            api.train(algorithm, **given, out=parts.path, callback=stopped.note)
        cause = f"Something uses {UNSEEDED}, or keeps state that outlives a run."
        rows = straight.rows[: len(stopped.rows)], stopped.rows
        require_equal(*rows, "Two runs have one seed, but their journal", cause)
        then = _moments(parts.read_checkpoint() or {})
        try:
            with resumed.watching(generation=saved):
                api.resume(parts.path, **again, progress=False, callback=resumed.note)
        except UsageError as error:
            raise AssertionError(f"The run cannot be resumed. {error}") from error
        expected, found = ((f.read_checkpoint() or {}) | {"seconds": 0} for f in (whole, parts))

    lost = _changes(straight.first, resumed.first, then)
    lost -= _changes(straight.first, stopped.first, then)  # such as a reading of the clock
    # What is only written, such as the last loss, is the same again by the end.
    lasting = lost & _changes(straight.last, resumed.last, _moments(expected))
    require(not lasting, _loss_of(lasting))
    require_equal(expected, found, "The resumed run's state", _loss_of(lost) if lost else "")
    return Resumed(journal, lost)


def _loss_of(names: Iterable[str]) -> str:
    return (
        f"A resumed run has lost {', '.join(sorted(names))}. Keep whatever changes in the agent or "
        "the strategy, and add it to their `state_dict` and `load_state_dict`."
    )


def _moments(checkpoint: State) -> list[_Moment]:
    generation = checkpoint["generation"]
    members = [("agent", state["index"], state["steps"][-1]) for state in checkpoint["members"]]
    return [*members, ("strategy", generation), ("process", generation)]


def _changes(
    a: Mapping[_Moment, Snapshot], b: Mapping[_Moment, Snapshot], moments: Iterable[_Moment]
) -> set[str]:
    return {name for at in moments if at in a and at in b for name in differing(a[at], b[at])}


class _Stop(BaseException):
    """As an interrupt would, it leaves the last generation's checkpoint."""


class _Watcher:
    """Looks at agents as they are saved or loaded, the strategy as it is asked, and the process."""

    def __init__(self, algorithm: type, strategy: type, process: ProcessState) -> None:
        self._algorithm, self._strategy, self._process = algorithm, strategy, process
        self.first: dict[_Moment, Snapshot] = {}
        self.last: dict[_Moment, Snapshot] = {}
        self.rows: list[dict[str, object]] = []

    @contextlib.contextmanager
    def watching(self, generation: int = 0, stop: int | None = None) -> Iterator[None]:
        """A run that begins after `generation`, and is stopped before it can save `stop`."""
        self._generation, self._stop = generation, stop
        self._process.reset()
        self._see_process()
        with (
            intercepting(self._algorithm, ("state_dict", "load_state_dict"), self._copying),
            intercepting(self._strategy, ("propose", "parents"), self._proposing),
            contextlib.suppress(_Stop),
        ):
            yield

    def note(self, row: Mapping[str, object]) -> None:
        self._generation += 1
        self.rows.append({**row, "seconds": 0})
        self._see_process()
        if self._generation == self._stop:
            raise _Stop

    def _copying(self, method: Callable[..., object], agent: Algorithm, *args: object) -> object:
        result, own = method(agent, *args), attributes(agent)
        defaults = {name: as_data(getattr(type(agent), name, None)) for name in own}
        own = {name: own[name] for name in differing(own, defaults) - _NOT_STATE}
        self._see(("agent", agent.index, agent.steps[-1]), "the agent's `{}`", own)
        return result

    def _proposing(self, method: Callable[..., object], strategy: object, *args: object) -> object:
        label = "the strategy's `{}`"
        self._see(("strategy", self._generation), label, attributes(strategy))
        result = method(strategy, *args)
        self.last["strategy", self._generation + 1] = _named(label, attributes(strategy))
        return result

    def _see_process(self) -> None:
        label = "`{}`, which belongs to a class or module"
        self._see(("process", self._generation), label, self._process.snapshot())

    def _see(self, moment: _Moment, label: str, snapshot: Snapshot) -> None:
        self.last[moment] = _named(label, snapshot)
        self.first.setdefault(moment, self.last[moment])


def _named(label: str, snapshot: Snapshot) -> Snapshot:
    return {label.format(name): data for name, data in snapshot.items()}
