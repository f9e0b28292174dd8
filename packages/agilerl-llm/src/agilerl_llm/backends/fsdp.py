"""FSDP2: each process holds some rows of every parameter, and a layer is whole only while it runs.

FSDP owns one set of weights, but members come and go. So in full fine-tuning a member keeps its
own rows, which are copied in before its passes, and takes its gradient's rows out afterwards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from agilerl.plugin_api import Shard, UsageError
from agilerl.protocols import State
from agilerl_llm.model.backbone import Shards
from agilerl_llm.model.lora import Lora


@dataclass(frozen=True)
class FSDPSharder:
    device: torch.device
    trains_model: bool

    def __call__(self, model: PreTrainedModel, layers: Iterable[nn.Module]) -> "FSDPShards":
        return FSDPShards(model, layers, self.device, self.trains_model)


class _Root(nn.Module):
    """Owns what lies outside the layers. Calling it makes that whole for the passes that follow,
    in which the model's body and its head run apart.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> None:
        return None


class FSDPShards(Shards):
    def __init__(
        self,
        model: PreTrainedModel,
        layers: Iterable[nn.Module],
        device: torch.device,
        trains: bool,
    ) -> None:
        self._device, self._count = device, distributed.get_world_size()
        mesh = init_device_mesh(device.type, (self._count,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy)
        model.requires_grad_(trains)
        self._layers: list[nn.Module] = []
        for layer in layers:
            shard(layer, reshard_after_forward=True)
            self._layers.append(layer)
        if not self._layers:
            raise UsageError("FSDP finds no layers to divide in this model.")
        inside = set(model.get_decoder().modules())  # not a vision tower's
        self._first = next(layer for layer in self._layers if layer in inside)
        self._root = _Root(model)
        self._reshard = shard(self._root, reshard_after_forward=False).reshard
        self._slots = dict(model.named_parameters()) if trains else {}
        self.base = {name: _local(p.detach()).clone() for name, p in self._slots.items()}

    @contextlib.contextmanager
    def using(self, lora: Lora | None) -> Iterator[None]:
        own = lora.replaced if lora and lora.replaced else self.base
        with torch.no_grad():
            for name, slot in self._slots.items():
                _local(slot).copy_(own[name])
        self._root()
        try:
            yield
            for name, slot in self._slots.items():
                if slot.grad is not None:  # FSDP has taken the mean over the processes
                    gradient, before = self._count * _local(slot.grad).float(), own[name].grad
                    own[name].grad = gradient if before is None else before.add_(gradient)
        finally:
            self._reshard()
            for slot in self._slots.values():
                slot.grad = None

    @contextlib.contextmanager
    def out_of_step(self, idle: Callable[[], object]) -> Iterator[None]:
        """Every pass is announced, and a process that has finished joins in until all have."""

        def anyone_runs(this_one: bool) -> bool:
            count = torch.tensor(int(this_one), device=self._device)
            distributed.all_reduce(count)
            return bool(count)

        def announce(layer: nn.Module, arguments: object) -> None:
            anyone_runs(True)

        with self._first.register_forward_pre_hook(announce, prepend=True):
            yield
        while anyone_runs(False):
            idle()

    def as_shards(self, state: State) -> State:
        """A language agent's state, with its local tensors marked as parts of whole ones."""
        return _map_replaced(state, lambda name, local: Shard(local, len(self._slots[name])))

    def own_rows(self, state: State) -> State:
        """The reverse, also from a state that has whole tensors."""

        def take(name: str, given: Tensor | Shard) -> Tensor:
            if isinstance(given, Shard):
                return given.local
            rows = -(-len(given) // self._count)
            return given[distributed.get_rank() * rows :][:rows].to(self._device, copy=True)

        return _map_replaced(state, take)


def _local(tensor: Tensor) -> Tensor:
    return cast(DTensor, tensor).to_local()


def _map_replaced(state: State, change: Callable[..., object]) -> State:
    """Of the adapter, its moments, its start and its reference."""

    def of_lora(lora: State | None) -> State | None:
        if not lora:
            return lora
        return lora | {"replaced": {k: change(k, v) for k, v in lora["replaced"].items()}}

    adapter = state["adapter"]
    by_name = zip(adapter["lora"]["replaced"], adapter["moments"], strict=False)
    moments = [[change(name, moment) for moment in pair] for name, pair in by_name]
    return state | {
        "adapter": adapter | {"lora": of_lora(adapter["lora"]), "moments": moments},
        **{name: of_lora(state[name]) for name in ("start", "reference")},
    }
