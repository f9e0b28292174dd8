"""The append-only record of a run, as JSON Lines."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def jsonable(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Mapping):
        return {str(key): jsonable(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(child) for child in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self, event: Mapping[str, Any]) -> None:
        with self.path.open("ab") as file:
            file.write(json.dumps(event, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        """Nothing is held open between rows."""

    def events(self) -> list[dict[str, Any]]:
        return [event for event, _ in self._rows()]

    def rewind(self, generation: int) -> None:
        """Drop what came after this generation, since a resumed run will write it again."""
        kept = [
            end
            for event, end in self._rows()
            if event["event"] != "result" and event.get("generation", 0) <= generation
        ]
        if self.path.exists():
            os.truncate(self.path, max(kept, default=0))

    def _rows(self) -> list[tuple[dict[str, Any], int]]:
        """Each whole row, with the offset of its end. A crash may have torn the last one."""
        rows, end = [], 0
        for line in self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []:
            end += len(line)
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(event, dict) and "event" in event:
                rows.append((event, end))
        return rows
