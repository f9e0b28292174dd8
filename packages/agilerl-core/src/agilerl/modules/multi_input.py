"""One network for observations that are dicts or tuples of images and vectors."""

import inspect
import json
import math
from collections.abc import Mapping

import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.envs.spaces import flatten, pick
from agilerl.errors import UsageError, integer, refuse_unknown
from agilerl.modules.base import Inputs, merge_sizes
from agilerl.modules.block import MAX_WIDTH, Block, by_layer
from agilerl.modules.cnn import EvolvableCNN, default_cnn
from agilerl.modules.init import generator
from agilerl.modules.layers import Dense
from agilerl.modules.mlp import EvolvableMLP
from agilerl.plugins.translation import translate, translated
from agilerl.protocols import State

__all__ = ["EvolvableMultiInput"]

_Shapes = dict[str, list[int]]
_NOT_CONFIGURABLE = {
    "input_shape",
    "num_inputs",
    "num_outputs",
    "noisy",
    "noise_std",
    "device",
    "seed",
}


class EvolvableMultiInput(Block):
    """Each image goes through a CNN of its own, and the vectors together through an optional MLP.

    Each of these `parts` gives `latent_dim` features, and has its own mutations. A Box with three
    axes is a channels-first image, and any other a vector. `init_dicts` describes the parts as
    mutations have left them; it is for `init_dict`.
    """

    padded_sizes = ("num_outputs",)

    @translated
    def __init__(
        self,
        observation_space: spaces.Space[object] | Mapping[str, object],
        num_outputs: int,
        *,
        latent_dim: int = 64,
        cnn_config: Mapping[str, object] | None = None,
        mlp_config: Mapping[str, object] | None = None,
        output_activation: str | None = None,
        init_dicts: list[State] | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        self._shapes = _shapes_of(observation_space)
        self.latent_dim = integer("latent_dim", latent_dim, high=MAX_WIDTH)
        images = [shape for shape in self._shapes.values() if len(shape) == 3]
        numbers = sum(math.prod(shape) for shape in self._shapes.values() if len(shape) != 3)
        cnn = _config("cnn_config", cnn_config, EvolvableCNN, "image", bool(images))
        mlp = _config("mlp_config", mlp_config, EvolvableMLP, "vector", bool(numbers))
        plans: list[State] = [default_cnn(shape) | cnn | {"input_shape": shape} for shape in images]
        if mlp_config is not None or len(init_dicts or ()) > len(images):
            plans.append({"hidden_size": [64], **mlp, "num_inputs": numbers})
            numbers = 0
        if init_dicts is not None and (cnn_config, mlp_config) != (None, None):
            raise UsageError("Pass init_dicts, or cnn_config and mlp_config, not both.")

        rng = generator(seed)
        self.parts = nn.ModuleList()
        for i, plan in enumerate(by_layer("init_dicts", init_dicts, plans)):
            kind = EvolvableCNN if i < len(images) else EvolvableMLP
            plan = {"output_activation": plan.get("activation", "ReLU"), **plan}
            plan |= {"num_outputs": self.latent_dim, "seed": int(rng.integers(2**31))}
            self.parts.append(kind(**plan))
        features = len(self.parts) * self.latent_dim + numbers
        self.output = Dense(features, integer("num_outputs", num_outputs), rng)
        self.to(device)

    @property
    def _parts(self) -> list[EvolvableCNN | EvolvableMLP]:
        return [*self.parts]

    @property
    def observation_space(self) -> _Shapes:
        return {name: list(shape) for name, shape in self._shapes.items()}

    @property
    def init_dict(self) -> State:
        settings = self.attributes("num_outputs output_activation latent_dim observation_space")
        return settings | {"init_dicts": [part.init_dict for part in self._parts]}

    def template_args(self) -> State:
        settings = self.attributes("num_outputs latent_dim observation_space")
        return settings | {"init_dicts": [part.template_args() for part in self._parts]}

    def merge_template_args(self, a: State, b: State) -> State | None:
        if a["observation_space"] != b["observation_space"]:
            return None
        if not len(self.parts) == len(a["init_dicts"]) == len(b["init_dicts"]):
            return None
        pairs = zip(self._parts, a["init_dicts"], b["init_dicts"], strict=True)
        parts = {"init_dicts": [part.merge_template_args(*pair) for part, *pair in pairs]}
        if None in parts["init_dicts"]:
            return None
        return merge_sizes(a | parts, b | parts, self.padded_sizes)

    def forward(self, x: Inputs) -> Tensor:
        """From dicts and tuples of batched tensors, nested as the space is, to [B, outputs]."""
        images, vectors = [], []
        for name, shape in self._shapes.items():
            try:
                leaf = pick(x, name)
            except (LookupError, TypeError):
                raise UsageError(f"The observation has no entry {name}.") from None
            if len(shape) == 3:
                images.append(leaf)
            elif not leaf.ndim or math.prod(leaf.shape[1:]) != math.prod(shape):
                raise UsageError(f"{name} must be a batch of {shape}, not {list(leaf.shape)}.")
            else:
                vectors.append(leaf.reshape(leaf.shape[0], math.prod(shape)))
        inputs = [*images, torch.cat(vectors, 1)] if vectors else images
        encoded = [part(leaf) for part, leaf in zip(self._parts, inputs, strict=False)]
        return self.activate_output(self.output(torch.cat(encoded + inputs[len(encoded) :], 1)))


def _shapes_of(space: object) -> _Shapes:
    """Sorted by name, so that the order of a stored mapping does not matter."""
    stored = isinstance(space, Mapping) and all(isinstance(v, list | tuple) for v in space.values())
    shapes = {}
    leaves = space if stored and isinstance(space, Mapping) else flatten(space)
    for name, leaf in leaves.items():
        if not stored and not isinstance(leaf, spaces.Box):
            raise UsageError(
                f"observation_space{name} must be a Box, not {leaf!r}. Encode it as one first."
            )
        path = name if name[:1] in "[" else json.dumps([name])
        sizes = leaf if stored else leaf.shape
        shapes[path] = [integer(f"The shape of observation_space{path}", size) for size in sizes]
    if not shapes:
        raise UsageError("observation_space is empty.")
    return dict(sorted(shapes.items()))


def _config(name: str, given: object, kind: type, reads: str, present: bool) -> State:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UsageError(f"{name} must be a mapping of settings, not {given!r}.")
    if not present:
        raise UsageError(f"{name} was given, but the observation has no {reads}.")
    given = translate(kind, "__init__", given)
    refuse_unknown(
        f"{name} key", given, set(inspect.signature(kind).parameters) - _NOT_CONFIGURABLE
    )
    return dict(given)
