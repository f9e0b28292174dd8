"""The user's own code: finding it by name, isolating its randomness, and describing its errors."""

import contextlib
import importlib.util
import pkgutil
import random
import reprlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from agilerl.plugin_api import UsageError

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


def import_code(name: str, what: str) -> object:
    """This runs its file."""
    name = locate_code(name, what)
    source, _, attribute = name.rpartition(":")
    file = Path(source) if source.lower().endswith(".py") else None
    if file and not file.is_file():
        raise UsageError(f"There is no {what} file {file}.")
    # So that it can import its neighbours, as a script does.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        if file:
            spec = importlib.util.spec_from_file_location(source := f"_agilerl_{what}", file)
            assert spec is not None and spec.loader is not None
            module = sys.modules[source] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return pkgutil.resolve_name(f"{source}:{attribute}")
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


@contextlib.contextmanager
def isolated_rng(seed: int) -> Iterator[None]:
    """Seeds the global generators within the block, and restores them afterwards."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002
        torch.set_rng_state(before[2])
