"""Moved to run.py."""

from agilerl.training.config import Config
from agilerl.training.loop import Loop
from agilerl.training.run import build


def assemble(config: Config, objects: None) -> tuple[Loop, Config]:
    return build(config)
