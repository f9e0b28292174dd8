"""How an encoder and a head are called together. Modules and their padded forms share it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from agilerl.envs.spaces import flatten


class Form(NamedTuple):
    flat: bool = True
    """Whether the encoder takes the whole observation as one vector."""
    window: int = 0
    """If not 0, it takes that vector as a sequence, with this many numbers in each step."""
    actions: int = 0
    """How many of the head's inputs are an action, ahead of the latent vector."""


def as_vector(x: Any) -> Tensor:
    parts = [part.flatten(1) for part in flatten(x).values()]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class Joined:
    form: Form
    encoder: Any
    memory: Any
    head: Any

    def encode(self, x: Any) -> Tensor:
        x = as_vector(x) if self.form.flat else x
        return self.encoder(x.unflatten(1, (-1, self.form.window)) if self.form.window else x)

    def decode(
        self,
        latent: Tensor,
        action: Tensor | None = None,
        *,
        noise: Tensor | None = None,
        state: Tensor | None = None,
        starts: Any = None,
    ) -> Any:
        """With a memory, `latent` is [sequences * steps, n] and `starts` is [sequences, steps].

        Given a `state`, the next one is returned too.
        """
        if action is not None:
            latent = torch.cat([action, latent], 1)
        if self.memory is None:
            return self.head(latent) if noise is None else self.head(latent, noise)
        if state is None:
            return self.head(self.memory(latent))
        latent, state = self.memory.unroll(latent.unflatten(0, starts.shape), state, starts)
        return self.head(latent.flatten(0, 1)), state

    def forward(self, x: Any, action: Tensor | None = None, **more: Any) -> Any:
        if action is not None and not self.form.actions:  # it joins the observation instead
            x, action = (x, action), None
        return self.decode(self.encode(x), action, **more)
