"""One network for observations that are dicts or tuples of images and vectors."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.envs.spaces import flatten, pick
from agilerl.errors import UsageError, integer, refuse_unknown
from agilerl.modules.block import MAX_WIDTH, Block, by_layer, generator
from agilerl.modules.cnn import EvolvableCNN
from agilerl.modules.conv import default_cnn
from agilerl.modules.layers import Dense
from agilerl.modules.mlp import EvolvableMLP
from agilerl.modules.padded import PaddedMLP, activate, affine, bucket, choice, part
from agilerl.modules.padded_cnn import PaddedCNN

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

    def __init__(
        self,
        observation_space: spaces.Space[Any] | Mapping[str, Any],
        num_outputs: int,
        *,
        latent_dim: int = 64,
        cnn_config: Mapping[str, Any] | None = None,
        mlp_config: Mapping[str, Any] | None = None,
        output_activation: str | None = None,
        init_dicts: list[dict[str, Any]] | None = None,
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
        plans = [default_cnn(shape) | cnn | {"input_shape": shape} for shape in images]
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
    def _parts(self) -> list[Any]:
        return [*self.parts]

    @property
    def init_dict(self) -> dict[str, Any]:
        return self._settings("latent_dim") | {
            "observation_space": {name: list(shape) for name, shape in self._shapes.items()},
            "init_dicts": [each.init_dict for each in self._parts],
        }

    def forward(self, x: Any) -> Tensor:
        """From dicts and tuples of batched tensors, nested as the space is, to [B, outputs]."""
        return self._finish(_features(self._shapes, self._parts, x))

    def _padding(self) -> "PaddedMultiInput | None":
        if type(self) is not EvolvableMultiInput:
            return None
        return PaddedMultiInput(
            {
                "leaves": [[name, list(shape)] for name, shape in self._shapes.items()],
                "parts": [each._padding().outline for each in self._parts],
                "features": self.output.weight.shape[1],
                "outputs": self.num_outputs,
                "output_activations": [self.output_activation],
            }
        )


class PaddedMultiInput:
    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline
        self._parts: dict[str, Any] = {
            f"parts.{i}": (PaddedCNN if "kernels" in own else PaddedMLP)(own)
            for i, own in enumerate(outline["parts"])
        }

    def merge(self, other: Self) -> Self | None:
        a, b = self.outline, other.outline
        if (a["leaves"], a["features"], len(a["parts"])) != (
            b["leaves"],
            b["features"],
            len(b["parts"]),
        ):
            return None
        parts = [own.merge(other._parts[name]) for name, own in self._parts.items()]
        if not all(parts):
            return None
        merged = {
            "parts": [each.outline for each in parts],
            "outputs": bucket(a["outputs"], b["outputs"]),
            "output_activations": sorted({*a["output_activations"], *b["output_activations"]}),
        }
        return type(self)(a | merged)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        outputs, features = self.outline["outputs"], self.outline["features"]
        shapes = {f"{n}.{k}": v for n, own in self._parts.items() for k, v in own.shapes().items()}
        return shapes | {"output.weight": (outputs, features), "output.bias": (outputs,)}

    def constants(self, member: EvolvableMultiInput) -> dict[str, Tensor]:
        return choice(self.outline, "output_activations", member.output_activation) | {
            f"{name}.{key}": value
            for name, own in self._parts.items()
            for key, value in own.constants(member.get_submodule(name)).items()
        }

    def __call__(self, tensors: Mapping[str, Tensor], x: Any) -> Tensor:
        parts = [partial(own, part(tensors, name)) for name, own in self._parts.items()]
        x = affine(part(tensors, "output"), _features(dict(self.outline["leaves"]), parts, x).mT)
        return activate(self.outline, "output_activations", x, tensors).mT


def _features(shapes: _Shapes, parts: list[Any], x: Any) -> Tensor:
    images, vectors = [], []
    for name, shape in shapes.items():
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
    encoded = [encode(leaf) for encode, leaf in zip(parts, inputs, strict=False)]
    return torch.cat(encoded + inputs[len(parts) :], 1)


def _shapes_of(space: Any) -> _Shapes:
    """Sorted by name, so that the order of a stored mapping does not matter."""
    stored = isinstance(space, Mapping) and all(isinstance(v, list | tuple) for v in space.values())
    shapes = {}
    for name, leaf in space.items() if stored else flatten(space).items():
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


def _config(
    name: str, given: Any, kind: Callable[..., Any], reads: str, present: bool
) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UsageError(f"{name} must be a mapping of settings, not {given!r}.")
    if not present:
        raise UsageError(f"{name} was given, but the observation has no {reads}.")
    refuse_unknown(
        f"{name} key", given, set(inspect.signature(kind).parameters) - _NOT_CONFIGURABLE
    )
    return dict(given)
