"""Builds a lowered update into a shared library, keeps it on disk, and calls it."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from agilerl.engine._native.lowering import lower

# Not -ffast-math: NaN must stay NaN, or a diverged member would go unnoticed.
_FLAGS = (
    "-std=c++17 -O2 -march=native -shared -fPIC -fopenmp-simd -ffp-contract=fast "
    "-fno-math-errno -fno-trapping-math -fno-strict-aliasing"
)


def compiler() -> list[str] | None:
    """The command of a GCC or Clang, if there is one."""
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["clang++"]]
    return next((command for command in commands if shutil.which(command[0])), None)


class Library:
    """One member's update. Its outputs replace its first inputs."""

    def __init__(self, graph: GraphModule, examples: Sequence[Tensor], command: list[str]) -> None:
        update, self._scratch_bytes = lower(graph, examples)
        runtime = Path(__file__).with_name("runtime.h").read_text(encoding="utf-8")
        source = f"constexpr int INPUTS = {len(examples)};\n{runtime}\n{update}"
        self._run = ctypes.CDLL(str(_built(source, [*command, *_FLAGS.split()]))).run
        self._run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] + [ctypes.c_void_p] * 2
        self._run.restype = None
        self._threads = threading.local()

    def job(
        self, by_member: Sequence[Tensor], by_turn: Sequence[Tensor], counts: Sequence[int]
    ) -> Callable[[], None]:
        """A function that updates member i `counts[i]` times. It holds no interpreter lock.

        Inputs are [members, ...], then [turns, members, ...]. Threads that call the function share
        the members between them, and the work is done when all of them have returned.
        """
        tensors = [*by_member, *by_turn]
        assert all(tensor.is_contiguous() for tensor in tensors)
        rows = [(t.data_ptr(), t.nbytes // len(counts), 0) for t in by_member]
        rows += [(t.data_ptr(), t[0, 0].nbytes, t[0].nbytes) for t in by_turn]
        table, turns, taken = (np.array(values, np.int64) for values in (rows, counts, [0]))

        def work(keep_alive: object = tensors) -> None:
            if not hasattr(self._threads, "scratch"):
                self._threads.scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8)
            scratch = self._threads.scratch.data_ptr()
            self._run(table.ctypes.data, turns.ctypes.data, len(turns), taken.ctypes.data, scratch)

        return work


def _built(source: str, command: list[str]) -> Path:
    # The code is for this very processor, and a cluster's machines may share a home folder.
    processor = platform.platform(), sorted(torch.cpu.get_capabilities().items())
    key = hashlib.sha256(repr((source, command, processor)).encode()).hexdigest()[:32]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("AGILERL_CACHE") or home / "agilerl").absolute() / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:
            Path(aside, "update.cpp").write_text(source, encoding="utf-8")
            arguments = [*command, "update.cpp", "-o", "update.so"]
            done = subprocess.run(arguments, cwd=aside, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{command[0]} exited with {done.returncode}. {done.stderr}")
            Path(aside, "update.so").replace(path)
    return path
