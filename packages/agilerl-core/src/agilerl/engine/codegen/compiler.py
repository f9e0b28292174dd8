"""Builds C++ into shared libraries, and keeps them on disk."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from agilerl.engine.codegen.toolchain import CompileError, Toolchain, find_toolchain, run
from agilerl.limits import cores

_log = logging.getLogger("agilerl")
_PARTS = {"core": ("threads", "vectors", "copies"), "products": ("vectors", "products")}
_KERNELS_PER_LIBRARY = 12
"""The fewest that are worth another compiler process."""


class Compiler:
    def __init__(self, toolchain: Toolchain, folder: Path) -> None:
        self._toolchain, self._folder = toolchain, folder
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
        key = hashlib.sha256(repr((source, self._toolchain, processor)).encode()).hexdigest()[:32]
        suffix = self._toolchain.suffix

        def named(library: Path) -> Path:
            """By its content too, since loading a damaged library can end the process."""
            digest = hashlib.sha256(library.read_bytes()).hexdigest()[:16]
            return self._folder / f"{key}-{digest}{suffix}"

        for path in self._folder.glob(f"{key}-*{suffix}"):
            with contextlib.suppress(OSError):
                if named(path) == path:
                    return path
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as aside:
            Path(aside, "code.cpp").write_text(source, encoding="utf-8")
            command = (*self._toolchain.command, "code.cpp", "-o", f"code{suffix}")
            if (done := run(command, self._folder, Path(aside))).returncode:
                raise RuntimeError(f"{command[0]} exited with {done.returncode}. {done.stderr}")
            path = named(built := Path(aside, f"code{suffix}"))
            # Windows refuses if another process has just built and loaded the same.
            with contextlib.suppress(PermissionError):
                built.replace(path)
            return path


def compiler() -> Compiler:
    """The one for the present `$CXX` and cache folder."""
    home = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME") or "~/.cache"
    wanted = os.path.expanduser(os.environ.get("AGILERL_CACHE") or Path(home, "agilerl"))  # noqa: PTH111
    folder = _usable_folder(wanted, Path.cwd())
    return _shared(find_toolchain(folder), folder, os.getpid())


@functools.cache
def _shared(toolchain: Toolchain, folder: Path, process: int) -> Compiler:
    """A forked process has none of its parent's threads, so it makes its own."""
    return Compiler(toolchain, folder)


@functools.cache
def _usable_folder(wanted: str, here: Path) -> Path:
    """In its place, a temporary one that lasts as long as this process."""
    if not wanted.startswith("~") and _holds_code(folder := here / wanted):
        return folder
    with contextlib.suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="agilerl-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        if _holds_code(folder):
            _log.info("Code cannot be kept in %s, so each run compiles. Set AGILERL_CACHE.", wanted)
            return folder
    raise CompileError("No folder can be written and run from (AGILERL_CACHE names one)")


def _holds_code(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return not (hasattr(os, "ST_NOEXEC") and os.statvfs(folder).f_flag & os.ST_NOEXEC)


def _read(*headers: str) -> str:
    folder = Path(__file__).with_name("cpp")
    return "".join((folder / f"{name}.h").read_text(encoding="utf-8") for name in headers)


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
