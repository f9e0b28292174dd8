"""The short way: `train`, `resume`, `load` and `evaluate`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agilerl.algorithms.base import EvolvableAlgorithm
from agilerl.errors import UsageError
from agilerl.plugins.registry import agent_options
from agilerl.protocols import Algorithm, Reporter, Selection, Strategy
from agilerl.report.guard import as_reporters
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import flat_rows
from agilerl.storage import DamagedFileError, PathLike, interpreting
from agilerl.training.assessment import Assessment, Evaluation
from agilerl.training.config import (
    Config,
    Keywords,
    Reporters,
    accepted_options,
    declared_options,
    objects_among,
    with_objects,
    with_options,
)
from agilerl.training.run import Run, resume_run, start_run

Callback = Callable[[Mapping[str, Any]], object] | Reporter


def train(
    algorithm: str | PathLike,
    task: object = None,
    *,
    steps: int | None = None,
    population: int | None = None,
    seed: int | None = None,
    target: float | None = None,
    out: PathLike | None = None,
    device: str | torch.device | None = None,
    hyperparameters: Mapping[str, object] | None = None,
    network: Mapping[str, object] | None = None,
    actor_network: nn.Module | None = None,
    selection: str | Strategy | Selection | None = None,
    engine: str | None = None,
    settings: Mapping[str, object] | None = None,
    progress: bool = True,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    dataset: object = None,
    accelerator: object = None,
    workers: int | None = None,
    ray: str | None = None,
    reporters: Reporters = (),
    callback: Callback | Sequence[Callback] | None = None,
    **options: object,
) -> Run:
    """Evolve a population, and return its champion with an honest score.

    `algorithm` is a name or a manifest's path, and `task` is an id or a factory. `steps` are summed
    over the population, by default a leader and its challengers.
    In `hyperparameters`, a value fixes one and
    a `(min, max)` pair searches it. `settings` reaches any key of a manifest by its dotted path, as
    in `{"training.evo_steps": 500}`. With a `dataset`, steps are updates and the task only scores.
    `selection` is a name, a `Strategy` or a `Selection`.
    `workers` share the members, on this machine or on the Ray cluster at the address `ray`.
    With an `accelerator`, every launched process makes this call. `reporters` are names, such as
    "tensorboard", or their options by name. `callback` is called with each generation's row of the
    journal. `options` are those that the algorithm's plugin declares.
    """
    keywords = Keywords(
        task=task,
        steps=steps,
        population=population,
        seed=seed,
        target=target,
        device=device,
        engine=engine,
        selection=selection,
        workers=workers,
        ray=ray,
        dataset=dataset,
        actor_network=actor_network,
        critic_network=critic_network,
        encoder_cls=options.pop("encoder_cls", None),
        network=network,
        hyperparameters=hyperparameters,
        settings=settings,
        reporters=reporters,
        accelerator=accelerator,
        options=options,
    )
    return start_run(Config.parse(algorithm, keywords), out, progress, as_reporters(callback))


def resume(
    folder: PathLike,
    *,
    steps: int | None = None,
    target: float | None = None,
    device: str | torch.device | None = None,
    task: object = None,
    actor_network: nn.Module | None = None,
    selection: Strategy | Selection | None = None,
    progress: bool = True,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    encoder_cls: type | None = None,
    dataset: object = None,
    accelerator: object = None,
    workers: int | None = None,
    ray: str | None = None,
    reporters: Reporters = (),
    callback: Callback | Sequence[Callback] | None = None,
    **options: object,
) -> Run:
    """Go on from the last checkpoint, exactly. `steps` is the new total.

    Whatever was given as a Python object is passed again, and so is a file that has moved. With
    another number of `workers`, or with 0, the run goes on just as well, but not in the same way.
    """
    keywords = Keywords(
        task=task,
        steps=steps,
        target=target,
        device=device,
        selection=selection,
        workers=workers,
        ray=ray,
        dataset=dataset,
        actor_network=actor_network,
        critic_network=critic_network,
        encoder_cls=encoder_cls,
        reporters=reporters,
        accelerator=accelerator,
        options=options,
    )
    config = Config.parse_resumed(RunFolder(folder).manifest_to_resume(), keywords)
    return resume_run(config, folder, progress, as_reporters(callback))


def load(
    path: PathLike,
    *,
    device: str | torch.device = "cpu",
    actor_network: nn.Module | None = None,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    encoder_cls: type | None = None,
    **options: object,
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
    objects |= accepted_options("load", options, agent_options())
    try:
        return EvolvableAlgorithm.load(path, device, **objects)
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
    agent: Algorithm,
    task: object,
    *,
    episodes: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    video: PathLike | None = None,
    **options: object,
) -> Evaluation:
    """Play greedy episodes on a task or an environment. `max_steps` cuts each one short.

    By default there are 100, or as many as the task says. `video` is a file for the first one.
    """
    if not hasattr(agent, "algo"):
        raise UsageError(f"Expected an agent, not {agent!r}. `agilerl.load` reads a saved one.")
    declared = {k: v for k, v in declared_options(agent.algo).items() if not v.for_agents}
    options = accepted_options(agent.algo, options, declared)
    environment = with_objects({}, declared.values(), options).get("environment", {})
    return Assessment(agent, task, episodes, seed, max_steps).run(environment, video)


def evaluate_run(
    folder: PathLike,
    task: str | None,
    episodes: int | None,
    seed: int,
    video: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """`agilerl eval`: the champion on `task`, or on the run's environment with its wrappers."""
    run, for_agents = RunFolder(folder), agent_options().keys()
    agent = load(folder, **{name: options.pop(name) for name in for_agents & options.keys()})
    manifest = run.read_manifest() if run.config.exists() else None
    declared = declared_options(agent.algo)
    if task is not None:
        for name, option in declared.items():
            if option.lasting and options.get(name) is None and manifest:
                *sections, key = option.path.split(".")
                level = functools.reduce(lambda d, s: d.get(s, {}), sections, manifest.data())
                options[name] = level.get(key)
        return evaluate(agent, task, episodes=episodes, seed=seed, video=video, **options)
    if manifest is None or "task" in manifest.objects:
        cause = "does not name its task as data" if manifest else "is a saved agent, with no task"
        raise UsageError(f"{folder} {cause}. Give one with --task, as an id or `module:Class`.")
    manifest, _ = with_options(manifest, options)
    if needed := manifest.objects.keys() & declared.keys() - for_agents:
        name = min(needed)
        raise UsageError(f"{folder} does not name its {name} as data. Give one with --{name}.")
    name, limit = manifest.environment.name, manifest.training.eval_steps
    return Assessment(agent, name, episodes, seed, limit).run(manifest.data()["environment"], video)
