"""Every use of torch's private API. If a release of torch changes it, runs take the plain path."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Operator = Callable[..., object]
Handler = Callable[[Operator, Sequence[object], Mapping[str, object]], object]


def foreach(
    method: str,
    tensors: Sequence[Tensor],
    *others: Sequence[Tensor] | Tensor | float,
    **more: float,
) -> list[Tensor]:
    """Call a method of each tensor. Any list among `others` gives each call its own argument."""
    try:
        return getattr(torch, f"_foreach_{method}")(tensors, *others, **more)
    except (AttributeError, TypeError):  # both come before anything is written
        columns = (x if isinstance(x, Sequence) else [x] * len(tensors) for x in others)
        rows = zip(tensors, *columns, strict=True)
        return [getattr(tensor, method)(*row, **more) for tensor, *row in rows]


def intercepting(handle: Handler) -> "torch.utils._python_dispatch.TorchDispatchMode":
    """A context in which `handle(operator, args, kwargs)` is called in place of each operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or it would be imported, just to be switched off

        def __torch_dispatch__(
            self,
            func: Operator,
            types: object,
            args: Sequence[object] = (),
            kwargs: Mapping[str, object] | None = None,
        ) -> object:
            return handle(func, args, kwargs or {})

    return Mode()


def writes_in_place(operator: "torch._ops.OpOverload") -> bool:
    return operator._schema.is_mutable


def decompositions(operators: Sequence["torch._ops.OpOverloadPacket"]) -> dict[Operator, Operator]:
    """Torch's own definitions of these operators in terms of simpler ones."""
    from torch._decomp import get_decompositions

    return dict(get_decompositions(operators).items())
