"""The changes along the champion's line, as a manifest that replays them with one agent."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from agilerl.plugins.hooks import ON_POLICY
from agilerl.plugins.registry import registry
from agilerl.redaction import holds_secrets
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import champion_line
from agilerl.runs.journal import ANNEALED, Journal, JournalRow, MemberRow
from agilerl.runs.manifest import FOR_WORKERS
from agilerl.storage import write_atomically

_HEADING = """\
# One agent that goes through the same changes as this run's champion and its ancestors.
# Replay it with: agilerl train schedule.yaml
"""
_OF_THE_SEARCH = ("mutation", "tournament_selection", "reporters", "plugins", "schedule")
_OF_THE_RUN = (
    *("target_score", "selection", "seconds", "estimated_steps"),
    *("device", "engine", "threads", "workers", *FOR_WORKERS),
)


class _Ancestor(NamedTuple):
    member: MemberRow
    steps: int
    """Those of the whole line, at the end of this generation."""


class ScheduleReporter:
    """It writes when the run ends or stops."""

    name = "Writing schedule.yaml"

    def __init__(
        self, folder: RunFolder, settings: Mapping[str, Any], pooled: bool = False
    ) -> None:
        self._folder, self._settings, self._pooled = folder, settings, pooled

    def record(self, event: JournalRow) -> None:
        """It reads the journal instead, which also has the rows from before a resume."""

    def close(self) -> None:
        if ancestors := _ancestors(self._folder.journal, self._pooled):
            first = next(row for row in self._folder.journal if row["event"] == "generation")
            manifest = _manifest(self._settings, ancestors, len(first["members"]))
            text = yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True)
            content = (_HEADING + text).encode()
            write_atomically(self._folder.schedule, content, holds_secrets(manifest))


def _ancestors(journal: Journal, pooled: bool) -> list[_Ancestor]:
    """`pooled` members have each learned from all the steps."""
    line = champion_line(row for row in journal if row["event"] == "generation")
    ancestors, run_steps, line_steps = [], 0, 0.0
    for row in (row for row in journal if row["event"] == "generation"):
        sharers = 1 if pooled else len(row["members"])
        even_share, run_steps = (row["steps"] - run_steps) / sharers, row["steps"]
        for member in row["members"]:
            if member["index"] == line.get(row["generation"]):
                line_steps += even_share * member.get("share", {}).get("steps", 1)
                ancestors.append(_Ancestor(member, int(line_steps)))
    return ancestors


def _manifest(settings: Mapping[str, Any], ancestors: list[_Ancestor], size: int) -> dict[str, Any]:
    """`size` is that of the first generation."""
    manifest = copy.deepcopy({k: v for k, v in settings.items() if k not in _OF_THE_SEARCH})
    manifest["objects"].pop("selection", None)
    training, environment = manifest["training"], manifest["environment"]
    manifest["training"] = {k: v for k, v in training.items() if k not in _OF_THE_RUN} | {
        "pop_size": 1,
        "steps": max(1, ancestors[-1].steps),
        "learning_delay": training["learning_delay"] // size,
    }
    # Off-policy members share all the environments, and on-policy ones each have their own.
    kind = registry().find("algorithm", manifest["algorithm"]["name"]).population
    if kind == ON_POLICY and "instances" not in environment:
        environment["num_envs"] = max(1, environment["num_envs"] // size)
    first = _in_force(ancestors[0].member)
    manifest["algorithm"] |= {name: value for name, value in first.items() if value is not None}
    manifest["schedule"] = _changes(manifest["algorithm"], ancestors, training["evo_steps"])
    return {key: value for key, value in manifest.items() if value}


def _changes(
    values: Mapping[str, object], ancestors: list[_Ancestor], evo_steps: int
) -> list[dict[str, object]]:
    """A run that was extended has short generations, so several of them may become one."""
    hyperparameters: defaultdict[int, dict[str, object]] = defaultdict(dict)
    architecture: defaultdict[int, list[dict[str, object]]] = defaultdict(list)
    steps = 0
    for member, steps_after in ancestors:
        generation, new = steps // evo_steps + 1, _in_force(member)
        hyperparameters[generation] |= {k: v for k, v in new.items() if v != values.get(k)}
        architecture[generation] += _architecture_calls(member["mutation"] or {})
        values, steps = new, steps_after
    entries = (
        {
            "generation": generation,
            "hyperparameters": changed,
            "architecture": architecture[generation],
        }
        for generation, changed in hyperparameters.items()
        if changed or architecture[generation]
    )
    return [{key: value for key, value in entry.items() if value} for entry in entries]


def _in_force(member: MemberRow) -> dict[str, object]:
    """A replay ends with the champion, and so has another budget to anneal over."""
    metrics = member["metrics"].items()
    annealed = {k.removeprefix(ANNEALED): v for k, v in metrics if k.startswith(ANNEALED)}
    return {**member["hyperparameters"], **annealed, **({"anneal_lr": False} if annealed else {})}


def _architecture_calls(record: Mapping[str, Any]) -> list[dict[str, object]]:
    """The calls that repeat a mutation of the architecture."""
    if record.get("skipped"):
        return []
    if record.get("kind") == "arch_mut":
        return [{"method": record["method"], "arguments": record["arguments"]}]
    if record.get("kind") == "act_mut":
        return [
            {"method": method, "arguments": {"activation": record["activation"]}}
            for method in record["methods"]
        ]
    return record["architecture"] if record.get("kind") in ("schedule", "growth") else []
