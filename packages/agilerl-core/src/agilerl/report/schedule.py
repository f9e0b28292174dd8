"""The changes along the champion's line, as a manifest that replays them with one agent."""

import copy
from collections.abc import Mapping
from typing import Any

import yaml

from agilerl.plugins.hooks import ON_POLICY
from agilerl.plugins.registry import registry
from agilerl.redaction import holds_secrets
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import Row, champion_line
from agilerl.runs.manifest import FOR_WORKERS
from agilerl.storage import write_atomically

_HEADING = """\
# One agent that goes through the same changes as this run's champion and its ancestors.
# Replay it with: agilerl train schedule.yaml
"""
_OF_THE_SEARCH = ("mutation", "tournament_selection", "reporters", "plugins", "schedule")
_OF_THE_RUN = ("target_score", "selection", "device", "engine", "threads", "workers", *FOR_WORKERS)


class ScheduleReporter:
    """It writes when the run ends or stops."""

    name = "Writing schedule.yaml"

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, settings

    def record(self, event: Mapping[str, Any]) -> None:
        """It reads the journal instead, which also has the rows from before a resume."""

    def close(self) -> None:
        journal = self._folder.journal
        line = champion_line(row for row in journal if row["event"] == "generation")
        ancestors, steps, own = [], 0, 0.0
        for row in (row for row in journal if row["event"] == "generation"):
            steps, own = row["steps"], own + (row["steps"] - steps) / len(row["members"])
            on_line = (m for m in row["members"] if line.get(row["generation"]) == m["index"])
            ancestors += [member | {"steps": int(own)} for member in on_line]
        if ancestors:
            manifest = _manifest(self._settings, ancestors)
            text = yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True)
            content = (_HEADING + text).encode()
            write_atomically(self._folder.schedule, content, holds_secrets(manifest))


def _manifest(settings: Mapping[str, Any], ancestors: list[dict[str, Any]]) -> dict[str, Any]:
    manifest = copy.deepcopy({k: v for k, v in settings.items() if k not in _OF_THE_SEARCH})
    manifest["objects"].pop("selection", None)
    training, environment = manifest["training"], manifest["environment"]
    size = training["pop_size"]
    manifest["training"] = {k: v for k, v in training.items() if k not in _OF_THE_RUN} | {
        "pop_size": 1,
        "steps": max(1, ancestors[-1]["steps"]),
        "learning_delay": training["learning_delay"] // size,
    }
    # Off-policy members take turns in all the environments, and on-policy ones have their own.
    if registry().find("algorithm", manifest["algorithm"]["name"]).population == ON_POLICY:
        environment["num_envs"] = max(1, environment["num_envs"] // size)
    first = ancestors[0]["hyperparameters"]
    manifest["algorithm"] |= {name: value for name, value in first.items() if value is not None}
    manifest["schedule"] = _changes(manifest["algorithm"], ancestors, training["evo_steps"])
    return {key: value for key, value in manifest.items() if value}


def _changes(values: Row, ancestors: list[dict[str, Any]], evo_steps: int) -> list[Row]:
    """A run that was extended has short generations, so several of its may fall in one."""
    entries: dict[int, dict[str, Any]] = {}
    steps = 0
    for member in ancestors:
        empty: dict[str, Any] = {"hyperparameters": {}, "architecture": []}
        entry, own = (
            entries.setdefault(steps // evo_steps + 1, empty),
            member["hyperparameters"],
        )
        entry["hyperparameters"] |= {k: v for k, v in own.items() if v != values.get(k)}
        entry["architecture"] += _reshaping(member["mutation"] or {})
        values, steps = own, member["steps"]
    return [
        {"generation": generation} | {key: value for key, value in entry.items() if value}
        for generation, entry in entries.items()
        if any(entry.values())
    ]


def _reshaping(record: Row) -> list[Row]:
    """The calls that repeat what a mutation did to the networks' form."""
    if record.get("skipped"):
        return []
    if record.get("kind") == "arch_mut":
        return [{"method": record["method"], "arguments": record["arguments"]}]
    if record.get("kind") == "act_mut":
        return [
            {"method": method, "arguments": {"activation": record["activation"]}}
            for method in record["methods"]
        ]
    return record["architecture"] if record.get("kind") == "schedule" else []
