"""Renews the units that have stopped learning (Sokar et al., 2023).

A unit is judged by its gradient rather than by its activation (Liu et al., 2025), which suits any
activation function. Adam already tracks that, so no data is needed.
"""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from agilerl.hpo.mutations import Record
from agilerl.modules.sequential import SequentialBlock
from agilerl.networks.encoder_head import EncoderHead
from agilerl.protocols import Algorithm, MutationSettings

_DORMANT = 0.01
"""Below this share of its layer's mean gradient, a unit is dormant."""


@runtime_checkable
class _KnowsGradients(Protocol):
    def gradient_sizes(self) -> Mapping[str, Mapping[str, Tensor]]: ...


def renew_dormant_units(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> Record:
    gradients, renewed = agent.gradient_sizes() if isinstance(agent, _KnowsGradients) else {}, 0
    for name, sizes in gradients.items():
        for path, part in list(agent.networks()[name].named_modules()):
            if isinstance(part, EncoderHead):
                units = _dormant(sizes, f"{path}.encoder.output")
                if units and part.renew_latent_node(units, len(units), int(rng.integers(2**31))):
                    renewed += len(units)
            elif isinstance(part, SequentialBlock):
                for position in range(len(part.hidden)):
                    # A residual layer shares its units with the one before, so both are left.
                    is_shared = any(part.residual[position : position + 2])
                    if not is_shared and (units := _dormant(sizes, f"{path}.hidden.{position}")):
                        part.renew_units(position, units, int(rng.integers(2**31)))
                        renewed += len(units)
    return {"label": "dormant", "renewed": renewed} if renewed else None


def _dormant(sizes: Mapping[str, Tensor], layer: str) -> list[int]:
    """Under a LayerNorm even a dead unit's bias has a gradient, but its shift has none."""
    keys = (f"{layer}.{name}".lstrip(".") for name in ("shift", "bias"))
    size = next((sizes[key] for key in keys if key in sizes), None)
    return [] if size is None else (size < _DORMANT * size.mean()).nonzero()[:, 0].tolist()
