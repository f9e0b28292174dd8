"""Make an ordinary sequential network evolvable."""

from agilerl.modules._converted import MakeEvolvable

__all__ = ["MakeEvolvable"]
