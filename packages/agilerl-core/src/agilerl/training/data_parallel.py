"""Moved to parallel.py."""

from agilerl.training.parallel import DataParallel
from agilerl.training.parallel import sync_members as agree

__all__ = ["DataParallel", "agree"]
