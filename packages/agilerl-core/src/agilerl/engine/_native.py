"""A loop of updates as one native library, built by torch's compiler and kept on disk.

The library is called through its C interface, which holds no interpreter lock. So a whole round
of updates runs on one core while Python steps environments on another.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from agilerl.engine._tracing import trace

_log = logging.getLogger("agilerl")
_OPTIONS = {"compile_threads": 1, "cpp.threads": 1}


def has_compiler() -> bool:
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("AGILERL_CACHE") or home / "agilerl")


class NativeLoop:
    """Repeats `body` in place.

    `body` takes the turn, then `inputs`. It returns the next turn, then new values for the first
    `carried` of them.
    """

    def __init__(self, body: GraphModule, inputs: Sequence[Tensor], carried: int) -> None:
        path = cache_folder() / f"{_fingerprint(body, inputs)}.so"
        if not path.exists():
            _log.info("Compiling the update for this shape. Later runs will reuse it.")
            _build(body, inputs, carried, path)
        self._library = ctypes.CDLL(str(path))
        self._container = ctypes.c_void_p()
        self._call(
            "AOTInductorModelContainerCreateWithDevice",
            ctypes.byref(self._container),
            ctypes.c_size_t(1),
            b"cpu",
            None,
        )

    def prepare(self, inputs: Sequence[Tensor]) -> Callable[[], None]:
        """A function that runs the loop once, on `inputs` followed by the number of turns."""
        handles = (ctypes.c_void_p * len(inputs))(*map(self._handle, inputs))

        def run() -> None:
            # The library frees the handles. Naming `inputs` here keeps their memory alive.
            count, one, result = ctypes.c_size_t(len(inputs)), ctypes.c_size_t(1), ctypes.c_void_p()
            arguments = (self._container, handles, count, ctypes.byref(result), one, None, None)
            self._call("AOTInductorModelContainerRun", *arguments)
            self._call("aoti_torch_delete_tensor_object", result)

        return run

    def _handle(self, tensor: Tensor) -> ctypes.c_void_p:
        assert tensor.is_contiguous()
        handle, extents = ctypes.c_void_p(), ctypes.c_int64 * tensor.ndim
        dtype = str(tensor.dtype).removeprefix("torch.")
        self._call(
            "aoti_torch_create_tensor_from_blob",
            ctypes.c_void_p(tensor.data_ptr()),
            ctypes.c_int64(tensor.ndim),
            extents(*tensor.shape),
            extents(*tensor.stride()),
            ctypes.c_int64(0),
            getattr(self._library, f"aoti_torch_dtype_{dtype}")(),
            self._library.aoti_torch_device_type_cpu(),
            -1,
            ctypes.byref(handle),
        )
        return handle

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self._library, name)(*arguments):
            raise RuntimeError(f"The compiled update failed in {name}.")


def _fingerprint(body: GraphModule, inputs: Sequence[Tensor]) -> str:
    """All that the library depends on. It is built for this very processor."""
    parts = [
        body.code,
        [(name, value.dtype, value.tolist()) for name, value in body.named_buffers()],
        [(tensor.dtype, tensor.shape) for tensor in inputs],
        (torch.__version__, platform.system(), sorted(torch.cpu.get_capabilities().items())),
        _OPTIONS,
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _build(body: GraphModule, inputs: Sequence[Tensor], carried: int, path: Path) -> None:
    from torch._inductor import aot_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    turn, turns = torch.tensor(0), torch.tensor(1)
    condition = trace(lambda turn, *rest: [turn < rest[-1]], turn, *inputs, turns)
    once = trace(lambda *arguments: body(*arguments[:-1]), turn, *inputs, turns)

    def loop(*arguments: Tensor) -> tuple[Tensor]:
        start = (torch.zeros_like(arguments[-1]), *arguments[:carried])
        last, *final = torch.ops.higher_order.while_loop(
            condition, once, start, arguments[carried:]
        )
        for tensor, value in zip(arguments, final, strict=False):
            tensor.copy_(value)
        return (last,)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as aside, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations, which a user cannot act on
        graph = make_fx(loop, tracing_mode="fake")(*inputs, turns)
        built = aot_compile(graph, (*inputs, turns), options=dict(_OPTIONS))
        Path(shutil.copy(str(built), aside)).replace(path)
