"""Moved."""

from agilerl.training.on_policy import learn_from as learn_from
