"""Draws for noisy layers (Fortunato et al., 2018)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from agilerl.networks.encoder_head import EncoderHead


def weight_noise_shape(networks: Sequence[nn.Module]) -> tuple[int, ...]:
    """Room for these networks' heads, whatever they mutate into. Empty if they have no noise."""
    depth = width = 0
    for network in networks:
        if isinstance(network, EncoderHead) and (head := network.head).noisy:
            sizes = [*head.hidden_size, head.num_inputs, head.num_outputs]
            width = max(width, *sizes, head.max_mlp_nodes, network.max_latent_dim)
            depth = max(depth, len(head.hidden), head.max_hidden_layers)
    return (depth + 1, 2, width) if width else ()


def draw_weight_noise(rng: np.random.Generator, *shape: int) -> NDArray[Any]:
    normal = rng.standard_normal(shape, np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)
