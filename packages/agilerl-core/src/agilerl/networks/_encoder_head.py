"""An encoder and a head, joined by a latent layer whose width evolves too."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from agilerl._errors import UsageError, integer, refuse_unbuilt, refuse_unknown
from agilerl.modules import _layers
from agilerl.modules._padded import PaddedMLP
from agilerl.modules.base import EvolvableModule, mutation
from agilerl.modules.mlp import _MAX_WIDTH, EvolvableMLP, _torch_seed

_NOT_CONFIGURABLE = {"num_inputs", "num_outputs", "residual", "norm_eps", "device", "seed"}
_BLOCK_KEYS = set(inspect.signature(EvolvableMLP).parameters) - _NOT_CONFIGURABLE
_UNBUILT_KEYS = ["simba", "recurrent", "encoder_cls"]
_KEYS = ["latent_dim", "min_latent_dim", "max_latent_dim", "encoder_config", "head_config"]

# Inputs, 64, 64, outputs. The default bounds keep every descendant within one compiled shape.
_DEFAULT_WIDTH = 64
_DEFAULT_ENCODER: dict[str, Any] = {"hidden_size": []}
_DEFAULT_HEAD = {
    "hidden_size": [_DEFAULT_WIDTH],
    "layer_norm": True,
    "min_mlp_nodes": 48,
    "max_mlp_nodes": _DEFAULT_WIDTH,
    "max_hidden_layers": 2,
}


class EncoderHead(EvolvableModule):
    def __init__(
        self,
        encoder: Mapping[str, Any],
        head: Mapping[str, Any],
        min_latent_dim: int,
        max_latent_dim: int,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.encoder = EvolvableMLP(**encoder, seed=2 * seed)
        self.head = EvolvableMLP(**head, seed=2 * seed + 1)
        self.min_latent_dim = integer("min_latent_dim", min_latent_dim, high=_MAX_WIDTH)
        self.max_latent_dim = integer("max_latent_dim", max_latent_dim, high=_MAX_WIDTH)
        if self.min_latent_dim > self.max_latent_dim:
            raise UsageError(
                f"min_latent_dim ({min_latent_dim}) is above max_latent_dim ({max_latent_dim})."
            )

    @classmethod
    def from_config(
        cls, inputs: int, outputs: int, net_config: Mapping[str, Any] | None, seed: int
    ) -> Self:
        config = _section("net_config", net_config, _KEYS + _UNBUILT_KEYS)
        refuse_unbuilt(**{key: config.get(key) for key in _UNBUILT_KEYS})
        latent = integer("latent_dim", config.get("latent_dim", _DEFAULT_WIDTH), high=_MAX_WIDTH)
        blocks = []
        for key, default in (("encoder_config", _DEFAULT_ENCODER), ("head_config", _DEFAULT_HEAD)):
            block = _section(key, config.get(key), _BLOCK_KEYS)
            blocks.append(block if "hidden_size" in block else default | block)
        encoder, head = blocks
        encoder.setdefault("output_activation", encoder.get("activation", "ReLU"))
        low, high = (8, 512) if "latent_dim" in config else (48, _DEFAULT_WIDTH)
        return cls(
            {"num_inputs": inputs, "num_outputs": latent, **encoder},
            {"num_inputs": latent, "num_outputs": outputs, **head},
            config.get("min_latent_dim", low),
            config.get("max_latent_dim", high),
            seed,
        )

    @property
    def latent_dim(self) -> int:
        return self.encoder.num_outputs

    @property
    def init_dict(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder.init_dict,
            "head": self.head.init_dict,
            "min_latent_dim": self.min_latent_dim,
            "max_latent_dim": self.max_latent_dim,
        }

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))

    @mutation("node")
    def add_latent_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> dict[str, Any] | None:
        seed = _torch_seed() if seed is None else seed
        count = self._count(numb_new_nodes, self.max_latent_dim - self.latent_dim, seed)
        if count <= 0:
            return None
        self.encoder.output.add_outputs(count, np.random.default_rng([seed, 1]))
        self.head._layers[0].add_inputs(count)
        return {"numb_new_nodes": count, "seed": seed}

    @mutation("node")
    def remove_latent_node(
        self,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> dict[str, Any] | None:
        seed = _torch_seed() if seed is None else seed
        wanted = len(units) if units else numb_new_nodes
        count = self._count(wanted, self.latent_dim - self.min_latent_dim, seed)
        if count <= 0:
            return None
        writer, reader = self.encoder.output, self.head._layers[0]
        units = units or _layers.weakest(
            writer.output_strength() * reader.weight.norm(dim=0), count
        )
        kept = _layers.others(self.latent_dim, units[:count], writer.weight.device)
        writer.keep_outputs(kept)
        reader.keep_inputs(kept)
        return {"units": units[:count], "seed": seed}

    def _count(self, wanted: int | None, room: int, seed: int) -> int:
        if wanted is None:
            wanted = _layers.draw_count(self.latent_dim, np.random.default_rng(seed))
        return min(integer("numb_new_nodes", wanted), room)

    def _padding(self) -> "PaddedEncoderHead":
        parts = {"encoder": self.encoder, "head": self.head}
        return PaddedEncoderHead({k: PaddedMLP.around(mlp).outline for k, mlp in parts.items()})


class PaddedEncoderHead:
    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline
        self._parts = {name: PaddedMLP(outline[name]) for name in ("encoder", "head")}

    def merge(self, other: Self) -> Self | None:
        merged = {name: part.merge(other._parts[name]) for name, part in self._parts.items()}
        outlines = {name: part.outline for name, part in merged.items() if part}
        return type(self)(outlines) if len(outlines) == len(merged) else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{name}.{key}": shape
            for name, part in self._parts.items()
            for key, shape in part.shapes().items()
        }

    def constants(self, member: EncoderHead) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": value
            for name, part in self._parts.items()
            for key, value in part.constants(getattr(member, name)).items()
        }

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        for name, part in self._parts.items():
            own = {k.removeprefix(f"{name}."): v for k, v in tensors.items() if k.startswith(name)}
            x = part(own, x)
        return x


def _section(name: str, given: Any, keys: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{name} must be a mapping of settings, not {given!r}.")
    refuse_unknown(f"{name} key", given or {}, keys)
    return dict(given or {})
