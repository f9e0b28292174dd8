"""Logs a run to Weights & Biases."""

import inspect
from typing import Any

import wandb

from agilerl.errors import refuse_unknown
from agilerl.report.scalars import scalars
from agilerl.runs.journal import JournalRow


class WandbReporter:
    """`options` go to `wandb.init`."""

    def __init__(self, api_key: str | None = None, **options: Any) -> None:
        refuse_unknown("wandb option", options, inspect.signature(wandb.init).parameters)
        settings = options.pop("settings", None) or {}
        if api_key is not None:
            settings = {**dict(settings), "api_key": api_key}
        self._options = {"project": "agilerl", "settings": settings, **options}
        self._run: wandb.Run | None = None

    def record(self, event: JournalRow) -> None:
        if event["event"] == "start":
            name = f"{event['algorithm']}-{event['task']}"
            options: dict[str, Any] = {"name": name, **self._options}
            options["config"] = {**event["settings"], **options.get("config", {})}
            self._run = wandb.init(**options)
        elif self._run is None:
            return  # `wandb.init` failed, which has been logged
        elif event["event"] == "generation":
            self._run.log(scalars(event), step=event["steps"])
        elif event["event"] == "result":
            self._run.summary.update({"score": event["score"], "solved": event["solved"]})

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
