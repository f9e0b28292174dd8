"""Logs a run for TensorBoard."""

import textwrap
from pathlib import Path

import yaml
from torch.utils.tensorboard import SummaryWriter

from agilerl.errors import UsageError, refuse_unknown
from agilerl.report.scalars import ranked_members, scalars
from agilerl.runs.journal import JournalRow, StartRow


class TensorBoardReporter:
    """By default it writes into the run folder, under `tensorboard`."""

    def __init__(self, log_dir: str | None = None, **others: object) -> None:
        refuse_unknown("tensorboard option", others, ["log_dir"])
        if not isinstance(log_dir, str | None):
            raise UsageError(f"TensorBoard's log_dir must be a path, not {log_dir!r}.")
        self._folder = log_dir
        self._start: StartRow
        self._writer: SummaryWriter | None = None

    def record(self, event: JournalRow) -> None:
        if event["event"] == "start":
            self._start = event
        elif event["event"] == "generation":
            writer = self._writer or self._open(event["steps"])
            for name, value in scalars(event).items():
                writer.add_scalar(name, value, event["steps"])
            if samples := ranked_members(event)[0]["metrics"].get("samples"):
                writer.add_text("best/samples", _verbatim(samples), event["steps"])
            writer.flush()
        elif event["event"] == "result" and self._writer:
            self._writer.add_scalar("champion/final_score", event["score"], event["steps"])

    def _open(self, steps: int) -> SummaryWriter:
        folder = Path(self._folder or Path(self._start["out"], "tensorboard")).expanduser()
        # A resumed run repeats a generation that was logged but not saved.
        self._writer = SummaryWriter(folder, purge_step=steps)
        self._writer.add_text("settings", _verbatim(self._start["settings"]), steps)
        return self._writer

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _verbatim(value: object) -> str:
    """TensorBoard reads text as Markdown, in which an indented block stays as it is."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    return textwrap.indent(text, "    ")
