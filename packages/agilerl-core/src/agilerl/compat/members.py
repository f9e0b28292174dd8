"""Small members of AgileRL's agents, which `refusals.MEMBERS` lends to ours."""

from abc import ABC

import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms import base
from agilerl.algorithms.agent import RLAlgorithm
from agilerl.compat.spaces import Size, get_input_size_from_space, get_output_size_from_space
from agilerl.distributed import Ranks
from agilerl.envs.spaces import Space, flatten, nest
from agilerl.plugins.translation import UnsupportedError, UnsupportedMemberError


class EvolvableAlgorithm(ABC):  # noqa: B024
    """For `isinstance`, and for annotations."""

    def __init_subclass__(cls) -> None:
        raise UnsupportedError(
            "A subclass of EvolvableAlgorithm is not supported. Subclass RLAlgorithm, from the "
            "same module, and give it the spaces."
        )


EvolvableAlgorithm.register(base.EvolvableAlgorithm)  # type: ignore[type-abstract]


def get_state_dim(self: base.EvolvableAlgorithm, observation_space: Space) -> Size:
    return get_input_size_from_space(observation_space)


def get_action_dim(self: base.EvolvableAlgorithm, action_space: Space) -> Size:
    return get_output_size_from_space(action_space)


def to_device(self: base.EvolvableAlgorithm, *experiences: object) -> list[object]:
    """Tensors move, also within dicts, tuples and lists."""

    def moved(value: object) -> object:
        leaves = flatten(tuple(value) if isinstance(value, list) else value).items()
        return nest({k: x.to(self.device) if isinstance(x, Tensor) else x for k, x in leaves})

    return list(map(moved, experiences))


def get_policy(self: RLAlgorithm) -> nn.Module:
    return self.actor  # type: ignore[attr-defined]


def unwrap_models(self: RLAlgorithm) -> None:
    """Until `wrap_models`, this process can select, mutate and learn without the others."""
    self.leave()


def wrap_models(self: RLAlgorithm) -> None:
    if self.accelerator is not None:
        self.join(Ranks(self.accelerator))
        self.reseed_for_rank()


def _bounds(self: RLAlgorithm) -> tuple[Tensor, Tensor]:
    """AgileRL's loops rescale actions to these by the actor's `output_activation`."""
    if not isinstance(space := self.action_space, spaces.Box):
        raise AttributeError(f"The action space {space} has no bounds.")
    is_unit = (space.low == -1).all() and (space.high == 1).all()
    activation = getattr(get_policy(self), "output_activation", None) or "Identity"
    if activation != "Identity" and not (is_unit and activation != "Sigmoid"):
        raise UnsupportedMemberError(
            "`get_action` gives actions in the environment's own bounds. Do not rescale them."
        )
    return torch.tensor(space.low).float(), torch.tensor(space.high).float()


action_low = property(lambda self: _bounds(self)[0])
action_high = property(lambda self: _bounds(self)[1])
action_dim = property(lambda self: get_output_size_from_space(self.action_space))
agent = property(lambda self: self, doc="`RSNorm` returns the agent itself.")
