from agilerl.networks.parameter import LearnedVector as Free

__all__ = ["Free"]
