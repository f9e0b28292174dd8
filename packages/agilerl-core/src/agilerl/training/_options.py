"""The keywords that an algorithm's plugin adds to `train` and its kin. The core knows none."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from agilerl._errors import UsageError, refuse_unknown
from agilerl.plugins._hooks import Option
from agilerl.plugins._registry import every_option, registry


def declared_options(algorithm: object) -> dict[str, Option]:
    return {option.name: option for option in registry().find("algorithm", str(algorithm)).options}


def refuse_undeclared(algorithm: str, given: Collection[str], known: Collection[str]) -> None:
    for _, option in every_option():
        if option.name in given and option.name not in known:
            raise UsageError(f"{algorithm} takes no {option.name} here.")
    refuse_unknown(f"{algorithm} keyword", given, known)


def split_options(
    declared: Mapping[str, Option], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The declared ones among `given`, as changes to a manifest and as objects."""
    changes: dict[str, Any] = {}
    objects = {}
    for name, option in declared.items():
        value = given.get(name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, str) or (option.data and value is not None):
            changes |= {option.path: value, f"objects.{name}": None}
        elif value is not None:
            objects[name] = value
            changes |= {option.path: None, f"objects.{name}": describe_object(value)}
    return changes, objects


def with_objects(
    data: Mapping[str, Any], declared: Mapping[str, Option], objects: Mapping[str, Any]
) -> dict[str, Any]:
    """A manifest's data, with each object where its option would have stood as text."""
    result = dict(data)
    for name in objects.keys() & declared.keys():
        *sections, key = declared[name].path.split(".")
        level = result
        for section in sections:
            level[section] = dict(level.get(section, {}))
            level = level[section]
        level[key] = objects[name]
    return result


def describe_object(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
