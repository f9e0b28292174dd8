"""Self-play in turn-based games of two, for any single-agent algorithm."""

from agilerl_marl.self_play.game import SelfPlay, random_player

__all__ = ["SelfPlay", "random_player"]
