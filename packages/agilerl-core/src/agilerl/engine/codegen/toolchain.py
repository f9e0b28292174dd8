"""Finds a C++ compiler, and the flags for the system and the processor that it builds for."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Not -ffast-math: NaN must stay NaN, or a diverged member would go unnoticed. No contraction:
# a loop's remainder might round otherwise than its body, and so depend on how threads share it.
_FLAGS = (
    "-std=c++17 -O2 -g0 -shared -fno-exceptions -fno-rtti -fopenmp-simd -ffp-contract=off "
    "-fno-math-errno -fno-trapping-math -fno-strict-aliasing"
)
_ADVICE = 'pip install ".[compiler]" adds one'


class CompileError(Exception):
    """This machine, or this function, allows no compiled code."""


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    """With its flags. It builds a shared library."""
    macros: str
    """The compiler's own, which tell its version and its target."""

    @property
    def suffix(self) -> str:
        return ".dll" if "#define _WIN32 " in self.macros else ".so"


def find_toolchain(cache: Path) -> Toolchain:
    """`$CXX`, or else the first that works. A Mac has a `g++` even when it has no compiler."""
    for command in _candidates():
        if shutil.which(command[0]) and (found := _examined(tuple(command), cache)):
            return found
    if given := os.environ.get("CXX"):
        raise CompileError(f"No C++ compiler that takes GCC's flags was found as CXX={given}")
    raise CompileError(f"No C++ compiler was found ({_ADVICE})")


def run(command: tuple[str, ...], cache: Path, folder: Path) -> subprocess.CompletedProcess[str]:
    """It writes only in those two, since the home and the usual temporary folder may be closed."""
    own = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(cache / "zig"))
    return subprocess.run(
        command,
        cwd=folder,
        env=own | dict(os.environ) | {"TMPDIR": str(folder)},
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def words_of(command: str, posix: bool = os.name == "posix") -> list[str]:
    """On Windows a backslash is part of a path. A program's whole path may have spaces."""
    if shutil.which(command):
        return [command]
    return [word.strip('"') for word in shlex.split(command, posix=posix)]


def _candidates() -> Iterator[list[str]]:
    """Visual Studio's `cl` lacks the vector types that the kernels use. Its Clang serves."""
    given = words_of(os.environ.get("CXX", "").strip())
    if given and Path(given[0]).stem.lower() != "cl":
        is_for_msvc = Path(given[0]).stem.lower() == "clang-cl"
        yield [given[0], *["--driver-mode=g++"] * is_for_msvc, *given[1:]]
        return
    yield from (["g++"], ["clang++"])
    if importlib.util.find_spec("ziglang"):  # as `cc`, which spares building a C++ library
        yield [sys.executable, "-m", "ziglang", "cc"]


@functools.cache
def _examined(command: tuple[str, ...], cache: Path) -> Toolchain | None:
    """Flags in `command` come first, since one may be the compiler behind ccache."""
    done = run((*command, "-x", "c++", "-dM", "-E", "-"), cache, cache)
    defined = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("#define ")}
    if done.returncode or "__cplusplus" not in defined:
        return None
    flags = _FLAGS.split()
    if "__x86_64__" in defined:  # every 64-bit ARM has NEON
        flags += [] if any(word.startswith("-march=") for word in command) else ["-march=native"]
        flags += ["-mprefer-vector-width=512"]
    if "_WIN32" not in defined:
        flags += ["-fPIC"]
    elif "__clang__" not in defined:
        # MinGW's own DLLs are not on Python's path, and its GCC misaligns vectors on the stack.
        flags += ["-static", "-Wa,-muse-unaligned-vector-move"]
    return Toolchain((*command, *flags), done.stdout)
