"""A run's newest checkpoints, and the pieces of the replay that they have in common."""

import contextlib
import logging
import re
import shutil
from pathlib import Path

from agilerl import storage
from agilerl.errors import UsageError
from agilerl.protocols import Piece, State
from agilerl.storage import DamagedFileError

_log = logging.getLogger("agilerl")
_KEPT = 2
_NAME = r"[\w-]+"


class Checkpoints:
    """A checkpoint refers to a piece as "NAME CHECKSUM"."""

    def __init__(self, path: Path) -> None:
        self.path, self._pieces = path, path / "pieces"
        self.current: Path | None = None
        """The checkpoint that was last read or written."""
        self._known: dict[str, str] = {}
        """The checksums of its pieces, by name."""
        self.lost_pieces: list[str] = []
        """What is wrong with each stretch of the replay that was read as None."""

    def save(self, generation: int, state: State) -> None:
        used: dict[str, str] = {}

        def save_piece(piece: Piece) -> str:
            name = str(piece.name)
            if name in used or not re.fullmatch(_NAME, name):
                raise UsageError(f"A piece needs a name of its own, in one word, not {name!r}.")
            used[name] = self._known.get(name) or storage.save(
                self._file(name), "piece", piece.make()
            )
            return f"{name} {used[name]}"

        with contextlib.suppress(OSError):  # saving says what is wrong
            self.path.mkdir(0o700, parents=True, exist_ok=True)  # they hold the training data
        newest = self.path / f"generation-{generation:06}.safetensors"
        storage.save(newest, "checkpoint", state, save_piece)
        saved = self._saved()
        needed = set(map(self._file, [*used, *self._known]))
        unused = set(self._pieces.glob("*.safetensors")) - needed
        for old in (*saved[saved.index(newest) + _KEPT :], *unused):
            with contextlib.suppress(PermissionError):  # on Windows it stays while it is open
                old.unlink()
        for abandoned in list(self.path.glob("**/.*.writing*")):
            shutil.rmtree(abandoned, ignore_errors=True)
        self.current, self._known = newest, used

    def read(self, reached: int, mapped: bool = False) -> State | None:
        """The newest intact one, or None to begin again. `reached` is the journal's generation.
        `mapped` is as in `storage.read`.
        """
        failures, saved = list[str](), self._saved()
        for path in saved:
            self._known = {}
            try:
                state = storage.read(path, "checkpoint", self._piece, mapped=mapped)
            except DamagedFileError as failure:
                if str(failure) not in failures:
                    failures.append(str(failure))
                continue
            if failures:
                _log.warning("%s Going on from %s.", " ".join(failures), path.name)
            self.current = path
            return state
        for path in saved:
            self._known, self.lost_pieces = {}, []
            with contextlib.suppress(DamagedFileError):
                state = storage.read(path, "checkpoint", self._piece_if_intact)
                _log.warning(
                    "%s The run goes on from %s without that part of its replay.",
                    " ".join(self.lost_pieces[:3]),
                    path.name,
                )
                self.current, self._known = path, {}  # the other pieces get new numbers
                return state
        self._known, self.lost_pieces = {}, []
        if reached > 1 or len(saved) > 1:
            raise UsageError(
                f"No checkpoint can be read. {' '.join(failures)}"
                if failures
                else f"The checkpoints in {self.path} are missing."
            )
        if failures:
            _log.warning("%s It was the first, so the run begins again.", failures[0])
        return None

    def forget_pieces(self) -> None:
        """Write every piece again, since its name is about to stand for other content."""
        self._known = {}

    def _piece_if_intact(self, reference: str) -> State | None:
        try:
            return self._piece(reference)
        except DamagedFileError as failure:
            if not reference.startswith("replay-"):
                raise
            self.lost_pieces.append(str(failure))
            return None

    def _piece(self, reference: str) -> State:
        name, checksum = reference.split()
        if not re.fullmatch(_NAME, name) or name in self._known:
            raise ValueError(f"a piece is called {name!r}")
        if not self._file(name).is_file():
            raise DamagedFileError(f"{self._file(name)} is missing.")
        self._known[name] = checksum
        return storage.read(self._file(name), "piece", crc32=checksum)

    def _file(self, name: str) -> Path:
        return self._pieces / f"{name}.safetensors"

    def _saved(self) -> list[Path]:
        paths = self.path.glob("generation-*.safetensors")
        return sorted(paths, key=lambda path: (len(path.name), path.name), reverse=True)
