"""Finds the installed plugins, and imports what they offer when it is asked for."""

import functools
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, overload

import importlib_metadata
import pluggy

from agilerl.errors import MissingPluginError, UsageError, unknown
from agilerl.plugins.extras import ALGORITHM_EXTRAS, is_installed, missing_extra
from agilerl.plugins.hooks import API_VERSION, AlgorithmEntry, Entry, Hooks, Option

KINDS = [name.removeprefix("agilerl_")[:-1] for name in vars(Hooks) if name.startswith("agilerl_")]
_CORE = "agilerl-core"
_UPGRADE = "Upgrade agilerl, or install an older release of the plugin."


def canonical(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


@dataclass
class Plugin:
    name: str
    distribution: str
    version: str
    offers: dict[str, list[Entry]] = field(default_factory=dict)
    error: str | None = None
    requires_api: int | None = None


class Registry:
    def __init__(self, entry_points: Iterable[importlib_metadata.EntryPoint]) -> None:
        plugins = map(_load, entry_points)
        self.plugins = sorted(plugins, key=lambda p: (p.distribution != _CORE, p.name))

    def entries(self, kind: str) -> list[tuple[Plugin, Entry]]:
        return [(plugin, entry) for plugin in self.plugins for entry in plugin.offers.get(kind, [])]

    def claims(self, kind: str, name: str) -> list[tuple[Plugin, Entry]]:
        spell = str if kind == "import_path" else canonical  # Python tells `a_b` from `AB`
        return [
            (plugin, entry)
            for plugin, entry in self.entries(kind)
            if spell(name) in map(spell, (entry.name, *entry.aliases))
        ]

    def provider(self, kind: str, name: str) -> str | None:
        """The distribution that offers this, unless that is the core."""
        names = [plugin.distribution for plugin, _ in self.claims(kind, name)]
        return names[0] if names and names[0] != _CORE else None

    def require(self, kind: str, name: str, distribution: str | None) -> None:
        """Refuse a stored name that no plugin offers, and name the `distribution` it came from."""
        if distribution is None or name in ALGORITHM_EXTRAS or self.claims(kind, name):
            return
        states = {p.distribution: p.error for p in self.plugins}
        if distribution not in states:
            state = "is not installed. Install it to go on."
        elif states[distribution]:
            state = f"failed to load: {states[distribution]}"
        else:
            state = "does not offer it in the installed version."
        raise MissingPluginError(f"The {kind} {name!r} comes from {distribution}, which {state}")

    @overload
    def find(self, kind: Literal["algorithm"], name: str) -> AlgorithmEntry: ...
    @overload
    def find(self, kind: str, name: str) -> Entry: ...
    def find(self, kind: str, name: str) -> Entry:
        """The one entry with this name, whatever its case, spaces and hyphens."""
        claims = self.claims(kind, name)
        if len(claims) > 1:
            rivals = " and ".join(f"{plugin.distribution} ({plugin.name})" for plugin, _ in claims)
            raise UsageError(f"The {kind} {name!r} is claimed by {rivals}. Uninstall one of them.")
        if not claims:
            raise self._absent(kind, name)
        return claims[0][1]

    def load(self, kind: str, name: str) -> Any:
        """Import what the entry names. `Hooks` says what that is for each kind."""
        entry = self.find(kind, name)
        if missing := [need for need in entry.needs if not is_installed(need)]:
            raise MissingPluginError(
                f"The {kind} {entry.name!r} needs {', '.join(missing)}. "
                f"Run: pip install {' '.join(missing)}"
            )
        try:
            return pkgutil.resolve_name(entry.target)
        except (ImportError, AttributeError) as error:
            raise MissingPluginError(
                f"The {kind} {entry.name!r} cannot be imported from {entry.target}: {error}"
            ) from error

    def _absent(self, kind: str, name: str) -> UsageError:
        broken = {p.distribution: p.error for p in self.plugins if p.error}
        failures = "".join(
            f" The plugin {who} failed to load: {why}" for who, why in broken.items()
        )
        for known, extra in ALGORITHM_EXTRAS.items():
            if kind == "algorithm" and canonical(known) == canonical(name):
                if f"agilerl-{extra}" in broken:
                    return MissingPluginError(f"{known} is unavailable.{failures}")
                return missing_extra(known, extra)
        error = unknown(kind, name, {entry.name for _, entry in self.entries(kind)})
        return UsageError(f"{error}{failures}")


def _load(point: importlib_metadata.EntryPoint) -> Plugin:
    """Each plugin gets a manager of its own, so that its failure touches no other."""
    dist = point.dist
    plugin = Plugin(point.name, dist.name if dist else point.name, dist.version if dist else "")
    manager = pluggy.PluginManager("agilerl")
    manager.add_hookspecs(Hooks)
    try:
        module = point.load()
        plugin.requires_api = _check_version(module)  # first, since it may explain a strange hook
        manager.register(module, point.name)
        manager.check_pending()
        for kind in KINDS:
            entries = [e for result in getattr(manager.hook, f"agilerl_{kind}s")() for e in result]
            expected = AlgorithmEntry if kind == "algorithm" else Entry
            if not all(isinstance(entry, expected) for entry in entries):
                raise TypeError(f"agilerl_{kind}s must return {expected.__name__} records")
            if entries:
                plugin.offers[kind] = entries
    except UsageError as error:
        plugin.offers, plugin.error = {}, str(error)
    except Exception as error:
        plugin.offers, plugin.error = {}, f"{type(error).__name__}: {error}"
        if isinstance(error, ImportError) and error.name == "agilerl.plugin_api":
            plugin.error += f". It may need a plugin API newer than {API_VERSION}. {_UPGRADE}"
    return plugin


def _check_version(module: object) -> int:
    needed = getattr(module, "REQUIRES_API", 1)
    if type(needed) is not int or needed < 1:
        raise UsageError(f"Its REQUIRES_API must be a whole number from 1 on, not {needed!r}.")
    if needed > API_VERSION:
        raise UsageError(
            f"It needs plugin API {needed}, but this agilerl offers {API_VERSION}. {_UPGRADE}"
        )
    return needed


@functools.cache
def registry() -> Registry:
    return Registry(importlib_metadata.entry_points(group="agilerl"))


def every_option() -> list[tuple[str, Option]]:
    """The options of all installed algorithms, each with its algorithm's name."""
    entries = [e for _, e in registry().entries("algorithm") if isinstance(e, AlgorithmEntry)]
    return [(entry.name, option) for entry in entries for option in entry.options]


def agent_options() -> dict[str, Option]:
    """The options that loading an agent may need."""
    return {option.name: option for _, option in every_option() if option.for_agents}
