"""Where each part of a run is kept."""

import contextlib
import itertools
import json
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import filelock
import yaml

from agilerl import storage
from agilerl.errors import UsageError
from agilerl.protocols import State
from agilerl.redaction import HIDDEN, holds_secrets, with_home
from agilerl.runs import yaml as _yaml
from agilerl.runs.checkpoints import Checkpoints
from agilerl.runs.journal import Journal
from agilerl.runs.manifest import Manifest

_log = logging.getLogger("agilerl")


class RunFolder:
    def __init__(self, path: storage.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.journal = Journal(self.path / "journal.jsonl")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.best = self.path / "best" / "agent.safetensors"
        self.report = self.path / "report.html"
        self.schedule = self.path / "schedule.yaml"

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

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process ends, in whatever way."""
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(
                f"Another process is training in {self.path}. Stop it, or wait for it to end."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None
        with held:
            yield

    def refuse_if_taken(self) -> None:
        parts = (self.config, self.journal.path, self.checkpoints.path, self.best.parent)
        if any(part.exists() for part in parts):
            raise UsageError(
                f"{self.path} already holds a run. Choose another folder, or go on with: "
                f"{self.resume_command}"
            )

    def write_manifest(self, manifest: Manifest) -> None:
        try:
            text = yaml.safe_dump(manifest.data(), sort_keys=False, allow_unicode=True)
            storage.write_atomically(self.config, text.encode(), holds_secrets(manifest.data()))
        except yaml.YAMLError as error:
            raise UsageError(f"A setting must be plain data, not {error.args[-1]!r}.") from None

    def read_manifest(self) -> Manifest:
        if not self.config.is_file():
            cause = "it has no config.yaml" if self.path.exists() else "it does not exist"
            raise UsageError(f"{self.path} is not a run folder: {cause}.")
        return Manifest.check(_yaml.read(self.config), str(self.config))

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
        reached = max((row.get("generation", 0) for row in self.journal), default=0)
        return self.checkpoints.read(reached)


def _is_wiped(path: Path) -> bool:
    """As a power cut leaves a file: empty, or all zeros."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return not file.read(4096).strip(b"\0")
    return False
