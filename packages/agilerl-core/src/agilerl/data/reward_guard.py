"""Moved."""

from agilerl.data.normalizer import RewardGuard as RewardGuard
