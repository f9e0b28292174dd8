"""Before a run trusts a GPU that it has picked by itself, it checks an update against the CPU."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.engine.engine import Engine
from agilerl.engine.learner import Learner, Tensors
from agilerl.envs.randomness import undisturbed
from agilerl.protocols import Population

_TOLERANCE = 0.02
"""Of a gradient's norm. A GPU's convolutions may round to ten bits."""
_UPDATES = 2
"""The second reaches the phases that are due every other time."""
_STEPS = (128, 512, 2048, 8192, 32_768)
"""For each member, until the first update comes."""


@runtime_checkable
class RunsOnEngine(Protocol):
    """A population whose updates all go through `engine`, which may be replaced."""

    engine: Engine


def fault_of(make: Callable[[], Population]) -> str | None:
    """What is wrong with the first update of a throw-away population, if anything."""
    try:
        with undisturbed(), contextlib.closing(make()) as population:
            if isinstance(population, RunsOnEngine):
                population.engine = _TrialEngine(population.engine.path, population.members)
                for steps in _STEPS:
                    population.train(steps * len(population.members))
            return "could not be checked"
    except _Compared as result:
        return None if result.gap <= _TOLERANCE else f"differs from the CPU's by {result.gap:.0%}"
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        return f"failed ({type(error).__name__}: {cause})"


class _Compared(BaseException):
    """Ends the trial's training from within its first update."""

    def __init__(self, gap: float) -> None:
        self.gap = gap


class _TrialEngine(Engine):
    """Takes its first updates on the CPU too, and compares the results."""

    def __init__(self, path: str, members: Sequence[RLAlgorithm]) -> None:
        super().__init__(path)
        self._members = members

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        if not any(counts := [min(count, _UPDATES) for count in counts]):
            return
        on_host = {name: value.cpu() for name, value in batches.items()}
        expected, again = (_on_the_cpu(self._members, on_host, counts) for _ in range(2))
        super().update(batches, counts)
        self.end()
        found = [member.learner for member in self._members]
        # Networks that draw random numbers, as dropout does, differ from themselves too.
        raise _Compared(_gap(found, expected) - 3 * _gap(again, expected))


def _on_the_cpu(
    members: Sequence[RLAlgorithm], batches: Tensors, counts: Sequence[int]
) -> list[Learner]:
    twins = [member.blank() for member in members]
    for twin, member in zip(twins, members, strict=True):
        twin.device = torch.device("cpu")
        twin.load_state_dict(member.state_dict())
    engine, learners = Engine("plain"), [twin.learner for twin in twins]
    engine.begin(learners)
    engine.update(batches, counts)
    return learners


def _gap(found: Sequence[Learner], expected: Sequence[Learner]) -> float:
    """The largest relative difference, in a network's mean gradient or in the weights."""
    gaps = [
        torch.dist(vector, reference) / reference.norm().clamp(min=1e-12)
        for learner, twin in zip(found, expected, strict=True)
        for vector, reference in zip(_vectors(learner), _vectors(twin), strict=True)
    ]
    return float(torch.stack(gaps).nan_to_num(torch.inf).max())


def _vectors(learner: Learner) -> list[Tensor]:
    states = (state for _, state in sorted(learner.optimizer_state.items()))
    groups = [[state[key][0] for key in sorted(state)] for state in states]
    groups.append([p for _, net in sorted(learner.networks.items()) for p in net.parameters()])
    return [torch.cat([x.detach().cpu().flatten() for x in group]) for group in groups if group]
