"""`agilerl.export`, which hands an agent to the installed exporters."""

import inspect
import os
from pathlib import Path
from typing import Any

from agilerl.errors import UsageError, refuse_unknown, truth
from agilerl.plugins.registry import agent_options, registry
from agilerl.protocols import Algorithm
from agilerl.storage import PathLike
from agilerl.training.api import load

_NETWORKS = ("actor_network", "critic_network", "encoder_cls")


def export(
    agent: Algorithm | PathLike,
    *,
    onnx: PathLike | None = None,
    deterministic: bool = True,
    **options: Any,
) -> list[Path]:
    """Write an agent, or the one that `load` finds at a path, and return where.

    Each exporter's name is a keyword that takes a path. Any other keyword is for `load`.
    Unless it is `deterministic`, the exported policy draws its actions.
    """
    forms = [entry.name for _, entry in registry().entries("exporter")]
    given = {key: value for key, value in {"onnx": onnx, **options}.items() if value is not None}
    refuse_unknown("export keyword", given, [*forms, *_NETWORKS, *agent_options()])
    targets = {form: _path(form, given.pop(form)) for form in forms if form in given}
    if not targets:
        flags = " or ".join(f"--{form.replace('_', '-')}" for form in forms)
        raise UsageError(f"Say what to write, with {flags}. In Python, these are keywords.")
    saved = [Path(agent).expanduser()] if isinstance(agent, str | os.PathLike) else []
    paths = [path.resolve() for path in (*saved, *targets.values())]
    if len(set(paths)) < len(paths):
        raise UsageError("Each export needs a path of its own, which is not the agent's either.")
    exporters = {form: registry().load("exporter", form) for form in targets}
    drawing = {} if truth("deterministic", deterministic) else {"deterministic": False}
    for form, exporter in exporters.items():
        if not drawing.keys() <= inspect.signature(exporter).parameters.keys():
            raise UsageError(f"The export {form} cannot be told to draw its actions.")
    if saved:
        agent = load(saved[0], **given)
    elif not hasattr(agent, "algo"):
        raise UsageError(f"Expected an agent, or the path of a run or an agent, not {agent!r}.")
    elif given:
        raise UsageError(f"{min(given)} is for loading, and this agent is already loaded.")
    for form, path in targets.items():
        exporters[form](agent, path, **drawing)
    return list(targets.values())


def _path(form: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{form} takes the path to write to, not {given!r}.")
    return Path(given).expanduser()
