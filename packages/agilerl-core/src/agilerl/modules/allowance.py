from agilerl.modules.init import weight_limit as allowing

__all__ = ["allowing"]
