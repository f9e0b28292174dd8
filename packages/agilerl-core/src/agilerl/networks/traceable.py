"""Pure forms of those of torch's layers that hide their writes, or that `vmap` cannot batch."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_State = Tensor | Sequence[Tensor]
"""A recurrent layer's: its output and, in an LSTM, also its cell."""


class TraceableLayers(TorchFunctionMode):
    """Within this, those layers are made of ordinary operators."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return _FORMS.get(func, func)(*args, **kwargs or {})


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the mean and the variance."""
    mean = x.mean(tuple(axes), keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(tuple(axes), keepdim=True)
    return centred * torch.rsqrt(variance + eps), mean, variance


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * _by_channel(weight, y)
    return y if bias is None else y + _by_channel(bias, y)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        assert running_mean is not None and running_var is not None
        y = (x - _by_channel(running_mean, x)) * _by_channel(torch.rsqrt(running_var + eps), x)
        return _affine(y, weight, bias)
    y, mean, variance = _standardised(x, [0, *range(2, x.ndim)], eps)
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1]
        unbiased = variance * (count / (count - 1))
        for running, seen in ((running_mean, mean), (running_var, unbiased)):
            running.add_(momentum * (seen.detach().flatten() - running))
    return _affine(y, weight, bias)


def _group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    y, _, _ = _standardised(x.reshape(len(x), num_groups, -1), [2], eps)
    return _affine(y.reshape(x.shape), weight, bias)


def _rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    square = (x * x).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    y = x * torch.rsqrt(square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return y if weight is None else y * weight


# Each recurrent cell takes the input's part of its gates, the state, and the state's weights.


def _lstm(gates: Tensor, state: _State, weight: Tensor, bias: Tensor | None) -> _State:
    write, keep, new, show = (gates + functional.linear(state[0], weight, bias)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(gates: Tensor, state: _State, weight: Tensor, bias: Tensor | None) -> _State:
    assert isinstance(state, Tensor)
    own, recalled = gates.chunk(3, -1), functional.linear(state, weight, bias).chunk(3, -1)
    new = (own[2] + (own[0] + recalled[0]).sigmoid() * recalled[2]).tanh()
    return new + (own[1] + recalled[1]).sigmoid() * (state - new)


_Cell = Callable[[Tensor, _State, Tensor, Tensor | None], _State]


def _step(
    cell: _Cell,
    x: Tensor,
    state: _State,
    input_weight: Tensor,
    state_weight: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> _State:
    return cell(functional.linear(x, input_weight, input_bias), state, state_weight, state_bias)


def _unroll(
    cell: _Cell,
    x: Tensor,
    first: _State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """All outputs, and each part of the last state as [layers * directions, batch, width]."""
    directions, count = 1 + bidirectional, 4 if has_biases else 2
    if len(weights) != layers * directions * count or (dropout and training):
        raise NotImplementedError("a recurrent layer has projections or dropout")
    steps, last = x.unbind(int(batch_first)), []
    for layer in range(layers):
        passes = []
        for direction in range(directions):
            i, outputs = layer * directions + direction, []
            state: _State = first[i] if isinstance(first, Tensor) else [part[i] for part in first]
            for step in steps[:: 1 - 2 * direction]:
                state = _step(cell, step, state, *weights[i * count : (i + 1) * count])
                outputs.append(state if isinstance(state, Tensor) else state[0])
            passes.append(outputs[:: 1 - 2 * direction])
            last.append([state] if isinstance(state, Tensor) else state)
        steps = tuple(torch.cat(both, -1) for both in zip(*passes, strict=True))
    return torch.stack(steps, int(batch_first)), *map(torch.stack, zip(*last, strict=True))


_FORMS: dict[Callable[..., object], Callable[..., object]] = {
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    torch.lstm_cell: functools.partial(_step, _lstm),
    torch.gru_cell: functools.partial(_step, _gru),
    torch.lstm: functools.partial(_unroll, _lstm),
    torch.gru: functools.partial(_unroll, _gru),
}
