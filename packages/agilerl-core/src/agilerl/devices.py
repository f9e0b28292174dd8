"""All that depends on the kind of device. A GPU is reached through torch's module for its kind."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from agilerl.errors import UsageError
from agilerl.limits import memory

_CPU = torch.device("cpu")
_WARM_UP = 3


class CaptureError(RuntimeError):
    """A function did something that a graph cannot repeat, such as a copy from the host."""


def gpu() -> torch.device | None:
    """The one that torch would use."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found and torch.device(found.type)


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` takes a GPU only if it captures graphs, since small networks are slow without."""
    if name == "auto":
        return found if (found := gpu()) and captures_graphs(found) else _CPU
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
        module = torch.get_device_module(device)
    except (RuntimeError, TypeError):
        raise UsageError(
            f"The device must be auto, cpu, cuda, cuda:N or mps, not {name!r}."
        ) from None
    if device.type != "cpu" and (device.index or 0) >= module.device_count():
        raise UsageError(f"The device {name} was asked for, but torch sees no such GPU.")
    return device


def captures_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def total_memory(device: torch.device) -> int:
    """In bytes. Apple's GPUs share the host's."""
    if device.type in ("cpu", "mps"):
        return memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def release_memory(device: torch.device) -> None:
    """Give back what torch has set aside."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def upload(value: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued. float64 goes as float32, which is
    all that some have.
    """
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(value)
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
    staged = tensor.pin_memory() if device.type == "cuda" else tensor
    return staged.to(device, non_blocking=device.type != "mps")


def capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that repeats this one's work on the same memory, in one launch if it can.

    This calls it a few times first.
    """
    if not captures_graphs(device):
        return function
    module = torch.get_device_module(device)
    with module.device(device):
        # Libraries set themselves up on first use, which must not happen during the capture.
        side = module.Stream()
        side.wait_stream(module.current_stream())
        with module.stream(side):
            for _ in range(_WARM_UP):
                function()
        module.current_stream().wait_stream(side)
        graph = module.CUDAGraph()
        try:
            # Other threads, such as a simulator's, may go on using the device.
            with module.graph(graph, stream=side, capture_error_mode="thread_local"):
                function()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise CaptureError(f"Capturing a graph failed ({cause})") from error
    return graph.replay
