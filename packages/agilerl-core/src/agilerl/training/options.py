"""The keywords that an algorithm's plugin adds to `train` and its kin. The core knows none."""

import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

from agilerl.errors import UsageError, refuse_unknown
from agilerl.plugins.hooks import Option
from agilerl.plugins.registry import every_option, registry


def declared_options(algorithm: object) -> dict[str, Option]:
    return {option.name: option for option in registry().find("algorithm", str(algorithm)).options}


def accepted(algorithm: str, given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The options that have a value. They must be `known`."""
    given = {name: value for name, value in given.items() if value is not None}
    for _, option in every_option():
        if option.name in given and option.name not in known:
            raise UsageError(f"{algorithm} takes no {option.name} here.")
    refuse_unknown(f"{algorithm} keyword", given, known)
    return given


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


def lasting_options(
    algorithm: str, data: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """`given`, with what it leaves out of a run's lasting options taken from the run's manifest."""
    result = dict(given)
    for name, option in declared_options(algorithm).items():
        if option.lasting and result.get(name) is None:
            *sections, key = option.path.split(".")
            result[name] = functools.reduce(lambda level, s: level.get(s, {}), sections, data).get(
                key
            )
    return result


def describe_object(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
