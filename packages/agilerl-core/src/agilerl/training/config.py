"""Keywords, a manifest and the defaults, parsed once into one frozen `Config`.

`Config.parse` and `Config.parse_resumed` apply the keywords to a manifest and fill in every default
that is known by then. `Config.resolved` adds what only the population can tell.
"""

import contextlib
import functools
import math
import numbers
import os
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from gymnasium.spaces import Box
from torch import nn

from agilerl.algorithms.hyperparameter import spellings
from agilerl.data.datasets import spaces_of
from agilerl.distributed import Ranks
from agilerl.envs.families import usual_preparation
from agilerl.envs.make import Task
from agilerl.envs.randomness import undisturbed
from agilerl.envs.vectorize import make_vec_env
from agilerl.errors import UsageError, nearest, refuse_unknown
from agilerl.hpo.ranges import Choice, RLParameter, range_state
from agilerl.plugins.extras import import_extra
from agilerl.plugins.hooks import AlgorithmEntry, Option
from agilerl.plugins.registry import every_option, registry
from agilerl.protocols import OPTIONAL_SETTINGS, Algorithm, Selection, Setup, State, Strategy
from agilerl.runs.manifest import Manifest, override, plain_key, plain_keys
from agilerl.runs.yaml import read as read_yaml
from agilerl.storage import FORMAT, MAX_DEPTH, PathLike
from agilerl.training.defaults import (
    EPSILON,
    AlgorithmTraits,
    default_budget,
    search_space,
    starts_alone,
    with_current_doubts,
    with_search_defaults,
    with_strategy,
)
from agilerl.training.formats import format_of
from agilerl.training.starting import inherited_values, read_start
from agilerl.training.tasks import load_task

Objects = Mapping[str, object]
"""By keyword: what a run was given as Python objects, which a manifest cannot hold."""
Reporters = str | Sequence[str] | Mapping[str, object]
_KEYWORDS = "The settings"
"""The source that errors name, unless a file is to blame."""
_COMPILES = 30
"""The seconds from which a budget has room for a cold compile."""
_SHAPING = ("environment.dataset", "training.steps", "training.pop_size", "training.selection")
_FITNESS = Option("fitness", "training.fitness", "")


@dataclass(frozen=True, kw_only=True)
class Keywords:
    """What `train` or `resume` was given. None leaves a setting as it is."""

    task: object = None
    eval_task: object = None
    fitness: object = None
    start_from: object = None
    instances: int | None = None
    steps: int | None = None
    seconds: float | None = None
    seeds: int | None = None
    population: int | None = None
    seed: int | None = None
    target: float | None = None
    device: str | torch.device | None = None
    engine: str | None = None
    selection: str | Strategy | Selection | None = None
    workers: int | None = None
    ray: str | None = None
    dataset: object = None
    actor_network: nn.Module | None = None
    critic_network: nn.Module | Sequence[nn.Module] | None = None
    encoder_cls: object = None
    network: Mapping[str, object] | None = None
    hyperparameters: Mapping[str, object] | None = None
    settings: Mapping[str, object] | None = None
    reporters: Reporters = ()
    accelerator: object = None
    options: Mapping[str, object] = field(default_factory=dict)
    """The keywords that the algorithm's plugin declares."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From `train`'s keywords in one mapping."""
        known = {name: value for name, value in given.items() if name in _keyword_names()}
        return cls(**known, options={k: v for k, v in given.items() if k not in known})

    def objects(self) -> dict[str, object]:
        return objects_among(
            selection=self.selection,
            dataset=self.dataset,
            actor_network=self.actor_network,
            critic_network=self.critic_network,
            encoder_cls=self.encoder_cls,
            task=self.task,
            eval_task=None if isinstance(self.eval_task, Mapping) else self.eval_task,
            fitness=self.fitness,
        )

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        return replace(self, settings={**(self.settings or {}), **settings})

    def changes(self) -> dict[str, object]:
        """Those that each set one entry of a manifest, by its dotted path."""
        changes = {
            "training.steps": self.steps,
            "training.seconds": self.seconds,
            "training.seeds": self.seeds,
            "training.fitness": _as_text(self.fitness),
            "training.start_from": _as_text(self.start_from),
            "environment.instances": self.instances,
            "training.pop_size": self.population,
            "training.seed": self.seed,
            "training.target_score": self.target,
            "training.device": self.device,
            "training.engine": self.engine,
            "training.selection": _as_text(self.selection),
            "training.workers": self.workers,
            "training.ray": self.ray,
            "environment.dataset": _as_text(self.dataset),
        }
        return {path: value for path, value in changes.items() if value is not None}


@dataclass(frozen=True)
class Config:
    """All that determines a run."""

    manifest: Manifest
    """With its defaults written out. Once `resolved`, it is what config.yaml holds."""
    objects: Objects
    ranks: Ranks
    entry: AlgorithmEntry
    algorithm: type[Algorithm]
    seed: int
    hyperparameters: Mapping[str, object]
    """The first member's."""
    ranges: Mapping[str, RLParameter | Choice]
    """Of the hyperparameters that evolve."""
    defaults: frozenset[str]
    """As in `Setup`."""
    starts_alone: bool
    """Whether the strategy does."""
    start: State | None = None
    """The agent that the members start from."""
    inherited: frozenset[str] = frozenset()
    """The hyperparameters whose defaults follow from it."""
    needs_estimate: bool = False
    """Whether nothing is known yet of the steps that its seconds allow."""
    is_resumed: bool = False

    @classmethod
    def parse(cls, algorithm: str | PathLike, keywords: Keywords, content: object = None) -> Self:
        """For a new run. `algorithm` is a name, or the path of a manifest with this `content`."""
        if isinstance(network := keywords.network, Mapping) and isinstance(
            network.get("encoder_cls"), type
        ):
            network = dict(network)
            keywords = replace(keywords, encoder_cls=network.pop("encoder_cls"), network=network)
        manifest, is_record = _new_manifest(algorithm, keywords, content)
        manifest = with_current_doubts(manifest, keywords.objects()) if is_record else manifest
        start, training = None, manifest.training
        given = training.start_from if keywords.start_from is None else keywords.start_from
        if given is not None:
            start = read_start(given)
            if manifest.network and not is_record:
                raise UsageError("The agent to start from brings its networks. Leave network out.")
            # Once the run has a folder, this names its own copy.
            manifest = manifest.updated(training={"start_from": _as_text(given) or "an agent"})
        config = cls._complete(manifest, keywords, start, is_new=True)
        if not is_record:
            config = replace(config, defaults=config.defaults | {"hindsight"})
        if training.seconds and not training.estimated_steps:
            config = replace(config, needs_estimate=True)
        wanted, lacks = training.recipe, "recipe" not in vars(config.algorithm)
        lacks |= config.is_offline and not AlgorithmTraits.of(config.algorithm).meant_for_datasets
        if wanted and (lacks or is_record):
            where = " for a dataset" * config.is_offline + " for a run's own manifest" * is_record
            raise UsageError(
                f"{config.entry.name} has no recipe{where}. Leave training.recipe out."
            )
        follows = not (is_record or manifest.schedule) if wanted is None else wanted
        return replace(config, defaults=config.defaults | {"recipe"}) if follows else config

    @classmethod
    def parse_resumed(cls, saved: Manifest, keywords: Keywords) -> Self:
        """For a run whose folder holds `saved`."""
        manifest = with_current_doubts(_resumed_manifest(saved, keywords), keywords.objects())
        config = cls._complete(manifest, keywords, None, is_new=False)
        for option in config.entry.options:
            if option.is_fixed and option_value(saved, option) != option_value(
                config.manifest, option
            ):
                raise UsageError(f"A resumed run keeps its {option.name}. Leave that out.")
        return replace(config, is_resumed=True)

    @classmethod
    def _complete(
        cls,
        manifest: Manifest,
        keywords: Keywords,
        start: State | None,
        is_new: bool,
    ) -> Self:
        suggestions = (
            _keyword_names() - {"task"} | {"out", "progress", "callback"} if is_new else ()
        )
        manifest, option_objects = with_options(manifest, keywords.options, suggestions)
        manifest = _with_reporters(manifest, keywords.reporters)
        objects, ranks = keywords.objects() | option_objects, Ranks(keywords.accelerator)
        if manifest.training.seed is None:
            seed = ranks.on_main(lambda: secrets.randbelow(2**31))
            manifest = manifest.updated(training={"seed": seed})
        _check_runnable(manifest, objects, ranks)
        if is_new:
            manifest = _with_fitting_algorithm(manifest, objects)
        return cls.of(with_search_defaults(manifest, objects), objects, ranks, start)

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        objects: Objects,
        ranks: Ranks | None = None,
        start: State | None = None,
    ) -> Self:
        """From a manifest that has its seed, as a worker gets it. Adds the algorithm's defaults."""
        entry = registry().find("algorithm", str(manifest.algorithm["name"]))
        algorithm = registry().load("algorithm", entry.name)
        training, dataset = manifest.training, manifest.environment.dataset
        if dataset and (path := Path(dataset).expanduser()).exists():
            dataset = str(path.absolute())  # so that a resume finds it from anywhere
        offline = dataset is not None or "dataset" in objects
        if training.conservative is not None and not offline:
            raise UsageError("training.conservative has no meaning without a dataset.")
        inherited = inherited_values(algorithm, start) if start else {}
        values, ranges, unset = search_space(algorithm, manifest, offline, inherited)
        alone, traits = starts_alone(manifest, objects), AlgorithmTraits.of(algorithm)
        size = 1 if alone else training.pop_size
        budget, defaults = default_budget(training, size, *traits.schedule)
        defaults |= unset
        spelling, schedule = spellings(algorithm), []
        if (try_first := manifest.mutation.try_first) is not None:
            try_first = [spelling.get(plain_key(name), name) for name in try_first]
        elif alone:
            try_first = [name for name in ranges if name not in unset or name in traits.try_first]
        for change in manifest.schedule or ():
            spelt = {spelling.get(plain_key(k), k): v for k, v in change.hyperparameters.items()}
            schedule.append(change.model_copy(update={"hyperparameters": spelt}))
        manifest = manifest.updated(
            environment={"dataset": dataset},
            training=budget | dict.fromkeys(EPSILON),
            mutation={"rl_hp_selection": _states(ranges), "try_first": try_first},
            schedule=schedule or manifest.schedule,
        ).model_copy(update={"algorithm": {"name": entry.name, **values}})
        assert training.seed is not None
        ranks = ranks or Ranks()
        return cls(
            manifest,
            objects,
            ranks,
            entry,
            algorithm,
            training.seed,
            values,
            ranges,
            defaults,
            alone,
            start,
            frozenset(inherited),
        )

    def resolved(self, setup: Setup, choices: Mapping[str, Mapping[str, object]]) -> Self:
        """With what the task and the population chose: `choices` is `Population.resolved()`."""
        episodes = setup.manifest["training"]["score_episodes"]
        training = {"score_episodes": episodes, "recipe": None}  # its choices take its place
        manifest = self.manifest.updated(training=training).updated(**choices)
        if self.manifest.training.steps is None:  # the clock ends the run
            manifest = manifest.updated(training={"steps": None})
        if loops := manifest.training.eval_loop:
            episodes = loops * (manifest.environment.num_envs or 1)
            manifest = manifest.updated(training={"eval_episodes": episodes, "eval_loop": None})
        return replace(self, manifest=manifest)

    def with_ranges(self, ranges: Mapping[str, RLParameter | Choice]) -> Self:
        """These take the place of any for the same hyperparameters."""
        listed = (self.manifest.mutation.rl_hp_selection or {}) | _states(ranges)
        return replace(self, manifest=self.manifest.updated(mutation={"rl_hp_selection": listed}))

    @property
    def first_size(self) -> int:
        """The members of the first generation."""
        return 1 if self.starts_alone else self.manifest.training.pop_size

    @property
    def is_offline(self) -> bool:
        return self.manifest.environment.dataset is not None or "dataset" in self.objects

    def sections(self) -> dict[str, Any]:
        """A copy of the manifest as data, with each plugin option's object at its path."""
        sections = with_objects(self.manifest.data(), [*self.entry.options, _FITNESS], self.objects)
        sections["training"]["steps"] = self.manifest.training.planned_steps
        return sections

    def optional_settings(self) -> set[str]:
        """Those of `OPTIONAL_SETTINGS` that it has."""
        sections = self.sections().items()
        paths = {
            f"{name}.{key}" for name, part in sections if isinstance(part, dict) for key in part
        }
        return paths & set(OPTIONAL_SETTINGS)

    @property
    def task(self) -> object:
        """As the user gave it. None if there is only a dataset."""
        return _given_task(self.manifest, self.objects)

    @property
    def label(self) -> str:
        environment = self.manifest.environment
        return environment.name or Path(environment.dataset or "a dataset").name


def _given_task(manifest: Manifest, objects: Objects) -> object:
    return objects.get("task", manifest.environment.name or None)


def _with_fitting_algorithm(manifest: Manifest, objects: Objects) -> Manifest:
    """One name may stand for two algorithms, of which the actions tell the right one."""
    entry = registry().find("algorithm", str(manifest.algorithm["name"]))
    if not entry.for_box_actions:
        return manifest
    if (task := _given_task(manifest, objects)) is None:
        dataset = objects.get("dataset", manifest.environment.dataset)
        space = spaces_of(dataset, actions=manifest.environment.actions).action_space
    else:
        loaded = load_task(entry, task, manifest.data()["environment"])
        if not isinstance(loaded, Task):
            return manifest
        with undisturbed(), contextlib.closing(make_vec_env(loaded, 1, "sync")) as envs:
            space = envs.action_space
    name = entry.for_box_actions if isinstance(space, Box) else entry.name
    return manifest.updated(algorithm={"name": name})


def _states(ranges: Mapping[str, RLParameter | Choice]) -> dict[str, object]:
    return {name: range_state(bounds) for name, bounds in ranges.items()}


def _keyword_names() -> set[str]:
    return {keyword.name for keyword in fields(Keywords)} - {"options"}


def objects_among(**given: object) -> dict[str, object]:
    return {k: v for k, v in given.items() if v is not None and _as_text(v) is None}


def _as_text(value: object) -> str | None:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def _is_data(value: object, depth: int = 0) -> bool:
    """What nests too deeply counts, so that the manifest's own check refuses it."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return depth > MAX_DEPTH or all(_is_data(item, depth + 1) for item in items)
    return isinstance(value, str | numbers.Number | None)


def _object_name(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


# From keywords to a manifest


def _new_manifest(
    algorithm: str | PathLike, keywords: Keywords, content: object
) -> tuple[Manifest, bool]:
    """Also whether a run wrote it. Such a manifest is complete, so nothing is chosen for it."""
    if not isinstance(algorithm, str | os.PathLike):
        raise UsageError(f"Expected an algorithm's name or a manifest's path, not {algorithm!r}.")
    if content or Path(algorithm).suffix.lower() in (".yaml", ".yml", ".json"):
        source, given = str(algorithm), content or read_yaml(Path(algorithm).expanduser())
        if not isinstance(given, dict):
            raise UsageError(f"{source} must hold the sections `algorithm` and `environment`.")
    else:
        registry().find("algorithm", str(algorithm))
        if keywords.task is None and keywords.dataset is None:
            raise UsageError(f"{algorithm} needs a task, such as CartPole-v1 or a data file.")
        source, given = _KEYWORDS, {"algorithm": {"name": str(algorithm)}}

    changes, objects = keywords.changes(), keywords.objects()
    if keywords.task is not None:
        name = _object_name(keywords.task) if "task" in objects else _as_text(keywords.task)
        changes |= {"environment.name": name, "environment.entrypoint": None, "objects.task": None}
    if (judge := keywords.eval_task) is not None:
        given_as = _object_name(judge) if "eval_task" in objects else _as_text(judge) or judge
        changes |= {"environment.eval_task": given_as, "objects.eval_task": None}
    if keywords.fitness is not None:
        changes |= {"training.fitness": _as_text(keywords.fitness), "objects.fitness": None}
    changes |= {f"objects.{keyword}": _object_name(value) for keyword, value in objects.items()}
    settings: dict[str, object] = {}
    for prefix, entries in (
        ("network.", keywords.network or {}),
        ("algorithm.", keywords.hyperparameters or {}),
        ("", keywords.settings or {}),
    ):
        if not isinstance(entries, Mapping):
            raise UsageError(f"Expected a mapping of settings, not {entries!r}.")
        settings |= {f"{prefix}{key}": value for key, value in entries.items()}
    if source != _KEYWORDS and (foreign := format_of(given)):
        # Settings are in the file's terms. These keywords decide how its other keys are read.
        early = {path: changes.pop(path) for path in _SHAPING if path in changes}
        try:
            given = foreign.translate(override(given, early | settings))
        except UsageError as error:
            raise type(error)(f"{source}: {error}") from None
        settings = {}
    changes |= settings
    manifest = Manifest.check(override(given, changes, lambda key: _aliases(given, key)), source)
    is_record, environment = "format" in manifest.model_fields_set, manifest.environment
    if not is_record and "wrappers" not in environment.model_fields_set and "task" not in objects:
        manifest = manifest.updated(environment=usual_preparation(environment.model_dump()))
    if (judged := environment.eval_task) and not is_record:
        judged = judged.model_copy(update={"name": judged.name or environment.name})
        if judged.name == environment.name and not judged.entrypoint:
            judged = judged.model_copy(update={"entrypoint": environment.entrypoint})
        if "wrappers" not in judged.model_fields_set and "eval_task" not in objects:
            judged = judged.model_copy(update=usual_preparation(judged.model_dump()))
        manifest = manifest.updated(environment={"eval_task": judged})
    if manifest.training.engine == "auto" and (manifest.training.seconds or math.inf) < _COMPILES:
        manifest = manifest.updated(training={"engine": "plain"})
    manifest = with_strategy(manifest, objects).updated(
        format=FORMAT,  # also for a new run from an old run's config.yaml
        environment={"folder": _module_folder(manifest, Path(source).expanduser().parent)},
    )
    return manifest, is_record


def _resumed_manifest(saved: Manifest, keywords: Keywords) -> Manifest:
    changes, task = keywords.changes(), _as_text(keywords.task)
    if "training.selection" in changes:
        raise UsageError("A resumed run keeps its selection rule.")
    if keywords.seconds is not None:  # each budget that is given takes the place of the other
        estimate = saved.training.estimated_steps or saved.training.steps
        changes = {"training.steps": None, "training.estimated_steps": estimate} | changes
    elif keywords.steps is not None:
        changes |= {"training.seconds": None, "training.estimated_steps": None}
    elif any(o.is_budget and keywords.options.get(o.name) is not None for _, o in every_option()):
        changes |= dict.fromkeys(("training.steps", "training.seconds", "training.estimated_steps"))
    if "training.fitness" in changes or _as_text(keywords.eval_task):
        raise UsageError("A resumed run keeps its fitness and eval_task. Start from it instead.")
    if "environment.dataset" in changes and saved.environment.dataset is None:
        raise UsageError("This run was not started with a dataset's name or path.")
    if task is not None and task != saved.environment.name:
        moved = Path(re.sub(r"(?<=\.py):[\w.]+$", "", task)).expanduser().exists()
        if not moved and not (":" in task and "task" in saved.objects):
            raise UsageError(f"This run's task is {saved.environment.name}, not {task}.")
        changes |= {"environment.name": task, "objects.task": None}
    if unwanted := set(keywords.objects()) - set(saved.objects) - {"task"}:
        raise UsageError(f"This run was not started with {unwanted.pop()}=, so it takes none.")
    return Manifest.check(override(saved.data(), changes), _KEYWORDS)


def _aliases(given: Mapping[str, object], name: str) -> list[str]:
    """Every name of one of the algorithm's hyperparameters, such as `lr` and `lr_actor`."""
    try:
        section = next(value for key, value in given.items() if plain_key(key) == "algorithm")
        spelling = spellings(registry().load("algorithm", str(plain_keys(section)["name"])))
    except (StopIteration, LookupError, TypeError, UsageError):  # the manifest's checks say why
        return [name]
    return [alias for alias, main in spelling.items() if main == spelling.get(name)] or [name]


def _module_folder(manifest: Manifest, manifest_folder: Path) -> str | None:
    """Where the user's own modules lie, so that the run finds them from anywhere."""
    environment = manifest.environment
    paths = [name for name in [manifest.training.fitness or ""] if ":" in name]
    for task in filter(None, (environment, environment.eval_task)):
        paths.append(task.entrypoint or (task.name if ":" in task.name else ""))
        paths += [str(next(iter(w), "") if isinstance(w, Mapping) else w) for w in task.wrappers]
    modules = [found[0] for path in paths if (found := re.match(r"\w{1,200}", path))]
    candidates = (
        folder
        for folder in (manifest_folder, Path())
        if any((folder / m).is_dir() or (folder / f"{m}.py").is_file() for m in modules)
    )
    folder = environment.folder or next(candidates, None)
    return str(Path(folder).expanduser().resolve()) if folder else environment.folder


def _with_reporters(manifest: Manifest, wanted: Reporters) -> Manifest:
    """They are added to the manifest's, as are their options. False removes one."""
    wanted = [wanted] if isinstance(wanted, str) else wanted or ()
    if not isinstance(wanted, Mapping | list | tuple):
        raise UsageError(f"reporters must be names, or their options by name, not {wanted!r}.")
    found: dict[str, object] = {
        registry().find("reporter", name).name: options
        for name, options in manifest.reporters.items()
    }
    for given in wanted:
        name = registry().find("reporter", str(given)).name
        options, earlier = wanted[given] if isinstance(wanted, Mapping) else None, found.get(name)
        if options is False:
            found.pop(name, None)
        elif isinstance(options, Mapping):
            plain = {key: _as_text(value) or value for key, value in options.items()}
            found[name] = earlier | plain if isinstance(earlier, dict) else plain
        else:
            found[name] = earlier if options in (None, True) else options
    return Manifest.check(manifest.data() | {"reporters": found}, _KEYWORDS)


def _check_runnable(manifest: Manifest, objects: Objects, ranks: Ranks) -> None:
    for keyword, description in manifest.objects.items():
        if keyword not in objects:
            advice = " On the command line, give the task as `module:Class`."
            raise UsageError(
                f"This run's {keyword} is a Python object ({description}), which is not stored as "
                f"data. Pass it again from Python, as {keyword}=...{advice * (keyword == 'task')}"
            )
    if "name" not in manifest.algorithm:
        raise UsageError("algorithm.name is required.")
    has_data = manifest.environment.dataset is not None or "dataset" in objects
    if not (manifest.environment.name or has_data):
        raise UsageError("environment.name is required.")
    if has_data and manifest.environment.eval_task:
        raise UsageError("With a dataset the task only scores, so give eval_task as the task.")
    if manifest.training.seconds and ranks.count > 1:
        raise UsageError("The processes of an accelerator must stay in step, so give steps.")
    accelerator = ranks.accelerator
    if accelerator and manifest.training.device not in ("auto", accelerator.device.type):
        raise UsageError(f"The accelerator has chosen {accelerator.device}. Leave device out.")
    if manifest.training.on_workers:
        import_extra("ray", "Training on workers", "ray")
        if accelerator:
            raise UsageError("Use workers or an accelerator, not both.")


# The options that an algorithm's plugin declares. The core has none.


def declared_options(algorithm: object) -> dict[str, Option]:
    return {option.name: option for option in registry().find("algorithm", str(algorithm)).options}


def option_value(manifest: Manifest, option: Option) -> object:
    *sections, key = option.path.split(".")
    return functools.reduce(lambda level, name: level.get(name, {}), sections, manifest.data()).get(
        key
    )


def accepted_options(taker: str, given: Objects, known: Collection[str]) -> dict[str, object]:
    """The options that have a value. They must be `known`."""
    given = {name: value for name, value in given.items() if value is not None}
    for _, option in every_option():
        if option.name in given and option.name not in known:
            raise UsageError(f"{taker} takes no {option.name} here.")
    refuse_unknown(f"{taker} keyword", given, known)
    return given


def with_options(
    manifest: Manifest, given: Objects, suggestions: Collection[str] = ()
) -> tuple[Manifest, dict[str, object]]:
    """Also returns the options that are objects. `suggestions` are offered for a misspelt one."""
    if "name" not in manifest.algorithm:
        return manifest, {}
    for kind, name in manifest.registered_names():
        registry().require(kind, name, manifest.plugins.get(name))
    options = declared_options(algorithm := str(manifest.algorithm["name"]))
    for key in given.keys() - options if suggestions else ():
        meant = nearest(key, spellings(registry().load("algorithm", algorithm)), cutoff=1)
        if given[key] is not None and meant:
            raise UsageError(f"Give {key} as hyperparameters={{{meant!r}: {given[key]!r}}}.")
    given = accepted_options(algorithm, given, [*options, *suggestions])

    data, objects, changes = manifest.data(), dict[str, object](), dict[str, object]()
    for name, option in options.items():
        # Scripts and manifests also give these beside the hyperparameters.
        data["algorithm"].pop(name, None)
        if (value := given.get(name, manifest.algorithm.get(name))) is None:
            continue
        if (text := _as_text(value)) is not None or (option.data and _is_data(value)):
            changes |= {option.path: value if text is None else text, f"objects.{name}": None}
        else:
            objects[name] = value
            changes |= {option.path: None, f"objects.{name}": _object_name(value)}
    return Manifest.check(override(data, changes), _KEYWORDS) if changes else manifest, objects


def with_objects(
    data: Mapping[str, Any], options: Collection[Option], objects: Objects
) -> dict[str, Any]:
    """A manifest's data, with each object where its option would have stood as text."""
    result = dict(data)
    for option in options:
        if option.name in objects:
            *sections, key = option.path.split(".")
            level = result
            for section in sections:
                level[section] = dict(level.get(section, {}))
                level = level[section]
            level[key] = objects[option.name]
    return result
