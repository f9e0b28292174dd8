"""The text of `agilerl algorithms` and `agilerl plugins`."""

from collections.abc import Sequence

from agilerl.plugins.hooks import API_VERSION
from agilerl.plugins.registry import registry


def algorithms() -> str:
    entries = registry().entries("algorithm")
    lines = [_table([(e.name, plugin.distribution, e.summary) for plugin, e in entries])]
    lines += [f"{p.distribution} failed to load: {p.error}" for p in registry().plugins if p.error]
    return "\n".join(lines)


def hyperparameters(name: str) -> str:
    algorithm = registry().load("algorithm", name)
    from agilerl.algorithms.hyperparameter import declared
    from agilerl.hpo.ranges import RLParameter

    rows = [("name", "default", "valid", "searched", "")]
    for key, field in declared(algorithm).items():
        if isinstance(search := field.search, RLParameter):
            searched = f"{search.min:g} to {search.max:g}"
        else:
            searched = ", ".join(map(str, search.values if search else ()))
        rows.append((key, str(field.default), field.describe_valid(), searched, field.help))
    return _table(rows)


def plugin_rows() -> list[dict[str, object]]:
    return [
        vars(plugin) | {"offers": {k: [e.name for e in v] for k, v in plugin.offers.items()}}
        for plugin in registry().plugins
    ]


def plugins() -> str:
    lines = [f"Plugin API {API_VERSION}"]
    for plugin in registry().plugins:
        lines.append(f"{plugin.distribution} {plugin.version} ({plugin.name})")
        for kind, entries in plugin.offers.items():
            lines.append(f"  {kind}s: {', '.join(entry.name for entry in entries)}")
        if plugin.error:
            lines.append(f"  failed to load: {plugin.error}")
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
