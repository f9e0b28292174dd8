"""Builds a lowered update into a shared library, keeps it on disk, and calls it."""

import contextlib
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
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from agilerl.engine.codegen.lowering import lower
from agilerl.engine.codegen.rewrites import rewrites
from agilerl.engine.trace import leaves, trace

# Not -ffast-math: NaN must stay NaN, or a diverged member would go unnoticed.
_FLAGS = (
    "-std=c++17 -O2 -march=native -shared -fPIC -fopenmp-simd -ffp-contract=fast "
    "-fno-math-errno -fno-trapping-math -fno-strict-aliasing"
)


class CompileError(Exception):
    """This machine, or this function, allows no compiled code."""


class Stage(NamedTuple):
    function: Callable[..., object]
    multiple: tuple[Tensor, Tensor] | None = None
    """Two int64 inputs. If given, the stage runs only when the first divides by the second."""


class Library:
    """Functions of one member's tensors, run in order, whose outputs replace the first inputs."""

    def __init__(self, stages: Callable[..., object] | Sequence[Stage], *examples: object) -> None:
        command, inputs = [*_compiler(), *_FLAGS.split()], leaves(examples)
        stages = [Stage(stages)] if callable(stages) else stages
        graphs = [trace(stage.function, *examples, rewrites=rewrites()) for stage in stages]
        runtime = Path(__file__).with_name("runtime.h").read_text(encoding="utf-8")
        try:
            bodies, sizes = zip(*(lower(graph, inputs) for graph in graphs), strict=True)
            self._scratch_bytes = max(sizes)
            source = f"constexpr int INPUTS = {len(inputs)};\n{runtime}\n"
            source += _in_order(stages, bodies, inputs)
            self._run = ctypes.CDLL(str(_built(source, command))).run
        except Exception as error:
            raise CompileError(
                f"Compiling failed ({str(error).splitlines()[0].strip()})"
            ) from error
        self._run.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] + [ctypes.c_void_p] * 2
        self._run.restype = None
        self._threads = threading.local()

    def run(self, job: "Job") -> None:
        """Work on `job` until no member is left to take. This holds no interpreter lock.

        Several threads may do so at once. The job is done when all of them have returned.
        """
        if not hasattr(self._threads, "scratch"):
            self._threads.scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8)
        self._run(*job.arguments, self._threads.scratch.data_ptr())


class Job:
    """`counts[i]` calls for row i. Inputs are [rows, ...], [owners, ...], [calls, rows, ...]."""

    def __init__(
        self,
        by_row: Sequence[Tensor],
        by_call: Sequence[Tensor],
        counts: Sequence[int],
        by_owner: Sequence[Tensor] = (),
    ) -> None:
        self._tensors = [*by_row, *by_owner, *by_call]  # held: the table has only their addresses
        assert all(tensor.is_contiguous() for tensor in self._tensors)
        rows = len(counts)
        table = [(t.data_ptr(), t.nbytes // rows, 0, 0) for t in by_row]
        table += [(t.data_ptr(), 0, 0, t.nbytes // len(t)) for t in by_owner]
        table += [
            (t.data_ptr(), t.nbytes // len(t) // rows, t.nbytes // len(t), 0) for t in by_call
        ]
        self._table, self._counts = np.array(table, np.int64), np.array(counts, np.int64)
        self._taken, self._owners = np.zeros(1, np.int64), np.zeros(rows, np.int64)
        addresses = (a.ctypes.data for a in (self._table, self._counts, self._owners))
        self.arguments = (*addresses, rows, self._taken.ctypes.data)

    def rewind(self, owners: ArrayLike) -> None:
        self._taken[0], self._owners[:] = 0, owners


def _in_order(stages: Sequence[Stage], bodies: Sequence[str], inputs: Sequence[Tensor]) -> str:
    signature = "(char* const* inputs, char* scratch)"
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    functions, calls = [], []
    for i, (stage, body) in enumerate(zip(stages, bodies, strict=True)):
        functions.append(
            f"static __attribute__((noinline)) void stage{i}{signature} {{\n{body}\n}}"
        )
        if stage.multiple:
            count, period = (f"*(i64*)inputs[{positions[id(x)]}]" for x in stage.multiple)
            calls.append(f"if ({count} % {period} == 0)")
        calls.append(f"stage{i}(inputs, scratch);")
    return "\n".join([*functions, f"static void update{signature} {{", *calls, "}\n"])


def _compiler() -> list[str]:
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["clang++"]]
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise CompileError("No C++ compiler was found")


def _built(source: str, command: list[str]) -> Path:
    # The code is for this very processor, and a cluster's machines may share a home folder.
    processor = platform.platform(), sorted(torch.cpu.get_capabilities().items())
    key = hashlib.sha256(repr((source, command, processor)).encode()).hexdigest()[:32]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("AGILERL_CACHE") or home / "agilerl").absolute()

    def named(library: Path) -> Path:
        """By its content too, since loading a damaged library can end the process."""
        return folder / f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"

    for path in folder.glob(f"{key}-*.so"):
        with contextlib.suppress(OSError):
            if named(path) == path:
                return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        Path(aside, "update.cpp").write_text(source, encoding="utf-8")
        arguments = [*command, "update.cpp", "-o", "update.so"]
        done = subprocess.run(arguments, cwd=aside, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} exited with {done.returncode}. {done.stderr}")
        return (built := Path(aside, "update.so")).replace(named(built))
