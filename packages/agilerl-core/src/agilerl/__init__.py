"""Reinforcement learning in which one run evolves a population's hyperparameters and networks.

Every name here is resolved on first use, so importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agilerl.plugins import paths

if TYPE_CHECKING:
    from agilerl.compat.trainer import LocalTrainer
    from agilerl.exporters import export
    from agilerl.plugins.extras import get_extra_dependencies
    from agilerl.report.page import write_report
    from agilerl.training.api import evaluate, history, load, resume, train

    HAS_BANDIT_DEPENDENCIES: bool
    """Whether the extra `bandits` is installed."""
    HAS_DEEPSPEED: bool
    """Whether DeepSpeed is installed."""
    HAS_LIGER_KERNEL: bool
    """Whether Liger Kernel is installed."""
    HAS_LLM_DEPENDENCIES: bool
    """Whether the extra `llm` is installed."""
    HAS_MARL_DEPENDENCIES: bool
    """Whether the extra `marl` is installed."""
    HAS_VLLM: bool
    """Whether vLLM is installed."""
    LLM_PACKAGES: list[str]
    """The packages that the extra `llm` adds."""

__all__ = [
    "HAS_BANDIT_DEPENDENCIES",
    "HAS_DEEPSPEED",
    "HAS_LIGER_KERNEL",
    "HAS_LLM_DEPENDENCIES",
    "HAS_MARL_DEPENDENCIES",
    "HAS_VLLM",
    "LLM_PACKAGES",
    "LocalTrainer",
    "evaluate",
    "export",
    "get_extra_dependencies",
    "history",
    "load",
    "resume",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in ("train", "resume", "load", "evaluate", "history"):
        value = getattr(import_module("agilerl.training.api"), name)
    elif name == "write_report":
        value = import_module("agilerl.report.page").write_report
    elif name == "LocalTrainer":
        value = import_module("agilerl.training.trainer").LocalTrainer
    elif name == "export":
        value = import_module("agilerl.exporters").export
    elif name in __all__ or name == "__version__":
        value = import_module("agilerl.plugins.extras").read_flag(name)
    else:
        raise AttributeError(f"module 'agilerl' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


paths.install()
