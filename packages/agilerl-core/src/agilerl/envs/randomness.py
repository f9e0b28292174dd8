"""The global generators, from which users' environments and modules often draw."""

import contextlib
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np


def seed_globals(key: Sequence[int]) -> None:
    """Torch's is left alone unless it is loaded, since worker processes do without it."""
    python, numpy, torch_seed = np.random.SeedSequence(key).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)
        if gpus := _gpus_in_use():
            getattr(gpus, "manual_seed_all", gpus.manual_seed)(torch_seed)


def _gpus_in_use() -> ModuleType | None:
    """Torch's module for them. One that nothing has used yet is not woken."""
    import torch

    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return module if getattr(module, "is_initialized", module.is_available)() else None


@contextlib.contextmanager
def own_randomness(key: Sequence[int] | None = None) -> Iterator[None]:
    """Within this the generators are seeded by any `key`. Afterwards they are as they were."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = _gpus_in_use()
    states = [gpus.get_rng_state(i) for i in range(gpus.device_count())] if gpus else []
    try:
        with torch.random.fork_rng(devices=[]):
            if key is not None:
                seed_globals(key)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        if gpus:
            for index, state in enumerate(states):
                gpus.set_rng_state(state, index)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For a trial that must leave no trace: no warning, and no draw from these generators."""
    with own_randomness(), warnings.catch_warnings(action="ignore"):
        yield
