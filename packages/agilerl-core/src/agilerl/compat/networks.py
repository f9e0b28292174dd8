"""Actors, critics and Q-networks that stand alone, for an algorithm of one's own.

They read what `preprocess_observation` gives. A built-in algorithm that is given one trains its
`body`, the same encoder and head that it would have built from a `net_config`.
"""

from collections.abc import Mapping
from typing import TypedDict, Unpack

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms.dqn_rainbow import logits_of
from agilerl.compat.modules import get_activation
from agilerl.compat.spaces import obs_to_tensor
from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import Space, flatten, nest
from agilerl.errors import UsageError
from agilerl.modules.base import EvolvableModule, Inputs
from agilerl.modules.init import generator, seed_or_draw
from agilerl.modules.mlp import EvolvableMLP
from agilerl.networks.distributions import Distribution, DistributionInputs
from agilerl.networks.encoder_head import EncoderHead, draw_weight_noise, weight_noise_shape
from agilerl.networks.factory import NetworkFactory
from agilerl.plugins.translation import translated
from agilerl.protocols import State

_Config = Mapping[str, object] | None
_OUTPUT_BOUNDS = {"Tanh": -1, "Softsign": -1, "Sigmoid": 0, "Softmax": 0, "GumbelSoftmax": 0}
"""The least output of each activation whose greatest is 1."""


class _Settings(TypedDict, total=False):
    encoder_cls: str | type[nn.Module] | None
    encoder_config: _Config
    min_latent_dim: int
    max_latent_dim: int
    latent_dim: int
    simba: bool
    recurrent: bool
    device: str | torch.device
    random_seed: int | None


class EvolvableNetwork(EvolvableModule):
    """An `encoder` for any observation space. A subclass adds a `head_net` and a `forward`."""

    is_container = True
    body: EncoderHead

    @translated
    def __init__(
        self,
        observation_space: Space,
        encoder_cls: str | type[nn.Module] | None = None,
        encoder_config: _Config = None,
        *,
        action_space: Space | None = None,
        min_latent_dim: int = 8,
        max_latent_dim: int = 128,
        latent_dim: int = 32,
        simba: bool = False,
        recurrent: bool = False,
        device: str | torch.device = "cpu",
        random_seed: int | None = None,
    ) -> None:
        super().__init__(device, random_seed)
        self.observation_space, self.action_space = observation_space, action_space
        self._config: State = {
            "encoder_cls": encoder_cls,
            "encoder_config": encoder_config,
            "latent_dim": latent_dim,
            "min_latent_dim": min_latent_dim,
            "max_latent_dim": max_latent_dim,
            "simba": simba,
            "recurrent": recurrent,
        }
        leaves = Encoding(observation_space).leaves.items()
        self._shapes = {path: leaf.encoded for path, leaf in leaves}
        if not isinstance(self, _BuiltIn):
            self._build(1, {"hidden_size": []})
            self.body.head.requires_grad_(False)  # the subclass's own head takes its place

    def _build(self, outputs: int, head: _Config, actions: int = 0, **noise: object) -> None:
        config = self._config | {"head_config": head}
        factory = NetworkFactory(Encoding(self.observation_space), config)
        seed = seed_or_draw(self.random_seed)
        body = factory.network(outputs, seed, actions=actions, head=noise)
        if not isinstance(self, _BuiltIn):  # a subclass's head could not follow the latent size
            body.min_latent_dim = body.max_latent_dim = body.latent_dim
        self.body = body.to(self.given_device)

    @property
    def encoder(self) -> nn.Module:
        return self.body.get_submodule("encoder")

    @property
    def latent_dim(self) -> int:
        return self.body.latent_dim

    def _batch(self, obs: object) -> Inputs:
        leaves = flatten(obs_to_tensor(obs, self.body.head.output.weight.device))
        return nest({path: leaves[path].reshape(-1, *s) for path, s in self._shapes.items()})

    @translated
    def extract_features(self, x: object) -> Tensor:
        if isinstance(self, ContinuousQNetwork) and not self.body.input_format.actions:
            raise UsageError("This critic's encoder reads the action too. Call the critic itself.")
        return self.body.encode(self._batch(x))

    def forward_head(self, latent: Tensor, *more: object) -> object:
        return getattr(self, "head_net")(latent, *more)  # noqa: B009

    def create_mlp(
        self, num_inputs: int, num_outputs: int, name: str, net_config: State
    ) -> EvolvableMLP:
        options = {"name": name, "device": self.given_device, **net_config}
        return EvolvableMLP(num_inputs, num_outputs, **options)


class _BuiltIn(EvolvableNetwork):
    @property
    def head_net(self) -> EvolvableMLP:
        return self.body.head

    def for_agent(self) -> tuple[nn.Module, dict[str, object]]:
        """What a built-in algorithm trains, and the hyperparameters that go with it."""
        return self.body, {}


def _without_activation(head: _Config) -> _Config:
    return head and {key: value for key, value in head.items() if key != "output_activation"}


def _choices(network: nn.Module, space: Space) -> int:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise UsageError(f"A {type(network).__name__} needs discrete actions, not {space}.")
    return int(spaces.flatdim(space))


class QNetwork(_BuiltIn):
    """[batch, actions]"""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        head_config: _Config = None,
        **settings: Unpack[_Settings],
    ) -> None:
        super().__init__(observation_space, action_space=action_space, **settings)
        self.num_actions = _choices(self, action_space)
        self._build(self.num_actions, _without_activation(head_config))

    def forward(self, obs: object) -> Tensor:
        return self.body(self._batch(obs))


class RainbowQNetwork(_BuiltIn):
    """Dueling and noisy, with a distribution of returns over the `support` for each action."""

    support: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        support: Tensor,
        num_atoms: int | None = None,
        noise_std: float = 0.5,
        *,
        head_config: _Config = None,
        **settings: Unpack[_Settings],
    ) -> None:
        super().__init__(observation_space, action_space=action_space, **settings)
        self.num_actions, self.num_atoms = _choices(self, action_space), len(support)
        if num_atoms not in (None, len(support)):
            raise UsageError(f"num_atoms is {num_atoms}, but the support has {len(support)}.")
        self.register_buffer("support", support.float().to(self.given_device))
        outputs, head = (1 + self.num_actions) * self.num_atoms, _without_activation(head_config)
        self._build(outputs, head, noisy=True, noise_std=noise_std)
        self.reset_noise()

    def reset_noise(self) -> None:
        """Draw the noise that the weights have in training mode."""
        self._noise = draw_weight_noise(generator(None), *weight_noise_shape([self.body]))

    def forward(self, obs: object, q: bool = True, log: bool = False) -> Tensor:
        """[batch, actions] values, or else [batch, actions, atoms] probabilities or their logs."""
        noise = self.support.new_tensor(self._noise) if self.training else None
        logits = logits_of(self.body, self._batch(obs), self.num_actions, noise)
        if log:
            return logits.log_softmax(-1)
        return logits.softmax(-1) @ self.support if q else logits.softmax(-1)

    def for_agent(self) -> tuple[nn.Module, dict[str, object]]:
        low, high = (float(f"{end:.6g}") for end in self.support[[0, -1]].tolist())
        return self.body, {"num_atoms": self.num_atoms, "v_min": low, "v_max": high}


class ContinuousQNetwork(_BuiltIn):
    """[batch, 1], from observations and actions."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        head_config: _Config = None,
        **settings: Unpack[_Settings],
    ) -> None:
        super().__init__(observation_space, action_space=action_space, **settings)
        self.num_actions = int(spaces.flatdim(action_space))
        self._build(1, _without_activation(head_config), self.num_actions)

    def forward(self, obs: object, actions: Tensor | np.ndarray) -> Tensor:
        given = torch.as_tensor(actions).to(self.head_net.output.weight)
        return self.body(self._batch(obs), given.reshape(-1, self.num_actions))


class ValueNetwork(_BuiltIn):
    """[batch, 1]"""

    def __init__(
        self,
        observation_space: Space,
        *,
        head_config: _Config = None,
        **settings: Unpack[_Settings],
    ) -> None:
        super().__init__(observation_space, **settings)
        self._build(1, head_config)

    @translated
    def forward(self, x: object) -> Tensor:
        return self.body(self._batch(x))


class DeterministicActor(_BuiltIn):
    """A Box's actions from -1 to 1, or a relaxed one-hot choice, unless `head_config` names
    another `output_activation`. A built-in algorithm bounds the actions in its own way.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        head_config: _Config = None,
        **settings: Unpack[_Settings],
    ) -> None:
        super().__init__(observation_space, action_space=action_space, **settings)
        usual = "GumbelSoftmax"
        if isinstance(action_space, spaces.Box):
            self.action_low, self.action_high = map(
                torch.tensor, (action_space.low, action_space.high)
            )
            usual = "Tanh"
        self.output_activation = str((head_config or {}).get("output_activation") or usual)
        self.activate_output = get_activation(self.output_activation)
        self._build(int(spaces.flatdim(action_space)), _without_activation(head_config))
        self.body.soften(0.1)

    def forward(self, obs: object) -> Tensor:
        return self.activate_output(self.body(self._batch(obs)))

    @staticmethod
    def rescale_action(
        action: Tensor, low: Tensor, high: Tensor, output_activation: str | None
    ) -> Tensor:
        """From the activation's range to the bounds. If either is unbounded, it stays as it is."""
        least = _OUTPUT_BOUNDS.get(str(output_activation))
        if least is None or not (high - low).isfinite().all():
            return action
        return (low + (high - low) * (action - least) / (1 - least)).to(low.dtype)


class StochasticActor(_BuiltIn):
    """PPO's distribution over any action space. Its actions lie within the space's bounds."""

    _last: DistributionInputs | None = None

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        head_config: _Config = None,
        action_std_init: float | None = None,
        squash_output: bool = False,
        **settings: Unpack[_Settings],
    ) -> None:
        super().__init__(observation_space, action_space=action_space, **settings)
        self.action_std_init, self.squash_output = action_std_init, squash_output
        self._distribution = distribution = Distribution(action_space, squash_output)
        first = torch.full((distribution.deviations,), action_std_init or 0.0)
        self.log_std = nn.Parameter(first.to(self.given_device)) if len(first) else None
        self._build(distribution.outputs, _without_activation(head_config))
        self.body.soften(0.1)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_last": None}  # it belongs to a graph

    def forward(
        self, obs: object, action_mask: Tensor | np.ndarray | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Actions, their log-probabilities, and the entropies."""
        return self.forward_head(self.extract_features(obs), action_mask)

    def forward_head(  # type: ignore[override]
        self, latent: Tensor, action_mask: Tensor | np.ndarray | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        distribution, output = self._distribution, self.head_net(latent)
        mask = output.new_ones(len(output), distribution.masks, dtype=torch.bool)
        if action_mask is not None:
            mask &= torch.as_tensor(action_mask, device=output.device).bool()
        self._last = inputs = DistributionInputs(output, mask, self.log_std)
        noise = output.new_tensor(distribution.noise(generator(None), len(output)))
        flat = distribution.sample(inputs, noise).detach()
        action = torch.as_tensor(distribution.to_env(flat.cpu().numpy()), device=output.device)
        return action, *distribution.score(inputs, flat)

    def action_log_prob(self, action: Tensor) -> Tensor:
        """Under the distribution of the last call."""
        return self._score(self._distribution.from_env(action.cpu()))[0]

    def action_entropy(self) -> Tensor:
        return self._score(np.zeros((1, self._distribution.width), np.float32))[1]

    def _score(self, flat: np.ndarray) -> tuple[Tensor, Tensor]:
        if (inputs := self._last) is None:
            raise UsageError("Call the actor on the observations first.")
        action = inputs.output.new_tensor(flat).expand(len(inputs.output), -1)
        return self._distribution.score(inputs, action)

    def scale_action(self, action: Tensor | np.ndarray) -> Tensor | np.ndarray:
        """Its actions are in the environment's bounds already."""
        return action

    def for_agent(self) -> tuple[nn.Module, dict[str, object]]:
        given = {"action_std_init": self.action_std_init, "squash_output": self.squash_output}
        return self.body, {k: v for k, v in given.items() if v is not None and v is not False}
