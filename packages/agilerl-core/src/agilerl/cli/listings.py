"""The text of `agilerl algorithms` and `agilerl plugins`."""

from collections.abc import Sequence
from typing import Any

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

    rows = [("name", "default", "valid", "searched", "")]
    for key, field in declared(algorithm).items():
        search: Any = field.search
        searched = ", ".join(map(str, getattr(search, "values", [])))
        if hasattr(search, "min"):
            searched = f"{search.min:g} to {search.max:g}"
        rows.append((key, str(field.default), field.describe_valid(), searched, field.help))
    return _table(rows)


def plugin_rows() -> list[dict[str, Any]]:
    return [
        vars(plugin) | {"offers": {k: [e.name for e in v] for k, v in plugin.offers.items()}}
        for plugin in registry().plugins
    ]


def plugins() -> str:
    lines = [f"Plugin API {API_VERSION}"]
    for row in plugin_rows():
        lines.append(f"{row['distribution']} {row['version']} ({row['name']})")
        lines += [f"  {kind}s: {', '.join(names)}" for kind, names in row["offers"].items()]
        if row["error"]:
            lines.append(f"  failed to load: {row['error']}")
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
