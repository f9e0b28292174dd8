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

from agilerl._errors import UsageError
from agilerl._ranks import Ranks
from agilerl._storage import PathLike, interpreting
from agilerl.algorithms.core._hyperparameter import spellings
from agilerl.algorithms.core._member import EvolvableAlgorithm
from agilerl.plugins._registry import agent_options, registry
from agilerl.protocols import Selection, average, parts_of
from agilerl.report._guard import as_reporters
from agilerl.runs import _yaml
from agilerl.runs._folder import RunFolder
from agilerl.runs._history import flat_rows
from agilerl.runs._manifest import Manifest, override, plain_key, plain_keys
from agilerl.training._assessment import Assessment
from agilerl.training._options import (
    accepted,
    declared_options,
    describe_object,
    lasting_options,
    split_options,
    with_objects,
)
from agilerl.training._run import Audience, Run, proceed, spread, start

_PATHS = {
    "steps": "training.steps",
    "population": "training.pop_size",
    "seed": "training.seed",
    "target": "training.target_score",
    "device": "training.device",
    "engine": "training.engine",
    "selection": "training.selection",
    "workers": "training.workers",
    "ray": "training.ray",
    "dataset": "environment.dataset",
}
_OBJECTS = ("selection", "dataset", "actor_network", "critic_network", "encoder_cls")
_APART = ("out", "progress", "accelerator", "reporters", "callback", "options")
_SECTIONS = {"network": "network.", "hyperparameters": "algorithm.", "settings": ""}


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
    given = {keyword: value for keyword, value in locals().items() if keyword not in _APART}
    manifest, objects = describe(**given, **options)
    audience = Audience(progress, as_reporters(callback))
    return start(_with_reporters(manifest, reporters), objects, out, audience, Ranks(accelerator))


def describe(algorithm: Any, task: Any = None, **options: Any) -> tuple[Manifest, dict[str, Any]]:
    """`train`'s keywords as a manifest, and the objects that one cannot hold."""
    source, given = "The settings", {}
    if not isinstance(algorithm, str | os.PathLike):
        raise UsageError(f"Expected an algorithm's name or a manifest's path, not {algorithm!r}.")
    if Path(algorithm).suffix.lower() in (".yaml", ".yml", ".json"):
        source, given = str(algorithm), _yaml.read(Path(algorithm).expanduser())
        if not isinstance(given, dict):
            raise UsageError(f"{source} must hold the sections `algorithm` and `environment`.")
    else:
        registry().find("algorithm", str(algorithm))
        if task is None:
            raise UsageError(f"{algorithm} needs a task, such as CartPole-v1 or a data file.")
        given = {"algorithm": {"name": str(algorithm)}}

    if isinstance(network := options.get("network"), Mapping) and isinstance(
        network.get("encoder_cls"), type
    ):
        options["network"] = dict(network)
        options["encoder_cls"] = options["network"].pop("encoder_cls")
    changes, objects = _split(options)
    if task is not None:
        task = os.fspath(task) if isinstance(task, os.PathLike) else task
        objects |= _objects(task=task)
        changes["environment.name"] = describe_object(task) if "task" in objects else task
        changes["environment.entrypoint"] = None
    changes |= {f"objects.{keyword}": describe_object(value) for keyword, value in objects.items()}
    for keyword, prefix in _SECTIONS.items():
        if not isinstance(entries := options.get(keyword) or {}, Mapping):
            raise UsageError(f"Expected a mapping of settings, not {entries!r}.")
        changes |= {f"{prefix}{key}": value for key, value in entries.items()}
    manifest = Manifest.check(override(given, changes, lambda key: _names_of(given, key)), source)
    rest = {k: v for k, v in options.items() if k not in (*_PATHS, *_OBJECTS, *_SECTIONS)}
    manifest, more = _with_options(manifest, rest, [*_PATHS, *_OBJECTS, *_SECTIONS])
    return manifest, objects | more


def _names_of(given: Mapping[str, Any], name: str) -> list[str]:
    """Every name of one of the algorithm's hyperparameters, such as `lr` and `lr_actor`."""
    try:
        section = next(own for key, own in given.items() if plain_key(key) == "algorithm")
        spelling = spellings(registry().load("algorithm", str(plain_keys(section)["name"])))
    except (StopIteration, LookupError, TypeError, UsageError):  # the manifest's checks say why
        return [name]
    return [key for key, own in spelling.items() if own == spelling.get(name)] or [name]


def _with_options(
    manifest: Manifest, options: Mapping[str, Any], others: Sequence[str] = ()
) -> tuple[Manifest, dict[str, Any]]:
    """Apply the keywords that a plugin declares. `others` are offered for a misspelt one."""
    if "name" not in manifest.algorithm:
        return manifest, {}
    for kind, name in manifest.registered_names():
        registry().require(kind, name, manifest.plugins.get(name))
    declared = declared_options(name := manifest.algorithm["name"])
    options = accepted(name, options, [*declared, *others])
    # Scripts and manifests also give these beside the hyperparameters.
    among = {key: manifest.algorithm.pop(key) for key in declared.keys() & manifest.algorithm}
    changes, objects = split_options(declared, among | options)
    if not changes:
        return manifest, {}
    return Manifest.check(override(manifest.data(), changes), "The settings"), objects


def _with_reporters(manifest: Manifest, wanted: Any) -> Manifest:
    """They join the manifest's own, as do their options. False takes one away."""
    wanted = [wanted] if isinstance(wanted, str) else wanted or ()
    if not isinstance(wanted, Mapping | list | tuple):
        raise UsageError(f"reporters must be names, or their options by name, not {wanted!r}.")
    found = {registry().find("reporter", k).name: v for k, v in manifest.reporters.items()}
    for given in wanted:
        name = registry().find("reporter", str(given)).name
        options = wanted[given] if isinstance(wanted, Mapping) else None
        if options is False:
            found.pop(name, None)
        elif isinstance(options, Mapping):
            plain = {
                k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()
            }
            found[name] = (found.get(name) or {}) | plain
        else:
            found[name] = found.get(name) if options in (None, True) else options
    return Manifest.check(manifest.data() | {"reporters": found}, "The settings")


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keywords as changes to a manifest, and as objects."""
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    objects = _objects(**{keyword: given.get(keyword) for keyword in _OBJECTS})
    changes = {
        path: given.get(keyword) for keyword, path in _PATHS.items() if keyword not in objects
    }
    return {path: value for path, value in changes.items() if value is not None}, objects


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
    changes, objects = _split(locals())
    task = os.fspath(task) if isinstance(task, os.PathLike) else task
    objects |= _objects(task=task)
    run = RunFolder(folder)
    saved = run.read_manifest()
    if "training.selection" in changes:
        raise UsageError("A resumed run keeps its selection rule.")
    if "environment.dataset" in changes and saved.environment.dataset is None:
        raise UsageError("This run was not started with a dataset's name or path.")
    if isinstance(task, str) and task != saved.environment.name:
        if not Path(re.sub(r"(?<=\.py):[\w.]+$", "", task)).expanduser().exists():
            raise UsageError(f"This run's task is {saved.environment.name}, not {task}.")
        changes |= {"environment.name": task, "objects.task": None}
    if unwanted := set(objects) - set(saved.objects) - {"task"}:
        raise UsageError(f"This run was not started with {unwanted.pop()}=, so it takes none.")
    manifest = Manifest.check(override(saved.data(), changes), "The settings")
    manifest, more = _with_options(manifest, options)
    manifest = _with_reporters(manifest, reporters)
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
    objects = _objects(
        actor_network=actor_network, critic_network=critic_network, encoder_cls=encoder_cls
    )
    return EvolvableAlgorithm.load(
        path, device, **objects, **accepted("load", options, agent_options())
    )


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
    declared = {k: v for k, v in declared_options(agent.algo).items() if not v._for_agents}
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
        raise UsageError(f"{folder} {cause}. Give one with --task.")
    manifest = _with_options(manifest, options)[0]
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


def _objects(**given: Any) -> dict[str, Any]:
    return {k: v for k, v in given.items() if v is not None and not isinstance(v, str)}
