"""How an algorithm states its update and its policy: as pure functions, written for one agent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from agilerl.batch import Observation
from agilerl.engine.optim import Adam, Optimizer

Loss = Callable[..., Tensor | tuple[Tensor, Tensor]]
"""`loss(networks, batch, hp)`. Each algorithm annotates the three with its own types."""


class Network(Protocol):
    """An actor or a Q-network in a loss. It may be a module, or one row of a stack of them."""

    def __call__(self, obs: Observation, /, *, noise: Tensor = ...) -> Tensor:
        """[batch, outputs]. Only a noisy network takes `noise`."""


class Critic(Protocol):
    def __call__(self, obs: Observation, action: Tensor, /) -> Tensor:
        """[batch, 1]"""


@dataclass(frozen=True)
class Phase:
    """One optimiser step within an update. Each phase has an optimiser state of its own."""

    name: str
    trains: tuple[str, ...]
    """The networks whose parameters move."""
    loss: Loss
    """Gives one value for each sample. It must be pure: no randomness, no branch on a tensor's
    value, and no statistic over the batch, whose last rows may be padding.

    The first phase's may return a second value for each sample, its error, from which replay
    priorities come. By default that is the root of the loss. An agent with `players` may give
    each a column of its own.
    """
    lr: str = "lr"
    """The hyperparameter that holds the learning rate."""
    every: str | None = None
    """The hyperparameter n, if this phase runs only on every n-th update."""
    targets: tuple[str, ...] = ()
    """The networks whose `<name>_target` then moves toward them, by `tau`."""
    clip: str | None = None
    """The hyperparameter that limits the norm of the whole gradient."""
    optimizer: Optimizer = field(default_factory=Adam)


@dataclass(frozen=True)
class Policy:
    """The part of acting that runs on tensors. It is pure, like a loss."""

    function: Callable[..., Tensor]
    """`function(networks, batch)` to [rows, outputs]."""
    networks: tuple[str, ...] = ("actor",)
