"""The search ranges, with advice on the members that only AgileRL's have."""

from agilerl.hpo.ranges import Choice, HyperparameterConfig, RLParameter
from agilerl.plugins.translation import find_member

__all__ = ["Choice", "HyperparameterConfig", "RLParameter"]

HyperparameterConfig.__getattr__ = RLParameter.__getattr__ = find_member  # type: ignore[attr-defined]
