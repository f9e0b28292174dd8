"""Where each part of a run is kept."""

import itertools
import logging
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Self

import yaml

from agilerl import _storage
from agilerl._errors import UsageError
from agilerl.protocols import State
from agilerl.runs import _yaml
from agilerl.runs._journal import Journal
from agilerl.runs._manifest import Manifest

_log = logging.getLogger("agilerl")
_KEPT_CHECKPOINTS = 2


class RunFolder:
    def __init__(self, path: _storage.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.journal = Journal(self.path / "journal.jsonl")
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best" / "agent.safetensors"

    @classmethod
    def claim(cls, label: str) -> Self:
        """A new folder under `runs`. Making it is the claim, so two runs never share one."""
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
        return cls(path)

    @property
    def resume_command(self) -> str:
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        return join(["agilerl", "resume", str(self.path)])

    def refuse_if_taken(self) -> None:
        parts = (self.config, self.journal.path, self.checkpoints, self.best.parent)
        if any(part.exists() for part in parts):
            raise UsageError(
                f"{self.path} already holds a run. Choose another folder, or go on with: "
                f"{self.resume_command}"
            )

    def write_manifest(self, manifest: Manifest) -> None:
        try:
            text = yaml.safe_dump(manifest.data(), sort_keys=False, allow_unicode=True)
            _storage.write_atomically(self.config, text.encode())
        except yaml.YAMLError as error:
            raise UsageError(f"A setting must be plain data, not {error.args[-1]!r}.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def read_manifest(self) -> Manifest:
        if not self.config.is_file():
            raise UsageError(f"{self.path} is not a run folder: it has no config.yaml.")
        return Manifest.check(_yaml.read(self.config), str(self.config))

    def save_checkpoint(self, generation: int, state: State) -> None:
        newest = self.checkpoints / f"generation-{generation:06}.safetensors"
        _storage.save(newest, "checkpoint", state)
        saved = self._saved()
        for old in saved[saved.index(newest) + _KEPT_CHECKPOINTS :]:
            old.unlink()

    def read_checkpoint(self) -> State | None:
        """The newest one that is whole, or None if the run has not reached its first."""
        failures = []
        for path in self._saved():
            try:
                state = _storage.read(path, "checkpoint")
            except _storage.DamagedFileError as failure:
                failures.append(str(failure))
                continue
            if failures:
                _log.warning("%s Going on from %s.", " ".join(failures), path.name)
            return state
        if failures:
            raise UsageError(f"No checkpoint can be read. {' '.join(failures)}")
        if any(event.get("generation", 0) > 1 for event in self.journal.events()):
            raise UsageError(f"The checkpoints in {self.checkpoints} are missing.")
        return None

    def _saved(self) -> list[Path]:
        paths = self.checkpoints.glob("generation-*.safetensors")
        return sorted(paths, key=lambda path: (len(path.name), path.name), reverse=True)
