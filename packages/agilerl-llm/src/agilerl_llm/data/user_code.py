"""The user's own code: finding it by name, isolating its randomness, and describing its errors."""

import importlib.util
import pkgutil
import random
import reprlib
import sys
import threading
import traceback
from pathlib import Path
from typing import Self

import numpy as np
import torch

from agilerl.plugin_api import NotFoundError, UsageError

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
brief = _brief.repr


def names_code(name: str) -> bool:
    source, _, attribute = name.strip().rpartition(":")
    return bool(source) and attribute.replace(".", "_").isidentifier()


def locate_code(name: str, what: str) -> str:
    """With a file's path made absolute."""
    if not names_code(name):
        raise UsageError(f"Name the {what} as FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}.")
    source, _, attribute = name.strip().rpartition(":")
    is_file = source.lower().endswith(".py")
    return f"{Path(source).expanduser().absolute() if is_file else source}:{attribute}"


def named_items(given: object) -> list[object]:
    """One thing, a list of them, or their names with commas between."""
    if isinstance(given, str):
        is_one = names_code(given) and Path(given.rpartition(":")[0]).expanduser().is_file()
        return [given] if is_one else [part.strip() for part in given.split(",") if part.strip()]
    return list(given) if isinstance(given, list | tuple) else [given]


def import_code(name: str, what: str, files: dict[Path, str] | None = None) -> object:
    """This runs its file, unless that is among `files`, to which it is added."""
    files = {} if files is None else files
    name = locate_code(name, what)
    source, _, attribute = name.rpartition(":")
    file = Path(source) if source.lower().endswith(".py") else None
    if file and not file.is_file():
        raise NotFoundError(f"There is no {what} file {file}.")
    # So that it can import its neighbours, as a script does.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        if file and file not in files:
            source = f"_agilerl_{what}_{len(files)}"
            spec = importlib.util.spec_from_file_location(source, file)
            assert spec is not None and spec.loader is not None
            module = sys.modules[source] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            files[file] = source
        return pkgutil.resolve_name(f"{files[file] if file else source}:{attribute}")
    except Exception as error:
        if isinstance(error, AttributeError) and error.name == attribute:
            raise UsageError(f"{file or source} has no function {attribute}.") from None
        raise UsageError(
            f"Cannot load the {what} {name}: {type(error).__name__}: {error}"
        ) from error


def describe_error(error: Exception, remark: str = "") -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"raised {type(error).__name__}: {error} (at {location}{remark})"


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__)


class OwnGenerators:
    """A context in which the global generators have states of their own, seeded at first. It can
    be entered again and again, and from any thread.
    """

    _lock = threading.RLock()

    def __init__(self, seed: int) -> None:
        self._seed, self.has_drawn = seed, False
        self._states: _GeneratorStates | None = None

    def __enter__(self) -> Self:
        self._lock.acquire()
        self._outer = _GeneratorStates()
        if self._states:
            self._states.restore()
        else:
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(self._seed)
            self._states = _GeneratorStates()
        return self

    def __exit__(self, *error: object) -> None:
        before, self._states = self._states, _GeneratorStates()
        self.has_drawn |= not (before and before.equals(self._states))
        self._outer.restore()
        self._lock.release()


class _GeneratorStates:
    """As they are now."""

    def __init__(self) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._numpy = np.random.get_state()  # noqa: NPY002

    def equals(self, other: Self) -> bool:
        same_numpy = all(map(np.array_equal, self._numpy, other._numpy))
        return same_numpy and self._python == other._python and self._torch.equal(other._torch)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002
        torch.set_rng_state(self._torch)
