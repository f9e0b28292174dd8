"""Buffers of experience."""

from agilerl.components.data import Transition
from agilerl.components.replay_buffer import ReplayBuffer

__all__ = ["ReplayBuffer", "Transition"]
