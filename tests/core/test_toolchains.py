"""Finding a compiler, and building for other systems. `nox -s cross` has the cross-compilers."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from agilerl.engine.codegen import compiler, toolchain
from support import Counter, quick

EVERYTHING = "kernel", "threads", "vectors", "copies", "products", "elementwise"
LOOP = "KERNEL(loop) { *(float*)arrays[0] = power(sine(*(float*)arrays[1]), 3.f); }"


@pytest.mark.parametrize(
    ("command", "posix", "words"),
    [
        (r"C:\mingw\bin\g++.exe -g", False, [r"C:\mingw\bin\g++.exe", "-g"]),
        (r'"C:\Program Files\LLVM\clang++" -g', False, [r"C:\Program Files\LLVM\clang++", "-g"]),
        (r"ccache my\ g++", True, ["ccache", "my g++"]),
    ],
)
def test_cxx_is_split_as_its_system_does(command, posix, words):
    assert toolchain.words_of(command, posix) == words


def test_visual_studios_own_compiler_is_passed_over(monkeypatch):
    usual = toolchain.find_toolchain(Path.cwd())
    monkeypatch.setenv("CXX", "cl.exe")
    assert toolchain.find_toolchain(Path.cwd()).suffix == usual.suffix


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cxx", "links", "magic"),
    [
        ("x86_64-w64-mingw32-g++-posix", True, b"MZ"),
        ("aarch64-linux-gnu-g++", True, b"\x7fELF"),
        ("clang++ --target=x86_64-pc-windows-msvc", False, b"\x64\x86"),
        ("clang++ --target=aarch64-pc-windows-msvc", False, b"\x64\xaa"),
        ("clang++ --target=arm64-apple-macos11", False, b"\xcf\xfa\xed\xfe"),
        ("python-zig cc -target aarch64-macos", True, b"\xcf\xfa\xed\xfe"),
        ("python-zig cc -target x86_64-windows -march=haswell", True, b"MZ"),
    ],
)
def test_the_kernels_build_for_another_system(cxx, links, magic, monkeypatch):
    """Linking for Visual Studio and for Apple's own Clang needs their libraries."""
    if not shutil.which(cxx.split()[0]):
        pytest.skip("that compiler is not installed")
    monkeypatch.setenv("CXX", cxx)
    Path("code.cpp").write_text(compiler._read(*EVERYTHING) + LOOP)
    command = toolchain.find_toolchain(here := Path.cwd()).command
    done = toolchain.run((*command, *["-c"] * (not links), "code.cpp", "-o", "built.x"), here, here)
    assert done.returncode == 0, done.stderr
    assert Path("built.x").read_bytes().startswith(magic)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the extra `compiler`")
def test_with_no_compiler_on_the_path_the_extra_serves(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert "ziglang" in toolchain.find_toolchain(Path.cwd()).command
    assert quick("DQN", Counter, 160, engine="compiled").updates
    assert "slower" not in caplog.text
