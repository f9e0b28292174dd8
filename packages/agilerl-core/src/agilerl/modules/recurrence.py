"""The LSTM's arithmetic, on one member's weights or on padded ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from agilerl.modules.padded import activate, affine, bucket, choice, pad_to, part

if TYPE_CHECKING:
    from agilerl.modules.lstm import EvolvableLSTM


def recur(
    layers: Sequence[Mapping[str, Any]],
    x: Tensor,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From `x` [B, T, F] to [H, T, B], and the state after it. States are [layers, 2, H, B].

    A layer that has `keep` adds that multiple of its input to its output.
    """
    batch, steps, _ = x.shape
    x, finals = x.permute(2, 1, 0), []
    cleared = [None] * steps if starts is None else starts.bool().unbind(1)
    for i, layer in enumerate(layers):
        recurrent, width = layer["recurrent"].flatten(0, 1), layer["bias"].shape[1]
        entering = layer["weight"].flatten(0, 1) @ x.flatten(1) + layer["bias"].flatten()[:, None]
        h, c = [x.new_zeros(width, batch)] * 2 if state is None else state[i, :, :width].unbind()
        outputs = []
        for sums, clear in zip(_by_step(entering, steps, batch), cleared, strict=True):
            if clear is not None:
                # Not a product with zero, which would keep a NaN for ever.
                h, c = torch.where(clear, 0, h), torch.where(clear, 0, c)
            admit, retain, candidate, emit = (sums + recurrent @ h).split(width)
            c = retain.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            h = emit.sigmoid() * c.tanh()
            outputs.append(h)
        y = torch.cat(outputs, 1).view(width, steps, batch)
        x = y + layer["keep"] * x if "keep" in layer else y
        finals += [h, c]
    return x, torch.stack(finals).unflatten(0, (-1, 2))


def _by_step(x: Tensor, steps: int, batch: int) -> Sequence[Tensor]:
    if torch.compiler.is_exporting():  # ONNX's optimiser fails on a split by the batch size
        return x.unflatten(1, (steps, batch)).unbind(1)
    return x.split(batch, 1)


def unpack(state: Tensor, shape: Sequence[int]) -> Tensor:
    """[B, state_size] as [layers, 2, H, B], where `shape` is the most layers and units."""
    return state.mT.unflatten(0, (shape[0], 2, shape[1]))


def pack(state: Tensor, shape: Sequence[int]) -> Tensor:
    return pad_to(state, shape[0], 2, shape[1], state.shape[-1]).flatten(0, 2).mT


class PaddedLSTM:
    """A unit or a residual layer whose weights are all zero stays at zero."""

    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline

    @classmethod
    def around(cls, lstm: EvolvableLSTM) -> Self:
        return cls(
            {
                "inputs": lstm.num_inputs,
                "width": lstm.hidden_state_size,
                "outputs": lstm.num_outputs,
                "residual": [cell.residual for cell in lstm._cells],
                "state_shape": list(lstm.state_shape),
                "output_activations": [lstm.output_activation],
            }
        )

    def merge(self, other: Self) -> Self | None:
        a, b = sorted((self.outline, other.outline), key=lambda outline: len(outline["residual"]))
        if a["state_shape"] != b["state_shape"]:
            return None
        merged: dict[str, Any] = {k: bucket(a[k], b[k]) for k in ("inputs", "width", "outputs")}
        merged["width"] = min(merged["width"], a["state_shape"][1])
        merged["residual"] = list(
            map(max, a["residual"] + [True] * len(b["residual"]), b["residual"])
        )
        merged["output_activations"] = sorted({*a["output_activations"], *b["output_activations"]})
        return type(self)(a | merged)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        inputs, width, outputs = (self.outline[key] for key in ("inputs", "width", "outputs"))
        shapes: dict[str, tuple[int, ...]] = {}
        for i in range(len(self.outline["residual"])):
            shapes[f"cells.{i}.weight"] = (4, width, width if i else inputs)
            shapes[f"cells.{i}.recurrent"] = (4, width, width)
            shapes[f"cells.{i}.bias"] = (4, width)
        return shapes | {"output.weight": (outputs, width), "output.bias": (outputs,)}

    def constants(self, member: EvolvableLSTM) -> dict[str, Tensor]:
        constants = choice(self.outline, "output_activations", member.output_activation)
        live = torch.ones(member.num_layers, 1, member.hidden_state_size, 1)
        constants["live"] = pad_to(live, len(self.outline["residual"]), 1, self.outline["width"], 1)
        for i, residual in enumerate(self.outline["residual"]):
            if residual:
                keep = i >= member.num_layers or member._cells[i].residual
                constants[f"cells.{i}.keep"] = torch.tensor(float(keep))
        return constants

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        y, _ = recur(self._cells(tensors), x[:, None] if x.ndim == 2 else x)
        return self._finish(tensors, y[:, -1]).mT

    def unroll(
        self, tensors: Mapping[str, Tensor], x: Tensor, state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape, live = self.outline["state_shape"], tensors["live"]
        # A state from before a mutation may hold values for units that the member has lost.
        state = torch.where(live > 0, unpack(state, shape)[: len(live), :, : live.shape[2]], 0)
        y, state = recur(self._cells(tensors), x, state, starts)
        y = self._finish(tensors, y.flatten(1)).unflatten(1, y.shape[1:])
        return y.permute(2, 1, 0), pack(state, shape)

    def _cells(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        return [part(tensors, f"cells.{i}") for i in range(len(self.outline["residual"]))]

    def _finish(self, tensors: Mapping[str, Tensor], y: Tensor) -> Tensor:
        y = affine(part(tensors, "output"), y)
        return activate(self.outline, "output_activations", y, tensors)
