"""Builds C++ into shared libraries, and keeps them on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from agilerl.limits import cores

# Not -ffast-math: NaN must stay NaN, or a diverged member would go unnoticed. No contraction:
# a loop's remainder might round otherwise than its body, and so depend on how threads share it.
_FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -fopenmp-simd -ffp-contract=off -fno-math-errno "
    "-fno-trapping-math -fno-strict-aliasing"
)
_PARTS = {"core": ("threads", "vectors", "copies"), "products": ("vectors", "products")}
_KERNELS_PER_LIBRARY = 12
"""The fewest that are worth another compiler process."""


class CompileError(Exception):
    """This machine, or this function, allows no compiled code."""


class Compiler:
    def __init__(self, command: tuple[str, ...], folder: Path) -> None:
        self._command, self._folder = [*command[:1], *_flags(command[1:])], folder
        self._threads = ThreadPoolExecutor(cores() + len(_PARTS), "agilerl-compiler")
        self._runtimes: dict[tuple[str, bool], Future[ctypes.CDLL]] = {}
        self._kernels: dict[str, tuple[Future[ctypes.CDLL], str]] = {}

    def runtime(self, part: str, bfloat16: bool = False) -> Future[ctypes.CDLL]:
        """A library of the headers in `cpp/`. It is built in the background."""
        if (key := (part, bfloat16)) not in self._runtimes:
            source = _read("kernel", *_PARTS[part])
            self._runtimes[key] = self._start("#define BFLOAT16\n" * bfloat16 + source)
        return self._runtimes[key]

    def kernels(self, bodies: Iterable[str]) -> dict[str, int]:
        """The address of a function for each body. Only those that are new are compiled."""
        bodies = list(dict.fromkeys(bodies))
        new = [body for body in bodies if body not in self._kernels]
        count = min(cores(), -(-len(new) // _KERNELS_PER_LIBRARY))
        for part in (new[i::count] for i in range(count)):
            functions = (f"KERNEL(loop{i}) {{\n{body}\n}}" for i, body in enumerate(part))
            library = self._start("\n".join([_read("kernel", "elementwise"), *functions]))
            self._kernels |= {body: (library, f"loop{i}") for i, body in enumerate(part)}
        found = (self._kernels[body] for body in bodies)
        addresses = (address_of(library.result()[name]) for library, name in found)
        return dict(zip(bodies, addresses, strict=True))

    def _start(self, source: str) -> Future[ctypes.CDLL]:
        return self._threads.submit(lambda: ctypes.CDLL(str(self._built(source))))

    def _built(self, source: str) -> Path:
        # The code is for this very processor, and a cluster's machines may share a home folder.
        processor = platform.platform(), sorted(torch.cpu.get_capabilities().items())
        key = hashlib.sha256(repr((source, self._command, processor)).encode()).hexdigest()[:32]

        def named(library: Path) -> Path:
            """By its content too, since loading a damaged library can end the process."""
            digest = hashlib.sha256(library.read_bytes()).hexdigest()[:16]
            return self._folder / f"{key}-{digest}.so"

        for path in self._folder.glob(f"{key}-*.so"):
            with contextlib.suppress(OSError):
                if named(path) == path:
                    return path
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as aside:
            Path(aside, "code.cpp").write_text(source, encoding="utf-8")
            arguments = [*self._command, "code.cpp", "-o", "code.so"]
            done = subprocess.run(arguments, cwd=aside, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{arguments[0]} exited with {done.returncode}. {done.stderr}")
            return (built := Path(aside, "code.so")).replace(named(built))


def compiler() -> Compiler:
    """The one for the present `$CXX` and cache folder."""
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["clang++"]]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("AGILERL_CACHE") or home / "agilerl").absolute()
    for command in commands:
        if shutil.which(command[0]):
            return _shared(tuple(command), folder, os.getpid())
    raise CompileError("No C++ compiler was found")


@functools.cache
def _shared(command: tuple[str, ...], folder: Path, process: int) -> Compiler:
    """A forked process has none of its parent's threads, so it makes its own."""
    return Compiler(command, folder)


def _flags(given: tuple[str, ...]) -> list[str]:
    """Those in `$CXX` come first, since one may be the compiler behind a launcher like ccache."""
    target = [] if any(flag.startswith("-march=") for flag in given) else ["-march=native"]
    wide = ["-mprefer-vector-width=512"] * (platform.machine() in ("x86_64", "AMD64"))
    return [*given, *target, *wide, *_FLAGS.split()]


def _read(*headers: str) -> str:
    folder = Path(__file__).with_name("cpp")
    return "".join((folder / f"{name}.h").read_text(encoding="utf-8") for name in headers)


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
