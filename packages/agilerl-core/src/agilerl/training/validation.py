"""All of a manifest's problems at once, found by the very checks that begin a run.

Those stop at the first. So entries are added one by one to a manifest that passes, and each that
makes it fail is a problem.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agilerl.errors import NotFoundError, RunError, UsageError
from agilerl.runs import yaml
from agilerl.runs.manifest import plain_key
from agilerl.storage import PathLike
from agilerl.training.building import build
from agilerl.training.config import Config, Keywords
from agilerl.training.formats import ManifestFormat, format_of

MAX_ENTRIES = 1000
_OF_ENTRIES = {"probabilities", "rl_hp_selection", "encoder_config", "head_config"}
"""Besides the sections, the mappings whose entries are right or wrong each by itself."""
_STAND_INS = {"algorithm": "DQN", "environment": "CartPole-v1"}


class Entry(NamedTuple):
    keys: tuple[str, ...]
    """As the file spells them."""
    value: object

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(map(plain_key, self.keys))


class Fault(NamedTuple):
    message: str
    is_absent: bool = False


class Problem(NamedTuple):
    line: int
    message: str
    is_absent: bool
    """It is something that this machine lacks, such as a file, so the manifest may be right."""


Check = Callable[[Sequence[Entry]], Fault | None]
"""Gives the first fault of a manifest that has these entries."""
Faults = dict[tuple[str, ...], Fault]


def problems_of(file: PathLike) -> list[Problem]:
    """A file that cannot be read as YAML is a `UsageError`."""
    path = Path(file).expanduser()
    if not isinstance(content := yaml.read(path), dict) or not content:
        raise UsageError(f"{file} must hold the sections `algorithm` and `environment`.")
    if len(entries := list(_entries(content, ()))) > MAX_ENTRIES:
        raise UsageError(f"{file} has more than {MAX_ENTRIES:,} entries.")
    check = functools.partial(_fault, path, format_of(content))
    good, faults, can_build = _sort_settings(entries, functools.partial(check, False))
    if can_build:
        faults |= _building_faults(good, functools.partial(check, True))
    lines = yaml.key_lines(path)
    return sorted({Problem(_line(keys, lines), *fault) for keys, fault in faults.items()})


def _entries(mapping: Mapping[object, object], above: tuple[str, ...]) -> Iterator[Entry]:
    for key, value in mapping.items():
        keys = (*above, str(key))
        is_open = not above or (len(above) == 1 and plain_key(key) in _OF_ENTRIES)
        if is_open and isinstance(value, Mapping) and value:
            yield from _entries(value, keys)
        else:
            yield Entry(keys, value)


def _sort_settings(entries: Sequence[Entry], check: Check) -> tuple[list[Entry], Faults, bool]:
    """The entries that pass, the others' faults, and whether those name an algorithm and a task."""
    if check(entries) is None:
        return list(entries), {}, True
    faults, base = {}, [Entry((section, "name"), name) for section, name in _STAND_INS.items()]
    for place, section in enumerate(_STAND_INS):
        wanted = [(section, "name"), *[("environment", "dataset")] * place]
        own = [entry for entry in entries if entry.path in wanted and entry.value is not None]
        if place and not own:  # another format may name the task otherwise
            own = [e for e in entries if e.path[0] == section and not check([e, base[0]])]
        if fault := check([*own[:1], base[1 - place]]):
            faults[own[0].keys if own else (section,)] = fault
            # What belongs to an unknown algorithm cannot be judged.
            entries = [e for e in entries if e not in own and (place or not _is_algorithms(e))]
        else:
            base[place] = own[0]
    good, more = _grow(base, [entry for entry in entries if entry not in base], check)
    return good, faults | more, not faults


def _is_algorithms(entry: Entry) -> bool:
    return entry.path[0] == "algorithm" or entry.path[1:2] == ("rl_hp_selection",)


def _building_faults(entries: Sequence[Entry], check: Check) -> Faults:
    """Those that show only when the task and the agents are made."""
    if (fault := check(entries)) is None:
        return {}
    network = [entry for entry in entries if entry.path[0] == "network"]
    rest = [entry for entry in entries if entry not in network]
    if network and not fault.is_absent and check(rest) is None:
        return _grow(rest, network, check)[1]
    message = fault.message.partition(" Available:")[0]
    words = set(re.findall(r"\w+", message)) - {"name"}
    quoted = (e for e in entries if isinstance(e.value, str) and fault.is_absent)
    suspects = [
        *(e for e in quoted if e.path[0] != "algorithm" and str(e.value) in message),
        *(e for e in entries if e.path[-1] in words),
        *(e for e in entries if e.path == ("environment", "name")),
    ]
    return {suspects[0].keys if suspects else (): fault}


def _grow(good: list[Entry], others: Sequence[Entry], check: Check) -> tuple[list[Entry], Faults]:
    """An entry may need a later one, so those that fail are tried again while any other passes."""
    faults = {}
    for entry in others:
        if fault := check([*good, entry]):
            faults[entry.keys] = fault
        else:
            good = [*good, entry]
    if 0 < len(faults) < len(others):
        return _grow(good, [entry for entry in others if entry.keys in faults], check)
    return good, faults


def _fault(
    path: Path, format: ManifestFormat | None, builds: bool, entries: Sequence[Entry]
) -> Fault | None:
    content: dict[str, object] = {}
    for keys, value in entries:
        level = content
        for key in keys[:-1]:  # a stand-in may spell its section otherwise
            key = next((known for known in level if plain_key(known) == plain_key(key)), key)
            inner = level[key] if isinstance(level.get(key), dict) else {}
            assert isinstance(inner, dict)
            level[key] = level = inner
        if value is not None or keys[-1] not in level:
            level[keys[-1]] = value
    try:
        with _quiet():
            content = format.translate(content) if format else content
            config = Config.parse(path, Keywords(workers=0 if builds else None), content)
            if builds:
                build(config)[0].population.close()
    except (UsageError, RunError) as error:
        is_absent = builds and isinstance(error, NotFoundError)
        return Fault(str(error).removeprefix(f"{path}: "), is_absent)
    return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Or every trial would repeat a run's notices."""
    log = logging.getLogger("agilerl")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def _line(keys: tuple[str, ...], lines: Mapping[tuple[str, ...], int]) -> int:
    """An entry that is missing, or comes by a merge, has the line of its section."""
    return next((lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in lines), 1)
