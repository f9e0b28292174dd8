"""The padded form of an encoder and head, and any padded form bound to one member's tensors."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from agilerl.modules.base import _Padding
from agilerl.modules.kinds import PADDINGS
from agilerl.modules.padded import bucket
from agilerl.networks.joined import Form, Joined

PARTS = ("encoder", "memory", "head")


class PaddedEncoderHead:
    """The outline has each part's own, with `kinds`, `form` and the `reader`'s input width."""

    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline
        self.parts = {
            name: PADDINGS[kind](outline[name]) for name, kind in outline["kinds"].items()
        }

    def merge(self, other: Self) -> Self | None:
        if any(self.outline[key] != other.outline[key] for key in ("kinds", "form")):
            return None
        merged = {name: part.merge(other.parts[name]) for name, part in self.parts.items()}
        outlines = {name: part.outline for name, part in merged.items() if part}
        reader = {"reader": bucket(self.outline["reader"], other.outline["reader"])}
        return type(self)(self.outline | outlines | reader) if all(merged.values()) else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{name}.{key}": shape
            for name, part in self.parts.items()
            for key, shape in part.shapes().items()
        }

    def constants(self, member: Any) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": value
            for name, part in self.parts.items()
            for key, value in part.constants(getattr(member, name)).items()
        }

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        return _BoundEncoderHead(self, tensors)(x)


class _Bound:
    def __init__(self, padding: Any, tensors: Mapping[str, Tensor]) -> None:
        self._padding, self._tensors = padding, tensors

    def __call__(self, *inputs: Any) -> Tensor:
        return self._padding(self._tensors, *inputs)

    def unroll(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self._padding.unroll(self._tensors, *inputs)


class _BoundEncoderHead(Joined):
    __call__ = Joined.forward

    def __init__(self, padding: PaddedEncoderHead, tensors: Mapping[str, Tensor]) -> None:
        self.form, self.memory = Form(*padding.outline["form"]), None
        self._latent = padding.outline["reader"] - self.form.actions
        for name, part in padding.parts.items():
            own = {k.removeprefix(f"{name}."): v for k, v in tensors.items() if k.startswith(name)}
            setattr(self, name, _Bound(part, own))

    def decode(self, latent: Tensor, *action: Any, **more: Any) -> Any:
        # With an action beside it, the latent vector is padded differently on its two sides.
        if spare := self._latent - latent.shape[1]:
            latent = functional.pad(latent, (0, spare))
        return super().decode(latent, *action, **more)


def bind(padding: _Padding, tensors: Mapping[str, Tensor]) -> Any:
    kind = _BoundEncoderHead if isinstance(padding, PaddedEncoderHead) else _Bound
    return kind(padding, tensors)  # type: ignore[arg-type]
