"""A member's change to the model as a plain value, applied to the layers or merged into them."""

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from agilerl.plugin_api import UsageError, widest_float
from agilerl.protocols import State

LINEAR = (nn.Linear, Conv1D)


def init_down(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform, as peft initialises LoRA's A matrix."""
    bound = shape[-1] ** -0.5
    return torch.empty(*shape).uniform_(-bound, bound, generator=generator)


def layer_shape(layer: nn.Linear | Conv1D) -> tuple[int, int]:
    """Inputs and outputs."""
    return (
        tuple(layer.weight.shape)
        if isinstance(layer, Conv1D)
        else (layer.in_features, layer.out_features)
    )


@dataclass(frozen=True, eq=False)
class Lora:
    """A layer's weight gains `scaling * up @ down`. Layers of one shape are stacked in a group.

    Full fine-tuning is the case with no such layer, in which every parameter is `replaced`.
    """

    groups: Sequence[Sequence[str]]
    down: Sequence[Tensor]  # [layers, rank, inputs] for each group
    up: Sequence[Tensor]  # [layers, outputs, rank]
    scaling: float
    magnitudes: Sequence[Tensor] = ()  # [layers, outputs]
    """DoRA's: the length that each output's changed weights are scaled to."""
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """Parameters that are trained whole, by name. Under FSDP, this process's rows of each."""

    @classmethod
    def stack(cls, layers: dict[str, tuple[Tensor, Tensor]], scaling: float) -> Self:
        groups: dict[tuple[torch.Size, torch.Size], list[str]] = {}
        for name, (down, up) in layers.items():
            groups.setdefault((down.shape, up.shape), []).append(name)
        downs, ups = (
            [
                torch.stack([layers[n][i].detach().float() for n in names])
                for names in groups.values()
            ]
            for i in (0, 1)
        )
        return cls(list(groups.values()), downs, ups, scaling)

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        parts = state["down"], state["up"], state["scaling"]
        stored = cls(
            state["groups"], *parts, state.get("magnitudes", ()), state.get("replaced", {})
        )
        return stored.map(lambda tensor: tensor.to(device))

    def state(self) -> State:
        more = {"magnitudes": list(self.magnitudes), "replaced": dict(self.replaced)}
        return {
            "groups": [list(names) for names in self.groups],
            "down": list(self.down),
            "up": list(self.up),
            "scaling": self.scaling,
            **{name: part for name, part in more.items() if part},
        }

    @property
    def rank(self) -> int:
        return self.down[0].shape[1] if self.down else 0

    @property
    def is_full(self) -> bool:
        return not self.groups

    @property
    def is_plain(self) -> bool:
        """Whether it is low-rank matrices and nothing else."""
        return not (self.magnitudes or self.replaced)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.down, *self.up, *self.magnitudes, *self.replaced.values()]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        down, up, magnitudes = ([*map(change, p)] for p in (self.down, self.up, self.magnitudes))
        replaced = {name: change(tensor) for name, tensor in self.replaced.items()}
        return replace(self, down=down, up=up, magnitudes=magnitudes, replaced=replaced)

    def with_magnitudes(self, by_layer: Mapping[str, Tensor]) -> Self:
        groups = ([by_layer[name].detach().float() for name in names] for names in self.groups)
        return replace(self, magnitudes=list(map(torch.stack, groups)))

    def magnitudes_by_layer(self) -> dict[str, Tensor]:
        groups = zip(self.groups, self.magnitudes, strict=False)
        return {
            name: row
            for names, rows in groups
            for name, row in zip(names, rows.unbind(), strict=True)
        }

    def layers(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor, Tensor]]:
        for names, down, up in zip(self.groups, self.down, self.up, strict=True):
            yield from zip(names, down.to(dtype).unbind(), up.to(dtype).unbind(), strict=True)

    def frozen(self) -> Self:
        """A copy. Nothing ever writes to one, so members and their states may share it."""
        return self.map(lambda tensor: tensor.detach().clone())

    def equals(self, other: "Lora | None") -> bool:
        """Whether it is known to be the same. None is the bare model."""
        if other is None:
            return self.is_plain and not any(up.any() for up in self.up)
        if self.is_full:  # a process may hold only a part, and all must come to one answer
            return False
        pairs = zip(self.tensors, other.tensors, strict=True)
        return self.scaling == other.scaling and all(torch.equal(*pair) for pair in pairs)

    def signature(self) -> list[float]:
        """A few numbers that any step of training changes."""
        has_doubles = widest_float(self.tensors[0].device) == torch.float64
        parts = (part.detach() if has_doubles else part.detach().cpu() for part in self.tensors)
        return [float(part.sum(dtype=torch.float64)) for part in parts]

    @functools.cached_property
    def checksum(self) -> int:
        """Of the weights when it is first asked for."""
        total = zlib.crc32(repr(self.scaling).encode())
        for tensor in self.tensors:
            total = zlib.crc32(tensor.detach().cpu().contiguous().numpy().data, total)
        return total


def adapted(
    layer: nn.Module,
    forward: Callable[[Tensor], Tensor],
    down: Tensor,
    up: Tensor,
    scaling: float,
    dropout: tuple[float, int] | None,
    stretch: Tensor | None,
    given: Tensor,
) -> Tensor:
    """A layer's `forward`, once all but `given` is bound. `dropout` is a chance and a seed.
    `stretch` is what DoRA adds to the factor of 1 on each output.
    """
    x = given.flatten(0, -2)
    output = forward(x)
    if dropout:  # seeded anew, so that a checkpointed layer draws the same mask the second time
        generator = torch.Generator(x.device).manual_seed(dropout[1])
        kept = torch.empty_like(x).bernoulli_(1 - dropout[0], generator=generator)
        x = x * kept / (1 - dropout[0])
    hidden = nn.functional.linear(x, down)
    add = (
        Tensor.addmm_ if type(layer) is nn.Linear else Tensor.addmm
    )  # others may keep their output
    output = add(output, hidden, up.T, alpha=scaling)
    if stretch is not None:
        whole = torch.addmm(forward(x), hidden, up.T, alpha=scaling) if dropout else output
        output = output.addcmul(stretch, _without_bias(layer, whole))
    return output.unflatten(0, given.shape[:-1])


def _without_bias(layer: nn.Module, output: Tensor) -> Tensor:
    return output - layer.bias if isinstance(layer.bias, Tensor) else output


def weight_of(layer: nn.Module) -> Tensor:
    """[outputs, inputs] in float32. For a quantised layer, the values that it stands for."""
    weight = cast(Tensor, layer.weight)
    if type(weight).__module__.startswith("bitsandbytes"):
        weight = dequantize_bnb_weight(weight, getattr(layer, "state", None))
    elif not weight.is_floating_point():
        raise UsageError("DoRA needs the weights' values, which this quantisation does not give.")
    weight = weight.detach().float()
    return weight.T if isinstance(layer, Conv1D) else weight


@torch.no_grad()
def changed_lengths(
    layer: nn.Module, squares: Tensor, down: Tensor, up: Tensor, scaling: float
) -> Tensor:
    """Of the rows of W + scaling * up @ down, without forming it. `squares` are those of W's."""
    projected = _without_bias(layer, layer(down).float())  # [rank, outputs]
    up, down = scaling * up.float(), down.float()
    return (
        (squares + ((2 * projected.T + up @ (down @ down.T)) * up).sum(1)).clamp(min=1e-12).sqrt()
    )


@torch.no_grad()
def merge_lora(model: PreTrainedModel, lora: Lora) -> PreTrainedModel:
    """Give `model` new weights. Its old ones are not written to.

    Quantised ones become the values that they stood for, which is what the adapter was added to.
    """
    if getattr(model, "is_quantized", False):
        try:
            model = model.dequantize(model.dtype)
        except NotImplementedError:
            raise UsageError(
                "The model is quantised in a way that transformers cannot undo, so the adapter "
                "cannot be merged into it. Use the saved agent's adapter/ on that model."
            ) from None
    generator = torch.Generator(model.device).manual_seed(0)
    magnitudes = lora.magnitudes_by_layer()
    for name, down, up in lora.layers():
        layer = model.get_submodule(name)
        weight = weight_of(layer) + lora.scaling * up @ down
        if magnitudes:
            weight *= (magnitudes[name] / weight.norm(dim=1))[:, None]
        weight = _rounded(
            weight.T if isinstance(layer, Conv1D) else weight, layer.weight.dtype, generator
        )
        layer.weight = nn.Parameter(weight.contiguous(), False)
    for module, attribute, tensor in replacements(model, lora, lambda t: nn.Parameter(t, False)):
        setattr(module, attribute, tensor)
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    return model


def replacements(
    model: nn.Module, lora: Lora, wrap: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> list[tuple[nn.Module, str, Tensor]]:
    """Each module and attribute that gets a whole parameter, and that in the model's own type.

    Tied parameters stay tied in full fine-tuning. `modules_to_save` parts them, as it does in peft.
    """
    if not lora.replaced:
        return []
    found, first = [], dict[int, Tensor]()
    for name, original in model.named_parameters(remove_duplicate=False):
        if name in lora.replaced:
            first[id(original)] = wrap(lora.replaced[name].to(original.dtype))
        elif not lora.is_full:
            continue
        owner, _, attribute = name.rpartition(".")
        found.append((model.get_submodule(owner), attribute, first[id(original)]))
    return found


def _rounded(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastically. In half precision, the nearest value to a slightly changed weight is the old
    one, so rounding to it would take out what was learned.
    """
    if exact.dtype == dtype:
        return exact
    nearest = exact.to(dtype)
    error = exact - nearest
    beyond = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = error / (beyond.float() - nearest.float())
    drawn = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(drawn < chance, beyond, nearest)
