"""From the keywords of `train` and its kin to a manifest, and the objects beside it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agilerl.algorithms.hyperparameter import spellings
from agilerl.errors import UsageError, nearest
from agilerl.plugins.registry import registry
from agilerl.runs import yaml as _yaml
from agilerl.runs.manifest import Environment, Manifest, override, plain_key, plain_keys
from agilerl.storage import FORMAT
from agilerl.training.options import (
    accepted,
    declared_options,
    describe_object,
    split_options,
)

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
APART = ("out", "progress", "accelerator", "reporters", "callback")
"""The keywords of `train` that are not given to `describe`."""
_SECTIONS = {"network": "network.", "hyperparameters": "algorithm.", "settings": ""}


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
    changes, objects = split_keywords(options)
    if task is not None:
        task = os.fspath(task) if isinstance(task, os.PathLike) else task
        objects |= objects_among(task=task)
        changes["environment.name"] = describe_object(task) if "task" in objects else task
        changes |= {"environment.entrypoint": None, "objects.task": None}
    changes |= {f"objects.{keyword}": describe_object(value) for keyword, value in objects.items()}
    for keyword, prefix in _SECTIONS.items():
        if not isinstance(entries := options.get(keyword) or {}, Mapping):
            raise UsageError(f"Expected a mapping of settings, not {entries!r}.")
        changes |= {f"{prefix}{key}": value for key, value in entries.items()}
    manifest = Manifest.check(override(given, changes, lambda key: _names_of(given, key)), source)
    manifest.format = FORMAT  # also of a new run from an old run's config.yaml
    if "tournament_selection" in manifest.model_fields_set:
        manifest.training.selection = manifest.training.selection or "tournament"
    _locate_modules(manifest.environment, [Path(source).expanduser().parent, Path()])
    rest = {k: v for k, v in options.items() if k not in (*_PATHS, *_OBJECTS, *_SECTIONS)}
    manifest, more = with_options(manifest, rest, [*_PATHS, *_OBJECTS, *_SECTIONS, *APART])
    return manifest, objects | more


def _locate_modules(environment: Environment, folders: list[Path]) -> None:
    """Note where the user's own modules lie, so that the run finds them from anywhere."""
    paths = [environment.entrypoint or environment.name * (":" in environment.name)]
    paths += [str(next(iter(w), "") if isinstance(w, Mapping) else w) for w in environment.wrappers]
    modules = [found[0] for path in paths if (found := re.match(r"\w{1,200}", path))]
    holders = (f for f in folders for m in modules if (f / m).is_dir() or (f / f"{m}.py").is_file())
    if folder := environment.folder or next(holders, None):
        environment.folder = str(Path(folder).expanduser().resolve())


def _names_of(given: Mapping[str, Any], name: str) -> list[str]:
    """Every name of one of the algorithm's hyperparameters, such as `lr` and `lr_actor`."""
    try:
        section = next(own for key, own in given.items() if plain_key(key) == "algorithm")
        spelling = spellings(registry().load("algorithm", str(plain_keys(section)["name"])))
    except (StopIteration, LookupError, TypeError, UsageError):  # the manifest's checks say why
        return [name]
    return [key for key, own in spelling.items() if own == spelling.get(name)] or [name]


def with_options(
    manifest: Manifest, options: Mapping[str, Any], others: Sequence[str] = ()
) -> tuple[Manifest, dict[str, Any]]:
    """Apply the keywords that a plugin declares. `others` are offered for a misspelt one."""
    if "name" not in manifest.algorithm:
        return manifest, {}
    for kind, name in manifest.registered_names():
        registry().require(kind, name, manifest.plugins.get(name))
    declared = declared_options(name := manifest.algorithm["name"])
    for key in options.keys() - declared if others else ():
        own = nearest(key, spellings(registry().load("algorithm", name)), cutoff=1)
        if options[key] is not None and own:
            raise UsageError(f"Give {key} as hyperparameters={{{own!r}: {options[key]!r}}}.")
    options = accepted(name, options, [*declared, *others])
    # Scripts and manifests also give these beside the hyperparameters.
    among = {key: manifest.algorithm.pop(key) for key in declared.keys() & manifest.algorithm}
    changes, objects = split_options(declared, among | options)
    if not changes:
        return manifest, {}
    return Manifest.check(override(manifest.data(), changes), "The settings"), objects


def with_reporters(manifest: Manifest, wanted: Any) -> Manifest:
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


def split_keywords(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keywords as changes to a manifest, and as objects."""
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    objects = objects_among(**{keyword: given.get(keyword) for keyword in _OBJECTS})
    changes = {
        path: given.get(keyword) for keyword, path in _PATHS.items() if keyword not in objects
    }
    return {path: value for path, value in changes.items() if value is not None}, objects


def objects_among(**given: Any) -> dict[str, Any]:
    return {k: v for k, v in given.items() if v is not None and not isinstance(v, str)}
