"""Moved."""

from agilerl.training.evaluation import Opponents as Opponents
