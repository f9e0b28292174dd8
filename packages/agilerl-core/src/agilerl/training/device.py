"""Before a run trusts a GPU that it has picked by itself, it checks an update against the CPU."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.engine.engine import Engine
from agilerl.engine.learner import Learner
from agilerl.envs.probe import undisturbed
from agilerl.protocols import Population

_TOLERANCE = 0.02
"""Of a gradient's norm. A GPU's convolutions may round to ten bits."""
_UPDATES = 2
"""The second reaches the phases that are due every other time."""
_STEPS = (128, 512, 2048, 8192, 32_768)
"""For each member, until the first update comes."""


class _Checked(BaseException):
    """Ends the trial's training from within its first update."""


def fault_of(make: Callable[[], Population]) -> str | None:
    """What is wrong with the first update of a throw-away population, if anything."""
    try:
        with undisturbed(), contextlib.closing(make()) as population:
            return _first_update(population)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        return f"failed ({type(error).__name__}: {cause})"


def _first_update(population: Population) -> str | None:
    engine: Engine | None = getattr(population, "_inner", population).__dict__.get("_engine")
    if engine is None:
        return "could not be checked"
    update, gaps = engine.update, list[float]()

    def checked(batches: dict[str, Tensor], counts: Sequence[int]) -> None:
        if not any(counts := [min(count, _UPDATES) for count in counts]):
            return
        members, on_host = population.members, {k: v.cpu() for k, v in batches.items()}
        wanted, again = (_on_the_cpu(members, on_host, counts) for _ in range(2))
        update(batches, counts)
        engine.end()
        found = [member.learner for member in members]
        # Networks that draw random numbers, as dropout does, differ from themselves too.
        gaps.append(_gap(found, wanted) - 3 * _gap(again, wanted))
        raise _Checked

    vars(engine)["update"] = checked
    with contextlib.suppress(_Checked):
        for steps in _STEPS:
            population.train(steps * len(population.members))
        return "could not be checked"
    return None if gaps[0] <= _TOLERANCE else f"differs from the CPU's by {gaps[0]:.0%}"


def _on_the_cpu(
    members: Sequence[RLAlgorithm], batches: dict[str, Tensor], counts: Sequence[int]
) -> list[Learner]:
    twins = [member.blank() for member in members]
    for twin, member in zip(twins, members, strict=True):
        twin.device = torch.device("cpu")
        twin.load_state_dict(member.state_dict())
    engine, learners = Engine("plain"), [twin.learner for twin in twins]
    engine.begin(learners)
    engine.update(batches, counts)
    return learners


def _gap(found: Sequence[Learner], wanted: Sequence[Learner]) -> float:
    """The largest relative one, in a network's mean gradient or in its weights."""
    gaps = [
        torch.dist(ours, theirs) / theirs.norm().clamp(min=1e-12)
        for own, other in zip(found, wanted, strict=True)
        for ours, theirs in zip(_vectors(own), _vectors(other), strict=True)
    ]
    return float(torch.stack(gaps).nan_to_num(torch.inf).max())


def _vectors(learner: Learner) -> list[Tensor]:
    groups = [
        [own[key][0] for key in sorted(own)] for _, own in sorted(learner.optimizer_state.items())
    ]
    groups.append([p for _, net in sorted(learner.networks.items()) for p in net.parameters()])
    return [torch.cat([x.detach().cpu().flatten() for x in group]) for group in groups if group]
