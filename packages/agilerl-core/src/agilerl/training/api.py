"""The short way: `train`, `resume`, `load` and `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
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
from agilerl.runs.manifest import Manifest
from agilerl.storage import DamagedFileError, PathLike, interpreting
from agilerl.training.assessment import Assessment, Evaluation
from agilerl.training.clock import counting
from agilerl.training.config import (
    Config,
    Keywords,
    Reporters,
    accepted_options,
    declared_options,
    objects_among,
    option_value,
    with_objects,
    with_options,
)
from agilerl.training.fitness import Trajectory
from agilerl.training.run import Run, resume_run, start_run
from agilerl.training.seeds import resume_seeds, start_seeds
from agilerl.training.starting import agent_file
from agilerl.training.tasks import evaluation_section, look_in

Callback = Callable[[Mapping[str, Any]], object] | Reporter


def train(
    algorithm: str | PathLike,
    task: object = None,
    *,
    steps: int | None = None,
    seconds: float | None = None,
    population: int | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    fitness: str | Callable[[Trajectory], object] | None = None,
    eval_task: object = None,
    start_from: object = None,
    instances: int | None = None,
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
    `seconds` is a budget of wall-clock time. `seeds` is a number of independent runs.
    `fitness`, a key of an episode's last info or a function, and `eval_task` judge the members.
    `start_from` is a run or an agent. `instances` is the most environments that may exist at once.
    In `hyperparameters`, a value fixes one and a `(min, max)` pair searches it. `settings` reaches
    any key of a manifest by its dotted path, as in `{"training.evo_steps": 500}`.
    With a `dataset`, steps are updates and the task only scores.
    `selection` is a name, a `Strategy` or a `Selection`.
    `workers` share the members, on this machine or on the Ray cluster at the address `ray`.
    With an `accelerator`, every launched process makes this call. `reporters` are names, such as
    "tensorboard", or their options by name. `callback` is called with each generation's row of the
    journal. `options` are those that the algorithm's plugin declares.
    """
    keywords = Keywords(
        task=task,
        steps=steps,
        seconds=seconds,
        seeds=seeds,
        fitness=fitness,
        eval_task=eval_task,
        start_from=start_from,
        instances=instances,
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
    with counting():
        config, callbacks = Config.parse(algorithm, keywords), as_reporters(callback)
        if config.manifest.training.seeds:
            return start_seeds(algorithm, keywords, config, out, progress, callbacks)
        return start_run(algorithm, keywords, out, progress, callbacks, config)


def resume(
    folder: PathLike,
    *,
    steps: int | None = None,
    seconds: float | None = None,
    target: float | None = None,
    device: str | torch.device | None = None,
    task: object = None,
    eval_task: object = None,
    fitness: Callable[[Trajectory], object] | None = None,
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
    """Go on from the last checkpoint, exactly. `steps` or `seconds` is the new total.

    Whatever was given as a Python object is passed again, and so is a file that has moved. With
    another number of `workers`, or with 0, the run goes on just as well, but not in the same way.
    """
    keywords = Keywords(
        task=task,
        steps=steps,
        seconds=seconds,
        eval_task=eval_task,
        fitness=fitness,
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
    with counting():
        if RunFolder(folder).by_seed():
            return resume_seeds(RunFolder(folder), keywords, progress, as_reporters(callback))
        return resume_run(folder, keywords, progress, as_reporters(callback))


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
    path = agent_file(path)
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
    fitness: str | Callable[[Trajectory], object] | None = None,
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
    return Assessment(agent, task, episodes, seed, max_steps, fitness).run(environment, video)


def evaluate_run(
    folder: PathLike,
    task: str | None,
    episodes: int | None,
    seed: int,
    video: PathLike | None = None,
    fitness: str | None = None,
    **options: Any,
) -> Evaluation:
    """`agilerl eval`: the champion on `task`, or on the run's environment with its wrappers."""
    run, for_agents = RunFolder(folder), agent_options().keys()
    agent = load(folder, **{name: options.pop(name) for name in for_agents & options.keys()})
    manifest = run.read_manifest() if run.config.exists() else None
    declared = declared_options(agent.algo)
    if manifest and fitness is None:
        if "fitness" in manifest.objects:
            raise UsageError(
                f"{folder} does not name its fitness as data. Give --fitness, as `module:function`."
            )
        fitness = manifest.training.fitness
    if manifest:
        look_in(manifest.environment.folder)
    if task is not None:
        for name, option in declared.items():
            if option.lasting and options.get(name) is None and manifest:
                options[name] = option_value(manifest, option)
        return evaluate(
            agent, task, episodes=episodes, seed=seed, video=video, fitness=fitness, **options
        )
    if manifest is None or not _names_its_task(manifest):
        cause = "does not name its task as data" if manifest else "is a saved agent, with no task"
        raise UsageError(f"{folder} {cause}. Give one with --task, as an id or `module:Class`.")
    manifest, _ = with_options(manifest, options)
    if needed := manifest.objects.keys() & declared.keys() - for_agents:
        name = min(needed)
        raise UsageError(f"{folder} does not name its {name} as data. Give one with --{name}.")
    section, limit = (
        evaluation_section(manifest.data()["environment"]),
        manifest.training.eval_steps,
    )
    return Assessment(agent, section["name"], episodes, seed, limit, fitness).run(section, video)


def _names_its_task(manifest: Manifest) -> bool:
    """The one on which its members were judged."""
    environment = manifest.environment
    is_own = environment.eval_task and environment.eval_task.name != environment.name
    given_as = {"eval_task"} if is_own else {"task", "eval_task"}
    return bool(environment.name) and not given_as & manifest.objects.keys()
