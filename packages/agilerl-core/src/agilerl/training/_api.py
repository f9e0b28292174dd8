"""The short way: `train`, `resume`, `load` and `evaluate`."""

import os
import pkgutil
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import nn

from agilerl._errors import UsageError, integer, refuse_unknown
from agilerl._storage import PathLike
from agilerl.algorithms.core._member import EvolvableAlgorithm
from agilerl.plugins._registry import registry
from agilerl.protocols import Selection
from agilerl.runs import _yaml
from agilerl.runs._folder import RunFolder
from agilerl.runs._manifest import Manifest, override
from agilerl.training._assembly import load_task
from agilerl.training._run import Run, proceed, spread, start

_PATHS = {
    "steps": "training.steps",
    "population": "training.pop_size",
    "seed": "training.seed",
    "target": "training.target_score",
    "device": "training.device",
    "engine": "training.engine",
    "selection": "training.selection",
    "dataset": "environment.dataset",
}
_OBJECTS = ("selection", "dataset", "actor_network", "critic_network", "encoder_cls")
_SECTIONS = {"network": "network.", "hyperparameters": "algorithm.", "settings": ""}


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    mean: float
    std: float
    returns: list[float] = field(repr=False)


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
) -> Run:
    """Evolve a population, and return its champion with an honest score.

    `algorithm` is a name or a manifest's path, and `task` is an id or a factory. `steps` are summed
    over the population, which has 8 members by default. In `hyperparameters`, a value fixes one and
    a `(min, max)` pair searches it. `settings` reaches any key of a manifest by its dotted path, as
    in `{"training.evo_steps": 500}`. With a `dataset`, steps are updates and the task only scores.
    """
    options = dict(locals())
    del options["out"], options["progress"]
    return start(*describe(**options), out, progress)


def describe(algorithm: Any, task: Any = None, **options: Any) -> tuple[Manifest, dict[str, Any]]:
    """`train`'s keywords as a manifest, and the objects that one cannot hold."""
    refuse_unknown("keyword", options, [*_PATHS, *_OBJECTS, *_SECTIONS])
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
            raise UsageError(f"{algorithm} needs a task, such as CartPole-v1.")
        given = {"algorithm": {"name": str(algorithm)}}

    if isinstance(network := options.get("network"), Mapping) and isinstance(
        network.get("encoder_cls"), type
    ):
        options["network"] = dict(network)
        options["encoder_cls"] = options["network"].pop("encoder_cls")
    changes, objects = _split(options)
    if task is not None:
        objects |= _objects(task=task)
        changes["environment.name"] = _describe(task) if "task" in objects else task
        changes["environment.entrypoint"] = None
    changes |= {f"objects.{keyword}": _describe(value) for keyword, value in objects.items()}
    for keyword, prefix in _SECTIONS.items():
        if not isinstance(entries := options.get(keyword) or {}, Mapping):
            raise UsageError(f"Expected a mapping of settings, not {entries!r}.")
        changes |= {f"{prefix}{key}": value for key, value in entries.items()}
    return Manifest.check(override(given, changes), source), objects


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
) -> Run:
    """Go on from the last checkpoint, exactly. `steps` is the new total.

    Whatever was given as a Python object is passed again, and so is a dataset that has moved.
    """
    changes, objects = _split(locals())
    objects |= _objects(task=task)
    run = RunFolder(folder)
    saved = run.read_manifest()
    if "training.selection" in changes:
        raise UsageError("A resumed run keeps its selection rule.")
    if "environment.dataset" in changes and saved.environment.dataset is None:
        raise UsageError("This run was not started with a dataset's name or path.")
    if isinstance(task, str) and task != saved.environment.name:
        raise UsageError(f"This run's task is {saved.environment.name}, not {task}.")
    if unwanted := set(objects) - set(saved.objects) - {"task"}:
        raise UsageError(f"This run was not started with {unwanted.pop()}=, so it takes none.")
    manifest = Manifest.check(override(saved.data(), changes), "The settings")
    return proceed(run, manifest, objects, progress)


def load(
    path: PathLike,
    *,
    device: str | torch.device = "cpu",
    actor_network: nn.Module | None = None,
    critic_network: nn.Module | Sequence[nn.Module] | None = None,
    encoder_cls: type | None = None,
) -> Any:
    """A run folder's champion, or one saved agent. No code from the file is run."""
    path = Path(path).expanduser()
    if path.is_dir():
        run = RunFolder(path)
        path = next((p for p in (run.best, path / run.best.name) if p.exists()), run.best)
        if run.config.exists() and not path.exists():
            raise UsageError(f"{run.path} has no champion yet. Go on with: {run.resume_command}")
    networks = _objects(actor_network=actor_network, critic_network=critic_network)
    return EvolvableAlgorithm.load(path, device, **networks, **_objects(encoder_cls=encoder_cls))


def evaluate(
    agent: Any, task: Any, *, episodes: int = 100, seed: int = 0, max_steps: int | None = None
) -> Evaluation:
    """Play greedy episodes on a task or an environment. `max_steps` cuts each one short."""
    return _evaluate(agent, task, None, episodes, seed, max_steps)


def evaluate_run(folder: PathLike, task: str | None, episodes: int, seed: int) -> Evaluation:
    """The champion on the run's own environment, with its options and wrappers, or on `task`."""
    agent = load(folder)
    if task is not None:
        return _evaluate(agent, task, None, episodes, seed, None)
    manifest = RunFolder(folder).read_manifest() if RunFolder(folder).config.exists() else None
    if manifest is None or "task" in manifest.objects:
        raise UsageError(f"{folder} does not name its task as data. Give one with --task.")
    name, limit = manifest.environment.name, manifest.training.eval_steps
    return _evaluate(agent, name, manifest, episodes, seed, limit)


def _evaluate(
    agent: Any, task: Any, manifest: Manifest | None, episodes: int, seed: int, limit: int | None
) -> Evaluation:
    if not hasattr(agent, "algo"):
        raise UsageError(f"Expected an agent, not {agent!r}. `agilerl.load` reads a saved one.")
    entry = registry().find("algorithm", agent.algo)
    if not isinstance(task, gymnasium.Env | gymnasium.vector.VectorEnv):
        task = load_task(entry, task, manifest)
    returns = pkgutil.resolve_name(entry.population).assess(
        agent, task, integer("episodes", episodes), integer("seed", seed, low=0), limit
    )
    return Evaluation(statistics.fmean(returns), spread(returns), returns)


def _objects(**given: Any) -> dict[str, Any]:
    return {k: v for k, v in given.items() if v is not None and not isinstance(v, str)}


def _describe(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
