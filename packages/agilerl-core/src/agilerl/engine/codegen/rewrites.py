"""Operators in terms of simpler ones, so that the lowering needs to know only a few.

A rewrite returns NotImplemented for arguments that it does not cover.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from agilerl.engine.codegen import pooling
from agilerl.engine.torch_private import Operator, decompositions

aten = torch.ops.aten


@functools.cache
def rewrites() -> dict[Operator, Operator]:
    # Torch's rewrites import its compiler, which takes a second. So the commonest are our own.
    from_torch = """
        addcdiv addcmul addmm dot elu elu_backward gelu gelu_backward hardtanh hardtanh_backward
        huber_loss huber_loss_backward leaky_relu leaky_relu_backward lerp log_sigmoid_backward
        log_sigmoid_forward logsumexp mish mish_backward mse_loss mse_loss_backward mv sgn silu
        silu_backward smooth_l1_loss smooth_l1_loss_backward
    """
    own: dict[Operator, Operator] = {
        **dict.fromkeys([aten.clamp.default, aten.clamp.Tensor], _clamp),
        **dict.fromkeys([aten.clamp_min.default, aten.clamp_min.Tensor], _clamp),
        **dict.fromkeys([aten.clamp_max.default, aten.clamp_max.Tensor], _at_most),
        **dict.fromkeys([aten.masked_fill.Scalar, aten.masked_fill.Tensor], _fill),
        **dict.fromkeys([aten.rsub.Scalar, aten.rsub.Tensor], lambda x, y, alpha=1: -alpha * x + y),
        aten._log_softmax.default: _log_softmax,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        aten._softmax.default: _softmax,
        aten._softmax_backward_data.default: _softmax_backward,
        aten.softplus.default: _softplus,
        aten.softplus_backward.default: _softplus_backward,
        aten.select_backward.default: functools.partial(_into_zeros, aten.select_scatter),
        aten.sigmoid_backward.default: lambda gradient, y: gradient * (y - y * y),
        aten.slice_backward.default: functools.partial(_into_zeros, aten.slice_scatter),
        aten.stack.default: lambda parts, dim=0: torch.cat([x.unsqueeze(dim) for x in parts], dim),
        aten.tanh_backward.default: lambda gradient, y: gradient * (1 - y * y),
        aten.threshold_backward.default: lambda gradient, x, low: _fill(gradient, x <= low, 0),
        aten.argmax.default: _argmax,
        aten.constant_pad_nd.default: _pad,
        aten.gather.default: _gather,
        aten.embedding.default: _embedding,
        aten.embedding_dense_backward.default: _embedding_backward,
        aten.max_pool2d_with_indices.default: pooling.max_pool,
        aten.max_pool2d_with_indices_backward.default: pooling.max_pool_backward,
        aten.avg_pool2d.default: pooling.average_pool,
        aten.avg_pool2d_backward.default: pooling.average_pool_backward,
        aten._adaptive_avg_pool2d.default: pooling.adaptive_pool,
        aten._adaptive_avg_pool2d_backward.default: pooling.adaptive_pool_backward,
        aten.bmm.default: _batched_product,
        aten.linalg_vector_norm.default: _norm,
        aten.var.correction: _variance,
        aten.isnan.default: lambda x: x != x,
        aten.max.dim: lambda x, *along: (x.amax(*along), _argmax(x, *along)),
        aten.max.default: lambda x: x.amax(),
        aten.min.default: lambda x: x.amin(),
        aten.argmin.default: _argmin,
        aten.mean.default: lambda x: x.sum() / x.numel(),
        aten.mean.dim: _mean,
        aten.min.dim: lambda x, *along: (x.amin(*along), _argmin(x, *along)),
        aten.native_layer_norm.default: _layer_norm,
        aten.native_layer_norm_backward.default: _layer_norm_backward,
        aten.scatter.src: functools.partial(_scatter, add=False),
        aten.scatter.value: functools.partial(_scatter, add=False),
        aten.scatter_add.default: _scatter,
    }
    return decompositions([getattr(aten, name) for name in from_torch.split()]) | own


def _clamp(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    for bound, choose in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            x = choose(x, torch.as_tensor(bound, dtype=torch.result_type(x, bound)))
    return x


def _at_most(x: Tensor, bound: Tensor | float) -> Tensor:
    return _clamp(x, max=bound)


def _fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return torch.where(mask, torch.as_tensor(value, dtype=x.dtype), x)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(beta * x > threshold, x, (beta * x).exp().log1p() / beta)


def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, gradient, gradient * (beta * x).sigmoid())


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x = (x - x.amax(dim, keepdim=True)).exp()
    return x / x.sum(dim, keepdim=True)


def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return y * (gradient - (gradient * y).sum(dim, keepdim=True))


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x = x - x.amax(dim, keepdim=True)
    return x - x.exp().sum(dim, keepdim=True).log()


def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return gradient - y.exp() * gradient.sum(dim, keepdim=True)


def _into_zeros(
    scatter: Callable[..., Tensor], gradient: Tensor, shape: Sequence[int], *where: int
) -> Tensor:
    return scatter(gradient.new_zeros(shape), gradient, *where)


def _positions(x: Tensor, dim: int) -> Tensor:
    """0, 1, ... along `dim`, shaped to broadcast with `x`."""
    return torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def _argmax(
    x: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    extreme: Callable[..., Tensor] = torch.amax,
) -> Tensor:
    if dim is None:
        x, dim = x.flatten(), 0
    at_top = (x == extreme(x, dim, keepdim=True)) | (x != x)
    return torch.where(at_top, _positions(x, dim).int(), x.shape[dim]).amin(dim, keepdim).long()


def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _argmax(x, dim, keepdim, torch.amin)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    dim %= x.ndim
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    chosen = index.int().unsqueeze(dim + 1) == _positions(x, dim).int()
    return torch.where(chosen, x.unsqueeze(dim), 0).sum(dim + 1).to(x.dtype)


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Tensor | float, add: bool = True
) -> Tensor:
    dim %= x.ndim
    covers = all(index.shape[axis] == x.shape[axis] for axis in range(x.ndim) if axis != dim)
    if not covers or (not add and index.shape[dim] > 1):
        return NotImplemented
    if isinstance(source, Tensor):
        source = source[tuple(map(slice, index.shape))].unsqueeze(dim + 1)
    chosen = index.int().unsqueeze(dim + 1) == _positions(x, dim).int()
    arriving = torch.where(chosen, source, x.new_zeros(())).sum(dim).to(x.dtype)
    return x + arriving if add else torch.where(chosen.amax(dim), arriving, x)


def _embedding(table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return table.index_select(0, indices.flatten()).view(*indices.shape, -1)


def _embedding_backward(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        return NotImplemented
    indices, gradient = indices.flatten(), gradient.reshape(indices.numel(), -1)
    gradient = gradient if padding < 0 else _fill(gradient, indices[:, None] == padding, 0)
    return gradient.new_zeros(rows, gradient.shape[1]).index_add(0, indices, gradient)


def _batched_product(a: Tensor, b: Tensor) -> Tensor:
    """Small ones, as in attention over a few entities, vectorise along the batch."""
    small = a.shape[1] * a.shape[2] * b.shape[2] <= 8192
    return (a[..., None] * b[:, None]).sum(2) if small else NotImplemented


def _norm(
    x: Tensor,
    order: float = 2,
    dims: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if order not in (1, 2) or dtype not in (None, x.dtype):
        return NotImplemented
    return (x * x).sum(dims, keepdim).sqrt() if order == 2 else x.abs().sum(dims, keepdim)


def _variance(
    x: Tensor,
    dims: list[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    total = (centred * centred).sum(dims, keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _mean(x: Tensor, dims: list[int] | None, keepdim: bool = False) -> Tensor:
    total = x.sum(dims, keepdim)
    return total * (total.numel() / x.numel()) if x.numel() else NotImplemented


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the mean and the reciprocal deviation that the backward pass takes."""
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    scale = torch.rsqrt((centred * centred).mean(axes, keepdim=True) + eps)
    y = centred * scale if weight is None else centred * scale * weight
    return y if bias is None else y + bias, mean, scale


def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, the weight and the bias."""
    axes, y = list(range(-len(shape), 0)), (x - mean) * scale
    dy = gradient if weight is None else gradient * weight
    dx = scale * (dy - dy.mean(axes, keepdim=True) - y * (dy * y).mean(axes, keepdim=True))
    results = dx, (gradient * y).reshape(-1, *shape).sum(0), gradient.reshape(-1, *shape).sum(0)
    return tuple(result if flag else None for result, flag in zip(results, wanted, strict=True))


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for position, amount in enumerate(pad):
        dim, after = x.ndim - 1 - position // 2, position % 2
        if amount < 0:
            x = x.narrow(dim, 0 if after else -amount, x.shape[dim] + amount)
        elif amount > 0:
            filler = x.new_full((*x.shape[:dim], amount, *x.shape[dim + 1 :]), value)
            x = torch.cat([x, filler] if after else [filler, x], dim)
    return x.clone()
