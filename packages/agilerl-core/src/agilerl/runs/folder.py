"""A run's folder: where each part is kept, and which process may write it."""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

import filelock
import yaml

from agilerl import storage
from agilerl.distributed import Ranks
from agilerl.errors import UsageError
from agilerl.protocols import Algorithm, GenerationRecord, State
from agilerl.redaction import HIDDEN, holds_secrets, with_home
from agilerl.runs.checkpoints import Checkpoints
from agilerl.runs.history import History, generation_record
from agilerl.runs.journal import GenerationRow, Journal, generation_of
from agilerl.runs.manifest import Manifest
from agilerl.runs.yaml import read as read_yaml

_log = logging.getLogger("agilerl")
_P = ParamSpec("_P")
_T = TypeVar("_T")


def _on_main(
    method: Callable[Concatenate["RunFolder", _P], _T],
) -> Callable[Concatenate["RunFolder", _P], _T]:
    """Every process calls the method. The main one runs it, and all get its result."""

    @functools.wraps(method)
    def shared(folder: "RunFolder", /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return folder._ranks.on_main(lambda: method(folder, *arguments, **keywords))

    return shared


class RunFolder:
    """In a data-parallel run, all of `ranks` make the same calls and only the main one writes."""

    def __init__(self, path: storage.PathLike, ranks: Ranks | None = None) -> None:
        self.path, self._ranks = Path(path).expanduser(), ranks or Ranks()
        self.config = self.path / "config.yaml"
        self.journal = Journal(self.path / "journal.jsonl")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.best = self.path / "best" / "agent.safetensors"
        self.start = self.path / "start.safetensors"
        self.seeds = self.path / "seeds.json"
        """Only in a folder that holds a run for each of several seeds."""
        self.report = self.path / "report.html"
        self.schedule = self.path / "schedule.yaml"

    @classmethod
    def claim(cls, label: str, ranks: Ranks) -> Self:
        """A new folder under `runs`, named after `label`."""
        return cls(ranks.on_main(lambda: _new_folder(label)), ranks)

    @property
    def resume_command(self) -> str:
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        return join(["agilerl", "resume", str(self.path)])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process ends, in whatever way."""
        with contextlib.ExitStack() as held:
            self._lock(held)
            yield

    @_on_main
    def _lock(self, held: contextlib.ExitStack) -> None:
        try:
            held.enter_context(filelock.FileLock(self.path / ".lock").acquire(blocking=False))
        except filelock.Timeout:
            raise UsageError(
                f"Another process is training in {self.path}. Stop it, or wait for it to end."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None

    @_on_main
    def refuse_if_taken(self) -> None:
        parts = (
            self.config,
            self.journal.path,
            self.checkpoints.path,
            self.best.parent,
            self.seeds,
        )
        if any(part.exists() for part in parts):
            raise UsageError(
                f"{self.path} already holds a run. Choose another folder, or go on with: "
                f"{self.resume_command}"
            )

    @_on_main
    def write_manifest(self, manifest: Manifest) -> None:
        try:
            text = yaml.safe_dump(manifest.data(), sort_keys=False, allow_unicode=True)
            storage.write_atomically(self.config, text.encode(), holds_secrets(manifest.data()))
        except yaml.YAMLError as error:
            raise UsageError(f"A setting must be plain data, not {error.args[-1]!r}.") from None

    @_on_main
    def write_seeds(self, seeds: Iterable[int]) -> None:
        storage.write_atomically(self.seeds, json.dumps(list(seeds)).encode())

    def by_seed(self) -> dict[int, Path]:
        """The folders of its runs, if it holds several. Some may not have begun."""
        if not os.path.isfile(self.seeds):  # noqa: PTH113, as Path raises for a long name
            return {}
        with storage.interpreting(self.seeds):
            seeds = list(map(int, json.loads(self.seeds.read_bytes())))
        return {seed: self.path / f"seed-{seed}" for seed in seeds}

    def refuse_several(self) -> None:
        if paths := self.by_seed().values():
            first = next(iter(paths))
            raise UsageError(f"{self.path} holds a run for each seed. Name one, such as {first}.")

    @_on_main
    def save_start(self, agent: State) -> None:
        """A resumed run needs the agent that it started from, whose own file may be gone."""
        storage.save(self.start, "agent", agent, private=True)

    def read_manifest(self) -> Manifest:
        if not self.config.is_file():
            cause = "it has no config.yaml" if self.path.exists() else "it does not exist"
            raise UsageError(f"{self.path} is not a run folder: {cause}.")
        return Manifest.check(read_yaml(self.config), str(self.config))

    def manifest_to_resume(self) -> Manifest:
        """A config.yaml that is lost comes back from the journal."""
        settings = self.journal.settings() if self.path.is_dir() else None
        if settings and (not self.config.exists() or _is_wiped(self.config)):
            if HIDDEN in json.dumps(settings).replace(f"{HIDDEN}_", ""):
                raise UsageError(
                    f"{self.config} is lost. The settings are in the journal's last start row, "
                    "but for their secrets. Write those settings back, with the secrets."
                )
            _log.warning("%s is lost, so it is restored from the journal.", self.config)
            self.write_manifest(Manifest.check(with_home(settings), str(self.journal.path)))
        try:
            return self.read_manifest()
        except UsageError as error:
            advice = " If the file is damaged, delete it: the journal has its settings."
            raise UsageError(f"{error}{advice * bool(settings)}") from None

    def read_checkpoint(self) -> State | None:
        reached = max(map(generation_of, self.journal), default=0)
        return self.checkpoints.read(reached, mapped=self._ranks.count > 1)

    def save_checkpoint(
        self, generation: int, state_dict: Callable[[], State], is_sharded: bool = False
    ) -> None:
        if is_sharded:
            with self._ranks.gathered(state_dict(), self.path) as state:
                self.save_checkpoint(generation, lambda: state)
        else:
            self._ranks.on_main(lambda: self.checkpoints.save(generation, state_dict()))

    def save_best(self, agent: Algorithm, is_sharded: bool = False) -> None:
        if self._ranks.is_main or is_sharded:
            agent.save_checkpoint(self.best)

    def continue_from(self, generation: int, manifest: Manifest) -> None:
        """Record a resumed run's settings, and drop the journal's rows after its checkpoint."""
        if len(set(self._ranks.each(generation))) > 1:
            raise UsageError(f"The processes see different runs in {self.path}. Share it.")
        self.write_manifest(manifest)
        self._ranks.on_main(lambda: self.journal.rewind(generation))

    @_on_main
    def generations(self, offset: int = 0) -> tuple[list[GenerationRow], int]:
        """The main process's, so that all decide alike. See `Journal.generations_from`."""
        return self.journal.generations_from(offset)

    def history(self, finished: int) -> History:
        """It follows the journal, which has `finished` generations now. Each row is read once."""
        offset = 0

        def read_new() -> list[GenerationRecord]:
            nonlocal offset
            rows, offset = self.generations(offset)
            with storage.interpreting(self.journal.path):
                return list(map(generation_record, rows))

        return History(read_new, finished)


def _new_folder(label: str) -> Path:
    """Making the folder is what claims its name, so two runs never share one."""
    stem = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:80]
    for count in itertools.count(1):
        path = Path("runs", f"{stem}-{count}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"Cannot make {path}: {error.strerror}. Choose `out`.") from None
        break
    return path


def _is_wiped(path: Path) -> bool:
    """As a power cut leaves a file: empty, or all zeros."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return not file.read(4096).strip(b"\0")
    return False
