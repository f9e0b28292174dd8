"""Any action as a deterministic actor's output, in a form through which a gradient can flow.

An output is a number from -1 to 1 for each entry of the flat action. For a Box it is the action.
For a choice or a bit it is a preference, which a temperature makes a logit (Jang et al., 2017).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl_marl.envs.actions import Actions
from agilerl_marl.envs.team import Team, limits_of
from agilerl_marl.envs.trees import Array

_FORBIDDEN = -1e9


class Relaxed:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._discrete = np.concatenate([actions.discrete for actions in team.actions])
        self.has_discrete = bool(self._discrete.any())
        self._spans = [
            (kind, slice(own.start + entries.start, own.start + entries.stop))
            for actions, own in zip(team.actions, team.entries, strict=True)
            for kind, entries in actions.spans
        ]

    def masked(self, output: Tensor, obs: Any) -> Tensor:
        """With the lowest preference for what is not allowed."""
        if not self.has_discrete:
            return output
        forbidden = (limits_of(obs)[0] == 0) & (output.new_tensor(self._discrete) > 0)
        return torch.where(forbidden, _FORBIDDEN, output)

    def noise(self, rng: np.random.Generator, *shape: int) -> Array:
        """Added to logits, it makes their largest, or their sign, a draw from the distribution."""
        uniform = rng.random((*shape, self._team.width), np.float32).clip(1e-9)
        noise = -np.log(-np.log(uniform))
        for entries in (entries for kind, entries in self._spans if kind == "bits"):
            noise[..., entries] = np.log(uniform[..., entries] / (1 - uniform[..., entries]))
        return noise

    def decided(self, output: Array, noise: Any = 0) -> Array:
        """With each preference made 1 or -1."""
        result, noisy = output.copy(), output + noise
        for kind, entries in self._spans:
            own = noisy[:, entries]
            if kind != "box":
                best = np.arange(own.shape[1]) == own.argmax(1)[:, None]
                result[:, entries] = np.where(best if kind == "choice" else own > 0, 1, -1)
        return result

    def taken(
        self, place: int, output: Tensor, obs: Any, noise: Tensor | None = None, heat: Any = None
    ) -> Tensor:
        """One agent's action as a critic reads it, after masks and dictation.

        With `noise` it is drawn, and has the gradient of the softened draw.
        """
        actions, entries = self._team.actions[place], self._team.entries[place]
        allowed, dictated = limits_of(obs)[..., entries].unbind(0)
        parts = []
        for kind, at in actions.spans:
            if kind == "box":
                parts.append(output[:, at])
                continue
            logits = (
                output[:, at] if noise is None else output[:, at] / heat + noise[:, entries][:, at]
            )
            logits = torch.where(allowed[:, at] > 0, logits, _FORBIDDEN)
            options = torch.arange(logits.shape[1], device=logits.device)
            hard = logits.argmax(1, keepdim=True) == options if kind == "choice" else logits > 0
            if noise is None:
                parts.append(hard.float())
            else:
                soft = logits.softmax(1) if kind == "choice" else logits.sigmoid()
                parts.append(hard.float() + soft - soft.detach())
        centre, half = output.new_tensor(_scale(actions))
        own = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return torch.where(dictated > 0, (allowed - centre) / half, own)


def _scale(actions: Actions) -> Array:
    low, high = actions.bounds.astype(np.float64)
    box = np.stack([(high + low) / 2, np.maximum((high - low) / 2, 1e-30)])
    return np.where(actions.discrete, [[0], [1]], box)
