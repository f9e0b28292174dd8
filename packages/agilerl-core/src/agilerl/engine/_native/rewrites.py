"""Operators in terms of simpler ones, so that the lowering needs to know only a few."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@functools.cache
def rewrites() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    from_torch = """
        _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data addcdiv addcmul
        addmm clamp clamp_max clamp_min dot elu elu_backward gelu gelu_backward hardtanh
        hardtanh_backward huber_loss huber_loss_backward leaky_relu leaky_relu_backward lerp
        log_sigmoid_backward log_sigmoid_forward logsumexp masked_fill mish mish_backward mse_loss
        mse_loss_backward mv rsub select_backward sgn sigmoid_backward silu silu_backward
        slice_backward smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward stack
        tanh_backward threshold_backward
    """
    return get_decompositions([getattr(aten, name) for name in from_torch.split()]) | {
        aten.argmax.default: _argmax,
        aten.constant_pad_nd.default: _pad,
        aten.gather.default: _gather,
        aten.isnan.default: lambda x: x != x,
        aten.max.dim: lambda x, *along: (x.amax(*along), _argmax(x, *along)),
        aten.mean.default: lambda x: x.sum() / x.numel(),
        aten.mean.dim: _mean,
        aten.min.dim: lambda x, *along: (x.amin(*along), _argmax(-x, *along)),
        aten.scatter.src: functools.partial(_scatter, add=False),
        aten.scatter_add.default: _scatter,
    }


def _positions(x: Tensor, dim: int) -> Tensor:
    """0, 1, ... along `dim`, shaped to broadcast with `x`."""
    return torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        x, dim = x.flatten(), 0
    at_top = (x == x.amax(dim, keepdim=True)) | (x != x)
    return torch.where(at_top, _positions(x, dim).int(), x.shape[dim]).amin(dim, keepdim).long()


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    dim %= x.ndim
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    chosen = index.int().unsqueeze(dim + 1) == _positions(x, dim).int()
    return torch.where(chosen, x.unsqueeze(dim), 0).sum(dim + 1)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, add: bool = True) -> Tensor:
    dim %= x.ndim
    chosen = index.int().unsqueeze(dim + 1) == _positions(x, dim).int()
    arriving = torch.where(chosen, source.unsqueeze(dim + 1), 0).sum(dim)
    return x + arriving if add else torch.where(chosen.amax(dim), arriving, x)


def _mean(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    total = x.sum(dims, keepdim)
    return total * (total.numel() / x.numel())


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for position, amount in enumerate(pad):
        dim, after = x.ndim - 1 - position // 2, position % 2
        if amount < 0:
            x = x.narrow(dim, 0 if after else -amount, x.shape[dim] + amount)
        elif amount > 0:
            filler = x.new_full((*x.shape[:dim], amount, *x.shape[dim + 1 :]), value)
            x = torch.cat([x, filler] if after else [filler, x], dim)
    return x
