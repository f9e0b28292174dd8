"""An ordinary sequential MLP or CNN, made evolvable."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.errors import UsageError
from agilerl.modules.base import Keywords, merge_sizes, mutation
from agilerl.modules.block import MAX_DEPTH, MAX_WIDTH, bounds
from agilerl.modules.init import generator, uniform
from agilerl.modules.layers import ACTIVATIONS, Dense, activation_name
from agilerl.modules.mlp import EvolvableMLP
from agilerl.modules.sequential import SequentialBlock, at_equal_depth
from agilerl.modules.steps import POINTWISE, UNITWISE, Step, build, describe, read
from agilerl.plugins.translation import translated
from agilerl.protocols import State


class _Layer(Dense):
    """A Conv2d, or a Linear with any LayerNorm straight after it. Then the steps to the next."""

    def __init__(self, step: Step, rng: np.random.Generator) -> None:
        self.is_conv = step["type"] == "Conv2d"
        sizes = ("in_channels", "out_channels") if self.is_conv else ("in_features", "out_features")
        inputs, outputs = (step[key] for key in sizes)
        eps, residual = step.get("eps"), step.get("residual", False)
        super().__init__(inputs, outputs, rng, eps, residual, kernel=step.get("kernel_size", ()))
        self._sizes, self._step = sizes, copy.deepcopy(step)
        self.after = nn.Sequential()

    def steps(self) -> list[Step]:
        sizes = dict(zip(self._sizes, self.weight.shape[1::-1], strict=True))
        eps = {} if self.eps is None else {"eps": self.eps}
        return [copy.deepcopy(self._step) | sizes | eps, *map(describe, self.after)]

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        if self.is_conv:
            geometry = [self._step[key] for key in ("stride", "padding", "dilation")]
            return self.after(functional.conv2d(x, self.weight, self.bias, *geometry))
        y = self.after(super().forward(x))
        return y if self.gate is None else x + self.gate * y

    def activation(self) -> str | None:
        """The name of what follows, if an EvolvableMLP could say it with one."""
        first, *rest = [*map(describe, self.after)] or [{"type": "Identity"}]
        usual = first["type"] in ACTIVATIONS and first == describe(build({"type": first["type"]}))
        return first["type"] if usual and not rest else None


class MakeEvolvable(SequentialBlock):
    """A copy of `network` that can mutate, with the same weights and outputs.

    `input_tensor` is an example input. The copy is checked on it, and on noise drawn from `seed`.
    The bounds limit mutations. `layers` and `input_shape` replace the network in `init_dict`.
    """

    output: _Layer

    @translated
    def __init__(
        self,
        network: nn.Module | None = None,
        input_tensor: Tensor | None = None,
        *,
        min_hidden_layers: int = 1,
        max_hidden_layers: int = 6,
        min_mlp_nodes: int = 16,
        max_mlp_nodes: int = 512,
        min_channel_size: int = 8,
        max_channel_size: int = 256,
        init_layers: bool = False,
        output_vanish: bool = False,
        layers: Sequence[Step] | None = None,
        input_shape: Sequence[int] = (),
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(None)
        self.min_hidden_layers, self.max_hidden_layers = bounds(
            "hidden_layers", min_hidden_layers, max_hidden_layers, 0, MAX_DEPTH
        )
        self.min_mlp_nodes, self.max_mlp_nodes = bounds(
            "mlp_nodes", min_mlp_nodes, max_mlp_nodes, 1, MAX_WIDTH
        )
        self.min_channel_size, self.max_channel_size = bounds(
            "channel_size", min_channel_size, max_channel_size, 1, MAX_WIDTH
        )
        if layers is not None and network is None and input_tensor is None:
            self._assemble(layers, input_shape, generator(seed))
        elif layers is None and isinstance(network, nn.Module) and isinstance(input_tensor, Tensor):
            with torch.no_grad(), torch.random.fork_rng(devices=[]):  # dropout draws
                self._convert(copy.deepcopy(network).cpu().float(), input_tensor, generator(seed))
            self.train(network.training)
        else:
            raise UsageError("MakeEvolvable takes a torch module and a tensor that it accepts.")
        if init_layers or output_vanish:
            self.initialise(generator(seed), init_layers, output_vanish)
        self.to(device)

    def _assemble(
        self, steps: Sequence[Step], input_shape: Sequence[int], rng: np.random.Generator
    ) -> list[nn.Module]:
        """Returns the module that each step became."""
        self.input_shape, self.before = list(input_shape), nn.Sequential()
        layers: list[_Layer] = []
        made: list[nn.Module] = []
        for step in steps:
            if step["type"] in ("Linear", "Conv2d"):
                layers.append(_Layer(step, rng))
                made.append(layers[-1])
            else:
                made.append(build(step))
                (layers[-1].after if layers else self.before).append(made[-1])
        if not layers or layers[-1].is_conv:
            raise UsageError("MakeEvolvable needs a network whose last weighted layer is a Linear.")
        self.hidden, self.output = nn.ModuleList(layers[:-1]), layers[-1]
        self.output_activation = self.output.activation() or "Identity"
        dense = [layer for layer in layers[:-1] if not layer.is_conv]
        self.layer_norm = bool(dense) and dense[-1].eps is not None
        used = [
            s["type"] for layer in layers[:-1] for s in layer.steps() if s["type"] in ACTIVATIONS
        ]
        self.activation = used[-1] if used else "Identity"
        return made

    def _convert(self, network: nn.Module, example: Tensor, rng: np.random.Generator) -> None:
        has_conv = any(isinstance(module, nn.Conv2d) for module in network.modules())
        x = example.detach().cpu().float()
        x = x[None] if x.ndim < 2 or (x.ndim == 3 and has_conv) else x
        x = torch.cat([x, uniform(rng, 1, 2, *x.shape[1:])])
        try:
            expected = network.eval()(x.clone())
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise UsageError(
                f"The network fails on a batch like input_tensor, of {list(x.shape)}: {error}"
            ) from error

        found = read(network.train(), x)
        steps: list[Step] = []
        sources: list[dict[str, Tensor | None]] = []
        for i, (step, module) in enumerate(found):
            more = any(later["type"] == "Linear" for later, _ in found[i:])
            if step["type"] == "LayerNorm" and i and found[i - 1][0]["type"] == "Linear" and more:
                steps[-1]["eps"] = step["eps"]
                assert isinstance(module, nn.LayerNorm)
                sources[-1] |= {"gain": module.weight, "shift": module.bias}
            else:
                steps.append(step)
                sources.append({key: getattr(module, key, None) for key in ("weight", "bias")})
        for made, source in zip(self._assemble(steps, x.shape[1:], rng), sources, strict=True):
            for key, parameter in made.named_parameters(recurse=False):
                given = source[key]  # what the original lacks stays at a value that does nothing
                parameter[:] = float(key in ("weight", "gain")) if given is None else given
                parameter.requires_grad_(given is not None and given.requires_grad)

        actual = self.eval()(x)
        if actual.shape != expected.shape or not torch.allclose(actual, expected, 1e-4, 1e-5, True):
            raise UsageError(
                "MakeEvolvable's copy gives other outputs than the network. Does that have hooks, "
                "or draw random numbers when it is evaluated?"
            )

    @property
    def _hidden(self) -> list[_Layer]:
        return [*self.hidden]

    @property
    def init_dict(self) -> State:
        limited = ("hidden_layers", "mlp_nodes", "channel_size")
        names = [f"{end}_{what}" for what in limited for end in ("min", "max")]
        steps = [step for layer in (*self._hidden, self.output) for step in layer.steps()]
        return {name: getattr(self, name) for name in names} | {
            "layers": [*map(describe, self.before), *steps],
            "input_shape": list(self.input_shape),
        }

    def template_args(self) -> State | None:
        """A plain MLP has the parameters of an `EvolvableMLP`, which then is its template."""
        layers = {(layer.activation(), layer.eps is not None) for layer in self._hidden}
        plain = len(self.input_shape) == 1 and not self.before and self.output.activation()
        if not plain or layers - {(self.activation, self.layer_norm)}:
            return None
        sizes = {"num_inputs": self.layers[0].weight.shape[1], "hidden_size": self.widths}
        return sizes | self.attributes("num_outputs residual layer_norm")

    def merge_template_args(self, a: State, b: State) -> State | None:
        return merge_sizes(*at_equal_depth(a, b, "hidden_size"), EvolvableMLP.padded_sizes)

    def build_template(self, args: State) -> EvolvableMLP:
        return EvolvableMLP(**args)

    @translated
    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        for layer in self.layers:
            x = layer(x)
        return x

    @mutation("layer")
    def add_layer(self, seed: int | None = None) -> Keywords | None:
        """Put a residual layer after the last hidden one, if that is a Linear."""
        return super().add_layer(seed) if self._ends_in_dense(1) else None

    @mutation("layer")
    def remove_layer(self, seed: int | None = None) -> Keywords | None:
        """Drop the last hidden Linear, if another remains. This changes the function."""
        return super().remove_layer(seed) if self._ends_in_dense(2) else None

    @mutation("node")
    def add_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
    ) -> Keywords | None:
        room = self._room(False, [self.max_mlp_nodes - width for width in self.widths])
        return self.widen(room, hidden_layer, "numb_new_nodes", numb_new_nodes, seed)

    @mutation("node")
    def remove_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> Keywords | None:
        """Drop a Linear's least useful units. This changes the function."""
        room = self._room(False, [width - self.min_mlp_nodes for width in self.widths])
        return self.narrow(room, hidden_layer, "numb_new_nodes", numb_new_nodes, seed, units)

    @mutation("node")
    def add_channel(
        self,
        hidden_layer: int | None = None,
        numb_new_channels: int | None = None,
        seed: int | None = None,
    ) -> Keywords | None:
        room = self._room(True, [self.max_channel_size - width for width in self.widths])
        return self.widen(room, hidden_layer, "numb_new_channels", numb_new_channels, seed)

    @mutation("node")
    def remove_channel(
        self,
        hidden_layer: int | None = None,
        numb_new_channels: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> Keywords | None:
        """Drop a Conv2d's least useful channels. This changes the function."""
        room = self._room(True, [width - self.min_channel_size for width in self.widths])
        return self.narrow(room, hidden_layer, "numb_new_channels", numb_new_channels, seed, units)

    @translated
    @mutation("activation")
    def change_activation(
        self, activation: str = "ReLU", seed: int | None = None
    ) -> Keywords | None:
        """Swap every hidden activation. This changes the function."""
        name, changed = activation_name(activation), False
        for layer in self._hidden:
            for i, module in enumerate(list(layer.after)):
                if (kind := type(module).__name__) in POINTWISE and kind != name:
                    layer.after[i], changed = build({"type": name}), True
                    self.activation = name
        return {"activation": name} if changed else None

    def _ends_in_dense(self, count: int) -> bool:
        return sum(not layer.is_conv for layer in self._hidden) >= count

    def _room(self, conv: bool, room: list[int]) -> list[int]:
        """`room`, but zero for the other kind of layer, and where a step mixes the units."""
        for i in range(len(room)):
            first = self.stage(i)[0][0]
            assert isinstance(first, _Layer)
            if first.is_conv != conv or any(type(m).__name__ not in UNITWISE for m in first.after):
                room[i] = 0
        return room

    def _residual(self, width: int, rng: np.random.Generator, eps: float | None) -> Dense:
        sizes = {"in_features": width, "out_features": width}
        layer = _Layer({"type": "Linear", **sizes, "eps": eps, "residual": True}, rng)
        layer.after.append(build({"type": self.activation}))
        return layer

    def _activate(self, layer: Dense, x: Tensor) -> Tensor:
        assert isinstance(layer, _Layer)
        return nn.Sequential(*(m for m in layer.after if type(m).__name__ in POINTWISE))(x)
