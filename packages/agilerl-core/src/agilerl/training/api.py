"""The short way: `train`, `resume`, `load` and `evaluate`."""

import os
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agilerl.algorithms.base import EvolvableAlgorithm
from agilerl.distributed import Ranks
from agilerl.errors import UsageError
from agilerl.plugins.registry import agent_options
from agilerl.protocols import Selection, average, parts_of
from agilerl.report.guard import as_reporters
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import flat_rows
from agilerl.runs.manifest import Manifest, override
from agilerl.storage import DamagedFileError, PathLike, interpreting
from agilerl.training.assessment import Assessment
from agilerl.training.keywords import (
    APART,
    describe,
    objects_among,
    split_keywords,
    with_options,
    with_reporters,
)
from agilerl.training.options import (
    accepted,
    declared_options,
    lasting_options,
    with_objects,
)
from agilerl.training.run import Audience, Run, proceed, spread, start


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    mean: float
    std: float
    returns: list[float] = field(repr=False)
    parts: Mapping[str, float] = field(default_factory=dict)
    """The means of the returns' parts, such as each agent's own."""


def train(
    algorithm: str | PathLike,
    task: Any = None,
    *,
    steps: int | None = None,
    population: int | None = None,
    seed: int | None = None,
    target: float | None = None,
    out: PathLike | None = None,
    device: str | torch.device | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    network: Mapping[str, Any] | None = None,
    actor_network: nn.Module | None = None,
    selection: str | Selection | None = None,
    engine: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    dataset: Any = None,
    accelerator: Any = None,
    workers: int | None = None,
    ray: str | None = None,
    reporters: str | Sequence[str] | Mapping[str, Any] = (),
    callback: Any = None,
    **options: Any,
) -> Run:
    """Evolve a population, and return its champion with an honest score.

    `algorithm` is a name or a manifest's path, and `task` is an id or a factory. `steps` are summed
    over the population, which has 8 members by default. In `hyperparameters`, a value fixes one and
    a `(min, max)` pair searches it. `settings` reaches any key of a manifest by its dotted path, as
    in `{"training.evo_steps": 500}`. With a `dataset`, steps are updates and the task only scores.
    `workers` share the members, on this machine or on the Ray cluster at the address `ray`.
    With an `accelerator`, every launched process makes this call. `reporters` are names, such as
    "tensorboard", or their options by name. `callback` is called with each generation's row of the
    journal. `options` are those that the algorithm's plugin declares.
    """
    given = {keyword: value for keyword, value in locals().items() if keyword not in APART}
    del given["options"]
    manifest, objects = describe(**given, **options)
    audience = Audience(progress, as_reporters(callback))
    return start(with_reporters(manifest, reporters), objects, out, audience, Ranks(accelerator))


def resume(
    folder: PathLike,
    *,
    steps: int | None = None,
    target: float | None = None,
    device: str | torch.device | None = None,
    task: Any = None,
    actor_network: nn.Module | None = None,
    selection: Selection | None = None,
    progress: bool = True,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    encoder_cls: type | None = None,
    dataset: Any = None,
    accelerator: Any = None,
    workers: int | None = None,
    ray: str | None = None,
    reporters: str | Sequence[str] | Mapping[str, Any] = (),
    callback: Any = None,
    **options: Any,
) -> Run:
    """Go on from the last checkpoint, exactly. `steps` is the new total.

    Whatever was given as a Python object is passed again, and so is a file that has moved. With
    another number of `workers`, or with 0, the run goes on just as well, but not in the same way.
    """
    changes, objects = split_keywords(locals())
    task = os.fspath(task) if isinstance(task, os.PathLike) else task
    objects |= objects_among(task=task)
    run = RunFolder(folder)
    saved = run.manifest_to_resume()
    if "training.selection" in changes:
        raise UsageError("A resumed run keeps its selection rule.")
    if "environment.dataset" in changes and saved.environment.dataset is None:
        raise UsageError("This run was not started with a dataset's name or path.")
    if isinstance(task, str) and task != saved.environment.name:
        moved = Path(re.sub(r"(?<=\.py):[\w.]+$", "", task)).expanduser().exists()
        if not moved and not (":" in task and "task" in saved.objects):
            raise UsageError(f"This run's task is {saved.environment.name}, not {task}.")
        changes |= {"environment.name": task, "objects.task": None}
    if unwanted := set(objects) - set(saved.objects) - {"task"}:
        raise UsageError(f"This run was not started with {unwanted.pop()}=, so it takes none.")
    manifest = Manifest.check(override(saved.data(), changes), "The settings")
    manifest, more = with_options(manifest, options)
    manifest = with_reporters(manifest, reporters)
    audience = Audience(progress, as_reporters(callback))
    return proceed(run, manifest, objects | more, audience, Ranks(accelerator))


def load(
    path: PathLike,
    *,
    device: str | torch.device = "cpu",
    actor_network: nn.Module | None = None,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    encoder_cls: type | None = None,
    **options: Any,
) -> Any:
    """A run folder's champion, or one saved agent. No code from the file is run."""
    path = Path(path).expanduser()
    if path.is_dir():
        run = RunFolder(path)
        path = next((p for p in (run.best, path / run.best.name) if p.exists()), run.best)
        if run.config.exists() and not path.exists():
            raise UsageError(f"{run.path} has no champion yet. Go on with: {run.resume_command}")
    objects = objects_among(
        actor_network=actor_network, critic_network=critic_network, encoder_cls=encoder_cls
    )
    try:
        return EvolvableAlgorithm.load(
            path, device, **objects, **accepted("load", options, agent_options())
        )
    except DamagedFileError as error:
        if not (run := RunFolder(path.parent.parent)).checkpoints.path.is_dir():
            raise
        raise DamagedFileError(f"{error} This writes it again: {run.resume_command}") from None


def history(folder: PathLike) -> list[dict[str, Any]]:
    """A run's `history` so far: a flat row for each member in each generation."""
    journal = RunFolder(folder).journal
    if not journal.path.is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {journal.path.name}.")
    with interpreting(journal.path):
        return flat_rows(journal.generations())


def evaluate(
    agent: Any,
    task: Any,
    *,
    episodes: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    video: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """Play greedy episodes on a task or an environment. `max_steps` cuts each one short.

    By default there are 100, or as many as the task says. `video` is a file for the first one.
    """
    if not hasattr(agent, "algo"):
        raise UsageError(f"Expected an agent, not {agent!r}. `agilerl.load` reads a saved one.")
    declared = {k: v for k, v in declared_options(agent.algo).items() if not v.for_agents}
    options = accepted(agent.algo, options, declared)
    environment = with_objects({}, declared, options).get("environment", {})
    return _evaluate(agent, task, environment, episodes, seed, max_steps, video)


def evaluate_run(
    folder: PathLike, task: str | None, episodes: int | None, seed: int, **options: Any
) -> Evaluation:
    """The champion on the run's own environment, with its options and wrappers, or on `task`."""
    for_agents, video = agent_options().keys(), options.pop("video", None)
    agent = load(folder, **{name: options.pop(name) for name in for_agents & options.keys()})
    manifest = RunFolder(folder).read_manifest() if RunFolder(folder).config.exists() else None
    if task is not None:
        options = lasting_options(agent.algo, manifest.data() if manifest else {}, options)
        return evaluate(agent, task, episodes=episodes, seed=seed, video=video, **options)
    if manifest is None or "task" in manifest.objects:
        cause = "does not name its task as data" if manifest else "is a saved agent, with no task"
        raise UsageError(f"{folder} {cause}. Give one with --task, as an id or `module:Class`.")
    manifest = with_options(manifest, options)[0]
    if needed := manifest.objects.keys() & declared_options(agent.algo).keys() - for_agents:
        name = min(needed)
        raise UsageError(f"{folder} does not name its {name} as data. Give one with --{name}.")
    name, limit = manifest.environment.name, manifest.training.eval_steps
    return _evaluate(agent, name, manifest.data()["environment"], episodes, seed, limit, video)


def _evaluate(
    agent: Any,
    task: Any,
    environment: Mapping[str, Any],
    episodes: int | None,
    seed: int,
    limit: int | None,
    video: PathLike | None,
) -> Evaluation:
    scores = Assessment(agent, task, episodes, seed, limit).scores(environment, video)
    returns = list(map(float, scores))
    return Evaluation(
        statistics.fmean(returns), spread(returns), returns, parts_of(average(scores))
    )
