"""Moved to config.py."""

from typing import Any

from agilerl.training.config import Config, Keywords


def describe(algorithm: Any, task: Any = None, **options: Any) -> tuple[Config, None]:
    return Config.parse(algorithm, Keywords.of({"task": task, **options})), None
