"""The hooks that a plugin implements, and the light records that they return."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

import pluggy

hookspec = pluggy.HookspecMarker("agilerl")
hookimpl = pluggy.HookimplMarker("agilerl")
"""Marks a plugin's function as one of `Hooks`."""

API_VERSION = 2
"""It rises when `plugin_api` or the hooks gain something. Each version includes all earlier ones.

A plugin's module states the one that it needs as `REQUIRES_API`.
"""
ON_POLICY = "agilerl.training.on_policy:OnPolicyPopulation"
"""The `population` that trains PPO and its subclasses."""


@dataclass(frozen=True)
class Entry:
    """Something that a plugin offers. It is imported only when someone asks for it."""

    name: str
    target: str
    """`module:attribute`, or a module alone."""
    _: KW_ONLY
    needs: tuple[str, ...] = ()
    """Distributions that must be installed, beyond the plugin's own requirements."""
    aliases: tuple[str, ...] = ()
    summary: str = ""


@dataclass(frozen=True)
class Option:
    """A keyword of `agilerl.train` and its kin, and a flag of their commands.

    Text is stored in the manifest at the dotted `path`. Any other value is a Python object, which
    the population finds at the same place, and which a resumed run needs again.
    """

    name: str
    path: str
    """Under `environment.config` for the task loader, or under `network` for the agents."""
    help: str
    _: KW_ONLY
    data: bool = False
    """Its lists, mappings and numbers are stored too, unless they hold other objects."""
    is_budget: bool = False
    """The population turns it into `training.steps`, so a resume that gives it has a new total."""
    is_fixed: bool = False
    """A resume may not change it."""
    lasting: bool = False
    """It also holds when `agilerl eval` scores the run's champion on another task."""
    exported: bool = True
    """If it is under `network`: whether `agilerl export` takes it too."""

    @property
    def for_agents(self) -> bool:
        return self.path.startswith("network.")


@dataclass(frozen=True, kw_only=True)
class AlgorithmEntry(Entry):
    """An algorithm, with the kind of population that trains it and the kind of task it takes."""

    population: str = "agilerl.training.off_policy:OffPolicyPopulation"
    """`module:attribute` of a `Population` class. The default trains any `OffPolicyAlgorithm`."""
    task_loader: str = "gymnasium"
    options: tuple[Option, ...] = ()
    for_box_actions: str = ""
    """The algorithm that a run trains in its place if actions are a Box."""


@dataclass(frozen=True, kw_only=True)
class TaskEntry(Entry):
    """A task loader for other plugins' algorithms, with a population of its own for its tasks."""

    claims: Callable[[object], bool]
    """Whether what the user gave is such a task. It is asked of every one, so it must be quick."""
    population: str = ""
    instead_of: str = "gymnasium"
    """The task loader of the algorithms that it serves."""


class Hooks:
    """A plugin is a module with any of these functions, each marked with `hookimpl`."""

    @hookspec
    def agilerl_algorithms(self) -> Iterable[AlgorithmEntry]:
        """Classes that meet the `Algorithm` protocol."""
        raise NotImplementedError

    @hookspec
    def agilerl_mutations(self) -> Iterable[Entry]:
        """`Mutation` functions. A manifest weights them by name under `mutation.probabilities`."""
        raise NotImplementedError

    @hookspec
    def agilerl_selections(self) -> Iterable[Entry]:
        """`Strategy` or `Selection` classes, called without arguments."""
        raise NotImplementedError

    @hookspec
    def agilerl_task_loaders(self) -> Iterable[Entry]:
        """Functions from the user's task and the `environment` section to a population's task."""
        raise NotImplementedError

    @hookspec
    def agilerl_reporters(self) -> Iterable[Entry]:
        """`Reporter` classes, called with the options that the user gives them."""
        raise NotImplementedError

    @hookspec
    def agilerl_exporters(self) -> Iterable[Entry]:
        """Functions of an agent and a path. Each is a flag of `agilerl export`."""
        raise NotImplementedError

    @hookspec
    def agilerl_manifest_formats(self) -> Iterable[Entry]:
        """Modules that read another library's manifests. `claims(content)` says whether a file's
        content is one, and `translate(content)` returns the same run as a manifest of ours.
        """
        raise NotImplementedError

    @hookspec
    def agilerl_import_paths(self) -> Iterable[Entry]:
        """Modules, or single attributes, that also answer to a name under `agilerl.`."""
        raise NotImplementedError
