"""DeepSpeed's ZeRO: it sums and clips gradients, takes Adam's step, and divides the model.

An engine owns one set of weights of one size, but members come and go and change their rank. So
there is an engine for each size, and each step copies a member's weights and moments in and out.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import parameters_to_vector
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from agilerl.plugin_api import Ranks, UsageError, import_extra
from agilerl.protocols import State
from agilerl_llm.model.backbone import Shards, replaced_forward
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.networks import ADAM, TrainableModule

if TYPE_CHECKING:
    from accelerate import Accelerator
    from deepspeed import DeepSpeedEngine

_MOMENTS = ("exp_avg", "exp_avg_sq")


@functools.cache
def zero_of(accelerator: "Accelerator | None") -> "Zero | None":
    if accelerator is None or accelerator.distributed_type.value != "DEEPSPEED":
        return None
    zero = Zero(accelerator)
    return zero if zero.stage else None


class Zero:
    def __init__(self, accelerator: "Accelerator") -> None:
        self._library = import_extra("deepspeed", "DeepSpeed", "deepspeed")
        self._plugin, self._device = accelerator.state.deepspeed_plugin, accelerator.device
        if not torch.distributed.is_initialized():
            raise UsageError("DeepSpeed needs a launcher. Start this with `accelerate launch`.")
        given, self._ranks = self._plugin.deepspeed_config, Ranks(accelerator)
        unused = [key for key in ("optimizer", "scheduler") if key in given]
        unused += ["gradient_clipping"] * (given.get("gradient_clipping", "auto") != "auto")
        if unused:
            warnings.warn(
                f"DeepSpeed's {' and '.join(unused)} is not used. Each member has Adam, with its "
                "own lr, schedule_steps and max_grad_norm.",
                stacklevel=2,
            )
        zero = {k: v for k, v in given.get("zero_optimization", {}).items() if v != "auto"}
        if any(
            zero.get(k, {}).get("device") == "nvme" for k in ("offload_param", "offload_optimizer")
        ):
            raise UsageError("DeepSpeed can offload to the cpu here, but not to nvme.")
        self.stage: int = zero.get("stage", 0)
        self._config: State = {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "zero_force_ds_cpu_optimizer": False,
            "steps_per_print": 2**62,
        }
        self._engines: dict[int, tuple[DeepSpeedEngine, torch.optim.Adam]] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Keeps transformers from dividing a model in a way of its own, as under stage 3 it does
        whatever Accelerate's `zero3_init_flag` says.
        """
        unset_hf_deepspeed_config()
        try:
            yield
        finally:
            self._plugin.set_deepspeed_weakref()

    def shard(self, model: nn.Module, layers: Iterable[nn.Module]) -> "_Shards":
        return _Shards(layers, self._library.zero, self._config, self._device)

    def step(self, network: TrainableModule, lr: float, max_norm: float) -> float:
        """As `network.step` would, on the sum of every process's gradient."""
        tools, parameters = self._library.utils, list(network.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        spare = -sum(sizes) % (2 * self._ranks.count)  # DeepSpeed's setters need equal parts

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return pad(parameters_to_vector(parts).detach(), (0, spare)).to(self._device)

        def divided(vector: Tensor) -> Iterator[Tensor]:
            parts = vector[: sum(sizes)].split(sizes)
            return (part.view_as(p).clone() for part, p in zip(parts, parameters, strict=True))

        gradient = joined(network.gradients())
        engine, adam = self._engine(len(gradient))
        slot = engine.module.weight
        network.count_step()
        tools.safe_set_full_fp32_param(slot, joined(parameters))
        for name, parts in zip(_MOMENTS, zip(*network.moments, strict=True), strict=True):
            tools.safe_set_full_optimizer_state(slot, joined(parts), name)
        for state in adam.state.values():
            state["step"].fill_(network.adam_steps - 1)
        adam.param_groups[0]["lr"], engine.optimizer.clip_grad = lr, max_norm
        engine.backward(engine(gradient * self._ranks.count))  # the engine takes the mean
        engine.step()
        weights = divided(tools.safe_get_full_fp32_param(slot))
        for parameter, new in zip(parameters, weights, strict=True):
            parameter.detach().copy_(new)
        moments = (tools.safe_get_full_optimizer_state(slot, name).cpu() for name in _MOMENTS)
        network.moments = list(zip(*map(divided, moments), strict=True))
        network.zero_grad()
        return float(engine.get_global_grad_norm())

    def _engine(self, size: int) -> tuple["DeepSpeedEngine", torch.optim.Adam]:
        if size not in self._engines:
            slot = _Slot(size, self._device)
            adam = torch.optim.Adam(slot.parameters(), betas=ADAM.betas, eps=ADAM.eps)
            zero = self._config["zero_optimization"] | {"offload_param": None}
            # By default it sets aside 500 million numbers for each of these.
            zero |= {"reduce_bucket_size": size, "allgather_bucket_size": size}
            config = self._config | {"zero_optimization": zero}
            engine = self._library.initialize(model=slot, optimizer=adam, config=config)[0]
            engine.backward(engine(torch.zeros(size, device=self._device)))
            engine.step()  # which makes the moments
            self._engines[size] = engine, adam
        return self._engines[size]


class _Slot(nn.Module):
    """Its output's gradient is its input."""

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, device=device))

    def forward(self, gradient: Tensor) -> Tensor:
        return self.weight @ gradient


class _Shards(Shards):
    """The layers keep only the shapes of their weights, which is all that LoRA needs of them."""

    def __init__(
        self, layers: Iterable[nn.Module], zero: ModuleType, config: State, device: torch.device
    ) -> None:
        self._zero = zero
        self._parts: dict[nn.Module, dict[str, nn.Parameter]] = {}
        """Of the layers that are not whole at present."""
        offload = config["zero_optimization"].get("offload_param", {}).get("device")
        for layer in layers:
            parts = self._parts[layer] = dict(layer.named_parameters(remove_duplicate=False))
            for name, part in parts.items():
                _put(layer, name, torch.zeros((), dtype=part.dtype, device=device).expand_as(part))
            holder = nn.ParameterList(parts.values())
            zero.Init(
                holder, config_dict_or_path=config, remote_device=offload, dtype=holder[0].dtype
            )
        if not self._parts:
            raise UsageError("ZeRO stage 3 finds no layers to divide in this model. Use stage 2.")
        self._layers = list(self._parts)

    @contextlib.contextmanager
    def using(self, lora: Lora | None) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for layer in self._layers:
                gathering = functools.partial(self._run, layer, layer.forward)
                undo.enter_context(replaced_forward(layer, gathering))
            yield

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        return self._gathered(self._layers)

    def _run(
        self, layer: nn.Module, forward: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        with self._gathered([layer]):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _gathered(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for layer in filter(self._parts.__contains__, layers):
                parts = self._parts.pop(layer)
                undo.callback(self._parts.__setitem__, layer, parts)
                with self._zero.GatheredParameters(list(parts.values())):
                    for name, part in parts.items():
                        undo.callback(_put, layer, name, layer.get_parameter(name))
                        _put(layer, name, part.data)
            yield


def _put(layer: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(layer.get_submodule(owner), attribute, nn.Parameter(value, False))
